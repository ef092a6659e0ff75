"""One POST to a webhook, signed as Standard Webhooks says.

Import this only when it is needed: aiohttp is slow to load, and large.
"""

import asyncio
import hmac
import ssl
import time
from base64 import b64encode
from contextlib import suppress
from typing import Final

import aiohttp

from relay.config.settings import Webhook
from relay.delivery.https import LARGEST_BODY, explaining_errors
from relay.events.endpoints import signing_key

TIMEOUT: Final = 30.0
_LINGER: Final = 1.0  # For the answer's body, which matters only to reusing the connection.


def signature(secret: str, batch_id: str, timestamp: str, body: bytes) -> str:
    """Raises ValueError for a secret that a receiver's library could not use."""
    digest = hmac.digest(signing_key(secret), f"{batch_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{b64encode(digest).decode()}"


class Poster:
    """Keeps its connection between batches. It follows no redirect, and uses no proxy or cookie."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=TIMEOUT),
            headers={"User-Agent": "relay", "Content-Type": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def post(self, hook: Webhook, tls: ssl.SSLContext | None, batch_id: str, body: bytes) -> int:
        """The answer's status. Raises HttpTrouble or, for the secret, MissingSecret or ValueError."""
        timestamp = str(int(time.time()))  # The receiver checks it by a clock that we cannot move.
        headers = {"webhook-id": batch_id, "webhook-timestamp": timestamp}
        if hook.secret:
            headers["webhook-signature"] = signature(hook.secret.reveal(), batch_id, timestamp, body)
        with explaining_errors():
            async with self._session.post(
                hook.url, data=body, headers=headers, ssl=tls or True, allow_redirects=False
            ) as response:
                with suppress(Exception):  # The status has settled it, whatever follows.
                    async with asyncio.timeout(_LINGER):
                        await response.content.readexactly(LARGEST_BODY)
                return response.status

    async def close(self) -> None:
        await self._session.close()

"""A browser's login, which has two halves that are useless apart.

Browsers send a host's cookies to all its ports (RFC 6265 §8.5), so any other server on localhost sees ours.
The cookie is therefore only a random name. Its proof, a signature by the admin's token, is kept in the
page's own storage and sent as a header, which no other origin can read or make a browser add.
"""

import hmac
import secrets
import time
from typing import Final

from aiohttp import web

from relay.admin.http.access import Access
from relay.admin.operations.caller import ADMIN, Caller
from relay.config.values import MissingSecret
from relay.core.model import NEVER
from relay.store.change import Change, Note
from relay.store.store import Store

LIFETIME: Final = 7 * 86400
PROOF_HEADER: Final = "X-Relay-Proof"
_LOGGED_OUT: Final = "logged out"  # The kind of the notes that name ended logins.


class Logins:
    """A login holds, even after a restart, at every relay that has the same token. Only its end is stored.

    They age in real time: moving the clock of `--dev` logs nobody out.
    """

    def __init__(self, access: Access, store: Store) -> None:
        self._access, self._store = access, store

    def begin(self, request: web.Request, response: web.Response) -> None:
        """Raises MissingSecret."""
        name = f"{int(time.time()) + LIFETIME}.{secrets.token_urlsafe(24)}"
        response.headers[PROOF_HEADER] = self._proof(name)
        response.set_cookie(
            _cookie_of(request),
            name,
            max_age=LIFETIME,
            httponly=True,
            samesite="Strict",
            secure=request.headers.get("Origin", "").startswith("https:"),  # TLS ends at a proxy.
        )

    async def end(self, request: web.Request, response: web.Response) -> None:
        """Raises StoreError."""
        if await self.caller(request):
            await self._note_logout(request.cookies[_cookie_of(request)])
        response.del_cookie(_cookie_of(request))

    async def caller(self, request: web.Request) -> Caller | None:
        """Raises StoreError."""
        name, proof = request.cookies.get(_cookie_of(request), ""), request.headers.get(PROOF_HEADER, "")
        try:
            signed = (name + proof).isascii() and hmac.compare_digest(proof, self._proof(name))
        except MissingSecret:
            return None
        if not (signed and _is_current(name)):
            return None
        return None if await self._store.note(_LOGGED_OUT, name) else ADMIN

    async def _note_logout(self, name: str) -> None:
        """Old notes are removed here, since retention goes by the relay's clock, and logins by real time."""
        over = [old for old in await self._store.notes_of_kind(_LOGGED_OUT, 0.0) if not _is_current(old)]
        notes = [Note(_LOGGED_OUT, name, "true", NEVER), *(Note(_LOGGED_OUT, old, None, 0.0) for old in over)]
        await self._store.writer.commit(Change(notes=notes))

    def _proof(self, name: str) -> str:
        token = self._access.admin_token.reveal().strip().encode(errors="surrogateescape")
        return hmac.digest(token, f"dashboard login {name}".encode(), "sha256").hex()


def _cookie_of(request: web.Request) -> str:
    """Named after the port, so that two relays on one host do not replace each other's."""
    port = request.host.rpartition(":")[2]
    return f"relay_login_{port}" if port.isascii() and port.isdigit() else "relay_login"


def _is_current(name: str) -> bool:
    return int(name.partition(".")[0]) > time.time()

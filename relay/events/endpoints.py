"""Webhook endpoints: names for them that give no secret away, and how far each has come in the log."""

import hmac
from base64 import b64decode
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from relay.config.render import public_url
from relay.config.settings import Webhook


class Endpoint(NamedTuple):
    hook: Webhook
    name: str  # Digests of its host and path, and of its whole URL.
    public_url: str  # Numbered, where two would look alike.


def signing_key(secret: str) -> bytes:
    """Raises ValueError for a secret that a receiver's library could not use."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if key := b64decode(encoded + "=" * (-len(encoded) % 4), validate=True):
            return key
    raise ValueError("the secret must be whsec_ and then base64, such as `openssl rand -base64 32` gives")


def endpoints_of(hooks: Sequence[Webhook], key: bytes) -> list[Endpoint]:
    def digest(text: str) -> str:
        return hmac.digest(key, f"webhook {text}".encode(), "sha256").hex()[:16]

    endpoints, seen = [], Counter[str]()
    for hook in hooks:
        url = urlsplit(hook.url)
        name = f"{digest(url.netloc.rpartition('@')[2] + url.path)}-{digest(hook.url)}"
        shown = public_url(hook.url)
        seen[shown] += 1
        endpoints.append(Endpoint(hook, name, shown if seen[shown] == 1 else f"{shown}#{seen[shown]}"))
    return endpoints

"""Resuming TLS sessions, which spares both ends the certificate's work, and TLS 1.2 a round trip."""

import math
import ssl
import sys
from typing import Any, ClassVar, Final

from relay.caching import Recent

_MOST_HOSTS: Final = 1000
_SOON: Final = 300.0  # A session is kept only for a host that gets a second connection within this time.
_RENEWED_AFTER: Final = 600.0  # A host that did not resume one gets no new one before then.
_SHUNNED_FOR: Final = 86400.0
# Older Pythons leak a few kilobytes for each session that they give out (CPython gh-116810).
_MOST_SESSIONS_EVER: Final = math.inf if sys.version_info >= (3, 13, 1) else 1000


class ResumingContext(ssl.SSLContext):
    """Offers each host the session that was kept for it. The event loops have no argument for one."""

    _sessions_taken: ClassVar[int] = 0

    def __init__(self, protocol: int) -> None:
        self._sessions = Recent[str, ssl.SSLSession](_MOST_HOSTS)
        self._met_at = Recent[str, float](_MOST_HOSTS)
        self._next_kept_at = Recent[str, float](_MOST_HOSTS)

    def wrap_bio(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, **more: Any) -> ssl.SSLObject:  # type: ignore[override]
        more["session"] = self._sessions.get(more.get("server_hostname", ""))
        return super().wrap_bio(incoming, outgoing, **more)

    def keep(self, host: str, connection: ssl.SSLObject, now: float, *, is_route: bool) -> None:
        """Call this after a reply has come over TLS, since TLS 1.3 sends its ticket after the handshake."""
        is_regular = is_route or now < self._met_at.get(host, 0.0) + _SOON
        self._met_at.put(host, now)
        if not is_regular or connection.session_reused or now < self._next_kept_at.get(host, 0.0):
            return
        if ResumingContext._sessions_taken < _MOST_SESSIONS_EVER and (session := connection.session):
            ResumingContext._sessions_taken += 1
            self._sessions.put(host, session)
            self._next_kept_at.put(host, now + _RENEWED_AFTER)

    def has_had_session_for(self, host: str) -> bool:
        """Not only now: other connections may keep or drop one while a handshake is under way."""
        return host in self._sessions or host in self._next_kept_at

    def shun(self, host: str, now: float) -> None:
        """A handshake has failed, and the session that was offered may be why."""
        self._sessions.pop(host, None)
        self._next_kept_at.put(host, now + _SHUNNED_FOR)

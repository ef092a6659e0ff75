"""Checking SMTP logins: off the event loop, cheap when repeated, and slow to guess at."""

import asyncio
import hmac
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple

from relay.caching import InFlight, Recent
from relay.clock import Clock
from relay.config.settings import Settings
from relay.config.values import MissingSecret
from relay.core.pacing.rates import Allowance
from relay.core.passwords import password_matches
from relay.core.refused import Refused
from relay.core.units import Rate
from relay.intake.envelope import subscriber
from relay.log import log
from relay.users.directory import Directory
from relay.users.records import digest_of

# Failures from one address: for one user, and for all. The second spares logins that are known to be good,
# so that one broken application does not lock out its neighbours.
_FOR_ONE_USER: Final = Rate("10/m")
_FOR_ALL_USERS: Final = Rate("30/m")
_THROTTLED: Final = (454, "4.7.0", "Too many failed logins; try again in a minute")

_Counts = Recent[tuple[str, str | None], Allowance]


class Login(NamedTuple):
    user: str
    token: bytes = b""  # The digest of the token, if one was the password.


class Logins:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        directory: Directory,
        *,
        accept_any: bool = False,
    ) -> None:
        self._settings, self._clock, self._directory = settings, clock, directory
        self.accept_any = accept_any
        self._pepper = secrets.token_bytes(32)
        self._good = Recent[bytes, bool](10_000)
        # Invented names are counted apart, so that a flood of them cannot push out the count for a real one.
        self._failures, self._failures_of_nobody = _Counts(10_000), _Counts(10_000)
        self._checks = InFlight[bytes, bool]()
        self._thread = ThreadPoolExecutor(1, "passwords")

    @property
    def offered(self) -> bool:
        if self.accept_any or self._directory.has_tokens:
            return True
        return any(user.password_hash for user in self._settings().users.values())

    async def check(self, client: str, name: str, password: bytes) -> Login:
        """Raises Refused."""
        # A token cannot be guessed, so it is never throttled, and failures by others cannot lock it out.
        if name and self._directory.holder_of(token := digest_of(password)) == name:
            return Login(name, token)
        users, now = self._settings().users, self._clock.now()
        if self.accept_any:
            return Login(name if self._directory.user(name) else "")
        user = users.get(name)
        # An unknown name is checked against someone's hash all the same, so that timing does not tell.
        own = user.password_hash if user else None
        secret = own or next(filter(None, (other.password_hash for other in users.values())), None)
        try:
            digest = secret.reveal() if secret else ""
            proof = hmac.digest(self._pepper, f"{name}\0{digest}\0".encode() + password, "sha256")
            counts = [_count(self._failures if user else self._failures_of_nobody, client, name)]
            if counts[0].room(now) <= 0:
                raise Refused(*_THROTTLED)
            if proof not in self._good:
                counts.append(_count(self._failures, client, None))
                if counts[1].room(now) <= 0:
                    counts[0].use(1, now)  # A known password would have passed, so this too was a guess.
                    raise Refused(*_THROTTLED)
            if proof in self._good or await self._checks.result(
                proof, lambda: self._verify(digest, password, counts, bool(own))
            ):
                self._good.put(proof, True)
                return Login(name)
        except (MissingSecret, ValueError) as error:
            log.error("login.cannot_check", user=name if user else "", error=str(error))
            raise Refused(454, "4.7.0", "Logins cannot be checked just now") from None
        # An unknown name may be a password, typed in the wrong place.
        log.warning("login.failed", client=client, user=name if self._directory.user(name) else "(unknown)")
        raise Refused(535, "5.7.8", "Wrong user name or password")

    async def _verify(self, digest: str, password: bytes, counts: list[Allowance], may_pass: bool) -> bool:
        now = self._clock.now()
        for count in counts:  # Counted first, so that guesses on many connections at once gain nothing.
            count.use(1, now)
        matches = bool(digest) and await asyncio.get_running_loop().run_in_executor(
            self._thread, password_matches, digest, password
        )
        for count in counts if matches and may_pass else ():
            count.use(-1, now)
        return matches and may_pass


def _count(counts: _Counts, client: str, name: str | None) -> Allowance:
    key = (subscriber(client), name)
    return counts.put(key, counts.get(key) or Allowance(_FOR_ALL_USERS if name is None else _FOR_ONE_USER))

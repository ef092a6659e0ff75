"""Sites: the lanes that share connections, and how many connections each may have."""

from typing import Final, Protocol

from relay.core.keys import Key
from relay.core.pacing.throttle import Throttle
from relay.delivery.session import Session
from relay.scheduler.job import Job
from relay.scheduler.lane import Lane
from relay.scheduler.rotation import Rotation

_FIRST_CONNECTIONS: Final = 3
_CROWDED_FOR: Final = 30.0
_RESERVE_FROM: Final = 3  # A site with at least so many connections keeps one for urgent mail.
_FLOWING: Final = 2.0
_DELIVERING: Final = 10.0
_COUNTED_EVERY: Final = 0.1


class Sender(Protocol):
    """A worker, as its site and the pool see it."""

    session: Session
    job: Job | None
    leaving: bool
    interrupted: bool

    def assign(self, job: Job | None) -> None: ...
    def interrupt(self) -> None: ...


class Site:
    """One site as seen from one source address."""

    __slots__ = (
        "_baseline", "_flowing_until", "_messages", "_recipients", "_uncounted_since",
        "busy", "cap", "crowded_until", "delivered_at", "failures", "idle", "key", "lanes",
        "learned", "stalled", "workers",
    )  # fmt: skip

    def __init__(self, key: Key) -> None:
        self.key = key
        self.lanes = Rotation()  # Those that are READY.
        self.workers: set[Sender] = set()
        self.idle: list[Sender] = []
        self.stalled: set[Sender] = set()
        self.busy = 0  # Workers with a job.
        self.cap = 1  # From the settings.
        self.learned = float(_FIRST_CONNECTIONS)  # It gains one for each round of successes.
        self.crowded_until = 0.0  # It refused one more connection.
        self.delivered_at = 0.0
        self.failures = 0  # Of the hosts' own, since then.
        self._flowing_until = 0.0
        self._baseline = Throttle()
        self._messages = self._recipients = 0  # Delivered, and not yet told to the baseline.
        self._uncounted_since = 0.0

    @property
    def baseline(self) -> Throttle:
        """It knows what the site has taken, so that a throttle can start from it when the site objects."""
        self._count_deliveries()
        return self._baseline

    @property
    def most_connections(self) -> int:
        return min(self.cap, int(self.learned))

    @property
    def is_unused(self) -> bool:
        return not (self.lanes or self.workers)

    def is_delivering(self, now: float) -> bool:
        return now - self.delivered_at < _DELIVERING

    def has_room_for(self, lane: Lane, now: float) -> bool:
        """Whether the lane may have an idle worker, or a new one, as far as the site is concerned."""
        if self.idle and self.busy + 1 < self.cap:  # The usual case.
            return True
        stalled = silent = 0
        if self.stalled:
            # A host that never greets takes nothing from the site's other hosts.
            stalled = len(self.stalled)
            silent = sum(bool(one.session.stall and one.session.stall.is_connecting) for one in self.stalled)
        spare = self.cap - (self.busy - silent)
        if spare <= 0 or (spare == 1 and not self._may_have_the_last(lane, now)):
            return False
        if self.idle:
            return True
        # The number that was learned is only a cautious start, unless the site has said otherwise.
        extra = lane.is_urgent and now >= self.crowded_until
        return (
            len(self.workers) - silent < self.cap and len(self.workers) - stalled < int(self.learned) + extra
        )

    def may_keep_connection_for(self, lane: Lane, now: float) -> bool:
        """Whether a busy worker may go straight on to this lane."""
        return self.busy < self.cap or self._may_have_the_last(lane, now)

    def _may_have_the_last(self, lane: Lane, now: float) -> bool:
        """The last connection is kept for urgent mail. Other mail borrows it only while it plainly flows."""
        if lane.is_urgent or self.cap < _RESERVE_FROM:
            return True
        if now >= self._flowing_until:  # Until then, no job can have been under way for too long.
            oldest = min((one.job.began for one in self.workers if one.job), default=now)
            self._flowing_until = oldest + _FLOWING
        return now < self._flowing_until and lane.delivered_at > now - _FLOWING

    def has_too_many(self, now: float) -> bool:
        if len(self.workers) <= self.cap and now >= self.crowded_until:
            return False
        most = self.most_connections if now < self.crowded_until else self.cap
        return len(self.workers) > most and sum(not one.leaving for one in self.workers - self.stalled) > most

    def delivered(self, recipients: int, now: float) -> None:
        if not self._messages or not 0 <= now - self._uncounted_since < _COUNTED_EVERY:
            self._count_deliveries()
            self._uncounted_since = now
        self._messages += 1
        self._recipients += recipients
        self.delivered_at, self.failures = now, 0
        if self.learned < self.cap and now >= self.crowded_until:
            self.learned += 1 / self.learned

    def _count_deliveries(self) -> None:
        if self._messages:
            self._baseline.taken_freely(self._uncounted_since, self._messages, self._recipients)
            self._messages = self._recipients = 0

    def crowded(self, connections: int, now: float) -> None:
        self.learned, self.crowded_until = float(connections), now + _CROWDED_FOR

    def start_slowly(self) -> None:
        self.learned = min(self.learned, _FIRST_CONNECTIONS)

    def others_connected_to(self, reach: str, but: Session) -> int:
        connections = (one.session.connection for one in self.workers if one.session is not but)
        return sum(bool(one and not one.protocol.broken and one.target.reach == reach) for one in connections)

"""The outbound connections in all, shared so that neither stalled sites nor bulk mail can hold them all."""

import math
from enum import IntEnum
from typing import Final

from relay.core.keys import NOWHERE
from relay.scheduler.lane import Lane
from relay.scheduler.rotation import Rotation
from relay.scheduler.sites import Sender, Site


class Need(IntEnum):
    """Why a site wants one more connection, most pressing first."""

    URGENT = 0  # For urgent mail, and none of its connections is working.
    FIRST = 1
    DELIVERING = 2  # It is taking mail on those that it has.
    OTHER = 3  # For a probe, or beside connections that are getting nowhere.


_SHARES: Final = (1.0, 0.95, 0.9, 0.6)  # How full the pool may be, for each need.
_MOST_WITH_IDLE: Final = 0.95  # A finished connection is kept for more mail while the pool is no fuller.


def need_of(site: Site, lane: Lane, now: float, *, probe: bool) -> Need:
    if lane.is_urgent and len(site.workers) == len(site.stalled):
        return Need.URGENT
    if not site.workers and not probe:
        return Need.FIRST
    return Need.DELIVERING if site.is_delivering(now) else Need.OTHER


class Pool:
    """A site that must wait stands in line with the lane that it would send, so users take turns here too."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.open = 0
        self.promised: set[Site] = set()  # Each will open one as soon as its mail has been read.
        self.idle: dict[Sender, None] = {}  # Longest idle first.
        self._lines = tuple(Rotation() for _ in Need)
        self._tickets: dict[Site, tuple[Need, Lane]] = {}
        self._sites: dict[Lane, Site] = {}

    def resize(self, size: int) -> None:
        """A site that waits closes just one idle connection, so those beyond the new size must go now."""
        self.size = size
        for worker in list(self.idle)[: max(0, self.open - size)]:
            worker.assign(None)

    def has_room(self, site: Site, need: Need) -> bool:
        return site.key.destination == NOWHERE or self._has_room(need)

    def wait(self, site: Site, lane: Lane, need: Need) -> None:
        if self._tickets.get(site) != (need, lane):
            self.stop_waiting(site)
            self._tickets[site], self._sites[lane] = (need, lane), site
            self._lines[need].add(lane)
            if self.idle:
                next(iter(self.idle)).assign(None)

    def stop_waiting(self, site: Site) -> None:
        if self._tickets and (ticket := self._tickets.pop(site, None)):
            self._lines[ticket[0]].remove(ticket[1])
            del self._sites[ticket[1]]

    def next_in_line(self) -> Site | None:
        """A site that there is room for now."""
        for need in Need if self._tickets else ():
            if (line := self._lines[need]) and self._has_room(need):
                line.end_turn(lane := line.first())
                self.stop_waiting(site := self._sites[lane])
                return site
        return None

    def waiting(self, at_least: Need, other_than: Site | None = None) -> int:
        """How many sites wait with such a need or a more pressing one."""
        if not self._tickets:
            return 0
        own = self._tickets.get(other_than) if other_than else None
        return sum(line.size for line in self._lines[: at_least + 1]) - bool(own and own[0] <= at_least)

    @property
    def can_spare_idle(self) -> bool:
        return self.open <= max(1, self.size * _MOST_WITH_IDLE)

    @property
    def room_for_probes(self) -> int:
        return math.ceil(self.size * _SHARES[Need.OTHER])

    def _has_room(self, need: Need) -> bool:
        """An idle connection takes nobody's share, since it is closed as soon as a site has to wait."""
        taken = self.open + len(self.promised)
        return taken < self.size and taken - len(self.idle) < self.size * _SHARES[need]

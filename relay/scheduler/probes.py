"""Spreading out the probes of outages, so that very many dead destinations take little from other mail."""

import heapq
import itertools
from typing import Final

from relay.clock import Alarm, Clock
from relay.core.keys import Key, route_named_by
from relay.scheduler.agenda import Agenda
from relay.scheduler.rotation import Rotation

_GAP: Final = 1 / 50
_TOGETHER: Final = 10  # Probes that start together share their reads and their commits.
MANY_PROBES: Final = 1000  # While more are due, a probe for mail that is not urgent may be put off.
_PUT_OFF_BY: Final = 0.25  # Of the time for which its newest mail has waited.
_LONGEST_PUT_OFF: Final = 6 * 3600.0
_AFTER_SUCCESS: Final = 2


class Probes:
    """The lines whose outage is due a probe. Routes go first, then urgent mail, and then all the rest."""

    def __init__(self, clock: Clock, agenda: Agenda) -> None:
        self._clock, self._agenda = clock, agenda
        # The third field is the time until which the probe may be put off.
        self._due: list[tuple[bool, int, float, int, Rotation]] = []
        self._order = itertools.count()
        self._free_at = 0.0
        self._alarm = Alarm(clock, self._start_some)

    def add(self, line: Rotation, outage: Key, newest_mail: float) -> None:
        now, lane = self._clock.now(), line.first()
        by_mx, delay = route_named_by(outage.destination) is None, 0.0
        if by_mx and not lane.is_urgent:
            # So every message, whatever its lifetime, has a probe in about the last fifth of it.
            delay = min(max(0.0, now - newest_mail) * _PUT_OFF_BY, _LONGEST_PUT_OFF)
        heapq.heappush(self._due, (by_mx, -max(lane.priority, 0), now + delay, next(self._order), line))
        self._set_alarm(now)  # Lines whose own alarms ring together are all in the heap by then.

    def outage_ended(self) -> None:
        """The others may have had the same cause, such as our own network. Successes then multiply."""
        for _ in range(min(_AFTER_SUCCESS, len(self._due))):
            self._start_first()
        self._set_alarm(self._clock.now())  # So few may be left that none is put off any longer.

    def _start_some(self) -> None:
        now, started = self._clock.now(), 0
        while self._due and started < _TOGETHER and self._first_starts_at() <= now:
            started += self._start_first()
        self._free_at = now + started * _GAP
        self._set_alarm(now)

    def _start_first(self) -> bool:
        """False if its lanes have left the line meanwhile."""
        if line := heapq.heappop(self._due)[-1]:
            self._agenda.mark(line.first())
        return bool(line)

    def _first_starts_at(self) -> float:
        return self._due[0][2] if len(self._due) > MANY_PROBES else 0.0

    def _set_alarm(self, now: float) -> None:
        if self._due:
            free_at = min(self._free_at, now + _TOGETHER * _GAP)  # The clock may have stepped back.
            self._alarm.set_by(max(free_at, self._first_starts_at()))

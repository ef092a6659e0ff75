"""The lanes that are WAITING, in a line for each thing that they wait for.

All the lanes of a line get the same answer from `why_waiting`, so only the first is asked again when its time
comes. If it may go, the next is asked once it has sent. A long line therefore costs no more than a short one.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Final

from relay.clock import Alarm, Clock
from relay.core.keys import Key, Kind, LaneKey
from relay.scheduler.agenda import Agenda
from relay.scheduler.lane import Lane
from relay.scheduler.probes import Probes
from relay.scheduler.rotation import Rotation
from relay.scheduler.waits import Wait

_OUTAGES: Final = (Kind.DOMAIN, Kind.HOSTS)
_ACROSS_SITES: Final = (Kind.LIMIT, Kind.DOMAIN_CAP, Kind.DOMAIN)


class _Line(Rotation):
    __slots__ = ("_on_time", "alarm", "group", "key", "newest_mail")

    def __init__(self, key: Key, group: Hashable, clock: Clock, on_time: Callable[["_Line"], None]) -> None:
        super().__init__()
        self.key, self.group, self._on_time = key, group, on_time
        self.alarm = Alarm(clock, self._ring)
        self.newest_mail = 0.0  # The latest of its lanes'.

    def _ring(self) -> None:
        if self:
            self._on_time(self)


def _group(lane: Lane, wait: Wait) -> Hashable:
    return lane.key.mail_class if wait.group is None else (lane.key.mail_class, wait.group)


class Waitlist:
    def __init__(self, clock: Clock, agenda: Agenda) -> None:
        self._clock, self._agenda = clock, agenda
        self._lines: dict[Key, tuple[_Line, ...]] = {}  # A key has few, and there may be very many keys.
        self._left: dict[Lane, list[_Line]] = {}  # The lines that wait for this lane to have its turn.
        self._probes = Probes(clock, agenda)
        self._on_time = self._time_is_up  # Bound once, so that all lines share one object.

    def __contains__(self, key: Key) -> bool:
        return key in self._lines

    def lanes_behind(self, key: Key) -> Iterator[Lane]:
        return itertools.chain.from_iterable(self._lines.get(key, ()))

    def release_senders(self, is_hindered: Callable[[LaneKey], object]) -> None:
        """Users or keys have changed. One lane answers for all that wait for the same sender."""
        for key in [key for key in self._lines if key.kind is Kind.SENDER]:
            if not is_hindered(next(self.lanes_behind(key)).key):
                self.release(key)

    def shared_outages(self) -> list[Key]:
        """The outages of hosts that more than one lane waits for."""
        return [
            key
            for key, lines in self._lines.items()
            if key.kind is Kind.HOSTS and any(line.size > 1 for line in lines)
        ]

    def length_of(self, lane: Lane) -> int:
        return max(self._line_of(lane, wait).size for wait in lane.waits)

    def is_in_line_for(self, lane: Lane, waits: tuple[Wait, ...]) -> bool:
        return [(one.key, one.group) for one in lane.waits] == [(one.key, one.group) for one in waits]

    def join(self, lane: Lane, waits: tuple[Wait, ...]) -> None:
        """A lane that is in these lines already keeps its place."""
        for wait in () if lane.waits else waits:
            lines, group = self._lines.get(wait.key, ()), _group(lane, wait)
            if all(line.group != group for line in lines):
                self._lines[wait.key] = (*lines, _Line(wait.key, group, self._clock, self._on_time))
            self._line_of(lane, wait).add(lane)
        lane.waits = waits
        for wait in waits:
            line = self._line_of(lane, wait)
            line.alarm.set_by(wait.until)
            line.newest_mail = max(line.newest_mail, lane.newest_mail)
            # Nothing has changed for a line that the lane is back in. Calling its next would never end.
            if line in (left := self._left.get(lane, [])):
                left.remove(line)

    def leave(self, lane: Lane) -> None:
        """Call `call_next` once the lane has sent, or has turned out not to."""
        for wait in lane.waits:
            line = self._line_of(lane, wait)
            line.end_turn(lane)
            if not line.remove(lane):
                self._left.setdefault(lane, []).append(line)
                continue
            del line.alarm  # The two refer to each other, and leaving that to the garbage collector is slow.
            self._lines[wait.key] = tuple(filter(None, self._lines[wait.key]))
            if not self._lines[wait.key]:
                del self._lines[wait.key]
        lane.waits = ()

    def call_next(self, lane: Lane, *, only_across_sites: bool = False) -> None:
        """With `only_across_sites`, the lane has to wait for a connection, which lanes elsewhere need not."""
        lines = self._left.get(lane) if self._left else None
        if lines is not None and (
            not only_across_sites or any(line.key.kind in _ACROSS_SITES for line in lines)
        ):
            for line in self._left.pop(lane):
                self._call_first(line)

    def wake(self, key: Key) -> None:
        """What holds these lanes back has changed."""
        for line in self._lines.get(key, ()):
            self._call_first(line)

    def release(self, key: Key) -> None:
        """What held these lanes back is gone."""
        if key in self._lines:
            self._agenda.mark_all(self.lanes_behind(key))
        if key.kind in _OUTAGES:
            self._probes.outage_ended()

    def _line_of(self, lane: Lane, wait: Wait) -> _Line:
        group = _group(lane, wait)
        return next(line for line in self._lines[wait.key] if line.group == group)

    def _call_first(self, line: _Line) -> None:
        if line:
            self._agenda.mark(line.first())

    def _time_is_up(self, line: _Line) -> None:
        if line.key.kind in _OUTAGES:
            self._probes.add(line, line.key, line.newest_mail)
        else:
            self._call_first(line)

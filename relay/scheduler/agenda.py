"""How the scheduler's parts call for each other's work: they leave a mark, and never call back."""

import asyncio
from collections import deque
from collections.abc import Iterable

from relay.clock import Alarm, Clock
from relay.scheduler.lane import Lane


class Wakeup(asyncio.Event):
    """An event that can also be set for a later time. Whoever is woken must set the next."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.set_at = Alarm(clock, self.set).set_by


class Agenda:
    """The dirty lanes: something about them has changed, and the dispatcher has yet to look at them."""

    def __init__(self) -> None:
        self.lanes: deque[Lane] = deque()
        self.crowd: deque[Lane] = deque()  # Marked all at once, so they must not hold up the others.
        self.has_work = asyncio.Event()

    def mark(self, lane: Lane, *, wake: bool = True) -> None:
        """Nothing need wake the dispatcher for what a commit brings, since it runs after each commit."""
        if not lane.is_dirty:
            lane.is_dirty = True
            self.lanes.append(lane)
            if wake:
                self.has_work.set()

    def mark_all(self, lanes: Iterable[Lane]) -> None:
        self.crowd.extend(sorted(lanes, key=lambda lane: -lane.priority))
        self.has_work.set()

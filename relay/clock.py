"""Time, passed in so that tests and `--dev` can move it."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable
from typing import Final

from relay.core.model import NEVER

_LONGEST_NAP: Final = 30.0  # The loop's timers are monotonic, so look up now and then for a stepped clock.


class Clock:
    """The wall clock, plus whatever `advance` added. A `frozen_at` clock moves only by `advance`.

    Alarms are hints to look again: they cannot be cancelled, and all of them ring early if the
    system's clock steps back.
    """

    def __init__(self, frozen_at: float | None = None) -> None:
        self._frozen_at = frozen_at
        self._offset = 0.0
        self._alarms: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._nap: asyncio.TimerHandle | None = None
        self._nap_began = 0.0
        self._ringing = False

    def now(self) -> float:
        return (self._frozen_at or time.time()) + self._offset

    def advance(self, seconds: float) -> None:
        """Call this on the event loop's thread."""
        self._offset += seconds
        self._ring()

    @property
    def next_alarm(self) -> float | None:
        return self._alarms[0][0] if self._alarms else None

    def call_at(self, when: float, callback: Callable[[], object]) -> None:
        alarm = (when, next(self._order), callback)
        heapq.heappush(self._alarms, alarm)
        if self._alarms[0] is alarm and not self._ringing:
            self._take_nap()

    async def sleep_until(self, when: float) -> None:
        rung = asyncio.Event()
        self.call_at(when, rung.set)
        await rung.wait()

    def forget_alarms(self) -> None:
        self._alarms.clear()
        self._take_nap()

    def _take_nap(self) -> None:
        if self._nap:
            self._nap.cancel()
            self._nap = None
        if self._alarms:
            self._nap_began = self.now()
            wait = self._alarms[0][0] - self._nap_began
            if wait <= 0 or self._frozen_at is None:
                # uvloop rounds to milliseconds, and would spin through a shorter wait.
                nap = 0 if wait <= 0 else min(max(wait, 0.001), _LONGEST_NAP)
                self._nap = asyncio.get_running_loop().call_later(nap, self._ring)

    def _ring(self) -> None:
        now = self.now()
        stepped_back = now < self._nap_began - 1
        due = []
        while self._alarms and (stepped_back or self._alarms[0][0] <= now):
            due.append(heapq.heappop(self._alarms)[2])
        self._ringing = True
        for callback in due:
            try:
                callback()
            except Exception as error:  # One broken alarm must not silence the rest.
                context = {"message": "an alarm failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)
        self._ringing = False
        self._take_nap()


class WallClock(Clock):
    """For a relay whose time nobody moves. Each message asks the time a dozen times, and this is quicker."""

    now = staticmethod(time.time)

    def advance(self, seconds: float) -> None:
        raise RuntimeError("the wall clock cannot be moved")


class Alarm:
    """Calls back once, at the earliest of the times that it is set for. The callback must set the next."""

    __slots__ = ("_callback", "_clock", "_on_clock", "_wanted")

    def __init__(self, clock: Clock, callback: Callable[[], object]) -> None:
        self._clock, self._callback = clock, callback
        self._wanted = NEVER
        # Latest first. The clock cannot cancel a time that was overtaken, so it is used again if it can be.
        self._on_clock: tuple[float, ...] = ()

    def set_by(self, when: float) -> None:
        if when < self._wanted:
            self._wanted = when
            self._arm()

    def _arm(self) -> None:
        if self._wanted < (self._on_clock[-1] if self._on_clock else NEVER):
            self._on_clock += (self._wanted,)
            self._clock.call_at(self._wanted, self)

    def __call__(self) -> None:
        """For the clock, which comes to the earliest of its times first."""
        when, self._on_clock = self._on_clock[-1], self._on_clock[:-1]
        if when < self._wanted:
            self._arm()
        else:
            self._wanted = NEVER
            self._callback()

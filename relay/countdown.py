"""A timer in real time, for waits that nearly always end before it does."""

import asyncio
import math
from collections.abc import Callable
from typing import Final

_LONGEST_TIMER: Final = 30.0  # Under the usual timeouts, so that a shorter one seldom needs a new timer.


class Countdown:
    """Calls back when its time is up.

    A new timer for each message would be costly. So one is kept, and is set again if it fires too early.
    """

    __slots__ = ("_callback", "_ends", "_loop", "_timer", "_timer_due")

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback: Callable[[], object] | None = callback
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._ends = self._timer_due = math.inf

    def start(self, seconds: float) -> None:
        """This replaces any earlier start."""
        self._ends = self._loop.time() + seconds
        if self._ends < self._timer_due:
            self._set_timer()

    def stop(self) -> None:
        self._ends = math.inf

    def close(self) -> None:
        """Stop for good, and let go of the callback, whose owner usually refers to this."""
        self._callback = None
        if self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._callback:
            self._timer_due = min(self._ends, self._loop.time() + _LONGEST_TIMER)
            self._timer = self._loop.call_at(self._timer_due, self._on_timer)

    def _on_timer(self) -> None:
        is_up, self._timer, self._timer_due = self._ends <= self._timer_due, None, math.inf
        if is_up and self._callback:
            self.stop()
            self._callback()
        elif self._ends < math.inf:
            self._set_timer()

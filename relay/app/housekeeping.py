"""What is done now and then: roll-ups, retention, giving space back, and forgetting idle destinations."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from relay.clock import Clock
from relay.config.settings import Settings
from relay.log import log
from relay.reports.counting import Counting
from relay.scheduler.scheduler import Scheduler
from relay.store.store import Store

_LONGEST_INTERVAL: Final = 300.0
_COUNT_EVERY: Final = 15.0  # Often enough that a report has few events left to count.
_SPARE_SPACE: Final = 64_000_000
_SHORT_OF_SPACE: Final = 1.0  # How often to look for space to give back while mail is refused for lack of it.


class Housekeeping:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        scheduler: Scheduler,
        counting: Counting,
        events_wanted_after: Callable[[], Awaitable[int]],
    ) -> None:
        """`events_wanted_after` gives the id past which a webhook still needs the events."""
        self._settings, self._clock, self._store = settings, clock, store
        self._scheduler, self._counting = scheduler, counting
        self._events_wanted_after = events_wanted_after
        self._tasks: list[asyncio.Task[None]] = []
        self._short_of_space = asyncio.Event()
        self.busy = False

    def start(self) -> None:
        self._store.folder.on_short_of_space = self._short_of_space.set
        self._tasks = [
            asyncio.create_task(job(), name=job.__name__)
            for job in (self._rounds, self._count, self._make_room)
        ]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _rounds(self) -> None:
        while True:
            self.busy = True
            try:
                await self._round()
            except Exception as error:
                log.error("housekeeping.failed", error=repr(error))
            self.busy = False
            retention = self._settings().retention
            interval = min(max(min(retention.history, retention.failed_bodies) / 4, 1), _LONGEST_INTERVAL)
            await self._clock.sleep_until(self._clock.now() + interval)

    async def _round(self) -> None:
        store, retention = self._store, self._settings().retention
        if not store.listed.filled:
            await store.fill_filter()
        self._scheduler.tidy()
        await store.files.tidy(older_than=2 * self._settings().limits.data_time)
        if await store.ownership.acquire(["housekeeping"]):
            counted = await self._counting.tend()
            await store.forget_old(
                self._clock.now(),
                history=retention.history,
                failed_bodies=retention.failed_bodies,
                keep_events_after=min(counted, await self._events_wanted_after()),
            )
            await store.give_back_space(_SPARE_SPACE)

    async def _count(self) -> None:
        while True:
            await self._clock.sleep_until(self._clock.now() + _COUNT_EVERY)
            try:
                if self._store.ownership.owns("housekeeping"):
                    await self._counting.tend()
            except Exception as error:
                log.error("housekeeping.failed", error=repr(error))

    async def _make_room(self) -> None:
        while await self._short_of_space.wait():
            try:
                await self._store.give_back_space()
            except Exception as error:
                log.error("housekeeping.failed", error=repr(error))
            await asyncio.sleep(_SHORT_OF_SPACE)
            self._short_of_space.clear()

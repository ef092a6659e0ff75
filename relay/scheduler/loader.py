"""Reading due rows from the store into the windows of the lanes that are about to send."""

import asyncio
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Final

from relay.clock import Clock
from relay.core.model import NEVER, Recipient
from relay.log import log
from relay.scheduler.agenda import Agenda
from relay.scheduler.backlog import Backlog
from relay.scheduler.lane import Batch, Lane, LaneState
from relay.store.rows import Loaded, Wanted
from relay.store.store import Store

_READ_AHEAD: Final = 200
_SHORT_READ: Final = 50
_LONGEST_READ: Final = 1000
LANES_A_READ: Final = 32
_PAUSE_AFTER_FAULT: Final = 1.0


class Loader:
    def __init__(self, store: Store, clock: Clock, backlog: Backlog, agenda: Agenda) -> None:
        self._store, self._clock, self._backlog, self._agenda = store, clock, backlog, agenda
        self._wanted: dict[Lane, Sequence[str]] = {}  # With the addresses to leave out.
        self._task: asyncio.Task[None] | None = None

    @property
    def idle(self) -> bool:
        return self._task is None

    def read_ahead(self, lane: Lane, now: float) -> None:
        if lane.disk_due <= now and len(lane.window) < _SHORT_READ:
            self._want(lane, ())

    def search(self, lane: Lane, refused: Collection[str]) -> None:
        """Read rows for other mailboxes than these, however far back in the lane they are."""
        self._want(lane, list(refused))

    async def close(self) -> None:
        for lane in self._wanted:
            lane.loading = False
        self._wanted.clear()
        if self._task:
            await self._task

    def _want(self, lane: Lane, not_to: Sequence[str]) -> None:
        if not lane.loading:
            lane.loading = True
            self._wanted[lane] = not_to
            self._task = self._task or asyncio.create_task(self._work(), name="loader")

    async def _work(self) -> None:
        try:
            while self._wanted:
                some = {lane: self._wanted.pop(lane) for lane in list(islice(self._wanted, LANES_A_READ))}
                if ready := {lane: not_to for lane, not_to in some.items() if lane.state is LaneState.READY}:
                    await self._load(ready)
                for lane in some:
                    lane.loading = False
                    self._agenda.mark(lane)
        finally:
            self._task = None

    async def _load(self, lanes: dict[Lane, Sequence[str]]) -> None:
        backlog, now = self._backlog, self._clock.now()
        is_short = backlog.crowded or len(lanes) > 4
        wanted = [_wanted(lane, not_to, is_short=is_short) for lane, not_to in lanes.items()]
        # These are set before the read, so that a row which goes to disk meanwhile sets them back.
        for lane, not_to in lanes.items():
            if not_to:
                lane.searched = True
            else:
                lane.disk_due = NEVER
        with backlog.reading() as outdated:
            try:
                loaded = await self._store.load_due(wanted, now, backlog.spare_bytes)
            except Exception as error:
                log.error("store.cannot_read", error=str(error))
                loaded = Loaded([], {}, {lane.name: now + _PAUSE_AFTER_FAULT for lane in lanes})
        ours = {lane.name: lane for lane in lanes if backlog.lanes.get(lane.name) is lane}
        for name, lane in ours.items():
            lane.disk_due = min(lane.disk_due, loaded.next_due[name])
            if lanes[lane] and loaded.next_due[name] <= now:
                lane.searched = False
        batches: dict[tuple[Lane, int], list[Recipient]] = {}
        for row in loaded.rows:
            own = ours.get(row.lane)
            if own and not (row.id in outdated or row.id in own.waiting or row.id in own.busy):
                batches.setdefault((own, row.message.id), []).append(row)
        for (lane, number), rows in batches.items():
            backlog.add(lane, Batch(rows, loaded.contents.get(number)))


def _wanted(lane: Lane, not_to: Sequence[str], *, is_short: bool) -> Wanted:
    """A read must step over the rows that are in memory, so it takes about as many again."""
    in_memory = [*lane.waiting, *lane.busy]
    limit = _SHORT_READ if is_short or not_to else min(max(_READ_AHEAD, len(in_memory)), _LONGEST_READ)
    return Wanted(lane.name, limit, in_memory, not_to)

"""Keeping the roll-ups: counting new events, merging periods that have ended, and dropping old ones.

Each step is worked out from what was read, and is committed only if the stored `Progress` is still the one
that was read. So an event is counted exactly once, whichever relays try and wherever one crashes.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Final, NamedTuple

from msgspec.structs import replace

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.reports import waits
from relay.reports.cuts import CUTS, fold, fold_all
from relay.reports.periods import DAY, HOUR, HOURS_LAST, MINUTE, SPANS, floor
from relay.store.database import StoreError
from relay.store.rollups import COUNTS, TOTALS, EventSum, Period, Progress, Row, Stretch
from relay.store.store import Store

_BATCH: Final = 50_000  # Events.
_MOST_LOOSE: Final = 20_000  # Rows that a period may gain before it is folded, though it has not ended.
_PATIENCE: Final = 2.0
_GRACE: Final = 60  # For events that are committed a little after their time. Later ones only cost more.
# The zeros that stand before and after each count in a row.
_ZEROS: Final = {name: ((0,) * place, (0,) * (len(COUNTS) - place - 1)) for place, name in enumerate(COUNTS)}


class _Step(NamedTuple):
    after: Progress
    dropped: Sequence[Stretch] = ()
    added: Mapping[tuple[Period, int], Sequence[Row]] = {}
    sums: Sequence[EventSum] = ()


class Counting:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, store: Store) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._turn = asyncio.Lock()  # It only spares this relay from working out a step twice.
        self.observers: list[Callable[[Sequence[EventSum]], object]] = []  # Of what this relay counts.

    async def catch_up(self) -> Progress:
        """Count every event that has been committed."""
        latest, batches = await self._store.latest_event_id(), 0
        while (progress := await self._store.rollup_progress()).counted < latest:
            if batches:  # A long history must not pile up unfolded.
                await self._tidy()
            await self._take(self._count)
            batches += 1
        return progress

    async def try_to_catch_up(self) -> None:
        """For those who must answer even while the disk is full, or a long history is being counted."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                await self.catch_up()

    async def tend(self) -> int:
        """Do all that is due, and give the id of the last event counted."""
        progress = await self.catch_up()
        await self._tidy()
        return progress.counted

    async def _tidy(self) -> None:
        while await self._take(self._merge) or await self._take(self._expire):
            pass

    async def _take(self, work_out: Callable[[Progress], Awaitable[_Step | None]]) -> bool:
        """False if there is no such step to take."""
        async with self._turn:
            before = await self._store.rollup_progress()
            if (step := await work_out(before)) is None:
                return False
            committed = self._store.advance_rollups(before, step.after, step.dropped, step.added)
            committed.add_done_callback(partial(self._tell, step.sums))
            await asyncio.shield(committed)  # It is written, and told of, even if nobody waits any more.
            return True

    def _tell(self, sums: Sequence[EventSum], committed: asyncio.Future[bool]) -> None:
        if not committed.exception() and committed.result():
            for observer in self.observers:
                observer(sums)

    async def _count(self, progress: Progress) -> _Step | None:
        last, sums = await self._store.sum_events(progress.counted, _BATCH)
        if last == progress.counted:
            return None
        return await asyncio.to_thread(_counted, replace(progress, counted=last), sums)

    async def _merge(self, progress: Progress) -> _Step | None:
        now = self._clock.now()
        _, first_uncounted = await self._store.events_waiting_after(progress.counted)
        ended = min(now, first_uncounted or now) - _GRACE
        for period, rows in progress.loose:
            if period.start + period.span <= ended or rows > _MOST_LOOSE:
                after = replace(progress, loose=[one for one in progress.loose if one[0] != period])
                return _Step(after, [_within(period, period.span)], await self._folded(period, period.span))
        unmerged = await self._store.first_rollups(
            {shorter: progress.merged.get(span, 0) for shorter, span in pairwise(SPANS)}
        )
        for shorter, span in pairwise(SPANS):  # Shortest first, so that a period's parts are all made.
            if shorter in unmerged and (start := floor(unmerged[shorter], span)) + span <= ended:
                after = replace(progress, merged=progress.merged | {span: start + span})
                return _Step(after, added=await self._folded(Period(span, start), shorter))
        return None

    async def _folded(self, period: Period, from_span: int) -> dict[tuple[Period, int], list[Row]]:
        folded = {}
        for number, cut in enumerate(CUTS):
            rows = await self._store.rollup_rows(number, _within(period, from_span))
            folded[period, number] = await asyncio.to_thread(fold, rows, cut)
        return folded

    async def _expire(self, progress: Progress) -> _Step | None:
        now = self._clock.now()
        days = floor(now - self._settings().retention.reports, DAY)
        hours = max(days, min(floor(now - HOURS_LAST, DAY), progress.merged.get(DAY, 0)))
        cutoffs = {MINUTE: floor(now - HOUR, HOUR)} | {span: hours if span < DAY else days for span in SPANS}
        for span, first in (await self._store.first_rollups(dict.fromkeys(cutoffs, 0))).items():
            if first < cutoffs[span]:
                # Mail waits for this transaction, so it takes one period. Minutes have hardly any rows.
                end = cutoffs[span] if span == MINUTE else first + span
                kept = progress.kept | {span: max(cutoffs[span], progress.kept.get(span, 0))}
                return _Step(replace(progress, kept=kept), [Stretch(span, first, end)])
        if any(since > now for since in progress.kept.values()):  # The clock was far ahead, and is back.
            kept = {span: min(since, floor(now, DAY)) for span, since in progress.kept.items()}
            return _Step(replace(progress, kept=kept))
        return None


def _within(period: Period, span: int) -> Stretch:
    return Stretch(span, period.start, period.start + period.span)


def _counted(progress: Progress, sums: Sequence[EventSum]) -> _Step:
    by_minute = defaultdict[int, list[Row]](list)
    for minute, kind, user, site, mail_class, sender, tag, source, cause, events, waited in sums:
        before, after = _ZEROS[kind]
        by_minute[minute].append((
            user, site, mail_class, domain_of(sender), tag, source, cause,
            *before, events, *after, waits.histogram(waited) if waited else "",
        ))  # fmt: skip
    added = defaultdict[tuple[Period, int], list[Row]](list)
    by_hour = defaultdict[int, list[Row]](list)
    for minute, rows in by_minute.items():
        added[Period(MINUTE, minute), TOTALS] = fold(rows, CUTS[TOTALS])
        by_hour[floor(minute, HOUR)] += rows
    loose = Counter(dict(progress.loose))
    for hour, rows in by_hour.items():
        # A late event goes into the longer periods too, if they were made without it.
        spans = [HOUR, *(span for span, made_until in progress.merged.items() if hour < made_until)]
        for number, folded in enumerate(fold_all(rows)):
            for period in (Period(span, floor(hour, span)) for span in spans):
                added[period, number] += folded
                loose[period] += len(folded)
    return _Step(replace(progress, loose=list(loose.items())), added=added, sums=sums)

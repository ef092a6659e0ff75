"""Answering a question from the roll-ups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from relay.clock import Clock
from relay.reports.counting import Counting
from relay.reports.cuts import cut_with
from relay.reports.periods import DAY, HOUR, MINUTE, SPANS, ceiling, cover, floor
from relay.store.rollups import COUNTS, OTHER, TOTALS, Period, Progress, Row, Stretch
from relay.store.store import Store

_MOST_ROWS: Final = 500_000  # In an answer, before any limit is applied.
_STEPS_A_READ: Final = 32


class TooLarge(Exception):
    pass


class Sums(NamedTuple):
    """Rows are as `rollups.add_up` gives them."""

    since: int
    until: int
    hours_since: int  # Before this, hours have been merged into days.
    rows: list[Row]
    total: Row
    is_complete: bool  # Otherwise some of the mail that was asked for may have been counted as "other".


class Reading:
    def __init__(self, clock: Clock, store: Store, counting: Counting) -> None:
        self._clock, self._store, self._counting = clock, store, counting

    async def sums(
        self, since: float, until: float, wanted: Mapping[str, str], by: Sequence[str], step: int
    ) -> Sums:
        """Up to date, over the whole hours or days that the time touches. `step` is HOUR, DAY or 0."""
        progress = await self._counting.catch_up()
        while True:
            sums = await self._read(progress, since, until, wanted, by, step)
            before, progress = progress, await self._store.rollup_progress()
            if progress.kept == before.kept:  # Else some of the periods were dropped meanwhile.
                return sums

    async def _read(
        self,
        progress: Progress,
        since: float,
        until: float,
        wanted: Mapping[str, str],
        by: Sequence[str],
        step: int,
    ) -> Sums:
        days_since = max(progress.kept.get(span, 0) for span in SPANS if span >= DAY)
        hours_since = max(progress.kept.get(span, 0) for span in SPANS)
        first = max(floor(since, HOUR if since >= hours_since else DAY), days_since)
        end = max(ceiling(until, HOUR if until > hours_since else DAY), first)
        hours_from = min(max(first, hours_since), end) if step == HOUR else end
        spans = [span for span in SPANS if span <= DAY or not step]
        stretches = cover(first, hours_from, spans, progress.merged) + cover(hours_from, end, [HOUR], {})
        rows = await self._add_up(cut := cut_with([*wanted, *by]), stretches, wanted, by, step)
        is_complete = not await self._has_other(cut, stretches, wanted)
        if len(rows) <= 1:
            return Sums(first, end, hours_since, rows, _total(rows, rows[0][-1] if rows else ""), is_complete)
        # Joining every row's waits would give the same, but takes as long again.
        stretches = cover(first, end, SPANS, progress.merged)
        whole = await self._add_up(cut if wanted else TOTALS, stretches, wanted, (), 0)
        return Sums(first, end, hours_since, rows, _total(rows, whole[0][-1] if whole else ""), is_complete)

    async def _has_other(self, cut: int, stretches: Sequence[Stretch], wanted: Mapping[str, str]) -> bool:
        """Whether any field that is filtered on has had rare values folded. Users never are."""
        user = {name: value for name, value in wanted.items() if name == "user"}
        for name in wanted.keys() - user.keys():
            if wanted[name] != OTHER and await self._add_up(cut, stretches, user | {name: OTHER}, (), 0):
                return True
        return False

    async def _add_up(
        self, cut: int, stretches: Sequence[Stretch], wanted: Mapping[str, str], by: Sequence[str], step: int
    ) -> list[Row]:
        """A report by time may cover millions of stored rows, so it is read a few hours or days at a time."""
        reads = defaultdict[int, list[Period]](list)
        for period in await self._store.rollup_periods(stretches):
            reads[floor(period.start, step * _STEPS_A_READ) if step else 0].append(period)
        rows: list[Row] = []
        for periods in reads.values():
            rows += await self._store.add_up_rollups(cut, periods, wanted, by, step)
            if len(rows) > _MOST_ROWS:
                raise TooLarge
        return rows

    async def last_hour(self) -> list[dict[str, int]]:
        """The `time` and the counts of each minute, oldest first. The last is still filling."""
        await self._counting.try_to_catch_up()
        end = floor(self._clock.now(), MINUTE) + MINUTE
        rows = await self._add_up(TOTALS, [Stretch(MINUTE, end - HOUR, end)], {}, (), MINUTE)
        counts = {row[0]: row[1:-1] for row in rows}
        return [
            {"time": time, **dict(zip(COUNTS, counts.get(time, [0] * len(COUNTS)), strict=True))}
            for time in range(end - HOUR, end, MINUTE)
        ]


def _total(rows: Sequence[Row], waits: str) -> Row:
    return (*(sum(row[place] for row in rows) for place in range(-len(COUNTS) - 1, -1)), waits)

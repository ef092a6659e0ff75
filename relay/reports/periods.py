"""The lengths of time that roll-ups cover. All are in UTC, and each starts at a multiple of its length."""

from collections.abc import Mapping, Sequence
from typing import Final

from relay.store.rollups import Stretch

MINUTE: Final = 60  # Only totals are kept by the minute, for the dashboard's overview.
HOUR: Final = 3600
DAY: Final = 86400
# Each is made from the one before, once it has ended. A long report thus reads few periods.
SPANS: Final = (HOUR, 6 * HOUR, DAY, 4 * DAY, 16 * DAY, 64 * DAY)
HOURS_LAST: Final = 7 * DAY


def floor(time: float, span: int) -> int:
    return int(time // span) * span


def ceiling(time: float, span: int) -> int:
    return -floor(-time, span)


def cover(since: int, until: int, spans: Sequence[int], merged: Mapping[int, int]) -> list[Stretch]:
    """The fewest periods that fill this time. `merged` says up to when those of each span have been made."""
    if since >= until:
        return []
    *shorter, span = spans
    if not shorter:
        return [Stretch(span, since, until)]
    first, end = ceiling(since, span), min(floor(until, span), merged.get(span, 0))
    if first >= end:
        return cover(since, until, shorter, merged)
    return [
        *cover(since, first, shorter, merged),
        Stretch(span, first, end),
        *cover(end, until, shorter, merged),
    ]

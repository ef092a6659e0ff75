"""Keeping a period's rows few, whatever the mail was like. Folding never changes a total, nor a user's."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from math import sqrt
from operator import itemgetter
from typing import Any, Final, NamedTuple

from relay.reports import waits
from relay.store.rollups import FIELDS, OTHER, Row

_SPARE_ROWS: Final = 1000  # For the busiest users to share, however many users there are.
_USER: Final = FIELDS.index("user")
_counts: Final = itemgetter(slice(len(FIELDS), -1))
_waits: Final = itemgetter(-1)


class Cut(NamedTuple):
    """A copy of the roll-ups that keeps only some fields apart, so that a report on those reads few rows."""

    fields: tuple[str, ...]  # Where rows are short, the later ones are the first to turn into "other".
    most_rows: int  # For each period.


# Smallest first. Rows are stored with their cut's place in this list, so add only at its end.
CUTS: Final = (
    Cut((), 1),
    Cut(("class", "source", "cause"), 1000),
    Cut(("site",), 200),
    Cut(("sender_domain",), 400),
    Cut(("tag",), 200),
    Cut(("site", "source", "class", "cause"), 600),
    Cut(FIELDS, 5000),
)


def cut_with(fields: Collection[str]) -> int:
    return next(number for number, cut in enumerate(CUTS) if set(fields) <= set(cut.fields))


def fold_all(rows: Sequence[Row]) -> list[list[Row]]:
    """For each cut. Those that need only the fields below share one pass over the rows."""
    shared = Cut(("site", "source", "class", "cause"), len(rows))
    fewer = fold(rows, shared)
    return [fold(fewer if set(cut.fields) <= set(shared.fields) else rows, cut) for cut in CUTS]


def fold(rows: Sequence[Row], cut: Cut) -> list[Row]:
    """Add up the rows that are alike in the cut's fields. If too many remain, rare values become "other"."""
    places = [FIELDS.index(name) for name in cut.fields]
    most = cut.most_rows
    if _USER in places:
        most = max(most, len({row[_USER] for row in rows}) + _SPARE_ROWS)
    return [_sum(group, places) for group in _split(rows, places, most)] if rows else []


def _split(rows: Sequence[Row], places: Sequence[int], most: int) -> list[Sequence[Row]]:
    """Into `most` groups at most, field by field. A value with more mail may have more groups under it."""
    if most == 1:
        return [rows]
    if len(rows) <= most or len(set(map(itemgetter(*places), rows))) <= most:
        return list(_grouped(rows, places).values())
    by_value = _grouped(rows, places[:1])
    if places[0] != _USER and len(by_value) > most // 2 + 1:
        rare = by_value.pop(OTHER, [])
        for value in sorted(by_value, key=lambda value: _weight(by_value[value]))[: -(most // 2)]:
            rare += by_value.pop(value)
        by_value[OTHER] = rare
    # The square root leaves room for small senders beside a huge one. What one cannot use goes to the next.
    claims = sorted(((sqrt(_weight(own)), own) for own in by_value.values() if own), key=itemgetter(0))
    spare, unserved = most - len(claims), sum(claim for claim, _ in claims)
    groups: list[Sequence[Row]] = []
    for claim, own in claims:
        share = min(spare, int(spare * claim / unserved))
        parts = _split(own, places[1:], 1 + share) if places[1:] else [own]
        groups += parts
        spare, unserved = spare - len(parts) + 1, unserved - claim
    return groups


def _grouped(rows: Iterable[Row], places: Sequence[int]) -> dict[Any, list[Row]]:
    groups, key = defaultdict[Any, list[Row]](list), itemgetter(*places)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _weight(rows: Iterable[Row]) -> int:
    return sum(map(sum, map(_counts, rows)))


def _sum(rows: Sequence[Row], places: Sequence[int]) -> Row:
    """A field keeps its value if the rows agree on it."""
    values = [""] * len(FIELDS)
    if len(rows) == 1:
        for place in places:
            values[place] = rows[0][place]
        return (*values, *rows[0][len(FIELDS) :])
    columns = list(zip(*rows, strict=True))
    for place in places:
        first = columns[place][0]
        values[place] = first if columns[place].count(first) == len(rows) else OTHER
    return (*values, *map(sum, _counts(columns)), waits.added(_waits(columns)))

"""The roll-ups' table, and the sums of events that fill it. `relay.reports` decides what goes in."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import msgspec

from relay.core.model import NEVER
from relay.store import notes
from relay.store.change import Note
from relay.store.database import Columns, Database

FIELDS: Final = ("user", "site", "class", "sender_domain", "tag", "source", "cause")
COUNTS: Final = (
    "accepted", "delivered", "deferred", "failed", "cancelled", "bounced", "complained", "unsubscribed",
)  # fmt: skip
OTHER: Final = "other"  # In place of rare values. It is stored as NULL, which takes no room.
TOTALS: Final = 0  # The cut that keeps no field apart. Every period with any row has one of these.

# A value for each of FIELDS, a number for each of COUNTS, and a histogram of the times to delivery.
Row = tuple[Any, ...]

_FOLDED: Final = FIELDS[1:]
_READ: Final = {"user": "username"} | {name: f"COALESCE({name}, '{OTHER}')" for name in _FOLDED}
_STORED: Final = Columns(
    "span int, cut int, start int, number int, username text, "
    + ", ".join([*(f"{name} text" for name in _FOLDED), *(f"{name} int" for name in COUNTS), "waits text"])
)
_WRITTEN: Final = [f"NULLIF({name}, '{OTHER}')" if name in _FOLDED else name for name in _STORED.names]
_INSERT: Final = f"INSERT INTO rollups ({_STORED.listed}) SELECT {', '.join(_WRITTEN)} FROM ({{rows}}) AS new"
_CUTS: Final = ", ".join(map(str, range(16)))  # Naming them all lets the key find a period's rows.
_WITHIN: Final = "rollups WHERE cut = ? AND span = ? AND start >= ? AND start < ?"
_NOTE: Final = ("reports", "progress")


class Period(NamedTuple):
    span: int  # Its length in seconds.
    start: int


class Stretch(NamedTuple):
    """The periods of one span that start from `since` and before `until`."""

    span: int
    since: int
    until: int


class Progress(msgspec.Struct, frozen=True):
    """How far the roll-ups have come. It changes in the same transaction as their rows."""

    counted: int = 0  # The id of the last event.
    numbered: int = 0  # How many rows were ever written.
    renamed: int = 0  # How many times a user's rows were given another name.
    merged: dict[int, int] = {}  # By span: the time up to which its periods have been made.
    kept: dict[int, int] = {}  # By span: the time before which its periods have been dropped.
    loose: list[tuple[Period, int]] = []  # The rows that each period has gained since it was last folded.


class EventSum(NamedTuple):
    """Events of one minute that are alike. The fields from `user` to `cause` are FIELDS."""

    minute: int
    type: str
    user: str
    site: str
    mail_class: str
    sender: str  # What follows the first @, which is the domain unless a quoted local part has one too.
    tag: str
    source: str
    cause: str
    events: int
    waits: str | None  # Of deliveries: the milliseconds that each took, with commas between.


def progress(db: Database) -> Progress:
    return msgspec.json.decode(notes.read(db, *_NOTE) or "{}", type=Progress)


def sum_events(db: Database, after: int, most: int) -> tuple[int, list[EventSum]]:
    """The id of the last of the next `most` events, and their sums.

    Ids are committed in order (see `apply`), so none that is lower than the highest can still appear.
    """
    [(first, latest)] = db.execute(
        "SELECT (SELECT min(id) FROM events WHERE id > ?), (SELECT max(id) FROM events)", [after]
    )
    if first is None:
        return after, []
    last = min(first + most - 1, latest)

    def told(key: str, otherwise: str = "NULL") -> str:
        return f"COALESCE({otherwise}, {db.json_text('e.detail', key)}, '')"

    def of_attempt(key: str) -> str:
        """An attempt's row may have moved on since, but that of a delivery, and so of feedback, has not."""
        return told(key, f"CASE WHEN e.type NOT IN ('deferred', 'failed') THEN r.{key} END")

    at_sign = f"{'strpos' if db.shared else 'instr'}(m.sender, '@')"
    send_at = f"CAST({db.json_text('m.options', 'send_at')} AS {db.types['real']})"
    began = f"CASE WHEN {send_at} > m.created THEN {send_at} ELSE m.created END"
    whole = "CAST(floor({}) AS bigint)" if db.shared else "CAST({} AS INTEGER)"
    wait = f"CASE WHEN e.type = 'delivered' THEN {whole.format(f'(e.time - {began}) * 1000')} END"
    keys = [
        whole.format("e.time / 60") + " * 60", "e.type", told("user", "m.username"), of_attempt("site"),
        "COALESCE(m.class, '')", told("sender_domain", f"substr(m.sender, {at_sign} + 1)"),
        "COALESCE(m.tag, '')", of_attempt("source"), told("cause"),
    ]  # fmt: skip
    rest = f"""events e LEFT JOIN messages m ON m.id = e.message
        LEFT JOIN recipients r ON r.id = CASE WHEN e.type <> 'accepted' THEN e.recipient END
        WHERE e.id > ? AND e.id <= ? AND e.type || '' IN {COUNTS} GROUP BY {_positions(keys)}"""
    return last, db.select(EventSum, [*keys, "count(*)", db.joined(wait, ",")], rest, [after, last])


def rows_of(db: Database, cut: int, stretch: Stretch) -> list[Row]:
    return db.select(tuple[Any, ...], [*_READ.values(), *COUNTS, "waits"], _WITHIN, [cut, *stretch])


def first_starts(db: Database, from_times: Mapping[int, int]) -> dict[int, int]:
    """By span, the start of its first period from the given time on, if it has one."""
    sql = f"SELECT min(start) FROM rollups WHERE span = ? AND cut = {TOTALS} AND start >= ?"
    found = {span: db.value(sql, [span, since]) for span, since in from_times.items()}
    return {span: start for span, start in found.items() if start is not None}


def advance(
    db: Database,
    before: Progress,
    after: Progress,
    dropped: Sequence[Stretch],
    added: Mapping[tuple[Period, int], Sequence[Row]],
) -> bool:
    """Take one step, unless another relay has taken one since `before`. `added` is by period and cut."""
    db.take_turns("rollups")
    if progress(db) != before:
        return False
    for stretch in dropped:
        db.execute(
            f"DELETE FROM rollups WHERE span = ? AND cut IN ({_CUTS}) AND start >= ? AND start < ?", stretch
        )
    stored: list[Row] = []
    for ((span, start), cut), rows in added.items():
        stored += [(span, cut, start, n, *row) for n, row in enumerate(rows, before.numbered + len(stored))]
    if stored:
        db.with_rows(_INSERT, _STORED, stored)
    after = msgspec.structs.replace(after, numbered=before.numbered + len(stored))
    notes.write(db, [Note(*_NOTE, msgspec.json.encode(after).decode(), NEVER)])
    return True


def rename_user(db: Database, old: str, new: str) -> None:
    db.take_turns("rollups")
    before = progress(db)
    span = 0
    while span := db.value("SELECT min(span) FROM rollups WHERE span > ?", [span]):
        condition, named = db.among("start", _starts(db, Stretch(span, 0, int(NEVER))))
        sql = f"UPDATE rollups SET username = ? WHERE span = ? AND cut IN ({_CUTS}) AND {condition}"
        db.execute(f"{sql} AND username = ?", [new, span, named, old])
    # A step that was worked out with the old name must not be committed.
    advance(db, before, msgspec.structs.replace(before, renamed=before.renamed + 1), [], {})


def forget(db: Database) -> None:
    db.execute("DELETE FROM rollups")
    counted = db.value("SELECT max(id) FROM events") or 0
    advance(db, progress(db), Progress(counted), [], {})


def periods_in(db: Database, stretches: Sequence[Stretch]) -> list[Period]:
    """Those that have rows."""
    return [Period(stretch.span, start) for stretch in stretches for start in _starts(db, stretch)]


def add_up(
    db: Database, cut: int, periods: Sequence[Period], wanted: Mapping[str, str], by: Sequence[str], step: int
) -> list[Row]:
    """The sums of the rows that have the `wanted` values.

    Each has the start of its `step` of time unless that is 0, its values of `by`, its counts and its waits.
    """
    listed = ", ".join(["start", *(f"{_READ[name]} AS by_{name}" for name in by), *COUNTS, "waits"])
    matches = "".join(f" AND {_READ[name]} = ?" for name in wanted)
    selects, values = [], list[object]()
    for span in {period.span for period in periods}:
        condition, named = db.among("start", [period.start for period in periods if period.span == span])
        selects.append(f"SELECT {listed} FROM rollups WHERE cut = ? AND span = ? AND {condition}{matches}")
        values += [cut, span, named, *wanted.values()]
    if not (rows := " UNION ALL ".join(selects)):
        return []
    keys = [f"start / {step} * {step}"] if step else []
    keys += [f"by_{name}" for name in by]
    sums = [*(f"sum({name})" for name in COUNTS), f"COALESCE({db.joined('waits', '')}, '')"]
    rest = f"({rows}) AS found" + (f" GROUP BY {_positions(keys)}" if keys else "")
    found = db.select(tuple[Any, ...], keys + sums, rest, values)
    return [row for row in found if None not in row]  # The sums of no rows at all are NULL.


def _starts(db: Database, stretch: Stretch) -> list[int]:
    """Of the periods that have rows. With these named one by one, the key leads straight to a user's."""
    return [start for (start,) in db.select(tuple[int], ["DISTINCT start"], _WITHIN, [TOTALS, *stretch])]


def _positions(columns: Sequence[str]) -> str:
    return ", ".join(str(n + 1) for n in range(len(columns)))

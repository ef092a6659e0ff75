"""Reading recipients, with their messages, for the scheduler."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import msgspec

from relay.core.model import NEVER, Content, Message, Options, Recipient, State
from relay.store import bodies
from relay.store.database import Database

_RECIPIENT_COLUMNS: Final = [f"r.{name}" for name in Recipient.__struct_fields__]
_RecipientRow: Any = tuple[
    int, int, str, str, float, float, str, str, State, int, int, int, str, str, str, str, str, str, float,
    int, int, str, str, float, str,
]  # fmt: skip
_MESSAGE_COLUMNS: Final = (
    "id", "count", "sender", "class", "created", "expires", "size", "message_id", "subject", "client",
    "username", "tag", "options",
)  # fmt: skip
_MessageRow: Any = tuple[int, int, str, str, float, float, int, str, str, str, str, str, str]
_read_options: Final = msgspec.json.Decoder(Options).decode
_LARGEST_READ_AHEAD: Final = 32 * 1024


def messages(db: Database, ids: Iterable[int]) -> dict[int, Message]:
    condition, listed = db.among("id", ids)
    rows: list[Any] = db.select(_MessageRow, _MESSAGE_COLUMNS, f"messages WHERE {condition}", [listed])
    found = {row[0]: Message(*row[:-1]) for row in rows}
    for row in rows:
        if row[-1]:
            found[row[0]].options = _read_options(row[-1])
    return found


def _with_messages(db: Database, rows: Sequence[Any]) -> list[Recipient]:
    known = messages(db, {row[1] for row in rows}) if rows else {}
    # Retention may take a message between the two reads.
    return [Recipient(row[0], known[row[1]], *row[2:]) for row in rows if row[1] in known]


def select(db: Database, rest: str, parameters: Sequence[object]) -> list[Recipient]:
    """`rest` follows "FROM recipients r"."""
    return _with_messages(
        db, db.select(_RecipientRow, _RECIPIENT_COLUMNS, f"recipients r {rest}", parameters)
    )


def by_id(db: Database, ids: Iterable[int]) -> list[Recipient]:
    condition, listed = db.among("r.id", ids)
    return select(db, f"WHERE {condition} ORDER BY r.id", [listed])


def of_message(db: Database, message: int) -> list[Recipient]:
    last = "(SELECT id + count - 1 FROM messages WHERE id = ?)"
    return select(db, f"WHERE r.id BETWEEN ? AND {last} ORDER BY r.id", [message, message])


def of_messages(db: Database, ids: set[int], addresses: set[str]) -> list[Recipient]:
    """The rows of these messages whose addresses, in lower case, are among these."""
    known = messages(db, ids) if ids else {}
    numbers = [number for one in known.values() for number in range(one.id, one.id + one.count)]
    condition, *listed = db.among("r.id", numbers)
    if len(numbers) > len(known) and all(map(str.isascii, addresses)):  # SQL's `lower` knows only ASCII.
        named, names = db.among("lower(r.address)", addresses)
        condition, listed = f"{condition} AND {named}", [*listed, names]
    rows: list[Any] = db.select(_RecipientRow, _RECIPIENT_COLUMNS, f"recipients r WHERE {condition}", listed)
    return [Recipient(row[0], known[row[1]], *row[2:]) for row in rows if row[2].lower() in addresses]


def highest_id(db: Database) -> int:
    return db.value("SELECT max(id) FROM recipients") or 0


def has_unfinished(db: Database) -> bool:
    return db.value("SELECT min(deadline) FROM recipients WHERE finished = 0") is not None


class LaneSummary(NamedTuple):
    lane: str
    rows: int
    due: float


def survey(db: Database, lanes: Iterable[str] | None = None) -> list[LaneSummary]:
    """The lanes that have unfinished rows: all, or those of these."""
    condition, *listed = ("true",) if lanes is None else db.among("lane", lanes)
    rest = f"recipients WHERE finished = 0 AND {condition} GROUP BY lane"
    return db.select(LaneSummary, ["lane", "count(*)", "min(due)"], rest, listed)


class Wanted(NamedTuple):
    lane: str
    limit: int
    in_memory: list[int]
    not_to: Sequence[str] = ()  # Addresses to leave out.


class Loaded(NamedTuple):
    rows: list[Recipient]  # Lane by lane, oldest first.
    contents: dict[int, Content]  # Of the small messages.
    next_due: dict[str, float]  # Of what is left in each lane.


def load_due(db: Database, wanted: Sequence[Wanted], now: float, byte_budget: int) -> Loaded:
    """Rows with a pending action are left out: nothing may be sent before that is carried out."""
    taken: list[Any] = []
    next_due = {}
    for lane, limit, in_memory, not_to in wanted:
        known, ids = db.among("r.id", in_memory)
        left_out, *addresses = db.among("r.address", not_to) if not_to else ("false",)
        rest = f"""recipients r WHERE r.finished = 0 AND r.lane = ? AND NOT ({known}) AND NOT ({left_out})
            AND NOT EXISTS (SELECT 1 FROM pending_actions WHERE recipient = r.id) ORDER BY r.due LIMIT ?"""
        rows: list[Any] = db.select(
            _RecipientRow, _RECIPIENT_COLUMNS, rest, [lane, ids, *addresses, limit + 1]
        )
        due = [row for row in rows[:limit] if row[4] <= now + 0.001]  # JSON rounds the last digits.
        next_due[lane] = rows[len(due)][4] if len(rows) > len(due) else NEVER
        taken += due
    recipients = _with_messages(db, taken)
    small = []
    for number, size in {row.message.id: row.message.size for row in recipients}.items():
        if size <= min(_LARGEST_READ_AHEAD, byte_budget):
            small.append(number)
            byte_budget -= size
    return Loaded(recipients, bodies.read(db, small) if small else {}, next_due)


def in_lanes_of(owner: str) -> tuple[str, list[object]]:
    """A condition that the recipient `r` is in a lane that this relay leases. Without a name, it has all."""
    if not owner:
        return "true", []
    return "EXISTS (SELECT 1 FROM leases WHERE name = 'lane ' || r.lane AND token = ?)", [owner]


def overdue(
    db: Database, now: float, limit: int, excluded: Iterable[int], owner: str
) -> tuple[list[Recipient], float]:
    """Unfinished rows whose deadline has come, and the next deadline after now."""
    condition, listed = db.among("r.id", excluded)
    ours, whose = in_lanes_of(owner)
    rest = f"WHERE r.finished = 0 AND r.deadline <= ? AND NOT ({condition}) AND {ours}"
    rows = select(db, f"{rest} ORDER BY r.deadline LIMIT ?", [now, listed, *whose, limit])
    if len(rows) == limit:  # Take the rest of the last message too: rows that fail together share one DSN.
        last, known = rows[-1], {row.id for row in rows}
        rows += [
            row
            for row in of_message(db, last.message.id)
            if row.id not in known and not row.finished and row.deadline == last.deadline
        ]
    upcoming = db.value("SELECT min(deadline) FROM recipients WHERE finished = 0 AND deadline > ?", [now])
    return rows, upcoming or NEVER


def deferred_for(db: Database, cause: str, lanes: Iterable[str]) -> list[int]:
    """The queued rows of these lanes whose last attempt failed for this cause."""
    condition, listed = db.among("lane", lanes)
    rest = f"recipients WHERE finished = 0 AND {condition} AND state = 'queued' AND cause = ?"
    return [number for (number,) in db.select(tuple[int], ["id"], rest, [listed, cause])]

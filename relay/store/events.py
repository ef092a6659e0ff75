"""Reading the event log in its public form."""

from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import msgspec

from relay.core.bounces.provider_ids import provider_id_in
from relay.core.ids import queue_id
from relay.core.keys import route_named_by
from relay.core.model import NEVER, EventType, Options, State
from relay.core.units import format_time
from relay.store import rows as stored
from relay.store.database import Database

_MOST_EXAMINED: Final = 50_000  # By one filtered read.
# These may have no message, and then name their user in their detail.
_NAME_THEIR_USER: Final = ("refused", "unsubscribed", "user_suspended", "user_resumed")
_LATER: Final = (EventType.CONFIRMED, EventType.BOUNCED, EventType.COMPLAINED, EventType.UNSUBSCRIBED)


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """One thing that happened. Empty fields are left out of its JSON."""

    # The fields down to `duration` are in the order of `_COLUMNS`.
    id: str = ""
    type: str = ""
    time: str = ""
    queue_id: str = ""
    message_id: str = ""
    sender: str = ""
    recipient: str = ""
    mail_class: str = msgspec.field(default="", name="class")
    user: str = ""
    tag: str = ""
    metadata: dict[str, Any] | None = None
    attempt: int = 0
    status: str = ""
    reply: str = ""
    host: str = ""
    source: str = ""
    site: str = ""
    tls: str = ""
    duration: float | None = None
    route: str = ""
    provider_id: str = ""
    reason: str = ""
    cause: str = ""
    next_attempt: str = ""
    expires: str = ""
    client: str = ""
    feedback_type: str = ""
    destination: str = ""
    scope: str = ""
    domain: str = ""
    sender_domain: str = ""
    until: str = ""


class Page(NamedTuple):
    events: list[Event]
    cursor: int  # The last id examined, whether or not it matched. Read on after this one.
    more: bool  # The log goes on past the cursor, even if this page is empty.


def _if_delivered(column: str, otherwise: str = "''") -> str:
    """The row of any other event may have moved on since."""
    return f"CASE WHEN e.type = 'delivered' AND r.id IS NOT NULL THEN r.{column} ELSE {otherwise} END"


_COLUMNS: Final = [
    "CAST(e.id AS TEXT)", "e.type", "e.time", "e.message",
    *(f"COALESCE({column},'')" for column in ("m.message_id", "m.sender", "r.address", "m.class")),
    "COALESCE(m.username,'')", "COALESCE(m.tag,'')", "NULLIF(m.options,'')",
    _if_delivered("attempts", "0"), *map(_if_delivered, ("status", "reply", "host", "source")),
    *map(_if_delivered, ("site", "tls")),
    "CASE WHEN e.type = 'delivered' AND r.site <> '' THEN r.duration END", "e.detail",
]  # fmt: skip
_Row: Any = tuple[
    str,
    str,
    float,
    int,
    str,
    str,
    str,
    str,
    str,
    str,
    Any,
    int,
    str,
    str,
    str,
    str,
    str,
    str,
    float | None,
    str,
]
_TABLES: Final = (
    "events e LEFT JOIN messages m ON m.id = e.message LEFT JOIN recipients r ON r.id = e.recipient"
)

_FIELD_BY_KEY: Final = dict(zip(Event.__struct_encode_fields__, Event.__struct_fields__, strict=True))
_FRACTIONS: Final = tuple(f"{thousandths:03}Z" for thousandths in range(1000))
_read_options: Final = msgspec.json.Decoder(Options).decode
_read_detail: Final = msgspec.json.Decoder(dict[str, Any]).decode


def latest_id(db: Database) -> int:
    return db.value("SELECT max(id) FROM events") or 0


def read(
    db: Database,
    *,
    after: int = 0,
    limit: int = 1000,
    types: Sequence[str] = (),
    users: Sequence[str] = (),
    message: int | None = None,
) -> Page:
    """Up to `limit` events, oldest first. One call examines a bounded stretch of the log."""
    [(first, latest)] = db.execute(
        "SELECT (SELECT min(id) FROM events WHERE id > ?), (SELECT max(id) FROM events)", [after]
    )
    if first is None:
        return Page([], after, more=False)
    last = min(first + max(limit, _MOST_EXAMINED) - 1, latest)
    conditions: list[tuple[str, object]] = [("e.id > ?", after), ("e.id <= ?", last), ("e.type <> ?", "")]
    if types:
        conditions.append(db.among("e.type", [str(kind) for kind in types]))
    if message is not None:
        conditions.append(("e.message = ?", message))
    if users:
        condition, listed = db.among("m.username", users)
        conditions.append((f"({condition} OR e.type IN {_NAME_THEIR_USER})", listed))
    where = " AND ".join(condition for condition, _ in conditions)
    events = select(db, f"{where} ORDER BY e.id LIMIT ?", [*(value for _, value in conditions), limit])
    cursor = int(events[-1].id) if len(events) == limit else last
    if users:
        events = [event for event in events if event.user in users]
    return Page(events, cursor, more=cursor < latest)


def timeline(db: Database, message: int) -> list[Event]:
    """All that happened to a message, in order. `accepted` and `delivered` come from its rows, with no id."""
    rows = stored.of_message(db, message)
    accepted, delivered = [], []
    for row in rows:
        m = row.message
        event = Event(
            "", EventType.ACCEPTED.value, format_time(m.created), queue_id(m.id), m.message_id, m.sender,
            row.address, m.mail_class, m.user, m.tag, m.options.metadata,
        )  # fmt: skip
        accepted.append(event)
        if row.state is State.DELIVERED:
            event = msgspec.structs.replace(
                event, type=EventType.DELIVERED.value, time=format_time(row.finished), attempt=row.attempts,
                status=row.status, reply=row.reply, host=row.host, source=row.source, site=row.site,
                tls=row.tls, duration=row.duration if row.site else None,
            )  # fmt: skip
            _name_route(event)
            delivered.append(event)
    others = select(db, "e.message = ? AND e.detail <> '' ORDER BY e.id", [message])
    feedback = (*_LATER, EventType.SUPPRESSED)
    return accepted + sorted(others + delivered, key=lambda event: (event.time, event.type in feedback))


class Later(NamedTuple):
    """Something that was heard of a recipient after its delivery."""

    type: str
    time: float
    detail: dict[str, Any]


def later(db: Database, messages: Iterable[int]) -> dict[int, list[Later]]:
    """For the recipients of these messages that have any, by id and in order."""
    condition, listed = db.among("message", messages)
    kinds = ", ".join(f"'{kind}'" for kind in _LATER)
    rest = f"events WHERE {condition} AND detail <> '' AND type IN ({kinds})"
    columns = ["id", "recipient", "type", "time", "detail"]
    found: dict[int, list[Later]] = {}
    for _, row, kind, time, detail in sorted(
        db.select(tuple[int, int, str, float, str], columns, rest, [listed])
    ):
        found.setdefault(row, []).append(Later(kind, time, _read_detail(detail)))
    return found


def waiting_after(db: Database, after: int) -> tuple[int, float | None]:
    """About how many events follow this id, and the time of the first."""
    rows = db.execute(
        "SELECT (SELECT max(id) FROM events) - id + 1, time FROM events"
        " WHERE id > ? AND type <> '' ORDER BY id LIMIT 1",
        [after],
    )
    return (rows[0][0], rows[0][1]) if rows else (0, None)


def last_id_before(db: Database, after: int, when: float) -> int:
    """The end of the run of events that follow `after` and are older than `when`; else `after`."""
    newer = db.value("SELECT id FROM events WHERE id > ? AND time >= ? ORDER BY id LIMIT 1", [after, when])
    older = db.value("SELECT max(id) FROM events WHERE id > ? AND id < ?", [after, newer or 2**62])
    return older or after


def waiting_since(db: Database, now: float) -> float | None:
    """When the oldest queued mail began to wait. Mail that is held, or set for later, is not waiting."""
    # The first pass reads only the index by lane, and the second seldom more than one row.
    # The test of `lane`, and each "+ 0", keep the planner to that.
    first = db.value(
        "SELECT min(id + 0) FROM recipients WHERE finished = 0 AND lane > '' AND due < ?", [NEVER]
    )
    waiting = "r.finished + 0 = 0 AND r.due < ? AND (r.due <= ? OR r.attempts > 0)"
    rest = f"WHERE r.id >= ? AND {waiting} ORDER BY r.id LIMIT 1"
    rows = stored.select(db, rest, [first, NEVER, now]) if first else []
    return max(rows[0].message.created, rows[0].message.options.send_at) if rows else None


def select(db: Database, where: str, parameters: Sequence[object]) -> list[Event]:
    return _completed(db.select(_Row, _COLUMNS, f"{_TABLES} WHERE {where}", parameters))


def _completed(rows: Iterable[Any]) -> list[Event]:
    """Does what portable SQL cannot. Every event that a webhook gets passes through this loop."""
    events, second, prefix = [], 0, ""
    for row in rows:
        event = Event(*row[:-1])
        whole, thousandths = divmod(int(row[2] * 1000 + 0.001), 1000)
        if whole != second:
            second, prefix = whole, format_time(whole)[:-4]
        event.time = prefix + _FRACTIONS[thousandths]
        event.queue_id = queue_id(row[3]) if row[3] else ""
        if row[10]:
            event.metadata = _read_options(row[10]).metadata
        if row[-1]:
            for key, value in _read_detail(row[-1]).items():
                if value and key in _FIELD_BY_KEY:  # A newer relay on the same store may know more keys.
                    setattr(event, _FIELD_BY_KEY[key], value)
        if event.site:
            _name_route(event)
        events.append(event)
    return events


def _name_route(event: Event) -> None:
    event.route = route_named_by(event.site) or ""
    if event.route and event.type == "delivered":
        event.provider_id = provider_id_in(event.reply)

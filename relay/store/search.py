"""An operator's searches. They make do with the indexes that delivery needs, and else scan in order of id."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, NamedTuple

import msgspec

from relay.core.ids import MOST_RECIPIENTS
from relay.core.model import NEVER, UNFINISHED, Action, Recipient, State
from relay.store import rows as stored
from relay.store.conditions import Conditions
from relay.store.database import Database

LAST_ID: Final = 2**63 - 1
_FEW: Final = 30_000  # Sorting so many ids from an index is quicker than scanning the table for them.
_GROUPED_AT_ONCE: Final = 50_000
_RECENT_EVENTS: Final = 100_000
_AWAITING: Final = "IN (SELECT recipient FROM pending_actions WHERE action = ?)"
_GROUP_COLUMNS: Final = {
    "reply": "replace(r.reply,r.address,'...')",
    "cause": "r.cause",
    "domain": "r.lane",
    "class": "r.lane",
    "state": "r.state",
    "client": "m.client",
    "sender": "m.sender",
    "tag": "m.tag",
    "user": "m.username",
}


class Search(msgspec.Struct, frozen=True, kw_only=True):
    """None matches anything. Addresses ignore case, and in them and `client`, `*` is wild."""

    states: frozenset[State] = frozenset(State)
    after: int = 0  # Recipients' ids, which sort by time.
    up_to: int = LAST_ID
    messages: tuple[int, ...] = ()
    domain: str | None = None
    recipient: str | None = None
    cause: str | None = None
    reply: str | None = None
    # Lanes whose destination is down with this cause and reply, which stand for those of rows never tried.
    down_lanes: tuple[str, ...] = ()
    sender: str | None = None
    mail_class: str | None = None
    message_id: str | None = None
    subject: str | None = None
    tag: str | None = None
    client: str | None = None
    user: str | None = None
    not_resent: bool = False
    or_awaiting: Action | None = None  # Unfinished rows with this action pending count as in `states`.


class _Plan(NamedTuple):
    source: str  # What follows FROM.
    values: list[object]
    order: tuple[str, ...]
    scans: bool


def _on_recipients(db: Database, search: Search) -> Conditions:
    conditions = Conditions(db)
    if search.states == {State.FAILED}:
        conditions.add("r.state = 'failed'")  # In the words of its index.
    elif search.states == UNFINISHED:
        conditions.add("r.finished + 0 = 0")  # The "+ 0" keeps the planner from an index in another order.
    elif search.states != set(State):
        in_states = f"r.state IN ({', '.join(repr(state.value) for state in sorted(search.states))})"
        if action := search.or_awaiting:
            conditions.add(f"({in_states} OR r.finished + 0 = 0 AND r.id {_AWAITING})", action.value)
        else:
            conditions.add(in_states)
    conditions.in_domain("r.lane", search.domain)
    conditions.like("r.address", search.recipient)
    if search.not_resent:
        conditions.add("r.resent_as = 0")
    last = Conditions(db)
    last.equal("r.cause", search.cause)
    last.containing("r.reply", search.reply)
    if last.parts and search.down_lanes:
        in_lanes, lanes = db.among("r.lane", search.down_lanes)
        conditions.add(f"({last} OR r.cause = '' AND r.finished + 0 = 0 AND {in_lanes})", *last.values, lanes)
    else:
        conditions.include(last)
    return conditions


def _on_messages(db: Database, search: Search) -> Conditions:
    conditions = Conditions(db)
    if search.messages:
        conditions.add(*db.among("m.id", search.messages))
    conditions.equal("m.class", search.mail_class)
    conditions.equal("m.tag", search.tag)
    conditions.equal("m.username", search.user)
    if search.message_id is not None:
        bare = search.message_id.strip().removeprefix("<").removesuffix(">")
        conditions.add("m.message_id IN (?, ?)", f"<{bare}>", bare)
    conditions.like("m.sender", search.sender)
    conditions.like("m.client", search.client)
    conditions.containing("m.subject", search.subject)
    return conditions


def _few_waiting(db: Database, search: Search) -> Conditions | None:
    """What the lanes' index can say of the search, if that leaves few rows."""
    if search.messages or not search.states <= UNFINISHED:
        return None
    indexed = Conditions(db)  # Any condition on the lane leads the planner to that index.
    indexed.add("finished = 0" if search.domain else "finished = 0 AND lane >= ''")
    indexed.in_domain("lane", search.domain)
    if search.states == {State.HELD}:
        indexed.add("due >= ?", NEVER)
    found = db.value(
        f"SELECT count(*) FROM (SELECT 1 FROM recipients WHERE {indexed} LIMIT ?) AS some_rows",
        [*indexed.values, _FEW],
    )
    return indexed if found < _FEW else None


def _plan(db: Database, search: Search, *, with_messages: bool = False) -> _Plan:
    """SQLite takes the tables of a CROSS JOIN in the order given."""
    where, on_messages, few = Conditions(db), _on_messages(db, search), _few_waiting(db, search)
    tables, bounded = "recipients r", "r.id + 0"
    order: tuple[str, ...] = ("r.id",)
    if search.messages or (on_messages.parts and not few and search.states != {State.FAILED}):
        tables, order = "messages m CROSS JOIN recipients r", ("m.id", "r.id")
        if not search.messages:
            where.add("m.id > ? AND m.id <= ?", search.after - MOST_RECIPIENTS, search.up_to)
        where.add("r.id BETWEEN m.id AND m.id + m.count - 1")
    else:
        if few and search.or_awaiting:
            awaiting = "SELECT recipient FROM pending_actions"
            where.add(f"r.id IN (SELECT id FROM recipients WHERE {few} UNION {awaiting})", *few.values)
        elif few:
            where.add(f"r.id IN (SELECT id FROM recipients WHERE {few})", *few.values)
        else:
            bounded = "r.id"
        if on_messages.parts or with_messages:
            tables += " CROSS JOIN messages m"
            where.add("m.id = r.message")
    where.add(f"{bounded} > ? AND {bounded} <= ?", search.after, search.up_to)
    where.include(_on_recipients(db, search))
    where.include(on_messages)
    return _Plan(f"{tables} WHERE {where}", where.values, order, scans=not (few or search.messages))


def find_ids(db: Database, search: Search, limit: int, *, newest_first: bool = False) -> list[int]:
    plan = _plan(db, search)
    order = ", ".join(f"{column} DESC" if newest_first else column for column in plan.order)
    found = db.select(tuple[int], ["r.id"], f"{plan.source} ORDER BY {order} LIMIT ?", [*plan.values, limit])
    return [number for (number,) in found]


def find(db: Database, search: Search, limit: int, *, newest_first: bool = False) -> list[Recipient]:
    rows = stored.by_id(db, find_ids(db, search, limit, newest_first=newest_first))
    return rows[::-1] if newest_first else rows


def count(db: Database, search: Search) -> int:
    plan = _plan(db, search)
    found: int = db.value(f"SELECT count(*) FROM {plan.source}", plan.values)
    return found


class Tally(NamedTuple):
    value: str  # By domain or class: the lane.
    untried_lane: str  # By cause or reply: the lane, if these rows wait and have neither yet.
    rows: int


def tally(db: Database, search: Search, by: str) -> tuple[list[Tally], int | None]:
    """Counts over a stretch of the table, and the id after which the next stretch starts, if there is one."""
    column = _GROUP_COLUMNS[by]
    if column == "r.lane" and search == Search(states=UNFINISHED):
        return [Tally(lane, "", rows) for lane, rows, _ in stored.survey(db)], None
    joined = column.startswith("m.")
    plan, end = _plan(db, search, with_messages=joined), None
    if plan.scans:
        end = db.value(
            "SELECT id FROM recipients WHERE id > ? AND id < ? ORDER BY id LIMIT 1 OFFSET ?",
            [search.after, search.up_to, _GROUPED_AT_ONCE],
        )
        plan = _plan(db, msgspec.structs.replace(search, up_to=end or search.up_to), with_messages=joined)
    columns, groups = [column, "''", "count(*)"], "1"
    if by in ("cause", "reply"):
        untried = "CASE WHEN r.cause = '' AND r.finished = 0 THEN r.lane ELSE '' END"
        columns, groups = [column, untried, "count(*)"], "1, 2"
    return db.select(Tally, columns, f"{plan.source} GROUP BY {groups}", plan.values), end


def held_count(db: Database) -> int:
    found: int = db.value(
        "SELECT count(*) FROM recipients WHERE finished = 0 AND lane >= '' AND due >= ?", [NEVER]
    )
    return found


def recent_events(db: Database, since: float) -> tuple[float, Counter[str]]:
    """Counts by type, and the time from which they count: later than `since` if there are very many."""
    start = (db.value("SELECT max(id) FROM events") or 0) - _RECENT_EVENTS
    since = max(
        since, db.value("SELECT time FROM events WHERE id <= ? ORDER BY id DESC LIMIT 1", [start]) or 0
    )
    rest = "events WHERE id > ? AND time >= ? GROUP BY type"
    return since, Counter(dict(db.select(tuple[str, int], ["type", "count(*)"], rest, [start, since])))


def event_before_last(
    db: Database, how_many: int, types: Sequence[str], message: int | None, user: str | None
) -> int:
    """The id after which the last so many matching events come."""
    where = Conditions(db)
    if how_many and types:
        where.add(f"type IN ({', '.join('?' * len(types))})", *types)
    else:
        where.add("type <> ''")
    if how_many and message is not None:
        where.add("message = ?", message)
    if how_many and user is not None:
        where.add("EXISTS (SELECT 1 FROM messages m WHERE m.id = events.message AND m.username = ?)", user)
    sql = f"SELECT id FROM events WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?"
    return db.value(sql, [*where.values, how_many]) or 0

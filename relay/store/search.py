"""An operator's searches. They make do with the indexes that delivery needs, and else scan in order of id."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

import msgspec

from relay.core.ids import MOST_RECIPIENTS, time_of
from relay.core.model import BY_USER, NEVER, UNFINISHED, Action, Recipient, State
from relay.store import events
from relay.store import rows as stored
from relay.store.conditions import Conditions
from relay.store.database import Database
from relay.store.events import Event

LAST_ID: Final = 2**63 - 1
_FEW: Final = 30_000  # Sorting so many ids from an index is quicker than scanning the table for them.
_GROUPED_AT_ONCE: Final = 50_000
_FOR_A_PERSON: Final = ("paused", "absent", "route", "user", "domain", "key")  # No retry ends these waits.
_RECENT_EVENTS: Final = 100_000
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


class Waits(NamedTuple):
    """What the scheduler knows of why mail waits."""

    now: float
    lanes: Mapping[str, Sequence[str]]  # By why.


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
    why: str | None = None
    waits: Waits | None = None  # Needed to search or to count by why.
    feedback: str | None = None
    finished_after: float | None = None
    without_body: bool = False
    not_resent: bool = False
    not_held_by_operator: bool = False
    or_awaiting: tuple[Action, ...] = ()  # Unfinished rows with one of these pending count as in `states`.


class _Plan(NamedTuple):
    source: str  # What follows FROM.
    values: list[object]
    order: tuple[str, ...]
    scans: bool


def _why(db: Database, waits: Waits) -> tuple[str, list[object]]:
    """An expression for why a row waits. Its own refusal outranks its lane's, unless a person must act."""
    cases = Conditions(db)
    cases.add("WHEN r.finished > 0 THEN '' WHEN r.state = 'held' THEN 'held'")
    cases.add("WHEN r.cause = '' AND r.due > ? THEN 'scheduled'", waits.now + 0.001)
    for why, lanes in sorted(waits.lanes.items(), key=lambda pair: pair[0] not in _FOR_A_PERSON):
        in_lanes, listed = db.among("r.lane", lanes)
        untried = "" if why in _FOR_A_PERSON else "r.cause = '' AND "
        cases.add(f"WHEN {untried}{in_lanes} THEN '{why}'", listed)
    return f"CASE {' '.join(cases.parts)} WHEN r.cause = '' THEN 'turn' ELSE r.cause END", cases.values


def _with_implied_domain(db: Database, search: Search) -> Search:
    """The lanes' index can then find the recipient, unless it is an alias, whose mail may be in any lane."""
    _, at, domain = (search.recipient or "").rpartition("@")
    if search.domain or not at or "*" in domain or not domain.isascii():
        return search
    aliased = Conditions(db)
    aliased.like("alias", search.recipient)
    if db.value(f"SELECT 1 FROM recipients WHERE alias <> '' AND {aliased} LIMIT 1", aliased.values):
        return search
    return msgspec.structs.replace(search, domain=domain.lower())


def _literals(members: Iterable[State | Action]) -> str:
    return ", ".join(repr(member.value) for member in sorted(members))


def _has_index_by_state(search: Search) -> bool:
    return search.states == {State.FAILED} or (search.states == {State.HELD} and not search.or_awaiting)


def _on_recipients(db: Database, search: Search) -> Conditions:
    conditions, or_awaiting = Conditions(db), ""
    if search.or_awaiting:
        pending = f"SELECT recipient FROM pending_actions WHERE action IN ({_literals(search.or_awaiting)})"
        or_awaiting = f" OR r.finished + 0 = 0 AND r.id IN ({pending})"
    if _has_index_by_state(search):
        conditions.add(f"r.state = {_literals(search.states)}")  # In the words of its index.
    elif search.states == UNFINISHED:
        conditions.add("r.finished + 0 = 0")  # The "+ 0" keeps the planner from an index in another order.
    elif search.states != set(State):
        conditions.add(f"(r.state IN ({_literals(search.states)}){or_awaiting})")
    if search.not_held_by_operator:
        conditions.add(f"(r.state <> 'held' OR r.reason = ?{or_awaiting})", BY_USER)
    conditions.in_domain("r.lane", search.domain)
    names = Conditions(db)
    names.like("r.address", search.recipient)
    names.like("NULLIF(r.alias, '')", search.recipient)
    conditions.any_of(names)
    if search.why and search.waits:
        why, values = _why(db, search.waits)
        conditions.add(f"{why} = ?", *values, search.why)
    if search.feedback:  # The test of `detail` spares the usual events.
        conditions.add(
            "r.id IN (SELECT recipient FROM events WHERE detail <> '' AND type = ?)", search.feedback
        )
    if search.finished_after is not None:
        conditions.add("r.finished > 0 AND r.finished >= ?", search.finished_after)
    if search.without_body:
        conditions.add("NOT EXISTS (SELECT 1 FROM bodies WHERE id = r.message)")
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
    if search.messages or not search.states <= UNFINISHED or _has_index_by_state(search):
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
    search = _with_implied_domain(db, search)
    where, on_messages, few = Conditions(db), _on_messages(db, search), _few_waiting(db, search)
    tables, bounded = "recipients r", "r.id + 0"
    order: tuple[str, ...] = ("r.id",)
    if search.messages or (on_messages.parts and not few and not _has_index_by_state(search)):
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


def find_last_finished(db: Database, search: Search, limit: int, after_row: int) -> list[Recipient]:
    """The last to finish come first. A later page goes on after the row with the id `after_row`."""
    plan, place = _plan(db, search), "(r.finished, r.id) < (SELECT finished, id FROM recipients WHERE id = ?)"
    rest = f"{plan.source} AND (? = 0 OR {place}) ORDER BY r.finished DESC, r.id DESC LIMIT ?"
    found = db.select(tuple[int], ["r.id"], rest, [*plan.values, after_row, after_row, limit])
    rows = {row.id: row for row in stored.by_id(db, [number for (number,) in found])}
    return [rows[number] for (number,) in found if number in rows]


def find_refused(db: Database, search: Search, limit: int) -> list[Event]:
    """Newest first. They count as failed, and match no search that asks what only a stored message has."""
    needs_message = (
        search.messages, search.cause, search.why, search.feedback, search.mail_class, search.message_id,
        search.subject, search.tag,
    )  # fmt: skip
    if State.FAILED not in search.states or any(needs_message):
        return []
    where, said = Conditions(db), partial(db.json_text, "e.detail")
    where.add("e.message = 0 AND e.detail <> '' AND e.type = 'refused'")
    where.add("e.time >= ?", max(time_of(search.after + 1), search.finished_after or 0))
    where.add("e.time < ?", time_of(search.up_to + 1))
    where.like(said("recipient"), search.recipient)
    where.like(said("recipient"), search.domain and f"*@{search.domain}")
    where.like(f"COALESCE({said('sender')}, '')", search.sender)
    where.like(said("client"), search.client)
    where.equal(f"COALESCE({said('user')}, '')", search.user)
    where.containing(said("reply"), search.reply)
    return events.select(db, f"{where} ORDER BY e.id DESC LIMIT ?", [*where.values, limit])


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
    column, values = _why(db, search.waits) if by == "why" and search.waits else (_GROUP_COLUMNS[by], [])
    if search == Search(states=UNFINISHED) and by in ("domain", "class", "cause", "reply"):
        return _tally_all_waiting(db, column), None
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
    return db.select(Tally, columns, f"{plan.source} GROUP BY {groups}", [*values, *plan.values]), end


def _tally_all_waiting(db: Database, column: str) -> list[Tally]:
    """The lanes' index gives the counts without a sort. Of a deep queue, few rows have been tried."""
    counts = "recipients WHERE finished = 0 GROUP BY lane"
    by_lane = dict(db.select(tuple[str, int], ["lane", "count(*)"], counts))
    if column == "r.lane":
        return [Tally(lane, "", rows) for lane, rows in by_lane.items()]
    rest = "recipients r WHERE r.cause <> '' AND r.finished + 0 = 0 GROUP BY 1, 2"
    tried = Counter[str]()
    for value, lane, rows in db.select(Tally, [column, "r.lane", "count(*)"], rest):
        tried[value] += rows
        by_lane[lane] = by_lane.get(lane, 0) - rows
    untried = [Tally("", lane, rows) for lane, rows in by_lane.items() if rows > 0]
    return [*(Tally(value, "", rows) for value, rows in tried.items()), *untried]


def held_count(db: Database) -> int:
    found: int = db.value("SELECT count(*) FROM recipients WHERE state = 'held'")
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
        of_message = "EXISTS (SELECT 1 FROM messages m WHERE m.id = events.message AND m.username = ?)"
        where.add(f"({of_message} OR message = 0 AND {db.json_text('detail', 'user')} = ?)", user, user)
    sql = f"SELECT id FROM events WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET ?"
    return db.value(sql, [*where.values, how_many]) or 0

"""Writing a batch of changes in a few statements, however many there are."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Final

import msgspec

from relay.core.model import NO_OPTIONS
from relay.store import (
    bodies,
    captured,
    feedback,
    keys,
    notes,
    pending,
    records,
    resends,
    suppressions,
    transitions,
    usage,
)
from relay.store.change import Change, EventRow
from relay.store.database import Columns, Database

_MESSAGES: Final = Columns(
    "id int, count int, sender text, class text, created real, expires real, size int, message_id text,"
    " subject text, client text, username text, tag text, options text"
)
_NEW_RECIPIENTS: Final = Columns(
    "id int, message int, address text, lane text, due real, deadline real, notify text, orcpt text"
)
_ALIASES: Final = Columns("id int, alias text")
_SET_ALIASES: Final = """UPDATE recipients SET alias = new.alias FROM ({rows}) AS new
    WHERE recipients.id = new.id AND recipients.id {in_rows}"""
_EVENTS: Final = Columns("time real, type text, message int, recipient int, detail text")
# Most changes only accept or deliver mail.
_unusual_parts: Final = attrgetter(*sorted({*Change.__struct_fields__} - {"arrivals", "rows", "events"}))


def apply(db: Database, changes: Sequence[Change]) -> list[str]:
    """Gives the body files that nothing needs any more, to remove once this is committed.

    Raises transitions.Stale if a row has changed since it was read.
    """
    unusual = [change for change in changes if any(_unusual_parts(change))]
    if unusual:
        _check_conditions(db, unusual)
        changes = [change for change in changes if not change.duplicate_of]
    events = _insert_arrivals(db, changes)
    done_with = transitions.write(db, changes)
    later_events = _write_unusual_parts(db, changes) if unusual else []
    for change in changes:
        events += change.events
    if events := events + later_events:
        db.take_turns("events")  # So that ids are committed in order, and a cursor misses none.
        db.insert("events", _EVENTS, events)
    # This follows the lock, or two relays that finish a message's last rows would each keep its body.
    return bodies.free(db, done_with) if done_with else []


def _check_conditions(db: Database, changes: Sequence[Change]) -> None:
    """A change that is out of date, over its quota or a repeat is marked as such."""
    if edits := [change for change in changes if change.records]:
        records.write(db, edits)
    if charged := [change for change in changes if change.charge]:
        usage.charge(db, charged)
    if any(change.idempotency_key or change.copy_of for change in changes):
        keys.find_duplicates(db, [change for change in changes if change.idempotency_key])
        resends.link(db, [change for change in changes if change.copy_of])


def _write_unusual_parts(db: Database, changes: Sequence[Change]) -> list[EventRow]:
    """Gives the events of the addresses that became suppressed."""
    if any(change.requests or change.replace_keys or change.carried_out for change in changes):
        pending.write(db, changes, keys.find_replaced(db, changes))
    if any(change.notices or change.provider_ids for change in changes):
        feedback.write(db, changes)
    if reached := [address for change in changes for address in change.reached]:
        suppressions.clear_counts(db, reached)
    if written := [note for change in changes for note in change.notes]:
        notes.write(db, written)
    if captures := [capture for change in changes for capture in change.captures]:
        captured.insert(db, captures)
    evidence = [item for change in changes for item in change.evidence]
    return suppressions.record(db, evidence) if evidence else []


def _insert_arrivals(db: Database, changes: Sequence[Change]) -> list[EventRow]:
    arrivals = [arrival for change in changes for arrival in change.arrivals]
    if not arrivals:
        return []
    messages, recipients, aliases, events = [], [], [], []
    for arrival in arrivals:
        m = arrival.message
        options = "" if m.options is NO_OPTIONS else msgspec.json.encode(m.options).decode()
        messages.append((
            m.id, m.count, m.sender, m.mail_class, m.created, m.expires, m.size, m.message_id,
            m.subject, m.client, m.user, m.tag, options,
        ))  # fmt: skip
        for r in arrival.rows:
            recipients.append((r.id, m.id, r.address, r.lane, r.due, r.deadline, r.notify, r.orcpt))
            events.append((m.created, "accepted", m.id, r.id, ""))
            if r.alias:
                aliases.append((r.id, r.alias))
    db.insert("messages", _MESSAGES, messages)
    db.insert("recipients", _NEW_RECIPIENTS, recipients)
    if aliases:
        db.with_rows(_SET_ALIASES, _ALIASES, aliases)
    bodies.insert(db, arrivals)
    return events

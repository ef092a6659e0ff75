"""Pending actions. An answer promises one by storing it, and the owner of the row's lane carries it out."""

from collections.abc import Iterable, Sequence
from typing import Final

from relay.core.model import EFFECTS, Action, Recipient, applies
from relay.store import rows as stored
from relay.store.change import Change, Marked, Pending
from relay.store.database import Columns, Database

_COLUMNS: Final = Columns("recipient int, action text")


def write(db: Database, changes: Sequence[Change], replaced: Sequence[list[int]]) -> None:
    """`replaced` has, for each change, the rows that its new message replaces."""
    if done := [action for change in changes for action in change.carried_out]:
        # SQLite may use an id again, but never while the one writer has yet to delete it.
        condition, listed = db.among("id", [action.id for action in done])
        db.execute(f"DELETE FROM pending_actions WHERE {condition}", [listed])
    requests = [
        [*change.requests, *((number, Action.REPLACE) for number in ids)]
        for change, ids in zip(changes, replaced, strict=True)
    ]
    if not any(requests):
        return
    condition, listed = db.among("id", {number for own in requests for number, _ in own})
    rest = f"recipients WHERE {condition} AND finished + 0 = 0"
    unfinished = {row.id: row for row in db.select(Marked, Marked._fields, rest, [listed])}
    asked = [number for change in changes for number, action in change.requests if action is not Action.WAKE]
    coming = _as_they_will_be(db, [unfinished[number] for number in asked if number in unfinished])

    def marked(row: Marked, action: Action) -> Marked:
        later = coming.get(row.id, row)
        return later if applies(action, later.state, later.reason) else row

    for change, own in zip(changes, requests, strict=True):
        change.marked = [marked(unfinished[number], action) for number, action in own if number in unfinished]
    new = [(number, action.value) for own in requests for number, action in own if number in unfinished]
    db.insert("pending_actions", _COLUMNS, new)


def _as_they_will_be(db: Database, rows: Sequence[Marked]) -> dict[int, Marked]:
    """Each row as the actions that are already pending will leave it."""
    coming = {row.id: row for row in rows}
    for earlier in of_rows(db, coming) if coming else ():
        row, effect = coming[earlier.recipient], EFFECTS[earlier.action]
        if applies(earlier.action, row.state, row.reason):
            coming[row.id] = row._replace(state=effect.leaves, reason=effect.reason)
    return coming


def read(db: Database, after: int, limit: int, owner: str) -> tuple[list[Pending], list[Recipient]]:
    """All the actions of the next few rows, in the order given, and those of the rows that still exist.

    An action for a row that is finished or gone is any relay's to clear away.
    """
    ours, whose = stored.in_lanes_of(owner)
    rest = f"""pending_actions p LEFT JOIN recipients r ON r.id = p.recipient
        WHERE p.recipient > ? AND (r.id IS NULL OR r.finished > 0 OR {ours}) ORDER BY p.recipient LIMIT ?"""
    ids = {number for (number,) in db.select(tuple[int], ["p.recipient"], rest, [after, *whose, limit])}
    return (of_rows(db, ids), stored.by_id(db, ids)) if ids else ([], [])


def of_rows(db: Database, recipients: Iterable[int]) -> list[Pending]:
    condition, listed = db.among("recipient", recipients)
    rest = f"pending_actions WHERE {condition}"
    return sorted(db.select(Pending, ["id", "recipient", "action"], rest, [listed]))


def look_for(db: Database, recipients: Iterable[int]) -> list[Pending] | None:
    """These rows' actions. None if no row at all has any."""
    if db.value("SELECT min(recipient) FROM pending_actions") is None:
        return None
    return of_rows(db, recipients)

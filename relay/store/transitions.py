"""Writing recipients' transitions, each only if its row is still as it was read.

A delivery is a fact, so it needs only that the row is unfinished. Any other transition also needs the row's
version to be unchanged. A transition that is left out takes its event, its DSN and its evidence with it.
"""

from collections.abc import Container, Sequence
from typing import Final

from relay.core.model import Recipient, State
from relay.store.change import Change
from relay.store.database import Columns, Database

_DELIVERED: Final = Columns(
    "id int, attempts int, status text, reply text, host text, source text, finished real, site text,"
    " tls text, duration real"
)
_CHANGED: Final = Columns(
    "id int, state text, due real, deadline real, attempts int, doubts int, throttles int, cause text,"
    " status text, reply text, host text, source text, reason text, finished real, version int, site text"
)
_MOVED: Final = Columns("id int, lane text")


class Stale(Exception):
    """Some row is not as it was read. Roll back, call `leave_out_stale`, and write again."""


def _update(columns: Columns, also_set: str, also_needs: str) -> str:
    # The "+ 0" keeps the planner on the primary key.
    assignments = ", ".join(f"{name} = new.{name}" for name in columns.names[1:])
    return (
        f"UPDATE recipients SET {assignments}{also_set} FROM ({{rows}}) AS new WHERE recipients.id = new.id"
        f" AND recipients.id {{in_rows}} AND recipients.finished + 0 = 0{also_needs}"
    )


_MARK_DELIVERED: Final = _update(_DELIVERED, ", state = 'delivered', cause = ''", "")
_WRITE_BACK: Final = _update(_CHANGED, "", " AND recipients.version + 1 = new.version")
_MOVE: Final = _update(_MOVED, "", "")


def write(db: Database, changes: Sequence[Change]) -> dict[int, int]:
    """Gives the messages whose bodies may no longer be needed, with their sizes.

    Rows are nearly always current, so this writes first and counts afterwards, which costs no statement.
    """
    delivered, changed, done_with = [], [], {}
    for change in changes:
        for r in change.rows:
            if r.state is State.DELIVERED:
                delivered.append(
                    (
                        r.id,
                        r.attempts,
                        r.status,
                        r.reply,
                        r.host,
                        r.source,
                        r.finished,
                        r.site,
                        r.tls,
                        r.duration,
                    )
                )
            else:
                changed.append((
                    r.id, r.state.value, r.due, r.deadline, r.attempts, r.doubts, r.throttles, r.cause,
                    r.status, r.reply, r.host, r.source, r.reason, r.finished, r.version + 1, r.site,
                ))  # fmt: skip
            if r.finished and r.state is not State.FAILED:  # A dead letter keeps its body.
                done_with[r.message.id] = r.message.size
    if delivered and db.with_rows(_MARK_DELIVERED, _DELIVERED, delivered) != len(delivered):
        raise Stale
    if changed and db.with_rows(_WRITE_BACK, _CHANGED, changed) != len(changed):
        raise Stale
    if moved := [(row.id, lane) for change in changes if change.moved for row, lane in change.moves()]:
        db.with_rows(_MOVE, _MOVED, moved)
    return done_with


def leave_out_stale(db: Database, changes: Sequence[Change], foreign_lanes: Container[str] = ()) -> None:
    """Move rows that cannot be written to their change's `stale`. The rest stay so until the commit."""
    condition, listed = db.among("id", [row.id for change in changes for row in change.rows])
    rest = (
        f"recipients WHERE {condition} AND finished + 0 = 0{' ORDER BY id FOR UPDATE' if db.shared else ''}"
    )
    versions = dict(db.select(tuple[int, int], ["id", "version"], rest, [listed]))

    delivered = {row.id for change in changes for row in change.rows if row.state is State.DELIVERED}

    def is_current(row: Recipient) -> bool:
        if row.state is State.DELIVERED:
            return row.id in versions
        if row.id in delivered and not row.finished:  # It must not crowd out a delivery in the same batch.
            return False
        return versions.get(row.id) == row.version and row.lane not in foreign_lanes

    for change in changes:
        arriving = {row.id for arrival in change.arrivals for row in arrival.rows}
        if stale := {row.id for row in change.rows if row.id not in arriving and not is_current(row)}:
            _leave_out(change, stale)
        for row in change.rows:  # A later change in this batch was made without knowing of this one.
            versions.pop(row.id, None)


def _leave_out(change: Change, stale: set[int]) -> None:
    # Rows that share a DSN change together or not at all, so that it tells of each of them exactly once.
    undelivered = {row.id for row in change.rows if row.state is not State.DELIVERED}
    for arrival in change.arrivals:
        if not stale.isdisjoint(arrival.about):
            stale |= undelivered.intersection(arrival.about)
    change.stale += [row for row in change.rows if row.id in stale]
    change.rows = [row for row in change.rows if row.id not in stale]
    change.arrivals = [arrival for arrival in change.arrivals if stale.isdisjoint(arrival.about)]
    change.events = [event for event in change.events if event[3] not in stale]
    change.evidence = [item for item in change.evidence if item.recipient not in stale]
    change.carried_out = [action for action in change.carried_out if action.recipient not in stale]
    current = {row.message.id for row in change.rows}
    change.captures = [capture for capture in change.captures if capture.message in current]

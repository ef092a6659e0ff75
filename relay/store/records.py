"""The records of users and domains. Each write has the next version, so a reader can ask for what is new."""

from collections.abc import Sequence
from typing import Final

import msgspec

from relay.store import rollups
from relay.store.change import Change, StoredRecord
from relay.store.database import Columns, Database

_COLUMNS: Final = Columns("kind text, name text, version int, value text")
_RENAMED_AT_ONCE: Final = 20_000


def after(db: Database, version: int, limit: int) -> list[StoredRecord]:
    rest = "records WHERE version > ? ORDER BY version LIMIT ?"
    found = db.select(StoredRecord, _COLUMNS.names, rest, [version, limit])
    return sorted(found, key=lambda record: record.version)


def write(db: Database, changes: Sequence[Change]) -> None:
    """A change that was decided without knowing of the latest record is left out."""
    db.take_turns("records")
    latest = db.value("SELECT max(version) FROM records") or 0
    replace = "ON CONFLICT (kind, name) DO UPDATE SET version = excluded.version, value = excluded.value"
    for change in changes:
        if change.records[0].version == latest + 1:
            db.insert("records", _COLUMNS, change.records, replace)
            latest = change.records[-1].version
        else:
            change.leave_out()


def former(user: str) -> str:
    """The name for a removed user's history once its own is used again. No stored user can have it."""
    return f"{user}(removed)"


def rename_in_history(db: Database, user: str, start: int, up_to: int) -> int | None:
    """For a stretch of the messages after the id `start`. Gives the start of the next, if there is one."""
    end: int | None = db.value(
        "SELECT id FROM messages WHERE id > ? AND id < ? ORDER BY id LIMIT 1 OFFSET ?",
        [start, up_to, _RENAMED_AT_ONCE],
    )
    db.execute(
        "UPDATE messages SET username = ? WHERE id > ? AND id <= ? AND username = ?",
        [former(user), start, end or up_to, user],
    )
    if end is None:
        rollups.rename_user(db, user, former(user))
        old, new = (f'"user":{msgspec.json.encode(name).decode()}' for name in (user, former(user)))
        db.execute(
            """UPDATE events SET detail = replace(detail, ?, ?)
               WHERE message = 0 AND detail <> '' AND replace(detail, ?, '') <> detail""",
            [old, new, old],
        )
    return end

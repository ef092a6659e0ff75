"""Moving a stopped SQLite queue into PostgreSQL, whole or not at all."""

import contextlib
import sqlite3
from collections.abc import Callable
from typing import Final

from relay.config.values import Secret
from relay.store import bodies, leases, parts, schema
from relay.store.change import StoredRecord
from relay.store.database import Columns, Database, StoreError
from relay.store.folder import DataFolder, sync_paths
from relay.store.postgres_session import PostgresSession
from relay.store.sqlite import Sqlite, SqliteSession

_TABLES: Final = (
    "messages", "bodies", "recipients", "events", "idempotency_keys", "replace_keys", "suppressions",
    "captured", "pending_actions", "notes", "provider_ids", "notice_keys", "records", "rollups",
)  # fmt: skip
_NUMBERED: Final = ("events", "captured", "pending_actions")
_KINDS: Final = {"INTEGER": "int", "REAL": "real", "TEXT": "text", "BLOB": "blob"}
_PATIENCE: Final = 3600.0

Progress = Callable[[str, int], None]
Convert = Callable[[StoredRecord], StoredRecord]


async def copy_to_postgres(folder: DataFolder, url: Secret, progress: Progress, convert: Convert) -> None:
    """`progress` is told each table's name and its rows, and each record goes through `convert`.

    Afterwards no relay starts on the folder's queue.
    """
    if not folder.database.exists():
        raise StoreError(f"there is no SQLite queue in {folder.path}")
    folder.lock()
    try:
        if folder.copied_mark.exists():
            raise StoreError(f"the queue in {folder.path} has been copied already")
        async with await SqliteSession.open(folder) as source:
            await source.run(lambda db: db.transact(schema.migrate))
        async with PostgresSession(
            url, _PATIENCE, by_key=False, patience=_PATIENCE, receipts=False
        ) as target:
            await target.run(lambda db: db.transact(lambda db: _copy(folder, db, progress, convert)))
            folder.copied_mark.touch(0o600)
            sync_paths(folder.path)
            await target.run(lambda db: db.execute(f"ANALYZE {', '.join(_TABLES)}"))
    finally:
        folder.unlock()


def _copy(folder: DataFolder, target: Database, progress: Progress, convert: Convert) -> None:
    schema.migrate(target)
    target.take_turns("relays")
    if running := leases.live_nodes(target):
        raise StoreError(f"relays are using that database ({', '.join(running)}); stop them first")
    if any(target.execute(f"SELECT 1 FROM {table} LIMIT 1") for table in _TABLES if table != "notes"):
        raise StoreError("that database already has a queue in it; copy into an empty one")
    target.execute("DELETE FROM notes")  # Its feedback secret would not open the return paths already sent.
    with contextlib.closing(sqlite3.connect(folder.database)) as connection:
        for table in _TABLES:
            described = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table])
            blobs_last = sorted(described, key=lambda column: column[1] == "BLOB")
            columns = Columns(", ".join(f"{name} {_KINDS[kind]}" for name, kind in blobs_last))
            cursor, count = connection.execute(f"SELECT {columns.listed} FROM {table}"), 0
            while rows := cursor.fetchmany(100 if "blob" in columns.types else 5000):
                if table == "records":
                    rows = [convert(StoredRecord(*row)) for row in rows]
                target.insert(table, columns, rows)
                count += len(rows)
            progress(table, count)
        names = bodies.file_names(Sqlite(connection))
    for name in names:
        if (folder.bodies / name).exists():  # If not, its mail is deferred and reported, as it would be here.
            parts.upload(target, str(folder.bodies / name))
    progress("large bodies", len(names))
    for table in _NUMBERED:
        target.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}")

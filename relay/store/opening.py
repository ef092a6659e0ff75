"""Opening the store that the settings name."""

import contextlib
import importlib.util
import os
import secrets
from typing import Final

from relay.config.settings import Settings
from relay.config.values import Secret
from relay.core.ids import Ids
from relay.store import bodies, receipts, rows, schema
from relay.store.database import Database, Session, StoreError
from relay.store.files import BodyFiles
from relay.store.folder import DataFolder
from relay.store.ownership import Ownership
from relay.store.sqlite import SqliteSession
from relay.store.store import Store

_LONGEST_SEARCH: Final = 60.0
_LONGEST_MIGRATION: Final = 600.0


async def open_store(settings: Settings, ownership: Ownership) -> Store:
    """Takes the data folder's lock. Raises StoreError with what to do about it."""
    folder = DataFolder(settings.data_dir, settings.limits.min_free_disk)
    async with contextlib.AsyncExitStack() as undo:
        undo.callback(folder.unlock)
        folder.lock()
        if settings.store.url:
            await _refuse_to_strand_mail(folder)
            store = await _open_postgres(folder, settings.store.url, settings.store.lease, ownership, undo)
        else:
            store = await _open_sqlite(folder, ownership, undo)
        store.secret = (await store.note_or_set("secret", "feedback", f'"{secrets.token_hex(32)}"')).encode()
        undo.pop_all()
    return store


def require_psycopg() -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise StoreError('store.url needs psycopg: pip install ".[postgres]"')


async def _refuse_to_strand_mail(folder: DataFolder) -> None:
    if folder.bodies.exists() and not folder.copied_mark.exists():
        async with await SqliteSession.open(folder, read_only=True) as session:
            waiting = sum(lane.rows for lane in await session.run(rows.survey))
        if waiting:
            raise StoreError(
                f"{folder.path} has {waiting} waiting in SQLite, which store.url would leave behind."
                " Move it with `relay store copy`, or drain it first"
            )


async def _open_postgres(
    folder: DataFolder, url: Secret, lease: float, ownership: Ownership, undo: contextlib.AsyncExitStack
) -> Store:
    from relay.store.parts import SharedBodies
    from relay.store.postgres_session import PostgresSession

    folder.make(copies := folder.scratch / "bodies")
    writing = PostgresSession(url, lease, brief=True)
    store = Store(
        folder,
        SharedBodies(copies, PostgresSession(url, lease)),
        ownership,
        Ids(),
        writing=writing,
        fetching=PostgresSession(url, lease),
        searching=PostgresSession(url, lease, by_key=False, patience=_LONGEST_SEARCH),
    )
    undo.push_async_callback(store.close)
    if not await writing.run(_is_up_to_date):
        async with PostgresSession(
            url, _LONGEST_SEARCH, by_key=False, patience=_LONGEST_MIGRATION, receipts=False
        ) as migrating:
            await migrating.transact(schema.migrate)
    await writing.run(receipts.forget_left_behind)
    return store


def _is_up_to_date(db: Database) -> bool:
    """It takes no lock, so a relay that freezes as it starts keeps no other from starting."""
    has_schema = db.value("SELECT to_regclass('schema_version') IS NOT NULL")
    return bool(has_schema and db.value("SELECT max(version) FROM schema_version") == len(schema.MIGRATIONS))


async def _open_sqlite(folder: DataFolder, ownership: Ownership, undo: contextlib.AsyncExitStack) -> Store:
    if folder.copied_mark.exists():
        raise StoreError(
            f"the queue in {folder.path} was copied to PostgreSQL, so using it would send its mail twice."
            f" Set store.url; or, if no relay has run on that copy, remove {folder.copied_mark}"
        )
    # The bodies folder is made last, so it shows that there once was a whole queue here.
    if folder.bodies.exists() and not (folder.database.exists() and folder.database.stat().st_size):
        raise folder.found_damaged("the file is missing or empty")
    # SQLite makes its log before the log's index, and removes it after.
    if os.path.exists(f"{folder.database}-shm") and not os.path.exists(f"{folder.database}-wal"):
        raise folder.found_damaged("its log, the -wal file, is missing")

    async def connect(*, read_only: bool) -> Session:
        session = await SqliteSession.open(folder, read_only=read_only)
        undo.push_async_callback(session.close)
        return session

    writing = await connect(read_only=False)
    if folder.bodies.exists() and not await writing.run(
        lambda db: db.value("SELECT count(*) FROM sqlite_master")
    ):
        raise folder.found_damaged("it has no tables")
    await writing.transact(schema.migrate)
    folder.make(folder.bodies)
    folder.watch_database()
    files = BodyFiles(folder.bodies)
    files.remove_all_but(await writing.run(bodies.file_names))
    return Store(
        folder,
        files,
        ownership,
        Ids(after=await writing.run(rows.highest_id)),
        writing=writing,
        fetching=await connect(read_only=True),
        searching=await connect(read_only=True),
    )

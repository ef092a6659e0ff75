"""The SQLite engine, on aiosqlite. That library's private names stay in this module."""

import asyncio
import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, Final, NoReturn, TypeVar

import aiosqlite
import msgspec

from relay.store.database import Columns, Database, Session, StoreError
from relay.store.folder import DataFolder

T = TypeVar("T")

OLDEST_SQLITE: Final = (3, 34)
_ROWS_A_STATEMENT: Final = 100  # Each row count is a statement to compile and keep, so bound them.
_QUICK_COMMIT: Final = 0.0005
_LONGEST_HAND_OVER: Final = 0.001
# Small commits gain nothing from a long log, and each sync is slower while the log's file grows.
_COMMITS_A_CHECKPOINT: Final = 100
_PAGE: Final = 4096
_WAL_OVERSHOOT: Final = 8_000_000  # The commit that fills the log goes past its limit.
_SETUP: Final = (
    f"page_size = {_PAGE}",
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS, a plain fsync stops at the drive's cache.
    "secure_delete = OFF",  # Some builds have it on, which writes each body twice.
    "cache_size = -8000",
    "temp_store = MEMORY",  # Else the journal of a many-row statement spills into a file.
    "busy_timeout = 50",  # Only another program can have the lock, and the event loop may be waiting.
)


@lru_cache(maxsize=1024)
def _for_rows(sql: str, columns: Columns, count: int) -> str:
    row = f"({','.join('?' * len(columns.names))})"
    values = f"VALUES {','.join([row] * count)}"
    named = ", ".join(f"column{n} AS {name}" for n, name in enumerate(columns.names, 1))
    return sql.format(rows=f"SELECT {named} FROM ({values})", values=values, in_rows="IS NOT NULL")


@lru_cache(maxsize=64)
def _update_without_join(sql: str) -> str:
    """For one row, given by name. The join would make temporary tables, which triple the cost."""
    return sql.replace("FROM ({rows}) AS new", "").replace(" new.", " :").format(in_rows="IS NOT NULL")


class Sqlite(Database):
    types: ClassVar = {
        "int": "INTEGER",
        "real": "REAL",
        "text": "TEXT",
        "blob": "BLOB",
        "serial": "INTEGER",
        "keyed": "WITHOUT ROWID",
    }
    shared = False

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._commit_time = 2 * _QUICK_COMMIT  # A moving average, in seconds.
        self._commits_to_checkpoint = _COMMITS_A_CHECKPOINT

    @property
    def commit_will_be_quick(self) -> bool:
        return self._commit_time < _QUICK_COMMIT and self._commits_to_checkpoint > 1

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return self._connection.execute(sql, parameters).fetchall()

    def with_rows(self, sql: str, columns: Columns, rows: Sequence[Sequence[object]]) -> int:
        if len(rows) == 1 and sql.startswith("UPDATE"):
            named = dict(zip(columns.names, rows[0], strict=True))
            return self._connection.execute(_update_without_join(sql), named).rowcount
        if len(rows) > _ROWS_A_STATEMENT:
            starts = range(0, len(rows), _ROWS_A_STATEMENT)
            return sum(self.with_rows(sql, columns, rows[at : at + _ROWS_A_STATEMENT]) for at in starts)
        if not rows:
            return 0
        return self._connection.execute(_for_rows(sql, columns, len(rows)), [*chain(*rows)]).rowcount

    def among(self, column: str, values: Iterable[int] | Iterable[str]) -> tuple[str, object]:
        return f"{column} IN (SELECT value FROM json_each(?))", msgspec.json.encode(list(values)).decode()

    def matching(self, column: str, pieces: Sequence[Sequence[str]]) -> tuple[str, object]:
        globs = ("".join(f"[{one}]" if one[1:] or one in "*?[" else one for one in piece) for piece in pieces)
        return f"{column} GLOB ?", "*".join(globs)

    def json_text(self, column: str, key: str) -> str:
        return f"CASE WHEN {column} <> '' AND json_valid({column}) THEN json_extract({column}, '$.{key}') END"

    def joined(self, value: str, separator: str) -> str:
        return f"group_concat({value}, '{separator}')"

    def _as_json(self, columns: str, query: str) -> str:
        return f"SELECT json_group_array(json_array({columns})) FROM ({query})"

    def transact(self, work: Callable[[Database], T]) -> T:
        result = self.begin(work)
        self.commit()
        return result

    def begin(self, work: Callable[[Database], T]) -> T:
        """Do the work, and leave its transaction open."""
        self._connection.execute("BEGIN IMMEDIATE")
        try:
            return work(self)
        except BaseException:
            self._roll_back()
            raise

    def commit(self) -> None:
        began = time.monotonic()
        try:
            self._connection.commit()
        except BaseException:
            self._roll_back()
            self._checkpoint()  # On a full disk the log cannot grow, but it can be used again from its start.
            raise
        finally:
            self._commit_time += (time.monotonic() - began - self._commit_time) / 8
        self._commits_to_checkpoint -= 1
        if not self._commits_to_checkpoint:
            self._checkpoint()

    def _checkpoint(self) -> None:
        """Copy the log into the database. If that fails, the log still has everything."""
        self._commits_to_checkpoint = _COMMITS_A_CHECKPOINT
        with contextlib.suppress(sqlite3.Error):
            self.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def _roll_back(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.rollback()

    def take_turns(self, name: str) -> None:
        """There is only one writer."""

    def give_back_space(self, pages: int) -> int:
        """Shrink the file by up to so many free pages, and say how many are left."""
        # This pragma frees a page for each step, and only `executescript` takes all the steps.
        self._connection.executescript(f"PRAGMA incremental_vacuum({pages})")
        left: int = self.value("PRAGMA freelist_count")
        if not left:
            self.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return left


class SqliteSession(Session):
    def __init__(self, connection: aiosqlite.Connection, folder: DataFolder, read_only: bool) -> None:
        self._connection = connection
        self._database = Sqlite(connection._conn)
        self._folder, self._read_only = folder, read_only

    @classmethod
    async def open(cls, folder: DataFolder, *, read_only: bool = False) -> "SqliteSession":
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise StoreError(f"SQLite {sqlite3.sqlite_version} is too old; the relay needs 3.34 or later")
        path = folder.database
        try:
            if not path.exists():
                os.close(os.open(path, os.O_CREAT, 0o600))  # SQLite gives its other files the same mode.
            connection = await aiosqlite.connect(
                path, isolation_level=None, cached_statements=512, check_same_thread=False
            )
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot open {path}: {error}; check its owner and mode") from None
        session = cls(connection, folder, read_only)
        wal, kept = folder.longest_wal, folder.longest_wal + _WAL_OVERSHOOT
        writing = (*_SETUP, f"wal_autocheckpoint = {wal // _PAGE}", f"journal_size_limit = {kept}")
        # Given the chance, the planner indexes a million rows for one query rather than use the key.
        pragmas = ("automatic_index = OFF", *(("query_only = ON",) if read_only else writing))
        try:
            await session.run(lambda db: [db.execute(f"PRAGMA {pragma}") for pragma in pragmas])
        except BaseException:
            await session.close()
            raise
        return session

    async def run(self, work: Callable[[Database], T]) -> T:
        try:
            result: T = await self._connection._execute(work, self._database)  # type: ignore[no-untyped-call]
        except sqlite3.DatabaseError as error:
            self._raise_ours(error)
        return result

    async def transact(self, work: Callable[[Database], T], *, brief: bool = False, alone: bool = False) -> T:
        """Brief work is done here, on the loop, and only its commit, which writes and syncs, on the thread.

        Beside a busy loop the thread gets the interpreter lock back only when the loop has nothing to do,
        so its statements would not overlap with other work, but its one call to commit does.
        For a lone client on a quick disk, even the commit is done here: the hop would take as long.
        """
        if not brief:
            return await super().transact(work)
        try:
            result = self._database.begin(work)
            if alone and self._database.commit_will_be_quick:
                self._database.commit()
            else:
                await self._start_commit()
        except sqlite3.DatabaseError as error:
            self._raise_ours(error)
        return result

    def _start_commit(self) -> asyncio.Future[None]:
        """The loop stands still until the thread has the interpreter lock.

        Otherwise the thread would get the lock only when the loop next has nothing to do, and then the loop
        would sit idle through the sync.
        """
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        not_begun = threading.Lock()

        def commit() -> None:
            not_begun.release()
            self._database.commit()

        not_begun.acquire()
        self._connection._tx.put_nowait((done, commit))
        not_begun.acquire(timeout=_LONGEST_HAND_OVER)
        return done

    def _raise_ours(self, error: sqlite3.DatabaseError) -> NoReturn:
        if isinstance(error, sqlite3.OperationalError):
            raise StoreError(f"{self._folder.database}: {error}") from error
        if type(error) is sqlite3.DatabaseError:
            raise self._folder.found_damaged(str(error)) from error
        raise error

    async def close(self) -> None:
        if self._read_only:  # End a search that nobody waits for. A writer's last checkpoint must run.
            await self._connection.interrupt()
        await self._connection.close()

"""A copy of a SQLite queue that a relay may be writing to. Mail does not wait for it."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path
from typing import NamedTuple

from relay.store import bodies
from relay.store.database import StoreError
from relay.store.folder import DataFolder, sync_paths
from relay.store.sqlite import Sqlite


class Backup(NamedTuple):
    waiting: int  # Unfinished recipients.
    size: int
    missing: list[str]  # Body files that the queue itself has lost.


def back_up(source: DataFolder, target: DataFolder, also: list[Path]) -> Backup:
    """The target becomes a data folder, with those files of `also` that exist. Raises StoreError."""
    try:
        target.path.mkdir(0o700, parents=True, exist_ok=True)
        if any(target.path.iterdir()):
            raise StoreError(f"{target.path} is not empty; name a new folder for each backup")
        target.path.chmod(0o700)
        # With this folder but no database, a backup cut short is refused as damaged, not run as empty.
        target.bodies.mkdir(0o700)
        unfinished = target.database.with_suffix(".unfinished")
        unfinished.touch(0o600)
        waiting, missing = _copy_queue(source, target, unfinished)
        for path in filter(Path.exists, also):
            _copy_file(path, target.path / path.name)
        sync_paths(unfinished, target.bodies)
        unfinished.rename(target.database)
        sync_paths(target.path, target.path.parent)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot back up to {target.path}: {error}") from None
    size = sum(path.stat().st_size for path in (target.database, *target.bodies.iterdir()))
    return Backup(waiting, size, missing)


def _copy_queue(source: DataFolder, target: DataFolder, database: Path) -> tuple[int, list[str]]:
    live_uri = f"{source.database.absolute().as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(database.absolute().as_uri(), uri=True)) as copy:
        with contextlib.closing(sqlite3.connect(live_uri, uri=True)) as live:
            live.backup(copy)  # In one step, so it is one moment's state.
        gone = []
        for name in bodies.file_names(Sqlite(copy)):
            if not _copy_file(source.bodies / name, target.bodies / name):
                gone.append(name)
        if gone:
            copy.execute("ATTACH ? AS live", [live_uri])
            gone = _catch_up(copy, gone)
        return Sqlite(copy).value("SELECT count(*) FROM main.recipients WHERE finished = 0"), gone


def _catch_up(copy: sqlite3.Connection, gone: list[str]) -> list[str]:
    """A body's file is removed once its message is finished, so the copy takes those endings over."""
    db = Sqlite(copy)
    named, names = db.among("file", gone)
    ended = f"main.bodies WHERE {named} AND id NOT IN (SELECT id FROM live.bodies)"
    theirs = f"message IN (SELECT id FROM {ended})"
    rows = f"id IN (SELECT r.id FROM (SELECT id, last FROM {ended}) b JOIN main.recipients r"
    rows += " ON r.id BETWEEN b.id AND b.last)"
    with copy:
        db.execute(f"CREATE TEMP TABLE ended AS SELECT id FROM main.recipients WHERE {rows}", [names])
        db.execute("DELETE FROM main.recipients WHERE id IN ended")
        db.execute("INSERT INTO main.recipients SELECT * FROM live.recipients WHERE id IN ended")
        db.execute(
            f"""INSERT INTO main.events SELECT * FROM live.events
                WHERE id > (SELECT max(id) FROM main.events) AND {theirs}""",
            [names],
        )
        db.execute(f"DELETE FROM {ended}", [names])
    return [name for (name,) in db.execute(f"SELECT file FROM main.bodies WHERE {named}", [names])]


def _copy_file(source: Path, target: Path) -> bool:
    """False if it is gone. Once it is open, its removal does no harm."""
    try:
        reading = source.open("rb")
    except FileNotFoundError:
        return False
    with reading, open(os.open(target, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as writing:
        shutil.copyfileobj(reading, writing)
    sync_paths(target)
    return True

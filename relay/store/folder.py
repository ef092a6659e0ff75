"""The data folder: private, locked by one relay, and watched for free space."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from relay.store.database import StoreError

# SQLite copies its log into the database when the log has so many bytes. A page is copied once, however many
# bodies have passed through it, so a long log spares the disk. But it needs room for itself and for its copy.
_LONG_WAL: Final = 48_000_000
_SHORT_WAL: Final = 4_000_000
_RESERVE_FOR_LONG_WAL: Final = 100_000_000
_ONE_COMMIT: Final = 2_000_000
_OUTCOME: Final = 4096  # A recipient's last reply and events, and the words of a DSN.
_RETURNED: Final = 50_000  # The most of a message that a DSN returns.


def sync_paths(*paths: str | Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class FolderInUse(StoreError):
    pass


class DataFolder:
    def __init__(self, path: Path, reserve: int = 0) -> None:
        """`reserve` is the free space that the relay is set to keep when it starts."""
        self.path = path
        self.database = path / "queue.db"
        self.bodies = path / "bodies"
        self.scratch = path / "scratch"  # Emptied at each start.
        self.copied_mark = path / "copied-to-postgresql"
        self.control_socket = path / "control.sock"
        self.longest_wal = _LONG_WAL if reserve >= _RESERVE_FOR_LONG_WAL else _SHORT_WAL
        self._lock: int | None = None
        self._free = 0
        self._measured_at = 0.0
        self._inodes: dict[str, int] = {}
        self._sizes: dict[str, int] = {}  # Of the database and its log, when last measured.
        self.damage: StoreError | None = None  # Once this is set, the relay must stop.
        self.on_damage: Callable[[], None] = lambda: None
        self.on_short_of_space: Callable[[], None] = lambda: None

    def lock(self) -> None:
        try:
            if not self.path.is_dir():
                self.path.mkdir(0o700, parents=True)
                # The folder is often made in a project's checkout, and it holds mail and the admin's token.
                (ignore := self.path / ".gitignore").touch(0o600)
                ignore.write_text("*\n")
                sync_paths(self.path.parent)
            status = self.path.stat()
            if status.st_uid == os.geteuid() and status.st_mode & 0o007:
                self.path.chmod(0o700)
            lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise StoreError(
                f"cannot use the data folder {self.path}: {error.strerror}."
                " Give this user the folder, or set data_dir to one that it can write"
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise FolderInUse(
                f"another relay is using {self.path}. Stop it, or give this one its own data_dir"
            ) from None
        self._lock = lock
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.make(self.scratch)

    def make(self, folder: Path) -> None:
        try:
            if not folder.is_dir():
                folder.mkdir(0o700)
                if (
                    os.geteuid() == 0
                ):  # Root may run mailq on a stopped queue, and the relay needs this after.
                    os.lchown(folder, self.path.stat().st_uid, -1)
                sync_paths(self.path)
        except OSError as error:
            raise StoreError(f"cannot make {folder}: {error.strerror}") from None

    def watch_database(self) -> None:
        """SQLite writes on to files that have been removed, and what it wrote is gone at the next start."""
        self._inodes = {path: os.stat(path).st_ino for path in (str(self.database), f"{self.database}-wal")}
        self._sizes = dict.fromkeys(self._inodes, 0)

    def found_damaged(self, how: str) -> StoreError:
        self.damage = self.damage or StoreError(
            f"the queue in {self.database} is damaged ({how}). Restore a backup or rescue it with sqlite3's"
            f" .recover; to start empty and lose its mail, move {self.path} away"
        )
        self.on_damage()
        return self.damage

    def unlock(self) -> None:
        if self._lock is None:
            return
        owner = self.path.stat() if self.path.exists() else None
        if owner and os.geteuid() == 0 != owner.st_uid:
            # A command run by root, while the relay was stopped, must leave nothing that it cannot open.
            for path in (*self.path.iterdir(), *self.bodies.glob("*")):
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
        os.close(self._lock)
        self._lock = None

    def has_room(self, size: int, reserve: int, waiting: int = 0) -> bool:
        """Whether so many bytes fit and leave the reserve. Between measurements, it assumes the worst.

        However small the reserve is, room is kept to record what becomes of the `waiting` recipients.
        """
        self._free -= size + 65536
        # This is the most that `_room_for_outcomes` can give, and on most disks it is far from mattering.
        needed = reserve + 2 * _LONG_WAL + _ONE_COMMIT + waiting * (_OUTCOME + _RETURNED)
        if self._free < needed:
            needed = max(reserve, self._room_for_outcomes(waiting))
        if self._free < needed or time.monotonic() - self._measured_at > 1:
            self._free, self._measured_at = self._measure() - size, time.monotonic()
            needed = max(reserve, self._room_for_outcomes(waiting))
            if self._free < needed:
                self.on_short_of_space()
        return self._free >= needed and not self.damage

    def _room_for_outcomes(self, waiting: int) -> int:
        """A body is freed only by the commit of its outcome, so a queue without this room could not drain."""
        if not self._sizes:  # The database is on a server.
            return 0
        database, wal = self._sizes.values()
        # DSNs may copy every body that is in the database or its log, and a checkpoint copies the log.
        copies = min(waiting * _RETURNED, database + 2 * wal)
        copies += self.longest_wal - _SHORT_WAL  # A long log may hold far more than the DSNs would return.
        return max(self.longest_wal - wal, 0) + _ONE_COMMIT + waiting * _OUTCOME + copies

    def _measure(self) -> int:
        for path, inode in self._inodes.items():
            try:
                status = os.stat(path)
                replaced, self._sizes[path] = status.st_ino != inode, status.st_size
            except OSError as error:
                replaced = isinstance(error, FileNotFoundError)
            if replaced:
                self.found_damaged(f"{path} was removed or replaced")
        try:
            return shutil.disk_usage(self.path).free
        except OSError:
            return -1

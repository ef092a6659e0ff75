"""Large bodies, as files that are synced before the row that names them."""

import asyncio
import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

import msgspec
from xxhash import xxh3_64

from relay.caching import Recent
from relay.core.model import Content
from relay.store.database import MissingBody
from relay.store.folder import sync_paths

_WRITERS: Final = 3
_MOST_UNSYNCED: Final = 2 << 20
# Each block takes the interpreter lock from the loop twice, so few are best.
_HASHED_AT_ONCE: Final = 2 << 20
_FRESH_FOR: Final = 60.0  # So soon after a write, reading the file would only read the kernel's cache.


def remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # The next start removes what is left.
            os.unlink(path)


def as_stored(digest: int) -> int:
    """Never zero, which stands for a body that was stored without one. It fits a signed 64-bit column."""
    return digest >> 1 or 1


class Checksum:
    """Of a file, taken piece by piece."""

    def __init__(self) -> None:
        self._digest = xxh3_64()
        self.add = self._digest.update

    @property
    def value(self) -> int:
        return as_stored(self._digest.intdigest())


def _append(path: str, pieces: list[bytes], checksum: Checksum | None) -> None:
    """It creates nothing, since the message may have been discarded meanwhile."""
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        before = file.seek(0, os.SEEK_END)
        file.writelines(pieces)
        if file.tell() // _MOST_UNSYNCED > before // _MOST_UNSYNCED:
            os.fsync(file.fileno())
    if checksum:
        for piece in pieces:
            checksum.add(piece)


def _checksum_of(path: str) -> int:
    checksum = Checksum()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_HASHED_AT_ONCE):
            checksum.add(block)
    return checksum.value


class BodyFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Few threads, each with little unsynced, so that small mail's syncs never wait long for the disk.
        self._writers = ThreadPoolExecutor(_WRITERS, "bodies")
        self._written_at = Recent[str, float](1000)  # By path, until the file is first used.

    def new_path(self) -> str:
        return f"{self.folder}/{secrets.token_hex(12)}"

    def create(self) -> str:
        os.close(os.open(path := self.new_path(), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        return path

    async def append(self, path: str, pieces: list[bytes], checksum: Checksum | None = None) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writers, _append, path, pieces, checksum)

    async def keep(self, content: Content) -> None:
        """Make a newly written body durable."""
        content.file_checksum = content.file_checksum or await asyncio.to_thread(_checksum_of, content.path)
        self._written_at.put(content.path, os.stat(content.path).st_mtime)
        await self._save(content.path)

    async def verify(self, content: Content) -> None:
        """Call this before each use of a file: it may change at any time. Raises MissingBody or OSError."""
        written_at = self._written_at.pop(content.path, 0.0)
        if time.time() < written_at + _FRESH_FOR and os.stat(content.path).st_mtime == written_at:
            return
        if content.file_checksum and content.file_checksum != await asyncio.to_thread(
            _checksum_of, content.path
        ):
            raise MissingBody(f"the body file {content.path} is damaged: it does not match its checksum")

    async def _save(self, path: str) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writers, sync_paths, path, self.folder)

    async def locate(self, content: Content) -> None:
        """Turn the name that the table gave into a path that holds the whole body."""
        content.path = f"{self.folder}/{content.path}"
        try:
            size = os.stat(content.path).st_size
        except OSError as error:
            raise MissingBody(f"cannot read the body file {content.path}: {error.strerror}") from None
        if size != content.body_size:
            raise MissingBody(f"the body file {content.path} has {size} bytes, not {content.body_size}")

    async def copy(self, content: Content) -> Content:
        """For a new message, since each message frees its own file."""
        if not content.path:
            return content
        await self.verify(content)
        copied = msgspec.structs.replace(content, path=self.new_path())
        await asyncio.to_thread(shutil.copy, content.path, copied.path)
        await self.keep(copied)
        return copied

    async def tidy(self, older_than: float) -> None:
        """Here nothing is left over but after a crash, and opening the store sees to that."""

    async def close(self) -> None:
        self._writers.shutdown(wait=False)

    def discard(self, content: Content) -> None:
        """For a body that `keep` was given, but that no row came to name."""
        remove(content.path)

    def remove(self, names: Iterable[str]) -> None:
        remove(*(f"{self.folder}/{name}" for name in names))

    def remove_all_but(self, names: set[str]) -> None:
        self.remove(set(os.listdir(self.folder)) - names)

"""The spool: a folder with a file for each message that the relay could not take yet.

Every user may write to the folder, so nothing in it is trusted. A file is its owner's alone: its mode keeps
others from reading it, and the folder's sticky bit from removing it. The owner, and not anything in the file,
says who sent it.

A file has three parts. A line of fixed length holds the last trouble and each recipient's progress, and is
overwritten in place, so the spool can be emptied on a full disk. A line of JSON holds the envelope. The
message follows. The time of last modification is kept at the time of arrival.
"""

import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Final

import msgspec

from relay.cli.sendmail.client import Progress
from relay.cli.sendmail.message import LARGEST, Envelope, Letter
from relay.core.mime.headers import mail_date
from relay.core.mime.incoming import content_of
from relay.core.replies.reply import clean_text

_NAME: Final = re.compile(r"[0-9A-F]{26}")
_UNFINISHED: Final = ".new-"
_ABANDONED_AFTER: Final = 3600
_TROUBLE_SIZE: Final = 300
_LONGEST_LINE: Final = 16_000_000


class Damaged(Exception):
    """It is not a file that sendmail wrote under this name."""


class _Label(msgspec.Struct):
    name: str  # So that a second link to the file is not a second message.
    size: int
    envelope: Envelope


def _status_line(trouble: str, progress: dict[str, Progress]) -> bytes:
    text = clean_text(trouble, _TROUBLE_SIZE).encode(errors="replace")[:_TROUBLE_SIZE]
    return text.ljust(_TROUBLE_SIZE) + "".join(progress.values()).encode() + b"\n"


class Spooled:
    """One message, open. Raises Damaged."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._status = path, file, os.fstat(file.fileno())
        self.owner, self.arrived = self._status.st_uid, min(max(self._status.st_mtime, 0), time.time())
        if not stat.S_ISREG(self._status.st_mode) or self._status.st_mode & 0o022:
            raise Damaged("it is not a plain file that only its owner can change")
        self._saved = line = file.readline(_LONGEST_LINE)
        try:
            # Not msgspec's JSON, which refuses the undecodable bytes that an argument may have.
            label = msgspec.convert(json.loads(file.readline(_LONGEST_LINE)), _Label)
            letters = map(Progress, line[_TROUBLE_SIZE:-1].decode())
            self.progress = dict(zip(label.envelope.recipients, letters, strict=True))
        except (ValueError, RecursionError, msgspec.ValidationError):
            raise Damaged("it is not a spooled message") from None
        if not (self.progress and label.name == path.name):
            raise Damaged("it was not spooled under this name")
        if label.size != self._status.st_size - file.tell() or label.size > 2 * LARGEST:
            raise Damaged("its size is wrong")
        self.name, self.size, self.envelope = label.name, label.size, label.envelope
        self.trouble = line[:_TROUBLE_SIZE].decode(errors="ignore").strip()

    def letter(self) -> Letter:
        trace = f"Received: (from userid {self.owner}) by localhost with local id {self.name};\r\n"
        trace += f"\t{mail_date(self.arrived)}\r\n"
        return Letter(content_of(trace.encode() + self._file.read(self.size)), self.envelope, self.owner)

    def save(self) -> None:
        """Sync `progress`, `trouble` and `arrived`."""
        if (line := _status_line(self.trouble, self.progress)) != self._saved:
            descriptor = self._file.fileno()
            os.pwrite(descriptor, line, 0)
            os.utime(descriptor, (self.arrived, self.arrived))
            os.fsync(descriptor)
            self._saved = line

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class Spool:
    """Its methods raise OSError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def is_unsafe(self) -> bool:
        mode = self.folder.stat().st_mode
        return bool(mode & 0o022) and not mode & stat.S_ISVTX

    def keep(self, letter: Letter, progress: dict[str, Progress], trouble: str) -> str:
        """Gives the message's name once it is synced. If this fails or is killed, nothing will be sent."""
        self._make_folder()
        name = f"{time.time_ns() // 1000:014X}{os.urandom(6).hex().upper()}"
        recipients = {one: letter.envelope.recipients[one] for one in progress}
        pieces = letter.to_keep(time.time())
        label = _Label(
            name, sum(map(len, pieces)), msgspec.structs.replace(letter.envelope, recipients=recipients)
        )
        # The two names are unrelated, so that nobody who sees the first can take the second.
        path = self.folder / f"{_UNFINISHED}{os.urandom(8).hex()}"
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                os.fchmod(file.fileno(), 0o600)  # Whatever the caller's umask.
                file.write(
                    _status_line(trouble, progress) + json.dumps(msgspec.to_builtins(label)).encode() + b"\n"
                )
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
                fcntl.flock(file, fcntl.LOCK_EX)  # It must not be sent while we may yet report a failure.
                path = path.rename(self.folder / name)
                _sync(self.folder)
        except BaseException:
            with suppress(OSError):
                path.unlink()
            raise
        return name

    def names(self) -> list[str]:
        """Oldest first. Root gets everyone's, and any other user only their own."""
        return sorted(name for name, _ in self._entries() if _NAME.fullmatch(name))

    @contextmanager
    def opened(self, name: str, *, to_send: bool) -> Iterator[Spooled | None]:
        """None if it is gone, or if it is to be sent and another process is at it. May raise Damaged."""
        path, message = self.folder / name, None
        with ExitStack() as stack:
            with suppress(FileNotFoundError, BlockingIOError):
                file = stack.enter_context(open(path, "r+b" if to_send else "rb", opener=_open_warily))
                if to_send:  # The kernel lets go of the lock when the process ends, however that happens.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                message = Spooled(path, file)
            yield message

    def remove_abandoned(self) -> None:
        """What a killed sendmail had begun to write. Its caller was never told that the mail was taken."""
        for name, status in self._entries():
            if name.startswith(_UNFINISHED) and status.st_mtime < time.time() - _ABANDONED_AFTER:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def _entries(self) -> Iterator[tuple[str, os.stat_result]]:
        for name in os.listdir(self.folder) if os.path.lexists(self.folder) else ():
            with suppress(FileNotFoundError):
                if os.geteuid() in (0, (status := (self.folder / name).lstat()).st_uid):
                    yield name, status

    def _make_folder(self) -> None:
        """A folder's owner may remove any file in it, so only root can make one for all users."""
        with suppress(FileExistsError):
            self.folder.mkdir(0o700)
            self.folder.chmod(0o700 if os.geteuid() else 0o1777)
            _sync(self.folder.parent)


def _open_warily(path: str, flags: int) -> int:
    """It may be a link to any file, or a named pipe that would never open."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _sync(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # A folder that users may write to but not list cannot be synced by itself.
        os.sync()
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

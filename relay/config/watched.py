"""Something made from files, and made again when they change."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from relay.config.errors import SettingsError
from relay.log import log

T = TypeVar("T")


def _fingerprint(path: Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    # The inode shows a swapped link; the change time, a copy that kept its date or a repaired mode.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Watched(Generic[T]):
    """`build` is called at once, and whatever it raises then reaches the caller. It may add to `paths`.

    Later it is called when a file has changed. If it then finds the file unusable, the last good
    value stays in use, so that a half-renewed certificate stops no mail. Without `keep_last_good`, the
    error reaches each caller of `current` until the file is mended.
    """

    def __init__(
        self,
        paths: Sequence[Path | None],
        build: Callable[[], T],
        *,
        every: float = 1.0,
        keep_last_good: bool = True,
    ) -> None:
        self._paths = paths
        self._build = build
        self._every = every
        self._keep_last_good = keep_last_good
        self._looked_at = time.monotonic()
        self._seen = self._look()
        self._value = build()

    def current(self) -> T:
        if self._paths and (now := time.monotonic()) - self._looked_at >= self._every:
            if (seen := self._look()) != self._seen:
                self._rebuild()
                self._seen = seen
            self._looked_at = now
        return self._value

    def _look(self) -> list[tuple[int, ...]]:
        return [_fingerprint(path) for path in self._paths if path]

    def _rebuild(self) -> None:
        files = ", ".join(str(path) for path in self._paths if path)
        try:
            self._value = self._build()
        except (ValueError, OSError, SettingsError) as error:
            if not self._keep_last_good:
                raise
            log.error("files.unusable", files=files, error=str(error), action="keeping the previous version")
        else:
            log.info("files.reloaded", files=files)

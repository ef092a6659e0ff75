"""What both ends of the control socket share. A connection carries one call and its answer, a line each."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import msgspec

from relay.admin.operations.results import Failure

_LONGEST_PATH: Final = 103  # Of a socket's address: Linux has room for 107 bytes, the BSDs for 103.


class Call(msgspec.Struct):
    operation: str
    request: msgspec.Raw
    via: str = "command"  # For the audit log.


class Answer(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw(b"null")
    failure: Failure | None = None
    status: int = 0


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for the path that is short enough to bind or connect to."""
    if len(os.fsencode(path)) <= _LONGEST_PATH or not os.path.isdir("/proc/self/fd"):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)

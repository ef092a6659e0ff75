"""Where a queue is, and whether a relay answers there. Light to import, since every command asks."""

import fcntl
import os
import socket
from pathlib import Path

from relay.admin.control.wire import socket_address
from relay.config.load import load_only
from relay.store.folder import DataFolder


def data_dir_of(config: Path | None) -> Path:
    """Only that setting is read, so that a mistake in another does not lock an operator out."""
    return load_only(["data_dir"], config).data_dir


def dev_folder(data_dir: Path) -> Path:
    """Beside the real one; or inside it where, as in a container, nothing can be made beside it."""
    data_dir = data_dir.resolve()
    beside, inside = Path(f"{data_dir}-dev"), data_dir / "dev"
    if os.path.isdir(beside) or not os.path.isdir(data_dir):
        return beside
    return inside if os.path.isdir(inside) or not os.access(data_dir.parent, os.W_OK) else beside


def connect(data_dir: Path) -> socket.socket | None:
    """To the control socket; None if no relay listens there. Raises OSError if we may not."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with socket_address(DataFolder(data_dir).control_socket) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
            return None
        raise
    return connection


def is_running(data_dir: Path) -> bool:
    try:
        connection = connect(data_dir)
    except OSError:
        return False
    if connection:
        connection.close()
    return connection is not None


def is_locked(data_dir: Path) -> bool:
    """By a relay or by a command. Nothing is created by asking."""
    try:
        with (data_dir / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

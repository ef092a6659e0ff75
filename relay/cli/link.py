"""How a command reaches the queue: through the running relay or, if there is none, by itself."""

import os
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

import click
import msgspec

from relay.admin.control.wire import Answer, Call
from relay.admin.operations.caller import Caller
from relay.admin.operations.catalog import Asked, Given, Operation
from relay.admin.operations.problems import Problem
from relay.app.folders import connect, data_dir_of, dev_folder, is_locked, is_running
from relay.cli import output
from relay.config.environment import variables_for
from relay.config.load import load_settings
from relay.config.settings import Settings, Storage
from relay.store.folder import DataFolder, FolderInUse

if TYPE_CHECKING:
    from relay.app.stopped import StoppedQueue

_PATIENCE: Final = 90.0  # With a relay that is starting or stopping, or another command.
_SILENT_FOR: Final = 2.0


class NotRunning(click.ClickException):
    pass


class Link:
    def __init__(self, *, needs_relay: bool = False, may_create: bool = False) -> None:
        """With `may_create`, the command makes sense before the first start."""
        context, self._config = click.get_current_context(), output.config_path()
        self._needs_relay = needs_relay
        self._may_create = may_create and bool(
            self._config or any(variables_for("data_dir", os.environ).values())
        )
        self._stopped: StoppedQueue | None = None
        self.folder = data_dir_of(self._config)
        dev = dev_folder(self.folder)
        self._dev: bool = context.find_root().params["dev"]
        if not self._dev and is_running(dev) and not is_running(self.folder):
            self._dev = True
            if DataFolder(self.folder).database.exists():
                output.note(
                    f"This is the --dev relay's queue; the one in {self.folder} has no relay running."
                )
        self.folder = dev if self._dev else self.folder
        context.call_on_close(self.close)

    def close(self) -> None:
        if self._stopped:
            self._stopped.close()

    def call(self, operation: Operation[Asked, Given], request: Asked) -> Given:
        """Raises Problem."""
        began, told = time.monotonic(), False
        while (waited := time.monotonic() - began) < _PATIENCE:
            try:
                if connection := self._connect():
                    return _ask(connection, operation, request)
                return self._do_it_here(operation, request)
            except FolderInUse:
                pass
            except ConnectionError:
                if operation.method != "GET":
                    raise click.ClickException(
                        "the relay stopped before it answered; check whether that was done"
                    ) from None
            if waited > _SILENT_FOR and not told:
                output.note(
                    f"Waiting for a relay that is starting or stopping, or a command, in {self.folder}..."
                )
                told = True
            time.sleep(0.05)
        raise click.ClickException(
            f"another process has {self.folder} locked, and does not answer; see what holds its lock file"
        )

    def pages(self, operation: Operation[Asked, Given], request: Asked) -> Iterator[Given]:
        """For an operation whose answers have a cursor."""
        while True:
            page = self.call(operation, request)
            yield page
            if not (cursor := getattr(page, "cursor", None)):
                return
            request = msgspec.structs.replace(request, cursor=cursor)

    def _connect(self) -> socket.socket | None:
        try:
            return connect(self.folder)
        except PermissionError:
            raise click.ClickException(
                f"you may not open {self.folder}; run this as its owner, or as root"
            ) from None

    def _do_it_here(self, operation: Operation[Asked, Given], request: Asked) -> Given:
        if self._needs_relay:
            if is_locked(self.folder):
                raise FolderInUse
            raise NotRunning(
                f"no relay is running on {self.folder}. Start one with `relay run`{self._hint()}"
            )
        if self._stopped is None:
            settings = self._settings()
            from relay.app.stopped import StoppedQueue

            self._stopped = StoppedQueue(settings)
        return self._stopped.call(operation, request, Caller("admin", via=_via()))

    def _settings(self) -> Settings:
        settings = load_settings(self._config)
        if self._dev:
            settings = msgspec.structs.replace(settings, data_dir=self.folder, store=Storage())
        folder = DataFolder(self.folder)
        if not (
            settings.store.url or folder.database.exists() or folder.bodies.exists() or is_locked(self.folder)
        ):
            if not self._may_create:
                raise click.ClickException(
                    f"there is no queue in {self.folder}. `relay run` makes one{self._hint()}"
                )
            output.note(f"Making a new queue in {self.folder}.")
        return settings

    def _hint(self) -> str:
        return (
            "" if self._config else "; if yours is elsewhere, name its settings with --config or RELAY_CONFIG"
        )


def _via() -> str:
    """Commands are run as the relay's own user, so sudo's word for who that really is comes first."""
    person = os.environ.get("SUDO_USER") or os.environ.get("LOGNAME") or f"uid {os.getuid()}"
    return f"command by {output.printable(person)}"


def _ask(connection: socket.socket, operation: Operation[Asked, Given], request: Asked) -> Given:
    with connection, connection.makefile("rb") as answers:
        call = Call(operation.name, msgspec.Raw(msgspec.json.encode(request)), _via())
        connection.sendall(msgspec.json.encode(call) + b"\n")
        line = answers.readline()
    if not line.endswith(b"\n"):
        raise ConnectionError
    answer = msgspec.json.decode(line, type=Answer)
    if answer.failure:
        raise Problem(answer.status, answer.failure.error, answer.failure.refused)
    return msgspec.json.decode(answer.result, type=operation.result)

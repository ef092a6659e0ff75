"""The operations on a queue whose relay is not running. No mail is sent, and none expires."""

import asyncio
import threading
from random import Random
from typing import Final

from relay.admin.operations.caller import Caller
from relay.admin.operations.catalog import Asked, Given, Operation
from relay.admin.operations.registry import Operations
from relay.app.operations import operations_of
from relay.app.queue import OpenQueue, open_queue
from relay.clock import Clock
from relay.config.settings import Settings
from relay.log import log

_IDLE: Final = 0.5


class StoppedQueue:
    """For blocking code. It lets go of the lock when idle, so that a prompt or a pager keeps no relay out."""

    def __init__(self, settings: Settings) -> None:
        log.configure(level="error")
        self._settings = settings
        self._runner: asyncio.Runner | None = None
        self._open: tuple[OpenQueue, Operations] | None = None
        self._turn = threading.Lock()
        self._timer: threading.Timer | None = None

    def call(self, operation: Operation[Asked, Given], request: Asked, caller: Caller) -> Given:
        """Raises FolderInUse, before doing anything, if another process has the queue."""
        with self._turn:
            if self._timer:
                self._timer.cancel()
            self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
            _, operations = self._open = self._open or self._runner.run(self._opened())
            try:
                return self._runner.run(operations.call(operation, request, caller))
            finally:
                self._timer = threading.Timer(_IDLE, self.close)
                self._timer.start()

    def close(self) -> None:
        with self._turn:
            if self._timer:
                self._timer.cancel()
            runner, opened, self._runner, self._open = self._runner, self._open, None, None
            if runner:
                with runner:
                    if opened:
                        runner.run(opened[0].close())

    async def _opened(self) -> tuple[OpenQueue, Operations]:
        queue = await open_queue(self._settings, Clock(), Random())
        return queue, operations_of(queue)

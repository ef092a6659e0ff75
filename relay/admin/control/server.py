"""The control socket. It asks for no token: whoever may open it could read the queue's files anyway."""

import asyncio
import contextlib
import socket
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final

import msgspec

from relay.admin.control.wire import Answer, Call, socket_address
from relay.admin.operations.caller import Caller
from relay.admin.operations.catalog import AnyOperation
from relay.admin.operations.decoding import LARGEST_REQUEST, read_request
from relay.admin.operations.long_poll import seconds_to_wait
from relay.admin.operations.problems import Problem, decoded, own_fault
from relay.admin.operations.registry import Operations
from relay.intake.smtp.listeners import CannotListen

_GRACE: Final = 5.0  # For calls under way at a stop.


class ControlSocket:
    def __init__(self, operations: Operations, path: Path) -> None:
        self._operations = operations
        self._path = path
        self._server: asyncio.Server | None = None
        self._calls: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        listening = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)  # We hold the folder's lock, so it is a dead relay's.
            with socket_address(self._path) as address:
                listening.bind(address)
            self._path.chmod(0o600)
        except OSError as error:
            listening.close()
            raise CannotListen(f"cannot listen on {self._path}: {error}. Choose another data_dir") from None
        self._server = await asyncio.start_unix_server(self._accept, sock=listening, limit=LARGEST_REQUEST)

    async def stop(self) -> None:
        if self._server:
            self._path.unlink(missing_ok=True)
            self._server.close()
        if self._calls:
            _, late = await asyncio.wait(self._calls, timeout=_GRACE)
            for call in late:
                call.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        call = asyncio.create_task(self._serve(reader, writer), name="control")
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            answer = await self._answer(await _read_line(reader), reader)
            if not writer.is_closing():
                writer.write(msgspec.json.encode(answer) + b"\n")
                writer.close()
                await writer.wait_closed()

    async def _answer(self, line: bytes | None, reader: asyncio.StreamReader) -> Answer:
        try:
            if line is None:
                text = f"the request is larger than the limit of {LARGEST_REQUEST} bytes"
                raise Problem(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, text)
            call = decoded(line, Call)
            operation = next((one for one in self._operations.offered if one.name == call.operation), None)
            if operation is None:
                raise Problem(
                    HTTPStatus.NOT_FOUND, f"the running relay cannot do {call.operation[:80]}; restart it"
                )
            request, caller = (
                read_request(call.request, operation.request),
                Caller("admin", via=call.via[:100]),
            )
            result = await self._call(operation, request, caller, reader)
            return Answer(msgspec.Raw(msgspec.json.encode(result)))
        except Exception as error:
            problem = error if isinstance(error, Problem) else own_fault(error)
            return Answer(failure=problem.failure, status=problem.status)

    async def _call(
        self, operation: AnyOperation, request: Any, caller: Caller, reader: asyncio.StreamReader
    ) -> object:
        """A call that waits ends when its command has gone. Any other is seen through."""
        if not seconds_to_wait(request):
            return await self._operations.call(operation, request, caller)
        call = asyncio.create_task(self._operations.call(operation, request, caller))
        gone = asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait([call, gone], return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                raise Problem(HTTPStatus.BAD_REQUEST, "the connection was closed before the answer")
            return call.result()
        finally:
            call.cancel()
            gone.cancel()
            await asyncio.gather(call, gone, return_exceptions=True)


async def _read_line(reader: asyncio.StreamReader) -> bytes | None:
    """None if it is too long. It is then read and dropped, so that its sender can go on to the answer."""
    try:
        return await reader.readuntil()
    except asyncio.LimitOverrunError:
        while (block := await reader.read(LARGEST_REQUEST)) and b"\n" not in block:
            pass
        return None

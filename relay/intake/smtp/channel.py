"""One client's connection: the command loop, batched replies, deadlines, and reading in chunks.

It extends aiosmtpd's protocol class, whose private names stay in this module. The commands are in
conversation.py.
"""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Final

from aiosmtpd.smtp import SMTP

from relay.core.refused import Refused
from relay.intake.smtp.tls_failures import log_early_tls, log_tls_failure
from relay.log import log

_LONGEST_COMMAND: Final = 12_288  # RFC 4954 §4, for AUTH.
_MOST_UNREAD: Final = 32 * 1024  # With more than this waiting, nothing further is read from the client.
_REPLIES_A_WRITE: Final = 256
_GRACE: Final = 2.0  # For a client to read our last words.
HANDSHAKE: Final = 30.0
_MOST_UNKNOWN_COMMANDS: Final = 5
_TLS_HANDSHAKE: Final = b"\x16\x03"  # How its first record starts, RFC 8446 §5.1.
_TLS_READ_AHEAD: Final = 64 * 1024


class _NoHooks:
    def __dir__(self) -> list[str]:
        return []


class Channel(SMTP):
    # aiosmtpd clears this table for each connection. Ours is separate, so other servers keep theirs.
    command_size_limits = defaultdict(int)  # noqa: RUF012
    _commands: ClassVar[dict[bytes, Callable[[Any, str], Awaitable[None]]]]  # By verb.
    address: str  # The client's.

    def __init__(self, hostname: str, idle: float, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(_NoHooks(), hostname=hostname, timeout=idle, loop=loop)
        self.secured = False
        self.has_spoken = False  # The client has shown that it speaks SMTP.
        self._input = b""
        self._taken = 0  # How much of the input has been read.
        self._arrival: asyncio.Future[None] | None = None
        self._is_reading_paused = self._at_end = False
        self._replies: list[str] = []
        self._deadline = 0.0
        self._in_handshake = self._is_lost = False
        self._unknown_commands = 0

    def __init_subclass__(cls) -> None:
        cls._commands = {name[5:].encode(): getattr(cls, name) for name in dir(cls) if name[:5] == "smtp_"}

    def __dir__(self) -> list[str]:
        """aiosmtpd would search this for commands and logins at each connection, which takes long."""
        return []

    def closed(self) -> None:
        """Called once, when the connection is gone."""

    def refused(self, refusal: Refused) -> str:
        return str(refusal)

    # Commands.

    async def _handle_client(self) -> None:
        """This replaces aiosmtpd's loop, which logs each line, and so passwords, to a logger not ours."""
        self._limit_tls_read_ahead()
        self.flush(f"220 {self.hostname} ESMTP")
        while self.transport is not None:
            try:
                try:
                    if self._taken == len(self._input):
                        await self._more_input()
                    if (line := self._buffered_command()) is None:
                        line = await self._next_command()
                    verb, _, argument = (line or b"").partition(b" ")
                    if command := self._commands.get(verb.upper()):
                        self._reset_timeout()
                        await command(self, argument.strip().decode(errors="surrogateescape"))
                    else:
                        await self._refuse_line(line)
                except Refused as refusal:
                    await self.reply(self.refused(refusal))
            except (ConnectionError, ssl.SSLError, TimeoutError):
                self.hang_up()
            except Exception as error:  # We no longer know where in the dialogue we are, so it ends.
                log.bug("intake.failed", error)
                self.hang_up("421 4.3.0 An error in the relay; try again later")

    def _buffered_command(self) -> bytes | None:
        start = self._taken
        end = self._input.find(b"\n", start, start + _LONGEST_COMMAND + 2)
        if end < 0:
            return None
        self._taken = end + 1
        return self._input[start:end].rstrip(b"\r")

    async def _next_command(self) -> bytes | None:
        """None for a line that is too long, which is read to its end and dropped."""
        while (line := self._buffered_command()) is None:
            if len(self._input) - self._taken > _LONGEST_COMMAND + 1:
                await self._skip_line()
                break
            await self._more_input()
        return line

    async def _skip_line(self) -> None:
        while (end := self._input.find(b"\n", self._taken)) < 0:
            self._taken = len(self._input)
            await self._more_input()
        self._taken = end + 1

    async def _refuse_line(self, line: bytes | None) -> None:
        if line is None:
            await self.reply("500 5.5.2 Command line too long")
            if not self.has_spoken:  # It may be an HTTP request, whose verb was dropped with the line.
                self.hang_up()
            return
        if not self.has_spoken and line.startswith(_TLS_HANDSHAKE):
            log_early_tls(self.address)
            self.hang_up()
            return
        self._unknown_commands += bool(line)
        if self._unknown_commands >= _MOST_UNKNOWN_COMMANDS:
            self.hang_up("502 5.5.1 Too many unknown commands")
        else:
            await self.reply("500 5.5.2 Command not recognized")

    # Replies.

    async def reply(self, text: str) -> None:
        """Replies to pipelined commands go out together (RFC 2920 §3.2)."""
        self._replies.append(text)
        many = len(self._replies) >= _REPLIES_A_WRITE
        if many or self._input.find(b"\n", self._taken) < 0:
            self.flush()
            if many:
                await asyncio.sleep(0)
            if self._paused:  # type: ignore[attr-defined]
                await self._writer.drain()

    def flush(self, *more: str) -> None:
        transport: Any = self.transport
        if transport and not transport.is_closing():
            transport.write("\r\n".join([*self._replies, *more, ""]).encode())
        self._replies.clear()

    def hang_up(self, *last_words: str) -> None:
        transport: Any = self.transport
        if self._in_handshake:  # Nothing can be said, in the clear or otherwise.
            assert self._handler_coroutine
            self._handler_coroutine.cancel()
        elif transport:
            self.flush(*last_words)
            self.transport = None  # This ends the command loop.
            transport.close()
            assert self._timeout_handle
            self._timeout_handle.cancel()
            self._timeout_handle = self.loop.call_later(_GRACE, transport.abort)

    # Reading.

    async def read_some(self, most: int, deadline: float) -> bytes:
        """The idle limit starts again with each read, up to the deadline."""
        if (now := self.loop.time()) > deadline:
            self._time_out()
        self._deadline = min(now + self._timeout_duration, deadline)
        while self._taken == len(self._input):
            await self._more_input()
        if self.transport is None:
            raise ConnectionAbortedError
        start = self._taken
        chunk, self._taken = self._input[start : start + most], start + most
        if self._taken >= len(self._input):
            self._input, self._taken = b"", 0
        return chunk

    async def read_line(self) -> str:
        if (line := await self._next_command()) is None:
            raise ConnectionAbortedError
        return line.decode(errors="replace")

    def data_received(self, data: bytes) -> None:
        """The bytes are kept as they come. The stream that aiosmtpd would put them in copies them twice."""
        self._input, self._taken = self._input[self._taken :] + data, 0
        if len(self._input) > _MOST_UNREAD:
            self.pause_reading()
        self._wake()

    def pause_reading(self) -> None:
        """Until more is needed, what the client sends waits in the kernel, and TCP slows the client down."""
        transport: Any = self.transport
        if transport and not (self._is_reading_paused or transport.is_closing()):
            self._is_reading_paused = True
            transport.pause_reading()

    def _more_input(self) -> asyncio.Future[None]:
        """Done when more has come, or when the client has ended its side."""
        transport: Any = self.transport
        if self._at_end or transport is None:
            raise ConnectionAbortedError
        self._arrival = arrival = self.loop.create_future()
        if self._is_reading_paused and not transport.is_closing():
            self._is_reading_paused = False
            transport.resume_reading()
        return arrival

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _limit_tls_read_ahead(self) -> None:
        """A TLS transport goes on reading into a buffer of its own while it is paused."""
        if set_limits := getattr(self.transport, "set_read_buffer_limits", None):
            set_limits(_TLS_READ_AHEAD)

    def unread(self, data: bytes) -> None:
        self._input, self._taken = data + self._input[self._taken :], 0

    async def start_tls(self, context: ssl.SSLContext, go_ahead: str) -> None:
        plain: Any = self.transport
        self.flush(go_ahead)
        # RFC 3207 §4.2: what came before the handshake must not be taken for commands inside it.
        self._input, self._taken, self._is_reading_paused = b"", 0, False
        self._over_ssl = self.secured = True
        self.transport, self._in_handshake, secure = None, True, None
        try:
            secure = await self.loop.start_tls(
                plain, self, context, server_side=True, ssl_handshake_timeout=HANDSHAKE
            )
        except OSError as error:
            log_tls_failure(self.address, error)
        finally:
            self._in_handshake = False
            if secure is None:
                plain.abort()
                self.connection_lost(None)
        if secure and not self._is_lost:
            self.transport = self._writer._transport = secure  # type: ignore[attr-defined]
            self._limit_tls_read_ahead()

    # The connection's life.

    def eof_received(self) -> bool:
        """A client that half-closes after its last command still gets its replies, unless TLS forbids it."""
        self._at_end = True
        self._wake()
        return not self.secured

    def connection_lost(self, error: Exception | None) -> None:
        if not self._is_lost:
            self._is_lost = True
            super().connection_lost(None)
            # A bound method forms a cycle, which would keep our buffers alive.
            self._client_connected_cb = None
            self.closed()

    def suspend_timeout(self) -> None:
        """While the client is waiting for us."""
        self._deadline = float("inf")

    def restart_timeout(self) -> None:
        self._reset_timeout()

    def _reset_timeout(self, duration: float | None = None) -> None:
        self._deadline = self.loop.time() + self._timeout_duration
        if self._timeout_handle is None:
            self._timeout_handle = self.loop.call_later(self._timeout_duration, self._timeout_cb)

    def _timeout_cb(self) -> None:
        left = self._deadline - self.loop.time()
        if left > 0:
            self._timeout_handle = self.loop.call_later(
                min(max(left, 0.01), self._timeout_duration), self._timeout_cb
            )
        else:
            self._time_out()

    def _time_out(self) -> None:
        self.hang_up(f"421 4.4.2 {self.hostname} closes the connection: you took too long")

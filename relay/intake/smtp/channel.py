"""One client's connection: the command loop, batched replies, deadlines, and reading in chunks.

It extends aiosmtpd's protocol class, whose private names stay in this module. The commands are in
conversation.py.
"""

import asyncio
import contextlib
import ssl
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar, Final

from aiosmtpd.smtp import SMTP

from relay.core.refused import Refused
from relay.intake.smtp.tls_failures import log_early_tls, log_tls_failure
from relay.log import log

_LONGEST_COMMAND: Final = 12_288  # RFC 4954 §4, for AUTH.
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
    line_length_limit = 16 * 1024  # The stream stops reading once it holds twice this.
    # aiosmtpd clears this table for each connection. Ours is separate, so other servers keep theirs.
    command_size_limits = defaultdict(int)  # noqa: RUF012
    _verbs: ClassVar[list[str]]
    address: str  # The client's.

    def __init__(self, hostname: str, idle: float, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(_NoHooks(), hostname=hostname, timeout=idle, loop=loop)
        self.secured = False
        self.has_spoken = False  # The client has shown that it speaks SMTP.
        self._replies: list[str] = []
        self._deadline = 0.0
        self._in_handshake = False
        self._unknown_commands = 0

    def __init_subclass__(cls) -> None:
        cls._verbs = [name for name in dir(cls) if name.startswith("smtp_")]

    def __dir__(self) -> list[str]:
        """aiosmtpd searches this for its commands, twice for each connection."""
        return self._verbs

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
                    if (line := self._buffered_command()) is None:
                        line = await self._next_command()
                    verb, _, argument = (line or b"").partition(b" ")
                    if command := self._smtp_methods.get(verb.upper().decode("latin-1")):
                        self._reset_timeout()
                        await command(argument.strip().decode(errors="surrogateescape"))
                    else:
                        await self._refuse_line(line)
                except Refused as refusal:
                    await self.reply(self.refused(refusal))
            except (asyncio.IncompleteReadError, ConnectionError, ssl.SSLError, TimeoutError):
                self.hang_up()
            except Exception as error:  # We no longer know where in the dialogue we are, so it ends.
                log.bug("intake.failed", error)
                self.hang_up("421 4.3.0 An error in the relay; try again later")

    def _buffered_command(self) -> bytes | None:
        """A pipelined command has arrived already, and taking it here costs half of what the stream asks."""
        reader: Any = self._reader
        end = reader._buffer.find(b"\n", 0, _LONGEST_COMMAND)
        if end < 0 or reader._paused:
            return None
        line = bytes(reader._buffer[:end])
        del reader._buffer[: end + 1]
        return line.rstrip(b"\r")

    async def _next_command(self) -> bytes | None:
        """None for a line that is too long, which is read to its end and dropped."""
        fits = True
        while True:
            try:
                line = (await self._reader.readuntil()).rstrip(b"\r\n")
            except asyncio.LimitOverrunError as error:
                fits = False
                await self._reader.read(error.consumed)
            else:
                return line if fits and len(line) <= _LONGEST_COMMAND else None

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
        if many or b"\n" not in self._reader._buffer:  # type: ignore[attr-defined]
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
        chunk = await self._reader.read(most)
        if not chunk or self.transport is None:
            raise asyncio.IncompleteReadError(chunk, None)
        return chunk

    async def read_line(self) -> str:
        try:
            return (await self._reader.readuntil()).rstrip(b"\r\n").decode(errors="replace")
        except asyncio.LimitOverrunError:
            raise ConnectionAbortedError from None

    @contextlib.contextmanager
    def reading_paused(self) -> Iterator[None]:
        """What the client sends meanwhile waits in the kernel, and TCP slows the client down."""
        transport: Any = self.transport
        was_reading = transport.is_reading()
        if was_reading:
            transport.pause_reading()
        yield
        if was_reading and not transport.is_closing():
            transport.resume_reading()

    def _limit_tls_read_ahead(self) -> None:
        """A TLS transport goes on reading into a buffer of its own while it is paused."""
        if set_limits := getattr(self.transport, "set_read_buffer_limits", None):
            set_limits(_TLS_READ_AHEAD)

    def unread(self, data: bytes) -> None:
        self._reader._buffer[:0] = data  # type: ignore[attr-defined]

    async def start_tls(self, context: ssl.SSLContext, go_ahead: str) -> None:
        plain: Any = self.transport
        self.flush(go_ahead)
        # RFC 3207 §4.2: what came before the handshake must not be taken for commands inside it.
        self._reader._buffer.clear()  # type: ignore[attr-defined]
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
        if secure and self._smtp_methods:
            self.transport = self._reader._transport = self._writer._transport = secure  # type: ignore[attr-defined]
            self._reader._paused = False  # type: ignore[attr-defined]
            self._limit_tls_read_ahead()

    # The connection's life.

    def eof_received(self) -> bool:
        """A client that half-closes after its last command still gets its replies, unless TLS forbids it."""
        self._reader.feed_eof()
        return not self.secured

    def connection_lost(self, error: Exception | None) -> None:
        if self._smtp_methods:
            super().connection_lost(None)
            self._smtp_methods = {}  # Bound methods form a cycle, which would keep our buffers alive.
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

"""One SMTP connection's replies, queued so that commands can be pipelined.

aiosmtplib's protocol sends the handshake's commands and upgrades to TLS. Its reader keeps one reply and
drops any that follows, so the public methods that read are overridden here.
"""

import asyncio
import io
import os
import re
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Final, cast

from aiosmtplib import SMTPResponse, SMTPServerDisconnected
from aiosmtplib.protocol import SMTPProtocol

from relay.core.replies.reply import Reply, clean_text
from relay.countdown import Countdown

TIMED_OUT: Final = "did not answer in time"
_BLOCK: Final = 512 * 1024
_PAST_HIGH_WATER: Final = 128 * 1024  # More than a transport buffers before it makes `drain` wait.
_LONGEST_REPLY: Final = 32 * 1024
_REPLY_LINE: Final = re.compile(rb"[2-5][0-9][0-9](?:[ \t-]|\s*$)")
_REPEATED_STATUS: Final = re.compile(r"\n[245]\.[0-9]{1,3}\.[0-9]{1,3}\b *")

_USUAL_STARTS: Final = {b"250 ": 250, b"354 ": 354}  # Nearly every line, so these are looked up first.

RawReply = tuple[int, bytes]  # The code, and the text with a line feed between its lines.
code_of: Final = itemgetter(0)


def cleaned(raw: RawReply) -> Reply:
    text = raw[1].decode(errors="replace")
    return Reply(raw[0], clean_text(_REPEATED_STATUS.sub(" ", text) if "\n" in text else text))


def _send_file(socket: int, file: int, most: int) -> int:
    """Closes both. Any trouble is left for the ordinary way of sending to meet."""
    try:
        start = os.lseek(file, 0, os.SEEK_CUR)
        return os.lseek(file, os.sendfile(socket, file, start, most), os.SEEK_CUR) - start
    except OSError:
        return 0
    finally:
        os.close(socket)
        os.close(file)


class ClientProtocol(SMTPProtocol):
    """Reads as Postfix does: a line without a code is skipped, and a reply's last line gives its code."""

    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self._now = now
        self.heard_at = 0.0  # When the server last said anything.
        self._running_loop = asyncio.get_running_loop()
        self.loop_time = self._running_loop.time
        super().__init__(self._running_loop)
        self.replies: list[RawReply] = []  # Complete, and not yet taken.
        self.broken = ""  # Why no more will come.
        self._partial_line = b""
        self._lines: list[bytes] = []  # Of the reply that is arriving.
        self._size = 0
        self.uncoded = b""  # The last line of text that was skipped.
        self._well_formed: int | None = None  # How many of `replies` came before the first irregular line.
        self._needed = 1
        self.owed = 0  # Replies to commands that were sent early. They come after the one that is needed.
        self._timeout = self._last_timeout = 0.0
        self.is_full = self._draining = False
        self._countdown = Countdown(self._wake)
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_quiet(self) -> bool:
        """Nothing was said out of turn, which would put every later reply against the wrong command."""
        return not (self.broken or self.replies or self._lines or self._partial_line[:1].isdigit())

    @property
    def tls_version(self) -> str:
        """Such as "TLSv1.3", or empty in clear."""
        session = self.transport.get_extra_info("ssl_object") if self.transport else None
        return (session.version() or "") if session else ""

    def data_received(self, data: bytes) -> None:
        if self.broken:
            return
        replies, self.heard_at = self.replies, self._now()
        before = len(replies)
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if not self._lines and (code := _USUAL_STARTS.get(line[:4])):
                replies.append((code, line[4:].strip()))
                self._size = 0
            else:
                self._read_line(line)
        count = len(replies)
        if self._size + len(self._partial_line) > _LONGEST_REPLY:
            self.abort("sent an endless reply")
        elif count > self._needed + self.owed + 1:
            self.abort("answered out of turn")
        elif count >= self._needed:
            self._wake()
        elif count > before and replies[-1][0] == 354:  # Only the last command is DATA.
            self.abort("answered out of turn")
        elif count > before:
            self._countdown.start(self._next_timeout())

    def _read_line(self, line: bytes) -> None:
        if not _REPLY_LINE.match(line):
            self._note_irregular_line()
            self.uncoded = line[:80].strip() or self.uncoded
            self._size += len(line) + 1
        elif line[3:4] == b"-":
            self._lines.append(line)
            self._size += len(line)
        elif self._lines:
            if line[:3] != self._lines[0][:3]:
                self._note_irregular_line()
            text = b"\n".join([part[4:].strip() for part in (*self._lines, line)])
            self.replies.append((int(line[:3]), text))
            self._lines, self._size = [], 0
        else:
            self.replies.append((int(line[:3]), line[4:].strip()))
            self._size = 0

    def _note_irregular_line(self) -> None:
        if self._well_formed is None:
            self._well_formed = len(self.replies)

    def eof_received(self) -> bool:
        self.abort("closed the connection")
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort("dropped the connection")
        self.transport = None

    def abort(self, why: str = "was hung up on") -> None:
        """Unlike a close, this does not wait for a stalled peer to take what is buffered."""
        if not self.broken:
            self.broken = why
            self._countdown.close()
            if self.transport:
                cast(asyncio.Transport, self.transport).abort()
        self._wake()

    def insist_on_quiet(self) -> None:
        """Call this before a command."""
        if not self.is_quiet:
            self.abort("answered out of turn")
            self.replies.clear()
        self._well_formed = None

    def send(self, *pieces: bytes) -> None:
        transport: Any = self.transport
        if not (self.broken or transport.is_closing()):
            transport.write(b"".join(pieces))

    async def send_from(self, file: io.FileIO, most: int) -> int:
        """Send some of a file, from where it stands. Gives the bytes sent, which are none only at its end."""
        transport: Any = self.transport
        if not (self.tls_version or transport.is_closing() or transport.get_write_buffer_size()):
            # The kernel copies it to the socket. The thread gets its own descriptors: ours may be closed.
            ends = os.dup(transport.get_extra_info("socket").fileno()), os.dup(file.fileno())
            if sent := await asyncio.shield(
                self._running_loop.run_in_executor(None, _send_file, *ends, most)
            ):
                return sent
            most = min(most, _PAST_HIGH_WATER)  # The socket is full. Let the transport wait for it.
        block = await asyncio.to_thread(file.read, min(most, _BLOCK))
        self.send(block)
        return len(block)

    async def drain(self, timeout: float) -> None:
        """A reply ends the wait too: a server that refuses a message early may read no more of it."""
        if self.is_full and not (self.broken or self.replies):
            self._draining = True
            await self._wait(timeout)
            self._draining = False
        if self.is_full:  # It has not had the final dot, so nothing that it said is an acceptance.
            self.abort("answered out of turn" if self.replies else "stopped reading")
            self.replies = [reply for reply in self.replies if reply[0] >= 400]

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        if self._draining:
            self._wake()

    async def receive(self, count: int, timeout: float, last_timeout: float | None = None) -> list[RawReply]:
        """Fewer than `count` come back only if the connection is broken.

        Each reply has `timeout` seconds from the one before it, and the last has `last_timeout` if given.
        """
        self._needed, self._timeout = count, timeout
        self._last_timeout = timeout if last_timeout is None else last_timeout
        if len(self.replies) < count and not self.broken:
            await self._wait(self._last_timeout if len(self.replies) == count - 1 else timeout)
        if len(self.replies) < count:
            self.abort(TIMED_OUT)
            # An irregular line may have been the missing reply, so later ones may answer later commands.
            self.replies = self.replies[: self._well_formed]
        taken, self._needed = self.replies[:count], 1
        del self.replies[:count]
        if self._well_formed:
            self._well_formed = max(0, self._well_formed - count)
        return taken

    async def answers_within(self, seconds: float, count: int = 1) -> bool:
        """Wait for replies without taking them. Unlike in `receive`, silence does not end the connection."""
        deadline = self.loop_time() + seconds
        while len(self.replies) < count and not self.broken and (left := deadline - self.loop_time()) > 0:
            await self._wait(left)
        return len(self.replies) >= count

    async def read_response(self, timeout: float | None = None) -> SMTPResponse:
        """For the commands that aiosmtplib sends."""
        for code, text in await self.receive(1, timeout or 0):
            return SMTPResponse(code, text.decode(errors="replace"))
        raise SMTPServerDisconnected(self.broken)

    def forget_plain_text(self) -> None:
        """RFC 3207 §4.2: nothing that came before the handshake counts after it."""
        self.replies, self._lines, self._partial_line, self._size = [], [], b"", 0

    def _next_timeout(self) -> float:
        return self._last_timeout if len(self.replies) == self._needed - 1 else self._timeout

    def _wait(self, timeout: float) -> asyncio.Future[None]:
        self._waiter = self._running_loop.create_future()
        self._countdown.start(timeout)
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

"""A receiving server that keeps nothing, and checks each message against the batch that it came from."""

import asyncio
import contextlib
import re
import socket
import ssl
from typing import Final

from benchmark.batch import STAMP, Batch
from benchmark.names import Zone
from benchmark.system import Failed

_STAMP: Final = re.compile(rf"\n{STAMP}: (\d+) (\d+) ([\d.]+)\r".encode())
_END: Final = b"\r\n.\r\n"
_EDGE: Final = 16_384  # The header is this near to the start of what has come, and the final dot to its end.
_OK: Final = b"250 2.0.0 Ok\r\n"


class Sink:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self.tls = tls
        self.batches: list[Batch] = []
        self.offers_tls = False
        self.delay = 0.0  # Before each flight of replies.
        self.fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def listen(self) -> asyncio.Server:
        """On every address of the loopback device, and no other."""
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        listener.bind(("0.0.0.0", 0))
        # A larger buffer makes each turn of this loop long, and the mail that is being timed waits for that.
        return await asyncio.start_server(self._serve, sock=listener, backlog=4096, limit=1 << 16)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            zone = Zone.number_at(writer.get_extra_info("sockname")[0])
            try:
                if zone != Zone.DEAD:
                    await _Session(self, reader, writer, knows_nobody=zone == Zone.GONE).converse()
            except Failed as fault:
                if not self.fault.done():
                    self.fault.set_exception(fault)


class _Session:
    def __init__(
        self, sink: Sink, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, knows_nobody: bool
    ) -> None:
        self._sink, self._reader, self._writer, self._knows_nobody = sink, reader, writer, knows_nobody
        self._unread = b""
        self._replies = b"220 sink.test\r\n"
        self._secure = False

    async def converse(self) -> None:
        recipients: list[bytes] = []
        is_bounce = False
        while True:
            while b"\n" not in self._unread:
                await self._read()
            line, _, self._unread = self._unread.partition(b"\n")
            reply = _OK
            match line[:4].upper():
                case b"MAIL":
                    recipients, is_bounce = [], b"<>" in line
                case b"RCPT" if self._knows_nobody:
                    reply = b"550 5.1.1 No such user\r\n"
                case b"RCPT":
                    recipients.append(line[len(b"RCPT TO:<u") : line.index(b"@")])
                case b"DATA" if not recipients:
                    reply = b"554 5.5.1 No valid recipients\r\n"
                case b"DATA":
                    self._replies += b"354 Send it\r\n"
                    self._check(*await self._message(), recipients, is_bounce)
                case b"EHLO":
                    offer = b"250-STARTTLS\r\n" * (self._sink.offers_tls and not self._secure)
                    reply = b"250-sink.test\r\n%b250-8BITMIME\r\n250 PIPELINING\r\n" % offer
                case b"STAR":
                    await self._flush(b"220 2.0.0 Go ahead\r\n")
                    await self._writer.start_tls(self._sink.tls)
                    self._secure, reply = True, b""
                case b"QUIT":
                    return await self._flush(b"221 2.0.0 Bye\r\n")
            self._replies += reply

    async def _flush(self, last: bytes = b"") -> None:
        if replies := self._replies + last:
            if self._sink.delay:
                await asyncio.sleep(self._sink.delay)
            if self._writer.is_closing():
                raise EOFError
            self._writer.write(replies)
            self._replies = b""

    async def _read(self) -> None:
        await self._flush()
        if not (more := await self._reader.read(1 << 20)):
            raise EOFError
        self._unread += more

    async def _message(self) -> tuple[bytes, int]:
        """Its beginning, and its whole length."""
        dropped = 0
        while (end := self._unread.find(_END, -_EDGE)) < 0:
            if (middle := len(self._unread) - 2 * _EDGE) > 0:
                dropped += middle
                self._unread = self._unread[:_EDGE] + self._unread[-_EDGE:]
            await self._read()
        beginning, self._unread = self._unread[:_EDGE], self._unread[end + len(_END) :]
        return beginning, dropped + end + len(b"\r\n")

    def _check(self, beginning: bytes, length: int, recipients: list[bytes], is_bounce: bool) -> None:
        if not (stamp := _STAMP.search(beginning)):  # A bounce has it in the header that it returns.
            raise Failed("a message came that nobody sent")
        batch, number, since = self._sink.batches[int(stamp[1])], int(stamp[2]), float(stamp[3])
        if is_bounce != (batch.load.zone in (Zone.DEAD, Zone.GONE)):
            raise Failed("deliverable mail bounced")
        if is_bounce:
            return batch.record(number, [number], since)
        head_length = beginning.index(b"\r\n\r\n") + 4
        if length - head_length != len(batch.body):
            raise Failed("a body changed its length")
        if batch.load.signed and not (self._secure and b"DKIM-Signature:" in beginning[:head_length]):
            raise Failed("a message came without TLS, or without a signature")
        return batch.record(number, list(map(int, recipients)), since)

"""Clients that submit a batch, by SMTP or HTTP, and do as little else as they can."""

import asyncio
import base64
import contextlib
import re
import secrets
import ssl
import time
from collections.abc import Iterator
from typing import Final

import msgspec

from benchmark.batch import SENDER, Batch, customer
from benchmark.system import LOOPBACK, Failed

USER: Final = "app"
SECRET: Final = secrets.token_hex()  # The user's password, and the admin's token.
_PIECE: Final = 1 << 20
_EHLO: Final = b"EHLO client.test\r\n"
_LAST_LINE: Final = re.compile(rb"^(\d)\d\d .*\n", re.MULTILINE)
_CONTENT_LENGTH: Final = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


async def submit(batch: Batch, port: int, tls: ssl.SSLContext) -> None:
    """Returns once all of it is accepted. Any refusal spoils the run."""
    kind = _SmtpClient if batch.load.via == "smtp" else _HttpClient
    numbers = batch.numbers()
    batch.began = time.monotonic()
    await asyncio.gather(*(kind(batch, port, tls).work(numbers) for _ in range(batch.load.clients)))
    batch.accepted_at = time.monotonic()


class _Client:
    def __init__(self, batch: Batch, port: int, tls: ssl.SSLContext) -> None:
        self._batch, self._port, self._tls = batch, port, tls

    async def work(self, numbers: Iterator[int]) -> None:
        load = self._batch.load
        with contextlib.ExitStack() as connection:
            connected = False
            for number in numbers:
                since = time.monotonic()
                if (
                    load.pace
                ):  # Timed from when it was due, so that a stall counts against all that it delays.
                    due = self._batch.began + number / load.pace
                    await asyncio.sleep(due - since)
                    since = min(due, time.monotonic())
                if not connected:
                    self._reader, self._writer = await asyncio.open_connection(LOOPBACK, self._port)
                    connection.callback(self._writer.close)
                    await self._greet()
                await self._send(number, since)
                connected = not load.reconnect
                if not connected:
                    connection.close()

    async def _greet(self) -> None:
        pass

    async def _send(self, number: int, since: float) -> None:
        raise NotImplementedError


class _SmtpClient(_Client):
    async def _greet(self) -> None:
        await self._say()
        await self._say(_EHLO)
        if self._batch.load.login:
            await self._say(b"STARTTLS\r\n")
            await self._writer.start_tls(self._tls, server_hostname=LOOPBACK)
            await self._say(_EHLO)
            await self._say(b"AUTH PLAIN %b\r\n" % base64.b64encode(f"\0{USER}\0{SECRET}".encode()))

    async def _send(self, number: int, since: float) -> None:
        batch = self._batch
        to = [f"RCPT TO:<{address}>\r\n" for address in batch.recipients(number)]
        await self._say(f"MAIL FROM:<{SENDER}>\r\n{''.join(to)}DATA\r\n".encode(), replies=len(to) + 2)
        head, body = batch.head(number, since).encode(), memoryview(batch.body)
        while len(body) > _PIECE:  # Copying a huge body at once would stall the mail that is being timed.
            self._writer.writelines([head, body[:_PIECE]])
            head, body = b"", body[_PIECE:]
            await self._writer.drain()
        await self._say(head, body, b".\r\n")
        if batch.load.reconnect:
            await self._say(b"QUIT\r\n")

    async def _say(self, *parts: bytes | memoryview, replies: int = 1) -> None:
        self._writer.writelines(parts)
        heard = b""
        while len(codes := _LAST_LINE.findall(heard)) < replies:
            if not (more := await self._reader.read(1 << 16)):
                raise Failed(f"the server hung up after {heard[-200:]!r}")
            heard += more
        if max(codes) > b"3":
            raise Failed(f"the server refused: {heard[-200:]!r}")


class _HttpClient(_Client):
    async def _send(self, number: int, since: float) -> None:
        batch = self._batch
        message: dict[str, object] = {"from": batch.sender(number), "to": batch.recipients(number)}
        if batch.load.via == "raw":
            message["raw"] = batch.head(number, since).encode() + batch.body
        else:
            headers = batch.fields(number, since)
            message |= {"subject": f"Order {number}", "text": batch.body.decode(), "headers": headers}
        token = customer(number % batch.load.customers)[2] if batch.load.customers else SECRET
        content = msgspec.json.encode(message)
        request = (
            f"POST /v1/messages HTTP/1.1\r\nHost: {LOOPBACK}\r\nAuthorization: Bearer {token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        self._writer.write(request.encode() + content)
        head = await self._reader.readuntil(b"\r\n\r\n")
        answer = await self._reader.readexactly(int(_CONTENT_LENGTH.findall(head)[0]))
        if not head.startswith(b"HTTP/1.1 202"):
            raise Failed(f"the API refused: {answer!r}")

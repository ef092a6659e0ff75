"""Some mail to send, and the record of what became of it."""

import asyncio
import base64
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, Literal

from benchmark.names import Zone
from benchmark.system import PATIENCE, Failed

SENDER: Final = f"app@{Zone.SENDERS.domain()}"
STAMP: Final = "X-Bench"  # The header field that holds the numbers of the batch and the message, and a time.


@dataclass(frozen=True)
class Load:
    messages: int
    size: int = 4096
    clients: int = 20
    recipients: int = 1
    domains: int = 1
    zone: Zone = Zone.HEALTHY
    pace: float = 0  # Messages a second; 0 is as fast as they are taken.
    headers: dict[str, str] = field(default_factory=dict)
    via: Literal["smtp", "raw", "json"] = "smtp"  # The last two are HTTP: a whole message, or its fields.
    reconnect: bool = False
    login: bool = False  # STARTTLS and AUTH.
    signed: bool = False  # It must arrive over TLS, with a DKIM signature.
    customers: int = 0  # With `via` raw: so many stored users take turns to send.
    delay: float = 0  # The round trip to the receiver, in seconds.


def customer(number: int) -> tuple[str, str, str]:
    """A stored user's name, domain and token."""
    return f"user{number}", Zone.SENDERS.domain(number), f"token{number}"


class Batch:
    def __init__(self, number: int, load: Load) -> None:
        self.number, self.load = number, load
        text = base64.encodebytes(random.Random(0).randbytes(load.size * 57 // 78))
        self.body = text.replace(b"\n", b"\r\n")
        self.began = self.accepted_at = self.arrived_at = time.monotonic()
        self.sent = self.arrived = 0
        self.stopped = False
        self.waits: list[float] = []
        self._seen = bytearray(load.messages * load.recipients)
        self._progress = asyncio.Event()

    def numbers(self) -> Iterator[int]:
        while self.sent < self.load.messages and not self.stopped:
            self.sent += 1
            yield self.sent - 1

    def recipients(self, number: int) -> list[str]:
        load = self.load
        domain = load.zone.domain(number % load.domains)
        return [f"u{number * load.recipients + n}@{domain}" for n in range(load.recipients)]

    def sender(self, number: int) -> str:
        return f"app@{customer(number % self.load.customers)[1]}" if self.load.customers else SENDER

    def fields(self, number: int, since: float) -> dict[str, str]:
        return {
            "Message-ID": f"<{self.number}.{number}@bench.test>",
            STAMP: f"{self.number} {number} {since:.6f}",
            **self.load.headers,
        }

    def head(self, number: int, since: float) -> str:
        fields = "".join([f"{name}: {value}\r\n" for name, value in self.fields(number, since).items()])
        return (
            f"From: {self.sender(number)}\r\nTo: customer@bench.test\r\nSubject: Order {number}\r\n"
            f"Date: Mon, 04 Jan 2027 09:00:00 +0000\r\n{fields}\r\n"
        )

    def record(self, number: int, recipients: list[int], since: float) -> None:
        for recipient in recipients:
            if recipient // self.load.recipients != number:
                raise Failed("a recipient got another's message")
            if self._seen[recipient]:
                raise Failed("a recipient got a message twice")
            self._seen[recipient] = True
        self.arrived += len(recipients)
        self.arrived_at = time.monotonic()
        self.waits.append(self.arrived_at - since)
        if not self._missing:
            self._progress.set()

    async def arrival(self) -> None:
        """Wait until each recipient so far has its message, or its sender has the bounce."""
        while missing := self._missing:
            self._progress.clear()
            try:
                await asyncio.wait_for(self._progress.wait(), PATIENCE)
            except TimeoutError:
                if self._missing == missing:
                    raise Failed(f"{missing} recipients never got their message") from None

    @property
    def _missing(self) -> int:
        return self.sent * self.load.recipients - self.arrived

    @property
    def rate(self) -> float:
        """Messages a second, from the first byte submitted to the last recipient delivered."""
        return self.sent / (self.arrived_at - self.began)

    @property
    def admission_rate(self) -> float:
        return self.sent / (self.accepted_at - self.began)

    def wait_ms(self, percentile: int) -> float:
        return 1000 * sorted(self.waits)[(len(self.waits) - 1) * percentile // 100]

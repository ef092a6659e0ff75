"""A real relay in this process, and what a test does with it."""

import asyncio
import email.policy
import smtplib
import tempfile
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from email.message import EmailMessage
from pathlib import Path
from random import Random
from typing import Any, Final, ParamSpec, Self, TypeVar, overload

from relay.app.relay import Relay
from relay.clock import Clock
from relay.config.load import build_settings
from relay.config.settings import Settings
from relay.core.ids import parse_queue_id
from relay.core.model import EventType, Recipient
from relay.core.units import Endpoint, format_duration, parse_duration
from relay.sink.mail import Mail
from relay.sink.server import Sink
from relay.store.change import Change
from relay.store.events import Event
from relay.testing.captured_log import CapturedLog, Entry, as_text
from relay.testing.loop import LoopThread
from relay.testing.settling import settle
from relay.testing.world import SENDER, SINK_NAME, World, merged

T = TypeVar("T")
P = ParamSpec("P")

_LINES_IN_AN_ERROR: Final = 12


class LocalRelay:
    """It runs on a thread of its own, so any code may talk to it, whether that blocks or not."""

    app: Relay  # Touch it only through `call`.

    def __init__(
        self,
        folder: Path,
        *,
        mx: bool = False,
        frozen: bool = True,
        any_login: bool | None = None,
        sink: Mapping[str, Any] | None = None,
        seed: int = 0,
        uvloop: bool = True,
        timeout: float = 10.0,
        **settings: Any,
    ) -> None:
        """`settings` are those of the settings file, and relative paths start at `folder`.

        With `mx`, mail that no route takes goes where `names` says. `sink` has arguments for the sink.
        `timeout` is how many real seconds any wait may take. By default `any_login` is on until the
        settings have `users`.
        """
        self.timeout = timeout
        self.tolerate_bugs = False  # Else `close` raises if the relay or a sink's script met an exception.
        self.clock = Clock(frozen_at=time.time() // 1 if frozen else None)
        self._folder, self._rng, self._any_login = folder, Random(seed), any_login
        self._given = {"data_dir": tempfile.mkdtemp(prefix="relay-", dir=folder)} | settings
        self.addresses: list[Endpoint] = []  # Of the listeners.
        self._row_ids: list[int] = []
        self._events: list[Event] = []
        self._cursor = 0
        self._reading = asyncio.Lock()
        self._running = False
        self._world = world = World(self.clock, by_mx=mx)
        self.names, self.sinks, self.mail = world.names, world.sinks, world.mail
        with ExitStack() as parts:
            self._log = parts.enter_context(closing(CapturedLog()))
            self._thread = parts.enter_context(closing(LoopThread(use_uvloop=uvloop)))
            parts.callback(world.close)
            parts.callback(self.stop)
            parts.callback(self.call, world.stop)  # First, so that the relay need not wait for a sink.
            self.call(world.start, sink or {})
            self.sink = self.sinks[SINK_NAME]
            self.start()
            self._parts = parts.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._parts.close()
        bugs = [as_text(entry) for entry in self.log() if "traceback" in entry]
        if bugs and not self.tolerate_bugs:
            raise AssertionError("\n".join(["the relay logged an exception:", *bugs[:3]]))

    # Where things are.

    @property
    def host(self) -> str:
        return self.addresses[0].host

    @property
    def port(self) -> int:
        return self.addresses[0].port

    @property
    def url(self) -> str:
        """Of the HTTP API."""
        return f"http://{self.app.http_address}"

    @property
    def token(self) -> str:
        """The admin's, for the HTTP API."""
        assert self.app.http, "http.address is false"
        return self.app.http.access.admin_token.reveal()

    def add_host(self, name: str, **options: Any) -> Sink:
        """A further sink, at the next of 127.0.0.2, 127.0.0.3 and so on, with an A record."""
        return self.call(lambda: self._world.host(name, options))

    def add_mx(self, domain: str, *hosts: str, **options: Any) -> Sink:
        """Publish MX hosts, in order of preference, each with a sink; give the first. Default: mx.DOMAIN."""
        return self.call(lambda: self._world.mx(domain, hosts or [f"mx.{domain}"], options))

    @overload
    def call(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @overload
    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run it, and await it if need be, on the relay's thread: `relay.call(relay.sink.stop)`."""
        return self._thread.call(lambda: function(*args, **kwargs))

    # Its life.

    def start(self) -> None:
        """After `stop`: with the same queue, clock, sinks and ports."""
        self.call(self._start)

    def stop(self) -> None:
        if self._running:
            self.call(self._read_events)
            self._running = False
            self.call(self.app.stop)

    def restart(self, **changes: Any) -> None:
        """Tables in `changes` are merged into those given so far, and None removes a key."""
        self.stop()
        self._given = merged(self._given, changes)
        self.start()

    def reload(self, **changes: Any) -> None:
        """As SIGHUP does. `changes` are as for `restart`."""
        given = merged(self._given, changes)
        self.call(self.app.reload, self.call(self._settings, given))
        self.app.logins.accept_any = self._takes_any_login(given)
        self._given, self.addresses = given, self.call(lambda: self.app.listeners.addresses)

    # Sending.

    def smtp(self, listener: int = 0) -> smtplib.SMTP:
        """A client that is connected, and has said EHLO."""
        client = smtplib.SMTP(*self.addresses[listener], local_hostname="app.test", timeout=self.timeout)
        client.ehlo()
        return client

    def send(
        self,
        to: str | Sequence[str] = "ana@example.net",
        *,
        sender: str = SENDER,
        subject: str = "Test",
        text: str = "Hello",
        headers: Mapping[str, str] | None = None,
        raw: bytes | None = None,
        mail_options: Sequence[str] = (),
        rcpt_options: Sequence[str] = (),
    ) -> str:
        """Submit a message, or the bytes in `raw`, over SMTP, and give its queue id.

        Any refusal, even of one recipient among several, raises smtplib.SMTPResponseException.
        """
        recipients = [to] if isinstance(to, str) else to
        if raw is None:
            message = EmailMessage(email.policy.SMTP)
            for name, value in {"From": sender or SENDER, "Subject": subject, **(headers or {})}.items():
                message[name] = value
            message.set_content(text)
            raw = message.as_bytes(policy=None if sender.isascii() else email.policy.SMTPUTF8)
        with closing(self.smtp()) as client:
            client.command_encoding = "utf-8"
            _taken(client.docmd("MAIL", " ".join([f"FROM:<{sender}>", *mail_options])))
            for recipient in recipients:
                _taken(client.docmd("RCPT", " ".join([f"TO:<{recipient}>", *rcpt_options])))
            return _taken(client.data(raw)).split()[-1]

    # Time.

    def now(self) -> float:
        return self.clock.now()

    def settle(self) -> None:
        """Wait until only time, new mail or a sink that is stalling can make something more happen."""
        self._step(self._settle)

    def advance(self, duration: str | float) -> None:
        """Move the clock by seconds, or by "1h30m", playing each retry, notice and expiry on the way."""
        seconds = parse_duration(duration) if isinstance(duration, str) else duration
        if self._running:
            self._step(lambda: self.app.play(seconds, self._settle))
        else:
            self.call(self.clock.advance, seconds)

    # What has happened.

    def rows(self, queue_id: str | None = None) -> list[Recipient]:
        """A row for each recipient, finished or not, of one message or of all, DSNs included."""
        store = self.app.queue.store
        if queue_id is None:
            return self.call(store.rows_by_id, list(self._row_ids))
        return self.call(store.rows_of_message, parse_queue_id(queue_id))

    def events(self, type: str | None = None, **fields: object) -> list[Event]:
        """The events so far, or those of this type whose attributes have these values."""
        wanted = fields | {"type": EventType(type)} if type else fields
        if self._running:
            self.call(self._read_events)
        return [event for event in self._events if all(getattr(event, k) == v for k, v in wanted.items())]

    def log(self, event: str | None = None) -> list[Entry]:
        """The log's lines so far, or those of one kind such as "deferred", as dictionaries."""
        return [entry for entry in self._log.entries() if event in (None, entry["event"])]

    def log_text(self, last: int = 0) -> str:
        return "\n".join(map(as_text, self.log()[-last:]))

    # Waiting.

    def wait_for_mail(
        self,
        to: str | None = None,
        *,
        subject: str = "",
        sender: str | None = None,
        after: Mail | None = None,
    ) -> Mail:
        """The first message at any sink for this recipient, with this in its subject, from this sender.

        With `after`, the first that arrived later than that message.
        """

        def fits(mail: Mail) -> bool:
            return (
                (to is None or to in mail.recipients)
                and sender in (None, mail.sender)
                and (not subject or subject in mail.subject)
            )

        what = _described("mail", {"to": to, "subject": subject or None, "sender": sender})
        return self.until(
            lambda: next(filter(fits, _later_than(after, self.mail)), None),
            f"further {what}" if after else what,
        )

    def wait_for_event(self, type: str, *, after: Event | None = None, **fields: object) -> Event:
        """The first that `events` would give or, with `after`, the first that is later than that event."""
        last = int(after.id) if after else 0
        return self.until(
            lambda: next((event for event in self.events(type, **fields) if int(event.id) > last), None),
            _described(f"a further {type} event" if after else f"a {type} event", fields),
        )

    def until(self, condition: Callable[[], T | None], what: str = "the condition") -> T:
        """The condition's first true value. It is asked on the caller's thread."""
        __tracebackhide__ = True
        began = time.monotonic()
        while not (value := condition()):
            if (waited := time.monotonic() - began) > self.timeout:
                raise self._gave_up(what)
            time.sleep(min(0.001 + waited / 10, 0.05))
        return value

    def _takes_any_login(self, given: Mapping[str, Any]) -> bool:
        """Once there have been users, logins stay checked, so that a test can remove the last of them."""
        if self._any_login is None and given.get("users"):
            self._any_login = False
        return self._any_login is not False

    async def _settings(self, given: Mapping[str, Any]) -> Settings:
        raw = await self._world.settings(dict(given), any_login=self._takes_any_login(given))
        return build_settings(raw, self._folder)

    async def _start(self) -> None:
        settings, any_login = await self._settings(self._given), self._takes_any_login(self._given)
        self.app = await Relay(settings, clock=self.clock, rng=self._rng, any_login=any_login).start()
        self.app.queue.store.writer.observers.append(self._note_rows)
        self.addresses, self._running = self.app.listeners.addresses, True

    def _note_rows(self, changes: Sequence[Change], _: float) -> None:
        self._row_ids += [row.id for change in changes for new in change.arrivals for row in new.rows]

    async def _settle(self) -> None:
        await settle(self.app, self.sinks.values(), self.timeout)
        await self._read_events()

    async def _read_events(self) -> None:
        """They are kept here, because moving the clock may take them past their retention."""
        async with self._reading:
            while self._running:
                page = await self.app.queue.store.read_events(after=self._cursor)
                self._events += page.events
                self._cursor = page.cursor
                if not page.more:
                    return

    def _step(self, step: Callable[[], Awaitable[None]]) -> None:
        try:
            self.call(step)
        except TimeoutError:
            raise self._gave_up("the relay to finish what it is doing") from None

    def _gave_up(self, what: str) -> TimeoutError:
        lines = [f"gave up after {self.timeout:g}s waiting for {what}"]
        waiting = [row for row in self.rows() if not row.finished] if self._running else []
        for row in waiting[:_LINES_IN_AN_ERROR]:
            wait = row.due - self.now()
            when = f"next attempt in {format_duration(round(wait))}" if 0 < wait < 1e9 else row.state.value
            lines.append(f"  {row.address}: {when}; {row.reply or 'no reply yet'}")
        if waiting:
            lines.append('Mail that waits for the clock needs `advance`, as in relay.advance("5m").')
        lines.append(f"The sinks have had {len(self.mail)} messages. The log ends:")
        return TimeoutError("\n".join([*lines, self.log_text(_LINES_IN_AN_ERROR)]))


def _later_than(earlier: Mail | None, mail: list[Mail]) -> list[Mail]:
    """Two messages can be equal, so it is found by identity. If the list was emptied since, all are later."""
    return mail[next((place for place, one in enumerate(mail, 1) if one is earlier), 0) :]


def _taken(reply: tuple[int, bytes]) -> str:
    if reply[0] != 250:
        raise smtplib.SMTPResponseException(reply[0], reply[1].decode())
    return reply[1].decode()


def _described(thing: str, fields: Mapping[str, object]) -> str:
    return " ".join([thing, *(f"{name}={value!r}" for name, value in fields.items() if value is not None)])

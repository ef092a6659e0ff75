"""`--dev`: the real queue in front of the built-in sink. Nothing leaves the machine."""

import asyncio
import contextlib
import ipaddress
import os
import re
from pathlib import Path
from typing import Final
from urllib.parse import urlsplit

from msgspec.structs import replace

from relay.admin.operations import catalog
from relay.admin.operations.problems import parsed
from relay.admin.operations.registry import Operations
from relay.admin.operations.requests import MoveClock, Nothing
from relay.admin.operations.results import Now
from relay.app.folders import dev_folder
from relay.app.relay import Relay
from relay.clock import Clock
from relay.config.load import build_settings
from relay.config.settings import Dns, Feedback, Public, Route, Settings, Storage, durations
from relay.config.tables import read_file
from relay.config.values import MailHost, MissingSecret, NameServer, Networks, Secret
from relay.core.units import format_time, parse_duration
from relay.log import log
from relay.sink.mail import Mail
from relay.sink.server import Sink
from relay.store.change import Capture, Change

_FIRST_RETRIES: Final = durations("1s 2s 5s 10s 30s")  # Then the class's own, so that days pass in few steps.
_EVERYWHERE: Final = Networks(["0.0.0.0/0", "::/0"])
# Our own trace field, or the Message-ID of our own report.
_QUEUE_ID: Final = re.compile(rb"(?: with \w+ id |^Message-ID: <)([0-7][0-9A-F]{15})\b", re.MULTILINE)


def load_dev_settings(config: Path | None) -> Settings:
    """With a hostname of its own unless one is set, since finding this machine's may need DNS."""
    raw = {"hostname": "relay.localhost"} | (read_file(config) if config else {})
    return build_settings(raw, config.absolute().parent if config else Path.cwd(), os.environ)


def _is_local(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _confined(given: Settings, sink: Sink) -> Settings:
    """The settings that shape mail, without any that would reach a real queue or another machine."""
    for hook in given.webhooks:
        if not _is_local(hook.url):
            log.warning(
                "dev.webhook_ignored", host=urlsplit(hook.url).hostname, why="it is not on this machine"
            )
    return replace(
        given,
        data_dir=dev_folder(given.data_dir),
        store=Storage(),
        listeners=tuple(
            replace(one, trusted_networks=_EVERYWHERE, auth_without_tls=True) for one in given.listeners
        ),
        routes=(Route(name="sink", hosts=(MailHost.read(sink.address),), tls="off"),),
        dns=Dns(servers=(NameServer.read(sink.address),)),  # Never asked, since the route takes all mail.
        sources=(),
        aliases_file=given.aliases_file if os.access(given.aliases_file or "", os.R_OK) else None,
        delivery=replace(given.delivery, only_to=None, ca_file=None, doubt=_FIRST_RETRIES),
        destinations={
            "*": replace(given.destinations["*"], backoff=(*_FIRST_RETRIES, *durations("5m")), rate=None)
        },
        classes={
            name: replace(one, retry=(*_FIRST_RETRIES, *one.retry)) for name, one in given.classes.items()
        },
        dkim=tuple(key for key in given.dkim if os.access(key.key, os.R_OK)),
        feedback=Feedback(),
        public=Public(url=given.public.url),
        webhooks=tuple(hook for hook in given.webhooks if _is_local(hook.url)),
        http=replace(given.http, token=given.http.token if _is_readable(given.http.token) else None),
    )


def _is_readable(secret: Secret | None) -> bool:
    try:
        return bool(secret and secret.reveal())
    except MissingSecret:
        return False


class DevRelay(Relay):
    is_dev = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, clock=Clock(), any_login=True)
        self._given = settings
        self.sink = Sink(on_mail=self._capture, keep=False)
        self._one_at_a_time = asyncio.Lock()

    async def reload(self, settings: Settings) -> None:
        await super().reload(_confined(settings, self.sink))

    async def _start(self, parts: contextlib.AsyncExitStack) -> None:
        await parts.enter_async_context(self.sink)
        self.settings = _confined(self._given, self.sink)
        await super()._start(parts)

    def _make_operations(self) -> Operations:
        operations = super()._make_operations()
        operations.offer(catalog.DEV_RESET, self._reset)
        operations.offer(catalog.DEV_CLOCK, self._move_clock)
        return operations

    async def _capture(self, mail: Mail) -> None:
        named = _QUEUE_ID.search(mail.raw, 0, 8192)
        capture = Capture(
            self.clock.now(), int(named[1], 16) if named else 0, mail.sender, mail.recipients, mail.raw
        )
        await self.queue.store.writer.commit(Change(captures=[capture]))

    async def _reset(self, _: Nothing) -> Now:
        async with self._one_at_a_time:
            store = self.queue.store
            files = await store.body_file_names()
            await self.scheduler.forget_everything()
            store.files.remove(files)
            self.sink.reset()
            self.admission.draining = False
        log.info("dev.reset")
        return Now(format_time(self.clock.now()))

    async def _move_clock(self, request: MoveClock) -> Now:
        async with self._one_at_a_time:
            await self.play(parsed(parse_duration, request.advance, "advance"))
        return Now(format_time(self.clock.now()))

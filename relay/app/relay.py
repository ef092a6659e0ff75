"""A whole relay on the running event loop."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from random import Random
from typing import TYPE_CHECKING, Final, Self

from relay.admin.control.server import ControlSocket
from relay.admin.operations.registry import Operations
from relay.admin.operations.status import Presence
from relay.app.folders import is_running
from relay.app.housekeeping import Housekeeping
from relay.app.operations import operations_of
from relay.app.queue import OpenQueue, open_queue
from relay.clock import Clock, WallClock
from relay.config.aliases import watched_aliases
from relay.config.errors import SettingsError
from relay.config.settings import Settings
from relay.core.model import NEVER
from relay.core.units import Endpoint
from relay.events.webhooks import Webhooks
from relay.feedback.hooks import Hooks
from relay.intake.admission import Admission
from relay.intake.logins import Logins
from relay.intake.smtp.listeners import Listeners, bind
from relay.log import log
from relay.scheduler.scheduler import Scheduler
from relay.store.database import StoreError
from relay.store.folder import FolderInUse

if TYPE_CHECKING:
    from relay.admin.dashboard.site import Dashboard
    from relay.admin.http.server import HttpPort
    from relay.feedback.port import PublicPort

_WAIT_FOR_LOCK: Final = 15.0


class Relay:
    """`start` raises SettingsError, StoreError or CannotListen, each of which says what to do."""

    queue: OpenQueue
    scheduler: Scheduler
    admission: Admission
    logins: Logins
    listeners: Listeners
    housekeeping: Housekeeping
    webhooks: Webhooks
    operations: Operations
    hooks: Hooks
    http: "HttpPort | None" = None
    public: "PublicPort | None" = None
    dashboard: "Dashboard | None" = None
    is_dev = False

    def __init__(
        self,
        settings: Settings,
        *,
        clock: Clock | None = None,
        rng: Random | None = None,
        any_login: bool = False,
    ) -> None:
        self.settings = settings
        self.clock = clock or WallClock()
        self._rng = rng or Random()
        self._any_login = any_login
        self._parts = contextlib.AsyncExitStack()  # Stopped in the reverse order of their start.

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def http_address(self) -> Endpoint | None:
        return self.http.address if self.http else None

    async def start(self) -> Self:
        async with contextlib.AsyncExitStack() as parts:
            await self._start(parts)
            self._parts = parts.pop_all()
        log.info(
            "started",
            smtp=",".join(map(str, self.listeners.addresses)),
            http=self.http_address,
            queued=self.scheduler.backlog.total,
            data_dir=self.settings.data_dir,
        )
        return self

    async def _start(self, parts: contextlib.AsyncExitStack) -> None:
        queue = self.queue = await self._open_queue()
        parts.push_async_callback(queue.close)
        self.scheduler, self.admission, self.webhooks = queue.scheduler, queue.admission, queue.webhooks
        self._started = self.clock.now()
        self.logins = Logins(queue.settings, self.clock, queue.users.directory, accept_any=self._any_login)
        self.listeners = Listeners(self.admission, self.logins)
        parts.push_async_callback(self.webhooks.stop)
        await self.webhooks.start()
        self.housekeeping = Housekeeping(
            queue.settings,
            self.clock,
            queue.store,
            self.scheduler,
            queue.counting,
            self.webhooks.events_wanted_after,
        )
        parts.push_async_callback(self.housekeeping.stop)
        self.operations = self._make_operations()
        control = ControlSocket(self.operations, queue.store.folder.control_socket)
        parts.push_async_callback(control.stop)
        parts.push_async_callback(self._finish_mail_in_flight)
        await self._open_http()
        await self._open_public(parts)
        await control.start()
        # SMTP opens last: whoever finds it open may count on the rest.
        self.listeners.open(self.settings.listeners)
        queue.users.start()
        self.scheduler.start()
        self.housekeeping.start()

    async def _open_queue(self) -> OpenQueue:
        """A command, or a relay on its way out, has the lock only for a moment."""
        give_up = time.monotonic() + _WAIT_FOR_LOCK
        while True:
            try:
                return await open_queue(self.settings, self.clock, self._rng)
            except FolderInUse:
                if time.monotonic() > give_up or is_running(self.settings.data_dir):
                    raise
            await asyncio.sleep(0.02)

    def _make_operations(self) -> Operations:
        return operations_of(self.queue, self._presence)

    async def _open_http(self) -> None:
        if endpoint := self.settings.http.address.endpoint:
            # Imported here, so that a relay without the port is spared aiohttp's start-up time and memory.
            from relay.admin.dashboard.site import Dashboard
            from relay.admin.http.access import Access
            from relay.admin.http.server import HttpPort
            from relay.events.metrics import Metrics

            settings, store = self.queue.settings, self.queue.store
            metrics = Metrics(
                settings,
                self.clock,
                store,
                self.scheduler,
                lambda: len(self.listeners.conversations),
                self.webhooks,
                self.queue.turned_away,
                self.queue.counting,
            )
            self.http = HttpPort(
                settings, Access(settings, store, self.queue.users), self.operations, metrics
            )
            self.dashboard = Dashboard(
                settings, self.clock, store, self.is_dev, self.queue.reading, self.http.access
            )
            for method, path, handler in self.dashboard.routes():
                self.http.route(method, path, handler)
            await self.http.start(endpoint)

    async def _open_public(self, parts: contextlib.AsyncExitStack) -> None:
        queue = self.queue
        self.hooks = Hooks(queue.settings, self.clock, queue.store, queue.feedback)
        parts.push_async_callback(self.hooks.stop)
        await self.hooks.start()
        if endpoint := self.settings.public.address.endpoint:
            from relay.feedback.port import PublicPort
            from relay.feedback.providers.sns import Sns
            from relay.feedback.unsubscribe import UnsubscribePage
            from relay.feedback.webhooks import ProviderWebhooks

            sns = Sns(queue.settings, lambda: queue.connector().resolver)
            self.public = PublicPort(
                queue.settings,
                ProviderWebhooks(queue.settings, self.clock, self.hooks, sns),
                UnsubscribePage(queue.store, queue.feedback, queue.users.directory),
            )
            parts.push_async_callback(self.public.stop)
            await self.public.start(bind(endpoint, "public.address"))

    def _presence(self) -> Presence:
        smtp, http = [str(address) for address in self.listeners.addresses], self.http_address
        return Presence(
            self._started, smtp, str(http) if http else None, len(self.listeners.conversations), self.is_dev
        )

    async def stop(self) -> None:
        await self._parts.aclose()

    async def reload(self, settings: Settings) -> None:
        """No connection is dropped. If this raises SettingsError or CannotListen, nothing has changed."""
        old = self.settings
        fixed = {
            "data_dir": (old.data_dir, settings.data_dir),
            "store": (old.store, settings.store),
            "http.address": (old.http.address.endpoint, settings.http.address.endpoint),
            "public.address": (old.public.address.endpoint, settings.public.address.endpoint),
        }
        for name, (before, after) in fixed.items():
            if before != after:
                raise SettingsError(name, "cannot change while the relay runs; restart it")
        aliases = watched_aliases(settings)
        connector = self.queue.connector_for(settings, self.queue.connector())
        self.listeners.open(settings.listeners)
        self.settings = settings
        self.queue.reconfigure(settings, aliases, connector)
        try:
            if self.http:
                await self.http.access.make_admin_token()
        except StoreError as error:
            log.error("reload.cannot_make_token", error=str(error), effect="the new settings are in force")
        log.info("reloaded")

    async def settled(self) -> None:
        """Wait until only time or new mail can make something happen. For tests and `--dev`."""
        quiet = 0
        while quiet < 3:  # One step may wake another a turn later.
            quiet = (
                quiet + 1
                if self.scheduler.idle
                and not (self.housekeeping.busy or self.hooks.busy or self.queue.users.busy)
                else 0
            )
            if not quiet:
                self.queue.store.writer.hurry()
            await asyncio.sleep(0 if quiet else 0.001)
        await self.webhooks.settled()

    async def play(self, seconds: float, settle: Callable[[], Awaitable[None]] | None = None) -> None:
        """Move the clock alarm by alarm, so that each retry, notice and expiry happens in its turn."""
        clock, settle = self.clock, settle or self.settled
        await settle()
        end = clock.now() + seconds
        await self.housekeeping.stop()  # Its rounds would be most of the steps; one at the end will do.
        try:
            while (step := min(clock.next_alarm or NEVER, end)) < end or clock.now() < end:
                clock.advance(max(step - clock.now(), 1e-6))  # Less is lost in rounding.
                await settle()
        finally:
            self.housekeeping.start()
        await settle()

    async def _finish_mail_in_flight(self) -> None:
        timeout = self.settings.stop_timeout
        self.queue.store.watch.give_up_after(timeout)
        self.operations.polls.end()
        closing = [self.listeners.close(timeout), self.scheduler.stop(timeout)]
        await asyncio.gather(*closing, *([self.http.stop()] if self.http else []))

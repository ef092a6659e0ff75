"""The webhooks as the rest of the relay sees them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.units import format_duration
from relay.delivery.tls.contexts import TlsContexts
from relay.events.endpoints import Endpoint, endpoints_of
from relay.events.feed import EventFeed
from relay.events.sender import Follower
from relay.events.user_webhooks import UserWebhooks
from relay.log import log
from relay.store.database import StoreError
from relay.store.store import Store
from relay.store.webhook_cursors import Progress
from relay.users.users import Users

_NONE_WANTED: Final = 2**62
_LAST_CALL: Final = 2.0  # How long a stop waits for endpoints that are up to take what is left.


class WebhookLag(msgspec.Struct, frozen=True):
    url: str  # Without its login, path or query.
    behind: int  # Events in the log past its cursor, of any type.
    oldest_age: float  # Seconds; 0 when it is up to date.
    error: str  # Why the last POST failed; empty if it did not.


class Webhooks:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, feed: EventFeed, users: Users
    ) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._feed = feed
        self._senders: dict[str, Follower] = {}
        self.of_users = UserWebhooks(settings, clock, store, feed, users)
        self._resigning: set[asyncio.Task[None]] = set()
        self._running = False

    async def start(self) -> None:
        """Once this returns, each endpoint gets every event that follows. Raises StoreError."""
        if self._settings().webhooks:
            await self._enrol()
        self._running = True
        self.of_users.start()
        self.reconfigured()

    def reconfigured(self) -> None:
        if not self._running:
            return
        self.of_users.reconfigured()
        endpoints, former = self._endpoints(), self._senders
        self._senders = {}
        if endpoints:
            # A new endpoint's place in the log is taken now. If that fails, its sender tries again.
            self._enrol().add_done_callback(lambda done: done.exception())
            contexts = TlsContexts(self._settings().delivery.ca_file)
            for endpoint in endpoints:
                if sender := former.pop(endpoint.name, None):
                    sender.reconfigure(endpoint, contexts)
                self._senders[endpoint.name] = sender or Follower(
                    self._clock, self._store, self._feed, endpoint, contexts, self._enrol
                )
        for sender in former.values():
            task = asyncio.create_task(sender.resign(), name="remove webhook")
            self._resigning.add(task)
            task.add_done_callback(self._resigning.discard)

    async def settled(self) -> None:
        """Wait until each endpoint has had the events so far, or is waiting to be tried again."""
        if self._senders:
            latest = await self._store.latest_event_id()
            for sender in list(self._senders.values()):
                await sender.reach(latest)
        await self.of_users.settled()

    async def stop(self) -> None:
        """Call it once mail has stopped, so that the last events go, and before the store closes."""
        self._running = False
        with suppress(TimeoutError, StoreError):
            async with asyncio.timeout(min(_LAST_CALL, self._settings().stop_timeout)):
                await self.settled()
        senders, self._senders = self._senders.values(), {}
        await asyncio.gather(*(sender.stop() for sender in senders), *self._resigning, self.of_users.stop())

    async def lag(self) -> list[WebhookLag]:
        lags = []
        for endpoint, stored in await self._stored():
            sender = self._senders.get(endpoint.name)
            progress = (sender and sender.progress) or stored
            behind, oldest = await self._store.events_waiting_after(progress.cursor)
            age = 0.0 if oldest is None else max(0.0, self._clock.now() - oldest)
            lags.append(WebhookLag(endpoint.public_url, behind, round(age, 3), progress.error))
        return lags

    async def events_wanted_after(self) -> int:
        """Retention keeps the events past this id."""
        retention = self._settings().retention
        longest = max(retention.unsent_events, retention.history)
        wanted = _NONE_WANTED
        cursors = [(endpoint.public_url, progress.cursor) for endpoint, progress in await self._stored()]
        if (oldest := await self.of_users.oldest_cursor()) is not None:
            cursors.append(("(a user's own)", oldest))
        for url, cursor in cursors:
            cutoff = self._clock.now() - longest
            given_up = await self._store.last_event_before(cursor, cutoff)
            if given_up > cursor:
                log.error(
                    "webhook.events_dropped",
                    url=url,
                    up_to_id=given_up,
                    older_than=format_duration(longest),
                    fix="mend the endpoint, or remove it",
                )
            wanted = min(wanted, given_up)
        return wanted

    def _endpoints(self) -> list[Endpoint]:
        return endpoints_of(self._settings().webhooks, self._store.secret)

    def _enrol(self) -> asyncio.Future[dict[str, Progress]]:
        return self._store.enrol_webhooks([endpoint.name for endpoint in self._endpoints()])

    async def _stored(self) -> list[tuple[Endpoint, Progress]]:
        endpoints = self._endpoints()
        progress = await self._store.webhook_progress([one.name for one in endpoints]) if endpoints else {}
        return [(endpoint, progress[endpoint.name]) for endpoint in endpoints]

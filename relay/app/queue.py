"""The queue, opened: all that a command needs when no relay is running, and the heart of one that is."""

import asyncio
import contextlib
from functools import partial
from random import Random
from typing import Final

from relay.clock import Clock
from relay.config.aliases import Aliases, watched_aliases
from relay.config.settings import Settings
from relay.config.watched import Watched
from relay.core.model import NEVER
from relay.delivery import refresh_tokens
from relay.delivery.connector import Connector
from relay.delivery.target import Router
from relay.events.feed import EventFeed
from relay.events.webhooks import Webhooks
from relay.feedback.notices import Notices
from relay.feedback.reports import Reports
from relay.intake.admission import Admission
from relay.intake.permissions import Permissions
from relay.intake.recipients import RecipientChecks
from relay.intake.turned_away import TurnedAway
from relay.queue.arrivals import Arrivals
from relay.queue.copies import Copies
from relay.queue.dsns import Dsns
from relay.queue.suppressions import Suppressions
from relay.queue.transitions import Transitions
from relay.reports.counting import Counting
from relay.reports.reading import Reading
from relay.scheduler.scheduler import Scheduler
from relay.store.change import Change, Note
from relay.store.database import StoreError
from relay.store.opening import open_store, require_psycopg
from relay.store.ownership import Ownership
from relay.store.store import Store
from relay.users.users import Users

_PAUSE_FOR_STORE: Final = 0.25


class _StoredPolicies:
    """MTA-STS policies. Few domains have one, so the names are kept at hand to spare the rest a read."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._names: set[str] | None = None

    async def load(self, domain: str) -> bytes | None:
        """Waits for a store that is away. Mail must not leave without a policy that was stored for it."""
        while True:
            with contextlib.suppress(StoreError):
                return await self._read(domain)
            await asyncio.sleep(_PAUSE_FOR_STORE)

    async def _read(self, domain: str) -> bytes | None:
        if self._names is None:
            self._names = set(await self._store.notes_of_kind("policy", self._clock.now()))
        if domain not in self._names and not self._store.ownership.shared:
            return None
        text = await self._store.note("policy", domain)
        return text.encode() if text else None

    async def save(self, domain: str, policy: bytes, expires: float) -> None:
        await self._store.writer.commit(Change(notes=[Note("policy", domain, policy.decode(), expires)]))
        if self._names is not None:
            self._names.add(domain)


class _StoredTokens:
    """The OAuth refresh tokens that have replaced the configured ones."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def load(self, name: str) -> str | None:
        return await self._store.note(refresh_tokens.NOTE_KIND, name)

    async def save(self, name: str, value: str) -> None:
        await self._store.writer.commit(Change(notes=[Note(refresh_tokens.NOTE_KIND, name, value, NEVER)]))


class OpenQueue:
    """Makes the parts that work on a queue, and gives each what it needs. Only `relay.app` sees it.

    A reload replaces the settings, the aliases and the connector, so parts are given functions for those.
    """

    def __init__(self, settings: Settings, clock: Clock, rng: Random, store: Store) -> None:
        self.clock, self.store, self._rng = clock, store, rng
        self._settings, self._aliases = settings, watched_aliases(settings)
        self.users = users = Users(self.settings, clock, store)
        self._connector = self.connector_for(settings, None)
        self.arrivals = Arrivals(self.settings, clock, rng, store.ids)
        dsns = Dsns(self.settings, self.aliases, self.arrivals, store)
        self.transitions = partial(Transitions, self.settings, clock, rng, store.listed, dsns)
        self.suppressions = Suppressions(self.settings, store)
        self.scheduler = Scheduler(
            self.settings, self.connector, clock, rng, store, self.transitions, self.suppressions, users
        )
        self.feedback = Notices(self.settings, lambda: self._connector.classifier, clock, store)
        self.turned_away = TurnedAway()
        recipients = RecipientChecks(
            self.settings, self.aliases, self.router, clock, store, self.suppressions, self.scheduler,
            users.directory, self.turned_away,
        )  # fmt: skip
        copies = Copies(self.settings, self.aliases, self.arrivals, store.files)
        self.admission = Admission(
            self.settings, self.router, clock, store, self.arrivals, self.transitions, recipients,
            Reports(self.settings, clock, store, self.feedback), self.scheduler, self.turned_away, copies,
            Permissions(clock, users, self.turned_away),
        )  # fmt: skip
        self.counting = Counting(self.settings, clock, store)
        self.reading = Reading(clock, store, self.counting)
        self.feed = EventFeed(store)
        self.webhooks = Webhooks(self.settings, clock, store, self.feed, users)

    def settings(self) -> Settings:
        return self._settings

    def aliases(self) -> Aliases:
        return self._aliases.current()

    def connector(self) -> Connector:
        return self._connector

    def router(self) -> Router:
        return self._connector.router

    def connector_for(self, settings: Settings, previous: Connector | None) -> Connector:
        store = self.store
        policies, tokens = _StoredPolicies(store, self.clock), _StoredTokens(store)
        return Connector(
            settings,
            policies,
            tokens,
            self.clock,
            self._rng,
            store.folder.scratch,
            previous,
            self.users.keyring.signers,
        )

    def reconfigure(self, settings: Settings, aliases: Watched[Aliases], connector: Connector) -> None:
        old, old_router = self._settings, self.router()
        self._settings, self._aliases, self._connector = settings, aliases, connector
        self.users.reconfigured()
        self.scheduler.reconfigured(old, old_router)
        self.webhooks.reconfigured()

    async def close(self) -> None:
        await self.scheduler.close(self._settings.stop_timeout)
        await self.users.stop()
        self._connector.close()
        await self.store.close()
        self.clock.forget_alarms()


async def open_queue(settings: Settings, clock: Clock, rng: Random) -> OpenQueue:
    """Loaded, but not started. Raises StoreError or SettingsError."""
    node = None
    if settings.store.url:  # A relay on SQLite needs neither psycopg nor the cluster's code.
        require_psycopg()
        from relay.cluster.handover import Handover
        from relay.cluster.node import Node

        node = Node(settings.store.url, settings.store.lease)
    store = await open_store(settings, node or Ownership())
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(store.close)
        queue = OpenQueue(settings, clock, rng, store)
        undo.push_async_callback(queue.scheduler.close, 0.1)
        await queue.users.load()
        if node:
            await node.join(store)
            queue.scheduler.partition = Handover(queue.settings, clock, store, node, queue.scheduler)
        await queue.scheduler.load()
        undo.pop_all()
    return queue

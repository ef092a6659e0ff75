"""Users' own webhooks. There may be thousands, so one reader follows the log for them all.

A user has a sender, and a cursor of its own, only while it has events waiting. The others cost nothing.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

import msgspec

from relay.clock import Clock
from relay.config.render import public_url
from relay.config.settings import Settings, Webhook
from relay.config.values import Secret
from relay.core.model import NEVER
from relay.delivery.tls.contexts import TlsContexts
from relay.events.endpoints import Endpoint
from relay.events.feed import EventFeed
from relay.events.sender import Sender
from relay.log import log
from relay.store.change import Change, Note
from relay.store.database import StoreError
from relay.store.events import Event
from relay.store.store import Store
from relay.store.webhook_cursors import Progress
from relay.users.records import Record, Removal, UserWebhook
from relay.users.sealing import CannotOpen
from relay.users.users import Users

_LEASE: Final = "user webhooks"
_NOTE: Final = ("user_webhooks", "progress")
_GATHER: Final = 0.1
_SAVE_DELAY: Final = 1.0
_LOOK_AGAIN: Final = 3.0


class _Progress(msgspec.Struct):
    cursor: int = 0  # Every user has had its events up to this id, but for those that are behind.
    behind: dict[str, Progress] = {}


class _UserSender(Sender):
    """Ends once it has sent the events that the reader has seen."""

    def __init__(
        self, clock: Clock, store: Store, endpoint: Endpoint, contexts: TlsContexts, start: Progress,
        save: Callable[[], None],
    ) -> None:  # fmt: skip
        super().__init__(clock, store, endpoint, contexts, _LEASE)
        self.progress, self.up_to, self._on_progress = start, start.cursor, save

    @property
    def is_behind(self) -> bool:
        return self.progress is not None and self.progress.cursor < self.up_to

    async def _run(self) -> None:
        while self.progress and self.is_behind:
            up_to = self.up_to
            try:
                page = await self._read(self.progress.cursor)
            except StoreError:
                await self._rest(_LOOK_AGAIN)
                continue
            if not await self._send([event for event in page.events if int(event.id) <= up_to]):
                return
            self._note(Progress(min(page.cursor, up_to) if page.more else up_to))

    def _note(self, progress: Progress) -> None:
        super()._note(progress)
        self._on_progress()


class UserWebhooks:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, feed: EventFeed, users: Users
    ) -> None:
        self._settings, self._clock, self._store, self._feed = settings, clock, store, feed
        self._users, self._hooks = users, users.directory.webhooks
        self._senders: dict[str, _UserSender] = {}
        self._cursor: int | None = None  # None unless this relay is the one that sends.
        self._is_starting = False
        self._task: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._saving: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Call `reconfigured` next."""
        self._users.directory.observers.append(self._changed)

    def reconfigured(self) -> None:
        self._contexts = TlsContexts(self._settings().delivery.ca_file)
        self._changed(list(self._hooks.values()))

    async def stop(self) -> None:
        with suppress(ValueError):  # It never started.
            self._users.directory.observers.remove(self._changed)
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        await asyncio.gather(*self._closing)

    async def settled(self) -> None:
        latest = await self._store.latest_event_id() if self._task else 0
        while self._is_starting or (self._cursor is not None and self._cursor < latest):
            await asyncio.sleep(0.005)
        for sender in list(self._senders.values()):
            await sender.reach(sender.up_to)

    async def errors(self) -> dict[str, str]:
        """By user: why its last POST failed."""
        return {name: one.error for name, one in (await self._progress()).behind.items()}

    async def oldest_cursor(self) -> int | None:
        progress = await self._progress()
        cursors = [progress.cursor, *(one.cursor for one in progress.behind.values())]
        return min(cursors) if self._hooks else None

    async def _progress(self) -> _Progress:
        if self._cursor is not None:
            return _Progress(self._cursor, self._behind())
        text = await self._store.note(*_NOTE) if self._hooks else None
        stored = msgspec.json.decode(text, type=_Progress) if text else _Progress()
        hooks = self._hooks
        return _Progress(
            max(stored.cursor, min((hook.after for hook in hooks.values()), default=0)),
            {
                name: one
                for name, one in stored.behind.items()
                if name in hooks and one.cursor >= hooks[name].after
            },
        )

    def _behind(self) -> dict[str, Progress]:
        return {name: one.progress for name, one in self._senders.items() if one.progress and one.is_behind}

    def _changed(self, news: Sequence[Record | Removal]) -> None:
        for one in news:
            if isinstance(one, UserWebhook) and (sender := self._senders.get(one.name)):
                sender.reconfigure(self._endpoint(one), self._contexts)
            elif isinstance(one, Removal) and one.kind is UserWebhook:
                self._dismiss(one.name)
        if self._hooks and self._task is None:
            self._task, self._is_starting = asyncio.create_task(self._run(), name="user webhooks"), True

    async def _run(self) -> None:
        while self._hooks:
            try:
                if await self._store.ownership.acquire([_LEASE]):
                    await self._follow(await self._progress())
            except StoreError as error:
                log.error("webhook.cannot_read", error=str(error))
            except Exception as error:
                log.bug("webhook.broke", error)
            finally:
                self._save()
                self._cursor, self._is_starting = None, False
                for name in list(self._senders):
                    self._dismiss(name)
            await asyncio.sleep(_LOOK_AGAIN if self._hooks else 0)
        self._task = None

    async def _follow(self, start: _Progress) -> None:
        """Returns if another relay takes over, or no user has a webhook any more."""
        cursor = self._cursor = start.cursor
        self._is_starting = False
        for name, progress in start.behind.items():
            self._send_to(self._hooks[name], progress, cursor)
        while self._hooks and self._store.ownership.owns(_LEASE):
            page = await self._store.read_events(after=cursor)
            if self._store.ownership.shared:  # A webhook that is older than these events must be known here.
                await self._users.directory.catch_up()
            for event in page.events:
                if (hook := self._hooks.get(event.user)) and _wants(hook, event):
                    self._send_to(hook, Progress(int(event.id) - 1), int(event.id))
            cursor = self._cursor = page.cursor
            self._save_soon()
            if not page.more:
                await asyncio.sleep(_GATHER)
                await self._feed.wait(cursor)

    def _send_to(self, hook: UserWebhook, start: Progress, up_to: int) -> None:
        sender = self._senders.get(hook.name)
        if sender is None or sender.task.done():
            if sender and sender.progress and sender.is_behind:
                start = sender.progress
            self._dismiss(hook.name)
            sender = self._senders[hook.name] = _UserSender(
                self._clock, self._store, self._endpoint(hook), self._contexts, start, self._save_soon
            )
        sender.up_to = up_to

    def _dismiss(self, name: str) -> None:
        if sender := self._senders.pop(name, None):
            sender.task.cancel()
            self._closing.add(task := asyncio.create_task(sender.stop(), name="close webhook"))
            task.add_done_callback(self._closing.discard)

    def _endpoint(self, hook: UserWebhook) -> Endpoint:
        try:
            secret = Secret(self._users.keyring.sealer.open(hook.name, hook.sealed_secret).decode())
        except CannotOpen:
            secret = Secret()  # Each POST then fails before it is made, so none goes unsigned.
        setting = Webhook(url=hook.url, secret=secret, events=hook.events, users=(hook.name,))
        return Endpoint(setting, hook.sealed_secret[:4].hex(), public_url(hook.url))

    def _save_soon(self) -> None:
        self._saving = self._saving or asyncio.get_running_loop().call_later(_SAVE_DELAY, self._save)

    def _save(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._saving, behind = None, self._behind()
        for name in self._senders.keys() - behind.keys():
            self._dismiss(name)
        if self._cursor is not None and self._store.ownership.owns(_LEASE):
            text = msgspec.json.encode(_Progress(self._cursor, behind)).decode()
            self._store.writer.record(Change(notes=[Note(*_NOTE, text, NEVER)]))


def _wants(hook: UserWebhook, event: Event) -> bool:
    return int(event.id) > hook.after and (not hook.events or event.type in hook.events)

"""Following the event log for one endpoint: in batches, in order, and at least once."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec

from relay.clock import Clock
from relay.config.values import MissingSecret
from relay.core.pacing import retry
from relay.delivery.https import HttpTrouble
from relay.delivery.tls.contexts import TlsContexts
from relay.events.endpoints import Endpoint
from relay.events.feed import EventFeed
from relay.log import log
from relay.store import events
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.store import Store
from relay.store.webhook_cursors import Progress

MOST_EVENTS: Final = 1000
LARGEST_BATCH: Final = 500_000  # Bytes; well under the megabyte at which common proxies stop.
_GATHER: Final = 0.05  # From one read of the log to the next, unless there is a backlog.
_SAVE_DELAY: Final = 1.0  # The batches of so long share one write of the cursor, and a crash repeats them.
_SHORTEST_RETRY: Final = 0.1
_LOOK_AGAIN: Final = 3.0  # For an endpoint that another relay has, or a store that is away.
_TOO_LARGE: Final = 413


class _Batch(NamedTuple):
    id: str
    body: bytes
    size: int  # In events.


class Sender(ABC):
    """Posts events to one endpoint, for as long as this relay has the lease on `work`. It starts at once."""

    def __init__(
        self, clock: Clock, store: Store, endpoint: Endpoint, contexts: TlsContexts, work: str
    ) -> None:
        self._clock, self._store, self._work = clock, store, work
        self._endpoint, self._contexts = endpoint, contexts
        from relay.events.posting import Poster  # It loads aiohttp, which a relay without webhooks is spared.

        self._poster = Poster()
        self._most_events, self._most_bytes = MOST_EVENTS, LARGEST_BATCH
        self.progress: Progress | None = None  # None unless this relay is the one that sends.
        self._pause: asyncio.Event | None = None  # Setting it ends the pause.
        self._moved = asyncio.Event()  # The cursor has moved, or a pause has begun.
        self.task = asyncio.create_task(self._run(), name=f"webhook {endpoint.public_url}")
        self.task.add_done_callback(lambda _: self._moved.set())

    def reconfigure(self, endpoint: Endpoint, contexts: TlsContexts) -> None:
        """A reload may have mended whatever was wrong, so the next try is now."""
        self._endpoint, self._contexts = endpoint, contexts
        self._most_bytes = LARGEST_BATCH
        if self._pause:
            self._pause.set()

    async def reach(self, event_id: int) -> None:
        """Wait until the endpoint has had the log up to this id, or until only time can bring that about."""
        while not (self.task.done() or (self._pause and not self._pause.is_set())):
            if self.progress and self.progress.cursor >= event_id:
                return
            self._moved.clear()
            await self._moved.wait()

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
        await self._poster.close()

    @abstractmethod
    async def _run(self) -> None: ...

    async def _read(self, cursor: int) -> events.Page:
        hook = self._endpoint.hook
        return await self._store.read_events(
            after=cursor, limit=self._most_events, types=hook.events, users=hook.users
        )

    async def _send(self, waiting: list[events.Event]) -> bool:
        """False if the endpoint stopped being ours first."""
        while waiting:
            batch, failures = self._cut(waiting), 0
            while True:
                if not self._store.ownership.owns(self._work):
                    return False
                status, error = await self._post(batch)
                if not error:
                    if self.progress and self.progress.error:
                        log.info("webhook.recovered", url=self._endpoint.public_url)
                    self._note(Progress(int(waiting[batch.size - 1].id)))
                    waiting = waiting[batch.size :]
                    break
                if status == _TOO_LARGE and batch.size > 1:
                    self._most_bytes = len(batch.body) // 2
                    break
                failures += 1
                self._note(Progress(int(waiting[0].id) - 1, error))
                wait = max(retry.step(self._endpoint.hook.retry, failures), _SHORTEST_RETRY)
                log.error("webhook.failed", url=self._endpoint.public_url, error=error, retry_in=wait)
                await self._rest(wait)
        return True

    def _cut(self, waiting: list[events.Event]) -> _Batch:
        """The first events that fit in one POST."""
        while True:
            body = msgspec.json.encode({"events": waiting})
            self._most_events = min(max(1, len(waiting) * self._most_bytes // len(body)), MOST_EVENTS)
            if len(body) <= self._most_bytes or len(waiting) == 1:
                break
            waiting = waiting[: self._most_events]
        batch_id = f"msg_{self._endpoint.name[-8:]}_{waiting[0].id}_{waiting[-1].id}_{len(waiting)}"
        return _Batch(batch_id, body, len(waiting))

    async def _post(self, batch: _Batch) -> tuple[int, str]:
        """The status if there was an answer, and what went wrong if anything did."""
        hook = self._endpoint.hook
        try:
            tls = self._contexts.client(True) if self._endpoint.public_url.startswith("https:") else None
            status = await self._poster.post(hook, tls, batch.id, batch.body)
        except HttpTrouble as error:
            return 0, str(error)
        except (MissingSecret, ValueError) as error:
            return 0, f"its settings need attention: {error}"
        if status // 100 == 2:
            return status, ""
        return status, f"it answered {status}" + (", and redirects are not followed" * (status // 100 == 3))

    async def _rest(self, seconds: float) -> None:
        clock = self._clock
        self._pause = asyncio.Event()
        clock.call_at(clock.now() + seconds, self._pause.set)
        self._moved.set()
        await self._pause.wait()
        self._pause = None

    def _note(self, progress: Progress) -> None:
        if progress != self.progress:
            self.progress = progress
            self._moved.set()


class Follower(Sender):
    """For an endpoint in the settings. `enrol` gives the stored progress by name."""

    def __init__(
        self,
        clock: Clock,
        store: Store,
        feed: EventFeed,
        endpoint: Endpoint,
        contexts: TlsContexts,
        enrol: Callable[[], Awaitable[dict[str, Progress]]],
    ) -> None:
        super().__init__(clock, store, endpoint, contexts, f"webhook:{endpoint.name}")
        self._feed, self._enrol = feed, enrol
        self._saving: asyncio.TimerHandle | None = None

    async def stop(self) -> None:
        await super().stop()
        if self._saving:
            self._saving.cancel()
            self._save()

    async def resign(self) -> None:
        """For an endpoint that is no longer in the settings."""
        await super().stop()
        if self._saving:
            self._saving.cancel()
        with suppress(StoreError):
            await self._store.ownership.release([self._work])

    async def _run(self) -> None:
        while True:
            try:
                if await self._store.ownership.acquire([self._work]):
                    await self._follow((await self._enrol())[self._endpoint.name])
            except StoreError as error:
                log.error("webhook.cannot_read", url=self._endpoint.public_url, error=str(error))
            except Exception as error:
                log.bug("webhook.broke", error, url=self._endpoint.public_url)
            self.progress = None
            await self._rest(_LOOK_AGAIN)

    async def _follow(self, progress: Progress) -> None:
        """Returns if another relay takes the endpoint over."""
        loop, cursor, more = asyncio.get_running_loop(), progress.cursor, False
        self.progress = progress
        self._moved.set()
        while True:
            if not more:
                await self._feed.wait(cursor)
            if not self._store.ownership.owns(self._work):
                return
            began = loop.time()
            page = await self._read(cursor)
            if not await self._send(page.events):
                return
            cursor, more = page.cursor, page.more
            self._note(Progress(cursor))
            if not more:
                await asyncio.sleep(max(0, began + _GATHER - loop.time()))

    def _note(self, progress: Progress) -> None:
        if progress != self.progress:
            self._saving = self._saving or asyncio.get_running_loop().call_later(_SAVE_DELAY, self._save)
        super()._note(progress)

    def _save(self) -> None:
        self._saving = None
        if self.progress and self._store.ownership.owns(self._work):
            self._store.writer.record(Change(notes=[self.progress.note(self._endpoint.name)]))

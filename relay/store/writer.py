"""The one writer. Whatever is waiting shares one transaction and one sync."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Any, Final, TypeVar

import msgspec

from relay.countdown import Countdown
from relay.log import log
from relay.store.change import Change
from relay.store.database import CommitInDoubt, Database, Session, StoreError
from relay.store.salvage import lesser_changes

T = TypeVar("T")

_PATIENCE: Final = 0.005  # How long an outcome waits to share an acceptance's sync.
_PAUSE_AFTER_FAULT: Final = 0.5
_LARGEST_BATCH: Final = 500

Then = Callable[[Change], object]
Observer = Callable[[Sequence[Change], float], object]


class _Waiting(msgspec.Struct, eq=False):
    change: Change
    then: Then | None
    insist: bool
    done: asyncio.Future[None]


_insists: Final = attrgetter("insist")
_change_of: Final = attrgetter("change")


class Writer:
    """The writer, not the caller, sees a change through: a caller that is cancelled leaves nothing half done.

    Each change's `then` is called in the order of the commits. If the answer to a commit is lost, nothing
    more is written until its fate is known. If it was made, `then` is called, even where the future failed.
    """

    def __init__(self, session: Session, write: Callable[[Sequence[Change]], Awaitable[None]]) -> None:
        self._session = session
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._changes: list[_Waiting] = []
        self._held_back: list[_Waiting] = []  # Until the next try.
        self._doubt: tuple[CommitInDoubt, list[_Waiting]] | None = None
        self._jobs: deque[tuple[Callable[[Database], Any], asyncio.Future[Any]]] = deque()
        self._urgent = False
        self._patience = Countdown(self.hurry)
        self._wake: asyncio.Future[None] | None = None
        self._closing = False
        self._task = asyncio.create_task(self._run(), name="writer")
        self.observers: list[Observer] = []  # Told of each committed batch, and the seconds that it took.
        self.fault: Exception | None = None  # Why the last commit failed, if it did.

    @property
    def idle(self) -> bool:
        return self._wake is not None and not (self._changes or self._jobs)

    def commit(self, change: Change, then: Then | None = None) -> asyncio.Future[None]:
        """Commit now, call `then`, and resolve the future; or fail it, if it is not known to be written."""
        waiting = _Waiting(change, then, False, self._loop.create_future())
        self._changes.append(waiting)
        self.hurry()
        return waiting.done

    def record(self, change: Change, then: Then | None = None) -> asyncio.Future[None]:
        """Commit what has already happened: soon, or at `hurry`, and again and again until it works."""
        waiting = _Waiting(change, then, True, self._loop.create_future())
        if not (self._changes or self._urgent):
            self._patience.start(_PATIENCE)
        self._changes.append(waiting)
        return waiting.done

    def hurry(self) -> None:
        self._urgent = True
        self._wake_up()

    def run(self, work: Callable[[Database], T]) -> asyncio.Future[T]:
        """Run a job between batches, outside any transaction."""
        done: asyncio.Future[T] = self._loop.create_future()
        self._jobs.append((work, done))
        self._wake_up()
        return done

    async def close(self) -> None:
        """Finish what is waiting, but give up on what cannot be written."""
        self._closing = True
        self._try_again()
        await self._task
        self._patience.close()
        if self._doubt:
            self._give_back(self._doubt[1], self._doubt[0])

    def _wake_up(self) -> None:
        if self._wake:
            self._wake.set_result(None)
            self._wake = None

    async def _run(self) -> None:
        while self._changes or self._jobs or not self._closing:
            if self._doubt and (self._changes or self._jobs):
                await self._settle_doubt(*self._doubt)
            if self._changes and (self._urgent or self._closing):
                batch, self._changes = self._changes[:_LARGEST_BATCH], self._changes[_LARGEST_BATCH:]
                self._urgent = bool(self._changes)
                self._patience.stop()
                await self._commit(batch)
            elif not self._jobs:
                self._urgent = False
                self._wake = self._loop.create_future()
                await self._wake
            if self._jobs:
                await self._run_job(*self._jobs.popleft())

    async def _run_job(self, work: Callable[[Database], T], done: asyncio.Future[T]) -> None:
        try:
            self._refuse_in_doubt()
            result = await self._session.run(work)
        except Exception as error:
            if not done.done():
                done.set_exception(error)
        else:
            if not done.done():
                done.set_result(result)

    async def _commit(self, batch: list[_Waiting]) -> None:
        error = await self._try(batch)
        if error is None:
            return
        if len(batch) > 1:  # Something in one change is wrong. Spare the others.
            await self._commit(batch[: len(batch) // 2])
            await self._commit(batch[len(batch) // 2 :])
            return
        (waiting,) = batch
        whole = waiting.change
        if not whole.retried:
            log.bug("store.change_failed", error)
        for lesser in lesser_changes(whole) if waiting.insist else ():
            waiting.change = lesser
            if await self._try(batch) is None:
                return
        waiting.change = whole
        self._give_back(batch, error)

    async def _try(self, batch: list[_Waiting]) -> Exception | None:
        """Sees to the batch, unless the trouble is with one of its changes. Then it gives that error."""
        began = time.monotonic()
        try:
            self._refuse_in_doubt()
            await self._write(list(map(_change_of, batch)))
        except StoreError as error:
            if str(error) != str(self.fault):
                log.error("store.cannot_write", error=str(error))
            self.fault = error
            if isinstance(error, CommitInDoubt):
                self._doubt = error, batch
                self.record(Change())  # It is tried until it works, which settles the doubt.
                batch = [waiting for waiting in batch if not waiting.insist]
            self._give_back(batch, error)
        except Exception as error:
            return error
        else:
            self._committed(batch, began)
        return None

    def _refuse_in_doubt(self) -> None:
        if self._doubt:
            raise StoreError(str(self._doubt[0]))

    async def _settle_doubt(self, doubt: CommitInDoubt, batch: list[_Waiting]) -> None:
        began = time.monotonic()
        try:
            was_made = await self._session.run(doubt.was_made)
        except Exception:  # The store is still away, and that has been logged.
            return
        self._doubt = None
        if was_made:
            self._committed(batch, began)
        else:
            self._changes[:0] = [waiting for waiting in batch if waiting.insist]
            self._urgent = True

    def _committed(self, batch: list[_Waiting], began: float) -> None:
        if self.fault:
            self.fault = None
            log.info("store.recovered")
        for waiting in sorted(batch, key=_insists):  # Waiting clients go first, on the loop's next turn.
            if not waiting.done.done():
                waiting.done.set_result(None)
        for waiting in batch:
            try:
                if waiting.then:
                    waiting.then(waiting.change)
            except Exception as error:
                log.bug("store.follow_up_failed", error)
        changes, seconds = list(map(_change_of, batch)), time.monotonic() - began
        for observer in self.observers:
            try:
                observer(changes, seconds)
            except Exception as error:
                log.bug("store.observer_failed", error)

    def _give_back(self, batch: list[_Waiting], error: Exception) -> None:
        """Fail these changes, or keep for the next try those that must be written."""
        for waiting in batch:
            if waiting.insist and not self._closing:
                if not self._held_back:
                    self._loop.call_later(_PAUSE_AFTER_FAULT, self._try_again)
                waiting.change.retried = True
                self._held_back.append(waiting)
            elif not waiting.done.done():
                waiting.done.set_exception(error)
                waiting.done.exception()  # Nobody need be waiting.

    def _try_again(self) -> None:
        self._changes[:0], self._held_back = self._held_back, []
        self.hurry()

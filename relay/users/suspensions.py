"""Suspending and resuming users, on an admin's word or when too much of their mail goes wrong."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from relay.clock import Clock
from relay.core.model import NO_SUCH_ADDRESS, EventType, Recipient, State
from relay.log import log
from relay.store import usage
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.store import Store
from relay.users.directory import Directory
from relay.users.records import Removal, Suspension

_ENOUGH: Final = 200  # The share of fewer recipients than this says little.
_GATHER: Final = 0.2


class Suspensions:
    def __init__(self, clock: Clock, store: Store, directory: Directory) -> None:
        self._clock, self._store, self._directory = clock, store, directory
        self._uncounted = defaultdict[str, usage.Results](Counter)  # By user.
        self._task: asyncio.Task[None] | None = None
        self.busy = False
        store.writer.observers.append(self._committed)

    async def suspend(self, name: str, reason: str) -> None:
        def decide(change: Change) -> list[Suspension]:
            if name in self._directory.suspensions or not self._directory.user(name):
                return []
            change.add_event(EventType.USER_SUSPENDED, now, {"user": name, "reason": reason})
            return [Suspension(name=name, since=now, reason=reason)]

        now = self._clock.now()
        await self._directory.change(decide)

    async def resume(self, name: str) -> None:
        """Its counts start afresh, or the same bounces would suspend it again at once."""

        def decide(change: Change) -> list[Removal]:
            if name not in self._directory.suspensions:
                return []
            self._uncounted.pop(name, None)
            change.add_event(EventType.USER_RESUMED, self._clock.now(), {"user": name})
            change.notes.append(usage.without_results(self._directory.identity(name)))
            return [Removal(Suspension, name)]

        await self._directory.change(decide)

    async def stop(self) -> None:
        if self._task:
            await self._task

    def _committed(self, changes: Sequence[Change], _: float) -> None:
        for change in changes:
            for row in change.rows:
                if row.message.user and row.finished and self._is_watched(row):
                    self._count_outcome(row)
            for notice in change.notices:
                if notice.is_new and notice.counts_as and notice.row and self._is_watched(notice.row):
                    self._count(notice.row, notice.counts_as)
        if self._uncounted and self._task is None:
            self._task = asyncio.create_task(self._judge_all(), name="suspensions")

    def _is_watched(self, row: Recipient) -> bool:
        user = self._directory.user(row.message.user)
        return user is not None and user.suspend_at is not None

    def _count_outcome(self, row: Recipient) -> None:
        if row.state is State.DELIVERED or (row.state is State.FAILED and row.attempts):
            self._count(row, "recipients")
            # Other failures, such as a block on our address, are not the user's doing.
            if row.state is State.FAILED and row.cause in NO_SUCH_ADDRESS:
                self._count(row, "bounces")

    def _count(self, row: Recipient, what: str) -> None:
        """Later feedback counts in the hour of the delivery, so that it is weighed against the same mail."""
        self._uncounted[row.message.user][usage.hour_of(row.finished or self._clock.now()), what] += 1
        self.busy = True

    async def _judge_all(self) -> None:
        try:
            while self._uncounted:
                uncounted, self._uncounted = self._uncounted, defaultdict(Counter)
                with suppress(StoreError):  # The writer has logged it. A share survives a few lost counts.
                    await self._judge(uncounted)
                self.busy = bool(self._uncounted)
                await asyncio.sleep(_GATHER)
        finally:
            self._task, self.busy = None, False

    async def _judge(self, uncounted: dict[str, usage.Results]) -> None:
        names = {self._directory.identity(name): name for name in uncounted}
        news = {identity: uncounted[name] for identity, name in names.items()}
        for identity, totals in (await self._store.add_results(news, self._clock.now())).items():
            name = names[identity]
            if name not in self._directory.suspensions and (reason := self._reason(name, totals)):
                await self.suspend(name, reason)
                log.warning("user.suspended", user=name, reason=reason)

    def _reason(self, name: str, totals: Counter[str]) -> str:
        user, recipients = self._directory.user(name), totals["recipients"]
        if not (user and user.suspend_at and recipients >= _ENOUGH):
            return ""
        for what in ("bounces", "complaints"):
            if (share := getattr(user.suspend_at, what)) and totals[what] / recipients >= share:
                return f"{totals[what]} {what} in {recipients} recent recipients reached suspend_at"
        return ""

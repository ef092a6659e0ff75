"""The transitions that need no attempt: pending actions, expiry and the delay notice.

They come on time whatever a destination's state. A row that is being sent gets its outcome first.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Final

from relay.clock import Clock
from relay.core.keys import Kind, LaneKey
from relay.core.model import Action, Cause, Content, Recipient, Stage
from relay.core.pacing.blocks import Block
from relay.core.verdict import trouble
from relay.log import log
from relay.queue.transitions import Transitions
from relay.scheduler.agenda import Wakeup
from relay.scheduler.backlog import Backlog
from relay.scheduler.health import Health
from relay.scheduler.waits import last_outcome_for
from relay.store.change import Marked, Pending
from relay.store.database import StoreError
from relay.store.leases import lane_lease
from relay.store.store import Store
from relay.users.users import Hindrance

_BATCH: Final = 200
_CONTENTS_AT_ONCE: Final = 50
_PAUSE_AFTER_FAULT: Final = 5.0
_LOOK_FOR_FAULT: Final = 0.5


class Sweeper:
    def __init__(
        self,
        clock: Clock,
        store: Store,
        transitions: Callable[[], Transitions],
        backlog: Backlog,
        health: Health,
        wakeup: Wakeup,
        blocks_on: Callable[[str], list[Block]],
        hindrance: Callable[[LaneKey], Hindrance | None],
    ) -> None:
        """`blocks_on` gives what a lane's destination is in trouble with."""
        self._clock, self._store, self._transitions = clock, store, transitions
        self._backlog, self._health, self._wakeup, self._blocks_on = backlog, health, wakeup, blocks_on
        self._hindrance = hindrance
        self.expires = False  # A command that works on a stopped relay's queue expires nothing.
        self._is_sweeping = self._closing = False
        self._waiters: list[asyncio.Future[None]] = []
        self._served: list[asyncio.Future[None]] = []  # The waiters for the sweep that is under way.
        self._task = asyncio.create_task(self._run(), name="sweeper")

    @property
    def idle(self) -> bool:
        return not (self._is_sweeping or self._wakeup.is_set())

    def sweep(self) -> asyncio.Future[None]:
        """Resolves once each action that is pending now is carried out, unless its row is busy."""
        self._waiters.append(swept := asyncio.get_running_loop().create_future())
        self._wakeup.set()
        return swept

    async def carry_out(self, marked: Iterable[Marked]) -> None:
        """Wait for a sweep, unless these rows are all for other relays to see to."""
        if any(self._store.ownership.owns(lane_lease(row.lane)) for row in marked):
            await self.sweep()

    async def close(self, timeout: float) -> None:
        self._closing = True
        self._wakeup.set()
        await asyncio.wait([self._task], timeout=timeout)
        self._task.cancel()

    async def _run(self) -> None:
        while await self._wakeup.wait() and not self._closing:
            self._wakeup.clear()
            self._served, self._waiters, fault = self._waiters, [], None
            self._is_sweeping = True
            try:
                await self._carry_out_actions()
                if self.expires:
                    await self._meet_deadlines()
            except Exception as error:
                log.error("sweep.failed", error=repr(error))
                self._wakeup.set_at(self._clock.now() + _PAUSE_AFTER_FAULT)
                fault = error
            self._is_sweeping = False
            _resolve(self._served, fault)
        _resolve(self._waiters, StoreError("the relay is stopping"))

    async def _carry_out_actions(self) -> None:
        after, bugs = 0, []
        while not self._closing:
            with self._backlog.reading() as outdated:
                pending, rows = await self._store.pending_actions(after, _BATCH, self._store.ownership.token)
            if not pending:
                break
            by_row: dict[int, list[Pending]] = {}
            for action in pending:
                by_row.setdefault(action.recipient, []).append(action)
            after, transitions = max(by_row), self._transitions()
            for row in rows:
                if not row.finished:
                    self._act(row, by_row.pop(row.id), transitions, is_outdated=row.id in outdated)
            transitions.change.carried_out += [action for rest in by_row.values() for action in rest]
            await self._record(transitions)
            bugs += [error for _, error in transitions.unsettled]
        if bugs:  # Those rows are set aside, and whoever asked must not be told that all is done.
            _resolve(self._served, bugs[0])

    def _act(
        self, row: Recipient, actions: list[Pending], transitions: Transitions, *, is_outdated: bool
    ) -> None:
        if is_outdated:
            self._wakeup.set()
            return
        if not (self._is_ours(row) and self._backlog.claim_stored(row, has_action=True)):
            return
        change, failures = transitions.change, len(transitions.unsettled)
        transitions.each([row], transitions.act, [one.action for one in actions])
        if len(transitions.unsettled) > failures:
            return
        change.carried_out += actions
        if not (change.rows and change.rows[-1] is row):  # None of them applied. Writing it lets go of it.
            change.rows.append(row)
        elif actions[-1].action is Action.RETRY:
            self._health.probe_now(self._blocks_on(row.lane))

    async def _meet_deadlines(self) -> None:
        now, busy = self._clock.now(), self._backlog.busy_ids()  # The release of a busy row brings us back.
        with self._backlog.reading() as outdated:
            found, upcoming = await self._store.overdue(now, _BATCH, busy, self._store.ownership.token)
        self._wakeup.set_at(upcoming)
        current = [row for row in found if row.id not in outdated and self._is_ours(row)]
        rows = [row for row in current if self._backlog.claim_stored(row)]
        if len(found) >= _BATCH and (current or outdated):
            self._wakeup.set()
        transitions = self._transitions()
        transitions.each(rows, self._meet_deadline, transitions)
        await self._record(transitions)

    def _meet_deadline(self, row: Recipient, transitions: Transitions) -> None:
        for block in self._blocks_on(row.lane)[:1]:
            if not row.reply or block.key.kind is not Kind.REFUSALS:  # Else its own refusal says more.
                transitions.quote(row, last_outcome_for(row.message.user, block))
        if hindrance := self._hindrance(LaneKey.parse(row.lane)):
            transitions.quote(
                row, trouble(Stage.LOCAL, Cause.LOCAL, "4.7.1", hindrance.why.removesuffix("."))
            )
        if row.deadline >= row.message.expires or row.message.expires <= transitions.now:
            transitions.expire(row)
        else:
            transitions.tell_of_delay(row)

    def _is_ours(self, row: Recipient) -> bool:
        return self._store.ownership.owns(lane_lease(row.lane))

    async def _record(self, transitions: Transitions) -> None:
        if transitions.change.is_empty and not transitions.unsettled:
            return
        reported_on = list(transitions.reported_on)
        for start in range(0, len(reported_on), _CONTENTS_AT_ONCE):
            some = reported_on[start : start + _CONTENTS_AT_ONCE]
            transitions.write_reports(await self._contents(some), only=some)
        await transitions.send_to_postmaster()
        recorded = self._backlog.record(transitions)
        self._store.writer.hurry()
        # The writer tries until it works, but a client or an operator must not wait for as long.
        while not (await asyncio.wait([recorded], timeout=_LOOK_FOR_FAULT))[0]:
            if fault := self._store.writer.fault:
                _resolve([*self._served, *self._waiters], fault)
        recorded.result()

    async def _contents(self, messages: list[int]) -> dict[int, Content]:
        """A report without the original is a last resort, so a database that is away is waited for."""
        store = self._store
        while True:
            try:
                return await store.contents(messages)
            except StoreError as fault:
                _resolve([*self._served, *self._waiters], fault)
            if self._closing or not store.ownership.shared:
                return {}
            await asyncio.sleep(_LOOK_FOR_FAULT)


def _resolve(waiters: list[asyncio.Future[None]], fault: Exception | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_exception(fault) if fault else waiter.set_result(None)

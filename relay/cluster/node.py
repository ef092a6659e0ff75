"""This relay's place among those that share a PostgreSQL: its lease, and the notices between them."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Final

from relay.cluster.notices import Listener
from relay.config.values import Secret
from relay.core.model import Action, Recipient, State
from relay.log import log
from relay.store import leases
from relay.store.change import Change
from relay.store.database import Database, StoreError
from relay.store.leases import lane_lease
from relay.store.ownership import Ownership, Topic
from relay.store.postgres_session import PATIENCE, PostgresSession
from relay.store.store import Store

# No relay begins a body on the strength of a look at the pending actions that is older than this.
FRESH_FOR: Final = 0.25
_MOST_LOOKS: Final = 3
_STOPS: Final = (Action.HOLD, Action.USER_HOLD, Action.CANCEL, Action.USER_CANCEL, Action.REPLACE)
_LONGEST_FAREWELL: Final = 2.0
# Shares of store.lease. A relay stops sending well before the others may take over, and they do in time.
_RENEWAL: Final = 0.15
_OUR_LIMIT: Final = 0.7
_THEIR_LIMIT: Final = 0.9
_NO_TOKEN: Final = "none"  # It is on no lease.


class Node(Ownership):
    shared = True

    def __init__(self, url: Secret, lease: float) -> None:
        super().__init__()
        self._url, self._lease = url, lease
        self._session = PostgresSession(url, lease, brief=True, patience=min(max(lease / 4, 2), PATIENCE))
        self.token = _NO_TOKEN
        self.held: set[str] = set()
        self._valid_until = (0.0, 0.0)
        self.silent: set[str] = set()  # The tokens of relays that gave no answer, until they are heard from.
        self._none_pending_at = 0.0
        self._tasks: list[asyncio.Task[None]] = []
        self._filling: asyncio.Task[None] | None = None
        self._store: Store

    async def join(self, store: Store) -> None:
        self._store = store
        self.listeners[Topic.LISTED] = store.listed.add
        self.listeners[Topic.UNTOLD] = lambda _: self._catch_up()
        await self._join()
        listener = Listener(self._url, self._lease * _OUR_LIMIT, self._heard, self._hearing_changed)
        self._tasks = [asyncio.create_task(self._keep_lease()), asyncio.create_task(listener.run())]
        await listener.has_tried.wait()

    async def leave(self) -> None:
        tasks = [*self._tasks, *([self._filling] if self._filling else [])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

        def leave(db: Database) -> None:
            if leases.leave(db, self.token):
                self.announce(db, Topic.SURVEY, [])

        with contextlib.suppress(StoreError, TimeoutError):  # Then the lease runs out instead.
            async with asyncio.timeout(_LONGEST_FAREWELL):
                await self._session.transact(leave)
        await self._session.close()

    @property
    def is_valid(self) -> bool:
        # The monotonic clock stands still while a machine is suspended, and the other can be set back.
        return time.monotonic() < self._valid_until[0] and time.time() < self._valid_until[1]

    def owns(self, name: str) -> bool:
        return name in self.held and self.is_valid

    async def acquire(self, names: Iterable[str]) -> set[str]:
        token = self.token
        return self.note_held(token, await self._store.acquire_leases(token, list(names)))

    def note_held(self, token: str, names: set[str]) -> set[str]:
        if token != self.token:
            raise StoreError("this relay's lease has ended")
        self.held |= names
        return names

    async def release(self, names: Iterable[str]) -> None:
        if given_up := list(names):
            self.held.difference_update(given_up)
            await self._store.release_leases(self.token, given_up)

    async def may_send(self, rows: Sequence[Recipient]) -> bool:
        """A notice may be lost, or lie unread while this relay thaws, so the store itself is asked."""
        looks = 0
        while time.monotonic() > self._none_pending_at + FRESH_FOR:
            began = time.monotonic()
            try:
                pending = await self._store.look_for_actions([row.id for row in rows])
            except StoreError:
                if not self.is_valid:
                    return False
                await asyncio.sleep(FRESH_FOR)
                continue
            if pending is None:
                self._none_pending_at = began
            elif stopped := {one.recipient for one in pending if one.action in _STOPS}:
                self._tell(Topic.PENDING, [(row.id, row.lane) for row in rows if row.id in stopped])
                return False
            looks += 1
            # A slow answer may mean that this relay froze meanwhile. If all are slow, the database is.
            if time.monotonic() <= began + FRESH_FOR or looks == _MOST_LOOKS:
                break
        return True

    # On the writer's thread.

    def announce(self, db: Database, topic: Topic, items: Sequence[object]) -> None:
        leases.notify(db, self.token, topic, items)

    def foreign_lanes(self, db: Database, changes: Sequence[Change]) -> set[str]:
        """A delivery is a fact whoever owns the lane, and a row that fails on arrival has no owner yet."""
        lanes = {
            row.lane
            for change in changes
            for row in change.rows
            if row.state is not State.DELIVERED
            and not (change.arrivals and change.arrivals[0].message is row.message)
        }
        ours = leases.still_held(db, self.token, map(lane_lease, lanes)) if lanes else set()
        return {lane for lane in lanes if lane_lease(lane) not in ours}

    def announce_changes(self, db: Database, changes: Sequence[Change]) -> None:
        news: dict[str, tuple[str, int, float, float]] = {}
        entering = [
            (row, row.lane) for c in changes if not c.duplicate_of for a in c.arrivals for row in a.rows
        ]
        entering += [move for change in changes if change.moved for move in change.moves()]
        for row, lane in entering:
            if not row.finished and lane_lease(lane) not in self.held:
                _, count, due, deadline = news.get(lane, ("", 0, row.due, row.deadline))
                news[lane] = lane, count + 1, min(due, row.due), min(deadline, row.deadline)
        if news:
            self.announce(db, Topic.LANES, list(news.values()))
        if addresses := [item.address for change in changes for item in change.evidence]:
            self.announce(db, Topic.LISTED, addresses)
        if any(note.kind == "override" for change in changes for note in change.notes):
            self.announce(db, Topic.OVERRIDES, [])
        if any(change.records for change in changes):
            self.announce(db, Topic.RECORDS, [])
        if any(change.events or change.arrivals for change in changes):
            self.announce(db, Topic.EVENTS, [])
        marked = [row for change in changes for row in change.marked]
        if theirs := [(row.id, row.lane) for row in marked if lane_lease(row.lane) not in self.held]:
            self.announce(db, Topic.PENDING, theirs)
        if resumed := [key.stored() for change in changes for key in change.resumed]:
            self.announce(db, Topic.RESUMED, resumed)

    # The lease.

    async def _join(self) -> None:
        token, began = secrets.token_hex(8), (time.monotonic(), time.time())
        join = partial(
            leases.join, token=token, name=socket.gethostname(), seconds=self._lease * _THEIR_LIMIT
        )
        self._store.ids.become(await self._session.transact(join))
        self.token = token
        self._extend(began)

    def _extend(self, began: tuple[float, float]) -> None:
        self._valid_until = began[0] + self._lease * _OUR_LIMIT, began[1] + self._lease * _OUR_LIMIT

    async def _keep_lease(self) -> None:
        reap_from = 0.0
        while True:
            pause = self._lease * _RENEWAL
            try:
                await self._renew()
                if self.fault:
                    # The others lost the database too, so give them a moment to come back.
                    self.fault, reap_from = "", time.monotonic() + self._lease / 2
                    log.info("cluster.rejoined")
                    self._tell(Topic.SURVEY, [])
                if time.monotonic() >= reap_from:
                    freed, next_expiry = await self._session.transact(self._reap)
                    pause = min(pause, max(next_expiry, 0) + 0.02)
                    if freed:
                        log.warning("cluster.took_over", why="another relay's lease ran out")
                        self._tell(Topic.SURVEY, [])
            except Exception as error:
                if str(error) != self.fault:
                    log.error("cluster.cannot_renew", error=str(error))
                self.fault, pause = str(error), min(pause, 1.0)
            await asyncio.sleep(pause)

    async def _renew(self) -> None:
        began = time.monotonic(), time.time()
        if await self._session.run(
            partial(leases.renew, token=self.token, seconds=self._lease * _THEIR_LIMIT)
        ):
            lapsed = not self.is_valid
            self._extend(began)
            if not lapsed:
                return
        else:
            log.warning("cluster.lease_lost", effect="other relays have this one's work; it starts afresh")
            self.held, self.token = set(), _NO_TOKEN
            self._valid_until = (0.0, 0.0)
            self._tell(Topic.LOST, [])
            await self._join()
        self._tell(Topic.SURVEY, [])

    def _reap(self, db: Database) -> tuple[bool, float]:
        freed, next_expiry = leases.reap(db)
        if freed:
            self.announce(db, Topic.SURVEY, [])
        return freed, next_expiry

    # Notices.

    def _heard(self, token: str, topic: Topic, items: list[Any]) -> None:
        self.silent.discard(token)
        if token != self.token:
            self._tell(topic, items)

    def _hearing_changed(self, can_hear: bool) -> None:
        if can_hear:
            self._catch_up()
        else:
            self._distrust_filter()

    def _catch_up(self) -> None:
        """Look at all that a missed notice could have been about."""
        for topic in (Topic.SURVEY, Topic.OVERRIDES, Topic.EVENTS):
            self._tell(topic, [])
        self._distrust_filter()
        self._filling = asyncio.create_task(self._fill_filter(), name="suppression filter")

    def _distrust_filter(self) -> None:
        """Addresses may have been suppressed unheard, so the table must be asked."""
        if self._filling:
            self._filling.cancel()
        self._store.listed.filled = False

    async def _fill_filter(self) -> None:
        with contextlib.suppress(StoreError):  # Housekeeping tries again.
            await self._store.fill_filter()

    def _tell(self, topic: Topic, items: list[Any]) -> None:
        try:
            if listener := self.listeners.get(topic):
                listener(items)
        except Exception as error:
            log.bug("cluster.notice_failed", error, topic=topic)

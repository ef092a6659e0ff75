"""The scheduler's side of a queue that several relays share.

Each lane has one owner, which alone sends, expires or changes its rows. Each site has one too, so that its
caps and pace hold across the cluster: a relay whose lane leads to another's site hands the lane over.
So does a relay that lacks the source address which a lane should use.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import islice
from typing import Any, Final

from relay.caching import Recent
from relay.clock import Clock
from relay.cluster.actions import SharedActions
from relay.cluster.addresses import Addresses
from relay.cluster.node import Node
from relay.cluster.view import KINDS, SharedView, placed_note, restore_notes
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, NOWHERE, Key, Kind
from relay.log import log
from relay.scheduler.lane import Lane, LaneState
from relay.scheduler.partition import Partition, View
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Restraints
from relay.scheduler.scheduler import Scheduler
from relay.store.change import Change, Marked
from relay.store.leases import lane_lease, site_lease, source_lease
from relay.store.ownership import Topic
from relay.store.store import Store

_STEP: Final = 500
_PAUSE_AFTER_FAULT: Final = 0.5
_ANOTHERS_FOR: Final = 1.0  # Seconds before asking again for a lane that another relay has.
# Relays that disagree about a lane's site, by their DNS or their settings, would pass it to and fro.
_MOST_HANDOVERS_A_MINUTE: Final = 5


class Handover(Partition):
    is_shared = True

    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, node: Node, scheduler: Scheduler
    ) -> None:
        self._settings, self._clock, self._store, self._node = settings, clock, store, node
        self._scheduler, self._backlog, self._dispatcher = scheduler, scheduler.backlog, scheduler.dispatcher
        self._actions = SharedActions(store, node, scheduler.backlog)
        self._view = SharedView(settings, clock, store, scheduler.restraints.hindrance)
        self._restraints, self._addresses = scheduler.restraints, Addresses(settings)
        self._lanes_wanted: dict[str, None] = {}
        self._sites_wanted: dict[Lane, None] = {}
        # By lane: the ways that we may send it, each with the lease that allows that.
        self._cleared: dict[str, dict[tuple[str, str, str], str]] = {}
        self._learned: dict[str, set[str]] = {}  # By site's lease: the destinations whose notes we have read.
        self._anothers = Recent[str, float](10_000)
        self._handovers = Recent[str, list[float]](10_000)
        self._chores: dict[Callable[[], Coroutine[Any, Any, None]], None] = {}
        self._task: asyncio.Task[None] | None = None
        self._running = False
        store.writer.observers.append(self._after_commit)

    @property
    def idle(self) -> bool:
        return self._task is None

    def start(self) -> None:
        self._running = True
        listeners: dict[Topic, Callable[[list[Any]], object]] = {
            Topic.LANES: self._new_mail,
            Topic.HANDED: self._want_lanes,
            Topic.LOST: lambda _: self._drop_everything(),
            Topic.SURVEY: lambda _: self._do(self._survey),
            Topic.OVERRIDES: lambda _: self._do(self._read_overrides),
            Topic.PENDING: self._actions.heard_of,
            Topic.RESUMED: self._resumed,
        }
        self._node.listeners |= listeners
        self._do(self._scheduler.controls.read_overrides)  # Nobody listened while the relay was starting.
        self._do(self._survey)

    async def stop(self) -> None:
        self._running = False
        if task := self._task:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self._task = None

    def tidy(self) -> None:
        self._do(self._give_up_unused)

    # What the scheduler asks.

    def has_lane(self, lane: Lane) -> bool:
        # An alarm may outlive a lane that was handed over.
        if self._backlog.lanes.get(lane.name) is not lane:
            return False
        if lane_lease(lane.name) in self._node.held:
            return self._node.is_valid
        self._drop(lane)
        if self._anothers.get(lane.name, 0) < time.monotonic():
            self._want_lanes([lane.name])
        return False

    def has_site(self, lane: Lane) -> bool:
        if self._addresses.is_outdated:
            self._check_addresses()
        placement, cleared = self._heading_for(lane), self._cleared.get(lane.name)
        if placement is None:
            if cleared is not None:  # Else the other relays have yet to be told where it goes.
                return True
        elif placement.target.site == NOWHERE or (cleared and _way(placement) in cleared):
            return True
        self._sites_wanted[lane] = None
        self._do(self._take_sites)
        return False

    async def take_unowned(self, marked: Iterable[Marked]) -> None:
        await self._take({row.lane for row in marked if lane_lease(row.lane) not in self._node.held})

    async def wait_for_owners(self, marked: Iterable[Marked], *, briefly: bool = False) -> set[int]:
        return await self._actions.wait_for_owners(marked, briefly=briefly)

    async def count_unfinished(self) -> int:
        return await self._view.count_unfinished()

    async def absent(self, addresses: Iterable[str]) -> set[str]:
        return await self._view.absent(addresses)

    async def all_restraints(self) -> Restraints:
        return await self._view.restraints(None, None)

    async def view(self, lanes: Iterable[str] | None) -> View:
        return await self._view.of(lanes)

    # Chores are done one at a time, and again after a fault.

    def _do(self, chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._running:
            self._chores[chore] = None
            self._task = self._task or asyncio.create_task(self._work(), name="handover")

    async def _work(self) -> None:
        while self._chores and self._running:
            chore = next(iter(self._chores))
            del self._chores[chore]
            try:
                await chore()
            except Exception as error:
                if self._node.is_valid:
                    log.error("cluster.cannot_share", error=repr(error))
                self._chores[chore] = None
                await asyncio.sleep(_PAUSE_AFTER_FAULT)
        self._task = None

    def _after_commit(self, changes: Sequence[Change], seconds: float) -> None:
        if any(change.stale for change in changes):
            self._do(self._survey)

    def _resumed(self, keys: list[Any]) -> None:
        for key in keys:
            self._scheduler.health.forget(Key.parse(key))
        self._ask_again_elsewhere()

    async def _read_overrides(self) -> None:
        await self._scheduler.controls.read_overrides()
        self._ask_again_elsewhere()

    def _ask_again_elsewhere(self) -> None:
        if self._restraints.elsewhere:
            self._restraints.elsewhere.clear()
            self._scheduler.agenda.mark_all([lane for lane in self._backlog.lanes.values() if lane.waits])

    # Source addresses.

    def _check_addresses(self) -> None:
        if self._addresses.check():
            self._cleared.clear()
            self._do(self._advertise)

    async def _advertise(self) -> None:
        """Tell the others which addresses this relay has, and read what their limits have used."""
        node, own = self._node, {source_lease(address): address for address in self._addresses.own}
        await node.release({name for name in node.held if name.startswith(source_lease(""))} - own.keys())
        if (missing := own.keys() - node.held) and (gained := await node.acquire(missing)):
            quotas = await self._store.notes_about("quota", [EVERYWHERE], self._clock.now())
            limits = self._restraints.limits
            restore_notes(
                self._restraints,
                [{}, quotas, {}],
                lambda key: source_lease(key.source) in gained and key not in limits,
            )
            await self._store.announce(Topic.SURVEY, [])

    # Lanes.

    def _new_mail(self, news: list[Any]) -> None:
        for name, count, due, deadline in news:
            if lane_lease(name) in self._node.held:
                lane = self._backlog.lane(name)
                self._backlog.count(lane, count)
                self._backlog.note_due(lane, due)
                self._scheduler.sweep.set_at(deadline)
            elif self._anothers.get(name, 0) < time.monotonic():
                self._want_lanes([name])  # Its writer may think that we still have it.

    def _want_lanes(self, names: Iterable[str]) -> None:
        self._lanes_wanted.update(dict.fromkeys(names))
        self._do(self._take_lanes)

    async def _survey(self) -> None:
        self._check_addresses()
        await self._advertise()
        self._ask_again_elsewhere()
        self._anothers.clear()  # Their owners may be the ones that have gone.
        stored = some = await self._store.lanes_after("", _STEP)
        while len(some) == _STEP:
            some = await self._store.lanes_after(some[-1], _STEP)
            stored += some
        self._want_lanes([*stored, *self._backlog.lanes])

    async def _take_lanes(self) -> None:
        names = list(islice(self._lanes_wanted, _STEP))
        for name in names:
            del self._lanes_wanted[name]
        try:
            await self._take(names)
        except Exception:
            self._lanes_wanted.update(dict.fromkeys(names))
            raise
        if self._lanes_wanted:
            self._do(self._take_lanes)

    async def _take(self, names: Iterable[str]) -> None:
        """Take these lanes if they are free, and count the rows of all that are ours."""
        token, wanted, backlog = self._node.token, list(names), self._backlog
        if not wanted:
            return
        ours, summaries = await self._store.take_lanes(token, wanted)
        self._node.note_held(token, set(map(lane_lease, ours)))
        for name in wanted:
            if name not in ours:
                self._anothers.put(name, time.monotonic() + _ANOTHERS_FOR)
            elif self._anothers.pop(name, None) or name in backlog.lanes:
                backlog.count(lane := backlog.lane(name), -lane.count)
        for name, count, due in summaries:
            backlog.count(lane := backlog.lane(name), count)
            backlog.note_due(lane, due)
        if ours:
            self._scheduler.sweep.set()

    def _drop(self, lane: Lane) -> None:
        self._cleared.pop(lane.name, None)
        self._dispatcher.drop(lane)

    def _drop_everything(self) -> None:
        for lane in list(self._backlog.lanes.values()):
            self._drop(lane)
        self._sites_wanted.clear()
        self._anothers.clear()
        self._learned.clear()

    # Sites.

    def _heading_for(self, lane: Lane) -> Placement | None:
        """The choice whose lease the lane needs. None while it has to wait wherever it is."""
        if not self._addresses.is_split(lane):
            return lane.choices[0]
        answer = self._restraints.why_waiting(lane, lane.choices, self._clock.now())
        return answer if isinstance(answer, Placement) else None

    async def _take_sites(self) -> None:
        node, token, now, addresses = self._node, self._node.token, self._clock.now(), self._addresses
        some = list(islice(self._sites_wanted, _STEP))
        routed = {lane: lane.choices for lane in some if lane.state is LaneState.LEASING}
        wanted = {lane: placement for lane in routed if (placement := self._heading_for(lane))}
        lease_of = {lane: addresses.lease_for(placement) for lane, placement in wanted.items()}
        can_send = {lane for lane, placement in wanted.items() if placement.address not in addresses.lacking}
        placed = [placed_note(lane.name, choices, now) for lane, choices in routed.items()]
        # Our own blocks and quotas are written with it. A note that cannot be stored is left out.
        written = self._store.writer.record(Change(notes=placed))
        self._store.writer.hurry()
        await written
        ours = node.note_held(
            token, await self._store.acquire_leases(token, [lease_of[one] for one in can_send])
        )
        allowed = {lane for lane in can_send if lease_of[lane] in ours or self._keeps_coming_back(lane)}
        await self._learn({lane: lease_of[lane] for lane in allowed}, now)
        closed = await self._find_closed({
            lane: wanted[lane] for lane in wanted.keys() - allowed if addresses.is_split(lane)
        })  # fmt: skip
        unwanted = {}
        for lane in some:
            self._sites_wanted.pop(lane, None)
            if lane.state is not LaneState.LEASING:
                continue
            self._dispatcher.make_idle(lane)
            if lane.choices is not routed.get(lane):  # It has been routed afresh meanwhile.
                self._scheduler.agenda.mark(lane)
            elif lane in allowed or lane in closed or lane not in wanted:
                cleared = self._cleared.setdefault(lane.name, {})
                if lane in allowed:
                    cleared[_way(wanted[lane])] = lease_of[lane]
                self._scheduler.agenda.mark(lane)
            elif not lane.busy and lane_lease(lane.name) in node.held:  # Else a row's release marks it again.
                unwanted[lane.name] = lease_of[lane]
                node.held.remove(lane_lease(lane.name))
                self._anothers.put(lane.name, time.monotonic() + _ANOTHERS_FOR)
                self._drop(lane)
        if self._sites_wanted:
            self._do(self._take_sites)
        if unwanted:
            await self._hand_over(token, unwanted)

    async def _find_closed(self, wanted: dict[Lane, Placement]) -> set[Lane]:
        """A lane is not handed to a relay that could not send its mail. It tries its next choice instead."""
        if not wanted:
            return set()
        about = {EVERYWHERE}.union(*((lane.key.domain, *one.target.names) for lane, one in wanted.items()))
        stored, now, closed = await self._view.restraints(about, about), self._clock.now(), set()
        for lane, placement in wanted.items():
            may_move = not self._keeps_coming_back(lane)
            if wait := self._addresses.wait_elsewhere(lane, placement, stored, now, may_move=may_move):
                self._restraints.elsewhere[wait.key] = wait
                closed.add(lane)
        return closed

    async def _learn(self, lease_of: dict[Lane, str], now: float) -> None:
        """Take over what earlier owners knew. Of a destination that we are in charge of, we know best."""
        known = set[str]().union(*(self._learned.get(lease, ()) for lease in set(lease_of.values())))
        new = {
            name: lease
            for lane, lease in lease_of.items()
            for one in lane.choices
            if self._addresses.lease_for(one) == lease or not self._addresses.is_split(lane)
            for name in (lane.key.domain, one.target.site, one.target.reach)
            if name not in known
        }
        if not new:
            return
        notes = [await self._store.notes_about(kind, new, now) for kind in KINDS]
        for block in [block for block in self._restraints.blocks if block.key.destination in new]:
            if block.key.kind is not Kind.DOMAIN:  # A lane's owner may have found that before it had a site.
                self._scheduler.health.forget(block.key)
        restore_notes(self._restraints, notes, lambda key: key.source not in self._addresses.lacking)
        for name, lease in new.items():
            self._learned.setdefault(lease, set()).add(name)

    async def _hand_over(self, token: str, site_by_lane: dict[str, str]) -> None:
        try:
            await self._store.hand_over_lanes(token, site_by_lane)
        finally:  # They are still ours if that failed, and nobody's if the site's owner has just gone.
            self._want_lanes(site_by_lane)
        for name in site_by_lane:
            earlier = self._handovers.get(name, [])[-_MOST_HANDOVERS_A_MINUTE:]
            self._handovers.put(name, [*earlier, time.monotonic()])

    def _keeps_coming_back(self, lane: Lane) -> bool:
        recent = [when for when in self._handovers.get(lane.name, ()) if when > time.monotonic() - 60]
        return len(recent) >= _MOST_HANDOVERS_A_MINUTE

    async def _give_up_unused(self) -> None:
        lanes = self._backlog.lanes
        sites = {
            *(key.destination for key in self._scheduler.crew.sites),
            *(one.site_name for one in lanes.values()),
        }
        in_use = {*map(lane_lease, lanes), *map(self._addresses.site_lease, sites)}
        self._cleared = {name: ways for name, ways in self._cleared.items() if name in lanes}
        in_use.update(lease for ways in self._cleared.values() for lease in ways.values())
        unused = [
            name for name in self._node.held - in_use if name.startswith((lane_lease(""), site_lease("")))
        ]
        for lease in unused:
            self._learned.pop(lease, None)
        await self._node.release(unused)
        self._do(self._survey)  # Counts drift when a notice and a read overlap; this sets them right.


def _way(placement: Placement) -> tuple[str, str, str]:
    return placement.target.site, placement.target.reach, placement.address

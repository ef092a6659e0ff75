"""The whole queue as the store has it, so that any relay can say why another's mail waits."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random
from typing import Final

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, Key, LaneKey, route_site
from relay.delivery.target import Target
from relay.log import log
from relay.scheduler.blocks import Blocks
from relay.scheduler.lane import Lane
from relay.scheduler.limits import Limits
from relay.scheduler.overrides import Overrides, stored_overrides
from relay.scheduler.partition import View
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Restraints, absence_of
from relay.scheduler.waits import Wait, Why
from relay.store.change import Note
from relay.store.leases import source_lease
from relay.store.store import Store
from relay.users.users import Hindrance

KINDS: Final = ("block", "quota", "warm_up")  # The notes that a site's owner keeps.
_PLACES_REMEMBERED: Final = 7 * 86400
# Counting reads an index of all waiting mail. In a larger queue than this, one count serves many requests.
_ALWAYS_COUNTED: Final = 10_000
_COUNT_SERVES: Final = 20  # Times as long as it took.
_OLDEST_COUNT: Final = 30.0
_MOST_LOOKED_UP: Final = 2000  # For more destinations than this, reading all notes is quicker.

_Lanes = tuple[dict[str, Lane], dict[str, Target]]


def placed_note(lane: str, choices: Sequence[Placement], now: float) -> Note:
    """Where a lane's owner found that it goes: by MX if it may, since the settings tell the rest."""
    target = next((one.target for one in choices if not one.target.route), choices[0].target)
    where = msgspec.json.encode([target.site, target.reach]).decode()
    return Note("routed", lane, where, now + _PLACES_REMEMBERED)


def restore_notes(
    restraints: Restraints, found: Sequence[Mapping[str, str]], wanted: Callable[[Key], bool] | None = None
) -> None:
    """`found` has the notes of each of `KINDS`. One that cannot be read costs only what it says."""
    tables = restraints.blocks.restore, restraints.limits.restore, restraints.warm_ups.restore
    for restore, notes in zip(tables, found, strict=True):
        for name, text in notes.items():
            try:
                if wanted is None or wanted(Key.parse(name)):
                    restore({name: text})
            except (msgspec.DecodeError, ValueError) as error:
                log.warning("cluster.note_ignored", name=name, error=str(error))


class SharedView:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        hindrance: Callable[[LaneKey], Hindrance | None],
    ) -> None:
        self._hindrance = hindrance
        self._settings, self._clock, self._store = settings, clock, store
        self._counting = asyncio.Lock()
        self._counted: _Lanes = {}, {}
        self._counted_until = 0.0

    async def count_unfinished(self) -> int:
        """Whether it is zero is always known exactly, since a drain waits for that."""
        if not await self._store.has_unfinished():
            return 0
        lanes, _ = await self._all_lanes()
        return max(1, sum(lane.count for lane in lanes.values()))

    async def of(self, names: Iterable[str] | None) -> View:
        """Lanes that are asked for by name are not counted. Pauses, blocks and quotas are read afresh."""
        if names is None:
            lanes, targets = await self._all_lanes()
            return View(lanes, await self.restraints(None, {one.site for one in targets.values()}), targets)
        lanes, targets = await self._lanes(dict.fromkeys(names, 0))
        about = (
            {EVERYWHERE, *(route_site(route.name) for route in self._settings().routes)} if lanes else set()
        )
        about.update(lane.key.domain for lane in lanes.values())
        about.update(name for target in targets.values() for name in (target.site, target.reach))
        return View(lanes, await self.restraints(about, about), targets)

    async def restraints(self, about: set[str] | None, warming_at: set[str] | None) -> Restraints:
        """With the blocks and quotas of some destinations, and the warm-ups at some. None means all."""
        store, now, sources = self._store, self._clock.now(), self._settings().sources
        if not any(source.warm_up for source in sources):
            warming_at = set()
        notes = []
        for kind, names in zip(KINDS, (about, about, warming_at), strict=True):
            if names is None or len(names) > _MOST_LOOKED_UP:
                notes.append(await store.notes_of_kind(kind, now))
            else:
                notes.append(await store.notes_about(kind, names, now) if names else {})
        overrides = Overrides(stored_overrides(await store.notes_of_kind("override", now)))
        restraints = Restraints(self._settings, overrides, Blocks(Random()), Limits(), self._hindrance)
        restore_notes(restraints, notes)
        for address in await self.absent(str(source.address) for source in sources):
            restraints.elsewhere[absence_of(address)] = Wait(Why.ABSENT, absence_of(address))
        return restraints

    async def absent(self, addresses: Iterable[str]) -> set[str]:
        by_lease = {source_lease(address): address for address in addresses}
        owned = await self._store.lease_owners(by_lease) if by_lease else {}
        return {address for lease, address in by_lease.items() if lease not in owned}

    async def _all_lanes(self) -> _Lanes:
        async with self._counting:
            if (began := time.monotonic()) < self._counted_until:
                return self._counted
            counted = await self._lanes({one.lane: one.rows for one in await self._store.survey()})
            took = time.monotonic() - began
            is_large = sum(lane.count for lane in counted[0].values()) > _ALWAYS_COUNTED
            self._counted = counted if is_large else ({}, {})
            self._counted_until = began + min(took * _COUNT_SERVES, _OLDEST_COUNT) if is_large else 0.0
            return counted

    async def _lanes(self, counts: Mapping[str, int]) -> _Lanes:
        lanes, targets, now = {name: Lane(name) for name in counts}, {}, self._clock.now()
        for name, lane in lanes.items():
            lane.count, lane.disk_due = counts[name], now
            lane.priority = self._settings().mail_class(lane.key.mail_class).priority
        for name, text in (await self._store.notes_named("routed", lanes) if lanes else {}).items():
            lanes[name].site_name, reach = msgspec.json.decode(text, type=tuple[str, str])
            targets[name] = Target(lanes[name].key.domain, lanes[name].site_name, reach)
        return lanes, targets

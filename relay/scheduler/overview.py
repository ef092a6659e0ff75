"""The queue as an operator sees it."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, Key, route_named_by, route_site
from relay.core.model import Outcome, Recipient
from relay.core.pacing.blocks import Block
from relay.delivery.attempt import Stall
from relay.delivery.target import Router
from relay.scheduler.backlog import Backlog
from relay.scheduler.crew import Crew
from relay.scheduler.inspection import Inspection, shown_blocks
from relay.scheduler.lane import Lane
from relay.scheduler.overrides import Override
from relay.scheduler.partition import Partition, View
from relay.scheduler.restraints import Restraints
from relay.scheduler.waits import Wait, Why, last_outcome_for
from relay.users.users import Hindrance


class SlowConnection(NamedTuple):
    stall: Stall
    site: str
    source: str


class Standing(msgspec.Struct, frozen=True):
    """What keeps an unfinished recipient from being done with, apart from its own schedule."""

    sending: bool = False
    wait: Wait | None = None
    slow: SlowConnection | None = None  # Its own connection or, if it waits for one, one of its site's.


class Load(NamedTuple):
    waiting: int  # Unfinished recipients.
    connections: int


class Overview:
    """Of the whole queue, also where relays share it. Connections are only this relay's."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        router: Callable[[], Router],
        clock: Clock,
        backlog: Backlog,
        restraints: Restraints,
        crew: Crew,
        partition: Callable[[], Partition],
    ) -> None:
        self._settings, self._router, self._clock = settings, router, clock
        self._backlog, self._crew, self._partition = backlog, crew, partition
        self._own = Inspection(settings, router, clock, View(backlog.lanes, restraints, {}))

    # This relay's own.

    def blocks_on(self, lane_name: str) -> list[Block]:
        """The outages and refusals at any of the lane's choices, whether or not a probe is due."""
        lane = self._backlog.lanes.get(lane_name)
        return self._own.blocks_on(lane) if lane else []

    def own_blocks(self) -> list[Block]:
        return shown_blocks(self._own.restraints.blocks, self._clock.now())

    def own_overrides(self) -> list[Override]:
        return list(self._own.restraints.overrides.values())

    def slow_connections(self) -> list[SlowConnection]:
        return [slow for _, slow in self._slow_by_job()]

    async def is_sending(self) -> bool:
        """Whether mail is on its way, or waits only for its pace. In a cluster the others take it over."""
        if self._partition().is_shared:
            return False
        async for lane in self._own.with_mail():
            is_free = not lane.waits or any(wait.why in (Why.SLOWED, Why.LIMITED) for wait in lane.waits)
            if lane.busy or (is_free and (lane.waiting or lane.has_work(self._clock.now()))):
                return True
        return False

    # The whole queue.

    async def load(self) -> Load:
        waiting = await self._partition().count_unfinished()
        return Load(self._backlog.total if waiting is None else waiting, self._crew.pool.open)

    async def queued_for(self, destination: str, mail_class: str = "") -> int:
        view = await self.inspection()
        return sum([lane.count async for lane in self._lanes_for(view, destination, mail_class)])

    async def fallback_of(self, destination: str, mail_class: str = "") -> str:
        """Where a pause of this destination would send its mail instead, if anywhere."""
        if route := self._router().routes.get(route_named_by(destination) or ""):
            return route_site(route.fallback) if route.fallback else ""
        view = await self.inspection()
        if destination == EVERYWHERE or not any(one.fallback for one in self._settings().routes):
            return ""
        async for lane in self._lanes_for(view, destination, mail_class):
            for placement in view.choices(lane):
                if destination not in (lane.key.domain, *placement.target.names):
                    return placement.target.site
        return ""

    async def waiting_for(self, key: Key) -> int:
        """The recipients that have no open way out, and wait for this at one of them."""
        view = await self.inspection()
        return sum([
            lane.count
            async for lane in view.with_mail()
            if any(wait.key == key for wait in view.waits_of(lane))
        ])  # fmt: skip

    async def everything(self) -> Restraints:
        """All that can hold mail back, also where no mail waits. It is to look at only."""
        return await self._partition().all_restraints() or self._own.restraints

    async def absent_sources(self) -> set[str]:
        """The addresses that no relay can send from."""
        return await self._partition().absent([str(source.address) for source in self._settings().sources])

    async def blocks_from(self, source: str) -> list[Block]:
        """The outages and refusals that hold back only one of our addresses."""
        blocks = (await self.everything()).blocks
        return shown_blocks([block for block in blocks if block.key.source == source], self._clock.now())

    async def domains(self) -> set[str]:
        """Those that have had mail lately."""
        return {lane.key.domain for lane in (await self.inspection()).lanes.values()}

    async def sites_with_host(self, host: str) -> list[str]:
        """Of those that have had mail lately."""
        view = await self.inspection()
        targets = [one.target for lane in list(view.lanes.values()) for one in view.choices(lane)[:1]]
        return sorted({one.site for one in targets if host in one.reach.removeprefix("mx:").split(",")})

    async def overrides(self) -> list[Override]:
        return list((await self.inspection(())).restraints.overrides.values())

    async def standings(self, rows: Iterable[Recipient]) -> dict[int, Standing]:
        """By the row's id, for those that something keeps."""
        unfinished = [row for row in rows if not row.finished]
        view = await self.inspection({row.lane for row in unfinished}) if unfinished else self._own
        stalls = self._slow_by_job()
        slow_rows = {row.id: slow for own, slow in stalls for row in own}
        slow_sites = {slow.site: slow for _, slow in stalls}
        by_lane: dict[str, Standing] = {}
        found = {}
        for row in unfinished:
            own, lane = self._backlog.lanes.get(row.lane), view.lanes.get(row.lane)
            if own and row.id in own.busy:
                found[row.id] = Standing(sending=True, slow=slow_rows.get(row.id))
            elif lane:
                if row.lane not in by_lane:
                    wait = view.wait_of(lane)
                    by_lane[row.lane] = Standing(
                        wait=wait, slow=None if wait else slow_sites.get(lane.site_name)
                    )
                found[row.id] = by_lane[row.lane]
        return {number: one for number, one in found.items() if one.sending or one.wait or one.slow}

    async def waits(self) -> dict[str, Wait]:
        """By lane, for those that something holds back."""
        view = await self.inspection()
        return {lane.name: wait async for lane in view.with_mail() if (wait := view.wait_of(lane))}

    async def hindered(self) -> Counter[Hindrance]:
        """How many recipients wait for each."""
        view, counts = await self.inspection(), Counter[Hindrance]()
        async for lane in view.with_mail():
            if hindrance := view.restraints.hindrance(lane.key):
                counts[hindrance] += lane.count
        return counts

    async def last_errors(self, user: str | None) -> dict[str, Outcome]:
        """By lane, for those whose destination takes nothing. With a user: as that user may be told them."""
        view = await self.inspection()
        if not (view.restraints.blocks.outages or view.restraints.blocks.blame):
            return {}
        return {
            lane.name: last_outcome_for(user, block)
            async for lane in view.with_mail()
            for block in view.blocks_on(lane)[:1]
            if block.closed
        }

    async def blocks_named(self, name: str) -> list[Block]:
        """Those of a destination. A domain also names MX hosts that only its mail waits for."""
        view = await self.inspection()
        domains, in_site = defaultdict[Key, set[str]](set), set[Key]()
        async for lane in view.with_mail():
            for block in view.blocks_on(lane):
                domains[block.key].add(lane.key.domain)
                if view.site_of(lane) == name and route_named_by(block.key.destination) is None:
                    in_site.add(block.key)

        def is_named(key: Key) -> bool:
            if name in (EVERYWHERE, key.destination, key.traits.domain) or key in in_site:
                return True
            is_shared = (
                route_named_by(key.destination) is not None
                or key.destination in self._settings().destinations
            )
            return not is_shared and domains[key] == {name}

        return [
            block for block in shown_blocks(view.restraints.blocks, self._clock.now()) if is_named(block.key)
        ]

    async def inspection(self, lanes: Iterable[str] | None = None) -> Inspection:
        """Of all lanes, or of at least these."""
        view = await self._partition().view(lanes)
        return Inspection(self._settings, self._router, self._clock, view) if view else self._own

    async def _lanes_for(self, view: Inspection, destination: str, mail_class: str) -> AsyncIterator[Lane]:
        async for lane in view.with_mail():
            if mail_class in ("", lane.key.mail_class) and destination in view.names(lane):
                yield lane

    def _slow_by_job(self) -> list[tuple[list[Recipient], SlowConnection]]:
        return [
            (job.claimed or [], SlowConnection(stall, job.placement.target.site, job.placement.address))
            for worker in self._crew.stalled
            if (job := worker.job) and (stall := worker.session.stall)
        ]

"""The queue as an operator sees it. Each reason for a wait comes from `Restraints.why_waiting`."""

import asyncio
import heapq
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Final, NamedTuple

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, NOWHERE, Key, Kind, route_named_by, route_site
from relay.core.model import Outcome, Recipient
from relay.core.pacing.blocks import Block
from relay.delivery.attempt import Stall
from relay.delivery.target import Router
from relay.scheduler.backlog import Backlog
from relay.scheduler.crew import Crew
from relay.scheduler.lane import Lane
from relay.scheduler.overrides import Override
from relay.scheduler.partition import Partition, View
from relay.scheduler.placement import Placement, choices
from relay.scheduler.restraints import Restraints, why_of
from relay.scheduler.waits import Wait, Why, last_outcome_for
from relay.users.users import Hindrance

_LANES_A_TURN: Final = 1000
_DOMAINS_SHOWN: Final = 5


class SlowConnection(NamedTuple):
    stall: Stall
    site: str
    source: str


class Standing(msgspec.Struct, frozen=True):
    """What keeps an unfinished recipient from being done with, apart from its own schedule."""

    sending: bool = False
    wait: Wait | None = None
    slow: SlowConnection | None = None  # Its own connection or, if it waits for one, one of its site's.


class QuotaUse(NamedTuple):
    rate: str
    used: int
    full_until: float  # Zero unless mail waits for it.


class DestinationView(msgspec.Struct):
    name: str
    classes: dict[str, int] = {}  # How much of each is waiting.
    overlaps: bool = False  # Some of its mail is also counted at the site that it goes to.
    paused_elsewhere: dict[Override, int] = {}  # How much of its mail each pause under another name stops.
    hindered: Counter[Hindrance] = msgspec.field(default_factory=Counter)  # What waits for its sender.
    domains: list[str] = []  # Those with the most mail waiting.
    connections: int = 0
    most_connections: int = 0
    overrides: list[Override] = []
    blocks: list[Block] = []
    slow: list[SlowConnection] = []
    quotas: list[QuotaUse] = []
    source_waits: list[Wait] = []  # Those of our addresses that its mail waits for.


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
        self._own = View(backlog.lanes, restraints, {})

    # This relay's own.

    def blocks_on(self, lane_name: str) -> list[Block]:
        """The outages and refusals at any of the lane's choices, whether or not a probe is due."""
        lane = self._backlog.lanes.get(lane_name)
        return self._blocks_on(self._own, lane) if lane else []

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
        async for lane in _lanes(self._own):
            is_free = not lane.waits or any(wait.why in (Why.SLOWED, Why.LIMITED) for wait in lane.waits)
            if lane.busy or (is_free and (lane.waiting or lane.has_work(self._clock.now()))):
                return True
        return False

    # The whole queue.

    async def load(self) -> Load:
        waiting = await self._partition().count_unfinished()
        return Load(self._backlog.total if waiting is None else waiting, self._crew.pool.open)

    async def queued_for(self, destination: str, mail_class: str = "") -> int:
        view = await self._view(None)
        return sum([lane.count async for lane in self._lanes_for(view, destination, mail_class)])

    async def fallback_of(self, destination: str, mail_class: str = "") -> str:
        """Where a pause of this destination would send its mail instead, if anywhere."""
        if route := self._router().routes.get(route_named_by(destination) or ""):
            return route_site(route.fallback) if route.fallback else ""
        view = await self._view(None)
        if destination == EVERYWHERE or not any(one.fallback for one in self._settings().routes):
            return ""
        async for lane in self._lanes_for(view, destination, mail_class):
            for placement in self._choices(view, lane):
                if destination not in (lane.key.domain, *placement.target.names):
                    return placement.target.site
        return ""

    async def waiting_for(self, key: Key) -> int:
        """The recipients that have no open way out, and wait for this at one of them."""
        view = await self._view(None)
        return sum([
            lane.count
            async for lane in _lanes(view)
            if any(wait.key == key for wait in self._waits_of(view, lane))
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
        return {lane.key.domain for lane in (await self._view(None)).lanes.values()}

    async def sites_with_host(self, host: str) -> list[str]:
        """Of those that have had mail lately."""
        view = await self._view(None)
        targets = [one.target for lane in list(view.lanes.values()) for one in self._choices(view, lane)[:1]]
        return sorted({one.site for one in targets if host in one.reach.removeprefix("mx:").split(",")})

    async def overrides(self) -> list[Override]:
        return list((await self._view(())).restraints.overrides.values())

    async def standings(self, rows: Iterable[Recipient]) -> dict[int, Standing]:
        """By the row's id, for those that something keeps."""
        unfinished = [row for row in rows if not row.finished]
        view = await self._view({row.lane for row in unfinished}) if unfinished else self._own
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
                    wait = self._wait_of(view, lane)
                    by_lane[row.lane] = Standing(
                        wait=wait, slow=None if wait else slow_sites.get(lane.site_name)
                    )
                found[row.id] = by_lane[row.lane]
        return {number: one for number, one in found.items() if one.sending or one.wait or one.slow}

    async def waits(self) -> dict[str, Wait]:
        """By lane, for those that something holds back."""
        view = await self._view(None)
        return {lane.name: wait async for lane in _lanes(view) if (wait := self._wait_of(view, lane))}

    async def hindered(self) -> Counter[Hindrance]:
        """How many recipients wait for each."""
        view, counts = await self._view(None), Counter[Hindrance]()
        async for lane in _lanes(view):
            if hindrance := view.restraints.hindrance(lane.key):
                counts[hindrance] += lane.count
        return counts

    async def last_errors(self, user: str | None) -> dict[str, Outcome]:
        """By lane, for those whose destination takes nothing. With a user: as that user may be told them."""
        view = await self._view(None)
        if not (view.restraints.blocks.outages or view.restraints.blocks.blame):
            return {}
        return {
            lane.name: last_outcome_for(user, block)
            async for lane in _lanes(view)
            for block in self._blocks_on(view, lane)[:1]
            if block.closed
        }

    async def blocks_named(self, name: str) -> list[Block]:
        """Those of a destination. A domain also names MX hosts that only its mail waits for."""
        view = await self._view(None)
        domains, in_site = defaultdict[Key, set[str]](set), set[Key]()
        async for lane in _lanes(view):
            for block in self._blocks_on(view, lane):
                domains[block.key].add(lane.key.domain)
                if self._site_of(view, lane) == name and route_named_by(block.key.destination) is None:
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

    async def destinations(
        self, search: str, start: int, limit: int, *, troubled_only: bool
    ) -> tuple[list[DestinationView], int]:
        """A page, troubled ones first and then by depth, and how many there are in all."""
        view, now = await self._view(None), self._clock.now()
        restraints = view.restraints
        blocks, slow = shown_blocks(restraints.blocks, now), self.slow_connections()
        ailing = {block.key.destination for block in blocks} | {one.site for one in slow}
        # A name that is listed only for its pause of one class counts only the mail of that class.
        overridden = {
            (one.destination, one.mail_class) for one in restraints.overrides.values() if not one.source
        }
        troubled = ailing | {name for name, _ in overridden}

        # There may be very many names, so the details are worked out only for those on the page.
        lanes, queued = defaultdict[str, list[Lane]](list), defaultdict[str, int](int)
        paused, overlapping = defaultdict[str, Counter[Override]](Counter), set[str]()
        full: dict[Key, float] = {}
        source_waits = defaultdict[str, dict[Key, Wait]](dict)
        may_wait = self._settings().sources or any(one.budget.quotas for one in restraints.limits.values())
        async for lane in _lanes(view):
            site, mail_class = self._site_of(view, lane) or lane.key.domain, lane.key.mail_class
            others = self._names(view, lane) & troubled
            others.discard(site)
            if others:
                others = {
                    name for name in others if name in ailing or overridden & {(name, ""), (name, mail_class)}
                }
                overlapping |= others
            for name in (site, *others):
                lanes[name].append(lane)
                queued[name] += lane.count
            for wait in self._waits_of(view, lane)[:1] if others else ():
                if wait.why is Why.PAUSED and wait.key.destination != site and not wait.key.source:
                    paused[site][restraints.overrides[wait.key]] += lane.count
            for wait in self._waits_of(view, lane) if may_wait else ():
                if wait.why is Why.WARMING or (wait.key.source and wait.key.destination == EVERYWHERE):
                    source_waits[site][wait.key] = wait
                elif wait.why is Why.OVER_QUOTA:
                    full[wait.key] = wait.until
        troubled.update(source_waits, (key.destination for key in full))

        sites = {key.destination for key in self._crew.sites}
        routes = (route_site(route.name) for route in self._settings().routes if route.hosts)
        listed = (troubled if troubled_only else {*troubled, *queued, *sites, *routes}) - {NOWHERE}
        if search:
            blamed = {block.key.destination for block in blocks if search in (block.key.traits.domain or "")}
            listed = {
                name
                for name in listed
                if search in name.lower()
                or name in blamed
                or any(search in one.key.domain for one in lanes[name])
            }
        first = heapq.nsmallest(
            start + limit, ((name not in troubled, -queued[name], name) for name in listed)
        )
        views = {name: _counted(name, lanes[name], restraints) for _, _, name in first[start:]}
        for name, shown in views.items():
            shown.overlaps, shown.paused_elsewhere = name in overlapping, paused[name]
            shown.slow = [one for one in slow if one.site == name]
            shown.source_waits = list(source_waits[name].values())
        for block in blocks:
            if block.key.destination in views:
                views[block.key.destination].blocks.append(block)
        self._fill_in(views, restraints, full, now)
        return list(views.values()), len(listed)

    def _fill_in(
        self, views: dict[str, DestinationView], restraints: Restraints, full: dict[Key, float], now: float
    ) -> None:
        for override in restraints.overrides.values():
            if not override.source and (shown := views.get(override.destination)):
                shown.overrides.append(override)
        for site in self._crew.sites.values():
            if shown := views.get(site.key.destination):
                shown.connections += len(site.workers)
                shown.most_connections += site.most_connections
        for key, limit in restraints.limits.items():
            if key.kind is not Kind.LIMIT and limit.cap.rates and (shown := views.get(key.destination)):
                for quota in limit.budget.quotas:
                    used = quota.rate.count - quota.room(now)
                    is_full = used and full.get(key) == quota.frees_at()
                    shown.quotas.append(QuotaUse(str(quota.rate), used, full[key] if is_full else 0.0))

    async def _view(self, lanes: Iterable[str] | None) -> View:
        return await self._partition().view(lanes) or self._own

    async def _lanes_for(self, view: View, destination: str, mail_class: str) -> AsyncIterator[Lane]:
        async for lane in _lanes(view):
            if mail_class in ("", lane.key.mail_class) and destination in self._names(view, lane):
                yield lane

    def _slow_by_job(self) -> list[tuple[list[Recipient], SlowConnection]]:
        return [
            (job.claimed or [], SlowConnection(stall, job.placement.target.site, job.placement.address))
            for worker in self._crew.stalled
            if (job := worker.job) and (stall := worker.session.stall)
        ]

    # One lane.

    def _choices(self, view: View, lane: Lane) -> tuple[Placement, ...]:
        """A lane with no due mail may not have been routed, and nothing is looked up here."""
        if lane.choices or lane.outages:
            return lane.choices
        router = self._router()
        target = router.without_dns(lane.key)
        if target is None or target.mx_unknown:
            target = view.targets.get(lane.name) or router.known_target(lane.key) or target
        return choices(lane.key, target, self._settings(), router) if target else ()

    def _site_of(self, view: View, lane: Lane) -> str:
        site = lane.site_name or next((one.target.site for one in self._choices(view, lane)), "")
        return "" if site == NOWHERE else site

    def _names(self, view: View, lane: Lane) -> set[str]:
        """Those by which an operator can pause the lane's mail."""
        names = {EVERYWHERE, lane.key.domain, lane.site_name}
        for key in lane.outages:
            names.add(key.destination)
        for placement in self._choices(view, lane)[:1]:
            names.update(placement.target.names)
        return names

    def _waits_of(self, view: View, lane: Lane) -> tuple[Wait, ...]:
        answer = view.restraints.why_waiting(lane, self._choices(view, lane), self._clock.now())
        return () if isinstance(answer, Placement) else answer

    def _wait_of(self, view: View, lane: Lane) -> Wait | None:
        """Of a lane that may send, this gives the block whose probe or next turn it would be."""
        if waits := self._waits_of(view, lane):
            return waits[0]._replace(until=min(_expected(wait, lane, self._clock.now()) for wait in waits))
        answer = view.restraints.why_waiting(lane, self._choices(view, lane), now := self._clock.now())
        for block in shown_blocks(
            view.restraints.blocks_at(lane, answer if isinstance(answer, Placement) else None), now
        ):
            return Wait(why_of(block, now), block.key, now, block)
        return None

    def _blocks_on(self, view: View, lane: Lane) -> list[Block]:
        restraints = view.restraints
        if not (restraints.blocks.outages or restraints.blocks.blame):
            return []
        found = [
            block for one in self._choices(view, lane) or (None,) for block in restraints.blocks_at(lane, one)
        ]
        return shown_blocks({block.key: block for block in found}.values(), self._clock.now())


def shown_blocks(blocks: Iterable[Block], now: float) -> list[Block]:
    """Those that hold any mail back."""
    return [block for block in blocks if block.closed or block.rate(now)]


def _counted(name: str, lanes: Iterable[Lane], restraints: Restraints) -> DestinationView:
    classes, domains = Counter[str](), Counter[str]()
    hindered = Counter[Hindrance]()
    for lane in lanes:
        classes[lane.key.mail_class] += lane.count
        domains[lane.key.domain] += lane.count
        if hindrance := restraints.hindrance(lane.key):
            hindered[hindrance] += lane.count
    busiest = [domain for domain, count in domains.most_common(_DOMAINS_SHOWN) if count]
    return DestinationView(name, dict(classes.most_common()), hindered=hindered, domains=busiest)


def _expected(wait: Wait, lane: Lane, now: float) -> float:
    """A wait for a transaction in flight has no time, but ends soon."""
    if wait.block:
        return min(wait.until, max(now, wait.block.expected_at(now, urgent=lane.is_urgent)))
    return now if wait.why is Why.LIMITED else wait.until


async def _lanes(view: View) -> AsyncIterator[Lane]:
    """Those that have mail. There may be very many, so mail gets a turn now and then."""
    for number, lane in enumerate(list(view.lanes.values()), 1):
        if lane.count:
            yield lane
        if number % _LANES_A_TURN == 0:
            await asyncio.sleep(0)

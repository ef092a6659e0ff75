"""The list of destinations, with how much mail each has and what holds it back."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, NOWHERE, Key, Kind, route_site
from relay.core.pacing.blocks import Block
from relay.scheduler.crew import Crew
from relay.scheduler.inspection import shown_blocks
from relay.scheduler.lane import Lane
from relay.scheduler.overrides import Override
from relay.scheduler.overview import Overview, SlowConnection
from relay.scheduler.restraints import Restraints
from relay.scheduler.waits import Wait, Why
from relay.users.users import Hindrance

_DOMAINS_SHOWN: Final = 5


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


class DestinationList:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, overview: Overview, crew: Crew
    ) -> None:
        self._settings, self._clock, self._overview, self._crew = settings, clock, overview, crew

    async def page(
        self, search: str, start: int, limit: int, *, troubled_only: bool
    ) -> tuple[list[DestinationView], int]:
        """A page, troubled ones first and then by depth, and how many there are in all."""
        view, now = await self._overview.inspection(), self._clock.now()
        restraints = view.restraints
        blocks, slow = shown_blocks(restraints.blocks, now), self._overview.slow_connections()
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
        async for lane in view.with_mail():
            site, mail_class = view.site_of(lane) or lane.key.domain, lane.key.mail_class
            others = view.names(lane) & troubled
            others.discard(site)
            if others:
                others = {
                    name for name in others if name in ailing or overridden & {(name, ""), (name, mail_class)}
                }
                overlapping |= others
            for name in (site, *others):
                lanes[name].append(lane)
                queued[name] += lane.count
            for wait in view.waits_of(lane)[:1] if others else ():
                if wait.why is Why.PAUSED and wait.key.destination != site and not wait.key.source:
                    paused[site][restraints.overrides[wait.key]] += lane.count
            for wait in view.waits_of(lane) if may_wait else ():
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

"""The ways out that a lane can take, each with the caps that apply to it. Nothing here keeps any state."""

from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from relay.config.settings import Caps, Settings, Source
from relay.core.keys import NOWHERE, Key, Kind, LaneKey, route_named_by
from relay.core.model import Cause, Stage
from relay.core.pacing.weights import in_order
from relay.core.units import Rate
from relay.delivery.target import Router, Target, ip_version, routes_of


class SiteCaps(msgspec.Struct, frozen=True, gc=False):
    connections: int
    messages_per_connection: int
    recipients_per_message: int
    max_queued: int
    backoff: tuple[float, ...]
    rate: tuple[Rate, ...]


class Cap(NamedTuple):
    """Rates, quotas and a number of transactions at once, which all mail under one key shares."""

    key: Key
    rates: tuple[Rate, ...]
    connections: int = 0  # No bound.


class Placement(msgspec.Struct, frozen=True, gc=False):
    """A target, and the address of ours to reach it from."""

    target: Target
    source: Source | None
    site: Key
    hosts: Key
    domain: Key
    caps: SiteCaps  # The site's, narrowed by the domain's.
    limits: tuple[Cap, ...]
    warm_up: tuple[int, ...] = ()  # The source's steps. A route's hosts do not judge us by our address.

    @property
    def address(self) -> str:
        return self.hosts.source


def caps_of(settings: Settings, site: str) -> SiteCaps:
    own: Caps | None = settings.destinations.get(site)
    if (name := route_named_by(site)) is not None:
        own = next((route for route in settings.routes if route.name == name), None)
    usual = settings.destinations["*"]
    if own is None:
        own = usual

    def cap(name: str) -> Any:
        return getattr(usual, name) if (value := getattr(own, name)) is None else value

    return SiteCaps(
        cap("connections"), cap("messages_per_connection"), cap("recipients_per_message"), cap("max_queued"),
        cap("backoff"), tuple(cap("rate") or ()),
    )  # fmt: skip


def choices(lane: LaneKey, target: Target, settings: Settings, router: Router) -> tuple[Placement, ...]:
    """The lane's own source address first, then the others, and then the same for each fallback route."""
    return tuple(
        _placement(lane, one, source, settings)
        for one in _targets(lane, target, settings, router)
        for source in _sources(lane, one, settings)
    )


def _targets(lane: LaneKey, found: Target, settings: Settings, router: Router) -> list[Target]:
    """One for each of the lane's routes. Until the domain is looked up, they end before the first by MX."""
    routes = routes_of(settings, lane)
    if not routes or (found.outcome and found.outcome.stage is Stage.LOCAL):
        return [found]
    if found.mx_unknown:
        before_mx = takewhile(lambda route: not route.mx, routes)
        return [router.through(route, lane.domain, mx_unknown=True) for route in before_mx]
    # A domain that only a route's hosts know must not fail by MX while those are down. If DNS gave no
    # answer, MX stays a choice, so that the look-up is tried again.
    is_unusable = found.outcome is not None and found.outcome.cause is not Cause.DNS
    return [
        msgspec.structs.replace(found, pool=route)
        if route.mx
        else router.through(route, lane.domain, found.expires)
        for route in routes
        if not (route.mx and is_unusable and route is not routes[0])
    ]


def _sources(lane: LaneKey, target: Target, settings: Settings) -> list[Source | None]:
    allowed = target.any_route.sources if target.any_route else ()
    sources = [source for source in settings.sources if not allowed or source.address in allowed]
    if not sources or target.outcome:
        return [None]
    # If none of them can reach the hosts, an attempt must find that out and report it.
    sources = [one for one in sources if ip_version(one.address) in target.ip_versions] or sources
    order = [sources[n] for n in in_order([one.weight for one in sources], lane.slot, lane.domain)]
    return [*sorted(order, key=lambda one: one.address != lane.source)]


def _placement(lane: LaneKey, target: Target, source: Source | None, settings: Settings) -> Placement:
    address = str(source.address) if source else ""
    # A route is an account, whose limits do not depend on our address.
    site = Key(Kind.SITE, target.site, "" if target.route else address)
    caps, limits = caps_of(settings, target.site), []
    if target.site != NOWHERE:
        if caps.rate:
            limits.append(Cap(site, caps.rate))
        if own := settings.destinations.get(lane.domain):
            narrowed = {
                name: min(getattr(caps, name), getattr(own, name) or getattr(caps, name))
                for name in ("messages_per_connection", "recipients_per_message")
            }
            caps = msgspec.structs.replace(caps, backoff=own.backoff or caps.backoff, **narrowed)
            if own.rate or own.connections:
                limits.append(
                    Cap(Key(Kind.DOMAIN_CAP, lane.domain), tuple(own.rate or ()), own.connections or 0)
                )
    warm_up = source.warm_up if source and not target.route else ()
    hosts, domain = Key(Kind.HOSTS, target.reach, address), Key(Kind.DOMAIN, lane.domain)
    return Placement(target, source, site, hosts, domain, caps, tuple(limits), warm_up)

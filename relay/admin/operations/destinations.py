"""Destinations: how each is doing, and an operator's pauses and limits."""

import contextlib
import ipaddress
from collections.abc import Callable
from typing import Final

from relay.admin.operations.narrative import awaited, kind_of
from relay.admin.operations.problems import invalid, parsed, whole_number
from relay.admin.operations.requests import Limit, ListDestinations, Pause, Resume
from relay.admin.operations.restraints import all_lifted, chosen, end_of, known_class, of_block, of_override
from relay.admin.operations.results import (
    Destination,
    Destinations,
    HeldSender,
    Overridden,
    PausedElsewhere,
    Quota,
    Restraint,
    Resumed,
    time_or_none,
)
from relay.clock import Clock
from relay.config.errors import nearest
from relay.config.settings import Settings
from relay.core.address import parse_domain, with_a_labels
from relay.core.keys import route_named_by, route_site
from relay.core.units import Rate, format_time
from relay.delivery.dns.resolver import DnsTrouble
from relay.delivery.target import Router
from relay.log import log
from relay.scheduler.controls import Controls
from relay.scheduler.destination_list import DestinationList, DestinationView
from relay.scheduler.overrides import Override
from relay.scheduler.overview import Overview
from relay.scheduler.waits import Wait, Why

_WORST_FIRST: Final = ("paused", "down", "over_quota", "warming", "limited", "slowed", "stalled")
_MOST_RESTRAINTS: Final = 50
_MOST_SENDERS: Final = 5


class DestinationOperations:
    def __init__(
        self,
        settings: Callable[[], Settings],
        router: Callable[[], Router],
        clock: Clock,
        controls: Controls,
        overview: Overview,
        listing: DestinationList,
    ) -> None:
        self._settings, self._router, self._clock = settings, router, clock
        self._controls, self._overview, self._listing = controls, overview, listing

    async def list(self, request: ListDestinations) -> Destinations:
        start = whole_number(request.cursor, "cursor")
        views, total = await self._listing.page(
            with_a_labels(request.search.rpartition("@")[2]).lower(),
            start,
            request.limit,
            troubled_only=request.troubled,
        )
        cursor = str(start + len(views)) if start + len(views) < total else None
        now = self._clock.now()
        return Destinations([await self._shown(view, now) for view in views], total, cursor, format_time(now))

    async def pause(self, request: Pause) -> Overridden:
        mail_class = known_class(request.mail_class, self._settings())
        destination = await self._known(request.destination)
        pause = Override(
            destination,
            mail_class,
            until=end_of(request.duration, self._clock.now()),
            fallback=request.fallback,
        )
        return await self._apply(pause, dry_run=request.dry_run)

    async def limit(self, request: Limit) -> Overridden:
        rate, destination = parsed(Rate, request.rate, "rate"), await self._known(request.destination)
        limit = Override(destination, rate=str(rate), until=end_of(request.duration, self._clock.now()))
        return await self._apply(limit, dry_run=request.dry_run)

    async def resume(self, request: Resume) -> Resumed:
        # An override may outlive the route that it is about, so the name need not be known.
        destination = self._named(request.destination)
        now = self._clock.now()
        ended = await self._controls.resume(
            destination,
            request.mail_class,
            chosen(request.only, request.id),
        )
        lifted = all_lifted(ended, now)
        log.info("operator.resume", destination=destination, ended=len(lifted))
        remaining = sorted({one.source or one.destination for one in await self._overview.overrides()})
        return Resumed(destination, len(lifted), lifted, remaining)

    async def _set(self, override: Override) -> None:
        await self._controls.set_override(override)
        destination, until = override.destination, time_or_none(override.until)
        action = "operator.limit" if override.rate else "operator.pause"
        log.info(
            action, destination=destination, mail_class=override.mail_class, rate=override.rate, until=until
        )

    async def _apply(self, override: Override, *, dry_run: bool) -> Overridden:
        earlier = [one for one in await self._overview.overrides() if one.key == override.key]
        if not dry_run:
            await self._set(override)
        queued = await self._overview.queued_for(override.destination, override.mail_class)
        return Overridden(
            override.destination,
            time_or_none(override.until),
            queued,
            await self._fallback_of(override),
            of_override(earlier[0], await self._fallback_of(earlier[0])) if earlier else None,
        )

    async def _fallback_of(self, override: Override) -> str:
        if override.rate or not override.fallback:
            return ""
        return await self._overview.fallback_of(override.destination, override.mail_class)

    async def _shown(self, view: DestinationView, now: float) -> Destination:
        overrides = [of_override(one, await self._fallback_of(one)) for one in view.overrides]
        return _shown(view, overrides, now)

    def _named(self, text: str) -> str:
        text = text.strip()
        if text in self._router().routes:
            return route_site(text)
        if text == "*" or text.startswith("route:"):
            return text
        if text.lower().startswith("mx:") and text.isprintable() and " " not in text:
            return text.lower()
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(text)
            raise invalid(
                f"destination: {text} is an IP address, and mail is paused by where it goes."
                ' Name a domain, a site as `destinations list` shows it, or "*".'
                " For an address of ours, use `relay sources`"
            )
        return parsed(parse_domain, text.removeprefix("@").removesuffix("."), "destination").lower()

    async def _known(self, text: str) -> str:
        """A mistyped name would stop nothing, while the operator believes that it does."""
        name, settings = self._named(text), self._settings()
        routes = self._router().routes
        if name == "*" or name in settings.destinations or await self._overview.queued_for(name):
            return name
        if (route := route_named_by(name)) is not None or not set(name) & set(".:"):
            if (route := route or name) not in routes:
                raise invalid(
                    f"destination: {route[:80]!r} is no domain and no route; {nearest(route, routes)}"
                )
        elif name.startswith("mx:") and "*" in name:
            sites = [site for site in settings.destinations if site.startswith("mx:")]
            raise invalid(f"destination: the settings have no site {name[:80]!r}; {nearest(name, sites)}")
        elif site := await self._site_of_host(name.removeprefix("mx:"), name):
            raise invalid(
                f"destination: {name[:80]!r} names a mail server, so no mail is addressed to it; use {site!r}"
            )
        return name

    async def _site_of_host(self, host: str, given: str) -> str | None:
        """The name to use instead, if this is the name of a host that takes no mail of its own."""
        router = self._router()
        sites = [
            route_site(name)
            for name, route in router.routes.items()
            if host in (one.endpoint.host for one in route.hosts)
        ]
        sites += await self._overview.sites_with_host(host)
        sites += [
            site
            for site in self._settings().destinations
            if site.startswith("mx:") and router.speaks_for(site, host)
        ]
        if not sites or given in sites:
            return None
        try:  # A domain may be its own mail server, or have a name that a provider's pattern covers.
            found = None if given != host else await router.resolver.mail_hosts(host)
        except DnsTrouble:
            found = None
        is_domain = found and found.hosts and (not found.implicit or host in await self._overview.domains())
        return None if is_domain else sites[0]


def _of_source(wait: Wait) -> Restraint:
    """Why the destination's mail cannot leave from one of our addresses."""
    source, until = wait.key.source, time_or_none(wait.until)
    if wait.why is Why.ABSENT:
        return Restraint(kind="down", source=source, cause="local", reply="No running relay has the address")
    kind: Final = "warming" if wait.why is Why.WARMING else kind_of(wait.why, None)
    return Restraint(kind=kind, source=source, mail_class=wait.key.mail_class, until=until)


def _state(view: DestinationView, restraints: list[Restraint]) -> str:
    if restraints:
        return restraints[0].kind
    if view.paused_elsewhere:
        return "paused"
    return "senders_held" if 0 < view.hindered.total() == sum(view.classes.values()) else "ok"


def _shown(view: DestinationView, overrides: list[Restraint], now: float) -> Destination:
    restraints = [*overrides, *(of_block(block, now) for block in view.blocks)]
    restraints += map(_of_source, view.source_waits)
    restraints += [
        Restraint(kind="over_quota", rate=quota.rate, until=format_time(quota.full_until))
        for quota in view.quotas
        if quota.full_until
    ]
    longest = {
        (slow.stall.host, slow.stall.stage): slow
        for slow in sorted(view.slow, key=lambda slow: -slow.stall.since)
    }
    restraints += [
        Restraint(
            kind="stalled",
            source=slow.source,
            since=format_time(slow.stall.since),
            reply=f"Waited {awaited(slow, now)}",
        )
        for slow in longest.values()
    ]
    restraints.sort(key=lambda one: _WORST_FIRST.index(one.kind))
    pace = sum(block.rate(now) for block in view.blocks)
    return Destination(
        destination=view.name,
        state=_state(view, restraints),
        queued=sum(view.classes.values()),
        classes=view.classes,
        overlaps=view.overlaps,
        paused_elsewhere=[
            PausedElsewhere(pause.destination, pause.mail_class, count)
            for pause, count in view.paused_elsewhere.items()
        ],
        held_senders=[HeldSender(*one, count) for one, count in view.hindered.most_common(_MOST_SENDERS)],
        domains=view.domains,
        connections=view.connections,
        most_connections=view.most_connections or None,
        learned_rate=round(pace, 3) or None,
        quotas=[Quota(quota.rate, quota.used) for quota in view.quotas],
        reply=next((one.reply for one in restraints if one.reply), ""),
        restraints=restraints[:_MOST_RESTRAINTS],
    )

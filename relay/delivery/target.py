"""Where a lane's mail goes, and under what TLS policy."""

import asyncio
from typing import Final, Literal

import msgspec

from relay.caching import Recent
from relay.config.settings import Route, Settings, TlsLevel
from relay.config.values import Patterns
from relay.core.hosts import MxHost, before_ourselves
from relay.core.keys import NOWHERE, LaneKey, hosts_site, route_site
from relay.core.model import NEVER, Cause, Outcome, Scope, Stage, Verdict
from relay.core.verdict import trouble
from relay.delivery.dns.resolver import DnsTrouble, MailHosts, Resolver
from relay.delivery.tls.mta_sts import MtaSts

_STRICTNESS: Final = ("off", "opportunistic", "required", "verified")
_POLICY_REVIEW: Final = 300.0
_APART_FOR: Final = 3600.0
_HOSTS_ASKED: Final = 10

IpVersion = Literal[4, 6]
_BOTH: Final[tuple[IpVersion, ...]] = (4, 6)


class Target(msgspec.Struct, frozen=True):
    domain: str
    site: str = NOWHERE  # "route:NAME", an "mx:" pattern from the settings, or the same as `reach`.
    reach: str = ""  # Names the exact set of hosts.
    hosts: tuple[MxHost, ...] = ()
    route: Route | None = None  # One with fixed hosts. None for all mail by MX.
    tls: TlsLevel = "opportunistic"
    secure: bool = False  # The MX answer was validated, so DANE applies.
    canonical: str = ""
    expires: float = NEVER
    outcome: Outcome | None = None
    pool: Route | None = None  # The route with `mx = true` that chose this way. Then `route` is None.
    ip_versions: tuple[IpVersion, ...] = _BOTH  # Those that its hosts may have addresses in.
    mx_unknown: bool = False  # Its route falls back to MX, for which the domain has yet to be looked up.

    @property
    def any_route(self) -> Route | None:
        """The route, of either kind, that picks the source addresses and edits the message."""
        return self.route or self.pool

    @property
    def names(self) -> tuple[str, ...]:
        """Those by which an operator can pause or limit the mail that goes this way."""
        return self.site, self.reach, *([route_site(self.pool.name)] if self.pool else ())

    @property
    def connection_key(self) -> tuple[object, ...]:
        return self.reach, self.hosts, self.route, self.tls, self.secure


def no_mail_taken(domain: str, found: MailHosts) -> Outcome:
    if found.missing == "null_mx":  # RFC 7505 §4.1
        words = f"{domain} says that it takes no mail (null MX)"
        return trouble(Stage.DNS, Cause.BAD_DOMAIN, "5.1.10", words, verdict=Verdict.FAIL)
    words = f"The domain {domain} does not exist, or has no mail server"
    return trouble(Stage.DNS, Cause.BAD_DOMAIN, "5.1.2", words, verdict=Verdict.DOUBT)


def loop_to_ourselves(domain: str) -> Outcome:
    words = f"The mail server of {domain} is this relay itself; the domain needs another MX, or a route"
    return trouble(Stage.DNS, Cause.BAD_DOMAIN, "5.4.6", words, verdict=Verdict.DOUBT)


def ip_version(address: str) -> IpVersion:
    return 6 if ":" in address else 4


def _stricter(one: TlsLevel, other: TlsLevel) -> TlsLevel:
    return max(one, other, key=_STRICTNESS.index)


def route_for(
    settings: Settings, domain: str, mail_class: str | None, sender_domain: str, user: str
) -> Route | None:
    """While the class is not yet known, any class matches."""
    for route in settings.routes:
        if (
            (route.recipient_domains is None or domain in route.recipient_domains)
            and (route.sender_domains is None or sender_domain in route.sender_domains)
            and (route.users is None or (user and user in route.users))
            and (route.classes is None or mail_class is None or mail_class in route.classes)
        ):
            return route
    return None


def routes_of(settings: Settings, lane: LaneKey) -> list[Route]:
    """The lane's route, and then each one's fallback. Empty if no route takes its mail."""
    routes: list[Route] = []
    route = route_for(settings, lane.domain, lane.mail_class, lane.sender_domain, lane.user)
    while route and all(route is not one for one in routes):
        routes.append(route)
        route = next((one for one in settings.routes if one.name == routes[-1].fallback), None)
    return routes


class Router:
    """Made afresh for each version of the settings."""

    def __init__(self, settings: Settings, resolver: Resolver, sts: MtaSts) -> None:
        self._settings = settings
        self.resolver = resolver
        self._sts = sts
        self.routes = {route.name: route for route in settings.routes}
        self.our_names: set[str] = {
            settings.hostname,
            *(source.hostname or settings.hostname for source in settings.sources),
        }
        self._has_both_versions = len({ip_version(source.address) for source in settings.sources}) > 1
        # The longest pattern is the most specific.
        names = sorted(
            (name for name in settings.destinations if name.startswith("mx:")), key=len, reverse=True
        )
        self._site_patterns = {name: Patterns([name[3:]]) for name in names}
        self._any_site_pattern = Patterns(name[3:] for name in names)
        self._apart_until = Recent[str, float](10_000)
        only_to = settings.delivery.only_to
        self._open_domains = (
            None if only_to is None else Patterns(p.rpartition("@")[2] for p in only_to.patterns)
        )

    def route_for(self, domain: str, mail_class: str | None, sender_domain: str, user: str) -> Route | None:
        return route_for(self._settings, domain, mail_class, sender_domain, user)

    def may_go_to_hosts(self, domain: str, sender_domain: str, user: str) -> bool:
        """Whether mail of some class would take a route with fixed hosts, which may know any domain."""
        first = self.route_for(domain, None, sender_domain, user)
        if first is None or first.hosts:
            return first is not None
        routes = (self.route_for(domain, name, sender_domain, user) for name in self._settings.classes)
        return any(route and route.hosts for route in routes)

    def without_dns(self, lane: LaneKey) -> Target | None:
        """The lane's first way out, unless that is by MX."""
        if self._open_domains is not None and lane.domain not in self._open_domains:
            words = "The address is outside delivery.only_to"  # Each row is checked again, and captured.
            return Target(lane.domain, outcome=trouble(Stage.LOCAL, Cause.LOCAL, "4.7.1", words))
        routes = routes_of(self._settings, lane)
        if not routes or routes[0].mx:
            return None
        return self.through(routes[0], lane.domain, mx_unknown=any(one.mx for one in routes))

    def through(
        self, route: Route, domain: str, expires: float = NEVER, *, mx_unknown: bool = False
    ) -> Target:
        tls = route.tls or _stricter(route.tls_level, self._tls_for(domain, "*"))
        if (own := self._settings.destinations.get(domain)) and own.tls:  # No route weakens that.
            tls = _stricter(tls, own.tls)
        site = route_site(route.name)
        return Target(domain, site, site, route=route, tls=tls, expires=expires, mx_unknown=mx_unknown)

    async def by_mx(self, domain: str, now: float, *, fresh: bool) -> Target:
        try:
            found = await self.resolver.mail_hosts(domain, fresh=fresh)
        except DnsTrouble as error:
            failure = trouble(Stage.DNS, Cause.DNS, "4.4.3", f"DNS failed: {error}", scope=Scope.DOMAIN)
            return Target(domain, expires=now, outcome=failure)
        if not found.hosts:
            return Target(domain, expires=found.expires, outcome=no_mail_taken(domain, found))
        hosts = before_ourselves(found.hosts, self.our_names)
        if not hosts:
            return Target(domain, expires=found.expires, outcome=loop_to_ourselves(domain))
        site = self.site_of(found)
        tls = self._tls_for(domain, site)
        if (
            tls != "off"
            and self._settings.delivery.mta_sts
            and (policy := await self._sts.policy(domain, fresh=fresh))
        ):
            tls, hosts = "verified", tuple(host for host in hosts if policy.allows(host[1]))
            if not hosts:
                words = f"None of the MX hosts of {domain} is listed in its MTA-STS policy"
                return Target(
                    domain,
                    expires=now,
                    outcome=trouble(Stage.TLS, Cause.TLS, "4.7.5", words, scope=Scope.DOMAIN),
                )
        if now < self._apart_until.get(domain, 0.0):
            site = _name_of(found.hosts)
        expires = min(found.expires, now + _POLICY_REVIEW)
        versions = await self._ip_versions_of(hosts) if self._has_both_versions else _BOTH
        return Target(
            domain, site, _name_of(hosts), hosts, None, tls, found.secure, found.canonical, expires,
            ip_versions=versions,
        )  # fmt: skip

    async def _ip_versions_of(self, hosts: tuple[MxHost, ...]) -> tuple[IpVersion, ...]:
        """Most sites have no IPv6. Finding that out by an attempt would defer mail and report an outage."""

        async def may_have(host: str, version: IpVersion) -> bool:
            try:
                return bool((await self.resolver.addresses(host, version)).addresses)
            except DnsTrouble:
                return True

        asked = [(host, version) for _, host in hosts[:_HOSTS_ASKED] for version in _BOTH]
        answers = await asyncio.gather(*(may_have(*question) for question in asked))
        return tuple({version for (_, version), has in zip(asked, answers, strict=True) if has})

    def known_target(self, lane: LaneKey) -> Target | None:
        """Where the lane's mail would go, as far as is known without a look-up. Do not send by it."""
        target = self.without_dns(lane)
        if target and not target.mx_unknown:
            return target
        found = self.resolver.cached_mail_hosts(lane.domain)
        return (
            Target(lane.domain, self.site_of(found), _name_of(found.hosts)) if found and found.hosts else None
        )

    def speaks_for(self, site: str, host: str) -> bool:
        """Anyone can list a provider's name beside their own MX, so a site may lead to hosts not its own."""
        pattern = self._site_patterns.get(site)
        return pattern is None or not host or host in pattern

    def set_apart(self, domain: str, now: float) -> None:
        """For a while the domain is a site of its own, so that it cannot tie up a provider's connections."""
        self._apart_until.put(domain, now + _APART_FOR)

    def site_of(self, found: MailHosts) -> str:
        best = found.hosts[0][1]
        if best in self._any_site_pattern:
            return next(name for name, pattern in self._site_patterns.items() if best in pattern)
        return _name_of(found.hosts)

    def _tls_for(self, domain: str, site: str) -> TlsLevel:
        for name in (domain, site, "*"):
            if (destination := self._settings.destinations.get(name)) and destination.tls:
                return destination.tls
        return "opportunistic"


def _name_of(hosts: tuple[MxHost, ...]) -> str:
    return hosts_site(name for _, name in hosts)

"""Which checks a set-up calls for."""

import asyncio
from collections.abc import Awaitable, Sequence
from random import Random
from typing import Final

from msgspec.structs import replace

from relay.admin.doctor import files, hearing_back, names, reach, records
from relay.admin.doctor.finding import Check, Finding
from relay.admin.doctor.saved_tokens import SavedTokens
from relay.clock import Clock
from relay.config.errors import SettingsError
from relay.config.settings import Route, Settings, Source
from relay.config.values import Duration
from relay.core.address import domain_of
from relay.delivery.connector import Connector
from relay.delivery.dns.resolver import Resolver

_BY_ROUTE: Final = "A route takes all mail, so receivers never hear from this machine."


class _NoPolicies:
    """A connector needs a place for MTA-STS policies, though the checks fetch none."""

    async def load(self, domain: str) -> bytes | None:
        return None

    async def save(self, domain: str, policy: bytes, expires: float) -> None:
        pass


async def examine(
    settings: Settings, clock: Clock, *, senders: Sequence[str] = (), to: Sequence[str] = ()
) -> list[Finding]:
    """`senders` are sender domains that the settings do not name; port 25 is tried at the domains in `to`."""
    domains = list(dict.fromkeys([*senders, *_sender_domains(settings)]))
    resolver = Resolver(settings.dns, clock)
    try:
        findings = [await names.resolver_works(settings, resolver, [*domains, *to])]
        if findings[0].result == "fault":
            findings.append(Check("dns", "").skipped("Without a resolver, no record can be checked."))
        else:
            findings += await _published(settings, resolver, domains)
            findings += await hearing_back.public_url(settings, resolver)
    finally:
        resolver.close()
    findings += [names.source_is_ours(str(source.address)) for source in settings.sources]
    findings += hearing_back.webhooks(settings)
    findings += hearing_back.bulk_rules(settings, all_routed=_is_routed(settings))
    findings += await _connections(settings, clock, domains, to)
    return [*findings, *files.certificates(settings, clock.now()), *files.data_folder(settings)]


def _sender_domains(settings: Settings) -> list[str]:
    domains = [str(key.domain) for key in settings.dkim]
    domains += [domain_of(route.rewrite_from) for route in settings.routes if route.rewrite_from]
    for patterns in (
        *(user.sender_domains for user in settings.users.values()),
        *(route.sender_domains for route in settings.routes),
    ):
        domains += [name for name in (patterns.patterns if patterns else ()) if not set(name) & set("*?")]
    return domains


def _takes_all(route: Route, sender_domain: str = "*") -> bool:
    """All mail, or all from one domain."""
    return (
        route.users is None
        and (route.sender_domains is None or sender_domain in route.sender_domains)
        and all(one is None or "*" in one.patterns for one in (route.recipient_domains, route.classes))
    )


def _is_routed(settings: Settings, sender_domain: str = "*") -> bool:
    """Whether none of this mail goes by MX, not even as a fallback."""
    by_mx = any(route.mx for route in settings.routes)
    return not by_mx and any(_takes_all(route, sender_domain) for route in settings.routes)


async def _published(settings: Settings, resolver: Resolver, domains: Sequence[str]) -> list[Finding]:
    findings, addresses = list[Finding](), list[str]()
    ours = [(str(one.hostname or settings.hostname), str(one.address)) for one in settings.sources]
    if _is_routed(settings):
        findings.append(Check("hostname", str(settings.hostname)).skipped(_BY_ROUTE))
    else:
        for name, source in ours or [(str(settings.hostname), "")]:
            found, seen_as = await names.identity(resolver, name, source or None)
            findings += found
            addresses += [address for address in seen_as if address not in addresses]

    feedback_domain = str(settings.feedback.domain or "")
    checks: list[Awaitable[Finding]] = [
        records.spf(resolver, domain, () if _is_routed(settings, domain) else addresses)
        for domain in ([feedback_domain] if feedback_domain else domains)  # SPF is about the return path.
    ]
    checks += [records.dkim(resolver, key) for key in settings.dkim]
    checks += [records.dmarc(resolver, domain) for domain in domains]
    if feedback_domain:
        our_names = [str(settings.hostname), *(name for name, _ in ours)]
        checks.append(names.feedback_mx(resolver, feedback_domain, our_names))
    findings += await asyncio.gather(*checks)
    for domain in domains:
        signed = any(f".{domain}".endswith(f".{key.domain}") for key in settings.dkim)
        if not (signed or _is_routed(settings, domain)):
            findings.append(records.unsigned(domain))
    if not domains:
        findings.append(
            Check("senders", "").skipped(
                "The settings name no sender domain to check for SPF, DKIM and DMARC.",
                "Name one with --from.",
            )
        )
    return findings


async def _connections(
    settings: Settings, clock: Clock, domains: Sequence[str], to: Sequence[str]
) -> list[Finding]:
    timeouts = settings.delivery.timeouts
    shorter = {
        step: Duration(min(getattr(timeouts, step), reach.PATIENCE))
        for step in ("connect", "greeting", "command")
    }
    delivery = replace(settings.delivery, timeouts=replace(timeouts, **shorter), mta_sts=False)
    try:
        connector = Connector(
            replace(settings, delivery=delivery),
            _NoPolicies(),
            SavedTokens(settings),
            clock,
            Random(),
            settings.data_dir,
        )
    except SettingsError as error:
        return [Check("delivery", "").fault(str(error), "Mend it; the relay does not start until then.")]

    def sources(only: Sequence[str] = ()) -> Sequence[Source | None]:
        return [source for source in settings.sources if not only or source.address in only] or [None]

    known_address = str(settings.postmaster or (f"postmaster@{domains[0]}" if domains else ""))
    own = [*domains, *([domain_of(known_address)] if settings.postmaster else [])]
    choices = [[domain] for domain in to] or ([] if _is_routed(settings) else [list(dict.fromkeys(own))])
    direct = [
        reach.port_25(connector, choice, delivery.port, source, clock.now())
        for choice in choices
        for source in sources()
    ]
    routed = [
        reach.route_host(connector, route, host, source, known_address)
        for route in settings.routes
        for host in route.hosts
        for source in sources(route.sources)
    ]
    try:
        by_mx, by_route = await asyncio.gather(asyncio.gather(*direct), asyncio.gather(*routed))
    finally:
        connector.close()
    return [
        *(by_mx or [Check("port_25", "").skipped(_BY_ROUTE)]),
        *(finding for findings in by_route for finding in findings),
    ]

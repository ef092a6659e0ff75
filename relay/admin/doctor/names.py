"""The resolver, and what the DNS says of the relay itself."""

import asyncio
import ipaddress
from collections.abc import Sequence
from contextlib import suppress

from relay.admin.doctor.finding import Check, Finding
from relay.config.settings import Settings
from relay.delivery.dns.queries import RESOLV_CONF, system_servers
from relay.delivery.dns.resolver import DnsTrouble, Resolver
from relay.delivery.sources import why_unusable


async def resolver_works(settings: Settings, resolver: Resolver, domains: Sequence[str]) -> Finding:
    servers = [server.endpoint for server in settings.dns.servers] or system_servers(RESOLV_CONF)
    check = Check("resolver", ", ".join(map(str, servers)))
    names = [settings.hostname, *domains]
    names += [name.rpartition(".")[2] for name in names]  # Nearly every top-level domain is signed.
    answers = await asyncio.gather(
        *(resolver.addresses(name, 4) for name in dict.fromkeys(names)), return_exceptions=True
    )
    found = [answer for answer in answers if not isinstance(answer, BaseException)]
    if not found:
        return check.fault(
            f"No look-up worked: {answers[0]}.", f"Name a recursive server in dns.servers or {RESOLV_CONF}."
        )
    if not settings.dns.trust_ad:
        return check.ok("It answers. DANE is off, as dns.trust_ad is false.")
    fix = "Run a validating resolver such as Unbound on this machine, and name it in dns.servers."
    if not any(answer.secure for answer in found):
        return check.warning("dns.trust_ad is set, but no answer was validated, so DANE never applies.", fix)
    if not all(ipaddress.ip_address(server.host).is_loopback for server in servers):  # RFC 7672 §2.1.1
        return check.warning("It validates, but its verdict crosses a network, where it can be forged.", fix)
    return check.ok("It answers, and validates DNSSEC.")


async def identity(resolver: Resolver, name: str, source: str | None) -> tuple[list[Finding], list[str]]:
    """Also gives the addresses that receivers see under this EHLO name, as far as the DNS tells."""
    check, addresses = Check("hostname", name), list[str]()

    async def forward() -> Finding:
        if "." not in name or name.endswith((".local", ".localdomain", ".localhost")):
            return check.fault(
                "It is not a public name, and receivers refuse those.",
                "Set hostname to a full name of yours, such as relay.example.com.",
            )
        addresses.extend(await _addresses_of(resolver, name))
        fix = f"Publish an A or AAAA record at {name} for the address that mail leaves from."
        if not addresses:
            return check.fault("It has no address.", fix)
        listed = ", ".join(addresses)
        if source and source not in addresses and not ipaddress.ip_address(source).is_global:
            return check.warning(
                f"It is at {listed}, which is right only if NAT turns {source} into that.", fix
            )
        if source:
            matches, addresses[:] = source in addresses, [source]
            if not matches:
                return check.fault(f"It is at {listed}, not at its source {source}.", fix)
        return check.ok(f"It is at {', '.join(addresses)}.")

    findings = [await check.by_dns(forward())]
    for address in addresses:
        reverse = Check("reverse_dns", address)
        findings.append(await reverse.by_dns(_reverse(reverse, resolver, name)))
    return findings, addresses


async def _reverse(check: Check, resolver: Resolver, name: str) -> Finding:
    address = check.subject
    fix = f"Have whoever provides {address} set its PTR record to {name}."
    pointers = await resolver.pointers(address)
    if not pointers:
        return check.fault("It has no PTR record, and the large providers refuse such senders.", fix)
    confirmed = [one for one in pointers[:10] if address in await _addresses_of(resolver, one)]
    if not confirmed:
        return check.fault(f"It points to {pointers[0]}, which does not lead back to it.", fix)
    if name not in confirmed:
        return check.warning(f"It points to {confirmed[0]}, but the relay calls itself {name}.", fix)
    return check.ok(f"It points to {name}, and back.")


def source_is_ours(address: str) -> Finding:
    check = Check("source", address)
    if why := why_unusable(address):
        return check.fault(
            f"Mail cannot leave from it: {why}.",
            "Give this machine the address, or remove it from [[sources]].",
        )
    return check.ok("It is on this machine.")


async def feedback_mx(resolver: Resolver, domain: str, our_names: Sequence[str]) -> Finding:
    check = Check("feedback", domain)
    return await check.by_dns(_feedback_mx(check, resolver, our_names))


async def _feedback_mx(check: Check, resolver: Resolver, our_names: Sequence[str]) -> Finding:
    fix = f'Publish an MX record at {check.subject}, "10 {our_names[0]}.", and let port 25 reach a listener.'
    hosts = [host for _, host in (await resolver.mail_hosts(check.subject)).hosts]
    if not hosts:
        return check.fault("It takes no mail, so bounces are lost and receivers may refuse the sender.", fix)
    ours = set(our_names)
    with suppress(DnsTrouble):  # The check of the hostname reports that.
        for name in our_names:
            ours.update(await _addresses_of(resolver, name))
    if hosts[0] in ours or ours.intersection(await _addresses_of(resolver, hosts[0])):
        return check.ok(f"Its mail goes to {hosts[0]}, which is this relay.")
    return check.warning(f"Its mail goes to {hosts[0]}, which must pass it on to this relay.", fix)


async def _addresses_of(resolver: Resolver, name: str) -> list[str]:
    four, six = await resolver.addresses(name, 4), await resolver.addresses(name, 6)
    return [*four.addresses, *six.addresses]

"""What the DNS says about where mail goes, with a bounded cache. Names are in lower case."""

import ipaddress
from pathlib import Path
from typing import Any, Final, Literal

import msgspec
from dns.rdatatype import AAAA, CNAME, MX, PTR, TLSA, TXT, A, RdataType

from relay.caching import InFlight, Recent
from relay.clock import Clock
from relay.config.settings import Dns
from relay.core.address import BadAddress, literal_address, parse_domain
from relay.core.hosts import MxHost
from relay.core.model import NEVER
from relay.delivery.dns.answers import MOST_ALIASES, Answer, Glue, Tlsa
from relay.delivery.dns.queries import RESOLV_CONF, NameServers, Unanswered

MOST_NAMES: Final = 10_000  # Cached for each type of record.
_MOST_HOSTS: Final = 32
_LARGEST_CACHED: Final = 4096  # Bytes of reply; a stranger's zone must not decide how much memory we take.
_SHORTEST_TTL: Final = 1
_LONGEST_TTL: Final = 3600
_LONGEST_NEGATIVE_TTL: Final = 300
_UNSTATED_TTL: Final = 30
_TROUBLE_TTL: Final = 5


class DnsTrouble(Exception):
    """No answer for now, which proves nothing about the name. Its text suits a DSN."""


class MailHosts(msgspec.Struct, frozen=True, gc=False):
    hosts: tuple[MxHost, ...]  # Sorted. An address literal's one host is named by its IP address.
    missing: Literal["", "no_domain", "null_mx"] = ""  # Why there are no hosts.
    implicit: bool = False  # There is no MX record, so the domain is its own host (RFC 5321 §5.1).
    secure: bool = False
    expires: float = NEVER
    canonical: str = ""  # Where the domain's CNAMEs lead, if it has any.


class Addresses(msgspec.Struct, frozen=True, gc=False):
    addresses: tuple[str, ...]
    secure: bool = False
    canonical: str = ""
    expires: float = NEVER


class Records(msgspec.Struct, frozen=True, gc=False):
    values: tuple[Any, ...]
    secure: bool = False  # Validated by a resolver that the settings trust.
    canonical: str = ""
    expires: float = NEVER
    exists: bool = True


class _Failure(msgspec.Struct, frozen=True, gc=False):
    why: str
    expires: float


_Question = tuple[str, RdataType]
_NO_SUCH_NAME: Final = Records((), exists=False)


def _as_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    if name[-1:].isdigit() or ":" in name:  # Spares nearly all names a slow exception.
        try:
            return ipaddress.ip_address(name)
        except ValueError:
            pass
    return None


class Resolver:
    """Each look-up may raise DnsTrouble. `fresh` bypasses remembered failures and negative answers."""

    def __init__(self, settings: Dns, clock: Clock, *, resolv_conf: Path = RESOLV_CONF) -> None:
        self._now = clock.now
        self._trust_ad = settings.trust_ad
        self._servers = NameServers(settings, resolv_conf)
        self._mail_hosts = Recent[str, MailHosts](MOST_NAMES)
        # Apart, because some servers deny that a name exists when it only lacks one type (RFC 4074 §4.2).
        self._records = {kind: Recent[str, Records](MOST_NAMES) for kind in (A, AAAA, CNAME, PTR, TLSA, TXT)}
        self._failures = Recent[_Question, _Failure](MOST_NAMES)
        self._finding_hosts = InFlight[str, MailHosts]()
        self._finding_records = InFlight[_Question, Records]()

    def cached_mail_hosts(self, domain: str) -> MailHosts | None:
        known = self._mail_hosts.get(domain)
        return known if known is not None and known.expires > self._now() else None

    async def mail_hosts(self, domain: str, *, fresh: bool = False) -> MailHosts:
        known = self.cached_mail_hosts(domain)
        if known is not None and not (fresh and (known.missing or known.implicit)):
            return known
        if address := literal_address(domain):
            return MailHosts(((0, address),))
        if not fresh:
            self._raise_remembered(domain, MX)
        return await self._finding_hosts.result(domain, lambda: self._find_hosts(domain, fresh))

    async def addresses(self, name: str, version: Literal[4, 6], *, fresh: bool = False) -> Addresses:
        if (ip := _as_ip(name)) is not None:
            return Addresses((str(ip),) if ip.version == version else ())
        found = await self._look_up(name, A if version == 4 else AAAA, fresh)
        return Addresses(found.values, found.secure, found.canonical, found.expires)

    async def any_addresses(self, name: str, *, fresh: bool = False) -> Addresses:
        """Those for IPv4, else those for IPv6. Empty only if there are known to be neither."""
        try:
            four = await self.addresses(name, 4, fresh=fresh)
        except DnsTrouble:
            if (six := await self.addresses(name, 6, fresh=fresh)).addresses:
                return six
            raise
        if four.addresses:
            return four
        six = await self.addresses(name, 6, fresh=fresh)
        return six if six.addresses else min(four, six, key=lambda found: found.expires)

    async def texts(self, name: str, *, fresh: bool = False) -> tuple[str, ...]:
        """Each TXT record, with its strings joined."""
        return (await self._look_up(name, TXT, fresh)).values

    async def tlsa(self, name: str, *, fresh: bool = False) -> tuple[Tlsa, ...]:
        """Only secure records: any others count as none (RFC 7672 §2.2)."""
        found = await self._look_up(name, TLSA, fresh)
        return found.values if found.secure else ()

    async def aliases(self, name: str) -> tuple[str, ...]:
        """What the name's own CNAME points to."""
        return (await self._look_up(name, CNAME, False)).values

    async def is_secure_alias(self, name: str, *, fresh: bool = False) -> bool:
        """Whether the name's own CNAME is secure, whatever lies beyond it."""
        found = await self._look_up(name, CNAME, fresh)
        return found.secure and bool(found.values)

    async def pointers(self, address: str, *, fresh: bool = False) -> tuple[str, ...]:
        """The names that an IP address's reverse DNS gives."""
        return (await self._look_up(ipaddress.ip_address(address).reverse_pointer, PTR, fresh)).values

    def close(self) -> None:
        """Cancels the look-ups in flight, and those who wait for them."""
        self._finding_hosts.cancel()
        self._finding_records.cancel()

    async def _find_hosts(self, domain: str, fresh: bool) -> MailHosts:
        found = await self._ask(domain, MX)
        hosts: tuple[MxHost, ...] = ()
        missing: Literal["", "no_domain", "null_mx"] = "no_domain"
        expires = found.expires
        if found.values:
            # A name listed twice keeps its best preference. "." beside real hosts is a slip, not a null MX.
            best = {
                name: preference for preference, name in sorted(found.values, reverse=True) if name != "."
            }
            hosts = tuple(sorted([(preference, name) for name, preference in best.items()])[:_MOST_HOSTS])
            missing = "null_mx"  # RFC 7505 §3.
        elif found.exists:
            own = await self.any_addresses(domain, fresh=fresh)
            hosts = ((0, domain),) if own.addresses else ()
            expires = min(expires, own.expires)
        implicit = bool(hosts) and not found.values
        result = MailHosts(hosts, "" if hosts else missing, implicit, found.secure, expires, found.canonical)
        return self._mail_hosts.put(domain, result)

    async def _look_up(self, name: str, kind: RdataType, fresh: bool) -> Records:
        known = self._records[kind].get(name)
        if known is not None and known.expires > self._now() and (known.values or not fresh):
            return known
        if not fresh:
            self._raise_remembered(name, kind)
        return await self._finding_records.result((name, kind), lambda: self._ask(name, kind))

    def _raise_remembered(self, name: str, kind: RdataType) -> None:
        failure = self._failures.get((name, kind))
        if failure is not None and failure.expires > self._now():
            raise DnsTrouble(failure.why)

    async def _ask(self, name: str, kind: RdataType) -> Records:
        try:
            ascii_name = parse_domain(name.removesuffix(".")).lower()
        except BadAddress:
            return _NO_SUCH_NAME
        if ascii_name.startswith("["):
            return _NO_SUCH_NAME
        began = self._now()
        try:
            answers = await self._ask_to_the_end(ascii_name, kind)
        except Unanswered as error:
            why = f"cannot look up the {kind.name} records of {ascii_name}: {error}"
            now = self._now()
            # A failure that was slow to find is remembered for longer, so that few wait for it again.
            extra = min(2 * max(now - began, 0), 60)
            self._failures.put((name, kind), _Failure(why, now + _TROUBLE_TTL + extra))
            raise DnsTrouble(why) from None
        self._failures.pop((name, kind), None)
        found = self._sum_up(answers)
        if kind in self._records and answers[-1].size <= _LARGEST_CACHED:
            self._records[kind].put(name, found)
        if not self._trust_ad:  # DANE needs to know whether an address is secure, and AD does not cover glue.
            self._keep_glue(answers[-1].glue)
        return found

    def _keep_glue(self, glue: tuple[Glue, ...]) -> None:
        """This spares each host's own look-up."""
        cache, now = self._records[A], self._now()
        for host, addresses, ttl in glue:
            if (known := cache.get(host)) is None or known.expires <= now:
                cache.put(host, Records(addresses, expires=now + min(ttl, _LONGEST_TTL)))

    async def _ask_to_the_end(self, name: str, kind: RdataType) -> list[Answer]:
        answers = [await self._servers.ask(name, kind)]
        while answers[-1].unfinished:
            if len(answers) >= MOST_ALIASES:
                raise Unanswered("its CNAMEs form a loop")
            answers.append(await self._servers.ask(answers[-1].canonical, kind))
        return answers

    def _sum_up(self, answers: list[Answer]) -> Records:
        last = answers[-1]
        ttl = _LONGEST_TTL if last.records else _LONGEST_NEGATIVE_TTL
        secure, canonical = self._trust_ad, ""
        for answer in answers:
            ttl = min(ttl, _UNSTATED_TTL if answer.ttl is None else answer.ttl)
            secure = secure and answer.authentic
            canonical = answer.canonical or canonical
        return Records(last.records, secure, canonical, self._now() + max(ttl, _SHORTEST_TTL), last.exists)

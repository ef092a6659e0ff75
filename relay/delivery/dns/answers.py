"""What a name server's reply means."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import dns.name
import dns.rcode
import msgspec
from dns.flags import AA, AD, RA, TC
from dns.rdatatype import AAAA, CNAME, MX, NS, PTR, SOA, TLSA, TXT, A, RdataType

from relay.delivery.dns.replies import Record, Reply

MOST_ALIASES: Final = 12


class Tlsa(NamedTuple):
    usage: int
    selector: int
    matching: int
    data: bytes


class Glue(NamedTuple):
    """A mail host's IPv4 addresses, which came unasked with the MX records."""

    host: str
    addresses: tuple[str, ...]
    ttl: int


class Answer(msgspec.Struct, frozen=True, gc=False):
    records: tuple[Any, ...]  # As `_VALUES` gives them.
    canonical: str  # Where CNAMEs led; empty if there were none.
    exists: bool  # False for NXDOMAIN.
    authentic: bool  # The AD flag.
    ttl: int | None  # None if nothing in the reply says.
    size: int
    unfinished: bool = False  # The server did not follow the CNAMEs to their end.
    glue: tuple[Glue, ...] = ()


class BadReply(Exception):
    """Its text completes "the name server ..."."""


def _is_same_name(one: dns.name.Name, other: dns.name.Name) -> bool:
    """Names nearly always come back in the same case, and dnspython's own comparison is slow."""
    return one.labels == other.labels or one == other


def _text(name: dns.name.Name) -> str:
    return name.to_text(omit_final_dot=True).lower()


def _tlsa(record: Any) -> Tlsa:
    """A digest of the wrong length matches nothing, yet it still demands TLS (RFC 7672 §2.2)."""
    return Tlsa(record.usage, record.selector, record.mtype, record.cert) if record else Tlsa(0, 0, 0, b"")


_VALUES: Final[dict[int, Callable[[Any], Any]]] = {
    A: lambda record: record.address,
    AAAA: lambda record: record.address,
    CNAME: lambda record: _text(record.target),
    MX: lambda record: (record.preference, _text(record.exchange)),
    PTR: lambda record: _text(record.target),
    TLSA: _tlsa,
    TXT: lambda record: b"".join(record.strings).decode(errors="replace"),
}
_LARGEST_WITH_GLUE: Final = 1232  # Bytes of reply. This bounds the work and what is cached.
_AA, _AD, _RA, _TC = map(int, (AA, AD, RA, TC))  # Arithmetic on the flags themselves is slow.


def answer_in(reply: Reply, asked: dns.name.Name, kind: RdataType) -> Answer:
    """Raises BadReply unless the reply settles its question."""
    code, flags = reply.code, reply.flags
    if code not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
        raise BadReply(f"answered {dns.rcode.to_text(dns.rcode.Rcode(code))}")
    if flags & _TC:
        raise BadReply("sent only part of its reply")
    if reply.is_malformed:  # It could otherwise pass for a denial.
        raise BadReply("sent a malformed reply")
    name, found, ttls = _follow_aliases(reply.answer, asked, kind)
    canonical, authentic = "" if name is asked else _text(name), bool(flags & _AD)
    if found:
        records = tuple(dict.fromkeys(map(_VALUES[kind], found)))
        is_local, has_glue = (
            bool(flags & _AA) and not canonical,
            kind == MX and reply.size <= _LARGEST_WITH_GLUE,
        )
        glue = _glue(reply.additional, name, found, is_local) if has_glue else ()
        return Answer(records, canonical, True, authentic, min(ttls), reply.size, glue=glue)

    exists, authority = code == dns.rcode.NOERROR, {record.kind: record for record in reply.authority}
    if soa := authority.get(SOA):
        ttls += [soa.ttl, soa.value.minimum]  # RFC 2308 §5.
    unfinished = bool(canonical) and exists and not soa
    is_referral = exists and NS in authority and not soa  # RFC 2308 §2.2.
    if not (unfinished or flags & _AA or (flags & _RA and not is_referral)):
        raise BadReply("does not look up other servers' names")
    return Answer((), canonical, exists, authentic, min(ttls, default=None), reply.size, unfinished)


def _follow_aliases(
    records: list[Record], name: dns.name.Name, kind: RdataType
) -> tuple[dns.name.Name, list[Any], list[int]]:
    """The name that the CNAMEs end at, its values, and every TTL on the way."""
    ttls: list[int] = []
    for _ in range(MOST_ALIASES):
        owned = [record for record in records if _is_same_name(record.name, name)]
        if found := [record for record in owned if record.kind == kind]:
            return name, [record.value for record in found], ttls + [record.ttl for record in found]
        if not (aliases := [record for record in owned if record.kind == CNAME]):
            return name, [], ttls
        name = aliases[0].value.target
        ttls.append(aliases[0].ttl)
    raise BadReply("sent a loop of CNAMEs")


def _glue(
    additional: list[Record], domain: dns.name.Name, found: list[Any], is_local: bool
) -> tuple[Glue, ...]:
    """Unasked records deserve little trust (RFC 2181 §5.4.1), so no stranger may speak for another's host.

    They count if the host is within the domain, or if our own name server holds the domain's zone.
    """
    glue = []
    for host in {record.exchange.labels: record.exchange for record in found}.values():
        own = [record for record in additional if record.kind == A and _is_same_name(record.name, host)]
        if own and (is_local or host.is_subdomain(domain)):
            addresses = dict.fromkeys([record.value.address for record in own])
            glue.append(Glue(_text(host), tuple(addresses), min([record.ttl for record in own])))
    return tuple(glue)

"""What a reply that dnspython has parsed means."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import dns.message
import dns.name
import dns.rcode
import msgspec
from dns.flags import AA, AD, RA, TC
from dns.rdataclass import IN
from dns.rdatatype import AAAA, CNAME, MX, NS, PTR, SOA, TLSA, TXT, A, RdataType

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


def is_same_name(one: dns.name.Name, other: dns.name.Name) -> bool:
    """Names nearly always come back in the same case, and dnspython's own comparison is slow."""
    return one.labels == other.labels or one == other


def _text(name: dns.name.Name) -> str:
    return name.to_text(omit_final_dot=True).lower()


_VALUES: Final[dict[int, Callable[[Any], Any]]] = {
    A: lambda record: record.address,
    AAAA: lambda record: record.address,
    CNAME: lambda record: _text(record.target),
    MX: lambda record: (record.preference, _text(record.exchange)),
    PTR: lambda record: _text(record.target),
    TLSA: lambda record: Tlsa(record.usage, record.selector, record.mtype, record.cert),
    TXT: lambda record: b"".join(record.strings).decode(errors="replace"),
}
_LARGEST_WITH_GLUE: Final = 1232  # Bytes of reply. This bounds the work and what is cached.
_WRONG_DIGEST: Final = "length inconsistent with matching type"  # The error has no class of its own.
_UNUSABLE_TLSA: Final = Tlsa(0, 0, 0, b"")


def answer_in(reply: dns.message.Message, kind: RdataType) -> Answer:
    """Raises BadReply unless the reply settles its question."""
    code, flags = reply.rcode(), int(reply.flags)
    if code not in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
        raise BadReply(f"answered {dns.rcode.to_text(code)}")
    if flags & TC.value:
        raise BadReply("sent only part of its reply")
    # A record that did not parse spoils the reply, which could otherwise pass for a denial.
    if not all(kind == TLSA and _WRONG_DIGEST in str(error.exception) for error in reply.errors):
        raise BadReply("sent a malformed reply")
    name, found, ttls = _follow_aliases(reply, kind)
    records = tuple(map(_VALUES[kind], found))
    if reply.errors:
        # dnspython leaves out a TLSA digest of the wrong length, yet it still demands TLS (RFC 7672 §2.2).
        records += (_UNUSABLE_TLSA,)
    canonical = "" if name is reply.question[0].name else _text(name)
    authentic, size = bool(flags & AD.value), len(reply.wire or b"")
    if records:
        is_local = bool(flags & AA.value) and not canonical
        glue = _glue(reply, name, found, is_local) if kind == MX and size <= _LARGEST_WITH_GLUE else ()
        return Answer(records, canonical, True, authentic, min(ttls, default=None), size, glue=glue)

    exists, authority = code == dns.rcode.NOERROR, {rrset.rdtype: rrset for rrset in reply.authority}
    if soa := authority.get(SOA):
        ttls += [soa.ttl, *(record.minimum for record in soa if soa.rdclass == IN)]  # RFC 2308 §5.
    unfinished = bool(canonical) and exists and not soa
    is_referral = exists and NS in authority and not soa  # RFC 2308 §2.2.
    if not (unfinished or flags & AA.value or (flags & RA.value and not is_referral)):
        raise BadReply("does not look up other servers' names")
    return Answer((), canonical, exists, authentic, min(ttls, default=None), size, unfinished)


def _follow_aliases(
    reply: dns.message.Message, kind: RdataType
) -> tuple[dns.name.Name, list[Any], list[int]]:
    """The name that the CNAMEs end at, its records, and every TTL on the way.

    dnspython's `resolve_chaining` does the same, but adds half again to the cost of parsing the reply.
    """
    if not reply.question:
        raise BadReply("sent a malformed reply")
    name, ttls = reply.question[0].name, list[int]()
    for _ in range(MOST_ALIASES):
        owned = {
            rrset.rdtype: rrset
            for rrset in reply.answer
            if rrset.rdclass == IN and is_same_name(rrset.name, name)
        }
        if found := owned.get(kind):
            return name, list(found), [*ttls, found.ttl]
        if not (alias := owned.get(CNAME)):
            return name, [], ttls
        name = alias[0].target
        ttls.append(alias.ttl)
    raise BadReply("sent a loop of CNAMEs")


def _glue(
    reply: dns.message.Message, domain: dns.name.Name, found: list[Any], is_local: bool
) -> tuple[Glue, ...]:
    """Unasked records deserve little trust (RFC 2181 §5.4.1), so no stranger may speak for another's host.

    They count if the host is within the domain, or if our own name server holds the domain's zone.
    """
    hosts = [record.exchange for record in found]
    return tuple(
        Glue(_text(rrset.name), tuple(map(_VALUES[A], rrset)), rrset.ttl)
        for rrset in reply.additional
        if (rrset.rdtype, rrset.rdclass) == (A, IN)
        and any(is_same_name(rrset.name, host) for host in hosts)
        and (is_local or rrset.name.is_subdomain(domain))
    )

"""The records in a name server's reply. dnspython parses each name and each value.

Its `from_wire` would also gather them into sets, which takes twice as long as the parsing does.
"""

from typing import Any, Final

import dns.exception
import dns.name
import dns.rdata
import dns.wire
import msgspec
from dns.rdataclass import IN
from dns.rdatatype import OPT, SOA, TLSA, A, RdataType

HEADER: Final = "!6H"  # An id, the flags, and the number of entries in each section (RFC 1035 §4.1.1).
_LONGEST_TTL: Final = 2**31 - 1  # A longer one counts as zero (RFC 2181 §8).
_WRONG_DIGEST: Final = "length inconsistent with matching type"  # The error has no class of its own.


class Record(msgspec.Struct, gc=False):
    name: dns.name.Name
    kind: int
    ttl: int
    value: Any  # None for an extra record that we have no use for, and for a TLSA digest of the wrong length.


class Reply(msgspec.Struct, gc=False):
    flags: int
    code: int
    size: int
    answer: list[Record] = []
    authority: list[Record] = []
    additional: list[Record] = []
    is_malformed: bool = False


def read_reply(wire: bytes, question: bytes) -> Reply:
    """`wire` has a whole header, and repeats either the `question` or none."""
    parser = dns.wire.Parser(wire)
    _, flags, questions, *counts = parser.get_struct(HEADER)
    reply = Reply(flags, flags & 0xF, len(wire), is_malformed=not questions)
    try:
        parser.get_bytes(len(question) * questions)
        for section, count in zip((reply.answer, reply.authority, reply.additional), counts, strict=True):
            for _ in range(count):
                name = parser.get_name(decompress=True)
                kind, record_class, ttl, size = parser.get_struct("!HHIH")
                end = parser.current + size
                if kind == OPT and section is reply.additional:
                    reply.code |= ttl >> 24 << 4  # RFC 6891 §6.1.3
                elif kind != OPT and record_class == IN:
                    value = (
                        _value(parser, kind, size) if section is reply.answer or kind in (SOA, A) else None
                    )
                    section.append(Record(name, kind, ttl if ttl <= _LONGEST_TTL else 0, value))
                elif section is not reply.additional:
                    reply.is_malformed = True
                parser.seek(end)
    except dns.exception.DNSException:
        reply.is_malformed = True
    return reply


def _value(parser: dns.wire.Parser, kind: int, size: int) -> Any:
    try:
        with parser.restrict_to(size):
            return dns.rdata.from_wire_parser(IN, RdataType(kind), parser)
    except dns.exception.FormError as error:
        if kind == TLSA and _WRONG_DIGEST in str(error):
            return None
        raise

import struct
from contextlib import suppress
from random import Random

import dns.message
import dns.name
import dns.rcode
import dns.rrset
import pytest
from dns.rdatatype import MX, NS, OPT, TLSA, TXT, A
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.delivery.dns.answers import BadReply, answer_in
from relay.delivery.dns.replies import read_reply


def reply_with(*answers, kind=MX):
    query = dns.message.make_query("one.test.", kind, use_edns=0, id=1)
    reply = dns.message.make_response(query, recursion_available=True)
    reply.answer += [dns.rrset.from_text(name, 60, "IN", kind, *values) for name, kind, *values in answers]
    return reply


def read(wire, kind=MX):
    name = dns.name.from_text("one.test.")
    return answer_in(read_reply(wire, name.to_wire() + struct.pack("!2H", kind, 1)), name, kind)


SAMPLE = reply_with(("one.test.", "CNAME", "two.test."), ("two.test.", "MX", "1 a.two.test.")).to_wire()


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.dictionaries(st.integers(12, len(SAMPLE) - 1), st.integers(0, 255), max_size=4))
def test_a_damaged_reply_gives_an_answer_or_is_called_bad(changes):
    with suppress(BadReply):
        answer = read(bytes(changes.get(n, byte) for n, byte in enumerate(SAMPLE)))
        assert all(host.isascii() and host.isprintable() for _, host in answer.records)


@pytest.mark.parametrize(("kind", "value"), [(MX, "1 mx.test."), (TLSA, "3 1 1 " + "ab" * 32)])
def test_a_reply_cut_short_is_never_taken_for_absence(kind, value):
    whole = reply_with(("one.test.", kind, value), kind=kind).to_wire()
    assert len(read(whole, kind).records) == 1
    for length in range(12, len(whole)):
        with pytest.raises(BadReply):
            read(whole[:length], kind)


def test_an_extended_error_is_not_taken_for_absence():
    reply = reply_with()
    reply.set_rcode(dns.rcode.BADVERS)
    with pytest.raises(BadReply):
        read(reply.to_wire())


def test_a_reply_reads_as_it_does_to_dnspython():
    rng = Random(1)
    for _ in range(200):
        hosts = [
            f"{rng.choice(['mx', 'MX', 'in'])}{rng.randrange(4)}.one.test." for _ in range(rng.randint(1, 6))
        ]
        reply = reply_with(("ONE.test.", "MX", *(f"{rng.randrange(3)} {host}" for host in hosts)))
        reply.authority.append(dns.rrset.from_text("test.", 9, "IN", "NS", "ns.test."))
        for host in {host.lower() for host in hosts[:2]}:
            reply.additional.append(dns.rrset.from_text(host, 30, "IN", "AAAA", "2001:db8::1"))
            reply.additional.append(dns.rrset.from_text(host, 30, "IN", "A", "192.0.2.1", "192.0.2.2"))
        theirs, ours = dns.message.from_wire(wire := reply.to_wire()), read(wire)
        assert ours.records == tuple(
            (mx.preference, str(mx.exchange)[:-1].lower()) for mx in theirs.answer[0]
        )
        assert {(f"{glue.host}.", glue.addresses) for glue in ours.glue} == {
            (str(rrset.name).lower(), tuple(map(str, rrset)))
            for rrset in theirs.additional
            if rrset.rdtype == A
        }


@pytest.mark.parametrize(
    ("counts", "record"),
    [
        ((1, 0), b"\0" + struct.pack("!HHIH", OPT, 1232, 0, 0)),
        ((1, 0), b"\xc0\x0c" + struct.pack("!HHIH", TXT, 1, 60, 1) + b"\x09"),
        ((0, 1), b"\xc0\x0c" + struct.pack("!HHIH", NS, 3, 60, 1) + b"\0"),
    ],
    ids=["OPT as an answer", "a corrupt record of another type", "a referral of another class"],
)
def test_a_record_out_of_place_is_not_taken_for_absence(counts, record):
    question = dns.message.make_query("one.test.", MX).to_wire()[12:]
    with pytest.raises(BadReply):
        read(struct.pack("!6H", 1, 0x8180, 1, *counts, 0) + question + record)

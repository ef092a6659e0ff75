import asyncio
import os
import socket

import dns.flags
import dns.message
import dns.rcode
import dns.rrset
import pytest
import uvloop

from relay.clock import Clock
from relay.config.settings import Dns
from relay.config.values import Duration
from relay.config.values import NameServer as Server
from relay.delivery.dns import queries
from relay.delivery.dns import resolver as resolver_module
from relay.delivery.dns.resolver import DnsTrouble, Resolver
from relay.sink.names import NameServer
from tests.delivery.parts import resolver_for


async def test_d1_absence_is_told_apart_from_trouble(names, resolver):
    names.add("bare.test", "TXT", '"nothing else"')
    names.add("implicit.test", "A", "192.0.2.1")
    names.add("implicit6.test", "AAAA", "2001:db8::1")
    names.add("loop.test", "CNAME", "pool.test.")
    names.add("pool.test", "CNAME", "loop.test.")
    names.broken.add("broken.test")
    for domain in ("gone.test", "bare.test"):
        found = await resolver.mail_hosts(domain)
        assert (found.hosts, found.missing) == ((), "no_domain")
    for domain in ("implicit.test", "implicit6.test"):
        found = await resolver.mail_hosts(domain)
        assert (found.hosts, found.missing, found.implicit) == (((0, domain),), "", True)
    with pytest.raises(DnsTrouble, match=r"MX records of broken\.test: the name server answered SERVFAIL"):
        await resolver.mail_hosts("broken.test")
    with pytest.raises(DnsTrouble, match="loop"):
        await resolver.mail_hosts("loop.test")
    names.tamper = lambda reply: reply.set_rcode(dns.rcode.REFUSED)
    with pytest.raises(DnsTrouble, match="REFUSED"):
        await resolver.mail_hosts("refused.test")


async def test_d1_silence_is_trouble(names, clock):
    names.silent.add("one.test")
    with pytest.raises(DnsTrouble, match="did not answer in time"):
        await resolver_for(clock, names, timeout=Duration(0.05)).mail_hosts("one.test")


@pytest.mark.parametrize("broken", ["A", "AAAA"])
async def test_a_domain_is_not_missing_while_its_addresses_are_unknown(names, resolver, broken):
    names.add("one.test", "TXT", '"x"')
    names.broken.add(("one.test", broken))
    with pytest.raises(DnsTrouble):
        await resolver.mail_hosts("one.test")


@pytest.mark.parametrize("recursion", [0, dns.flags.RA])
async def test_d2_a_referral_is_trouble(names, resolver, recursion):
    def refer(reply):
        reply.flags = dns.flags.QR | recursion
        reply.authority = [dns.rrset.from_text("test.", 60, "IN", "NS", "ns.test.")]

    names.tamper = refer
    with pytest.raises(DnsTrouble, match="does not look up"):
        await resolver.mail_hosts("one.test")


async def test_d2_only_a_server_that_could_know_is_believed_that_a_name_is_missing(names, resolver):
    names.tamper = lambda reply: setattr(reply, "flags", reply.flags & ~dns.flags.RA)
    with pytest.raises(DnsTrouble):
        await resolver.mail_hosts("one.test")
    names.tamper = lambda reply: setattr(reply, "flags", reply.flags & ~dns.flags.RA | dns.flags.AA)
    assert (await resolver.mail_hosts("two.test")).missing == "no_domain"


@pytest.mark.parametrize("rcode", [dns.rcode.NXDOMAIN, dns.rcode.SERVFAIL])
async def test_d3_a_bad_answer_about_ipv6_does_not_hide_ipv4(names, resolver, rcode):
    names.add("one.test", "A", "192.0.2.1")
    names.tamper = lambda reply: reply.question[0].rdtype.name == "AAAA" and reply.set_rcode(rcode)
    await asyncio.gather(resolver.addresses("one.test", 6), return_exceptions=True)
    assert (await resolver.addresses("one.test", 4)).addresses == ("192.0.2.1",)
    assert (await resolver.mail_hosts("one.test")).implicit


async def test_d4_hosts_are_sorted_lowered_and_listed_once(names, resolver):
    names.add(
        "one.test", "MX", "20 B.Hosts.test.", "5 c.hosts.test.", "30 c.hosts.test.", "0 .", "20 a.test."
    )
    found = await resolver.mail_hosts("one.test")
    assert found.hosts == ((5, "c.hosts.test"), (20, "a.test"), (20, "b.hosts.test"))
    assert not found.missing and not found.implicit


async def test_d4_a_null_mx_is_not_replaced_by_the_address(names, resolver):
    names.add("one.test", "MX", "0 .")
    names.add("one.test", "A", "192.0.2.1")
    found = await resolver.mail_hosts("one.test")
    assert (found.hosts, found.missing) == ((), "null_mx")


async def test_d4_literals_and_bad_names_are_never_asked_about(names, resolver):
    assert (await resolver.mail_hosts("[192.0.2.1]")).hosts == ((0, "192.0.2.1"),)
    assert (await resolver.mail_hosts("[ipv6:2001:db8::1]")).hosts == ((0, "2001:db8::1"),)
    assert (await resolver.addresses("192.0.2.1", 4)).addresses == ("192.0.2.1",)
    assert (await resolver.addresses("192.0.2.1", 6)).addresses == ()
    assert (await resolver.addresses("2001:db8::1", 6)).addresses == ("2001:db8::1",)
    for name in ("", "@", ".", "a..test", "x" * 64 + ".test", "a." * 130 + "test", "[nonsense]", "a\\010b"):
        assert (await resolver.mail_hosts(name)).missing == "no_domain"
        assert (await resolver.addresses(name, 4)).addresses == ()
    assert names.queries == []


@pytest.mark.parametrize("in_one_reply", [True, False])
async def test_d4_cnames_are_followed(names, resolver, in_one_reply):
    names.add("one.test", "CNAME", "two.test.", ttl=7)
    names.add("two.test", "CNAME", "three.test.")
    names.add("three.test", "MX", "10 mx.test.")
    if not in_one_reply:
        names.tamper = lambda reply: setattr(reply, "answer", reply.answer[:1])
    found = await resolver.mail_hosts("one.test")
    assert (found.hosts, found.canonical, found.expires) == (((10, "mx.test"),), "three.test", 1007)
    assert len(names.queries) == (1 if in_one_reply else 3)


@pytest.mark.parametrize("target", [".", r"a\.b.test.", r"\200" * 20 + ".test."], ids=range(3))
async def test_a_cname_to_an_odd_name_is_followed(names, resolver, target):
    names.add("one.test", "CNAME", target)
    asked = []

    def leave_unfinished(reply):
        asked.append(reply.question[0].name.to_text())
        if len(asked) == 1:
            reply.set_rcode(0)
            reply.authority = []

    names.tamper = leave_unfinished
    assert not (await resolver.mail_hosts("one.test")).hosts
    assert asked[:2] == ["one.test.", target]


async def test_records_of_other_names_are_ignored(names, resolver):
    stranger = dns.rrset.from_text("other.test.", 60, "IN", "MX", "1 wrong.test.")
    names.add("one.test", "MX", "10 mx.test.")
    names.tamper = lambda reply: reply.answer.insert(0, stranger)
    assert (await resolver.mail_hosts("one.test")).hosts == ((10, "mx.test"),)


@pytest.mark.parametrize(
    ("host", "owner", "flag", "trust", "is_used"),
    [
        ("mx.one.test", "mx.one.test", 0, False, True),
        ("mx.other.test", "mx.other.test", dns.flags.AA, False, True),
        ("mx.other.test", "mx.other.test", 0, False, False),
        ("mx.one.test", "www.one.test", dns.flags.AA, False, False),
        ("mx.one.test", "mx.one.test", dns.flags.AA, True, False),
    ],
)
async def test_glue_spares_a_look_up_unless_a_stranger_gave_it(
    names, clock, host, owner, flag, trust, is_used
):
    def add_glue(reply):
        reply.flags = dns.flags.QR | dns.flags.RA | flag
        reply.additional.append(dns.rrset.from_text(f"{owner}.", 10, "IN", "A", "192.0.2.2"))

    names.add("one.test", "MX", f"10 {host}.")
    names.add(owner, "A", "192.0.2.1")
    names.tamper, resolver = add_glue, resolver_for(clock, names, trust_ad=trust)
    await resolver.mail_hosts("one.test")
    assert (await resolver.addresses(owner, 4)).addresses == ("192.0.2.2" if is_used else "192.0.2.1",)
    clock.advance(11)
    assert (await resolver.addresses(owner, 4)).addresses == ("192.0.2.1",)


async def test_d5_a_look_up_is_shared_and_outlives_those_who_give_up(names, resolver):
    names.add("one.test", "MX", "10 mx.test.")
    waiters = [asyncio.create_task(resolver.mail_hosts("one.test")) for _ in range(50)]
    await asyncio.sleep(0)
    waiters[0].cancel()
    assert len(set(await asyncio.gather(*waiters[1:]))) == 1
    assert resolver.cached_mail_hosts("one.test").hosts == ((10, "mx.test"),)
    assert names.queries == [("one.test", "MX")]


@pytest.mark.parametrize(("ttl", "kept"), [(0, 1), (120, 120), (2**31 - 1, 3600)])
async def test_d5_ttls_have_a_floor_and_a_cap(names, resolver, clock, ttl, kept):
    names.add("one.test", "MX", "10 mx.test.", ttl=ttl)
    assert resolver.cached_mail_hosts("one.test") is None
    await resolver.mail_hosts("one.test")
    clock.advance(kept - 0.5)
    assert resolver.cached_mail_hosts("one.test")
    clock.advance(1)
    assert resolver.cached_mail_hosts("one.test") is None
    await resolver.mail_hosts("one.test")
    assert len(names.queries) == 2


async def test_d5_failures_are_remembered_briefly(names, resolver, clock):
    names.add("one.test", "MX", "10 mx.test.")
    names.broken.add("one.test")
    for _ in range(3):
        with pytest.raises(DnsTrouble):
            await resolver.mail_hosts("one.test")
        names.broken.clear()
    clock.advance(6)
    assert (await resolver.mail_hosts("one.test")).hosts
    assert len(names.queries) == 2


async def test_a_fresh_look_up_bypasses_bad_news_only(names, resolver):
    names.negative_ttl = 86400
    names.broken.add("broken.test")
    assert (await resolver.mail_hosts("new.test")).expires == 1300
    assert not (await resolver.addresses("mx.test", 4)).addresses
    with pytest.raises(DnsTrouble):
        await resolver.mail_hosts("broken.test")
    names.broken.clear()
    names.add("mx.test", "A", "192.0.2.1")
    for domain in ("new.test", "broken.test"):
        names.add(domain, "MX", "10 mx.test.")
    assert (await resolver.mail_hosts("new.test")).missing
    for _ in range(2):
        assert (await resolver.mail_hosts("new.test", fresh=True)).hosts
        assert (await resolver.mail_hosts("broken.test", fresh=True)).hosts
        assert (await resolver.addresses("mx.test", 4, fresh=True)).addresses
    assert len(names.queries) == 6


async def test_d5_the_cache_is_bounded(names, clock, monkeypatch):
    monkeypatch.setattr(resolver_module, "MOST_NAMES", 10)
    resolver = resolver_for(clock, names)
    for n in range(30):
        await resolver.mail_hosts(f"d{n}.test")
    assert [n for n in range(30) if resolver.cached_mail_hosts(f"d{n}.test")] == list(range(20, 30))


async def test_d6_international_names_follow_idna_2008(names, resolver):
    names.add("fass.test", "MX", "10 wrong.test.")
    names.add("xn--fa-hia.test", "MX", "10 right.test.")
    assert (await resolver.mail_hosts("faß.test")).hosts == ((10, "right.test"),)


@pytest.mark.parametrize(("trust", "signed"), [(True, True), (True, False), (False, True)])
async def test_d8_an_answer_is_secure_only_if_the_resolver_is_trusted(names, clock, trust, signed):
    names.add("one.test", "MX", "10 mx.test.")
    if signed:
        names.tamper = lambda reply: setattr(reply, "flags", reply.flags | dns.flags.AD)
    found = await resolver_for(clock, names, trust_ad=trust).mail_hosts("one.test")
    assert found.secure == (trust and signed)


async def test_d9_long_answers_come_over_tcp(names, resolver):
    names.add("one.test", "TXT", *(f'"{n}" "{"x" * 200}"' for n in range(10)))
    names.add("one.test", "MX", "10 mx.test.")
    names.truncated.add(("one.test", "MX"))
    assert sorted(await resolver.texts("one.test")) == [f"{n}{'x' * 200}" for n in range(10)]
    assert (await resolver.mail_hosts("one.test")).hosts
    assert len(names.queries) == 4


@pytest.mark.parametrize(("trust", "sizes"), [(True, [1232]), (False, [0, 1232])])
async def test_d8_edns_is_used_for_dnssec_and_for_answers_that_need_it(names, clock, trust, sizes):
    asked = []
    names.add("one.test", "TXT", *(f'"{n}{"x" * 200}"' for n in range(4)))
    names.tamper = lambda reply: asked.append(reply.request_payload)
    assert len(await resolver_for(clock, names, trust_ad=trust).texts("one.test")) == 4
    assert asked == sizes


async def test_d7_no_search_list_is_used(names, clock, tmp_path):
    (tmp_path / "resolv.conf").write_text("search corp.test\n")
    names.add("one.corp.test", "MX", "10 mx.test.")
    resolver = Resolver(
        Dns(servers=(Server.read(names.address),)), clock, resolv_conf=tmp_path / "resolv.conf"
    )
    assert (await resolver.mail_hosts("one")).missing == "no_domain"
    assert names.queries == [("one", "MX")]


async def test_a_server_without_edns_is_asked_again_without(names, resolver):
    def predate_edns(reply):
        if reply.edns >= 0:
            reply.question, reply.answer = [], []
            reply.set_rcode(dns.rcode.FORMERR)

    names.add("one.test", "MX", "10 mx.test.")
    names.tamper = predate_edns
    assert (await resolver.mail_hosts("one.test")).hosts


async def test_pointers(names, resolver):
    names.add("1.2.0.192.in-addr.arpa", "CNAME", "1.0/25.2.0.192.in-addr.arpa.")
    names.add("1.0/25.2.0.192.in-addr.arpa", "PTR", "Out.one.test.")
    assert await resolver.pointers("192.0.2.1") == ("out.one.test",)


@pytest.mark.parametrize("fault", ["silent", "broken", "stopped"])
async def test_the_next_server_takes_over_and_stays_first(names, clock, monkeypatch, fault):
    monkeypatch.setattr(queries, "_FIRST_WAIT", 0.2)
    names.add("one.test", "MX", "10 mx.test.")
    async with NameServer() as first:
        resolver = resolver_for(clock, first, names)
        if fault == "stopped":
            await first.stop()
        else:
            getattr(first, fault).add("one.test")
        assert (await resolver.mail_hosts("one.test")).hosts
        await resolver.mail_hosts("two.test")
        assert ("two.test", "MX") not in first.queries


async def test_a_lost_query_is_sent_again(names, resolver, monkeypatch):
    monkeypatch.setattr(queries, "_FIRST_WAIT", 0.02)
    names.add("one.test", "MX", "10 mx.test.")
    names.tamper = lambda reply: len(names.queries) == 1 and setattr(reply, "id", reply.id ^ 1)
    assert (await resolver.mail_hosts("one.test")).hosts
    assert len(names.queries) >= 2


async def test_strays_are_ignored_and_ids_and_ports_vary(clock):
    loop = asyncio.get_running_loop()
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        resolver = Resolver(Dns(servers=(Server.read(f"127.0.0.1:{server.getsockname()[1]}"),)), clock)
        ids, ports = set(), set()
        for n in range(8):
            look_up = asyncio.create_task(resolver.mail_hosts(f"d{n}.test"))
            wire, peer = await loop.sock_recvfrom(server, 512)
            query = dns.message.from_wire(wire)
            ids.add(query.id)
            ports.add(peer[1])
            server.sendto(b"?", peer)
            server.sendto(wire, peer)
            server.sendto(wire[:2] + b"\xa9\x80" + wire[4:], peer)  # The reply to an UPDATE.
            for name, number, host in [
                (f"d{n}.test.", query.id ^ 1, "wrong"),
                ("other.test.", query.id, "wrong"),
                (f"D{n}.TEST.", query.id, "right"),
            ]:
                reply = dns.message.make_response(dns.message.make_query(name, "MX", id=number), True)
                reply.answer.append(dns.rrset.from_text(name, 60, "IN", "MX", f"1 {host}."))
                server.sendto(reply.to_wire(), peer)
            assert (await look_up).hosts == ((1, "right"),)
    assert len(ids) > 4 and len(ports) > 4


async def test_silent_names_use_few_sockets_and_do_not_stop_others(names, clock, monkeypatch):
    monkeypatch.setattr(queries, "MOST_SOCKETS", 4)
    monkeypatch.setattr(queries, "_FIRST_WAIT", 0.02)
    names.silent |= {f"d{n}.test" for n in range(40)}
    names.add("one.test", "MX", "10 mx.test.")
    resolver = resolver_for(clock, names)
    before = len(os.listdir("/dev/fd"))
    stuck = [asyncio.create_task(resolver.mail_hosts(name)) for name in names.silent]
    await asyncio.sleep(0)
    assert (await resolver.mail_hosts("one.test")).hosts
    assert not any(task.done() for task in stuck)
    assert len(os.listdir("/dev/fd")) <= before + 8
    resolver.close()
    await asyncio.wait(stuck)
    await asyncio.sleep(0)  # A transport closes its socket in the loop's next turn.
    assert len(os.listdir("/dev/fd")) <= before


async def test_a_missing_resolv_conf_is_trouble(clock, tmp_path):
    with pytest.raises(DnsTrouble, match="no name server is set"):
        await Resolver(Dns(), clock, resolv_conf=tmp_path / "resolv.conf").mail_hosts("one.test")


def test_resolv_conf_is_read(tmp_path):
    path = tmp_path / "resolv.conf"
    path.write_bytes(
        b"# caf\xe9\nsearch corp.test\nnameserver\nnameserver bad\n#nameserver 192.0.2.9\n"
        b"nameserver\t192.0.2.1 # first\nnameserver fe80::1%eth0\n"
    )
    assert queries.system_servers(path) == [("192.0.2.1", 53), ("fe80::1%eth0", 53)]


def test_it_works_under_uvloop():
    async def look_up():
        async with NameServer() as names:
            names.add("one.test", "MX", "10 mx.test.")
            names.truncated.add("one.test")
            resolver = resolver_for(Clock(), names)
            assert (await resolver.mail_hosts("one.test")).hosts
            assert all(await asyncio.gather(*(resolver.mail_hosts(f"d{n}.test") for n in range(200))))
        with pytest.raises(DnsTrouble, match="cannot be reached"):
            await resolver.mail_hosts("two.test")

    uvloop.run(look_up())

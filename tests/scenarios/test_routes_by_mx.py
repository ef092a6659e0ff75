"""Routes with `mx = true`: pools of addresses, and MX beside a provider."""

import smtplib

import pytest

from relay.scheduler.overrides import Override
from tests.admin.api import api_of

ONE, TWO = "127.0.5.1", "127.0.5.2"
POOLS = {
    "sources": [{"address": ONE}, {"address": TWO}],
    "routes": [
        {"name": "news", "mx": True, "classes": ["bulk"], "sources": [TWO], "headers": {"X-Pool": "news"}},
        {"mx": True, "sources": [ONE]},
    ],
}
MX_FIRST = [{"mx": True, "fallback": "provider"}, {"name": "provider", "hosts": ["provider.test"]}]
MX_LAST = [{"name": "provider", "hosts": ["provider.test"], "fallback": "mx"}, {"mx": True}]
BULK = {"X-Relay-Class": "bulk"}


def hosts_delivered_to(relay):
    return [event.host for event in relay.events("delivered")]


@pytest.mark.relay(**POOLS)
def test_each_pool_has_its_addresses_and_its_fields(relay):
    sink = relay.add_mx("one.test")
    for _ in range(4):
        relay.send("ana@one.test", headers=BULK)
        relay.send("bo@one.test")
    relay.settle()
    seen = {(mail.recipients[0], mail.client, b"X-Pool: news" in mail.raw) for mail in sink.mail}
    assert seen == {("ana@one.test", TWO, True), ("bo@one.test", ONE, False)}
    assert {event.site for event in relay.events("delivered")} == {"mx:mx.one.test"}


@pytest.mark.relay(**POOLS)
def test_a_pool_believes_dns_and_an_unknown_mailbox(relay):
    relay.add_mx("one.test").on("rcpt", "550 5.1.1 No such user")
    with pytest.raises(smtplib.SMTPResponseException, match="does not exist"):
        relay.send("ana@nowhere.test")
    relay.send("ana@one.test", sender="")
    relay.settle()
    assert len(relay.events("failed")) == len(relay.events("suppressed")) == 1


@pytest.mark.relay(**POOLS)
def test_a_pool_is_paused_by_its_name(relay):
    relay.add_mx("one.test")
    relay.call(relay.app.scheduler.controls.set_override, Override("route:news"))
    relay.send("ana@one.test", headers=BULK)
    relay.send("bo@one.test")
    relay.settle()
    assert [mail.recipients for mail in relay.mail] == [["bo@one.test"]]


@pytest.mark.relay(routes=MX_FIRST)
def test_a_provider_takes_only_what_mx_cannot_also_after_a_restart(relay):
    relay.add_mx("up.test")
    relay.call((down := relay.add_mx("down.test")).stop)
    for _ in range(2):
        relay.send("ana@down.test")
        relay.settle()
        relay.restart()
    relay.send("ana@up.test")
    relay.settle()
    relay.call(down.start)
    relay.advance("10m")
    relay.send("ana@down.test")
    relay.settle()
    assert hosts_delivered_to(relay) == ["provider.test", "provider.test", "mx.up.test", "mx.down.test"]


@pytest.mark.relay(routes=MX_FIRST)
def test_a_provider_takes_mail_whose_dns_fails(relay):
    relay.add_mx("one.test")
    relay.names.broken.add("one.test")
    for name in ("ana", "bo"):
        relay.send(f"{name}@one.test", sender=f"app@{name}.test")
        relay.settle()
    assert hosts_delivered_to(relay) == ["provider.test"] * 2


@pytest.mark.relay(routes=MX_LAST)
def test_mx_as_a_fallback_takes_only_the_domains_that_dns_knows(relay):
    relay.add_mx("one.test")
    relay.send("ana@one.test")
    relay.settle()
    relay.call(relay.sinks["provider.test"].stop)
    relay.send("bo@one.test")
    inside = relay.send("ana@inside.test")
    relay.advance("3h")
    assert hosts_delivered_to(relay) == ["provider.test", "mx.one.test"]
    assert not relay.rows(inside)[0].finished


@pytest.mark.relay(routes=MX_LAST)
def test_a_provider_that_works_does_not_wait_for_its_fallbacks_dns(relay):
    relay.names.silent.add("one.test")
    relay.send("ana@one.test")
    assert relay.wait_for_event("delivered").host == "provider.test"
    assert not [asked for asked in relay.names.queries if "one.test" in str(asked)]


@pytest.mark.relay(routes=MX_LAST)
@pytest.mark.parametrize("mended", ["dns", "provider"])
def test_mail_with_neither_provider_nor_dns_goes_when_either_is_back(relay, mended):
    relay.add_mx("one.test")
    relay.names.broken.add("one.test")
    api_of(relay).post("/v1/destinations/pause", destination="route:provider")
    for name in ("ana", "bo"):
        relay.send(f"{name}@one.test", sender=f"app@{name}.test")
    relay.advance("10m")
    assert not relay.mail
    if mended == "dns":
        relay.names.broken.clear()
        relay.advance("1h")
    else:
        api_of(relay).post("/v1/destinations/resume", destination="route:provider")
        relay.settle()
    assert hosts_delivered_to(relay) == ["mx.one.test" if mended == "dns" else "provider.test"] * 2


@pytest.mark.relay(routes=MX_LAST)
def test_a_pause_without_fallback_keeps_mail_from_mx(relay):
    relay.add_mx("one.test")
    api_of(relay).post("/v1/destinations/pause", destination="route:provider", fallback=False)
    relay.send("ana@one.test")
    relay.advance("10m")
    assert not relay.mail


@pytest.mark.relay(routes=MX_LAST)
def test_urgent_mail_that_a_provider_keeps_putting_off_goes_by_mx(relay):
    relay.add_mx("one.test")
    relay.sinks["provider.test"].on("rcpt", "451 4.0.0 Try again later")
    relay.send("ana@one.test", headers={"X-Relay-Class": "urgent"})
    relay.advance("10m")
    assert hosts_delivered_to(relay) == ["mx.one.test"]

"""Routes with `mx = true`: pools of addresses, and MX beside a provider."""

import smtplib

import pytest

from relay.scheduler.overrides import Override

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

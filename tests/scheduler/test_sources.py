"""Which of our addresses mail leaves from: weights, greylisting, and an operator's controls."""

from collections import Counter

import pytest

from tests.admin.api import api_of
from tests.scheduler.conftest import NEW, OLD, clients, greylist, people, send_each

BOTH = [{"address": OLD}, {"address": NEW}]


@pytest.fixture
def sink(relay):
    return relay.add_mx("one.test")


@pytest.mark.relay(sources=[{"address": OLD}])
def test_queued_mail_follows_a_new_address_and_its_weight(relay, sink):
    api_of(relay).post("/v1/destinations/pause", {"destination": "*", "for": "1m"})
    send_each(relay, people(120))
    relay.reload(sources=[{"address": OLD}, {"address": NEW, "weight": 3}])
    relay.advance("2m")
    counts = clients(relay, sink)
    assert counts.total() == 120 and 65 < counts[NEW] < 115


@pytest.mark.relay(sources=BOTH)
def test_greylisted_mail_keeps_its_address_through_new_weights_and_a_restart(relay, sink):
    seen = greylist(sink)
    send_each(relay, people(30))
    relay.settle()
    assert relay.app.scheduler.backlog.total == 30
    relay.restart(sources=[{"address": NEW, "weight": 50}, {"address": "127.0.5.3"}, {"address": OLD}])
    relay.advance("5m")
    assert len(seen) == clients(relay, sink).total() == 30
    assert relay.app.scheduler.backlog.total == 0


@pytest.mark.relay(sources=BOTH)
def test_greylisted_mail_leaves_an_address_that_is_removed(relay, sink):
    greylist(sink)
    send_each(relay, people(20))
    relay.settle()
    relay.reload(sources=[{"address": NEW}])
    relay.advance("10m")
    assert clients(relay, sink) == {NEW: 20}
    assert relay.app.scheduler.backlog.total == 0


@pytest.mark.relay(sources=[{"address": "::1", "weight": 9}, {"address": OLD}])
def test_a_site_without_ipv6_costs_no_attempt_and_no_outage(relay, sink):
    send_each(relay, people(10))
    assert clients(relay, sink) == {OLD: 10}
    assert not relay.events("deferred") and not relay.events("destination_paused")


@pytest.mark.relay(sources=BOTH)
def test_a_pause_diverts_then_holds_and_lasts_until_its_own_resume(relay, sink):
    api = api_of(relay)
    api.post("/v1/sources/pause", source=OLD)
    send_each(relay, people(10))
    assert clients(relay, sink) == {NEW: 10}
    api.post("/v1/sources/pause", source=NEW)
    relay.restart()
    name = relay.send("ana@one.test")
    assert api.post("/v1/destinations/resume", destination="*")["ended"] == 0
    assert not clients(relay, sink)
    assert "paused mail from our address 127.0.5." in str(api.get(f"/v1/messages/{name}"))
    assert api.post("/v1/sources/pause", source=NEW)["queued"] == 1
    status = api.get("/v1/status")
    assert [one["state"] for one in (*status["sources"], *status["destinations"])] == ["paused"] * 3
    assert api.post("/v1/sources/resume", source=OLD)["ended"] == 1
    assert clients(relay, sink) == {OLD: 1}


@pytest.mark.relay(sources=[{"address": OLD}], routes=[{"name": "provider"}])
def test_a_pause_of_one_class_holds_on_a_route_too_and_runs_out(relay):
    api_of(relay).post("/v1/sources/pause", {"source": OLD, "class": "bulk", "for": "1h"})
    send_each(relay, people(2), Class="bulk")
    send_each(relay, people(1))
    assert clients(relay, relay.sink) == {OLD: 1}
    relay.advance("61m")
    assert clients(relay, relay.sink) == {OLD: 2}


@pytest.mark.relay(sources=BOTH)
@pytest.mark.parametrize(("rate", "taken"), [("5/d", 5), ("1/m", 1)])
def test_a_limit_covers_all_sites_and_the_rest_goes_from_the_other_address(relay, sink, rate, taken):
    relay.add_mx("two.test")
    api_of(relay).post("/v1/sources/limit", source=NEW, rate=rate)
    send_each(relay, people(25) + people(25, "two.test"))
    relay.settle()
    assert Counter(mail.client for mail in relay.mail) == {NEW: taken, OLD: 50 - taken}


@pytest.mark.relay(sources=BOTH)
def test_trouble_is_listed_by_address_and_resume_ends_it(relay, sink):
    api, blocked = api_of(relay), {NEW}
    sink.on(
        "mail", lambda mail: "451 4.7.1 Your IP has a poor reputation" if mail.client in blocked else None
    )
    send_each(relay, people(30))
    relay.settle()
    old, new = api.get("/v1/sources")["sources"]
    assert (old["state"], old["sites"], new["state"]) == ("ok", [], "troubled")
    assert [(one["site"], one["restraints"][0]["cause"]) for one in new["sites"]] == [
        ("mx:mx.one.test", "reputation")
    ]
    blocked.clear()
    assert api.post("/v1/sources/resume", source=OLD)["ended"] == 0
    assert api.post("/v1/sources/resume", source=NEW)["ended"] == 1


@pytest.mark.relay(sources=BOTH)
@pytest.mark.parametrize(
    ("action", "body", "words"),
    [
        ("pause", {"source": "127.0.5.9"}, "is not in [[sources]]"),
        ("resume", {"source": "one.test"}, "is not an IP address"),
        ("pause", {"source": OLD, "class": "bluk"}, "bulk"),
        ("limit", {"source": OLD, "rate": "fast"}, "rate"),
    ],
)
def test_a_control_that_would_do_nothing_is_refused(relay, action, body, words):
    reply = api_of(relay).request("POST", f"/v1/sources/{action}", body)
    assert reply.status == 422 and words in reply.body.decode()

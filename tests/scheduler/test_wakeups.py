"""No lane is forgotten, reviewed without end, or held back by an attempt that no longer matters."""

import pytest

from relay.clock import Alarm, Clock
from relay.scheduler import dispatcher
from relay.testing import Drop, Gate
from tests.admin.api import api_of
from tests.scheduler.conftest import FULL, SLOW_DOWN


@pytest.fixture
def relay_settings():
    return {}


def two_routes(connections):
    return [
        {"name": "one", "hosts": ["one.test"], "fallback": "two", "connections": connections},
        {"name": "two", "hosts": ["two.test"], "connections": connections},
    ]


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: (calls.append(given), real(*given, **more))[1])
    return calls


def test_lanes_behind_one_quota_do_not_wake_each_other_for_ever(start_relay, monkeypatch):
    monkeypatch.setattr(dispatcher, "MANY_LANES", 0)
    relay = start_relay(mx=True, destinations={"x.test": {"rate": "1/h"}})
    relay.add_mx("x.test")
    look_ups = calls_of(monkeypatch, relay.app.scheduler.dispatcher.lookups, "start")
    for sender in ("a@zero.example", "a@one.example", "a@two.example", "a@one.example"):
        relay.send("b@x.test", sender=sender)
        relay.settle()
    assert len(look_ups) < 10
    relay.advance("4h")
    assert len(relay.mail) == 4


@pytest.mark.parametrize(("action", "hung", "other"), [("pause", "one", "two"), ("resume", "two", "one")])
def test_mail_behind_a_hung_connection_takes_a_way_that_an_operator_opens(start_relay, action, hung, other):
    relay = start_relay(routes=two_routes(1))
    api = api_of(relay)
    if action == "resume":
        api.post("/v1/destinations/pause", destination="one")
    relay.sinks[f"{hung}.test"].on("end", Gate())
    for to in ("a@x.test", "b@x.test"):
        relay.send(to)
        relay.advance("30s")
    api.post(f"/v1/destinations/{action}", destination="one")
    relay.advance("15s")
    assert relay.sinks[f"{other}.test"].delivered == ["b@x.test"]


@pytest.mark.parametrize("cap", [{"connections": 1}, {"rate": "1/h"}])
def test_a_silent_host_does_not_use_up_a_domains_cap(start_relay, cap):
    relay = start_relay(routes=two_routes(5), destinations={"x.test": cap})
    relay.sinks["one.test"].on("greeting", Gate())
    relay.send("a@x.test")
    relay.advance("15s")
    assert relay.sinks["two.test"].delivered == ["a@x.test"]


@pytest.mark.parametrize(
    ("reply", "diverts"), [("451 4.0.0 Try later", True), (SLOW_DOWN, True), (FULL, False)]
)
def test_a_lone_urgent_message_that_a_route_keeps_putting_off_takes_the_fallback(start_relay, reply, diverts):
    relay = start_relay(routes=two_routes(5))
    relay.sinks["one.test"].on("rcpt", reply)
    relay.send("a@x.test", headers={"X-Relay-Class": "urgent"})
    relay.advance("15m")
    assert relay.sinks["two.test"].delivered == ["a@x.test"] * diverts


def test_a_stale_connection_costs_one_more_job(relay, monkeypatch):
    relay.send("a@x.test")
    relay.settle()
    jobs = calls_of(monkeypatch, relay.app.scheduler.crew, "assign")
    relay.sink.on("mail", Drop, None)
    relay.send("b@x.test")
    relay.settle()
    assert (len(jobs) <= 2, relay.sink.delivered) == (True, ["a@x.test", "b@x.test"])


def test_idle_connections_beyond_a_lowered_cap_hold_no_mail_back(start_relay):
    relay = start_relay(mx=True, delivery={"timeouts": {"idle": "1h"}})
    sinks = [relay.add_mx(f"d{n}.test") for n in range(4)]
    relay.send([f"a@d{n}.test" for n in range(3)])
    relay.settle()
    relay.reload(delivery={"connections": 1})
    relay.send("a@d3.test")
    relay.settle()
    assert sinks[3].delivered == ["a@d3.test"]


def test_a_bug_in_serving_a_site_is_logged_and_the_mail_still_goes(relay):
    relay.tolerate_bugs = True
    restraints = relay.app.scheduler.restraints

    def broken(*_):
        del restraints.terms
        raise RuntimeError("bug")

    restraints.terms = broken
    relay.send()
    relay.advance("2m")
    assert (len(relay.log("site.not_served")), len(relay.mail)) == (1, 1)


def test_the_old_host_of_a_route_cannot_take_the_new_one_down(start_relay):
    relay = start_relay(routes=[{"name": "one", "hosts": ["old.test"]}])
    relay.sinks["old.test"].on("greeting", gate := Gate())
    relay.send()
    relay.settle()
    relay.reload(routes=[{"name": "one", "hosts": ["new.test"]}])
    gate.open("421 4.3.2 Closed")
    assert relay.wait_for_event("delivered").host == "new.test"
    assert relay.events("destination_paused") == []


def test_lanes_whose_mail_expired_under_a_pause_are_forgotten(relay):
    api_of(relay).post("/v1/destinations/pause", destination="*")
    relay.send([f"a@d{n}.test" for n in range(5)], sender="", headers={"X-Relay-Class": "urgent"})
    relay.advance("3h")
    relay.call(relay.app.scheduler.tidy)
    assert relay.app.scheduler.backlog.lanes == {}


def test_a_host_is_not_ill_because_an_earlier_one_answered_first(start_relay, monkeypatch):
    relay = start_relay(mx=True)
    relay.add_mx("x.test", "m1.x.test", "m2.x.test").on("greeting", gate := Gate())
    relay.sinks["m2.x.test"].on("greeting", Gate())
    ill = calls_of(monkeypatch, relay.app.queue.connector(), "note_ill")
    relay.send("a@x.test")
    relay.advance("11s")
    gate.open()
    relay.wait_for_mail()
    assert (len(relay.sinks["m2.x.test"].connects), ill) == (1, [])


async def test_an_alarm_rings_once_at_its_earliest_time_and_leaves_no_pile():
    clock, rung = Clock(frozen_at=1000), []
    alarm = Alarm(clock, lambda: rung.append(clock.now()))
    for _ in range(3):
        alarm.set_by(5000)
        alarm.set_by(clock.now() + 10)
        clock.advance(10)
    assert (rung, len(clock._alarms)) == ([1010, 1020, 1030], 1)
    alarm.set_by(6000)
    clock.advance(4000)
    clock.advance(970)
    assert rung[3:] == [6000]

"""Very many dead destinations are probed less often, and those that come back still get their mail."""

import pytest

from relay.scheduler import probes, scheduler
from relay.testing import Drop
from tests.scheduler.conftest import send_each


@pytest.fixture
def dead(relay, monkeypatch):
    """Six hosts that have been down for two hours, where any number counts as very many."""
    monkeypatch.setattr(probes, "MANY_PROBES", 0)
    sinks = [relay.add_mx(f"d{n}.test") for n in range(6)]
    for sink in sinks:
        sink.on("greeting", Drop)
    send_each(relay, ["a@d0.test"], Class="transactional")
    send_each(relay, [f"a@d{n}.test" for n in range(1, 6)])
    relay.advance("2h")
    return sinks


def test_a_probe_is_put_off_by_a_quarter_of_the_wait_unless_it_is_urgent(dead):
    urgent, ordinary = dead[0].connects, dead[1].connects
    assert urgent[-1] - urgent[-2] == pytest.approx(300, rel=0.11)
    waited = ordinary[-2] + 300 - ordinary[0]
    assert ordinary[-1] - ordinary[-2] == pytest.approx(300 + waited / 4, abs=45)


def test_new_mail_with_a_short_life_is_not_put_off_for_the_age_of_older_mail(relay, dead):
    send_each(relay, ["brief@d1.test"], Lifetime="20m")
    relay.advance("10m")
    dead[1].on("greeting")
    relay.advance("10m")
    assert "brief@d1.test" in dead[1].delivered


def test_when_one_comes_back_the_others_are_probed_at_once(relay, dead):
    for sink in dead:
        sink.on("greeting")
    relay.advance("11m")
    assert sum(len(sink.mail) for sink in dead) == 6


@pytest.mark.parametrize("sources", [[], [{"address": "127.0.5.1"}, {"address": "127.0.5.2"}]])
def test_a_restart_does_not_probe_everything_at_once(start_relay, monkeypatch, sources):
    monkeypatch.setattr(scheduler, "_LINED_UP_A_SECOND", 1)
    monkeypatch.setattr(scheduler, "_AT_ONCE", 4)
    monkeypatch.setattr(probes, "_TOGETHER", 2)
    monkeypatch.setattr(probes, "_GAP", 30)
    relay = start_relay(mx=True, sources=sources)
    sinks = [relay.add_mx(f"d{n}.test") for n in range(6)]
    for sink in sinks:
        sink.on("greeting", Drop)
    send_each(relay, ["a@d0.test"], Class="urgent")
    send_each(relay, [f"a@d{n}.test" for n in range(1, 6)])
    relay.settle()
    before = [len(sink.connects) for sink in sinks]

    def probed():
        return [len(sink.connects) > count for sink, count in zip(sinks, before, strict=True)]

    relay.stop()
    relay.clock.advance(60)
    relay.start()
    relay.settle()
    assert probed() == [True] + [False] * 5
    relay.advance("15s")
    assert not all(probed())
    relay.advance("15m")
    assert all(probed())


def test_an_outage_that_is_read_back_has_no_containers_of_its_own(relay, dead):
    relay.restart()
    outages = relay.app.scheduler.restraints.blocks.outages.values()
    fields = [(one.senders, one.domains, one.mailboxes, one.jumped) for one in outages]
    assert len(fields) == 6 and len({id(field) for four in fields for field in four}) == 1

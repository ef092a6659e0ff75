"""A new address earns its volume at each site."""

from collections import Counter

import pytest

from tests.admin.api import api_of
from tests.scheduler.conftest import NEW, OLD, clients, greylist, people, send_each

STEPS = [5, 10, 20]
ALONE = [{"address": NEW, "warm_up": STEPS}]
BESIDE_OLD = [{"address": OLD}, {"address": NEW, "weight": 100, "warm_up": STEPS}]


@pytest.fixture
def sink(relay):
    return relay.add_mx("one.test")


def at_site(relay):
    """Today's step, allowance and use."""
    (site,) = api_of(relay).get("/v1/sources", source=NEW, search="one.test")["sources"][0]["sites"]
    return site["step"], site["allowance"], site["used"]


def day(relay, sink, count=30):
    send_each(relay, people(count))
    relay.advance("24h")
    return clients(relay, sink)[NEW]


@pytest.mark.relay(sources=BESIDE_OLD)
def test_only_days_that_are_mostly_used_earn_a_step(relay, sink):
    assert [day(relay, sink, count) for count in (30, 3, 0, 30, 30)] == [5, 3, 0, 10, 20]
    assert day(relay, sink) > 25
    assert at_site(relay) == (None, None, 0)
    relay.stop()
    relay.advance("31d")
    relay.start()
    assert day(relay, sink) == 5


@pytest.mark.relay(sources=BESIDE_OLD)
def test_a_restart_or_a_reload_gives_no_second_allowance(relay, sink):
    for change in (relay.restart, lambda: relay.reload(hostname="new.test"), relay.settle):
        send_each(relay, people(3))
        relay.settle()
        change()
    assert clients(relay, sink) == {NEW: 5, OLD: 4}


@pytest.mark.relay(sources=BESIDE_OLD)
def test_a_message_with_many_recipients_is_split_at_the_allowance(relay, sink):
    relay.send(people(40))
    relay.settle()
    assert Counter(mail.client for mail in sink.mail for _ in mail.recipients) == {NEW: 5, OLD: 35}


@pytest.mark.relay(sources=BESIDE_OLD)
def test_greylisted_mail_counts_once_and_returns_from_the_same_address(relay, sink):
    seen = greylist(sink)
    send_each(relay, people(30))
    relay.advance("10m")
    assert len(seen) == 30 and clients(relay, sink) == {NEW: 5, OLD: 25}
    assert at_site(relay) == (1, 5, 5)


@pytest.mark.relay(sources=ALONE)
def test_bulk_mail_leaves_room_for_urgent_mail_and_says_why_it_waits(relay, sink):
    send_each(relay, people(20), Class="bulk")
    name = relay.send("last@one.test", headers={"X-Relay-Class": "bulk"})
    assert clients(relay, sink) == {NEW: 4}
    send_each(relay, ["reset@one.test"], Class="urgent")
    assert clients(relay, sink) == {NEW: 1}
    api = api_of(relay)
    assert f"Our address {NEW} is warming up" in str(api.get(f"/v1/messages/{name}"))
    assert [(one["state"], one["queued"]) for one in api.get("/v1/status")["destinations"]] == [
        ("warming", 17)
    ]
    relay.advance("24h")
    assert clients(relay, sink) == {NEW: 8}


@pytest.mark.relay(sources=ALONE)
def test_a_new_day_goes_to_waiting_mail_in_order_of_priority(relay, sink):
    send_each(relay, people(40))
    relay.advance("23h30m")
    send_each(relay, people(4, name="receipt"), Class="transactional")
    send_each(relay, people(5, name="reset"), Class="urgent")
    sink.mail.clear()
    relay.advance("30m")
    assert [mail.recipients[0][:3] for mail in sink.mail[:9]] == ["res"] * 5 + ["rec"] * 4
    assert len(sink.mail) == 10


@pytest.mark.relay(
    sources=ALONE, routes=[{"mx": True, "fallback": "ses"}, {"name": "ses", "hosts": "ses.test"}]
)
def test_a_provider_takes_the_overflow_whatever_the_address(relay, sink):
    send_each(relay, people(12))
    relay.settle()
    assert (len(sink.mail), len(relay.sinks["ses.test"].mail)) == (5, 7)


@pytest.mark.relay(sources=BESIDE_OLD)
@pytest.mark.parametrize(
    ("stage", "reply", "step"),
    [
        ("greeting", "554 5.7.1 Client host blocked using zen.spamhaus.org", 1),
        ("mail", "451 4.7.1 Your IP has a poor reputation", 1),
        ("rcpt", "550 5.7.1 Your IP address is on a blocklist", 1),
        ("end", "421 4.7.28 Unusual rate of mail from your IP address; temporarily rate limited", 1),
        ("greeting", "421 4.3.2 Service not available", 2),
        ("rcpt", "550 5.1.1 No such user", 2),
        ("rcpt", "452 4.2.2 Mailbox full", 2),
        (
            "rcpt",
            "450 4.2.1 The user you are trying to contact is receiving mail at a rate that is too high",
            2,
        ),
        ("rcpt", "450 4.2.0 Greylisted", 2),
        ("end", "451 4.3.0 Internal server error", 2),
        ("end", "550 5.7.1 Message rejected: it contains a virus", 2),
        ("end", "421 4.7.0 The reputation of the sending domain example.com is low", 2),
    ],
)
def test_only_a_reply_about_our_address_is_an_objection(relay, sink, stage, reply, step):
    day(relay, sink, 6)
    relay.call(sink.disconnect)
    sink.on(stage, reply, None)
    send_each(relay, people(12))
    relay.advance("10m")
    assert at_site(relay)[0] == step


@pytest.mark.relay(sources=BESIDE_OLD)
@pytest.mark.parametrize(
    ("reply", "within"),
    [("421 4.7.0 Too many messages from your IP, rate limited", "1m"), ("451 4.7.1 Try again later", "40m")],
)
def test_mail_does_not_queue_behind_a_new_address_that_the_site_puts_off(relay, sink, reply, within):
    sink.on("rcpt", lambda mail: reply if mail.client == NEW else None)
    send_each(relay, people(30))
    relay.advance(within)
    assert clients(relay, sink) == {OLD: 30}


@pytest.mark.relay(sources=BESIDE_OLD)
@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize(("mail_class", "within"), [("urgent", "10m"), ("default", "2h")])
def test_a_deferral_without_a_reason_does_not_tie_mail_to_a_new_address(
    relay, sink, count, mail_class, within
):
    sink.on("rcpt", lambda mail: "451 4.7.1 Try again later" if mail.client == NEW else None)
    send_each(relay, people(count), Class=mail_class)
    relay.advance(within)
    assert clients(relay, sink) == {OLD: count}


@pytest.mark.relay(sources=BESIDE_OLD)
@pytest.mark.parametrize("wait", [30, 240, 900])
def test_greylisting_that_is_not_named_is_met_once_and_is_no_objection(relay, sink, wait):
    first = {}

    def answer(mail):
        is_early = relay.now() < first.setdefault((mail.client, mail.recipient), relay.now()) + wait
        return "451 4.7.1 Try again later" if is_early else None

    sink.on("rcpt", answer)
    assert day(relay, sink) == 5
    assert Counter(client for client, _ in first) == {NEW: 5, OLD: 25}
    relay.advance("1h")
    assert at_site(relay)[0] == 2


@pytest.mark.relay(sources=ALONE)
@pytest.mark.parametrize(("reply", "step"), [("451 4.7.1 Try again later", 1), ("451 4.3.0 Local error", 2)])
def test_a_long_run_of_deferrals_is_an_objection_unless_the_server_is_broken(relay, sink, reply, step):
    day(relay, sink, 5)
    sink.on("rcpt", reply)
    send_each(relay, people(10))
    relay.advance("20m")
    assert at_site(relay)[0] == 2
    relay.advance("20m")
    assert at_site(relay)[0] == step


@pytest.mark.relay(sources=BESIDE_OLD)
def test_a_site_that_got_little_mail_is_forgotten_after_its_day(relay, sink):
    day(relay, sink, 1)
    relay.call(relay.app.scheduler.tidy)
    assert not relay.app.scheduler.restraints.warm_ups.progress[NEW]

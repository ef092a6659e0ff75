"""Mail that a receiver would take arrives, and one party's trouble stays its own."""

from collections import Counter
from datetime import datetime

import pytest

from relay.core.passwords import hash_password
from relay.sink.misbehaviour import Delay, Drop, Hang
from tests.core.receivers import Bucket, Window
from tests.scheduler.conftest import SLOW_DOWN, act, people, send_each, times

LATER = "451 4.7.1 Please try again later"
LISTED = "451 4.7.1 Client host blocked using zen.spamhaus.org"
BROKEN = "452 4.3.1 Insufficient system resources"
WITH_FALLBACK = [
    {"name": "first", "hosts": "a.test", "fallback": "second", "tls": "off"},
    {"name": "second", "hosts": "b.test", "tls": "off"},
]


@pytest.fixture
def mx(relay):
    return relay.add_mx("one.test")


@pytest.fixture
def two_hosts(relay):
    return relay.add_mx("one.test", "a.one.test", "b.one.test"), relay.sinks["b.one.test"]


def impose(relay, sink, limit):
    began = relay.now()
    sink.on("rcpt", lambda _: None if limit.takes(relay.now() - began) else SLOW_DOWN)


# Hosts.


@pytest.mark.parametrize(("stage", "fault"), [("mail", Drop), ("rcpt", BROKEN), ("end", BROKEN)])
def test_the_next_host_takes_it_within_the_same_attempt(relay, two_hosts, stage, fault):
    first, second = two_hosts
    first.on(stage, fault)
    send_each(relay, people(30))
    relay.settle()
    assert len(second.mail) == 30 and not relay.events("deferred")


@pytest.mark.parametrize("reply", ["450 4.2.0 Greylisted", "452 4.2.2 Mailbox full", SLOW_DOWN])
def test_the_next_host_is_not_asked_what_it_would_refuse_too(relay, two_hosts, reply):
    first, second = two_hosts
    first.on("rcpt", reply)
    send_each(relay, people(1))
    relay.settle()
    assert first.offers and not second.connects


@pytest.mark.parametrize("stage", ["greeting", "mail", "rcpt", "data"])
def test_the_next_host_is_started_on_after_ten_silent_seconds(relay, two_hosts, stage):
    first, second = two_hosts
    first.on(stage, Hang)
    send_each(relay, people(1))
    relay.advance("9s")
    assert not second.connects
    relay.advance("3s")
    assert relay.wait_for_mail() in second.mail


def test_no_other_host_is_tried_once_the_body_has_gone(relay, two_hosts):
    first, second = two_hosts
    first.on("end", Delay(120))
    send_each(relay, people(1))
    relay.advance("121s")
    assert len(first.mail) == 1 and not second.connects


@pytest.mark.relay(routes=WITH_FALLBACK)
@pytest.mark.parametrize("stage", ["greeting", "mail"])
def test_a_silent_provider_is_passed_over_for_as_long_as_it_is_silent(relay, stage):
    relay.sinks["a.test"].on(stage, Hang)
    for recipient in people(4):
        send_each(relay, [recipient])
        relay.advance("12s")
        assert relay.wait_for_mail(recipient) in relay.sinks["b.test"].mail
        relay.advance("1m")


def test_a_stranger_that_lists_a_providers_name_does_not_speak_for_it(relay):
    provider = relay.add_mx("one.test", "smtp.google.com")
    relay.add_host("mx.stranger.test").on("rcpt", SLOW_DOWN)
    relay.call(relay.names.add, "stranger.test", "MX", "1 none.google.com.", "2 mx.stranger.test.")
    send_each(relay, people(10, "stranger.test"))
    relay.advance("5m")
    send_each(relay, people(20))
    relay.settle()
    assert len(provider.mail) == 20


# Connections.


@pytest.mark.relay(destinations={"*": {"connections": 4}})
def test_a_site_keeps_a_connection_for_urgent_mail(relay, mx):
    mx.on("end", Hang, to="u*")
    send_each(relay, people(10), Class="bulk")
    relay.advance("1m")
    send_each(relay, ["reset@one.test"], Class="urgent")
    relay.settle()
    assert mx.delivered == ["reset@one.test"]


@pytest.mark.relay(delivery={"connections": 20})
@pytest.mark.parametrize("stage", ["greeting", "mail"])
@pytest.mark.parametrize(("mail_class", "wait"), [("urgent", "1s"), ("default", "12s")])
def test_more_silent_sites_than_connections_hold_no_other_mail(relay, mx, stage, mail_class, wait):
    silent = relay.add_host("silent.test")
    silent.on(stage, Hang)
    for n in range(30):
        relay.call(relay.names.add, f"s{n}.test", "A", silent.host)
    send_each(relay, [f"u@s{n}.test" for n in range(30)], Class="bulk")
    relay.settle()
    send_each(relay, people(1), Class=mail_class)
    relay.advance(wait)
    assert relay.wait_for_mail() in mx.mail


# Blame.


def test_silent_greylisting_is_found_out(relay, mx):
    seen = {}
    mx.on(
        "rcpt", lambda to: LATER if relay.now() < seen.setdefault(to.recipient, relay.now()) + 600 else None
    )
    send_each(relay, people(60), Class="transactional")
    relay.advance("40m")
    assert len(mx.mail) == 60


@pytest.mark.parametrize("reply", [SLOW_DOWN, LATER])
@pytest.mark.parametrize("boxes", [1, 5])
def test_mailboxes_that_always_refuse_do_not_hold_their_colleagues(relay, mx, reply, boxes):
    mx.on("rcpt", reply, to="broken*")
    send_each(relay, people(boxes, name="broken") * 10 + people(20))
    relay.advance("30s")
    assert len(mx.mail) == 20


@pytest.mark.parametrize("fault", [LATER, LISTED, Drop])
def test_messages_that_are_always_refused_do_not_hold_later_mail_to_their_mailboxes(relay, mx, fault):
    mx.on("end", lambda mail: fault if b"poison" in mail.raw else None)
    for _ in range(4):
        relay.send(people(5), text="poison")
    relay.advance("30m")
    for recipient in people(2):
        relay.send(recipient)
        relay.advance("16m")
        assert recipient in mx.delivered


def test_a_message_for_many_is_not_retried_without_pause_at_a_site_that_has_reopened(relay, mx):
    mx.on("end", LATER)
    send_each(relay, people(3, name="early"))
    relay.settle()
    act(relay, "cancel", *{event.queue_id for event in relay.events("deferred")})
    mx.on("end", lambda mail: LATER if b"poison" in mail.raw else None)
    send_each(relay, ["ana@one.test"])
    relay.advance("10s")
    assert mx.delivered == ["ana@one.test"]
    relay.send(people(5), text="poison")
    relay.advance("1m")
    assert len(times(mx, "u0@one.test")) < 8


def test_new_mail_need_not_wait_behind_one_refused_senders_backlog(relay, mx):
    mx.on("mail", LATER, sender="news@*")
    send_each(relay, people(60), sender="news@example.com")
    relay.advance("30m")
    relay.restart()
    relay.advance("1m")
    send_each(relay, ["ana@one.test"])
    relay.advance("11m")
    assert mx.delivered == ["ana@one.test"]


@pytest.mark.relay(sources=[{"address": "127.0.0.5"}, {"address": "127.0.0.6"}])
@pytest.mark.parametrize("stage", ["mail", "rcpt", "end"])
def test_a_lone_message_leaves_a_blocked_address(relay, mx, stage):
    clients = []
    mx.on(stage, lambda mail: clients.append(mail.client) or (LISTED if mail.client == clients[0] else None))
    send_each(relay, people(1), Class="urgent")
    relay.advance("3m")
    assert len(mx.mail) == 1


@pytest.mark.relay(sources=[{"address": "127.0.0.5"}, {"address": "127.0.0.6"}])
def test_a_mailbox_that_blocks_all_our_addresses_does_not_hold_its_colleagues(relay, mx):
    mx.on("rcpt", LISTED, to="broken*")
    send_each(relay, people(1, name="broken") * 6)
    relay.advance("30m")
    send_each(relay, people(6))
    relay.settle()
    assert len(mx.mail) == 6


@pytest.mark.relay(routes=WITH_FALLBACK)
def test_a_lone_message_falls_back_from_a_route_that_blocks_us(relay):
    relay.sinks["a.test"].on("end", LISTED)
    send_each(relay, people(1), Class="urgent")
    relay.advance("3m")
    assert relay.sinks["b.test"].delivered == people(1)


def test_customers_that_block_us_do_not_pause_their_provider(relay):
    for name in ("bad0", "bad1", "one"):
        provider = relay.add_mx(f"{name}.test", "smtp.google.com")
    provider.on("rcpt", "451 4.7.1 Client host blocked using zen.spamhaus.org", to="*@bad*")
    send_each(relay, people(10, "bad0.test") + people(10, "bad1.test"))
    relay.advance("20m")
    send_each(relay, people(20))
    relay.settle()
    assert len(provider.mail) == 20


def test_a_rush_before_an_unexplained_outage_is_not_taken_for_a_quota(relay, mx):
    send_each(relay, people(120, name="before"))
    relay.settle()
    mx.on("mail", LATER)
    send_each(relay, people(100))
    relay.advance("30m")
    mx.on("mail")
    relay.advance("8m")
    assert len(mx.mail) == 220


@pytest.mark.parametrize(("stage", "reply"), [("greeting", "421 4.3.2 Down"), ("rcpt", SLOW_DOWN)])
def test_trouble_is_forgotten_within_minutes_without_any_traffic(relay, mx, stage, reply):
    mx.on(stage, reply)
    send_each(relay, people(5), Class="urgent")
    relay.advance("2h")  # The mail expires after one.
    (resumed,) = relay.events("destination_resumed")
    last_try = max([*mx.connects, *(offer.time for offer in mx.offers)])
    assert datetime.fromisoformat(resumed.time).timestamp() < last_try + 660


# Pace.


@pytest.mark.parametrize(
    ("limit", "least"),
    [(Window(30, 60), 0.85), (Bucket(0.5, 15, ban=60), 0.55)],
    ids=["a window", "a ban for going over"],
)
def test_most_of_a_hidden_limit_is_used(relay, mx, limit, least):
    impose(relay, mx, limit)
    send_each(relay, people(620), Class="bulk")
    relay.advance(1199)
    assert len(mx.mail) >= least * limit.most(1199)


def test_domains_and_senders_that_share_a_limit_get_one_pace(relay, mx):
    for n in range(3):
        relay.add_mx(f"d{n}.test", "mx.one.test")
    impose(relay, mx, Bucket(1, 10))
    for n in range(12):
        send_each(relay, people(25, f"d{n % 3}.test", f"u{n}-"), sender=f"news@s{n % 4}.test")
    relay.advance("4m")
    assert len(mx.mail) >= 220 and len(relay.call(relay.app.scheduler.overview.own_blocks)) == 1


def test_a_limit_that_is_also_told_at_the_greeting_is_no_outage(relay, mx):
    words, limit, refused_at = "421 4.7.0 Rate limit exceeded", Bucket(1, 5), [0.0]

    def at_mail(_):
        if not limit.takes(relay.now()):
            refused_at[0] = relay.now()
            return words
        return None

    mx.on("mail", at_mail)
    mx.on("greeting", lambda _: words if relay.now() < refused_at[0] + 0.5 else None)
    send_each(relay, people(130))
    relay.advance("2m")
    assert len(mx.mail) >= 100


def test_stray_refusals_slow_nothing(relay, mx):
    mx.on("rcpt", lambda _: None if len(mx.offers) % 50 else SLOW_DOWN)
    send_each(relay, people(200))
    relay.advance("30s")
    assert len(mx.mail) == 200


def test_a_known_hourly_quota_leaves_room_for_urgent_mail(relay, mx):
    impose(relay, mx, Window(120, 3600, slides=True))
    send_each(relay, people(300), Class="bulk")
    relay.advance("90m")
    send_each(relay, ["reset@one.test"], Class="urgent")
    relay.advance("30s")
    assert "reset@one.test" in mx.delivered


@pytest.mark.relay(
    users={name: {"password_hash": hash_password(name)} for name in "ab"},
    listeners=[{"auth_without_tls": True}],
    destinations={"*": {"rate": "1/s"}},
)
def test_users_take_turns_and_then_their_sender_domains(relay, mx):
    for user, domain in [("a", "a0"), ("a", "a1"), ("a", "a2"), ("b", "b0")]:
        with relay.smtp() as client:
            client.login(user, user)
            for recipient in people(15):
                client.sendmail(f"app@{domain}.test", [recipient], "Subject: Hello\r\n\r\nHello\r\n")
    relay.advance("18.5s")
    turns = Counter(mail.sender for mail in mx.mail[1:])
    assert turns == {"app@b0.test": 9, "app@a0.test": 3, "app@a1.test": 3, "app@a2.test": 3}


def _bucket(relay, rate):
    """Takes so many a second, with a second's worth saved up."""
    tokens, seen = rate, relay.now()

    def answer(_):
        nonlocal tokens, seen
        now = relay.now()
        tokens, seen = min(rate, tokens + (now - seen) * rate), now
        if tokens < 1:
            return SLOW_DOWN
        tokens -= 1
        return None

    return answer


@pytest.mark.parametrize("stage", ["mail", "end"])
def test_a_limit_on_messages_splits_none(relay, stage):
    relay.add_mx("one.test").on(stage, _bucket(relay, 3))
    for number in range(40):
        relay.send(people(5, name=f"u{number}."))
    relay.advance("1m")
    assert [len(mail.recipients) for mail in relay.mail] == [5] * 40

import smtplib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.admin.api import FULL
from tests.users.parts import Operator, logged_in, recipients

UNKNOWN = "550 5.1.1 No such user"


def test_a_quota_counts_recipients_over_a_restart(start_relay, engine):
    admin = Operator(relay := start_relay(**engine))
    a = admin.free_user("a", rate=["50/h", "80/d"])
    assert a.status_of(40) == 202
    relay.restart()
    assert [a.status_of(count) for count in (11, 10, 1)] == [429, 202, 429]
    relay.advance("62m")
    assert [a.status_of(count) for count in (31, 30)] == [429, 202]
    assert a.get("/v1/users/a")["quotas"] == [{"rate": "50/h", "used": 30}, {"rate": "80/d", "used": 80}]
    assert len(relay.events("accepted")) == 80


def test_clients_at_once_cannot_pass_a_quota_together(admin):
    a = admin.free_user("a", rate="10/h")
    with ThreadPoolExecutor(12) as pool:
        assert sorted(pool.map(a.status_of, [3] * 12)) == [202] * 3 + [429] * 9


def test_a_repeat_costs_nothing_and_a_refused_message_leaves_its_key_free(relay, admin):
    a = admin.free_user("a", rate="5/h")
    first = a.submit(recipients(5), idempotency_key="1")
    assert a.submit(recipients(5), idempotency_key="1") == first
    assert a.status_of(idempotency_key="2", text="x" * 300_000) == 429
    assert not any(relay.app.queue.store.folder.bodies.iterdir())
    relay.advance("62m")
    assert a.status_of(idempotency_key="2") == 202
    relay.settle()
    assert len(relay.sink.delivered) == 6


def test_over_smtp_a_message_is_cut_to_what_a_quota_could_ever_take(relay, admin):
    with closing(logged_in(relay, "a", admin.free_user("a", rate="2/h").token)) as client:
        refused = client.sendmail("app@a.test", recipients(3).split(), b"From: app@a.test\r\n\r\nHi\r\n")
        assert [code for code, _ in refused.values()] == [452]
        assert client.mail("app@a.test")[0] == 451


@pytest.mark.relay(rules=[{"subject": "*reset*", "class": "urgent"}])
def test_classes_bound_what_a_user_gets_however_it_asks(relay, admin):
    a = admin.free_user("a", classes=["bulk", "transactional"])
    assert (a.status_of(**{"class": "urgent"}), a.status_of()) == (403, 202)
    with closing(logged_in(relay, "a", a.token)) as client, pytest.raises(smtplib.SMTPDataError):
        client.sendmail(
            "app@a.test", ["ana@example.net"], b"From: app@a.test\r\nX-Relay-Class: URGENT\r\n\r\n"
        )
    a.submit(subject="reset")
    a.submit(**{"class": "transactional"})
    assert [row.message.mail_class for row in relay.rows()] == ["bulk", "bulk", "transactional"]


def test_a_suspended_users_mail_stays_until_it_is_resumed(start_relay, engine):
    admin = Operator(relay := start_relay(**engine))
    a, b = admin.free_user("a"), admin.free_user("b")
    relay.sink.on("rcpt", FULL, None, to="ana@example.net")
    waiting = a.submit()
    relay.settle()
    for _ in range(2):
        admin.post("/v1/users/a/suspend", reason="Its token leaked")
    relay.restart()
    b.submit("bo@example.net")
    assert a.status_of() == 403
    a.post("/v1/queue/retry", all=True)
    relay.advance("10m")
    assert relay.sink.delivered == ["bo@example.net"]
    kind, words = admin.waiting(waiting)
    assert kind == "user" and "The user a is suspended: Its token leaked." in words
    assert [one["name"] for one in admin.get("/v1/status")["held_senders"]] == ["a"]
    admin.post("/v1/users/a/resume")
    relay.wait_for_mail("ana@example.net")
    told = a.get("/v1/events", type="user_suspended,user_resumed")["events"]
    assert [event["type"] for event in told] == ["user_suspended", "user_resumed"]
    assert b.get("/v1/events", type="user_suspended")["events"] == []


def test_a_suspended_user_is_still_told_of_mail_that_expires(relay, admin):
    a = admin.free_user("a")
    admin.post("/v1/destinations/pause", destination="example.net")
    a.submit(lifetime="1m")
    admin.post("/v1/users/a/suspend")
    relay.advance("2m")
    assert "suspended" in relay.wait_for_mail("app@a.test").raw.decode()


def test_bounces_suspend_a_user_once_there_are_enough_recipients(relay, admin):
    a = admin.free_user("a", suspend_at={"bounces": 0.1})
    relay.sink.on("rcpt", UNKNOWN, to="gone*")
    a.submit(f"{recipients(20, 'gone')} {recipients(179)}")
    relay.settle()
    relay.restart()
    assert not admin.get("/v1/users/a")["suspended"]
    a.submit()
    assert relay.wait_for_event("user_suspended", user="a").reason.startswith("20 bounces in 200")
    admin.post("/v1/users/a/resume")
    a.submit("gone@example.net")
    relay.settle()
    assert not admin.get("/v1/users/a")["suspended"]


def test_later_complaints_suspend_a_user_but_a_block_on_us_does_not(relay, admin):
    a = admin.free_user("a", suspend_at={"bounces": 0.005, "complaints": 0.01})
    relay.sink.on("rcpt", "550 5.7.1 Your message is spam", to="blocked*")
    sent = a.submit(f"{recipients(2, 'blocked')} {recipients(198)}")
    relay.advance("2h")
    assert len(relay.events("failed")) == 2
    for number in range(2):
        assert not admin.get("/v1/users/a")["suspended"]
        admin.post("/v1/feedback", recipient=f"u{number}@example.net", type="complained", queue_id=sent)
        relay.settle()
    assert "2 complaints" in admin.get("/v1/users/a")["suspension"]["reason"]


def test_a_user_cannot_resend_past_its_limits(relay, admin):
    a = admin.free_user("a", rate="3/h")
    relay.sink.on("rcpt", "554 5.6.0 Bad content", to="*@example.net")
    a.submit(recipients(2))
    relay.advance("10m")
    assert "3/h" in a.post("/v1/queue/resend", all=True)["skipped"][0]["why"]
    admin.post("/v1/users/a/suspend")
    assert "suspended" in a.post("/v1/queue/resend", recipient="u0@example.net")["skipped"][0]["why"]
    admin.post("/v1/users/a/resume")
    assert a.post("/v1/queue/resend", recipient="u0@example.net")["changed"] == 1

"""What a user's token can see and do."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from relay.admin.operations import catalog
from relay.admin.operations.requests import Nothing
from relay.core.units import format_time
from tests.admin.api import FULL
from tests.feedback.posting import PUBLIC
from tests.feedback.test_unsubscribe import click, path_in
from tests.users.parts import Operator, recipients


def test_only_these_operations_are_open_to_users(relay, admin):
    a, allowed = admin.free_user("a"), set()
    for operation in relay.app.operations.offered:
        path = re.sub(r"\{\w+\}", "a", operation.path)
        if a.request(operation.method, path, {} if operation.has_body else None).status != 403:
            allowed.add(operation.name)
    assert allowed == {
        "messages.submit", "messages.show", "events.list", "queue.list", "queue.groups", "queue.retry",
        "queue.hold", "queue.release", "queue.cancel", "queue.resend", "suppressions.list", "report",
        "users.show", "domains.list", "domains.show", "domains.verify",
    }  # fmt: skip
    for path in ("/metrics", "/v1/suppressions/export", "/v1/users/b"):
        assert a.request("GET", path).status == 403


def test_an_operation_that_cannot_be_narrowed_cannot_be_opened_to_users():
    with pytest.raises(TypeError):
        catalog.Operation("new", "GET", "/v1/new", Nothing, dict, "", for_users=True)


def test_anothers_mail_is_not_listed_counted_named_or_changed(relay, admin):
    a, b = admin.free_user("a"), admin.free_user("b")
    relay.sink.on("rcpt", FULL, to="*")
    a.submit("of.a@example.net")
    theirs = b.submit("of.b@example.net")
    relay.settle()
    assert a.listed(user="b") == ["of.a@example.net"]
    assert a.get("/v1/queue/groups", by="user")["groups"] == [{"value": "a", "recipients": 1}]
    assert a.get("/v1/queue/groups", by="domain")["total"] == 1
    for action in ("retry", "hold", "release", "cancel", "resend"):
        reply = a.request("POST", f"/v1/queue/{action}", {"queue_id": theirs})
        assert reply.status == 404 and b"of.b" not in reply.body
    assert a.request("POST", "/v1/queue/cancel", {}).status == 422
    assert a.post("/v1/queue/cancel", all=True, user="b")["matched"] == 1
    assert [(event.user, event.reason) for event in relay.events("cancelled")] == [("a", "user")]
    assert admin.listed() == ["of.b@example.net"]


def test_a_user_releases_only_what_it_alone_holds(start_relay, engine):
    admin = Operator(relay := start_relay(**engine))
    a = admin.free_user("a")
    admin.post("/v1/destinations/pause", destination="example.net")
    own, operators, both, freed = (a.submit(address) for address in recipients(4).split())
    assert admin.post("/v1/queue/hold", queue_id=operators)["changed"] == 1
    assert a.post("/v1/queue/hold", all=True)["changed"] == 3
    assert "Held by its user" in admin.waiting(own)[1]
    assert [admin.post("/v1/queue/hold", queue_id=both)["changed"] for _ in range(2)] == [1, 0]
    assert admin.post("/v1/queue/release", queue_id=freed)["changed"] == 1
    assert [admin.get("/v1/status")[state] for state in ("queued", "held")] == [1, 3]
    relay.restart()
    admin.post("/v1/destinations/resume", destination="example.net")
    assert "an operator holds it" in a.post("/v1/queue/release", queue_id=both)["skipped"][0]["why"]
    done = a.post("/v1/queue/release", all=True)
    assert (done["matched"], done["changed"]) == (1, 1)
    relay.settle()
    assert sorted(relay.sink.delivered) == ["u0@example.net", "u3@example.net"]
    assert [event.reason for event in relay.events("released")] == ["", "user"]
    assert admin.post("/v1/queue/release", all=True)["changed"] == 2


def test_a_reply_to_anothers_mail_is_never_quoted(relay, admin):
    a = admin.free_user("a")
    relay.sink.on("end", "451 4.7.1 Slow down, too busy for the Secret Sale")
    for name in "bcd":
        user = admin.free_user(name)
        for address in recipients(4, name).split():
            user.submit(address)
            relay.settle()
    waiting = a.submit(lifetime="1s", send_at=format_time(relay.now() + 0.5))
    assert "Secret" in str(admin.get(f"/v1/messages/{waiting}"))
    assert a.listed(reply="Secret") == []
    seen = [a.get(f"/v1/messages/{waiting}"), a.get("/v1/queue"), a.get("/v1/queue/groups", by="reply")]
    a.post("/v1/queue/hold", queue_id=waiting)
    relay.advance("2s")
    assert "a reply to other mail" in relay.events("failed", user="a")[0].reply
    assert "Secret" not in str([*seen, a.get("/v1/events")])
    assert "451 4.7.1" in seen[1]["recipients"][0]["reply"]


def test_a_users_retry_does_not_hurry_a_destination_that_is_down(relay, admin):
    a = admin.free_user("a")
    relay.sink.on("greeting", "421 4.3.2 Not now")
    a.submit()
    relay.settle()
    before = relay.rows()[0].attempts
    a.post("/v1/queue/retry", all=True)
    relay.settle()
    assert relay.rows()[0].attempts == before


def test_a_user_sees_only_its_own_domains_and_opt_outs(admin):
    a = admin.customer("a", sender_domains=["own.test", "shared.test"])
    admin.customer("b", sender_domains=["*red.test"])
    assert [one["domain"] for one in a.get("/v1/domains", user="b")["domains"]] == ["a.test"]
    assert a.request("GET", "/v1/domains/b.test").status == 404
    assert a.request("POST", "/v1/domains/b.test/verify", {}).status == 404
    entries = [
        {
            "address": f"{name or 'all'}@example.net",
            "reason": "unsubscribe",
            "sender_domain": name and f"{name}.test",
        }
        for name in ("a", "b", "own", "shared", "")
    ]
    admin.post("/v1/suppressions", entries=entries)
    listed = a.get("/v1/suppressions")["suppressions"]
    assert [one["address"] for one in listed] == ["a@example.net", "own@example.net"]


def test_a_waiting_request_gives_nothing_once_its_token_has_ended(relay, admin):
    a = admin.free_user("a")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(a.request, "GET", "/v1/events?wait=20s")
        relay.until(lambda: relay.app.operations.polls._open)
        admin.delete(f"/v1/users/a/tokens/{admin.get('/v1/users/a')['tokens'][0]['id']}")
        admin.submit(user="a", **{"from": "app@a.test"})
        assert reply.result().status == 401


@pytest.mark.relay(public=PUBLIC, unsubscribe={"classes": ["default"]})
@pytest.mark.parametrize("age", ["1s", "400d"], ids=["remembered", "forgotten"])
def test_a_removed_users_unsubscribes_are_not_told_to_a_later_one_of_its_name(relay, admin, age):
    def link_for(user, address):
        user.submit(address)
        return path_in(relay.wait_for_mail(address))

    old = admin.free_user("a")
    early, late = link_for(old, "early@example.net"), link_for(old, "late@example.net")
    relay.advance(age)
    assert click(relay, early) == 200
    assert len(old.get("/v1/events", type="unsubscribed")["events"]) == 1
    admin.delete("/v1/users/a")
    new = admin.free_user("a")
    own = link_for(new, "own@example.net")
    relay.advance(age)
    assert click(relay, late) == click(relay, own) == 200
    told = new.get("/v1/events", type="unsubscribed")["events"]
    assert [event["recipient"] for event in told] == ["own@example.net"]
    assert relay.events("unsubscribed", user="a(removed)")[-1].recipient == "late@example.net"


def test_a_users_last_events_count_those_without_a_message(start_relay, engine):
    admin = Operator(start_relay(**engine))
    a, _ = admin.free_user("a"), admin.free_user("b")
    a.submit()
    admin.relay.settle()
    for path in ("a/suspend", "a/resume", "b/suspend"):
        admin.post(f"/v1/users/{path}")
    assert [event["type"] for event in a.get("/v1/events", last=1)["events"]] == ["user_resumed"]

import smtplib
import sqlite3
from contextlib import closing

import pytest

from relay.core.units import format_time
from tests.admin.api import FULL
from tests.users.parts import KEY, Operator, logged_in

LETTER = b"From: app@a.test\r\nSubject: Hi\r\n\r\nHello\r\n"


def test_a_user_and_its_tokens_outlive_a_restart(start_relay, engine):
    admin = Operator(relay := start_relay(**engine))
    first = admin.free_user("a", rate="10/h", **{"class": "bulk"})
    second = first.using(admin.post("/v1/users/a/tokens", label="new")["token"])
    relay.restart()
    shown = second.get("/v1/users/a")
    assert (shown["class"], shown["rate"], shown["in_file"]) == ("bulk", ["10/h"], False)
    assert [token["label"] for token in shown["tokens"]] == ["", "new"]
    with logged_in(relay, "a", first.token) as client:
        client.sendmail("app@a.test", ["ana@example.net"], LETTER)
    admin.delete(f"/v1/users/a/tokens/{shown['tokens'][0]['id']}")
    assert first.status_of() == 401
    assert [row["class"] for row in second.get("/v1/queue", state="all")["recipients"]] == ["bulk"]


def test_no_token_is_stored_or_logged(relay, admin):
    token = admin.free_user("a").token
    relay.stop()
    files = [path for path in relay.app.settings.data_dir.iterdir() if path.is_file()]
    assert not any(token.encode() in path.read_bytes() for path in files)
    assert token not in relay.log_text()


def test_a_token_logs_in_only_its_own_user_and_is_never_locked_out(relay, admin):
    a, b = admin.free_user("a"), admin.free_user("b")
    codes = set()
    for _ in range(12):
        with closing(relay.smtp()) as client, pytest.raises(smtplib.SMTPAuthenticationError) as refusal:
            client.login("a", b.token)
        codes.add(refusal.value.smtp_code)
    assert codes == {535, 454}
    logged_in(relay, "a", a.token).quit()


@pytest.mark.parametrize("in_the_middle", [False, True])
@pytest.mark.parametrize(
    ("change", "code"), [("token", 530), ("user", 530), ("suspend", 450), ("domains", 550)]
)
def test_a_change_holds_on_an_open_connection(relay, admin, change, code, in_the_middle):
    with closing(logged_in(relay, "a", admin.free_user("a").token)) as client:
        if in_the_middle:
            client.mail("app@a.test")
            client.rcpt("ana@example.net")
        if change == "token":
            admin.delete(f"/v1/users/a/tokens/{admin.get('/v1/users/a')['tokens'][0]['id']}")
        elif change == "user":  # A new user of that name does not bring the login back.
            admin.delete("/v1/users/a")
            admin.free_user("a")
        elif change == "suspend":
            admin.post("/v1/users/a/suspend")
        else:
            admin.put("/v1/users/a")
        assert (client.data(LETTER) if in_the_middle else client.mail("app@a.test"))[0] == code
    assert relay.rows() == []


@pytest.mark.relay(users={"app": {"token": "of-the-file"}})
def test_a_user_in_the_file_is_listed_and_can_be_suspended_but_not_changed(admin):
    admin.user("b")
    assert [(one["name"], one["in_file"]) for one in admin.get("/v1/users")["users"]] == [
        ("app", True),
        ("b", False),
    ]
    for method, path in (("PUT", "app"), ("DELETE", "app"), ("POST", "app/tokens"), ("PUT", "APP")):
        assert admin.request(method, f"/v1/users/{path}", {} if method != "DELETE" else None).status == 409
    assert admin.post("/v1/users/app/suspend")["suspended"]
    assert (
        admin.using("of-the-file")
        .request("POST", "/v1/messages", {"from": "a@b.test", "to": "c@d.test", "text": ""})
        .status
        == 403
    )


def test_a_user_in_the_file_hides_a_stored_one(relay, admin):
    stored = admin.free_user("a")
    relay.reload(users={"a": {"token": "of-the-file"}})
    assert stored.status_of() == 401


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("a%20b", {}, "name"),
        ("a", {"rate": "fast"}, "not a rate"),
        ("a", {"class": "bluk"}, "did you mean 'bulk'"),
        ("a", {"classes": ["nope"]}, "no class"),
        ("a", {"class": "urgent", "classes": ["bulk"]}, "must be one of"),
        ("a", {"sender_domains": ["ana@a.test"]}, "cannot match"),
        ("a", {"suspend_at": {"bounces": 5}}, "at most 1"),
        ("a", {"suspend_at": {"bounce": 0.1}}, "did you mean 'bounces'"),
        ("a", {"token_file": "token"}, "unknown field"),
    ],
)
def test_bad_settings_are_refused(admin, name, fields, words):
    reply = admin.request("PUT", f"/v1/users/{name}", fields)
    assert reply.status == 422 and words in reply.json["error"]
    assert admin.get("/v1/users")["total"] == 0


def test_users_are_listed_a_page_at_a_time(admin):
    for name in "cab":
        admin.put(f"/v1/users/{name}")
    first = admin.get("/v1/users", limit=2)
    rest = admin.get("/v1/users", limit=2, cursor=first["cursor"])
    assert [one["name"] for one in first["users"] + rest["users"]] == ["a", "b", "c"]
    assert (first["total"], rest["cursor"]) == (3, None)


def test_a_new_user_gets_nothing_of_a_removed_one_with_its_name(start_relay, engine):
    admin = Operator(relay := start_relay(**engine))
    relay.sink.on("rcpt", FULL, to="full@example.net")
    old = admin.free_user("a", rate="3/h")
    sent = old.submit("ana@example.net full@example.net", idempotency_key="1")
    assert old.status_of(to=["bad@bad..test"]) == 422
    relay.settle()
    admin.post("/v1/users/a/suspend")
    assert admin.delete("/v1/users/a")["cancelled"] == 1
    new = admin.free_user("a", rate="3/h")
    relay.advance("10m")
    assert old.status_of() == 401
    assert new.listed(state="all") == new.get("/v1/events")["events"] == []
    assert not any(row["accepted"] for row in new.get("/v1/report", since="1d")["rows"])
    assert new.request("GET", f"/v1/messages/{sent}").status == 404
    assert new.submit("ana@example.net full@example.net", idempotency_key="1") != sent
    assert admin.get(f"/v1/messages/{sent}")["user"] == "a(removed)"


def test_a_damaged_record_harms_only_its_own_user(relay, admin):
    a, b = admin.free_user("a"), admin.free_user("b")
    waiting = a.submit(send_at=format_time(relay.now() + 60))
    relay.stop()
    with closing(sqlite3.connect(relay.app.queue.store.folder.database)) as db, db:
        db.execute("UPDATE records SET value = '{' WHERE name = 'a'")
    relay.start()
    b.submit("bo@example.net")
    relay.advance("2m")
    assert relay.sink.delivered == ["bo@example.net"]
    assert admin.waiting(waiting)[0] == "user"
    admin.free_user("a")
    relay.wait_for_mail("ana@example.net")


def test_odd_text_in_a_path_or_a_search_is_no_fault_of_the_relays(start_relay, engine):
    admin = Operator(start_relay(store=engine.get("store", {}) | {"key": KEY}))
    admin.put("/v1/users/a")
    for odd in ("%00", "%ff", "%ED%A0%80", "%22", "x" * 5000):
        requests = [
            ("GET", f"/v1/{path}?{field}={odd}")
            for path in ("users", "domains", "audit")
            for field in ("search", "cursor")
        ]
        requests += [
            (method, f"/v1/{path}/{odd}")
            for path in ("users", "domains")
            for method in ("GET", "PUT", "DELETE")
        ]
        requests += [("POST", f"/v1/users/{odd}/{action}") for action in ("suspend", "resume", "tokens")]
        for method, path in [*requests, ("DELETE", f"/v1/users/a/tokens/{odd}")]:
            assert admin.request(method, path).status in (200, 404, 422), (method, path)
    for body in (b"[]", b"{", b"null"):
        assert admin.request("PUT", "/v1/users/a", body).status == 422


def test_each_change_is_audited_without_its_secrets(relay, admin):
    user = admin.free_user("a")
    secret = admin.put(
        "/v1/users/a/webhook", url="http://127.0.0.1:1/hidden", secret="whsec_c2VjcmV0", events=["bounced"]
    )["secret"]
    user.submit()
    user.post("/v1/queue/cancel", tag="sale")
    user.post("/v1/queue/cancel", tag="sale", dry_run=True)
    admin.request("DELETE", "/v1/users/nobody")
    relay.restart()
    entries = admin.get("/v1/audit")["entries"]
    assert [(one["operation"], one["by"], one["status"]) for one in entries] == [
        ("users.remove", "admin", 404),
        ("queue.cancel", "user a", 200),
        ("users.webhook.put", "admin", 200),
        ("users.tokens.add", "admin", 200),
        ("users.put", "admin", 200),
    ]
    assert (entries[1]["via"], entries[1]["client"]) == ("token", "127.0.0.1")
    assert entries[1]["request"] == {"tag": "sale", "user": "a"}
    assert len(relay.log("audit")) == 5
    assert not any(text in str(entries) + relay.log_text() for text in (secret, "/hidden", user.token))
    page = admin.get("/v1/audit", search="users.", limit=3)
    assert admin.get("/v1/audit", search="users.", cursor=page["cursor"])["entries"] == entries[-1:]


@pytest.mark.relay(routes=[{"name": "own", "hosts": ["own.test"], "users": ["a"]}])
def test_a_route_may_name_a_user_that_is_made_later(relay, admin):
    assert [entry["user"] for entry in relay.log("users.unknown")] == ["a"]
    admin.free_user("a").submit()
    assert relay.wait_for_event("delivered").route == "own"

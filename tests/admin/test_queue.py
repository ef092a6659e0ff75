from concurrent.futures import ThreadPoolExecutor

import pytest

from relay.admin.operations import queue_changes
from relay.core.units import format_time
from relay.store import search
from relay.testing import Gate
from tests.admin.api import FULL, api_of

EVERY_STATE = "queued,held,delivered,failed,cancelled"


@pytest.fixture(params=["few", "many"])
def filled(request, start_relay, engine, monkeypatch):
    """With either engine, and either way of searching."""
    if request.param == "many":
        monkeypatch.setattr(search, "_FEW", 0)
        monkeypatch.setattr(search, "_GROUPED_AT_ONCE", 1)
    relay = start_relay(users={"shop": {"token": "t"}}, **engine)
    api = api_of(relay)
    relay.sink.on(
        "rcpt", lambda mail: f"{FULL} for <{mail.recipient}> id{mail.recipient[0]}123456789", to="*.net"
    )
    relay.sink.on("rcpt", "550 5.1.1 No such user", to="gone@*")
    first = api.submit("Ana@a.net bo@b.net ok@ok.org", tag="sale", subject="50% off", user="shop")
    relay.settle()
    relay.call(relay.clock.advance, 30)
    headers = {"Message-ID": "<two@app>"}
    api.submit("cy@a.net gone@a.net", headers=headers, **{"from": "News@news.com", "class": "bulk"})
    relay.until(lambda: len(relay.events("deferred")) == 3 and len(relay.events("delivered")) == 2)
    api.post("/v1/queue/hold", recipient="bo@b.net")
    return api, first


def test_filters_pages_and_groups(filled):
    api, first = filled
    ana, bo, cy = "Ana@a.net", "bo@b.net", "cy@a.net"
    for filters, wanted in [
        ({}, [ana, bo, cy]),
        ({"order": "newest"}, [cy, bo, ana]),
        ({"state": "held"}, [bo]),
        ({"state": "failed"}, ["gone@a.net"]),
        ({"state": "failed", "class": "bulk"}, ["gone@a.net"]),
        ({"state": "queued", "tag": "sale"}, [ana]),
        ({"domain": "A.net"}, [ana, cy]),
        ({"domain": "a.ne"}, []),
        ({"cause": "bad_mailbox", "state": EVERY_STATE}, ["gone@a.net"]),
        ({"reply": "FOR <bo"}, [bo]),
        ({"recipient": "ana@A.NET"}, [ana]),
        ({"recipient": "*o@*"}, [bo]),
        ({"recipient": "_o@*"}, []),
        ({"sender": "news@news.com"}, [cy]),
        ({"sender": "<>", "state": "delivered"}, ["News@news.com"]),
        ({"message_id": "two@app"}, [cy, "gone@a.net"]),
        ({"subject": "0% OFF"}, [ana, bo]),
        ({"subject": "5%off"}, []),
        ({"tag": ""}, [cy]),
        ({"client": "127.*", "user": "shop"}, [ana, bo]),
        ({"older_than": "10s"}, [ana, bo]),
        ({"newer_than": "10s"}, [cy]),
        ({"queue_id": first.lower()}, [ana, bo, "ok@ok.org"]),
    ]:
        assert api.listed(**filters) == wanted, filters
        paged, page = [], {"cursor": ""}
        while page["cursor"] is not None:
            page = api.get("/v1/queue", **filters, limit=1, cursor=page["cursor"])
            paged += [row["recipient"] for row in page["recipients"]]
        assert paged == wanted, filters

    def groups(by, **filters):
        return {
            one["value"]: one["recipients"] for one in api.get("/v1/queue/groups", by=by, **filters)["groups"]
        }

    assert groups("domain") == {"a.net": 2, "b.net": 1}
    assert groups("class", domain="a.net") == {"default": 1, "bulk": 1}
    assert groups("reply") == {f"{FULL} for <...> ...": 3}
    assert groups("sender") == {"app@example.com": 2, "News@news.com": 1}
    assert groups("state", state=EVERY_STATE) == {"queued": 2, "held": 1, "failed": 1, "delivered": 2}
    status = api.get("/v1/status")
    assert (status["queued"], status["held"], status["recent"]["failed"]) == (2, 1, 1)
    assert [e["type"] for e in api.get("/v1/events", last=1, type="failed")["events"]] == ["failed"]


def test_mail_behind_a_down_destination_shows_its_error(relay, api):
    relay.sink.on("greeting", "421 4.3.2 Closed for repairs")
    api.submit("first@example.net")
    relay.settle()
    name = api.submit()
    [row] = api.get(f"/v1/messages/{name}")["recipients"]
    assert (row["attempts"], row["waits_for"]) == (0, "down") and "repairs" in row["reply"]
    assert "probes" in row["explanation"] and "Next try" in row["explanation"]
    assert len(api.listed(cause=row["cause"], reply="repairs")) == 2
    assert [one["recipients"] for one in api.get("/v1/queue/groups", by="reply")["groups"]] == [2]
    [down] = api.get("/v1/status")["destinations"]
    assert (down["state"], down["queued"], down["reply"]) == ("down", 2, row["reply"])
    relay.sink.on("greeting")
    api.post("/v1/destinations/resume", destination=down["destination"])
    relay.wait_for_mail("ana@example.net")


def test_a_story_says_what_happens_next(relay, api):
    name = api.submit("greylist@example.net")
    relay.settle()
    story = api.get(f"/v1/messages/{name}")
    assert story["recipients"][0]["explanation"].startswith("Greylisted by ")
    assert [event["type"] for event in story["events"]] == ["accepted", "deferred"]
    relay.advance("5m")
    assert "at attempt 2" in api.get(f"/v1/messages/{name}")["recipients"][0]["explanation"]


def test_a_bulk_change_goes_in_steps_and_spares_later_mail(relay, api, monkeypatch):
    monkeypatch.setattr(queue_changes, "_CHANGED_AT_ONCE", 7)
    api.post("/v1/destinations/pause", destination="*")
    api.submit(" ".join(f"u{n}@example.net" for n in range(50)))
    assert api.request("POST", "/v1/queue/cancel", {}).status == 422
    step = api.post("/v1/queue/cancel", all=True, dry_run=True)
    assert (step["matched"], step["changed"]) == (50, 0)
    api.submit("later@example.net")
    counts = []
    while step["cursor"]:
        step = api.post("/v1/queue/cancel", all=True, limit=20, cursor=step["cursor"])
        counts.append(step["changed"])
    assert counts == [20, 20, 10] and api.listed() == ["later@example.net"]


def test_hold_release_and_retry(relay, api):
    relay.sink.on("rcpt", FULL, None)
    name = api.submit()
    relay.settle()
    api.post("/v1/queue/hold", queue_id=[name])
    [skipped] = api.post("/v1/queue/retry", queue_id=[name])["skipped"]
    assert "held" in skipped["why"]
    relay.advance("1h")
    assert not relay.mail
    assert api.post("/v1/queue/release", domain="example.net")["changed"] == 1
    relay.wait_for_mail()
    assert api.request("POST", "/v1/queue/retry", {"queue_id": ["0" * 16]}).status == 404


def test_mail_in_flight_gets_its_outcome_first(relay, api):
    relay.sink.on("end", gate := Gate())
    name = api.submit()
    relay.settle()
    assert api.get("/v1/queue")["recipients"][0]["waits_for"] == "sending"
    assert api.post("/v1/queue/cancel", queue_id=[name])["in_flight"] == 1
    gate.open()
    relay.wait_for_event("delivered")


@pytest.mark.parametrize("lines", [1, 10_000])
def test_resend_makes_a_new_message_of_the_failed_rows(start_relay, engine, lines):
    relay = start_relay(**engine)
    api, text = api_of(relay), "A line of the body, long enough.\n" * lines
    relay.sink.on("rcpt", "554 5.7.1 Looks like spam", to="no*")
    name = api.submit("ok@example.net no1@example.net no2@example.net", text=text, tag="t", metadata={"a": 1})
    relay.wait_for_mail("app@example.com")
    relay.sink.on("rcpt", to="no*")
    api.post("/v1/suppressions", entries=[{"address": "no2@example.net"}])
    done = api.post("/v1/queue/resend", queue_id=[name])
    assert [(one["recipient"], "suppressed" in one["why"]) for one in done["skipped"]] == [
        ("no2@example.net", True)
    ]
    event = relay.wait_for_event("delivered", queue_id=done["resent"][0]["queue_id"])
    assert (event.recipient, event.tag, event.metadata) == ("no1@example.net", "t", {"a": 1})
    assert relay.wait_for_mail("no1@example.net").text == text
    assert [row.state for row in relay.rows(name)] == ["delivered", "failed", "failed"]


def test_resend_says_when_the_body_is_gone(relay, api):
    name = api.submit("unknown@example.net")
    relay.advance("4d")
    done = api.post("/v1/queue/resend", queue_id=[name])
    assert not done["changed"] and "no longer kept" in done["skipped"][0]["why"]


def test_drain_refuses_mail_and_returns_when_the_queue_is_empty(relay, api):
    api.submit("greylist@example.net")
    assert api.post("/v1/drain", wait="10ms") == {"draining": True, "queued": 1, "held": 0}
    assert [api.request("GET", path).status for path in ("/healthz", "/livez")] == [503, 200]
    with ThreadPoolExecutor() as threads:
        drained = threads.submit(api.post, "/v1/drain", wait="1m")
        relay.advance("5m")
        assert drained.result(10)["queued"] == 0
    assert not api.request("DELETE", "/v1/drain").json["draining"]
    api.submit()


def test_a_drain_for_a_stop_waits_only_for_mail_that_can_go_now(relay, api):
    api.post("/v1/destinations/pause", destination="paused.test")
    relay.send(["greylist@example.net", "a@paused.test"])
    relay.send(headers={"X-Relay-Send-At": format_time(relay.now() + 30 * 86400)})
    relay.settle()
    relay.sink.on("end", gate := Gate())
    relay.send()
    assert api.post("/v1/drain", due=True)["sending"]
    gate.open()
    assert api.post("/v1/drain", due=True, wait="1m") == {
        "draining": True,
        "queued": 3,
        "held": 0,
        "sending": False,
    }

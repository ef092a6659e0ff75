import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from relay.admin.operations.times import roughly
from tests.admin.api import api_of


def waiting_polls(relay):
    return relay.app.operations.polls._waiting


def test_a_pause_of_one_class_ends_on_time(relay, api):
    done = api.post("/v1/destinations/pause", {"destination": "Example.NET", "class": "bulk", "for": "1h"})
    assert done["destination"] == "example.net"
    name = api.submit("news@example.net", **{"class": "bulk"})
    api.submit()
    relay.advance("59m")
    assert relay.sink.delivered == ["ana@example.net"]
    [row] = api.get(f"/v1/messages/{name}")["recipients"]
    assert (row["waits_for"], row["next_attempt"]) == ("paused", done["until"])
    relay.advance("2m")
    relay.wait_for_mail("news@example.net")


@pytest.mark.relay(routes=[{"name": "ses", "hosts": ["ses.test:25"], "rate": "3/d"}])
def test_a_route_is_limited_by_name_and_shows_its_quota(relay, api):
    reply = api.request("POST", "/v1/destinations/pause", {"destination": "sess"})
    assert reply.status == 422 and "'ses'" in reply.json["error"]
    assert api.post("/v1/destinations/limit", destination="ses", rate="1/m")["destination"] == "route:ses"
    for _ in range(4):
        api.submit()
    relay.advance("30s")
    assert len(relay.mail) == 1
    assert api.post("/v1/destinations/resume", destination="ses")["ended"] == 1
    relay.settle()
    [route] = api.get("/v1/destinations", search="example.net")["destinations"]
    assert (route["state"], route["queued"], route["quotas"]) == (
        "over_quota",
        1,
        [{"rate": "3/d", "used": 3}],
    )
    assert "quota" in api.get(f"/v1/messages/{api.submit()}")["recipients"][0]["explanation"]


def test_a_slowed_destination_shows_its_pace_and_what_it_said(relay, api):
    relay.sink.on("rcpt", "451 4.7.1 Too many messages, slow down")
    for n in range(5):
        api.submit(f"u{n}@example.net")
    relay.settle()
    [slowed] = api.get("/v1/destinations", troubled="true")["destinations"]
    assert slowed["state"] == "slowed" and slowed["learned_rate"] and "slow down" in slowed["reply"]
    assert slowed["restraints"][0]["replied"]


def test_suppressions_are_imported_paged_exported_and_removed(api):
    sheet = "Email;Note\nAna@example.net;=1+1\nnot an address;x\nb/o+x@example.net;\n"
    done = api.request("POST", "/v1/suppressions/import", sheet.encode(), {"Content-Type": "text/csv"}).json
    assert done["imported"] == 2 and [bad["line"] for bad in done["bad_lines"]] == [3]
    first = api.get("/v1/suppressions", limit=1)
    second = api.get("/v1/suppressions", limit=1, cursor=first["cursor"])
    assert [page["suppressions"][0]["address"] for page in (first, second)] == [
        "ana@example.net",
        "b/o+x@example.net",
    ]
    assert second["cursor"] is None
    assert b"ana@example.net,manual,,,'=1+1,20" in api.request("GET", "/v1/suppressions/export").body
    statuses = [api.request("DELETE", "/v1/suppressions/b%2Fo+x@example.net").status for _ in range(2)]
    assert statuses == [200, 404]
    assert api.request("GET", "/v1/suppressions?cursor=x").status == 422


def test_a_long_poll_wakes_for_its_type_and_ends_at_a_stop(relay, api):
    with ThreadPoolExecutor() as threads:
        page = threads.submit(api.get, "/v1/events", type="failed", wait="1m")
        relay.until(lambda: waiting_polls(relay))
        api.submit("ana@example.net unknown@example.net")
        assert [event["recipient"] for event in page.result(10)["events"]] == ["unknown@example.net"]
        page = threads.submit(api.get, "/v1/events", type="failed", wait="1m", after=page.result()["cursor"])
        relay.until(lambda: waiting_polls(relay))
        relay.stop()
        assert page.result(10)["events"] == []


def test_a_providers_feedback_becomes_events_and_suppressions(relay, api):
    name = api.submit("ana@example.net bo@example.net", headers={"Message-ID": "<m@app>"})
    relay.settle()
    bounce = {"type": "bounced", "status": "5.1.1"}
    assert api.post("/v1/feedback", bounce, recipient="Ana@example.net", queue_id=name) == {"queue_id": name}
    assert (
        api.post("/v1/feedback", type="complained", recipient="bo@example.net", message_id="m@app")[
            "queue_id"
        ]
        == name
    )
    assert api.post("/v1/feedback", type="bounced", recipient="cy@example.net", status="4.2.2") == {
        "queue_id": None
    }
    assert (
        api.request("POST", "/v1/feedback", bounce | {"recipient": "x@example.net", "queue_id": name}).status
        == 422
    )
    listed = api.get("/v1/suppressions")["suppressions"]
    assert [(one["reason"], one["sender_domain"]) for one in listed] == [
        ("bad_mailbox", ""),
        ("complaint", "example.com"),
    ]
    assert len(relay.events("bounced")) == 2 and {row.state for row in relay.rows(name)} == {"delivered"}


def test_mail_outside_only_to_can_be_waited_for_and_read(start_relay):
    relay = start_relay(delivery={"only_to": ["*@example.com"]})
    api = api_of(relay)
    raw = b"Subject: \xff\r\nContent-Type: text/plain; charset=x-unknown\r\n\r\nCaf\xc3\xa9 https://app.test/r?t=1\r\n"
    with ThreadPoolExecutor() as threads:
        caught = threads.submit(api.get, "/v1/captured", to="ana@example.net", wait="1m")
        relay.until(lambda: waiting_polls(relay))
        relay.send("other@example.net")
        name = relay.send(raw=raw)
        [mail] = caught.result(10)["messages"]
    assert (mail["queue_id"], mail["links"]) == (name, ["https://app.test/r?t=1"])
    assert mail["text"].startswith("Café") and base64.b64decode(mail["raw"]).endswith(raw)
    assert api.get("/v1/captured", after=mail["id"], wait="10ms") == {"messages": []}


def test_rough_times():
    assert [roughly(n) for n in (-1, 59, 60, 90, 725, 3660, 90_000)] == [
        "0s",
        "59s",
        "1m",
        "1m30s",
        "12m",
        "1h1m",
        "1d1h",
    ]

"""Reports on real mail, as the API gives them."""

import csv

import pytest

from tests.admin.api import api_of

USERS = {name: {"token": name * 32} for name in "ab"}


def rows(api, **query):
    return api.get("/v1/report", **query)["rows"]


@pytest.mark.relay(users=USERS, retention={"history": "1d"})
def test_reports_outlast_the_history_and_a_user_sees_only_its_own(relay, api):
    for day in range(4):
        api.submit(f"ana@example.net unknown+{day}@example.net", user="a", tag="secret")
        api.submit("bo@example.net", user="b")
        relay.advance("3d")
        relay.restart()
    assert len(api.get("/v1/events")["events"]) <= 1
    found = {
        row["user"]: (row["delivered"], row["failed"], row["bounce_rate"]) for row in rows(api, by="user")
    }
    assert (found["a"], found["b"]) == ((4, 4, 0.5), (4, 0, 0))

    own = api.using("b" * 32).get("/v1/report", by="user,tag", user="a")
    assert [(row["user"], row["tag"]) for row in own["rows"]] == [("b", "")]
    assert (own["total"]["delivered"], own["row_count"], own["time_zone"]) == (4, 1, "UTC")
    assert b"secret" not in api.using("b" * 32).request("GET", "/v1/report?by=tag&format=csv").body


def test_a_late_complaint_counts_on_its_own_day_at_the_site_that_took_the_mail(relay, api):
    name = api.submit()
    relay.advance("2d")
    api.post("/v1/feedback", type="complained", recipient="ana@example.net", queue_id=name)
    sent, heard = (row for row in rows(api, by="day,site") if row["site"])
    assert (sent["delivered"], heard["complained"], heard["complaint_rate"]) == (1, 1, None)
    assert sent["site"] == heard["site"] and sent["day"] < heard["day"]
    assert rows(api)[0]["complaint_rate"] == 1


def test_mail_that_expires_after_a_restart_counts_at_the_site_that_put_it_off(relay, api):
    api.submit("full@example.net", lifetime="1h")
    relay.settle()
    api.post("/v1/queue/hold", all=True)
    relay.restart()
    relay.advance("2h")
    (row,) = rows(api, by="site", cause="mailbox_full")
    assert (bool(row["site"]), row["deferred"], row["failed"]) == (True, 1, 1)


def test_csv_has_no_formula_and_is_never_a_part(relay, api):
    for tag in ("=1+1", 'a,"b";@c'):
        api.submit(tag=tag)
    relay.settle()
    reply = api.request("GET", "/v1/report?by=tag&format=csv")
    assert reply.headers["Content-Type"] == "text/csv"
    found = {row["tag"]: row["delivered"] for row in csv.DictReader(reply.body.decode().splitlines())}
    assert found == {"'=1+1": "1", 'a,"b";\'@c': "1"}
    assert api.request("GET", "/v1/report?by=tag&format=csv&limit=1").status == 422
    cut = api.get("/v1/report", by="tag", limit=1)
    assert (len(cut["rows"]), cut["row_count"], cut["total"]["delivered"]) == (1, 2, 2)


def test_bad_requests_name_their_field(api):
    for query in (
        "since=soon",
        "since=01/02/2027",
        "until=2027-13-01",
        "since=1d&until=2d",
        "by=colour",
        "tag=%00",
        "site=gmail.com",
        "source=192.0.2",
        "sender_domain=app@example.com",
    ):
        reply = api.request("GET", f"/v1/report?{query}")
        assert (reply.status, reply.json["error"][:2]) == (422, query[:2]), reply.body
    assert rows(api, since="0001-01-01", until="9999-12-31", by="hour,day,day") == []


def test_a_report_is_refused_for_its_own_rows_and_not_for_those_that_it_adds_up(relay, api, monkeypatch):
    monkeypatch.setattr("relay.reports.reading._MOST_ROWS", 3)
    monkeypatch.setattr("relay.reports.reading._STEPS_A_READ", 2)
    for _ in range(3):
        for tag in "abc":
            api.submit(tag=tag)
        relay.advance("1d")
    assert [row["accepted"] for row in rows(api, by="day,user")] == [3, 3, 3]
    assert "too large" in api.request("GET", "/v1/report?by=day,tag").json["error"]


@pytest.mark.relay(mx=True, sources=[{"address": "127.0.5.1"}])
def test_a_filter_matches_in_any_spelling(relay, api):
    relay.add_mx("one.test")
    relay.send("ana@one.test", sender="app@xn--bcher-kva.example")
    relay.settle()
    (row,) = rows(api, sender_domain="Bücher.example", site="MX:mx.One.test", source="127.0.5.1")
    assert row["delivered"] == 1


def test_events_stay_until_they_are_counted(start_relay, monkeypatch):
    async def broken(*_):
        raise OSError("no thread")

    relay = start_relay(retention={"history": "1h"})
    with monkeypatch.context() as patch:
        patch.setattr("relay.store.store.Store.sum_events", broken)
        relay.send()
        relay.advance("1d")
    assert rows(api_of(relay), by="sender_domain")[0]["sender_domain"] == "example.com"


def test_a_filtered_report_says_when_its_value_may_have_been_counted_as_other(relay, api):
    api.submit("ana@example.net", tag="first")
    assert not api.get("/v1/report", tag="first")["caveat"]
    for number in range(210):
        api.submit("ana@example.net", tag=f"order-{number}")
    relay.advance("2h")
    assert "too low" in api.get("/v1/report", tag="order-7")["caveat"]
    assert not api.get("/v1/report", by="tag")["caveat"] and not api.get("/v1/report", tag="other")["caveat"]

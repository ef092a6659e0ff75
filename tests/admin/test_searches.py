import pytest

from relay.admin.operations.times import parse_end
from relay.core.units import format_time, parse_time
from tests.admin.api import api_of
from tests.postgres import engine, postgres  # noqa: F401

NOW = parse_time("2027-01-01T00:00:00Z")


@pytest.fixture
def relay_settings(engine):  # noqa: F811
    return engine


def test_the_last_to_finish_come_first_over_several_pages(relay):
    api = api_of(relay)
    api.submit("g@example.net", send_at=format_time(relay.now() + 300))
    api.submit("a@example.net b@example.net c@example.net")
    relay.advance("10m")
    names, cursor = [], ""
    while cursor is not None:
        page = api.get("/v1/queue", state="delivered", order="finished", limit=1, total=True, cursor=cursor)
        names, cursor = names + [row["recipient"][0] for row in page["recipients"]], page["cursor"]
        assert page["total"] == 4
    assert names == ["g", "c", "b", "a"]
    assert api.listed(finished_within="6m") == ["g@example.net"]


def test_ages_may_be_dates_and_a_bad_filter_is_named(relay):
    api = api_of(relay)
    api.submit("full@example.net")
    assert api.listed(newer_than="1999-12-31", older_than="9999-01-01") == ["full@example.net"]
    assert api.listed(newer_than=format_time(relay.now() + 60)) == []
    for query in ("why=rain", "older_than=2027-13-45", "feedback=x", "subject=" + "x" * 1001):
        answer = api.request("GET", f"/v1/queue?{query}")
        assert answer.status == 422 and answer.json["error"].startswith(query.partition("=")[0])


@pytest.mark.relay(aliases={"team@example.com": ["full@example.org", "unknown@example.org"]})
def test_an_action_by_alias_touches_only_the_mail_for_that_alias(relay):
    api = api_of(relay)
    api.submit("team@example.com")
    api.submit("full@example.org")
    relay.settle()
    api.request("DELETE", "/v1/suppressions/unknown@example.org")
    assert api.post("/v1/queue/cancel", recipient="team@example.com")["changed"] == 1
    [copy] = api.post("/v1/queue/resend", recipient="team@example.com")["resent"]
    assert api.get(f"/v1/messages/{copy['queue_id']}")["recipients"][0]["alias"] == "team@example.com"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("6m", 360),
        ("3600s", 3600),
        ("1000 days", 1000 * 86400),
        ("1 hour 30 mins", 5400),
        ("6 Months", 180 * 86400),
        ("2027-01-02", 86400),
        ("2 Jan 2027", 86400),
        ("2.1.2027 01:00", 90000),
        ("2027-01-01T02:00:00+01:00", 3600),
    ],
)
def test_an_end_is_a_duration_or_a_date(text, seconds):
    assert parse_end(text, NOW) == NOW + seconds


@pytest.mark.parametrize("text", ["0s", "2026-12-31", "3/4/2027", "6", "6 moons", ""])
def test_an_end_that_is_past_or_unclear_is_refused(text):
    with pytest.raises(ValueError):
        parse_end(text, NOW)

"""A pause, a resume or a reload touches what it names, and nothing else."""

import pytest

BLOCKED = "421 4.7.0 Client host [192.0.2.1] blocked using zen.spamhaus.org"


@pytest.fixture
def relay_settings():
    return {"mx": True}


def kinds(api):
    found = api.get("/v1/destinations", troubled="true")["destinations"]
    return {one["destination"]: sorted(restraint["kind"] for restraint in one["restraints"]) for one in found}


def test_resume_ends_only_the_kind_that_it_names_and_says_so(relay, api):
    api.post("/v1/destinations/pause", destination="one.test")
    api.post("/v1/destinations/limit", destination="one.test", rate="1/s")
    api.post("/v1/destinations/pause", destination="two.test")
    resumed = api.post("/v1/destinations/resume", destination="one.test", only="paused")
    assert [(one["destination"], one["kind"]) for one in resumed["lifted"]] == [("one.test", "paused")]
    assert kinds(api) == {"one.test": ["limited"], "two.test": ["paused"]}


def test_the_name_in_an_event_resumes_that_destination_alone(relay, api):
    for domain in ("one.test", "two.test"):
        relay.add_mx(domain).on("greeting", BLOCKED, None)
        relay.send(f"u0@{domain}")
        relay.advance("1s")
    first, second = (event.destination for event in relay.events("destination_paused"))
    assert api.post("/v1/destinations/resume", destination=first)["ended"] == 1
    relay.settle()
    assert (list(kinds(api)), [mail.recipients for mail in relay.mail]) == ([second], [["u0@one.test"]])


@pytest.mark.parametrize(
    ("name", "advice"), [("127.0.0.1", "IP address"), ("mx.one.test", "'mx:mx.one.test'")]
)
def test_pausing_what_no_mail_can_match_is_refused(relay, api, name, advice):
    relay.add_mx("one.test")
    relay.send("ana@one.test")
    relay.settle()
    refusal = api.request("POST", "/v1/destinations/pause", {"destination": name})
    assert refusal.status == 422
    assert advice in refusal.json["error"]


def test_a_reload_leaves_the_back_off_of_other_destinations_alone(relay):
    mx = relay.add_mx("one.test")
    mx.on("greeting", BLOCKED)
    relay.send("ana@one.test")
    relay.advance("10m")
    before = len(mx.connects)
    relay.reload(destinations={"two.test": {"connections": 2}})
    relay.settle()
    assert len(mx.connects) == before


@pytest.mark.relay(mx=True, destinations={"*": {"rate": "10/h"}})
def test_what_is_kept_for_a_destination_goes_when_it_is_idle(relay):
    domains = [f"d{n}.test" for n in range(5)]
    for domain in domains:
        relay.add_mx(domain)
        relay.send(f"ana@{domain}")
    relay.settle()
    scheduler = relay.app.scheduler
    assert (len(relay.mail), len(scheduler.restraints.limits)) == (5, 5)
    relay.advance("2h")
    assert (len(scheduler.restraints.limits), len(scheduler.backlog.lanes)) == (0, 0)


def test_a_delivered_event_says_how_the_mail_went(start_relay):
    relay = start_relay(mx=False, routes=[{"name": "ses", "hosts": ["smtp.test"]}])
    relay.send()
    event = relay.wait_for_event("delivered")
    assert (event.site, event.route, event.host) == ("route:ses", "ses", "smtp.test")
    assert event.duration >= 0

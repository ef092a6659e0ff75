"""An action does what the screen says, to the mail that the screen shows, on either engine."""

import pytest

from relay.core.units import format_time
from tests.admin.api import api_of

ANA = "ana@example.net"
ROUTES = [
    {"name": "main", "hosts": ["main.test"], "fallback": "spare"},
    {"name": "spare", "hosts": ["spare.test"]},
]


@pytest.fixture
def relay_settings(engine):
    return engine


def test_an_action_takes_the_filters_as_typed_and_says_whom_it_touches(relay, page):
    api = api_of(relay)
    api.post("/v1/destinations/pause", destination="*")
    api.submit("bo@example.net cy@example.net", tag="spring-sale", **{"class": "bulk"})
    api.submit(ANA, **{"class": "urgent"})
    page.go("messages")
    page.click("Cancel…")
    page.sees("No filter is set", "dialog")
    page.sees("By class bulk: 2 urgent: 1 By tag spring-sale: 2 (none): 1", "dialog")
    page.click("Close")

    page.fill(sender="app")
    page.click("Waiting")
    page.click("More filters")
    page.fill(tag="spring-sale")
    page.click("Cancel…")
    page.sees("Sender *app* Tag spring-sale", "dialog")
    page.sees("2 recipients", ".total")
    page.click("Cancel 2 recipients")
    page.sees("Cancelled 2 recipients", "#toast")
    assert api.listed() == [ANA]


def test_a_resend_is_made_once_and_leaves_a_link(relay, page):
    relay.sink.on("end", "554 5.6.0 No", None)
    original = relay.send(ANA)
    relay.wait_for_event("failed")
    page.go("messages?state=failed")
    page.double_click("Resend…")
    page.sees("Resend 1 recipient?", "dialog")
    page.run("document.getElementById('action-resend').click()")  # As a slow answer to an earlier click.
    page.double_click("Resend 1 recipient")
    page.sees("rejected, resent", ".messages")
    assert not page.all("dialog")
    page.click("Resend…")
    page.sees("it has been resent already", "#toast")
    page.click("resent")
    page.sees("Delivered to sink.test")
    page.go(f"messages/{original}")
    page.sees("Show the copy")
    page.click("Resend again…")
    page.sees("Resent before: 1 recipient", "dialog")
    assert relay.sink.delivered.count(ANA) == 1


@pytest.mark.relay(routes=ROUTES)
def test_a_pause_says_where_the_mail_goes_and_offers_both(relay, page):
    def pause(meanwhile):
        page.click("Pause a destination…")
        page.fill(destination="main")
        page.sees("goes by the fallback, route:spare", "dialog")
        page.find(f"[value={meanwhile}]").click()
        page.click("Pause")

    page.go("destinations")
    pause("fallback")
    page.sees("its mail goes by route:spare", "table")
    relay.send(ANA)
    assert relay.wait_for_event("delivered").host == "spare.test"
    pause("waits")
    page.until(lambda: "goes by" not in page.text("table"))
    relay.send("bo@example.net")
    relay.settle()
    page.go("messages?state=queued")
    page.sees("Paused by an operator", ".messages")
    page.go("destinations")
    page.click("Resume…")
    page.click("Resume")
    assert relay.wait_for_event("delivered", recipient="bo@example.net").host == "main.test"


@pytest.mark.relay(mx=True)
def test_restraints_are_lifted_one_by_one(relay, page):
    api = api_of(relay)
    relay.add_mx("example.net").on("greeting", "554 5.7.1 Your IP address is listed at zen.spamhaus.org")
    relay.send(ANA)
    relay.settle()
    [site] = [one["destination"] for one in api.get("/v1/destinations", troubled=True)["destinations"]]
    api.post("/v1/destinations/pause", destination=site)
    api.post("/v1/destinations/pause", {"class": "bulk"}, destination=site)
    api.post("/v1/destinations/limit", destination=site, rate="5/s")
    page.go("destinations")
    for label, warning, left in [
        ("Lift the limit", "5/s", 3),
        ("Resume", "An operator paused", 2),
        ("Resume", "An operator paused", 1),
    ]:
        page.click(f"{label}…")
        page.sees(warning, "dialog")
        page.click(label)
        page.until(lambda left=left: len(page.all(".restraint")) == left)
    relay.add_mx("example.net").script.clear()
    page.click("End the back-off…")
    page.sees("it may fail for good", "dialog")
    page.click("End the back-off")
    page.until(lambda: not page.all(".restraint"))


def test_removing_one_entry_leaves_the_others_of_its_address(relay, page):
    api = api_of(relay)
    complaint = {"address": ANA, "reason": "complaint"}
    others = [complaint | {"sender_domain": "shop.example"}, {"address": ANA, "reason": "bad_mailbox"}]
    api.post("/v1/suppressions", entries=[complaint, *others])
    page.go("suppressions")
    for which, left in [("No such mailbox", ["", "shop.example"]), ("Complained", ["shop.example"])]:
        page.until(lambda left=left: len(page.all("td button")) == len(left) + 1)
        page.all("td button")[0].click()
        page.sees(which, "dialog")
        page.click("Remove")
        page.until(lambda: not page.all("dialog"))
        assert "is still listed: Complained" in page.text("#toast")
        assert [one["sender_domain"] for one in api.get("/v1/suppressions")["suppressions"]] == left


def test_a_retry_or_a_resend_that_cannot_send_is_not_promised(relay, page):
    api = api_of(relay)
    failed = relay.send("unknown@example.com")
    relay.settle()
    relay.reload(retention={"failed_bodies": "1h"})
    relay.advance("2d")
    page.go(f"messages/{failed}")
    page.sees("no longer kept, so it cannot be resent")
    assert not page.all("#action-resend")
    page.go("messages?state=failed")
    page.click("Resend…")
    page.sees("Nothing can be resent", "#toast")

    api.post("/v1/destinations/pause", destination="example.org")
    names = [api.submit("bo@example.org"), api.submit(ANA, send_at=format_time(relay.now() + 3600))]
    names.append(api.submit("full@example.net"))
    relay.settle()
    api.post("/v1/suppressions", entries=[{"address": "full@example.net"}])
    for name, words in zip(names, ["An operator paused", "Scheduled by its", "it fails unsent"], strict=True):
        page.go(f"messages/{name}")
        page.sees(words, ".fate")
        assert page.all("#action-hold") and not page.all("#action-retry")
    assert "Next try" not in page.text(".fate")
    page.go("messages?state=queued")
    page.sees("Suppressed: will not be sent")
    page.click("Retry…")
    page.click("Retry 3 recipients")
    page.sees("Not sent now", "#toast")
    assert page.text("#toast").count(": 1.") == 3 and "Retrying" not in page.text("#toast")


def test_a_pause_or_limit_names_the_one_that_it_replaces(relay, page):
    api = api_of(relay)
    api.post("/v1/destinations/pause", destination="example.net")
    api.post("/v1/destinations/limit", destination="example.net", rate="5/s")
    page.go("destinations")
    page.click("Pause a destination…")
    page.fill(destination="Example.net")
    page.sees("This replaces what is set now. An operator paused it until resumed.", "dialog")
    page.fill(**{"class": "bulk"})
    page.until(lambda: "It applies to" in page.text("dialog") and "replaces" not in page.text("dialog"))
    page.click("Close")
    page.click("Limit a destination…")
    page.fill(destination="example.net", rate="500/s")
    page.sees("An operator limited it to 5/s until lifted.", "dialog")
    [row] = api.get("/v1/destinations", troubled=True)["destinations"]
    assert [one["rate"] for one in row["restraints"]] == ["", "5/s"]

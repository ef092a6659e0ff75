"""Our addresses, and what the other pages say of mail that waits for one."""

import pytest

from tests.admin.api import api_of
from tests.scheduler.conftest import BLOCKED, NEW, OLD, people, send_each

POOL = [{"name": "news", "mx": True, "classes": ["bulk"], "sources": [NEW]}]


@pytest.fixture
def relay_settings():
    return {"mx": True, "sources": [{"address": OLD}, {"address": NEW, "warm_up": [5, 10]}], "routes": POOL}


def test_mail_that_waits_for_a_warm_up_says_so_everywhere(relay, page):
    relay.add_mx("one.test")
    send_each(relay, people(6), Class="bulk")
    relay.settle()
    page.go("")
    page.sees(f"Our address {NEW} is warming up, and has sent its day's allowance; it may send more in")
    page.click("Our address is warming up")
    page.sees("2 recipients", ".total")
    page.sees("Our address is warming up", ".messages")
    page.click("Retry…")
    page.click("Retry 2 recipients")
    page.sees("Not sent now, because our address is warming up", "#toast")
    page.go("destinations")
    page.click(NEW)
    page.sees("1 of 2 4 of 5 its day ends in", ".sites")
    page.sees("waits before all of an allowance is used")


def test_a_pause_says_where_the_mail_goes_and_is_lifted_alone(relay, page):
    relay.add_mx("one.test")
    page.go("sources")
    page.click("Limit…")
    page.fill(rate="100/h\n")
    page.sees("An operator limited it to 100/h")
    page.click("Limit…")
    page.sees("This replaces what is set now. An operator limited it to 100/h", "dialog")
    page.click("Close")
    page.click("Pause…")
    page.sees("Mail of the route news has no other address", "dialog")
    page.sees(f"Any mail that may use every address goes from {OLD}", "dialog")
    page.click("Pause")
    page.sees("An operator paused it until resumed")
    send_each(relay, ["news@one.test"], Class="bulk")
    send_each(relay, ["code@one.test"])
    relay.settle()
    assert [(mail.recipients, mail.client) for mail in relay.mail] == [(["code@one.test"], OLD)]
    page.go("")
    page.sees(f"An operator paused all mail from our address {NEW} until resumed")
    page.click(NEW)
    page.click("Resume…")
    page.click("Resume")
    assert relay.wait_for_mail(to="news@one.test").client == NEW
    [left] = api_of(relay).get("/v1/sources", source=NEW)["sources"][0]["restraints"]
    assert left["kind"] == "limited"


def test_a_block_of_one_address_is_shown_at_its_site_and_can_be_ended(relay, page):
    sink = relay.add_mx("one.test")
    sink.on("greeting", BLOCKED)
    send_each(relay, ["news@one.test"], Class="bulk")
    relay.settle()
    page.go("sources")
    page.sees(f"{NEW} Troubled")
    page.sees("zen.spamhaus.org", ".sites")
    sink.script.clear()
    page.click("End the back-off…")
    page.click("End the back-off")
    relay.wait_for_mail()


def test_mail_that_waits_for_an_address_that_no_relay_has_says_so(start_relay, postgres, browser):
    elsewhere = "192.0.2.77"
    sources, routes = [{"address": OLD}, {"address": elsewhere}], [POOL[0] | {"sources": [elsewhere]}]
    relay = start_relay(store={"url": postgres.new_database()}, sources=sources, routes=routes)
    relay.add_mx("one.test")
    send_each(relay, ["news@one.test"], Class="bulk")
    relay.settle()
    browser.log_in(relay.url, relay.token)
    browser.sees(f"No running relay has our address {elsewhere}", ".destinations")
    browser.click("No running relay has our address")
    browser.sees("news@one.test", ".messages")
    browser.go("sources")
    browser.sees(f"{elsewhere} Absent")

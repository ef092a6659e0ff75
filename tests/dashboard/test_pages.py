"""What an operator does with the dashboard."""

import pytest


def states(relay, queue_id):
    return [row.state for row in relay.rows(queue_id)]


def test_the_overview_counts_and_charts_mail(relay, browser):
    relay.send(["ana@example.net", "bo@example.net", "full@example.net"])
    relay.settle()
    browser.log_in(relay.url, relay.token)
    browser.sees("Waiting 1 none", ".tiles")
    browser.sees("Delivered 2 last", ".tiles")
    browser.sees("Delivered 2\nDeferred 1\nFailed 0\nAccepted 3", ".charts")
    browser.sees("Waiting 1", ".charts")
    browser.click("Mailbox full")
    browser.sees("full@example.net", ".messages")


def test_a_search_can_be_bookmarked_and_leads_to_the_timeline(relay, page):
    relay.send("greylist@example.net", subject="Your code")
    relay.send("bo@example.org", subject="Your receipt")
    relay.advance("6m")
    page.click("Messages")
    page.sees("Your receipt")
    page.fill(recipient="grey\n")
    page.until(lambda: len(page.all("tbody tr")) == 1)
    assert page.driver.switch_to.active_element.get_attribute("name") == "recipient"
    page.driver.refresh()
    page.sees("Your code")
    assert "Your receipt" not in page.text()
    page.click("greylist@example.net")
    page.sees("Delivered to sink.test", ".timeline")
    steps = [step.text for step in page.all(".timeline strong")]
    assert steps == ["Accepted and stored", "Deferred by sink.test (Greylisted)", "Delivered to sink.test"]


def test_grouping_paging_and_a_bad_filter(relay, page):
    relay.send([f"user{number:02}@example.net" for number in range(60)] + ["bo@example.org"])
    page.go("messages?by=domain")
    page.sees("61 recipients in 2 groups")
    page.click("example.net")
    page.click("Next page →")
    page.until(lambda: len(page.all("tbody tr")) == 10)
    page.go("messages?older_than=soon")
    page.sees("soon", "[role=alert]")


def test_actions_on_one_message(relay, page):
    queue_id = relay.send("full@example.net")
    relay.settle()
    page.go(f"messages/{queue_id}")
    page.click("Retry")
    relay.wait_for_event("deferred", attempt=2)
    page.click("Hold")
    relay.wait_for_event("held")
    page.click("Release")
    relay.wait_for_event("released")
    page.click("Cancel…")
    page.click("Close")
    assert states(relay, queue_id) == ["queued"]
    page.click("Cancel…")
    page.click("Cancel 1 recipient")
    page.sees("Cancelled by an operator", ".timeline")


def test_a_bulk_cancel_takes_only_what_was_counted(relay, page):
    meant = relay.send(["full+1@example.net", "full+2@example.net"])
    other = relay.send("full@example.org")
    relay.settle()
    page.go("messages?domain=example.net")
    page.click("Cancel…")
    page.sees("example.net", "dialog")
    later = relay.send("full+3@example.net")
    page.click("Cancel 2 recipients")
    page.sees("Cancelled 2 recipients", "#toast")
    assert [states(relay, one) for one in (meant, other, later)] == [
        ["cancelled"] * 2,
        ["queued"],
        ["queued"],
    ]


def test_a_destination_is_paused_limited_and_resumed(relay, page):
    page.go("destinations")
    page.click("Pause…")
    page.click("Pause")
    page.sees("An operator paused it until resumed")
    relay.send()
    relay.settle()
    assert not relay.mail
    page.click("Limit…")
    page.fill(rate="10\n")
    page.sees("Rate:", "dialog [role=alert]")
    page.fill(rate="/s\n")
    page.sees("An operator limited it to 10/s")
    page.click("Resume…")
    page.click("Resume")
    relay.wait_for_mail()


def test_suppressions_are_added_removed_imported_and_exported(relay, page, tmp_path):
    page.go("suppressions")
    page.sees("No address is suppressed")
    page.click("Add an address…")
    page.fill(address="a/b+c#d@example.net", detail="Asked by phone\n")
    page.sees("Asked by phone", "table")
    with relay.smtp() as client:
        client.mail("app@example.com")
        assert client.rcpt("a/b+c#d@example.net")[0] == 550
    page.click("Remove…")
    page.click("Remove")
    page.sees("No address is suppressed")
    (tmp_path / "windows.csv").write_text("jörg@example.org\n", "cp1252")
    (tmp_path / "list.csv").write_text("bo@example.org\n")
    page.click("Import…")
    page.fill(file=str(tmp_path / "windows.csv"))
    page.click("Import")
    page.sees("not UTF-8")
    page.fill(file=str(tmp_path / "list.csv"))
    page.click("Import")
    page.sees("bo@example.org", "table")
    page.saves_into(tmp_path)
    page.click("Export all")
    exported = tmp_path / "suppressions.csv"
    page.until(lambda: exported.exists() and "bo@example.org" in exported.read_text())


@pytest.mark.relay(delivery={"only_to": ["*@example.com"]})
def test_caught_mail_is_read(relay, page):
    relay.send("ana@example.net", subject="Grüße", text="Open https://app.test/r/7 today")
    relay.settle()
    page.click("Caught mail")
    page.click("Grüße")
    page.sees("Open https://app.test/r/7 today", ".body")
    page.click("Links (1)")
    assert page.find(".body a").get_attribute("href") == "https://app.test/r/7"
    page.click("Raw")
    page.sees("Subject: =?utf-8?", ".body")


# Moves the page's idea of elapsed time, and plays the next look at what is due.
TICK = """
    const later = performance.now() + 1e6;
    performance.now = () => later;
    const before = window.fetches;
    window.tick();
    return new Promise((done) => setTimeout(() => done(window.fetches - before)));
"""
WATCH = """
    window.fetches = 0;
    const realFetch = fetch;
    window.fetch = (...given) => (window.fetches++, realFetch(...given));
    window.setInterval = (callback) => { window.tick = callback; };
"""


def test_a_page_refreshes_only_while_seen_and_keeps_focus_and_selection(relay, browser):
    script = browser.driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": WATCH})
    relay.send("ana@example.net")
    browser.log_in(f"{relay.url}/#/messages", relay.token)
    browser.driver.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)
    row = browser.find("tbody a")
    relay.send("bo@example.net")

    browser.run("Object.defineProperty(document, 'hidden', {value: true, configurable: true})")
    assert browser.run(TICK) == 0
    browser.run("delete document.hidden; getSelection().selectAllChildren(arguments[0])", row)
    assert browser.run(TICK) == 0
    browser.run("getSelection().empty(); arguments[0].focus()", row)
    assert browser.run(TICK) == 1
    browser.sees("bo@example.net")
    assert browser.driver.switch_to.active_element == row and row.text == "ana@example.net"

    relay.stop()
    browser.run(TICK)
    browser.sees("The relay does not answer")
    assert "bo@example.net" in browser.text()
    relay.start()
    browser.run(TICK)
    browser.until(lambda: "does not answer" not in browser.text())


def test_one_relay_of_a_cluster_shows_and_changes_the_mail_of_another(start_relay, postgres, browser):
    store = {"url": postgres.new_database()}
    owner = start_relay(store=store, frozen=False)
    queue_id = owner.send("full@example.net")
    owner.wait_for_event("deferred")
    other = start_relay(store=store, frozen=False)
    browser.log_in(other.url, other.token)
    browser.click("Mailbox full")
    browser.sees("full@example.net", ".messages")
    browser.go("destinations")
    browser.click("Pause…")
    browser.sees("It applies to 1 waiting recipient", "dialog")
    browser.click("Pause")
    browser.sees("An operator paused it")
    browser.go("")
    browser.click("Paused by an operator")
    browser.click("Cancel…")
    browser.click("Cancel 1 recipient")
    assert owner.wait_for_event("cancelled").queue_id == queue_id


def test_a_test_message_its_feedback_and_its_events(relay, page):
    page.click("Send a test…")
    page.fill(**{"from": "app@example.com", "to": "ana@example.net\n"})
    relay.wait_for_event("delivered")
    page.click("Follow the message")
    page.click("Record feedback…")
    page.fill(status="5.1.1", reply="No such user\n")
    page.sees("Bounced after delivery", ".timeline")
    page.go("events?type=bounced")
    page.sees("Bounced ana@example.net No such user", ".events")


def test_a_drain_is_begun_and_ended(relay, page):
    page.click("Drain…")
    page.click("Refuse new mail")
    page.sees("New mail is refused: the relay is draining")
    page.click("End the drain…")
    page.click("Take new mail")
    page.sees("The drain has ended", "#toast")
    relay.send()
    relay.wait_for_mail()

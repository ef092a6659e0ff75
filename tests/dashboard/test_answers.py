"""What the screen says of mail is true and whole, on either engine."""

import io
import zipfile
from datetime import datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest

from relay.core.units import format_time, parse_time
from tests.admin.api import api_of

ANA = "ana@example.net"


@pytest.fixture
def relay_settings(engine):
    return engine


def found(page, route):
    """The first word of each row."""
    page.go(route)
    page.until(lambda: not page.all(".loading"))
    assert not page.all("[role=alert]"), page.text()
    return [row.split()[0] for row in page.rows()]


@pytest.mark.relay(aliases={"team@example.com": ["bo@example.org", "cy@example.org"]})
def test_mail_that_bounced_was_refused_or_went_to_an_alias_is_found_as_such(relay, page):
    api, name = api_of(relay), relay.send(ANA)
    relay.send("team@example.com")
    relay.send("bo@example.org")
    relay.settle()
    api.post("/v1/feedback", type="bounced", status="5.1.1", recipient=ANA, queue_id=name)
    with relay.smtp() as client:
        client.mail("app@example.com")
        assert client.rcpt(ANA)[0] == 550
    relay.wait_for_event("refused")

    assert found(page, "messages?state=bounced") == [ANA]
    assert [badge.text for badge in page.all("main .badge")] == ["Bounced"] and "5.1.1" in page.rows()[0]
    page.click(ANA)
    page.sees("It bounced later", ".fate")
    assert [badge.text for badge in page.all("main .badge")] == ["Bounced"]

    assert found(page, f"messages?recipient={ANA}&state=failed&newer_than=1h") == [ANA]
    assert "Refused, and never queued" in page.text() and "suppressed" in page.rows()[0]
    for narrower in ("tag=x", "user=other", "older_than=1h", "sender=bo", "domain=example.org"):
        assert found(page, f"messages?recipient={ANA}&state=failed&{narrower}") == [], narrower
    for text in ("Team@example.com", "team"):
        assert found(page, f"messages?recipient={text}") == ["cy@example.org", "bo@example.org"]
    assert "for team@example.com" in page.rows()[0]


def test_a_search_finds_all_or_part_in_any_spelling(relay, page):
    api, jo = api_of(relay), "jo@xn--bcher-kva.example"
    api.submit(ANA, subject="Überweisung", tag="spring-sale")
    api.submit("joana@example.network jo@bücher.example")
    relay.settle()
    for text, expected in {
        "ana@example": ["joana@example.network", ANA],
        "ANA@example.net": [ANA],
        "oana@example.net": ["joana@example.network"],
        "Ana Lopez <ana@example.net>": [ANA],
        "mailto:ana@example.net": [ANA],
        "jo@bücher.example": [jo],
        "BÜCHER": [jo],
    }.items():
        assert found(page, f"messages?recipient={quote(text)}") == expected, text
    assert found(page, "messages?subject=überweisung") == [ANA]
    assert "default · spring-sale" in page.rows()[0] and page.text(".total") == "1 recipient"
    api.post("/v1/suppressions", entries=[{"address": one} for one in ("jo@bücher.example", "*@example.net")])
    for text, expected in {"jo@bücher.example": jo, "bücher": jo, f"Ana <{ANA}>": "*@example.net"}.items():
        assert found(page, f"suppressions?search={quote(text)}") == [expected], text


def test_each_count_of_the_overview_leads_to_what_it_counts(relay, page):
    api = api_of(relay)
    api.submit("old@example.net unknown+old@example.net")
    relay.advance("2h")
    relay.sink.on("rcpt", "452 4.2.2 Mailbox full", "550 5.1.1 No such user", to="late@*")
    api.submit("late@example.net")
    api.submit(f"{ANA} unknown@example.net")
    relay.advance("10m")
    api.post("/v1/destinations/pause", {"class": "bulk"}, destination="*")
    api.submit("b1@example.net b2@example.net b3@example.net", **{"class": "bulk"})
    api.submit("full+1@example.net full+2@example.net")
    api.submit(ANA, send_at=format_time(relay.now() + 3600))
    relay.settle()

    page.go("")
    page.sees("Newest mail that failed")
    page.sees("Why mail waits")
    page.find(".tile")
    assert [row.split("@")[0] for row in page.rows(".halves > :last-child")] == [
        "late",
        "unknown",
        "unknown+old",
    ]
    assert page.rows(".halves > :first-child") == [
        "Paused by an operator 3",
        "Mailbox full 2",
        "Scheduled by its sender 1",
    ]
    counts = page.run(
        """return [...document.querySelectorAll(".tile, .halves > :first-child tbody tr")].map((one) =>
            [(one.querySelector("a") ?? one).hash, one.querySelector("strong, .numeric").innerText])"""
    )
    counts = {target: int(count) for target, count in counts if count.isdigit() and "messages" in target}
    assert len(counts) == 7
    for target, count in counts.items():
        assert len(found(page, target.removeprefix("#/"))) == count, target

    found(page, "destinations")
    everywhere, site = page.rows()
    assert "paused bulk mail" in everywhere and "3 3 bulk also in other rows" in everywhere
    assert "The pause of bulk mail to all destinations holds back 3 here" in page.text()
    assert "3 default" in site


def test_an_import_accounts_for_every_line_and_an_export_keeps_the_date(relay, page, tmp_path):
    def upload(content):
        (tmp_path / "list").write_bytes(content)
        page.click("Import…")
        page.fill(file=str(tmp_path / "list"))
        page.click("Import")

    page.go("suppressions")
    with zipfile.ZipFile(workbook := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    upload(workbook.getvalue())
    page.sees("is a spreadsheet", "dialog [role=alert]")
    page.click("Close")
    upload(f"{ANA}\nbad@\nANA@example.net\nbo@example.net\nworse@@x\n".encode())
    page.sees("Imported 2 addresses. Already listed, or repeated in the file: 1.", "dialog")
    assert [line[:7] for line in page.text(".lines").splitlines()] == ["Line 2:", "Line 5:"]
    page.click("Close")

    api = api_of(relay)
    before, exported = (
        api.get("/v1/suppressions")["suppressions"],
        api.request("GET", "/v1/suppressions/export").body,
    )
    api.request("DELETE", f"/v1/suppressions/{ANA}")
    relay.advance("3d")
    upload(exported)
    page.sees("Imported 1 address.", "#toast")
    assert api.get("/v1/suppressions")["suppressions"] == before

    relay.reload(suppression={"enabled": False})
    page.go("suppressions")
    page.sees("Suppression is off")
    assert "stops all mail" not in page.text()


@pytest.fixture
def in_tokyo(browser):
    browser.driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    yield ZoneInfo("Asia/Tokyo")
    browser.driver.execute_cdp_cmd("Emulation.setTimezoneOverride", {"timezoneId": ""})


def test_times_are_in_one_named_zone_and_an_end_is_shown_before_it_is_set(relay, in_tokyo, page):
    def type_end(text):
        page.find("[name=expires]").clear()
        page.fill(expires=text)

    name = relay.send(ANA)
    relay.settle()
    page.go(f"messages/{name}")
    clock = f"{datetime.fromtimestamp(relay.now(), in_tokyo):%H:%M}"
    page.sees(f"{clock} JST", ".fate")
    assert clock in page.text(".timeline") and "GMT+9" in page.text(".timeline")
    page.go("messages?older_than=soon")
    page.sees("Older than: 'soon'", "[role=alert]")

    page.go("suppressions")
    page.click("Add an address…")
    page.fill(address=ANA, expires="soon\n")
    page.sees("For how long: 'soon'", "dialog [role=alert]")
    for text, end in {"6m": "(in 6 min)", "30 days": "(in 30 d)", "6 months": "(in 180 d)"}.items():
        type_end(text)
        page.sees(end, "dialog")
    type_end("2099-03-01\n")
    page.sees("Mar 1, 2099, 00:00:00 GMT+9", "#toast")
    [entry] = api_of(relay).get("/v1/suppressions")["suppressions"]
    assert parse_time(entry["expires"]) == datetime(2099, 3, 1, tzinfo=in_tokyo).timestamp()


def test_event_types_are_read_as_people_type_them(relay, page):
    relay.send(ANA)
    relay.settle()
    assert len(found(page, "events?type=Delivered, accepted")) == 2
    page.go("events?type=bounce")
    page.sees('there is no type "bounce". There are accepted,', "[role=alert]")

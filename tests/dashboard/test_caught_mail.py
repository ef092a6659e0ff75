"""Reading the mail that was caught."""

import base64

import pytest

from tests.admin.api import api_of

pytestmark = pytest.mark.relay(delivery={"only_to": ["*@example.com"]})

PICTURE = b'<svg xmlns="http://www.w3.org/2000/svg" width="40" height="30"/>'
BYTES_FETCHED = """return performance.getEntriesByType("resource")
    .filter((one) => one.name.includes("/v1/captured")).reduce((sum, one) => sum + one.transferSize, 0)"""


def attachment(content, content_type, **more):
    return {"content": base64.b64encode(content).decode(), "content_type": content_type} | more


def test_attachments_open_and_save_only_when_asked_for(relay, page, tmp_path):
    large = bytes(range(256)) * 4000
    api_of(relay).submit(
        html='<img src="cid:logo%40shop">',
        cc="Bo <bo@example.net>",
        bcc="cy@example.net",
        reply_to="help@example.com",
        attachments=[
            attachment(large, "application/pdf", filename="Rechnung ä.pdf"),
            attachment(PICTURE, "image/svg+xml", content_id="logo@shop", filename="logo.svg"),
            attachment(b"<b>source</b>", "text/html", filename="page.html"),
        ],
    )
    relay.settle()
    page.go("caught")
    page.click("Hello")
    page.sees("Reply-To help@example.com To ana@example.net Cc Bo <bo@example.net> Bcc cy@example.net")
    page.until(lambda: page.run("return frames[0]?.document.querySelector('img')?.naturalWidth") == 40)
    assert 0 < page.run(BYTES_FETCHED) < 10_000
    page.saves_into(tmp_path)
    page.find(".file:not(:has(a)) button").click()
    saved = tmp_path / "Rechnung ä.pdf"
    page.until(lambda: saved.exists() and saved.read_bytes() == large)
    page.click("logo.svg")
    page.until(lambda: page.find("img.attached").get_property("naturalWidth") == 40)
    page.click("page.html")
    page.sees("<b>source</b>", ".body")


def test_a_search_says_that_nothing_matches_and_is_kept_on_the_way_back(relay, page):
    relay.send("ana@example.net", subject="Your code")
    relay.send("bo@example.net", subject="Your receipt")
    relay.settle()
    page.go("messages")
    page.sees("Not sent", ".messages")
    page.go("caught?search=nobody")
    page.sees("No caught mail matches")
    page.go("caught?search=CODE")
    page.click("Your code")
    page.click("Raw")
    page.click("← Back to the search")
    page.sees("Your code", "table")
    assert len(page.rows()) == 1 and page.find("[name=search]").get_property("value") == "CODE"


def test_a_logout_takes_the_mail_off_every_tab(relay, page):
    relay.send(text="A secret")
    relay.settle()
    page.go("caught/1")
    page.sees("A secret")
    first = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    page.driver.get(relay.url)
    page.click("Log out")
    page.sees("Admin token")
    page.driver.close()
    page.driver.switch_to.window(first)
    page.sees("Admin token")
    assert "A secret" not in page.text()

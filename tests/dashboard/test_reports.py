"""The Reports page, and the charts that it shares with the overview."""

import pytest
from selenium.webdriver.common.keys import Keys

from relay.core.units import format_time
from tests.admin.api import api_of

LONG_TAG = "<b>" + "w" * 60


@pytest.fixture
def days(relay):
    """Gives the dates of two days of mail. On the first, one of two recipients fails, and a DSN goes."""
    api, dates = api_of(relay), []
    for to, tag in (("ana@example.net unknown@example.net", LONG_TAG), ("bo@example.net", "receipt")):
        dates.append(format_time(relay.now())[:10])
        api.submit(to, tag=tag)
        relay.advance("1d")
    return dates


def test_rates_over_the_limit_are_marked_and_a_row_leads_to_its_own_report(days, page):
    page.go("reports?by=tag")
    page.sees("The bounce rate is 25%. The large providers object from 5%.")
    assert [badge.text for badge in page.all(".report .badge.bad")] == ["▲ 50%"]
    page.sees(LONG_TAG, ".report")
    page.click("receipt")
    page.sees("Delivered\n1\n", ".tiles")
    assert not page.all(".notice, .badge.bad")
    page.click("Show all mail")
    page.sees("Delivered\n3\n", ".tiles")


def test_the_keyboard_reads_a_chart_over_chosen_days(days, page):
    page.go(f"reports?from={days[0]}&to={days[1]}&by=day")
    page.sees("Recipients per hour")
    page.sees(days[1], ".report")
    page.all("time-chart")[0].send_keys(Keys.HOME)
    page.sees(", 00:00 UTC", "time-chart")
    page.click("7 days")
    page.sees("Recipients per day")
    page.sees("Failed 0", "time-chart")
    page.all("time-chart")[0].send_keys(Keys.END, Keys.LEFT, Keys.LEFT)
    page.sees("UTC\nDelivered 2\nDeferred 0\nFailed 1\nAccepted 3", "time-chart")


def test_a_download_and_a_period_take_the_fields_as_typed(days, page, tmp_path):
    page.saves_into(tmp_path)
    page.go("reports")
    page.fill(by="Tag")
    page.click("Download CSV")
    saved = tmp_path / "report.csv"
    page.until(lambda: saved.exists() and saved.read_text().startswith("tag,accepted"))
    page.fill(then="Class")
    page.click("7 days")
    page.sees("By tag and class")


def test_no_mail_and_a_bad_period(page):
    page.click("Reports")
    page.sees("There was no such mail.")
    page.go("reports?from=2030-01-02&to=2029-01-01")
    page.sees("From: it is later than To.", ".notice")


def test_it_fits_a_phone(days, page):
    page.go("reports?by=tag&then=site")
    page.sees("Limit 5%")
    size = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        page.until(lambda: page.run("return document.querySelector('.uplot').offsetWidth") < 360)
        assert page.run("return document.documentElement.scrollWidth") <= 360
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_overviews_charts_survive_a_restart(relay, browser):
    relay.send(["ana@example.net", "full@example.net"])
    relay.advance("1m")
    relay.restart()
    browser.log_in(relay.url, relay.token)
    browser.sees("Waiting 1", ".charts")
    throughput, depth = browser.all("time-chart")
    throughput.send_keys(Keys.LEFT)
    browser.sees("Accepted 2", ".charts")
    depth.send_keys(Keys.HOME)
    browser.sees("Waiting 0", ".charts")

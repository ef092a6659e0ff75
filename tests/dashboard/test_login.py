"""The login's rules, without a browser."""

import asyncio

import aiohttp
import pytest

from relay.admin.dashboard import logins
from relay.app.dev import DevRelay
from relay.config.load import build_settings


@pytest.fixture
async def web():
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
        yield session


async def status(web, method, url, headers=None, **more):
    async with web.request(method, url, headers=headers, **more) as answer:
        return answer.status


async def log_in(web, url, token):
    """The headers that the page would send from then on."""
    async with web.post(f"{url}/dashboard/login", json={"token": token}, headers={"Origin": url}) as answer:
        assert answer.status == 200
        [cookie] = answer.cookies.values()
        assert cookie["httponly"] and cookie["samesite"] == "Strict"
        proof = answer.headers["X-Relay-Proof"]
    return {"Origin": url, "Cookie": f"{cookie.key}={cookie.value}", "X-Relay-Proof": proof}


async def test_a_login_needs_both_halves_and_its_own_origin(relay, web):
    login, other = await log_in(web, relay.url, relay.token), await log_in(web, relay.url, relay.token)
    changes = [
        ({}, 200),
        ({"Cookie": ""}, 401),
        ({"X-Relay-Proof": ""}, 401),
        ({"X-Relay-Proof": "é"}, 401),
        ({"Cookie": other["Cookie"]}, 401),
        ({"Cookie": login["Cookie"].replace("=", "=9")}, 401),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ]
    for change, expected in changes:
        assert await status(web, "GET", f"{relay.url}/dashboard/history", login | change) == expected, change


async def test_a_login_outlasts_a_restart_but_not_logging_out_or_its_lifetime(relay, web, monkeypatch):
    login = await log_in(web, relay.url, relay.token)
    relay.restart()
    assert await status(web, "GET", f"{relay.url}/v1/status", login) == 200
    await status(web, "DELETE", f"{relay.url}/dashboard/login", login)
    assert await status(web, "GET", f"{relay.url}/v1/status", login) == 401
    relay.advance("8d")
    relay.restart()
    assert await status(web, "GET", f"{relay.url}/v1/status", login) == 401
    monkeypatch.setattr(logins, "LIFETIME", -1)
    assert (
        await status(web, "GET", f"{relay.url}/v1/status", await log_in(web, relay.url, relay.token)) == 401
    )


@pytest.mark.relay(http={"metrics_token": "for metrics"}, users={"app": {"token": "for a user"}})
async def test_only_the_admins_token_logs_in(relay, web):
    url, own = f"{relay.url}/dashboard/login", {"Origin": relay.url}
    for token, expected in [
        ("for metrics", 401),
        ("for a user", 401),
        ("", 401),
        (7, 422),
        ("x" * 9000, 413),
    ]:
        assert await status(web, "POST", url, own, json={"token": token}) == expected
    assert await status(web, "POST", url, {"Origin": "null"}, json={"token": relay.token}) == 403
    assert relay.app.dashboard.entrance == "/"


async def test_the_link_of_dev_mode_logs_in_to_its_clock_and_reset(tmp_path, browser):
    free = {"address": "127.0.0.1:0"}
    settings = build_settings({"hostname": "relay.test", "listeners": [free], "http": free}, tmp_path)
    async with DevRelay(settings) as relay:

        def visit():
            browser.driver.get(f"http://{relay.http_address}/#/login?key=guessed")
            browser.sees("Or open the link")
            browser.driver.get(f"http://{relay.http_address}{relay.dashboard.entrance}")
            browser.sees("No mail has been caught")
            assert browser.driver.current_url.endswith("/#/caught")
            browser.go("")
            browser.click("Move the clock…")
            browser.fill(advance="1h\n")
            browser.sees("The relay's time is now", "#toast")
            browser.click("Reset…")
            browser.click("Reset")
            browser.sees("The relay is reset", "#toast")

        await asyncio.to_thread(visit)


async def test_a_logout_holds_at_another_relay_on_the_same_store(start_relay, postgres, web):
    store = {"url": postgres.new_database()}
    one, other = (start_relay(store=store) for _ in range(2))
    login = await log_in(web, one.url, one.token)
    same_host = {"Host": one.url.removeprefix("http://")}  # As behind a load balancer.
    assert await status(web, "GET", f"{other.url}/v1/status", login | same_host) == 200
    await status(web, "DELETE", f"{one.url}/dashboard/login", login)
    assert await status(web, "GET", f"{other.url}/v1/status", login | same_host) == 401

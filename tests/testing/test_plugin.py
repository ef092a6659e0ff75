import asyncio
import smtplib
import socket
import subprocess
import sys
from datetime import datetime

import aiosmtplib
import pytest
from aiohttp import web

from relay.config.errors import SettingsError
from relay.core.passwords import hash_password
from relay.testing import AsyncLocalRelay, Delay, Gate, Hang, LocalRelay
from tests.delivery.parts import web_server


def test_a_greylisted_reset_mail_expires_after_an_hour(relay):
    relay.sink.on("rcpt", "451 4.7.1 Greylisted", to="ana@*")
    relay.send("ana@example.net", headers={"X-Relay-Class": "urgent", "X-Relay-Metadata": '{"user": 42}'})
    relay.advance("59m")
    assert not relay.events("failed")
    relay.advance("1m")
    [event] = relay.events("failed")
    assert (event.reason, event.cause, event.metadata) == ("expired", "greylisted", {"user": 42})
    assert relay.wait_for_mail("app@example.com").sender == ""


def test_advance_plays_five_days_in_order(relay):
    relay.sink.on("rcpt", "452 4.2.2 Mailbox full", to="ana@*")
    began = relay.now()
    name = relay.send()
    relay.advance("9d")
    events = relay.events(queue_id=name)
    hours = {e.type: (datetime.fromisoformat(e.time).timestamp() - began) / 3600 for e in events}
    assert (hours["delayed"], hours["failed"]) == pytest.approx((4, 120))
    assert 30 < len(relay.events("deferred")) < 45
    assert [e.time for e in events] == sorted(e.time for e in events)
    assert relay.now() == pytest.approx(began + 9 * 86400, abs=0.001)


def test_blocking_code_works_from_a_sync_test(relay):
    with smtplib.SMTP(relay.host, relay.port, "app.test") as client:
        client.sendmail(
            "app@example.com", ["bo@example.net"], "Subject: Hi\r\n\r\nSee https://app.test/x\r\n"
        )
    assert relay.wait_for_mail("bo@example.net", subject="Hi").links == ["https://app.test/x"]


async def test_blocking_and_async_code_work_from_an_async_test(async_relay):
    relay = async_relay
    with smtplib.SMTP(relay.host, relay.port, "app.test") as client:
        client.sendmail("app@example.com", ["one@example.net"], "Hi")
    await aiosmtplib.send(
        "Hi", sender="a@example.com", recipients="greylist@example.net", hostname=relay.host, port=relay.port,
        local_hostname="app.test",
    )  # fmt: skip
    waiting = asyncio.create_task(relay.wait_for_event("delivered", recipient="greylist@example.net"))
    await relay.advance("5m")
    assert (await waiting).attempt == 2
    assert relay.sink.delivered == ["one@example.net", "greylist@example.net"]


@pytest.mark.parametrize("stage", ["greeting", "rcpt", "end"])
def test_advance_goes_past_a_sink_that_hangs(relay, stage):
    relay.sink.on(stage, Hang)
    relay.send()
    relay.advance("10m")
    assert relay.sink.stalling == 1
    assert [row.state for row in relay.rows()] == ["queued"]


def test_a_delay_is_on_the_tests_clock_and_a_gate_opens_from_the_tests_thread(relay):
    gate = Gate()
    relay.sink.on("end", Delay(60, gate))
    relay.send()
    relay.advance("2m")
    assert not relay.mail
    gate.open("550 5.7.1 No")
    assert relay.wait_for_event("failed").reply == "550 5.7.1 No"


def test_a_timeout_says_what_the_mail_is_waiting_for(relay):
    relay.send("full@example.net")
    relay.settle()
    relay.timeout = 0.01
    with pytest.raises(TimeoutError, match=r"(?s)to='full@.*next attempt in .*Mailbox full.*advance"):
        relay.wait_for_mail("full@example.net")


def test_restart_keeps_the_port_the_queue_and_the_clock(relay):
    place, name = (relay.port, relay.url), relay.send("greylist@example.net")
    relay.wait_for_event("deferred")
    relay.restart(hostname="other.test")
    relay.reload(limits={"recipients": 1})
    relay.advance("5m")
    assert (relay.port, relay.url, relay.mail[0].helo) == (*place, "other.test")
    assert [(row.state, row.attempts) for row in relay.rows(name)] == [("delivered", 2)]
    assert [entry["queue_id"] for entry in relay.log("delivered")] == [name]
    with pytest.raises(smtplib.SMTPResponseException, match="Too many recipients"):
        relay.send(["a@example.net", "b@example.net"])


@pytest.mark.relay(mx=True)
def test_by_mx_each_host_has_its_own_sink(relay):
    first = relay.add_mx("example.net", "mx1.example.net", "mx2.example.net")
    relay.call(first.stop)
    relay.send()
    assert relay.wait_for_event("delivered").host == "mx2.example.net"
    assert relay.sinks["mx2.example.net"].delivered == ["ana@example.net"]


@pytest.mark.relay(routes=[{"hosts": ["smtp.provider.example:587"], "classes": ["bulk"]}])
def test_a_routes_host_becomes_a_sink(relay):
    relay.send("one@example.net", headers={"X-Relay-Class": "bulk"})
    relay.send("two@example.net")
    relay.settle()
    assert relay.sinks["smtp.provider.example"].delivered == ["one@example.net"]
    assert relay.sink.delivered == ["two@example.net"]


@pytest.mark.parametrize("uvloop", [True, False])
def test_mail_for_an_address_that_is_not_loopback_is_never_connected(start_relay, monkeypatch, uvloop):
    relay = start_relay(mx=True, uvloop=uvloop)
    # Our own sink stands in for the outside, so that nothing would leave even if the guard were broken.
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", property(lambda ip: str(ip) == "127.0.0.1"))
    outside = relay.add_mx("example.net")
    relay.send()
    assert "unreachable" in relay.wait_for_event("deferred").reply
    assert not outside.connects


@pytest.mark.relay(limits={"recipients": 7, "hops": 7})
class TestWhereSettingsComeFrom:
    @pytest.fixture
    def relay_settings(self):
        return {"limits": {"recipients": 6, "connections": 6}}

    @pytest.mark.relay(limits={"hops": 8, "header_count": 8})
    def test_the_nearest_wins(self, start_relay):
        limits = start_relay(limits={"header_count": 9}).app.settings.limits
        assert (limits.connections, limits.recipients, limits.hops, limits.header_count) == (6, 7, 8, 9)


def test_a_typo_in_the_settings_is_named(start_relay):
    with pytest.raises(SettingsError, match="recipients"):
        start_relay(limits={"recipents": 1})


def test_an_exception_in_a_script_fails_the_test(tmp_path):
    with pytest.raises(AssertionError, match="ZeroDivisionError"), LocalRelay(tmp_path) as relay:
        relay.sink.on("end", lambda mail: 1 / 0)
        relay.send()
        relay.settle()


def test_the_plugin_loads_nothing_until_it_is_used_and_needs_no_async_plugin(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import sys\n"
        "def test_unused():\n"
        "    assert {m for m in sys.modules if m.startswith('relay.')} == "
        "{'relay.testing', 'relay.testing.plugin'}\n"
        "def test_failing(relay):\n"
        "    relay.send('unknown@example.net')\n"
        "    relay.settle()\n"
        "    assert not relay.events('failed')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "no:asyncio", "-p", "no:hypothesispytest", "-Werror"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed in" in output
    assert "Captured relay log" in output and "dsn.queued" in output


async def test_the_applications_webhook_has_the_event_once_time_has_moved(start_relay):
    async def hook(request):
        told.extend((await request.json())["events"])
        return web.Response()

    told = []
    async with web_server(hook) as port:
        relay = AsyncLocalRelay(
            start_relay(webhooks=[{"url": f"http://127.0.0.1:{port}/", "events": ["failed"]}])
        )
        await relay.send("full@example.net", headers={"X-Relay-Class": "urgent"})
        await relay.advance("1h")
        assert [event["reason"] for event in told] == ["expired"]


def test_a_wait_can_ask_for_the_next_mail_or_event(relay):
    relay.send(text="https://app.test/r/1")
    first, delivered = relay.wait_for_mail("ana@example.net"), relay.wait_for_event("delivered")
    relay.send("bo@example.net")
    relay.send(text="https://app.test/r/2")
    second = relay.wait_for_mail("ana@example.net", after=first)
    assert second.links == ["https://app.test/r/2"] and relay.wait_for_mail("ana@example.net") is first
    assert relay.wait_for_event("delivered", after=delivered).queue_id != delivered.queue_id
    relay.timeout = 0.01
    with pytest.raises(TimeoutError, match="further mail"):
        relay.wait_for_mail("ana@example.net", after=second)


def test_any_login_is_taken_until_the_settings_have_users(relay):
    with relay.smtp() as client:
        client.login("django", "anything")
        client.sendmail("app@example.com", "ana@example.net", "Hi")
    relay.wait_for_mail("ana@example.net")
    relay.reload(
        users={"app": {"password_hash": hash_password("right")}}, listeners=[{"auth_without_tls": True}]
    )
    with relay.smtp() as client, pytest.raises(smtplib.SMTPAuthenticationError):
        client.login("app", "wrong")


@pytest.mark.relay(public={"address": "127.0.0.1:0"})
def test_a_stopped_relay_keeps_its_ports_and_refuses_connections(relay):
    def places():
        return [*relay.addresses, relay.app.http_address, relay.app.public.address]

    before = places()
    relay.stop()
    relay.call(relay.sink.stop)
    for place in (*before, (relay.sink.host, relay.sink.port)):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(place)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(place)
    relay.start()
    assert places() == before

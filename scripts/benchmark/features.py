"""What each way in, and each feature, costs."""

import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from benchmark.batch import SENDER, Load
from benchmark.lab import SMALL, Lab
from benchmark.names import Zone
from benchmark.report import Figure, Figures, bystanders_wait
from benchmark.source import SECRET, USER
from benchmark.subject import COMMANDS, running_relay
from benchmark.system import LOOPBACK, Failed, cpu_seconds, free_port, run, until
from relay.core.passwords import hash_password


async def _rate(lab: Lab, load: Load = SMALL, **settings: Any) -> float:
    async with running_relay(lab, **settings) as relay:
        return (await lab.deliver(load, relay.port if load.via == "smtp" else relay.http_port)).rate


async def http(lab: Lab) -> Figures:
    """HTTP submission against SMTP"""
    for load, what in (
        (replace(SMALL, via="raw"), "Whole messages"),
        (replace(SMALL, via="json"), "Messages composed from fields"),
    ):
        _, rate, ratio = await lab.compare(partial(_rate, lab), partial(_rate, lab, load))
        yield Figure(what, rate, "messages/s")
        yield Figure(f"{what}, against SMTP", 100 * ratio, "%", least=100)


async def sources(lab: Lab) -> Figures:
    """Sending from two addresses, against the system's choice"""
    for what, load, steps in (
        ("Two addresses", SMALL, False),
        ("Two addresses, to 200 domains", replace(SMALL, domains=200), False),
        ("Two addresses, both warming up", SMALL, [10**9]),
    ):
        two = [{"address": f"127.0.5.{n}", "weight": n, "warm_up": steps} for n in (1, 2)]
        _, _, ratio = await lab.compare(partial(_rate, lab, load), partial(_rate, lab, load, sources=two))
        yield Figure(f"{what}, against none", 100 * ratio, "%")


async def sendmail(lab: Lab) -> Figures:
    """The time that relay-sendmail takes"""
    async with running_relay(lab) as relay:
        settings = relay.home / "sendmail.toml"
        settings.write_text(f'url = "smtp://{LOOPBACK}:{relay.port}"\n')
        batch, times = lab.batch(Load(30)), []
        for number in batch.numbers():
            began = time.monotonic()
            await run(
                *(COMMANDS / "relay-sendmail", "-i", "-f", SENDER, *batch.recipients(number)),
                input=batch.head(number, began) + batch.body.decode(),
                env={"RELAY_SENDMAIL_CONFIG": str(settings)},
            )
            times.append(time.monotonic() - began)
        await batch.arrival()
    yield Figure("One call, median", 1000 * statistics.median(times), "ms")


async def auth(lab: Lab) -> Figures:
    """STARTTLS and AUTH, with a connection for each message"""
    tls = {"tls": "starttls", "certificate": str(lab.certificate), "key": str(lab.key)}
    measure = partial(
        _rate,
        lab,
        Load(2000, reconnect=True, login=True),
        listener=tls | {"trusted_networks": []},
        users={USER: {"password_hash": hash_password(SECRET)}},
    )
    yield Figure("A connection, STARTTLS and AUTH for each message", await lab.median(measure), "messages/s")


class _Event(msgspec.Struct):
    id: str


class _Post(msgspec.Struct):
    events: list[_Event]


async def webhook(lab: Lab) -> Figures:
    """What small loses to a webhook that takes every event"""

    async def with_webhook() -> float:
        ids: list[str] = []

        async def take(request: web.BaseRequest) -> web.Response:
            post = msgspec.json.decode(await request.content.read(), type=_Post)
            ids.extend([event.id for event in post.events])
            return web.Response(status=204)

        receiver, port = web.ServerRunner(web.Server(take, access_log=None)), free_port()
        await receiver.setup()
        await web.TCPSite(receiver, LOOPBACK, port).start()
        hook = {"url": f"http://{LOOPBACK}:{port}/", "secret": f"whsec_{SECRET}"}
        try:
            async with running_relay(lab, webhooks=[hook]) as relay:
                batch = await lab.deliver(SMALL, relay.port)
                await until("the webhook has every event", lambda: len(ids) >= 2 * batch.sent)
                lags.append(time.monotonic() - batch.arrived_at)
        finally:
            await receiver.cleanup()
        if not len(ids) == len(set(ids)) == 2 * batch.sent:
            raise Failed("the webhook did not get two events for each message, once each")
        return batch.rate

    lags: list[float] = []
    _, _, ratio = await lab.compare(partial(_rate, lab), with_webhook, more_rounds=2)
    yield Figure("Rate lost to a webhook that takes every event", 100 * (1 - ratio), "%", most=15)
    yield Figure("From the last delivery to the last event", 1000 * statistics.median(lags), "ms")


async def bounces(lab: Lab) -> Figures:
    """20,000 messages to addresses that do not exist"""
    async with running_relay(lab) as relay, lab.bystander(relay.port) as other:
        batch = await lab.deliver(Load(20_000, domains=10, zone=Zone.GONE), relay.port)
    yield Figure("Accepted, refused, suppressed and returned", batch.rate, "messages/s")
    yield bystanders_wait(other)


async def huge(lab: Lab) -> Figures:
    """Twenty messages of 50 MB at once"""
    batch = lab.batch(Load(20, size=49_900_000))  # Made first, since making it would hold up the bystander.
    async with running_relay(lab) as relay:
        async with lab.bystander(relay.port) as other:
            await lab.deliver(batch, relay.port)
        yield Figure("All delivered", batch.sent / batch.rate, "s")
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB", most=150)
        yield bystanders_wait(other)


async def idle(lab: Lab) -> Figures:
    """A relay with nothing to do"""
    async with running_relay(lab) as relay:
        yield Figure("From launch to listening", await relay.restart(), "s")
        await lab.deliver(Load(1), relay.port)
        yield Figure("CPU", await relay.cpu_percent(20 * lab.options.scale), "%", most=1)
        yield Figure("Resident memory", relay.resident_mb(), "MB")


async def database(lab: Lab) -> Figures:
    """What a message costs PostgreSQL"""
    async with running_relay(lab, store="postgres") as relay:
        server = relay.database
        assert server
        size, wal, cpu = await server.size(), await server.wal_written(), cpu_seconds(server.pid)
        batch = await lab.deliver(Load(50_000), relay.port)
        await relay.process.aclose()
        for put_off in ("VACUUM", "CHECKPOINT"):  # A short run would not otherwise pay for these.
            await server.ask(put_off)
        yield Figure("Rate", batch.rate, "messages/s")
        yield Figure("Server's CPU, each message", 1e6 * (cpu_seconds(server.pid) - cpu) / batch.sent, "µs")
        yield Figure("WAL, each message", (await server.wal_written() - wal) / batch.sent, "bytes")
        yield Figure(
            "Tables and indexes kept, each message", (await server.size() - size) / batch.sent, "bytes"
        )

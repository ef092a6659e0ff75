"""Deep queues, long lists and long runs."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Final

from benchmark.batch import SENDER, Batch, Load
from benchmark.lab import SMALL, Lab
from benchmark.names import Zone
from benchmark.report import Figure, Figures, bystanders_wait
from benchmark.subject import Relay, running_relay
from benchmark.system import Failed

_MILLION_WAITING: Final = Load(20_000, size=1000, recipients=50, domains=100, zone=Zone.DEAD)
_BACKLOG: Final = Load(100_000, headers={"X-Relay-Class": "bulk"})


async def _fill(lab: Lab, relay: Relay, load: Load) -> Batch:
    batch = await lab.submit(load, relay.port)
    await relay.expect_queued(batch.sent * load.recipients)
    return batch


async def _against_empty(lab: Lab, burdened: Relay) -> Figure:
    async def rate(relay: Relay) -> float:
        return (await lab.deliver(SMALL, relay.port)).rate

    async with running_relay(lab) as empty:
        _, _, ratio = await lab.compare(partial(rate, empty), partial(rate, burdened), more_rounds=2)
    return Figure("Healthy mail's rate, against an empty relay's", 100 * ratio, "%", least=90)


async def _waiting_for_the_dead(lab: Lab, load: Load) -> Figures:
    async with running_relay(lab) as relay:
        batch = await _fill(lab, relay, load)
        yield Figure("Admission", batch.admission_rate * load.recipients, "recipients/s")
        shares = [await relay.cpu_percent(4 * lab.options.scale) for _ in range(5)]
        yield Figure("CPU between probes: the quietest 4 s of the next 20", min(shares), "%", most=1)
        yield Figure("CPU over those 20 s", statistics.mean(shares), "%")
        yield Figure("Resident memory", relay.resident_mb(), "MB", most=200)
        yield await _against_empty(lab, relay)
        yield Figure("From launch to listening, after a stop", await relay.restart(), "s", most=3)
        async with lab.bystander(relay.port) as other:
            await asyncio.sleep(5 * lab.options.scale)
        yield bystanders_wait(other, "in the next 5 s")
        yield Figure("Resident memory then", relay.resident_mb(), "MB", most=200)


def dead(lab: Lab) -> Figures:
    """1,000,000 recipients waiting for 100 dead domains"""
    return _waiting_for_the_dead(lab, _MILLION_WAITING)


def dead_domains(lab: Lab) -> Figures:
    """1,000,000 recipients waiting for 100,000 dead domains"""
    return _waiting_for_the_dead(
        lab, replace(_MILLION_WAITING, messages=100_000, recipients=10, domains=100_000)
    )


async def _release_backlog(lab: Lab, relay: Relay) -> Batch:
    await relay.api("POST", "destinations/pause", destination=_BACKLOG.zone.domain())
    batch = await _fill(lab, relay, _BACKLOG)
    batch.began = time.monotonic()
    await relay.api("POST", "destinations/resume", destination=_BACKLOG.zone.domain())
    return batch


async def urgent(lab: Lab) -> Figures:
    """Urgent mail behind 100,000 bulk messages for one site, which is 50 ms away"""
    lab.sink.delay = 0.05
    async with running_relay(lab) as relay:
        await _release_backlog(lab, relay)
        batch = await lab.deliver(Load(20, pace=4, headers={"X-Relay-Class": "urgent"}), relay.port)
    yield Figure("From submission to arrival, the slowest of 20", batch.wait_ms(100), "ms", most=1000)


async def drain(lab: Lab) -> Figures:
    """A backlog of 100,000 messages for one site, let go at once"""
    async with running_relay(lab) as relay:
        batch = await _release_backlog(lab, relay)
        async with lab.bystander(relay.port) as other:
            await batch.arrival()
        yield Figure("Delivered", batch.rate, "messages/s")
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB")
        yield bystanders_wait(other)


async def expiry(lab: Lab) -> Figures:
    """100,000 messages that expire in the same second"""
    load = Load(100_000, zone=Zone.DEAD)
    async with running_relay(lab) as relay:
        # They share a start and a lifetime. The start must leave time to submit them all.
        rate = (await lab.deliver(SMALL, relay.port)).rate
        seconds = 1 + 1.5 * lab.scaled(load.messages) / rate
        start, end = datetime.now(UTC) + timedelta(seconds=seconds), time.monotonic() + seconds + 1
        headers = {"X-Relay-Send-At": start.isoformat(), "X-Relay-Lifetime": "1s"}
        batch = await lab.submit(replace(load, headers=headers), relay.port)
        if batch.accepted_at > end:
            raise Failed("the first expired before the last was submitted")
        await asyncio.sleep(end - time.monotonic())
        async with lab.bystander(relay.port) as other:
            await batch.arrival()
        yield Figure("From their expiry until the last bounce has arrived", batch.arrived_at - end, "s")
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB")
        yield bystanders_wait(other)


async def many_domains(lab: Lab) -> Figures:
    """100,000 messages, each to a domain not seen before"""
    async with running_relay(lab) as relay:
        plain = await lab.deliver(SMALL, relay.port)
        batch = await lab.deliver(Load(100_000, domains=100_000), relay.port)
        yield Figure("Looked up, connected to and delivered", batch.rate, "messages/s")
        share = 100 * batch.admission_rate / plain.admission_rate
        yield Figure("Admission meanwhile, against that for one domain", share, "%")
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB")
        yield await _against_empty(lab, relay)


async def warm_up(lab: Lab) -> Figures:
    """A new address that sends one message to each of 100,000 sites"""
    async with running_relay(lab, sources=[{"address": "127.0.5.1", "warm_up": True}]) as relay:
        batch = await lab.deliver(Load(100_000, domains=100_000), relay.port)
        yield Figure("Looked up, connected to and delivered", batch.rate, "messages/s")
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB")
        yield Figure("GET /v1/sources", await _seconds(partial(relay.api, "GET", "sources")), "s")
        yield Figure("From launch to listening, after a stop", await relay.restart(), "s", most=3)


async def suppressions(lab: Lab) -> Figures:
    """A suppression list of 1,000,000 addresses"""
    async with running_relay(lab) as relay:
        file, last = relay.home / "list.csv", lab.scaled(1_000_000) - 1
        file.write_text("".join(f"left{n}@{Zone.HEALTHY.domain(n % 1000)}\n" for n in range(last + 1)))
        async with lab.bystander(relay.port) as other:
            seconds = await _seconds(partial(relay.command, "suppressions", "import", file))
        if not (await relay.api("GET", "suppressions", search=f"left{last}@"))["suppressions"]:
            raise Failed("the list's last address was not imported")
        yield Figure("Import", seconds, "s")
        yield bystanders_wait(other)
        yield Figure("Peak resident memory", relay.resident_mb(peak=True), "MB")
        yield await _against_empty(lab, relay)
        yield Figure("From launch to listening, after a stop", await relay.restart(), "s", most=3)


async def retention(lab: Lab) -> Figures:
    """1,000,000 messages through a relay that keeps 10 s of history"""
    async with running_relay(lab, retention={"history": "10s", "failed_bodies": "10s"}) as relay:
        rates, memory, disk = [], [], []
        for _ in range(50):
            rates.append((await lab.deliver(Load(20_000), relay.port)).rate)
            memory.append(relay.resident_mb())
            disk.append(await relay.disk_mb())
    for what, samples, unit in (
        ("Rate", rates, "messages/s"),
        ("Memory", memory, "MB"),
        ("Disk", disk, "MB"),
    ):
        early, late = statistics.mean(samples[10:20]), statistics.mean(samples[40:])
        yield Figure(f"{what}, over the second fifth of the run", early, unit)
        yield Figure(f"{what}, over the last fifth", late, unit)


_QUESTIONS: Final[list[tuple[str, str, dict[str, str]]]] = [  # The command, the API's path, and the filter.
    ("status", "status", {}),
    ("destinations list", "destinations", {}),
    ("queue list", "queue", {}),
    ("queue list", "queue", {"domain": Zone.DEAD.domain(99)}),
    ("queue list", "queue", {"recipient": f"u999999@{Zone.DEAD.domain(99)}"}),
    ("queue list", "queue", {"sender": SENDER}),
    # Nothing matches these, which is the slowest case.
    ("queue list", "queue", {"state": "failed"}),
    ("queue list", "queue", {"state": "held"}),
    ("queue list", "queue", {"cause": "greylisted"}),
    ("queue list", "queue", {"class": "urgent"}),
    ("queue list", "queue", {"tag": "none"}),
    ("queue list --group-by domain", "queue/groups?by=domain", {}),
    ("queue list --group-by cause", "queue/groups?by=cause", {}),
]


async def operator(lab: Lab) -> Figures:
    """Commands, and a bulk action, with 1,000,000 recipients queued"""
    async with running_relay(lab) as relay:
        batch = await _fill(lab, relay, replace(_MILLION_WAITING, headers={"X-Relay-Tag": "sale"}))
        async with lab.bystander(relay.port) as other:
            for command, path, given in _QUESTIONS:
                seconds = await lab.median(partial(_seconds, partial(relay.api, "GET", path, **given)))
                label = " ".join([command, *(f"--{name}" for name in given)])
                value = given.get("state", "")
                yield Figure(f"API, as `{label} {value}".strip() + "`", 1000 * seconds, "ms", most=300)
            for command in ("status", "queue list --limit 100"):
                seconds = await lab.median(partial(_seconds, partial(relay.command, *command.split())))
                yield Figure(f"The whole command `relay {command}`", 1000 * seconds, "ms", most=300)
        yield bystanders_wait(other)
        for action in ("hold", "cancel"):
            async with lab.bystander(relay.port) as other:
                began = time.monotonic()
                done = await relay.api("POST", f"queue/{action}", tag="sale")
                seconds = time.monotonic() - began
            if done["matched"] != batch.sent * batch.load.recipients:
                raise Failed(f"{action} matched {done['matched']} recipients")
            yield Figure(f"`queue {action}` of them all", seconds, "s")
            yield bystanders_wait(other)


async def _seconds(work: Callable[[], Awaitable[object]]) -> float:
    began = time.monotonic()
    await work()
    return time.monotonic() - began

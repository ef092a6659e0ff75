"""What it costs to have many users, each with a token, a domain and a key."""

import contextlib
import statistics
import time
from collections.abc import AsyncIterator
from functools import partial
from random import Random

from benchmark.batch import Load, customer
from benchmark.lab import Lab
from benchmark.report import Figure, Figures
from benchmark.source import SECRET
from benchmark.subject import Relay, running_relay
from benchmark.system import cpu_seconds
from relay.app.queue import open_queue
from relay.clock import Clock
from relay.config.load import load_settings
from relay.delivery.dkim import generate_key
from relay.users.records import Account, Domain, DomainKey, Token, digest_of

_USERS = 10_000


@contextlib.asynccontextmanager
async def _relay_with(lab: Lab, count: int) -> AsyncIterator[Relay]:
    """So many keys would take minutes to make, so each domain gets its own encrypted copy of one."""
    private, record = generate_key(as_der=True)
    async with running_relay(lab, store_key=SECRET) as relay:
        await relay.process.aclose()
        queue, now = (
            await open_queue(load_settings(relay.home / "relay.toml", {}), Clock(), Random()),
            time.time(),
        )
        records: list[Account | Domain] = []
        for number in range(count):
            name, domain, token = customer(number)
            tokens = (Token("first", digest_of(token.encode()), now),)
            key = DomainKey("s1", record, queue.users.keyring.sealer.seal(domain, private), published=True)
            records.append(
                Account(name=name, id=name, created=now, settings={"rate": "1000000/d"}, tokens=tokens)
            )
            records.append(Domain(name=domain, user=name, created=now, changed=now, keys=(key,)))
        await queue.users.directory.change(lambda _: records)
        await queue.close()
        yield relay


async def customers(lab: Lab) -> Figures:
    """10,000 users, each with a domain, a key and a quota"""
    count, starts, at_rest, peaks = lab.scaled(_USERS), [], [], {}
    cpu: dict[tuple[int, int], float] = {}  # Unlike a rate, it says much the same on a busy machine.

    async def rate(users: int, sending: int) -> float:
        async with _relay_with(lab, users) as relay:
            started, size = await relay.restart(), relay.resident_mb()
            cpu_before = cpu_seconds(relay.pid)
            batch = await lab.deliver(
                Load(10_000, via="raw", signed=True, customers=sending), relay.http_port
            )
            cpu[users, sending] = cpu_seconds(relay.pid) - cpu_before
            if users == count:
                starts.append(started)
                at_rest.append(size)
                peaks[sending] = relay.resident_mb(peak=True)
            return batch.rate

    for sending in dict.fromkeys([1, min(100, count), count]):
        _, many, ratio = await lab.compare(partial(rate, 1, 1), partial(rate, count, sending))
        yield Figure(f"Signed mail from {sending:,} of them in turn", many, "messages/s")
        yield Figure("That, against a relay with one user", 100 * ratio, "%", least=90)
        usual = max(cpu[1, 1], 0.01)  # A tiny run may take less than the kernel's tick.
        yield Figure("CPU time, against that relay's", 100 * cpu[count, sending] / usual, "%")
        yield Figure("Peak resident memory in that burst", peaks[sending], "MB", most=150)
    yield Figure("From launch to listening", statistics.median(starts), "s", most=3)
    yield Figure("Resident memory then", statistics.median(at_rest), "MB", most=150)
    async with _relay_with(lab, count) as relay:
        await relay.restart()
        times = []
        for number in range(11):
            began = time.monotonic()
            await relay.api("PUT", f"users/new{number}")
            await relay.api("POST", f"users/new{number}/tokens")
            await relay.api("PUT", f"domains/new{number}.test", user=f"new{number}")
            times.append(time.monotonic() - began)
    yield Figure("Adding a user, a token and a domain, median", statistics.median(times), "s", most=1)

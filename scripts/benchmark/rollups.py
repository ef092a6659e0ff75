"""The roll-ups of 400 days: their size, how soon a report comes, and what counting costs.

One day of mail is written as the relay would have stored it, and counted. Its roll-ups are copied to the
other days, and the relay's own code then merges those.
"""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from random import Random
from typing import Any, Final

import msgspec

from benchmark.lab import SMALL, Lab
from benchmark.report import Figure, Figures
from benchmark.subject import Relay, running_relay
from benchmark.system import Failed, cpu_seconds
from relay.app.queue import OpenQueue, open_queue
from relay.clock import Clock
from relay.config.load import load_settings
from relay.reports.periods import DAY, HOUR, HOURS_LAST, floor
from relay.store import rollups
from relay.store.database import Columns, Database

_DAYS: Final = 400
_USERS: Final = 10_000
_MESSAGES: Final = Columns(
    "id int, count int, sender text, class text, created real, expires real, size int, message_id text,"
    " subject text, client text, username text, tag text, options text"
)
_RECIPIENTS: Final = Columns(
    "id int, message int, address text, lane text, due real, deadline real, notify text, orcpt text,"
    " finished real, site text, source text"
)
_EVENTS: Final = Columns("time real, type text, message int, recipient int, detail text")
_MISHAPS: Final = (
    (0.05, "deferred", ("greylisted", "rate_limited", "mailbox_full", "network")),
    (0.02, "failed", ("bad_mailbox", "bad_domain", "reputation", "content")),
    (0.003, "bounced", ("bad_mailbox",)),
    (0.0005, "complained", ("",)),
)
_REPORTS: Final[Sequence[dict[str, str]]] = (
    *({"since": "30d", "by": by} for by in ("day", "site", "user", "user,site", "day,site")),
    *(
        {"since": "399d", "by": by}
        for by in ("day", "site,source", "tag", "sender_domain", "user", "user,site")
    ),
    {"since": "7d", "by": "hour"},
    {"since": "399d", "by": "day", "user": "customer-1"},
    {"since": "399d", "by": "site,tag", "user": "customer-1"},
)


def _popular(rng: Random, values: int, count: int) -> list[int]:
    """By Zipf's law: the first has about a quarter of the mail, and most have very little."""
    return rng.choices(range(1, values + 1), cum_weights=_ZIPF[:values], k=count)


_ZIPF: Final = list(accumulate(rank**-1.3 for rank in range(1, 50_001)))


def _write_hour(db: Database, rng: Random, start: int, count: int, users: int) -> None:
    """Each user has up to 3 domains and 20 tags, but one gives each message a tag of its own."""
    messages, recipients, events = [], [], []
    picks = zip(*(_popular(rng, values, count) for values in (users, 50_000, 3, 20)), strict=True)
    for number, (user, place, domain, tag) in enumerate(picks):
        key, now = start * 10**6 + number, start + number * HOUR / count
        site, source = (
            f"mx:mx1.provider-{place}.example,mx2.provider-{place}.example",
            f"192.0.2.{number % 4}",
        )
        messages.append((
            key, 1, f"app@mail{domain}.customer-{user}.example", ("transactional", "bulk")[tag % 2], now, now,
            0, "", "", "", f"customer-{user}", f"order-{key}" if user == 5 else f"campaign-{tag}", "",
        ))  # fmt: skip
        events.append((now, "accepted", key, key, ""))
        kinds = {kind: rng.choice(causes) for chance, kind, causes in _MISHAPS if rng.random() < chance}
        for kind, cause in kinds.items():
            detail = msgspec.json.encode({"cause": cause, "site": site, "source": source}).decode()
            events.append((now, kind, key, key, detail))
        wait = rng.lognormvariate(6.5, 1) if "deferred" in kinds else rng.lognormvariate(0, 0.7)
        recipients.append((key, key, "", "", now, now, "", "", now, site, source))
        if "failed" not in kinds:  # The message is made older, so that the events stay in order.
            messages[-1] = (*messages[-1][:4], now - wait, *messages[-1][5:])
            events.append((now, "delivered", key, key, ""))
    db.insert("messages", _MESSAGES, messages)
    db.insert("recipients", _RECIPIENTS, recipients)
    db.insert("events", _EVENTS, events)


def _forget_mail(db: Database) -> None:
    for table in ("messages", "recipients", "events WHERE id < (SELECT max(id) FROM events)"):
        db.execute(f"DELETE FROM {table}")


def _copy_day(db: Database, day: int, to: int, with_hours: bool) -> None:
    kept = f"span, cut, username, number, {', '.join((*rollups.FIELDS[1:], *rollups.COUNTS))}, waits"
    spans = f"{HOUR}, {6 * HOUR}, {DAY}" if with_hours else DAY
    db.execute(
        f"""INSERT INTO rollups (start, {kept}) SELECT start + {to - day}, {kept} FROM rollups
            WHERE span IN ({spans}) AND cut IN (0, 1, 2, 3, 4, 5, 6) AND start >= ? AND start < ?""",
        [day, day + DAY],
    )


def _mark_merged(db: Database, until: int) -> None:
    before = rollups.progress(db)
    merged = before.merged | {6 * HOUR: until, DAY: until}
    rollups.advance(db, before, msgspec.structs.replace(before, merged=merged), [], {})


def _uncount(db: Database) -> None:
    db.execute("DELETE FROM rollups")
    rollups.advance(db, rollups.progress(db), rollups.Progress(), [], {})


@contextlib.asynccontextmanager
async def _opened(relay: Relay, clock: Clock) -> AsyncIterator[OpenQueue]:
    """The relay's queue in this process, while the relay is stopped."""
    await relay.process.aclose()
    queue = await open_queue(load_settings(relay.home / "relay.toml"), clock, Random(0))
    try:
        yield queue
    finally:
        await queue.close()


async def _write(queue: OpenQueue, work: Any, **arguments: Any) -> None:
    await queue.store.writer.run(lambda db: db.transact(partial(work, **arguments)))


async def _seconds_to_tend(queue: OpenQueue) -> float:
    began = time.perf_counter()
    await queue.counting.tend()
    return time.perf_counter() - began


async def _fill(relay: Relay, days: int, an_hour: int, users: int) -> float:
    """Gives the seconds that it took to count and merge one day."""
    today = floor(time.time(), DAY)
    first, rng, seconds = today - days * DAY, Random(0), 0.0
    clock = Clock(frozen_at=first + 120)
    async with _opened(relay, clock) as queue:
        for start in range(first, first + DAY, HOUR):
            await _write(queue, _write_hour, rng=rng, start=start, count=an_hour, users=users)
            clock.advance(HOUR)
            seconds += await _seconds_to_tend(queue)
            await _write(queue, _forget_mail)
        for day in range(first + DAY, today, DAY):
            await _write(queue, _copy_day, day=first, to=day, with_hours=day >= today - HOURS_LAST)
        await _write(queue, _mark_merged, until=today)
        clock.advance(time.time() - clock.now())
        await queue.counting.tend()
        await queue.store.give_back_space()
    return seconds


async def reports(lab: Lab) -> Figures:
    """400 days of a million messages from 10,000 users: size, answer times and cost"""
    async with running_relay(lab) as relay:
        before = cpu_seconds(relay.pid)
        sent = (await lab.deliver(replace(SMALL, messages=40_000), relay.port)).load.messages
        a_message = max(cpu_seconds(relay.pid) - before, 0.01) / sent
        async with _opened(relay, Clock()) as queue:
            await _write(queue, _uncount)
            counting = await _seconds_to_tend(queue) / sent
    yield Figure(
        "Counting small, against the relay's CPU time for it", 100 * counting / a_message, "%", most=5
    )

    async with running_relay(lab) as relay:
        days, an_hour = min(_DAYS, lab.scaled(100 * _DAYS)), lab.scaled(1_000_000 // 24)
        counting = await _fill(relay, days, an_hour, min(_USERS, lab.scaled(10 * _USERS))) / (24 * an_hour)
        yield Figure("Counting and merging varied mail, for each message", 1e6 * counting, "µs")
        yield Figure(f"Size after {days} days", await relay.disk_mb(), "MB", most=1000)
        await relay.restart()
        if (await relay.api("GET", "report", since="400d"))["total"]["accepted"] != days * 24 * an_hour:
            raise Failed("the report's total is not the mail that was counted")
        for asked in _REPORTS:

            async def milliseconds(asked: dict[str, str] = asked) -> float:
                began = time.perf_counter()
                await relay.api("GET", "report", **asked)
                return 1000 * (time.perf_counter() - began)

            rows = (await relay.api("GET", "report", **asked))["row_count"]
            what = f"{asked['since']} by {asked['by']}{' for one user' * ('user' in asked)}, {rows:,} rows"
            yield Figure(what, await lab.median(milliseconds), "ms", most=300)

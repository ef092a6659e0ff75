"""Each event is in the roll-ups exactly once, on both engines, however they are merged and read."""

import asyncio
from collections import Counter
from random import Random

import msgspec
import pytest

from relay.admin.operations.reports import ReportOperations
from relay.admin.operations.requests import AskReport
from relay.core.model import EventType, Options
from relay.core.units import format_time, parse_time
from relay.reports.counting import Counting
from relay.reports.periods import DAY, HOUR
from relay.store import notes
from relay.store.change import Change
from relay.store.database import StoreError
from tests.events.parts import FULL, START, TAKEN, UNKNOWN, Queue


async def report(queue, *by, **fields):
    operations = ReportOperations(queue.clock, queue.parts.reading)
    return await operations.report(AskReport(by=by, **fields))


async def complain(queue, when, count=1, user=""):
    change = Change()
    for _ in range(count):
        change.add_event(EventType.COMPLAINED, when, {"user": user})
    await queue.store.writer.commit(change)


async def test_every_field_comes_from_the_event_or_its_message(queue):
    ana, bo = await queue.accept("ana@example.net", "bo@example.net", user="shop", tag="receipt")
    for row, site, outcome in ((ana, "route:a", FULL), (bo, "route:a", UNKNOWN), (ana, "route:b", TAKEN)):
        row.site = site
        queue.clock.advance(10)
        await queue.attempt(row, msgspec.structs.replace(outcome, source=f"192.0.2.{ord(site[-1])}"))
    change = Change()
    change.add_event(EventType.BOUNCED, queue.clock.now(), {"cause": "content"}, ana)
    await queue.store.writer.commit(change)

    found = await report(queue, "user", "sender_domain", "class", "tag", "site", "source", "cause")
    assert {(r.user, r.sender_domain, r.mail_class, r.tag) for r in found.rows} == {
        ("shop", "example.com", "urgent", "receipt")
    }
    assert {
        (r.site, r.source, r.cause): (r.accepted, r.deferred, r.failed, r.delivered, r.bounced)
        for r in found.rows
    } == {
        ("", "", ""): (2, 0, 0, 0, 0),
        ("route:a", "192.0.2.97", "mailbox_full"): (0, 1, 0, 0, 0),
        ("route:a", "192.0.2.97", "bad_mailbox"): (0, 0, 1, 0, 0),
        ("route:b", "192.0.2.98", ""): (0, 0, 0, 1, 0),
        ("route:b", "192.0.2.98", "content"): (0, 0, 0, 0, 1),
    }
    assert found.total.p50_seconds == pytest.approx(30, rel=0.13)


async def test_the_time_to_deliver_starts_when_mail_may_go_whatever_its_metadata(queue):
    options = Options(metadata={"send_at": 1, "odd": "\0\\u0000%?"}, send_at=START + 900)
    (row,) = await queue.accept(options=options)
    queue.clock.advance(904)
    await queue.attempt(row, TAKEN)
    assert (await report(queue)).total.p95_seconds == pytest.approx(4, rel=0.13)


async def test_counters_that_race_count_once(queue, monkeypatch):
    monkeypatch.setattr("relay.reports.counting._BATCH", 7)
    rivals = [Counting(queue.parts.settings, queue.clock, queue.store) for _ in range(3)]
    told = []
    for rival in rivals:
        rival.observers.append(told.extend)
    for days_ago in (9, 5, 0):
        await complain(queue, START - days_ago * DAY, 20)
    await asyncio.gather(*(rival.tend() for rival in rivals))
    assert (await report(queue)).total.complained == sum(one.events for one in told) == 60


@pytest.mark.parametrize("failing", range(1, 7))
async def test_a_step_that_is_cut_short_leaves_no_trace(queue, monkeypatch, failing):
    write, calls = notes.write, []

    def write_or_fail(db, written):
        calls.append(written)
        if len(calls) == failing:
            raise StoreError("the power failed")
        write(db, written)

    await complain(queue, START - 20 * DAY, 5)
    monkeypatch.setattr(notes, "write", write_or_fail)
    with pytest.raises(StoreError):
        await queue.parts.counting.tend()
    await queue.close()
    await queue.open()
    await queue.parts.counting.tend()
    assert (await report(queue)).total.complained == 5


async def test_two_relays_that_write_at_once_lose_no_event(tmp_path, postgres):
    shared = {"store": {"url": postgres.new_database()}}
    (tmp_path / "b").mkdir()
    async with Queue(tmp_path, shared) as a, Queue(tmp_path / "b", shared) as b:

        async def work(relay):
            for size in range(1, 25):
                await asyncio.gather(complain(relay, START, size * 10), relay.parts.counting.tend())

        await asyncio.gather(work(a), work(b))
        assert [(await report(relay)).total.complained for relay in (a, b)] == [6000, 6000]


async def test_any_time_and_grouping_agrees_with_the_events_even_the_late_ones(queue):
    rng, events = Random(1), []
    for _ in range(25):
        queue.clock.advance(rng.choice([60, HOUR, 7 * HOUR, DAY, 30 * DAY]))
        for lateness in (0, rng.choice([0, HOUR, 9 * DAY, 70 * DAY])):
            events.append((queue.clock.now() - lateness, rng.choice("abc")))
            await complain(queue, events[-1][0], user=events[-1][1])
        await queue.parts.counting.tend()
    for _ in range(15):
        since, until = sorted(rng.choice(events)[0] - rng.uniform(0, 2 * HOUR) for _ in "ab")
        for by in ((), ("user",), ("day",), ("hour", "user"), ("site", "tag")):
            found = await report(queue, *by, since=format_time(since), until=format_time(until))
            first, end = parse_time(found.since), parse_time(found.until)
            assert since - DAY < first <= since and until <= end < until + DAY
            inside = [(time, user) for time, user in events if first <= time < end]
            assert found.total.complained == sum(row.complained for row in found.rows) == len(inside)
            if by == ("day",):
                days = Counter(format_time(time)[:10] for time, _ in inside)
                assert [(row.day, row.complained) for row in found.rows] == sorted(days.items())
            if by == ("user",):
                assert {row.user: row.complained for row in found.rows} == Counter(u for _, u in inside)


async def test_hours_merge_into_days_and_days_are_dropped(queue):
    queue.reload(retention={"reports": "20d"})
    await complain(queue, START)
    assert [row.hour for row in (await report(queue, "hour")).rows] == ["2027-01-15T08:00:00Z"]
    queue.clock.advance(9 * DAY)
    await queue.parts.counting.tend()
    found = await report(queue, "hour", since="2027-01-15T12:00:00+01:00", until="2027-01-15T13:00:00Z")
    assert (found.since, found.until) == ("2027-01-15T00:00:00.000Z", "2027-01-16T00:00:00.000Z")
    assert [(row.hour, row.complained) for row in found.rows] == [("2027-01-15", 1)]
    queue.clock.advance(70 * DAY)
    await queue.parts.counting.tend()
    assert (await report(queue, since="400d")).rows == []
    assert await queue.store.writer.run(lambda db: db.value("SELECT count(*) FROM rollups")) == 0


async def test_counting_goes_on_when_a_clock_that_was_far_ahead_comes_back(queue):
    await complain(queue, START)
    for jump in (1000 * DAY, -1000 * DAY):
        queue.clock.advance(jump)
        await complain(queue, queue.clock.now())
        await queue.parts.counting.tend()
    assert [row.complained for row in (await report(queue, "hour")).rows] == [1]


async def test_ten_thousand_users_each_keep_their_own_total(queue):
    change = Change()
    for number in range(10_000):
        change.add_event(EventType.UNSUBSCRIBED, START, {"user": f"u{number}", "sender_domain": f"d{number}"})
    await queue.store.writer.commit(change)
    assert [row.unsubscribed for row in (await report(queue, "user")).rows] == [1] * 10_000
    assert [row.sender_domain for row in (await report(queue, "sender_domain", user="u77")).rows] == ["d77"]
    rare, *rest = (await report(queue, "sender_domain")).rows
    assert (rare.sender_domain, rare.unsubscribed + len(rest)) == ("other", 10_000)


async def test_a_users_name_is_freed_even_of_a_step_that_was_under_way(queue, monkeypatch):
    await complain(queue, START - 20 * DAY, user="shop")
    await queue.parts.counting.tend()
    await complain(queue, START, user="shop")
    sum_events = queue.store.sum_events

    async def sum_and_then_rename(*arguments):
        monkeypatch.undo()
        sums = await sum_events(*arguments)
        await queue.store.rename_in_history("shop", 1)
        return sums

    monkeypatch.setattr(queue.store, "sum_events", sum_and_then_rename)
    assert [(row.user, row.complained) for row in (await report(queue, "user")).rows] == [
        ("shop(removed)", 2)
    ]

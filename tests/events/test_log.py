import asyncio

import msgspec

from relay.core.ids import queue_id
from relay.core.model import Action, EventType, Options
from relay.store import events
from relay.store.change import Change, Note
from tests.events.parts import FULL, MANUAL, START, TAKEN, UNKNOWN
from tests.postgres import engine, postgres  # noqa: F401


def public(found):
    return msgspec.to_builtins(found)


async def test_each_event_tells_what_was_true_at_its_own_time(queue):
    (row,) = await queue.accept(user="billing", tag="spring", options=Options(metadata={"user": 42}))
    await queue.attempt(row, FULL)
    queue.clock.advance(61.007)
    await queue.attempt(row, TAKEN)

    accepted, deferred, delivered = public((await queue.read()).events)

    common = {
        "queue_id": queue_id(row.id), "message_id": "<1@example.com>", "sender": "app@example.com",
        "recipient": "ana@example.net", "class": "urgent", "user": "billing", "tag": "spring",
        "metadata": {"user": 42}, "time": "2027-01-15T08:00:00.250Z",
    }  # fmt: skip
    assert accepted == common | {"id": "1", "type": "accepted"}
    assert deferred.pop("next_attempt").startswith("2027-01-15T08:0")
    assert deferred == common | {
        "id": "2", "type": "deferred", "attempt": 1, "cause": "mailbox_full", "status": "4.2.2",
        "reply": "452 4.2.2 Full", "host": "mx.example.net",
    }  # fmt: skip
    assert delivered == common | {
        "id": "3", "type": "delivered", "time": "2027-01-15T08:01:01.257Z", "attempt": 2, "status": "2.0.0",
        "reply": "250 2.0.0 Ok", "host": "mx.example.net",
    }  # fmt: skip


async def test_an_event_about_no_message_has_only_its_detail(queue):
    await queue.happen("destination_paused", destination="a.test", cause=None, novel=1, **{"class": "bulk"})
    (event,) = public((await queue.read()).events)
    assert set(event) == {"id", "type", "time", "destination", "class"}


async def test_events_outlive_their_rows(queue):
    (row,) = await queue.accept()
    await queue.attempt(row, FULL)
    await queue.attempt(row, TAKEN)
    await queue.store._write(lambda db: [db.execute(f"DELETE FROM {t}") for t in ("messages", "recipients")])
    found = (await queue.read()).events
    assert [(e.type, e.reply) for e in found] == [
        ("accepted", ""),
        ("deferred", FULL.reply),
        ("delivered", ""),
    ]
    assert {event.queue_id for event in found} == {queue_id(row.id)}


async def test_the_placeholder_of_a_reset_is_skipped(queue):
    await queue.happen("refused", 3, recipient="a@b.test")
    await queue.store.forget_everything()
    assert await queue.read() == ([], 3, False)
    assert await queue.store.events_waiting_after(0) == (0, None)


async def test_pages_follow_one_another(queue):
    await queue.happen("refused", 5, recipient="a@b.test")
    pages = [await queue.read(after=after, limit=2) for after in (0, 2, 4, 5, 99)]
    assert [([e.id for e in page.events], page.cursor, page.more) for page in pages] == [
        (["1", "2"], 2, True),
        (["3", "4"], 4, True),
        (["5"], 5, False),
        ([], 5, False),
        ([], 99, False),
    ]


async def test_a_filter_that_matches_nothing_advances_a_bounded_stretch(queue, monkeypatch):
    monkeypatch.setattr(events, "_MOST_EXAMINED", 10)
    await queue.happen("refused", 15, recipient="a@b.test")
    await queue.happen("complained", recipient="a@b.test")
    assert await queue.read(types=["complained"], limit=5) == ([], 10, True)
    page = await queue.read(types=["complained"], limit=5, after=10)
    assert ([event.id for event in page.events], page.cursor, page.more) == (["16"], 16, False)


async def test_a_user_sees_only_their_own_mail_and_refusals(queue):
    (own,) = await queue.accept(user="billing")
    (other,) = await queue.accept(user="shop")
    for user in ("billing", "shop", ""):
        await queue.happen("refused", user=user, recipient="a@b.test")
    await queue.happen("destination_paused", destination="a.test")

    assert [event.id for event in (await queue.read(users=["billing"])).events] == ["1", "3"]
    assert [event.id for event in (await queue.read(message=own.id)).events] == ["1"]
    assert not (await queue.read(users=["billing"], message=other.id)).events


async def test_a_timeline_agrees_with_the_log_and_scans_nothing(queue):
    ana, bo = await queue.accept("ana@example.net", "bo@example.net")
    await queue.accept("other@example.net")
    for row, outcome in ((ana, FULL), (ana, TAKEN), (bo, UNKNOWN)):
        queue.clock.advance(1)
        await queue.attempt(row, outcome)

    def plans_of_timeline(db):
        statements, execute = [], db.execute
        db.execute = lambda *query: statements.append(query) or execute(*query)
        try:
            events.timeline(db, ana.id)
        finally:
            del db.execute
        return [
            step[-1] for sql, values in statements for step in execute(f"EXPLAIN QUERY PLAN {sql}", values)
        ]

    timeline = await queue.store.timeline(ana.id)
    log = (await queue.read(message=ana.id)).events
    assert [e.type for e in timeline] == [
        "accepted",
        "accepted",
        "deferred",
        "delivered",
        "failed",
        "suppressed",
    ]
    assert timeline == [
        msgspec.structs.replace(e, id="") if e.type in ("accepted", "delivered") else e for e in log
    ]
    if queue.store.ownership.shared:
        return  # PostgreSQL rightly scans tables as small as these.
    plans = await queue.store._read(plans_of_timeline)
    assert any("events_by_message" in step for step in plans)
    assert not [step for step in plans if step.split()[:2] in (["SCAN", "e"], ["SCAN", "r"], ["SCAN", "m"])]


async def test_mail_that_is_held_or_set_for_later_is_not_waiting(queue):
    await queue.accept(options=Options(send_at=START + 3600))
    (held,) = await queue.accept()
    await queue.scheduler.act(Action.HOLD, [held.id])
    assert await queue.store.waiting_since(queue.clock.now()) is None
    queue.clock.advance(5)
    (deferred,) = await queue.accept()
    await queue.attempt(deferred, FULL)
    assert await queue.store.waiting_since(queue.clock.now()) == START + 5


async def test_the_feed_wakes_for_events_and_for_nothing_else(queue):
    await queue.accept()
    await queue.feed.wait(0)
    waiting, given_up = (asyncio.create_task(queue.feed.wait(1)) for _ in range(2))
    await queue.store.writer.commit(Change(notes=[Note("test", "name", "1", START)]))
    await queue.store.latest_event_id()
    given_up.cancel()
    await queue.store.latest_event_id()
    assert not waiting.done()
    await queue.accept()
    await waiting


async def test_the_feed_wakes_for_another_relay(queue):
    waiting = asyncio.create_task(queue.feed.wait(0))
    await asyncio.sleep(0)
    queue.store.ownership.listeners["events"]([])
    await waiting


def test_the_manual_lists_every_type_and_field():
    listed = "".join(row.split("|")[1] for row in MANUAL.read_text().splitlines() if row.startswith("| `"))
    assert set(listed.split("`")[1::2]) == {*EventType, *events.Event.__struct_encode_fields__}

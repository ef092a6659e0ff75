"""What the store promises, on both engines."""

import asyncio
import copy
import os
from pathlib import Path

import pytest

from relay.core.model import NEVER, EventType, Options, State
from relay.core.suppression.rules import Evidence, Listing, Suppressed
from relay.store import rows as stored
from relay.store import schema
from relay.store.change import Capture, Change, Note
from relay.store.database import StoreError
from tests.store.conftest import NOW, add, arrival, finish, large_body

DAY = 86400


async def test_a_message_comes_back_as_it_went_in(store):
    awkward = 'it\'s "100%" \\ {ü} ?'
    options = Options({"user": [42, awkward, "\0"]}, NOW + 5, "id+2B", "HDRS")
    body = bytes(range(256)) + b"\r\n"
    new = await add(store, '"a b"@one.test', "jörg@two.test", body=body, subject=awkward, options=options)
    assert await store.rows_of_message(new.message.id) == new.rows
    assert await store.content(new.message.id) == new.content
    page = await store.read_events()
    assert [(e.type, e.recipient) for e in page.events] == [("accepted", row.address) for row in new.rows]


async def test_waiting_changes_share_one_commit(store):
    batches = []
    store.writer.observers.append(lambda changes, _: batches.append(len(changes)))
    await asyncio.gather(*(store.writer.commit(Change([arrival(store)])) for _ in range(250)))
    assert batches == [250]
    assert [lane.rows for lane in await store.survey()] == [250]


async def test_one_bad_change_spares_the_others_and_leaves_nothing_of_itself(store):
    good, bad, other = arrival(store), arrival(store, "ok@one.test", "\ud800@one.test"), arrival(store)
    results = await asyncio.gather(
        *(store.writer.commit(Change([a])) for a in (good, bad, other)), return_exceptions=True
    )
    assert [result is None for result in results] == [True, False, True]
    everything = [row.id for one in (good, bad, other) for row in one.rows]
    assert await store.rows_by_id(everything) == good.rows + other.rows
    assert await store._read(stored.messages, [bad.message.id]) == {}


async def test_a_change_is_seen_through_when_its_caller_is_cancelled(store):
    new, followed = arrival(store), asyncio.Event()
    store.writer.commit(Change([new]), lambda _: followed.set()).cancel()
    await followed.wait()
    assert await store.rows_of_message(new.message.id) == new.rows


@pytest.mark.parametrize("first", [State.DELIVERED, State.FAILED, State.CANCELLED])
async def test_a_finished_row_never_changes(store, first):
    (row,) = (await add(store)).rows
    await finish(store, first, row)
    for state in State:
        late = copy.copy(row)
        late.state, late.reply, late.finished = state, "late", NOW + 9 if state is State.DELIVERED else 0
        await store.writer.commit(Change(rows=[late]))
    assert await store.rows_by_id([row.id]) == [row]


async def test_a_body_goes_with_its_last_recipient_unless_one_failed(store):
    done, dead = await add(store, "a@one.test", "b@two.test"), await add(store, "a@one.test", "b@two.test")
    await finish(store, State.DELIVERED, done.rows[0], dead.rows[0])
    assert await store.content(done.message.id)
    await finish(store, State.CANCELLED, done.rows[1])
    await finish(store, State.FAILED, dead.rows[1])
    assert await store.content(dead.message.id)
    with pytest.raises(StoreError, match="no longer kept"):
        await store.content(done.message.id)


async def test_a_large_body_is_a_file_until_it_is_delivered(store):
    new = await add(store, body=await large_body(store))
    if store.ownership.shared:
        os.unlink(new.content.path)  # As on another relay.
    path = Path((await store.content(new.message.id)).path)
    assert path.read_bytes() == b"x" * 699_998 + b"\r\n"
    await finish(store, State.DELIVERED, *new.rows)
    assert not path.exists()
    assert not await store._read(lambda db: db.value("SELECT count(*) FROM body_parts"))


async def test_a_lane_is_read_oldest_first_without_what_is_in_memory(store):
    rows = [(await add(store, now=NOW + n)).rows[0] for n in range(6)]
    await add(store, "other@two.test")
    lane = rows[0].lane
    loaded = await store.load_due([stored.Wanted(lane, 2, [rows[1].id])], NOW + 4, 10**6)
    assert (loaded.rows, loaded.next_due) == ([rows[0], rows[2]], {lane: NOW + 3})
    assert set(loaded.contents) == {rows[0].id, rows[2].id}
    loaded = await store.load_due([stored.Wanted(lane, 9, [])], NOW + 4, 0)
    assert (loaded.rows, loaded.contents, loaded.next_due) == (rows[:5], {}, {lane: NOW + 5})


async def test_overdue_rows_of_one_message_are_not_split(store):
    first, second = await add(store, *(f"u{n}@one.test" for n in range(5))), await add(store, now=NOW + 50)
    assert await store.overdue(NOW + 1000, 2, [], store.ownership.token) == (
        first.rows,
        second.message.expires,
    )


async def test_an_idempotency_key_matches_for_a_day_unless_its_message_failed(store):
    async def submit(*times):
        changes = [Change([arrival(store, now=now)], idempotency_key="k") for now in times]
        await asyncio.gather(*map(store.writer.commit, changes))
        await store.ownership.acquire([f"lane {changes[0].arrivals[0].rows[0].lane}"])
        return changes

    first, same_batch = await submit(NOW, NOW)
    (later,) = await submit(NOW + 10)
    assert same_batch.duplicate_of == later.duplicate_of == first.arrivals[0].message.id
    assert not await store.rows_by_id([later.arrivals[0].message.id])
    await finish(store, State.FAILED, *first.arrivals[0].rows)
    (second,) = await submit(NOW + 20)
    await finish(store, State.DELIVERED, *second.arrivals[0].rows)
    (third,), (next_day,) = await submit(NOW + 30), await submit(NOW + 21 + DAY)
    assert [c.duplicate_of for c in (second, third, next_day)] == [0, second.arrivals[0].message.id, 0]


async def test_a_replace_key_names_the_earlier_unfinished_rows(store):
    changes = [Change([arrival(store)], replace_keys=[key]) for key in "abaa"]
    await asyncio.gather(*map(store.writer.commit, changes[:3]))
    await finish(store, State.DELIVERED, *changes[0].arrivals[0].rows)
    await store.writer.commit(changes[3])
    ids = [change.arrivals[0].message.id for change in changes]
    assert [[row.id for row in change.marked] for change in changes] == [[], [], [ids[0]], [ids[2]]]


async def test_evidence_lists_an_address_once(store):
    await store.writer.commit(
        Change(evidence=[Evidence("a@one.test", Listing.BAD_MAILBOX, NOW, "550 no")] * 2)
    )
    await store.suppress([Suppressed('"b,\\"c"@one.test', Listing.MANUAL)])
    listed = await store.suppressions_page(NOW, (), 10)
    assert [(entry.address, entry.expires) for entry in listed] == [
        ('"b,\\"c"@one.test', NEVER),
        ("a@one.test", NOW + DAY),
    ]
    assert await store.suppressed([listed[0].address.upper()]) == listed[:1]
    assert await store.suppressions_page(NOW, (), 10, "A@") == listed[1:]
    assert [event.type for event in (await store.read_events()).events] == ["suppressed"]
    await store.fill_filter()
    assert store.listed.might_have("A@one.test") and not store.listed.might_have("z@one.test")
    assert await store.unsuppress("A@one.test", NOW) == 1


async def test_notes_and_captures(store):
    mail = Capture(NOW, 1, "app@app.test", ["Ana@one.test", "bo@one.test"], b"\xff\0")
    written = [
        Note("k", "a", "1", NEVER),
        Note("k", "a", "2", NEVER),
        Note("k", "b", "3", NEVER),
        Note("k", "c", "4", NOW),
    ]
    await store.writer.commit(Change(notes=written, captures=[mail]))
    await store.writer.commit(Change(notes=[Note("k", "b", None, 0)]))
    assert await store.notes_of_kind("k", NOW) == {"a": "2"}
    assert await store.note_or_set("k", "a", "5") == "2"
    [caught] = await store.find_captured(to="ana@one.test")
    assert caught.recipients == mail.recipients
    assert await store.read_captured([caught.id]) == {caught.id: mail.raw}
    assert await store.find_captured(to="na@one.test") == []


async def test_retention_forgets_only_what_is_finished_old_and_told(store):
    waiting, delivered = await add(store), await add(store)
    dead = await add(store, body=await large_body(store))
    await finish(store, State.DELIVERED, *delivered.rows)
    await finish(store, State.FAILED, *dead.rows)
    (change := Change()).add_event(EventType.REFUSED, NOW + 2, {"reply": "no"})
    await store.writer.commit(change)
    newest = await store.latest_event_id()

    async def kept_after(days, keep_events_after=2**62):
        await store.forget_old(
            NOW + days * DAY,
            history=7 * DAY,
            failed_bodies=3 * DAY,
            keep_events_after=keep_events_after,
        )
        return await store.rows_by_id([one.message.id for one in (waiting, delivered, dead)])

    assert len(await kept_after(2)) == 3 and await store.content(dead.message.id)
    assert len(await kept_after(4)) == 3 and not os.path.exists(dead.content.path)
    assert len(await kept_after(8, keep_events_after=0)) == 3
    assert len((await store.read_events()).events) == 4
    assert await kept_after(8) == waiting.rows and await store.content(waiting.message.id)
    assert not await store._read(lambda db: db.value("SELECT count(*) FROM body_parts"))
    await add(store)
    assert await store.latest_event_id() > newest


async def test_migrations_run_once_and_a_newer_schema_is_refused(store):
    new = await add(store)
    later = (*schema.MIGRATIONS, ("ALTER TABLE messages ADD COLUMN extra {int}",))
    await store._write(schema.migrate, later)
    await store._write(schema.migrate, later)
    assert await store.rows_of_message(new.message.id) == new.rows
    with pytest.raises(StoreError, match="from a newer relay"):
        await store._write(schema.migrate)

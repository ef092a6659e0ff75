"""Relays in this process, whose ways to the database freeze, lose notices, or are cut at a commit."""

import asyncio
import random
import time

import aiosmtplib
import psycopg
import pytest

from relay.cluster import view
from relay.config.values import Secret
from relay.core.ids import parse_queue_id
from relay.core.model import Action, EventType
from relay.core.suppression.rules import Listing, Suppressed
from relay.scheduler.overrides import Override
from relay.sink.misbehaviour import Gate
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.leases import site_lease
from relay.store.ownership import Topic
from relay.store.postgres import Postgres
from relay.store.postgres_session import PostgresSession
from scripts.campaign.link import Link
from tests.cluster.conftest import FULL, eventually, has_events, send
from tests.store.conftest import arrival

KEY = "X-Relay-Idempotency-Key: k\r\n"
LARGE = "0123456789\r\n" * 50_000


@pytest.fixture
async def link(database):
    async with Link(database) as started:
        yield started


@pytest.fixture
async def linked(link, start):
    """A relay that reaches the database through the link, and owns the site."""
    relay = await start(url=link.url)
    await send(relay.port, "first@one.test")
    await has_events(relay, "delivered", 1)
    await relay.settled()
    yield relay
    link.thaw()


async def is_unwell(relay):
    return await relay.store.watch.fault()


async def is_well(relay):
    return not await relay.store.watch.fault()


@pytest.mark.parametrize("mishap", ["before", "after", "late"])
@pytest.mark.parametrize("body", ["Hello\r\n", LARGE], ids=["small", "large"])
async def test_a_connection_cut_at_a_commit_costs_nothing(linked, link, sink, mishap, body):
    cut = link.at_next_commit(mishap, b"0123456789" if body is LARGE else b"ana@one.test")
    await send(linked.port, "ana@one.test", body=body)
    await has_events(linked, "delivered", 2)
    await has_events(linked, "accepted", 2)
    assert cut.is_set() and sink.delivered == ["first@one.test", "ana@one.test"]
    assert sink.mail[1].raw.endswith(body.encode())
    assert len((await linked.store.read_events()).events) == 4


async def lose_the_answer_and_the_database(link, happened):
    await happened.wait()
    link.refuses = True
    link.thaw()


async def test_mail_whose_commit_was_not_heard_of_goes_once_the_database_is_back(linked, link, sink):
    losing = lose_the_answer_and_the_database(link, link.at_next_commit("unheard", b"ana@one.test"))
    with pytest.raises(aiosmtplib.SMTPDataError, match="451"):
        await asyncio.gather(losing, send(linked.port, "ana@one.test", fields=KEY, body=LARGE))
    link.refuses = False
    assert (await sink.wait_for(2))[1].raw.endswith(LARGE.encode())
    await send(linked.port, "ana@one.test", fields=KEY, body=LARGE)
    await linked.settled()
    assert len(sink.mail) == 2 and linked.scheduler.backlog.total == 0


async def test_a_recorded_event_is_written_once_although_its_commit_seemed_to_fail(linked, link):
    (change := Change()).add_event(EventType.REFUSED, time.time(), {"reply": "unheard"})
    followed, happened = [], link.at_next_commit("unheard", b"unheard")
    recorded = linked.store.writer.record(change, followed.append)
    await lose_the_answer_and_the_database(link, happened)
    await eventually(lambda: is_unwell(linked))
    link.refuses = False
    await recorded
    assert followed == [change] and len((await linked.store.read_events(types=["refused"])).events) == 1


async def test_a_pause_whose_commit_was_not_heard_of_holds_here_too(linked, link):
    losing = lose_the_answer_and_the_database(link, link.at_next_commit("unheard", b"override"))
    with pytest.raises(StoreError):
        await asyncio.gather(losing, linked.scheduler.controls.set_override(Override("one.test")))
    link.refuses = False
    await eventually(lambda: is_well(linked))
    assert linked.scheduler.restraints.overrides


async def test_an_action_is_answered_although_the_database_goes_before_it_is_carried_out(linked, link, sink):
    sink.on("rcpt", FULL)
    number = parse_queue_id(await send(linked.port, "ana@one.test"))
    await has_events(linked, "deferred", 1)
    losing = lose_the_answer_and_the_database(link, link.at_next_commit("unheard", b"operator"))
    with pytest.raises(StoreError):
        await asyncio.gather(losing, linked.scheduler.act(Action.CANCEL, [number]))
    link.refuses = False
    await eventually(lambda: is_well(linked))
    assert len((await linked.store.read_events(types=["cancelled"])).events) == 1


async def test_a_bounce_waits_for_its_original_while_the_database_is_away(linked, sink, monkeypatch):
    faults, read = [StoreError("away")], linked.store.contents

    async def contents(messages):
        if faults:
            raise faults.pop()
        return await read(messages)

    monkeypatch.setattr(linked.store, "contents", contents)
    await linked.scheduler.controls.set_override(Override("one.test"))
    await send(linked.port, "ana@one.test", fields="X-Relay-Lifetime: 100ms\r\nX-Order: 42\r\n")
    assert b"X-Order: 42" in (await sink.wait_for(2))[1].raw and not faults


async def test_the_usual_commit_takes_eight_round_trips(linked, monkeypatch):
    sent, send_statement = [], Postgres._send
    monkeypatch.setattr(Postgres, "_send", lambda db, *a, **k: (sent.append(db), send_statement(db, *a, **k)))
    new = arrival(linked.store)
    await linked.store.ownership.acquire([f"lane {new.rows[0].lane}"])
    writing = linked.store._writing._database
    sent.clear()
    await linked.store.writer.commit(Change([new]))
    assert sent.count(writing) == 8


async def test_a_relay_that_stalls_with_every_lock_held_does_not_stop_anothers_intake(linked, link, start):
    other = await start()
    stalled = link.at_next_commit("stall", b"ana@one.test")
    waiting = asyncio.create_task(send(linked.port, "ana@one.test", fields=KEY))
    await stalled.wait()
    await send(other.port, "bo@one.test", fields=KEY)
    assert not waiting.done()
    link.thaw()
    await waiting
    await has_events(other, "delivered", 3)
    assert len((await other.store.read_events(types=["accepted"])).events) == 3


async def test_a_statement_has_a_deadline_and_work_behind_it_fails_with_it(link):
    async with PostgresSession(Secret(link.url), 30, patience=0.2) as session:
        with pytest.raises(StoreError, match="statement timeout"):
            await session.run(lambda db: db.value("SELECT pg_sleep(60)"))
        assert await session.run(lambda db: db.value("SELECT 1")) == 1
        link.freeze()
        reads = [session.run(lambda db: db.value("SELECT 1")) for _ in range(100)]
        errors = await asyncio.gather(*reads, return_exceptions=True)
        assert {str(error) for error in errors} == {"PostgreSQL did not answer in time"}
        link.thaw()
        assert await session.run(lambda db: db.value("SELECT 1")) == 1


async def test_a_frozen_database_is_ill_health_and_does_not_prevent_a_stop(link, start):
    relay = await start(url=link.url, stop_timeout="0.1s")
    assert await is_well(relay)
    link.freeze()
    sending = asyncio.create_task(send(relay.port, "ana@one.test"))
    assert await relay.store.watch.fault() == ("read", "the database does not answer")
    await relay.stop()
    with pytest.raises(aiosmtplib.SMTPException):
        await sending


async def test_a_queue_that_cannot_be_read_is_ill_health_until_it_can(linked, database):
    with psycopg.connect(database, autocommit=True) as db:
        db.execute("ALTER TABLE recipients RENAME TO elsewhere")
        assert (await linked.store.watch.fault())[0] == "read"
        db.execute("ALTER TABLE elsewhere RENAME TO recipients")
    await eventually(lambda: is_well(linked))


@pytest.mark.parametrize("how", ["cancel", "hold", "replace"])
async def test_an_owner_that_has_not_heard_of_an_action_sends_nothing_against_it(
    linked, link, start, sink, how
):
    other, fields = await start(), "X-Relay-Replace-Key: k\r\n"
    sink.on("data", gate := Gate())
    number = parse_queue_id(await send(linked.port, "ana@one.test", fields=fields, body="Old\r\n"))
    await sink.until(lambda: sink.stalling)
    link.drops_notices = True
    if how == "replace":
        await send(other.port, "ana@one.test", fields=fields, body="New\r\n")
    else:
        assert await other.scheduler.act(Action(how), [number]) == (0, 0, 1)
    gate.open()
    await has_events(other, "held" if how == "hold" else "cancelled", 1)
    assert not any(b"Old" in mail.raw for mail in sink.mail)


async def test_a_large_body_that_is_cancelled_on_its_way_gets_no_final_dot(linked, link, start, sink):
    other, node = await start(), linked.store.ownership
    may_send = node.may_send

    async def freeze_once_cleared(rows):
        node.may_send, is_cleared = may_send, await may_send(rows)
        assert await other.scheduler.act(Action.CANCEL, [rows[0].id]) == (0, 0, 1)
        return is_cleared

    node.may_send, link.drops_notices = freeze_once_cleared, True
    await send(linked.port, "ana@one.test", body=LARGE)
    await has_events(other, "cancelled", 1)
    assert sink.delivered == ["first@one.test"]


async def test_an_action_tells_mail_in_flight_from_mail_whose_owner_is_silent(linked, link, start, sink):
    other = await start()
    sink.on("rcpt", FULL, to="later*")
    sink.on("end", gate := Gate())
    ids = [
        parse_queue_id(await send(linked.port, f"{name}@one.test")) for name in ("later1", "later2", "now")
    ]
    await has_events(other, "deferred", 2)
    await sink.until(lambda: sink.stalling)
    assert await other.scheduler.act(Action.CANCEL, ids[2:]) == (0, 1, 0)
    link.freeze()
    assert await other.scheduler.act(Action.CANCEL, ids[:1]) == (0, 0, 1)
    assert other.store.ownership.silent == {linked.store.ownership.token}  # So it is not waited for again.
    assert await other.scheduler.act(Action.CANCEL, ids[1:2]) == (0, 0, 1)
    link.thaw()
    gate.open()
    await has_events(other, "cancelled", 2)


async def test_a_relay_that_has_gone_deaf_notices_and_catches_up(link, start, sink):
    deaf, other = await start(url=link.url, lease="1s"), await start()
    await eventually(lambda: filled(deaf))
    link.drops_notices = True
    await other.scheduler.controls.set_override(Override("one.test"))
    await other.store.suppress([Suppressed("gone@two.test", Listing.MANUAL)])

    async def distrusts():
        return not deaf.store.listed.filled

    await eventually(distrusts)
    link.drops_notices = False

    async def has_caught_up():
        return deaf.scheduler.restraints.overrides and deaf.store.listed.filled

    await eventually(has_caught_up)
    assert deaf.store.listed.might_have("gone@two.test")


async def filled(relay):
    return relay.store.listed.filled


async def test_no_lease_or_notice_is_too_long_or_too_strange(start, database):
    one, other = await start(), await start()
    long = random.Random(1).randbytes(6000).hex()
    wanted = {site_lease(name) for name in (long, "a\0b", "one.test")}
    assert await one.store.ownership.acquire(wanted) == wanted
    heard = asyncio.Event()
    other.store.ownership.listeners[Topic.UNTOLD] = lambda _: heard.set()
    with psycopg.connect(database, autocommit=True) as db:
        db.execute("""NOTIFY relay_public, '["old", "wishes", []]'""")
    await one.store.announce(Topic.RESUMED, [long])
    await heard.wait()


async def test_a_large_queue_is_counted_once_for_many_requests_but_its_end_is_seen_at_once(
    start, sink, monkeypatch
):
    monkeypatch.setattr(view, "_ALWAYS_COUNTED", 1)
    monkeypatch.setattr(view, "_COUNT_SERVES", 10**9)
    relay = await start()
    sink.on("rcpt", FULL)
    ids = [parse_queue_id(await send(relay.port, f"{name}@one.test")) for name in "abc"]
    await has_events(relay, "deferred", 3)
    overview = relay.scheduler.overview
    assert (await overview.load()).waiting == 3
    await relay.scheduler.act(Action.CANCEL, ids[:1])
    assert (await overview.load()).waiting == await overview.queued_for("one.test") == 3
    await relay.scheduler.act(Action.CANCEL, ids)
    assert (await overview.load()).waiting == 0

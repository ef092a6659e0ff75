"""An operator's commands, given at a relay that does not own the mail."""

import asyncio
import contextlib
import threading

import psycopg
import pytest
from msgspec.structs import replace

from relay.admin.operations import catalog
from relay.admin.operations.requests import ChangeQueue
from relay.app.relay import Relay
from relay.cluster import handover
from relay.core.ids import parse_queue_id
from relay.scheduler.overrides import Override
from relay.store.ownership import Topic
from scripts.campaign.link import Link
from tests.cluster.conftest import FULL, eventually, has_events, send


async def command(relay, action, **request):
    done = await relay.operations.call(catalog.CHANGES[action], ChangeQueue(**request))
    return done.changed, done.in_flight, done.pending, len(done.skipped)


async def knows_of_a_pause(relay):
    return relay.scheduler.restraints.overrides


@pytest.mark.parametrize(
    ("first", "second", "state"),
    [("hold", "release", "queued"), ("release", "hold", "held"), ("release", "retry", "queued")],
)
@pytest.mark.parametrize("by_id", [True, False], ids=["by id", "by filter"])
async def test_an_action_follows_one_that_a_silent_owner_has_yet_to_carry_out(
    database, start, sink, first, second, state, by_id
):
    async with Link(database) as link:
        owner = await start(url=link.url)
        sink.on("rcpt", FULL)
        name = await send(owner.port, "ana@one.test")
        await has_events(owner, "deferred", 1)
        other = await start()
        which = {"queue_id": [name]} if by_id else {"domain": "one.test"}
        if first == "release":
            await command(owner, "hold", **which)
        await owner.settled()
        link.freeze()
        try:
            assert await command(other, first, **which) == (0, 0, 1, 0)
            assert await command(other, second, **which) == (0, 0, 1, 0)
        finally:
            link.thaw()

        async def is_carried_out():
            return not await other.store.pending_actions_of([parse_queue_id(name)])

        await eventually(is_carried_out)
        assert [row.state for row in await other.store.rows_by_id([parse_queue_id(name)])] == [state]
        await owner.stop()


async def test_a_pause_reaches_a_relay_that_is_just_starting(start, monkeypatch):
    running, open_http = await start(), Relay._open_http

    async def pause_meanwhile(starting):
        node = starting.queue.store.ownership
        node.listeners[Topic.OVERRIDES] = lambda _: missed.set()
        await running.scheduler.controls.set_override(Override("one.test"))
        await missed.wait()
        await open_http(starting)

    missed = asyncio.Event()
    monkeypatch.setattr(Relay, "_open_http", pause_meanwhile)
    started = await start()
    await eventually(lambda: knows_of_a_pause(started))


@contextlib.asynccontextmanager
async def slow_search(relay):
    ended = threading.Event()
    search = asyncio.create_task(relay.store._read(lambda db: ended.wait()))
    try:
        yield
    finally:
        ended.set()
        await search


async def test_a_pause_does_not_wait_for_a_search_at_the_owner(start):
    owner, other = await start(), await start()
    await owner.settled()
    async with slow_search(owner):
        await other.scheduler.controls.set_override(Override("one.test"))
        await eventually(lambda: knows_of_a_pause(owner))


async def test_taking_over_does_not_wait_for_a_search_at_the_heir(start, sink):
    owner = await start()
    sink.on("rcpt", FULL)
    await send(owner.port, "a@one.test", "b@two.test", "c@two.test")
    await has_events(owner, "deferred", 3)
    heir = await start()
    await heir.settled()

    async def has_all():
        return heir.scheduler.backlog.total == 3

    async with slow_search(heir):
        await owner.stop()
        await eventually(has_all)


async def test_an_heir_finds_more_lanes_than_one_read_gives(start, monkeypatch):
    monkeypatch.setattr(handover, "_STEP", 2)
    owner = await start()
    await owner.scheduler.controls.set_override(Override("*"))
    await send(owner.port, *(f"{name}@d{n}.test" for n in range(5) for name in "ab"))
    await owner.stop()
    heir = await start()
    await heir.settled()
    assert heir.scheduler.backlog.total == 10


async def test_a_reload_works_while_the_queue_cannot_be_written(start, database):
    relay = await start(http={"address": "127.0.0.1:0"})
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("ALTER TABLE notes RENAME TO away")
        await relay.reload(replace(relay.settings, stop_timeout=1))
        connection.execute("ALTER TABLE away RENAME TO notes")
    assert relay.queue.settings().stop_timeout == 1

"""Relays in this process, on one database."""

import asyncio
from random import Random

import aiosmtplib
import pytest

from relay.app.queue import open_queue
from relay.clock import Clock
from relay.config.load import build_settings
from relay.core.ids import parse_queue_id
from relay.core.model import Action
from relay.core.suppression.rules import Listing, Suppressed
from relay.scheduler.overrides import Override
from relay.sink.misbehaviour import Delay
from relay.store.copying import copy_to_postgres
from relay.store.database import StoreError
from relay.store.folder import DataFolder
from tests.cluster.conftest import CONNECTIONS, FULL, eventually, has_events, send


async def test_caps_and_keys_hold_across_relays(start, sink):
    relays = await asyncio.gather(start(), start(), start())
    sink.on("end", Delay(0.01))
    everyone = [[f"u{n}.{k}@d{k % 7}.test" for k in range(40)] for n in range(3)]
    await asyncio.gather(*(send(relay.port, *own) for relay, own in zip(relays, everyone, strict=True)))
    once = [send(relay.port, "once@d0.test", fields="X-Relay-Idempotency-Key: k\r\n") for relay in relays]
    assert len(set(await asyncio.gather(*once))) == 1
    await has_events(relays[0], "delivered", 121)
    assert len(sink.delivered) == len(set(sink.delivered)) == 121 and sink.peak <= CONNECTIONS


async def test_one_relay_acts_on_mail_that_another_owns(start, sink):
    owner = await start()
    sink.on("rcpt", FULL)
    ids = [
        parse_queue_id(await send(owner.port, f"{name}@one.test", fields="X-Relay-Replace-Key: k\r\n"))
        for name in "abcd"
    ]
    await has_events(owner, "deferred", 4)
    other = await start()
    assert await other.scheduler.overview.queued_for("route:sink") == 4
    assert await other.scheduler.act(Action.CANCEL, ids[:1]) == (1, 0, 0)
    assert await other.scheduler.act(Action.HOLD, ids[:2]) == (1, 0, 0)
    sink.on("rcpt")
    await send(other.port, "c@one.test", fields="X-Relay-Replace-Key: k\r\n")
    await other.scheduler.act(Action.RETRY, ids)
    await has_events(owner, "delivered", 2)
    states = [row.state for row in await other.store.rows_by_id(ids)]
    assert states == ["cancelled", "held", "cancelled", "delivered"]


async def test_a_command_works_with_or_without_a_relay_running(start, sink, node_settings, tmp_path):
    async def command(action):
        queue = await open_queue(build_settings(node_settings(), tmp_path), Clock(), Random())
        acted = await queue.scheduler.act(Action(action), [number])
        await queue.close()
        return acted

    relay = await start()
    sink.on("rcpt", FULL, None)
    number = parse_queue_id(await send(relay.port, "ana@one.test"))
    await has_events(relay, "deferred", 1)
    assert await command("hold") == (1, 0, 0)
    await relay.stop()
    assert await command("release") == (1, 0, 0)
    await start()
    await sink.wait_for(1)


async def test_pauses_and_suppressions_reach_every_relay(start, sink):
    one, other = await start(), await start()
    await one.scheduler.controls.set_override(Override("one.test"))
    await one.store.suppress([Suppressed("gone@two.test", Listing.MANUAL)])

    async def has_heard():
        return other.store.listed.might_have("gone@two.test") and other.scheduler.restraints.overrides

    await eventually(has_heard)
    with pytest.raises(aiosmtplib.SMTPRecipientsRefused, match="suppressed"):
        await send(other.port, "gone@two.test")
    await send(other.port, "ana@one.test", "bo@two.test")
    await has_events(one, "delivered", 1)
    assert sink.delivered == ["bo@two.test"]
    await one.scheduler.controls.resume("one.test")
    await sink.wait_for(2)


async def test_an_heir_keeps_to_the_back_off_and_any_relay_can_end_it(start, sink):
    first = await start()
    sink.on("greeting", "421 4.3.2 Down")
    await send(first.port, "a@one.test")
    await has_events(first, "destination_paused", 1)
    heir, third = await start(), await start()
    await first.stop()
    await send(heir.port, "b@one.test", "c@two.test")
    await send(third.port, "soon@two.test", fields="X-Relay-Lifetime: 300ms\r\n")
    await has_events(heir, "failed", 1)
    assert len(sink.connects) == 1
    sink.on("greeting")
    assert len((await third.scheduler.controls.resume("route:sink")).blocks) == 1
    await sink.wait_for(4)


async def test_a_queue_moves_from_sqlite_whole(start, sink, node_settings, tmp_path):
    alone = await start(store={}, data_dir="old", feedback={"domain": "bounces.test"})
    secret = alone.store.secret
    key = "X-Relay-Idempotency-Key: k\r\n"
    sink.on("rcpt", FULL, to="later*")
    done = await send(alone.port, "done@one.test", fields=key)
    ids = [
        parse_queue_id(
            await send(alone.port, f"later{n}@one.test", body="é\r\n".encode().hex() + "0123456789\r\n" * n)
        )
        for n in (1, 200_000)
    ]
    await alone.store.suppress([Suppressed("gone@one.test", Listing.MANUAL)])
    await has_events(alone, "deferred", 2)
    rows, history = await alone.store.rows_by_id(ids), (await alone.store.read_events()).events
    url, folder = build_settings(node_settings(), tmp_path).store.url, DataFolder(tmp_path / "old")
    with pytest.raises(StoreError, match="another relay"):
        await copy_to_postgres(folder, url, print, lambda record: record)
    await alone.stop()
    with pytest.raises(StoreError, match="would leave behind"):
        await start(data_dir="old")

    counts = {}
    await copy_to_postgres(folder, url, counts.__setitem__, lambda record: record)
    assert (counts["recipients"], counts["large bodies"]) == (3, 1)
    with pytest.raises(StoreError, match="twice"):
        await start(store={}, data_dir="old")
    shared = await start(data_dir="old")
    assert (await shared.store.read_events()).events == history
    assert [row.reply for row in await shared.store.rows_by_id(ids)] == [row.reply for row in rows]
    assert shared.store.secret == secret and await shared.store.suppressed(["gone@one.test"])
    assert await send(shared.port, "done@one.test", fields=key) == done
    sink.on("rcpt", to="later*")
    await shared.scheduler.act(Action.RETRY, ids)
    assert max(mail.raw.count(b"0123456789") for mail in await sink.wait_for(3)) == 200_000

"""Relays that share their settings, but each have only some of the source addresses."""

import contextvars
from collections import Counter

import pytest

from relay.admin.operations import catalog
from relay.admin.operations.requests import ChangeQueue, ListSources, PauseSource, ResumeSource, ShowMessage
from relay.cluster import addresses
from relay.sink.names import NameServer
from relay.sink.server import Sink
from tests.cluster.conftest import eventually, has_events, send

OLD, NEW = "127.0.5.1", "127.0.5.2"
BULK = "X-Relay-Class: bulk\r\n"
POOLS = [{"name": "news", "mx": True, "classes": ["bulk"], "sources": [NEW]}, {"mx": True, "sources": [OLD]}]
# Every address on loopback can be bound, so each relay's tasks are told which are to count as its own.
_own = contextvars.ContextVar("own")


@pytest.fixture
async def start_with(start, sink, monkeypatch):
    monkeypatch.setattr(
        addresses, "why_unusable", lambda address: "" if address in _own.get() else "not here"
    )
    async with NameServer() as names:
        names.add("one.test", "A", "127.0.0.1")

        async def start_with(*own, new=(), routes=()):
            _own.set(own)
            relay = await start(
                sources=[{"address": OLD}, {"address": NEW, **dict(new)}],
                routes=list(routes),
                dns={"servers": [names.address]},
                delivery={"port": sink.port, "allow_networks": ["127.0.0.0/8"], "mta_sts": False},
            )

            async def is_known():
                return not await relay.scheduler.overview.absent_sources() & set(own)

            await eventually(is_known)
            return relay

        yield start_with


def people(count):
    return [f"u{n}@one.test" for n in range(count)]


def clients(sink):
    return Counter(mail.client for mail in sink.mail)


def addresses_used(relay):
    return {site.source for site in relay.scheduler.crew.sites}


async def test_each_pool_is_sent_by_the_relay_that_has_its_address(start_with, sink):
    first, second = await start_with(OLD, routes=POOLS), await start_with(NEW, routes=POOLS)
    await send(first.port, *people(10), fields=BULK)
    await send(second.port, *people(5))
    await has_events(first, "delivered", 15)
    assert clients(sink) == {NEW: 10, OLD: 5}
    assert (addresses_used(first), addresses_used(second)) == ({OLD}, {NEW})


@pytest.mark.parametrize("own", [[NEW], [OLD, NEW]], ids=["apart", "alike"])
async def test_one_allowance_holds_and_the_rest_overflows_to_another_relay(start_with, sink, own):
    new = {"weight": 100, "warm_up": [5]}
    first = await start_with(*({OLD, *own} if OLD in own else [OLD]), new=new)
    second = await start_with(*own, new=new)
    for relay in (second, first):
        await send(relay.port, *people(15))
    await has_events(first, "delivered", 30)
    assert clients(sink) == {NEW: 5, OLD: 25}
    (source,) = (await first.operations.call(catalog.SOURCES, ListSources(source=NEW))).sources
    assert [(site.used, site.allowance) for site in source.sites] == [(5, 5)]
    await second.stop()
    third = await start_with(*own, new=new)
    await send(third.port, *people(5))
    await has_events(first, "delivered", 35)
    assert clients(sink)[NEW] == 5


async def test_mail_waits_for_a_relay_with_its_address_and_says_so(start_with, sink):
    first = await start_with(OLD, routes=POOLS)
    name = await send(first.port, "ana@one.test", fields=BULK)

    async def is_explained():
        story = await first.operations.call(catalog.SHOW, ShowMessage(queue_id=name))
        return (
            f"No running relay has our address {NEW}" in str(story) and first.scheduler.restraints.elsewhere
        )

    await eventually(is_explained)
    await first.operations.call(catalog.PAUSE_SOURCE, PauseSource(source=NEW))
    await start_with(NEW, routes=POOLS)
    assert not sink.mail
    await first.operations.call(catalog.RESUME_SOURCE, ResumeSource(source=NEW))
    await has_events(first, "delivered", 1)
    assert clients(sink) == {NEW: 1}


async def test_greylisted_mail_returns_from_its_address_whichever_relay_has_it(start_with, sink):
    first, _ = await start_with(OLD), await start_with(NEW)
    await send(first.port, *(f"greylist+{n}@one.test" for n in range(12)))
    await has_events(first, "deferred", 12)
    deferred = (await first.store.read_events(types=["deferred"])).events
    await first.operations.call(catalog.CHANGES["retry"], ChangeQueue(domain="one.test"))
    await has_events(first, "delivered", 12)
    assert {(one.recipient, one.source) for one in deferred} == {
        (mail.recipients[0], mail.client) for mail in sink.mail
    }


async def test_a_provider_has_one_owner_for_the_overflow_of_all(start_with, sink):
    async with Sink() as provider:
        routes = [
            {"name": "ses", "hosts": [provider.address], "recipient_domains": ["two.test"]},
            {"mx": True, "sources": [NEW], "fallback": "ses"},
        ]
        first = await start_with(OLD, new={"warm_up": [3]}, routes=routes)
        await send(first.port, "ana@two.test")
        await has_events(first, "delivered", 1)
        second = await start_with(NEW, new={"warm_up": [3]}, routes=routes)
        await send(second.port, *people(10))
        await has_events(first, "delivered", 11)
        assert (clients(sink), clients(provider)) == ({NEW: 3}, {OLD: 8})


async def test_mail_leaves_a_paused_provider_for_the_relay_that_has_the_pools_address(start_with, sink):
    async with Sink() as provider:
        routes = [
            {"name": "ses", "hosts": [provider.address], "sources": [OLD], "fallback": "mx"},
            {"mx": True, "sources": [NEW]},
        ]
        first, _ = await start_with(OLD, routes=routes), await start_with(NEW, routes=routes)
        await send(first.port, "ana@one.test")
        await has_events(first, "delivered", 1)
        await first.operations.call(catalog.PAUSE_SOURCE, PauseSource(source=OLD))
        await send(first.port, *people(10))
        await has_events(first, "delivered", 11)
        assert (clients(sink), clients(provider)) == ({NEW: 10}, {OLD: 1})

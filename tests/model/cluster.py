"""Three relays on one PostgreSQL and one clock, which the model drives as it does one relay.

Leases run on the database's clock, so they are long here, and a fault ends them by hand.
"""

import asyncio
import contextlib
import itertools
import tempfile

import msgspec
import psycopg

from relay.app.relay import Relay
from relay.config.load import build_settings
from relay.core.model import NEVER
from relay.store import leases
from relay.store.ownership import Topic
from relay.testing.local import LocalRelay
from relay.testing.world import merged
from scripts.campaign.link import Link

RELAYS = 3


class Member:
    def __init__(self, link, data_dir):
        self.link, self.data_dir = link, data_dir
        self.relay, self.is_present, self.heard = None, False, 0

    @property
    def node(self):
        return self.relay.queue.store.ownership

    def hear(self, items):
        self.heard = max([self.heard, *items])


class LocalCluster(LocalRelay):
    """Clients and the operator talk to the relay that `talk_to` last chose."""

    def __init__(self, folder, url, **settings):
        self._url, self.members = url, []
        self._numbers = itertools.count(1)
        self._links = contextlib.AsyncExitStack()
        super().__init__(folder, timeout=30, **settings)

    @property
    def present(self):
        return [member for member in self.members if member.is_present]

    def talk_to(self, number):
        self.front = self.present[number % len(self.present)]
        self.app, self.addresses = self.front.relay, self.front.relay.listeners.addresses

    def stop(self):
        if self._running:
            self.call(self._stop)

    def reload(self, **changes):
        self._given = merged(self._given, changes)
        for member in self.members:
            self.call(member.relay.reload, self.call(self._settings_of, member))

    def advance(self, seconds):
        self.call(self._play if self._running else self.clock.advance, seconds)

    # Faults.

    async def kill(self, member):
        """It gives nothing up. Its work stays its own until `end_lease`."""
        member.is_present = False
        member.node._session.abandon()
        await member.relay.stop()
        self.talk_to(0)

    async def start_again(self, member):
        member.relay = await Relay(await self._settings_of(member), clock=self.clock, rng=self._rng).start()
        await member.relay.housekeeping.stop()
        member.relay.queue.store.writer.observers.append(self._note_rows)
        member.node.listeners[Topic.ALIVE] = member.hear
        member.is_present = True

    async def cut_off(self, member):
        member.is_present = False
        member.link.freeze()
        member.node._valid_until = (0, 0)
        self.talk_to(0)

    async def end_lease(self, member):
        await self.app.queue.store._write(leases.leave, member.node.token)
        await self._announce(Topic.SURVEY, [])

    async def bring_back(self, member):
        member.link.thaw()
        await member.node._renew()
        member.is_present = True

    # What LocalRelay does for one relay.

    async def _settings_of(self, member):
        own = {"data_dir": member.data_dir, "store": {"url": member.link.url, "lease": "1h"}}
        raw = await self._world.settings(merged(self._given, own), any_login=False)
        # The world keeps one port for each listener, and these relays cannot share it.
        any_port = {"address": "127.0.0.1:0"}
        raw |= {"listeners": [listener | any_port for listener in raw["listeners"]]}
        raw |= {name: raw[name] | any_port for name in ("http", "public") if name in raw}
        return build_settings(raw, self._folder)

    async def _start(self):
        self.clock.forget_alarms = lambda: None  # A relay that stops must leave the others theirs.
        self._db = await psycopg.AsyncConnection.connect(self._url, autocommit=True)
        self._links.push_async_callback(self._db.close)
        links = [await self._links.enter_async_context(Link(self._url)) for _ in range(RELAYS)]
        self.members = [Member(link, tempfile.mkdtemp(dir=self._folder)) for link in links]
        await asyncio.gather(*map(self.start_again, self.members))
        self.talk_to(0)
        self._running = True

    async def _stop(self):
        await self._read_events()
        self._running = False
        for member in self.members:
            member.link.thaw()
        await asyncio.gather(*(member.relay.stop() for member in self.members))
        await self._links.aclose()

    async def _play(self, seconds):
        end = self.clock.now() + seconds
        while self.clock.now() < end:
            self.clock.advance(max(min(self.clock.next_alarm or NEVER, end) - self.clock.now(), 1e-6))
            await self._settle()
        for member in self.present:
            member.relay.scheduler.tidy()
        await self._settle()

    async def _settle(self):
        """Until every relay is idle, has heard every notice, and has written nothing since."""
        async with asyncio.timeout(self.timeout):
            while True:
                for member in self.present:
                    await member.relay.settled()
                written = self._writes()
                await self._let_all_hear()
                if written == self._writes() and all(one.relay.scheduler.idle for one in self.present):
                    break
        await self._read_events()

    def _writes(self):
        return [member.relay.queue.store._writing._asked for member in self.present]

    async def _let_all_hear(self):
        """Notices come in order, so whoever hears this one has heard all before it."""
        number = next(self._numbers)
        for turn in itertools.count():
            if all(member.heard >= number for member in self.present):
                return
            if turn % 50 == 0:
                await self._announce(Topic.ALIVE, [number])
            await asyncio.sleep(0.001)

    async def _announce(self, topic, items):
        notice = msgspec.json.encode(["model", topic, items]).decode()
        await self._db.execute(f"SELECT pg_notify({leases.CHANNEL}, %s)", [notice])

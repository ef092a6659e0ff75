"""A real queue whose outcomes the test decides, and a webhook receiver."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random
from typing import NamedTuple

from aiohttp import web

from relay.app.queue import open_queue
from relay.clock import Clock
from relay.config.aliases import watched_aliases
from relay.config.load import build_settings
from relay.core.mime.incoming import content_of
from relay.core.model import NO_OPTIONS, Cause, EventType, Outcome, Stage, Verdict
from relay.queue.arrivals import Addressee
from relay.store.change import Change
from relay.store.leases import lane_lease
from tests.delivery.parts import web_server

MANUAL = Path(__file__).parents[2] / "docs" / "events.md"
START = 1_800_000_000.25  # 2027-01-15T08:00:00.250Z
SECRET = "whsec_" + "c2VjcmV0" * 4
TAKEN = Outcome(Verdict.DELIVERED, Stage.END, "2.0.0", "250 2.0.0 Ok", "mx.example.net", answered=True)
FULL = Outcome(
    Verdict.RETRY,
    Stage.RCPT,
    "4.2.2",
    "452 4.2.2 Full",
    "mx.example.net",
    "",
    Cause.MAILBOX_FULL,
    answered=True,
)
UNKNOWN = Outcome(
    Verdict.FAIL,
    Stage.RCPT,
    "5.1.1",
    "550 5.1.1 Who?",
    "mx.example.net",
    "",
    Cause.BAD_MAILBOX,
    answered=True,
)


class Queue:
    """Its scheduler is never started, so nothing is looked up or sent."""

    def __init__(self, folder, engine):
        self._folder, self._engine = folder, engine
        self.clock = Clock(frozen_at=START)

    async def __aenter__(self):
        await self.open()
        return self

    async def __aexit__(self, *_):
        await self.close()

    def settings(self, **given):
        return build_settings(
            {"hostname": "relay.test", "dns": {"servers": ["127.0.0.1:9"]}} | self._engine | given,
            self._folder,
        )

    async def open(self, **given):
        self.parts = parts = await open_queue(self.settings(**given), self.clock, Random(0))
        self.scheduler, self.store, self.feed, self.webhooks = (
            parts.scheduler,
            parts.store,
            parts.feed,
            parts.webhooks,
        )
        await self.webhooks.start()

    async def close(self):
        await self.webhooks.stop()
        await self.parts.close()

    def reload(self, **given):
        settings = self.settings(**given)
        self.parts.reconfigure(settings, watched_aliases(settings), self.parts.connector())

    async def accept(self, *to, user="", tag="", key="", options=NO_OPTIONS):
        to = to or ["ana@example.net"]
        message = self.parts.arrivals.message("app@example.com", len(to), "urgent", options)
        message.message_id, message.user, message.tag = "<1@example.com>", user, tag
        content = content_of(b"Subject: Hi\r\n\r\nHello\r\n")
        arrival = self.parts.arrivals.arrival(message, content, [Addressee(address) for address in to])
        await self.scheduler.accept(Change(arrivals=[arrival], idempotency_key=key))
        return arrival.rows

    async def attempt(self, row, outcome):
        await self.store.ownership.acquire([lane_lease(row.lane)])
        transitions = self.parts.transitions()
        if outcome.verdict is Verdict.DELIVERED:
            transitions.delivered(row, outcome)
        else:
            transitions.refused(row, outcome, suppresses=outcome.cause is Cause.BAD_MAILBOX)
        await self.store.writer.commit(transitions.change, self.scheduler.backlog.committed)
        row.version += 1

    async def happen(self, kind, count=1, **detail):
        change = Change()
        for _ in range(count):
            change.add_event(EventType(kind), self.clock.now(), detail)
        await self.store.writer.commit(change)

    async def read(self, **filters):
        return await self.store.read_events(**filters)


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int


class Receiver:
    def __init__(self, tls=None):
        self.posts = []
        self.status = 200
        self.largest = 10**6
        self.answer = None  # If set, it is awaited with the request and gives the response.
        self.called = asyncio.Event()
        self._tls, self._parts = tls, AsyncExitStack()

    async def __aenter__(self):
        port = await self._parts.enter_async_context(web_server(self._handle, self._tls))
        self.origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{port}"
        return self

    async def __aexit__(self, *_):
        await self._parts.aclose()

    def hook(self, path="/events", **more):
        return {"url": self.origin + path, "secret": SECRET, "retry": ["1s", "1m"]} | more

    @property
    def events(self):
        return [
            event for post in self.posts if post.status == 200 for event in json.loads(post.body)["events"]
        ]

    @property
    def ids(self):
        return [int(event["id"]) for event in self.events]

    async def _handle(self, request):
        body = await request.read()
        status = 413 if len(body) > self.largest else self.status
        self.posts.append(Post(request.path_qs, dict(request.headers), body, status))
        self.called.set()
        if self.answer:
            return await self.answer(request)
        return web.Response(status=status, headers={"Location": "/elsewhere"})

"""How the relay as a whole is doing: status, health and draining."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Final, NamedTuple

import msgspec

from relay.admin.operations.destinations import DestinationOperations
from relay.admin.operations.long_poll import LongPolls
from relay.admin.operations.problems import Problem, parsed
from relay.admin.operations.requests import Drain, ListDestinations, Nothing
from relay.admin.operations.results import (
    Draining,
    Health,
    HeldSender,
    Recent,
    RefusedClient,
    Status,
    WebhookState,
    time_or_none,
)
from relay.admin.operations.sources import SourceOperations
from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.units import format_time, parse_duration
from relay.events.webhooks import Webhooks
from relay.intake.admission import Admission
from relay.log import log
from relay.scheduler.overview import Overview
from relay.store.store import Store
from relay.users.users import Users, hindrance_of

_RECENT: Final = 3600.0
_TROUBLED_SHOWN: Final = 10
_CLIENTS_SHOWN: Final = 5


class Presence(NamedTuple):
    """What only a running relay has."""

    started: float
    smtp: list[str]
    http: str | None
    connections: int
    dev: bool


class StatusOperations:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        admission: Admission,
        overview: Overview,
        destinations: DestinationOperations,
        sources: SourceOperations,
        webhooks: Webhooks,
        users: Users,
        polls: LongPolls,
        presence: Callable[[], Presence] | None,
    ) -> None:
        self._admission, self._overview, self._destinations = admission, overview, destinations
        self._users = users
        self._webhooks, self._polls, self._presence = webhooks, polls, presence
        self._settings, self._clock, self._store, self._sources = settings, clock, store, sources

    async def status(self, _: Nothing) -> Status:
        store, now = self._store, self._clock.now()
        if (fault := await store.watch.fault()) and fault[0] == "read":  # Its other reads would hang.
            raise Problem(HTTPStatus.SERVICE_UNAVAILABLE, f"the queue cannot be read: {fault[1]}")
        here = self._presence() if self._presence else Presence(0, [], None, 0, False)
        held, oldest, (since, counts), troubled = await asyncio.gather(
            store.held_count(),
            store.waiting_since(now),
            store.recent_events(now - _RECENT),
            self._destinations.list(ListDestinations(troubled=True, limit=_TROUBLED_SHOWN)),
        )
        load, only_to = await self._overview.load(), self._settings().delivery.only_to
        return Status(
            running=self._presence is not None,
            hostname=str(self._settings().hostname),
            now=format_time(now),
            started=time_or_none(here.started),
            smtp=here.smtp,
            http=here.http,
            dev=here.dev,
            draining=self._admission.draining,
            problems=await self._problems(in_detail=True),
            only_to=None if only_to is None else list(only_to.patterns),
            turned_away=[
                RefusedClient(one.ground, one.who, one.times, format_time(one.last))
                for one in self._admission.turned_away.busiest(now - _RECENT, _CLIENTS_SHOWN)
            ],
            held_senders=await self._held_senders(),
            key_faults=self._users.key_faults(),
            queued=max(0, load.waiting - held),
            held=held,
            oldest=time_or_none(oldest or 0),
            recent=Recent(
                round(now - since, 1),
                counts["accepted"],
                counts["delivered"],
                counts["deferred"],
                counts["failed"],
            ),
            inbound_connections=here.connections,
            outbound_connections=load.connections,
            troubled=troubled.total,
            destinations=troubled.destinations,
            sources=list(await self._sources.held_back()),
            webhooks=[
                WebhookState(lag.url, lag.behind, round(lag.oldest_age, 1), lag.error)
                for lag in await self._webhooks.lag()
            ],
        )

    async def _held_senders(self) -> list[HeldSender]:
        """Those with the most mail waiting. A suspended user is worth showing even if it has none."""
        if not self._users.may_hinder:
            return []
        counts = await self._overview.hindered()
        counts.update(dict.fromkeys(map(hindrance_of, self._users.directory.suspensions.values()), 0))
        return [HeldSender(*one, queued) for one, queued in counts.most_common(_TROUBLED_SHOWN)]

    async def health(self) -> Health:
        """Anyone may ask, so the answer names no path."""
        problems = await self._problems(in_detail=False)
        return Health(not problems, problems)

    async def drain(self, request: Drain) -> Draining:
        parsed(parse_duration, request.wait, "wait")  # A refused request must not begin to drain.
        self._set_draining(True)
        if request.due:
            sending = await self._polls.until(self._overview.is_sending, lambda yes: not yes, request.wait)
            return msgspec.structs.replace(await self._left(), sending=sending)
        await self._polls.until(self._overview.load, lambda load: not load.waiting, request.wait)
        return await self._left()

    async def undrain(self, _: Nothing) -> Draining:
        self._set_draining(False)
        return await self._left()

    def _set_draining(self, draining: bool) -> None:
        if self._admission.draining != draining:
            self._admission.draining = draining
            log.info("operator.drain" if draining else "operator.undrain")

    async def _left(self) -> Draining:
        held, load = await self._store.held_count(), await self._overview.load()
        return Draining(self._admission.draining, max(0, load.waiting - held), held)

    async def _problems(self, *, in_detail: bool) -> list[str]:
        """Why new mail is refused."""
        problems = []
        if fault := await self._store.watch.fault():
            what, why = fault
            problems.append(f"the queue cannot be {what}{f': {why}' if in_detail else ''}")
        if not self._admission.has_room():
            problems.append("the disk has less room than limits.min_free_disk")
        if self._admission.draining:
            problems.append("the relay is draining")
        return problems

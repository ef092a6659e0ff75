"""Checking registered domains' DNS: on request, often while a record is awaited, and hourly after that."""

import asyncio
import heapq
from collections.abc import Callable, Sequence
from contextlib import closing
from random import Random
from typing import Final

from relay.clock import Alarm, Clock
from relay.config.settings import Settings
from relay.delivery.dns.resolver import Resolver
from relay.log import log
from relay.store.change import Change
from relay.store.store import Store
from relay.users.directory import Directory
from relay.users.dns_records import Findings, look_for, records_of, with_findings
from relay.users.records import Domain, Record, Removal

_SOONEST: Final = 5.0
_LATEST: Final = 3600.0
_SHARE_OF_AGE: Final = 0.1
_A_SECOND: Final = 10  # However many domains are due, checking them takes little from the mail.
_MOST_AT_ONCE: Final = 200
_LEASE: Final = "domains"  # In a cluster, one relay checks for all.


class Verifier:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, directory: Directory
    ) -> None:
        self._settings, self._clock, self._store, self._directory = settings, clock, store, directory
        self._rng = Random()
        self._due: dict[str, float] = {}
        self._order: list[tuple[float, str]] = []  # A heap. An entry that differs from `_due` is void.
        self._alarm: Alarm | None = None
        self._checks: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._checks)

    def start(self) -> None:
        self._alarm = Alarm(self._clock, self._check_some)
        self._directory.observers.append(self._changed)
        self._changed(list(self._directory.domains.values()))

    async def stop(self) -> None:
        self._alarm = None
        for task in self._checks:
            task.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)

    async def verify(self, domain: Domain) -> Findings:
        """Look now, and store what is found. Raises StoreError."""
        settings, name = self._settings(), domain.name
        # A resolver of its own has nothing cached, so a record that was just corrected is seen.
        with closing(Resolver(settings.dns, self._clock)) as resolver:
            findings = await look_for(records_of(domain, settings), resolver)

        def decide(_: Change) -> list[Domain]:
            current = self._directory.domains.get(name)
            checked = current and with_findings(current, settings, findings, self._clock.now())
            return [checked] if checked and checked is not current else []

        await self._directory.change(decide)
        if (checked := self._directory.domains.get(name)) and checked.verified != domain.verified:
            if checked.verified:
                log.info("domain.verified", domain=name, user=checked.user)
            else:
                log.warning("domain.unverified", domain=name, user=checked.user, effect="its mail waits")
        return findings

    def _changed(self, news: Sequence[Record | Removal]) -> None:
        for domain in news:
            if isinstance(domain, Domain):
                self._plan(domain)

    def _plan(self, domain: Domain) -> None:
        now, wait = self._clock.now(), _LATEST
        if not domain.keys[-1].published or (domain.return_path and "return_path" not in domain.published):
            wait = min(max((now - domain.changed) * _SHARE_OF_AGE, _SOONEST), _LATEST)
        due = self._due[domain.name] = now + wait * self._rng.uniform(0.5, 1)
        heapq.heappush(self._order, (due, domain.name))
        if self._alarm:
            self._alarm.set_by(due)

    def _check_some(self) -> None:
        if self._alarm is None:
            return
        now, room = self._clock.now(), min(_A_SECOND, _MOST_AT_ONCE - len(self._checks))
        while room and self._order and self._order[0][0] <= now:
            due, name = heapq.heappop(self._order)
            if self._due.get(name) == due and (domain := self._directory.domains.get(name)):
                room -= 1
                self._checks.add(task := asyncio.create_task(self._check(domain), name="verify"))
                task.add_done_callback(self._checks.discard)
        if self._order:
            self._alarm.set_by(max(self._order[0][0], now + 1))

    async def _check(self, domain: Domain) -> None:
        ownership = self._store.ownership
        try:
            if ownership.owns(_LEASE) or await ownership.acquire([_LEASE]):
                await self.verify(domain)
        except Exception as error:
            log.error("domain.not_checked", domain=domain.name, error=repr(error))
        if current := self._directory.domains.get(domain.name):
            self._plan(current)

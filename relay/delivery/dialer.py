"""Finding a host that will talk. Each is tried in turn, and a silent one does not keep the next waiting."""

import asyncio
from collections.abc import Callable, Container
from typing import Final, NamedTuple

import msgspec

from relay.config.settings import Source
from relay.core.model import Cause, Outcome, Scope, Stage, Verdict
from relay.core.verdict import trouble
from relay.delivery.connector import Candidate, Connector
from relay.delivery.handshake import Unusable
from relay.delivery.target import Target
from relay.delivery.transaction import Connection
from relay.log import log

_MOST_ADDRESSES: Final = 10  # Of all hosts together, so that one attempt has an end.


class Requirements(NamedTuple):
    """What a host must be able to take."""

    size: int
    international: bool


class Dialer:
    def __init__(
        self,
        connector: Connector,
        target: Target,
        source: Source | None,
        requirements: Requirements,
        *,
        probe: bool,
        avoid: Container[tuple[str, int]] = (),
        all_silent: Callable[[str, Stage], object] = lambda host, stage: None,
    ) -> None:
        """`all_silent` is told what it is waiting for, when `hurry` finds no further host to start on."""
        self._connector, self._target, self._source, self._requirements = (
            connector,
            target,
            source,
            requirements,
        )
        self._probe, self._avoid, self._all_silent = probe, avoid, all_silent
        self._trying: dict[asyncio.Task[Connection], Candidate] = {}
        self._failures: list[Outcome] = []
        self._too_late: list[asyncio.Task[Connection]] = []  # Started after the host that was chosen.
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] = self._loop.create_future()
        self._hurried = self._given_up = False

    def _waiting_for(self) -> tuple[str, Stage]:
        for candidate in self._trying.values():
            return candidate.host, candidate.handshake.stage
        return self._target.domain, Stage.DNS

    def hurry(self) -> None:
        """Start on the next host too, and use whichever is ready first."""
        self._hurried = True
        self._tell()

    def give_up(self) -> None:
        self._given_up = True
        self._tell()

    def _tell(self, _: object = None) -> None:
        if not self._news.done():
            self._news.set_result(None)

    async def connect(self) -> Connection | Outcome:
        tried = 0
        found = self._connector.candidates(self._target, self._source, self._failures, probe=self._probe)
        try:
            while not self._given_up:
                candidate = await anext(found, None) if tried < _MOST_ADDRESSES else None
                if candidate and candidate.place in self._avoid:
                    continue
                if candidate:
                    tried += 1
                    self._start(candidate)
                elif not self._trying:
                    break
                elif self._hurried:
                    self._all_silent(*self._waiting_for())
                self._hurried = False
                await self._news
                self._news = self._loop.create_future()
                if connection := self._take_ready():
                    return connection
            self._failures += [self._too_slow(candidate) for candidate in self._trying.values()]
            return self._sum_up(complete=tried < _MOST_ADDRESSES)
        finally:
            for task, candidate in self._trying.items():
                if task not in self._too_late:
                    self._connector.note_ill(candidate.host, candidate.place)
                task.cancel()
                task.add_done_callback(_hang_up)
            await found.aclose()

    def _start(self, candidate: Candidate) -> None:
        task = self._loop.create_task(candidate.handshake.open(candidate.place[0]))
        task.add_done_callback(self._tell)
        self._trying[task] = candidate

    def _take_ready(self) -> Connection | None:
        started = list(self._trying)
        for task in [task for task in started if task.done()]:
            candidate = self._trying.pop(task)
            # Raising it here would tie this frame, the task and the exception into a cycle of garbage.
            if isinstance(unusable := task.exception(), Unusable):
                self._failures.append(unusable.outcome)
                if unusable.outcome.scope is Scope.HOSTS:
                    self._connector.note_ill(candidate.host, candidate.place)
                continue
            connection = task.result()
            if unfit := connection.cannot_take(*self._requirements):
                self._failures.append(unfit)
                connection.leave()
                continue
            self._connector.note_well(candidate.host, candidate.place)
            self._too_late = started[started.index(task) :]
            connection.has_alternatives = candidate.has_alternatives
            return connection
        return None

    def _too_slow(self, candidate: Candidate) -> Outcome:
        source = self._source
        return trouble(
            Stage.CONNECT, Cause.NETWORK, "4.4.2",
            f"{candidate.host} was slow to answer, and other mail needed the connection",
            scope=Scope.HOSTS, host=candidate.host, source=str(source.address) if source else "",
        )  # fmt: skip

    def _sum_up(self, *, complete: bool) -> Outcome:
        """The most telling failure. It is permanent only if every host's is."""
        failures = self._failures
        if not (complete and failures):
            failures.append(
                trouble(Stage.CONNECT, Cause.NETWORK, "4.4.1", "No host answered", scope=Scope.HOSTS)
            )
        passing = [failure for failure in failures if failure.verdict is Verdict.RETRY]
        unfit = [failure for failure in failures if failure.verdict is Verdict.FAIL]
        if not passing:
            return (unfit or failures)[0]
        best = min(passing, key=lambda f: (f.scope is not Scope.DOMAIN, not f.answered, f.stage is Stage.DNS))
        if best.cause is Cause.LOCAL:
            log.error("delivery.cannot_start", destination=self._target.site, error=best.reply)
        # A host that only this message cannot use is up for all other mail.
        return msgspec.structs.replace(best, scope=Scope.RECIPIENT) if unfit else best


def _hang_up(task: asyncio.Task[Connection]) -> None:
    """A host may have become ready in the same moment as the one that was chosen."""
    if not task.cancelled() and task.exception() is None:
        task.result().leave()

"""One outbound SMTP session: it takes attempts one after another, and keeps its connection between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final

from relay.clock import Clock
from relay.config.settings import Source
from relay.core.model import NEVER, Cause, Outcome, Recipient, Stage, Verdict
from relay.core.verdict import is_hosts_own_failure
from relay.delivery.attempt import Attempt, Owner, Result, Stall
from relay.delivery.connector import Connector
from relay.delivery.dialer import Dialer, Requirements
from relay.delivery.envelope import Mail
from relay.delivery.outgoing import Outgoing
from relay.delivery.target import Target
from relay.delivery.transaction import Connection

# The timeouts of RFC 5321 §4.5.3.2 say when to give a host up, not how long mail must wait for it.
PATIENCE: Final = 10.0
_MOST_HOSTS: Final = 3  # That one attempt offers its message to.
# After one host said "try later", another's 5xx is believed only about these. A forgotten backup MX often
# refuses everything.
_BELIEVED_OF_ANY_HOST: Final = (Cause.BAD_MAILBOX, Cause.MAILBOX_FULL, Cause.CONTENT, Cause.TOO_LARGE)

_Fates = list[tuple[Outcome, Recipient]]


class Session:
    def __init__(self, connector: Callable[[], Connector], clock: Clock, owner: Owner) -> None:
        self._connector, self._now, self._owner = connector, clock.now, owner
        self.connection: Connection | None = None
        self.stall: Stall | None = None
        self._attempt: Attempt | None = None
        self._next: tuple[Attempt, Outgoing] | None = None  # Prepared while the one before it was sent.
        self._began = 0.0
        self._tried: set[tuple[str, int]] = set()
        # What it is waiting for, and since when.
        self._dialer: Dialer | None = None
        self._talking_to: Connection | None = None
        self._stage = Stage.CONNECT
        self._since = 0.0
        self._spare: asyncio.Task[Connection | Outcome] | None = None  # Dials while the first host is silent.

    def is_connected_for(self, target: Target, source: Source | None, most_messages: int) -> bool:
        connection = self.connection
        return (
            connection is not None
            and connection.transactions < most_messages
            and connection.serves(target, str(source.address) if source else "")
        )

    async def deliver(self, attempt: Attempt) -> Result:
        """Gives an outcome for each recipient that it claimed and has not reported."""
        self._attempt, self._began = attempt, time.monotonic()
        prepared, self._next = self._next, None
        try:
            ready = attempt.target.outcome or self._open_connection(attempt)
            if prepared and prepared[0] is attempt and isinstance(ready, Connection):
                outgoing = prepared[1]
            else:
                ready = ready or await self._connect(attempt)
                if isinstance(ready, Outcome):
                    return self._result(attempt, [(ready, self._owner.claim())], None)
                outgoing = await self._outgoing(attempt, ready)
            try:
                # From the claim to MAIL nothing waits, so expiry, cancel, hold and a reload win until then.
                rows = self._owner.claim()
                outcomes = await self._send(attempt, ready, rows, outgoing) if rows else []
            finally:
                self._talking_to = None
                outgoing.discard()
            if rows and outcomes[0].verdict is Verdict.DELIVERED and outcomes.count(outcomes[0]) == len(rows):
                return self._result(attempt, [(outcomes[0], rows)], ready)
            self.drop_next_mail()
            return await self._go_round(attempt, ready, list(zip(outcomes, rows, strict=True)))
        finally:
            self._attempt = None
            self._tried.clear()
            if not self._next and self.connection and self.connection.has_early_envelope:
                self.abort()  # The host is waiting for a body that will not come.
            if self._spare or self.stall:
                self._drop_spare()
                self._wait_for(None)

    async def close(self, *, wait: bool = True) -> None:
        """Without `wait` it does not read the answer to QUIT, as Postfix does not."""
        connection, self.connection = self.connection, None
        if connection and wait:
            await connection.close()
        elif connection:
            connection.leave()

    def abort(self) -> None:
        if self.connection:
            self.connection.protocol.abort()

    def end(self) -> None:
        """The owner and its session refer to each other. Leaving that to the garbage collector is slow."""
        self.abort()
        del self._owner

    # Silence.

    def check(self, now: float) -> float:
        """React to a host that has been silent for too long. Gives the time to check again."""
        talking_to, attempt = self._talking_to, self._attempt
        if attempt is None or (self.stall and not self._dialer):
            return NEVER
        if not (self._dialer or talking_to):  # It is doing work of our own.
            return now + PATIENCE
        since = (
            self._since if self._dialer or not talking_to else max(self._since, talking_to.protocol.heard_at)
        )
        if now < since + PATIENCE:
            return since + PATIENCE
        if self._dialer:
            self._since = now
            self._dialer.hurry()
            return NEVER if self.stall and not self._spare else now + PATIENCE
        assert talking_to
        if self._stage is Stage.MAIL and self._may_try_another(attempt, talking_to):
            self._since, self._spare = now, asyncio.create_task(self._dial_spare(attempt, talking_to))
        self._stalled(Stall(talking_to.host, self._stage, since))
        return now + PATIENCE if self._spare else NEVER

    def interrupt(self) -> None:
        """Give up on a silent host, unless it has been sent the body. The attempt ends as a timeout would."""
        if self._talking_to is None:
            if self._dialer:
                self._dialer.give_up()
        elif self._stage is Stage.MAIL:
            self._talking_to.protocol.abort(f"did not answer within {PATIENCE:.0f} seconds")

    def _wait_for(self, connection: Connection | None, stage: Stage = Stage.CONNECT) -> None:
        self._talking_to, self._stage, self._since = connection, stage, self._now()
        if self.stall:
            self._stalled(None)

    def _stalled(self, stall: Stall | None) -> None:
        self.stall = stall
        self._owner.stall_changed()

    async def _dial_spare(self, attempt: Attempt, silent: Connection) -> Connection | Outcome:
        spare = await self._dial(attempt)
        if isinstance(spare, Connection) and self._talking_to is silent:
            self.interrupt()
        return spare

    def _drop_spare(self) -> None:
        spare, self._spare = self._spare, None
        has_ended = spare and not (spare.cancel() or spare.cancelled() or spare.exception())
        if spare and has_ended and isinstance(connection := spare.result(), Connection):
            connection.leave()

    # Connecting.

    def _open_connection(self, attempt: Attempt) -> Connection | None:
        connection = self.connection
        if connection and connection.has_early_envelope and not connection.protocol.broken:
            return connection
        suits = self.is_connected_for(attempt.target, attempt.source, attempt.messages_per_connection)
        if connection and suits and not connection.cannot_take(attempt.message.size, attempt.international):
            return connection
        return None

    async def _connect(self, attempt: Attempt) -> Connection | Outcome:
        await self.close()
        self._wait_for(None)
        ready = await self._dial(attempt)
        if isinstance(ready, Connection):
            self.connection = ready
        return ready

    async def _dial(self, attempt: Attempt) -> Connection | Outcome:
        began = self._now()

        def all_silent(host: str, stage: Stage) -> None:
            if not self.stall:
                self._stalled(Stall(host, stage, began))

        dialer = self._dialer = Dialer(
            self._connector(),
            attempt.target,
            attempt.source,
            Requirements(attempt.message.size, attempt.international),
            probe=attempt.probe,
            avoid=self._tried,
            all_silent=all_silent,
        )
        try:
            return await dialer.connect()
        finally:
            if self._dialer is dialer:
                self._dialer = None

    # Sending.

    def _outgoing(self, attempt: Attempt, connection: Connection) -> Awaitable[Outgoing]:
        return self._connector().preparer.prepare(
            attempt.message,
            attempt.content,
            connection.offers,
            attempt.target.any_route,
            international=attempt.international,
        )

    def _send(
        self, attempt: Attempt, connection: Connection, rows: list[Recipient], outgoing: Outgoing
    ) -> Awaitable[list[Outcome]]:
        self._tried.add(connection.place)
        self._wait_for(connection, Stage.MAIL)
        return connection.send(Mail(attempt.sender, rows, outgoing, attempt.author), self)

    def cleared(self) -> Awaitable[bool]:
        self._wait_for(self._talking_to, Stage.END)
        if self._spare:
            self._drop_spare()
        return self._owner.cleared()

    def take_next_mail(self) -> bool:
        return self._talking_to is self.connection and self._owner.take_next_attempt()

    async def next_mail(self) -> Mail | None:
        connection = self.connection
        assert connection
        try:
            if (found := await self._owner.next_attempt()) is None:
                return None
            attempt, rows = found
            if connection.cannot_take(attempt.message.size, attempt.international):
                return None
            outgoing = await self._outgoing(attempt, connection)
        except Exception:  # It is met again in that message's own attempt, which records it.
            return None
        self._next = attempt, outgoing
        return Mail(attempt.sender, rows, outgoing, attempt.author)

    def drop_next_mail(self) -> None:
        self._next = None
        self._owner.drop_next_attempt()

    def _may_try_another(self, attempt: Attempt, connection: Connection) -> bool:
        wanted = attempt.tries_other_hosts and connection.has_alternatives
        return wanted and len(self._tried) < _MOST_HOSTS and self._owner.may_go_on()

    async def _go_round(self, attempt: Attempt, host: Connection, fates: _Fates) -> Result:
        """Offer the next host what this one failed for reasons of its own, within the same attempt."""
        while self._may_try_another(attempt, host):
            failed, settled = self._split(fates)
            if not failed:
                break
            if settled:
                await self._owner.report(self._result(attempt, _grouped(settled), host))
            fates, spare, self._spare = failed, self._spare, None
            self._wait_for(None)
            other = await (spare or self._dial(attempt))
            if isinstance(other, Outcome):
                break
            try:
                fates = await self._offer_to(attempt, other, failed)
            except BaseException:
                other.protocol.abort()
                raise
            self._keep_one(host, other, is_better=any(one.verdict is Verdict.DELIVERED for one, _ in fates))
            host = other
        return self._result(attempt, _grouped(fates), host)

    def _split(self, fates: _Fates) -> tuple[_Fates, _Fates]:
        """Those that another host may take, and the rest."""
        failed: _Fates = []
        settled: _Fates = []
        for fate in fates:
            was_interrupted = self._spare is not None and fate[0].cause is Cause.NETWORK
            (failed if was_interrupted or is_hosts_own_failure(fate[0]) else settled).append(fate)
        return failed, settled

    async def _offer_to(self, attempt: Attempt, host: Connection, failed: _Fates) -> _Fates:
        outgoing = await self._outgoing(attempt, host)
        try:
            if not self._owner.may_go_on():
                return failed
            outcomes = await self._send(attempt, host, [row for _, row in failed], outgoing)
        finally:
            self._talking_to = None
            outgoing.discard()
        return [
            (
                earlier
                if later.verdict is Verdict.FAIL and later.cause not in _BELIEVED_OF_ANY_HOST
                else later,
                row,
            )
            for (earlier, row), later in zip(failed, outcomes, strict=True)
        ]

    def _keep_one(self, first: Connection, second: Connection, *, is_better: bool) -> None:
        """If both hosts refused, the trouble may be the recipient's, and the preferred host stays so."""
        if is_better or first.protocol.broken:
            self._connector().note_ill(first.host, first.place)
        if is_better or not self.connection or self.connection.protocol.broken:
            if self.connection:
                self.connection.leave()
            self.connection = second
        else:
            second.leave()

    def _result(
        self, attempt: Attempt, outcomes: list[tuple[Outcome, list[Recipient]]], host: Connection | None
    ) -> Result:
        route, source = attempt.target.route, attempt.source
        return Result(
            outcomes,
            attempt.target.site,
            str(source.address) if source else "",
            route.name if route else "",
            host.tls if host else "",
            time.monotonic() - self._began,
            host is not None,
        )


def _grouped(fates: _Fates) -> list[tuple[Outcome, list[Recipient]]]:
    groups: dict[int, tuple[Outcome, list[Recipient]]] = {}
    for outcome, row in fates:
        groups.setdefault(id(outcome), (outcome, []))[1].append(row)
    return list(groups.values())

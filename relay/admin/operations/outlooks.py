"""What bears on a recipient's future, beside its own row."""

from collections.abc import Sequence
from typing import NamedTuple

from relay.clock import Clock
from relay.core.address import domain_of
from relay.core.model import NEVER, Recipient, State
from relay.core.suppression.rules import Suppressed, first_stop
from relay.queue.suppressions import Suppressions
from relay.scheduler.overview import Overview, Standing
from relay.store.events import Later
from relay.store.store import Store


class Outlook(NamedTuple):
    standing: Standing
    due: float  # Its next turn. NEVER if none is to come, or if it waits for a person.
    stop: Suppressed | None  # The entry that will end it at that turn or, if it has failed, bars a resend.
    has_body: bool  # Known only of a failed row.
    later: Sequence[Later]


class Outlooks:
    def __init__(self, clock: Clock, store: Store, overview: Overview, suppressions: Suppressions) -> None:
        self._clock, self._store, self._overview, self._suppressions = clock, store, overview, suppressions

    async def of(self, rows: Sequence[Recipient]) -> list[Outlook]:
        delivered, failed = (
            {row.message.id for row in rows if row.state is state}
            for state in (State.DELIVERED, State.FAILED)
        )
        standings = await self._overview.standings(rows)
        later = await self._store.later_events(delivered) if delivered else {}
        kept = await self._store.kept_bodies(failed) if failed else set()
        listed = await self._suppressions.entries_of(row.address for row in rows)
        now, outlooks = self._clock.now(), []
        for row in rows:
            message, standing = row.message, standings.get(row.id) or Standing()
            due, stop = _next_turn(row, standing), None
            if row.address in listed and not (standing.sending or message.options.is_report):
                stop = first_stop(
                    listed[row.address],
                    max(now, due) if due < NEVER else now,
                    domain_of(message.sender),
                    message.mail_class,
                    waiting=not row.finished,
                )
            outlooks.append(Outlook(standing, due, stop, message.id in kept, later.get(row.id, ())))
        return outlooks


def _next_turn(row: Recipient, standing: Standing) -> float:
    due = max(row.due, standing.wait.until) if standing.wait else row.due
    return due if row.state is State.QUEUED and due < row.message.expires else NEVER

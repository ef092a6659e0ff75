"""Which relay does which work. Alone on SQLite, this one owns all; see `relay.cluster` for the rest."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any

from relay.core.model import Recipient
from relay.store.change import Change
from relay.store.database import Database


class Topic(StrEnum):
    """What relays that share a store tell each other."""

    LANES = "lanes"  # New mail in lanes that its writer does not own, as (lane, rows, due, deadline).
    HANDED = "handed"  # Lanes that were handed to another relay.
    LISTED = "listed"  # Addresses that gained a suppression entry.
    EVENTS = "events"  # There are new events.
    OVERRIDES = "overrides"  # An operator's pauses or limits changed.
    RECORDS = "records"  # Users or domains changed.
    RESUMED = "resumed"  # An operator ended these blocks.
    PENDING = "pending"  # Rows were given a pending action, as (row, lane).
    IN_FLIGHT = "in_flight"  # The owner's answer to that: those of the rows that it is sending.
    ALIVE = "alive"  # With each renewal of a lease. A relay that misses its own knows that it is deaf.
    UNTOLD = "untold"  # In place of a notice that is too long to send.
    SURVEY = "survey"  # Work was freed, or notices may have been missed: look at everything again.
    LOST = "lost"  # This relay was given up for dead, and owns nothing now.


class Ownership:
    """Work has names, such as "site ..." and "lane ...". Only its owner may do it."""

    shared = False
    fault = ""  # Why this relay cannot keep its place among the others, if it cannot.
    token = ""  # This relay's name in the table of leases. It changes when the relay loses all that it owned.

    def __init__(self) -> None:
        self.listeners: dict[Topic, Callable[[list[Any]], object]] = {}  # For other relays' notices.

    def owns(self, name: str) -> bool:
        """Ask again before each step that cannot be undone."""
        return True

    async def acquire(self, names: Iterable[str]) -> set[str]:
        """Take those of the names that no live relay owns, and say which are now ours."""
        return set(names)

    async def release(self, names: Iterable[str]) -> None:
        pass

    async def leave(self) -> None:
        pass

    async def may_send(self, rows: Sequence[Recipient]) -> bool:
        """Ask just before a body goes. False if another relay has promised that one of the rows will not."""
        return True

    # These run inside a transaction.

    def foreign_lanes(self, db: Database, changes: Sequence[Change]) -> set[str]:
        """Those of the changes' lanes that are no longer ours. The others stay ours until the commit."""
        return set()

    def announce(self, db: Database, topic: Topic, items: Sequence[object]) -> None:
        """Tell the other relays, once the transaction commits."""

    def announce_changes(self, db: Database, changes: Sequence[Change]) -> None:
        pass

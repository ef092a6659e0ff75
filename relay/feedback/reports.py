"""Bounces and complaints that come by mail: to a return path, or to a feedback loop's address."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final

from relay.caching import Recent
from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.core.bounces.feedback import Finding, Report, read_report
from relay.core.bounces.return_path import Seal, first_seal_in
from relay.core.mime.wire import unstuffed
from relay.core.model import Content, EventType, Recipient, State
from relay.core.pacing.rates import Allowance
from relay.core.refused import Refused
from relay.core.units import Rate
from relay.feedback.notices import Notices
from relay.log import log
from relay.store.change import Notice
from relay.store.store import Store

_LOOP_MAILBOXES: Final = ("fbl", "abuse", "postmaster")
_MOST_READ: Final = 1_000_000  # The report comes first; the rest is the returned original.
# What the postmaster is sent of mail that matches nothing: in all, and from one client.
_UNMATCHED: Final = Rate("60/h")
_UNMATCHED_OF_ONE: Final = Rate("20/h")


def is_loop_address(address: str, settings: Settings) -> bool:
    local, _, domain = address.lower().rpartition("@")
    return domain == settings.feedback.domain and local in _LOOP_MAILBOXES


async def rows_sent_with(store: Store, seal: Seal) -> list[Recipient]:
    return [row for row in await store.rows_of_message(seal.message) if seal.was_sent_to(row.address)]


def _read(content: Content) -> Report:
    body = content.body
    if content.path:
        with open(content.path, "rb") as file:
            body = file.read(_MOST_READ)
    return read_report(b"".join([content.head, b"\r\n", *unstuffed([body])]))


class Reports:
    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, store: Store, notices: Notices
    ) -> None:
        self._settings, self._clock, self._store, self._notices = settings, clock, store, notices
        self._unmatched = Allowance(_UNMATCHED)
        self._unmatched_by_client = Recent[str, Allowance](_UNMATCHED.count)

    async def to_return_path(self, rows: Sequence[Recipient], content: Content) -> list[Notice]:
        """For mail to the return path that these rows were sent with."""
        return self._against(rows, (await asyncio.to_thread(_read, content)).findings)

    async def take(self, content: Content, client: str) -> bool:
        """For mail to a loop's address. False if it is to go on to the postmaster. Raises Refused."""
        report = await asyncio.to_thread(_read, content)
        seal = first_seal_in(self._store.secret, report.quoted) if report.findings else None
        if seal and (notices := self._against(await rows_sent_with(self._store, seal), report.findings)):
            await self._notices.commit(notices)
            return True
        if not self._settings().postmaster:
            log.warning(
                "feedback.discarded", client=client, why="it matches no message, and no postmaster is set"
            )
            return True
        now = self._clock.now()
        own = self._unmatched_by_client.get(client) or Allowance(_UNMATCHED_OF_ONE)
        if min(own.room(now), self._unmatched.room(now)) <= 0:
            raise Refused(451, "4.7.1", "Too much mail for this mailbox just now; try again later")
        self._unmatched_by_client.put(client, own).use(1, now)
        self._unmatched.use(1, now)
        return False

    def _against(self, rows: Sequence[Recipient], findings: Sequence[Finding]) -> list[Notice]:
        """A report counts only against the rows whose seal it has."""
        by_address = {row.address.lower(): row for row in rows}
        # Whoever never got the message cannot be the one that a redacted report is about.
        reached = [row for row in rows if row.state not in (State.FAILED, State.CANCELLED)] or rows
        noted: dict[tuple[int, EventType], tuple[Recipient, Finding, bool]] = {}
        for finding in findings:
            named = by_address.get(finding.recipient.lower())
            row = named or by_address.get(finding.original_recipient.lower())
            row = row or (reached[0] if len(reached) == 1 else None)
            # A bounce from where the mail was forwarded to is no fault of the address that we used.
            # A complaint is, and most loops hide the address anyway.
            if row and (named or (row.id, finding.type) not in noted):
                noted[row.id, finding.type] = (
                    row,
                    finding,
                    bool(named) or finding.type is EventType.COMPLAINED,
                )
        # Only at one domain does whoever knows the seal speak for them all.
        may_suppress = len({domain_of(row.address) for row in rows}) == 1
        return [
            self._notices.notice(finding, row, suppresses=suppresses and may_suppress)
            for row, finding, suppresses in noted.values()
        ]

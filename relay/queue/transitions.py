"""Every move of a recipient, each with its event, its log line and its DSN, gathered into one change."""

from collections.abc import Callable, Container, Iterable, Mapping, Set
from random import Random
from typing import Final, NamedTuple

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.bounces import dsn
from relay.core.bounces.provider_ids import QUOTE_MESSAGE_ID, provider_id_in
from relay.core.ids import queue_id
from relay.core.model import (
    BY_USER,
    EFFECTS,
    MOVES,
    NEVER,
    Action,
    Cause,
    Content,
    EventType,
    Message,
    Outcome,
    Reason,
    Recipient,
    State,
    Verdict,
    applies,
)
from relay.core.pacing import retry
from relay.core.suppression.rules import Evidence, Listing
from relay.core.units import format_time
from relay.log import log
from relay.queue.dsns import Dsns
from relay.store.change import Change
from relay.store.suppressions import AddressFilter

_NONE: Final = frozenset[int]()


class Deferral(NamedTuple):
    """When to try again, where the site's trouble decides that and not the class's schedule."""

    due: float
    expected: float  # Later than `due` if a block will hold the row back until then.


class Transitions:
    """Only the holder of a claim on a row may move it. The store writes the move if the row is unchanged."""

    __slots__ = (
        "_dsns", "_listed", "_owed", "_rng", "_settings", "change", "dead_reports", "now", "unsettled",
    )  # fmt: skip

    def __init__(
        self, settings: Callable[[], Settings], clock: Clock, rng: Random, listed: AddressFilter, dsns: Dsns
    ) -> None:
        self._settings, self._rng, self._listed, self._dsns = settings(), rng, listed, dsns
        self.now = clock.now()
        self.change = Change()
        self._owed: dict[tuple[int, dsn.Action], list[Recipient]] = {}
        self.dead_reports: dict[int, list[Recipient]] = {}  # For `send_to_postmaster`.
        self.unsettled: list[tuple[Recipient, Exception]] = []

    def each(self, rows: Iterable[Recipient], move: Callable[..., object], *arguments: object) -> None:
        """Move each row. One that meets a bug is left as the disk has it, and the rest go on."""
        change = self.change
        for row in rows:
            try:
                move(row, *arguments)
            except Exception as error:
                log.bug("recipient.not_settled", error, queue_id=queue_id(row.message.id))
                if not (change.rows and change.rows[-1] is row):  # Else the move itself was made.
                    self.unsettled.append((row, error))

    def delivered(self, row: Recipient, outcome: Outcome) -> None:
        # Its event needs no detail, since a delivered row never changes and says it all.
        row.attempts += 1
        self.quote(row, outcome)
        row.state, row.finished = State.DELIVERED, self.now
        self.change.rows.append(row)
        self.change.events.append((self.now, "delivered", row.message.id, row.id, ""))
        name = queue_id(row.message.id)
        log.info("delivered", queue_id=name, recipient=row.address, host=row.host, reply=row.reply)
        if outcome.answered and self._listed.might_have(row.address):
            self.change.reached.append(row.address.lower())
        if "SUCCESS" in row.notify and not outcome.dsn_passed_on:  # RFC 3461 §5.2.2
            self._owe(row, "relayed")

    def expect_feedback(self, provider: str, message: Message, reply: str) -> None:
        """A provider has taken the message, and its webhook will say whether the mailboxes work."""
        names = [provider_id_in(reply), message.message_id.strip("<>") * (provider in QUOTE_MESSAGE_ID)]
        self.change.provider_ids += [(name, message.id) for name in names if name]
        self.change.reached.clear()

    def refused(
        self, row: Recipient, outcome: Outcome, deferral: Deferral | None = None, *, suppresses: bool = False
    ) -> None:
        """With `suppresses`, the outcome proves that the mailbox does not exist."""
        row.attempts += 1
        self.quote(row, outcome)
        doubts, schedule = self._settings.delivery.doubt, self._settings.mail_class(row.message.mail_class)
        row.doubts += outcome.verdict is Verdict.DOUBT
        if outcome.verdict is Verdict.FAIL or (outcome.verdict is Verdict.DOUBT and row.doubts > len(doubts)):
            self.fail(row, Reason.REJECTED if outcome.answered else Reason.UNDELIVERABLE)
            if suppresses:
                self._note_evidence(row, Listing.BAD_MAILBOX)
        elif self.now >= row.message.expires:
            self.expire(row)
        elif 0 < schedule.max_attempts <= row.attempts:
            self.fail(row, Reason.ATTEMPTS)
        elif outcome.verdict is Verdict.DOUBT:
            self._retry_after(row, retry.doubt_wait(doubts, row.doubts, self._rng))
        elif deferral:
            row.throttles += 1
            self._defer(row, *deferral)
        else:
            failures, greylisted = row.attempts - row.throttles, outcome.cause is Cause.GREYLISTED
            self._retry_after(
                row,
                retry.retry_wait(schedule, failures, self._rng, greylisted=greylisted, asked=outcome.wait),
            )

    def quote(self, row: Recipient, outcome: Outcome) -> None:
        row.cause = outcome.cause.value if outcome.cause else ""
        row.status, row.reply = outcome.status, outcome.reply
        row.host, row.source = outcome.host, outcome.source

    def expire(self, row: Recipient) -> None:
        row.status = "4.4.7"
        row.reply = row.reply or "Its lifetime ended before it could be tried"
        self.fail(row, Reason.EXPIRED)

    def fail(self, row: Recipient, reason: Reason) -> None:
        row.reason = reason.value
        self._move(row, State.FAILED, EventType.FAILED, reason=row.reason)
        passing = row.cause == Cause.BAD_MAILBOX and row.reply.startswith("4")
        if (
            (passing or row.cause == Cause.MAILBOX_FULL)
            and not row.doubts
            and reason is not Reason.SUPPRESSED
        ):
            self._note_evidence(row, Listing.SOFT_BOUNCES)
        options = row.message.options
        if (
            options.is_report
            and not (options.is_dead_letter or options.is_copy)
            and self._settings.postmaster
        ):
            self.dead_reports.setdefault(row.message.id, []).append(row)
        elif not row.notify or "FAILURE" in row.notify:
            self._owe(row, "failed")

    def tell_of_delay(self, row: Recipient) -> None:
        row.deadline = row.message.expires  # There is only one notice.
        self._move(row, row.state, EventType.DELAYED, expires=format_time(row.message.expires))
        if not row.notify or "DELAY" in row.notify:
            self._owe(row, "delayed")

    def act(self, row: Recipient, actions: Iterable[Action]) -> None:
        """Carry out those of the actions that apply, in order. If none does, the row is untouched."""
        soonest = max(self.now, row.message.options.send_at)
        for action in actions:
            if not applies(action, row.state, row.reason):
                continue
            _, state, row.reason = EFFECTS[action]
            if state is State.CANCELLED:
                self._move(row, state, EventType.CANCELLED, reason=row.reason)
            elif action in (Action.RETRY, Action.WAKE):
                row.due = min(row.due, soonest)
                self._write_back(row)
            else:
                row.due = NEVER if state is State.HELD else soonest
                event = EventType.HELD if state is State.HELD else EventType.RELEASED
                self._move(row, state, event, reason=BY_USER if action is Action.USER_RELEASE else row.reason)

    @property
    def reported_on(self) -> Set[int]:
        """The messages whose content `write_reports` would return."""
        return {number for number, _ in self._owed} if self._owed else _NONE

    def write_reports(self, contents: Mapping[int, Content], only: Container[int] | None = None) -> None:
        """Add the DSNs that are owed, one for the rows of a message that share a fate."""
        for number, action in (
            [owed for owed in self._owed if only is None or owed[0] in only] if self._owed else ()
        ):
            rows = self._owed.pop((number, action))
            # If the original is what breaks it, report without. Failing that, the event still tells.
            for content in (contents.get(number), None):
                try:
                    self.change.arrivals += self._dsns.report_on(action, rows, content)
                    break
                except Exception as error:
                    log.bug("dsn.not_written", error, queue_id=queue_id(number))

    async def send_to_postmaster(self) -> None:
        for number, rows in self.dead_reports.items():
            try:
                self.change.arrivals += await self._dsns.copy_for_postmaster(rows)
            except Exception as error:  # The failure is still an event and a dead letter.
                log.error("dsn.not_forwarded", queue_id=queue_id(number), error=str(error))

    def _retry_after(self, row: Recipient, wait: float) -> None:
        began = max(row.message.created, row.message.options.send_at)
        due = retry.within_lifetime(self.now + wait, self.now, began, row.message.expires)
        self._defer(row, due, due)

    def _defer(self, row: Recipient, due: float, expected: float) -> None:
        row.due = due
        self._move(row, State.QUEUED, EventType.DEFERRED, next_attempt=format_time(expected))

    def _move(self, row: Recipient, state: State, event: EventType, **more: object) -> None:
        if state not in MOVES[row.state]:
            raise RuntimeError(f"a {row.state} recipient cannot become {state}")
        row.state = state
        if not MOVES[state]:
            row.finished = self.now
        self._write_back(row)
        detail = {
            "attempt": row.attempts, "cause": row.cause, "status": row.status, "reply": row.reply,
            "host": row.host, "source": row.source, "site": row.site, **more,
        }  # fmt: skip
        self.change.add_event(event, self.now, detail, row)
        log.info(event.value, queue_id=queue_id(row.message.id), recipient=row.address, **detail)

    def _write_back(self, row: Recipient) -> None:
        if not (self.change.rows and self.change.rows[-1] is row):  # Several actions write it once.
            self.change.rows.append(row)

    def _owe(self, row: Recipient, action: dsn.Action) -> None:
        message = row.message
        if message.sender and not message.options.is_report:  # RFC 5321 §6.1: never report on a report.
            self._owed.setdefault((message.id, action), []).append(row)

    def _note_evidence(self, row: Recipient, listing: Listing) -> None:
        suppression = self._settings.suppression
        if suppression.enabled and not row.message.options.is_report:
            address = row.address.lower()
            self._listed.add([address])
            needed, ids = suppression.soft_bounces, (row.message.id, row.id)
            self.change.evidence.append(Evidence(address, listing, self.now, row.reply, "", needed, *ids))

"""A block holds some of a destination's mail back, and says when the next of it may be offered."""

from collections.abc import Sequence
from enum import Enum, auto
from random import Random
from typing import Any, Final, NamedTuple

import msgspec

from relay.core.keys import Key, Kind, Traits
from relay.core.model import NEVER, Cause, Outcome, Scope, Stage
from relay.core.pacing import retry
from relay.core.pacing.throttle import Throttle
from relay.core.pacing.tries import Novelty, Tries

SEVERAL: Final = 3  # So many different recipients must be refused before more than those are blamed.
GREYLIST_WAIT: Final = 300.0
_PROBE_JITTER: Final = 0.1
_URGENT_PROBE_GAP: Final = 25.0
_AT_ONCE: Final = 2.0  # A probe that starts within this time of a refusal meets the site in the same state.
_LONGEST_NEW_GAP: Final = 300.0
_GIVE_WAY: Final = 0.02  # So that another lane, which has the kind of mail whose turn it is, goes first.
_FEW_PARTIES: Final = 4
_GREYLISTED_REPEATS: Final = 4  # So many times the site takes an old mailbox after refusing a new one.
# msgspec leaves a field out of the stored form only if it is the very object that is its default.
_EMPTY: Final[frozenset[Any]] = frozenset()


class Pick(Enum):
    """Which of a lane's recipients to offer."""

    ANY = auto()
    NEW = auto()  # One whose mailbox the site has not refused.
    REPEAT = auto()  # The one whose mailbox it refused longest ago.


class Stock(NamedTuple):
    """What a lane has to offer."""

    new: bool = True
    repeat: bool = False
    novelty: Novelty | None = None  # How the lane is unlike the mail that was refused.


class Block(msgspec.Struct, omit_defaults=True, gc=False):
    """With a throttle, it paces the mail. Without one, it lets a single probe go at each back-off step.

    There may be very many outages, which use few of these fields. So no default takes memory of its own.
    """

    key: Key
    last: Outcome  # The latest refusal. Any sender may be shown it, so it names no address.
    last_at: float
    since: float  # When the refusals began.
    closed: bool = True  # Nothing has been taken since then.
    announced: bool = False  # A `destination_paused` event has told of it.
    isolated: bool = False  # The site takes other mail meanwhile, so this trouble is not the whole site's.
    lane: str = ""  # The last that met it.

    next_probe: float = 0.0
    probes: int = 0

    throttle: Throttle | None = None
    # A mailbox was refused and then taken, so the site limits the pace. Until then a few broken mailboxes
    # would explain it as well, and mail flows freely as soon as any is taken.
    proved: bool = False
    # The first few that were refused. Two senders with a limit each must not slow a third.
    senders: frozenset[Traits] = _EMPTY
    domains: frozenset[Traits] = _EMPTY

    # Greylisting refuses every new mailbox, and takes it later.
    new_refused_since: float = 0.0  # Zero once a new mailbox has been taken.
    new_refused_at: float = 0.0
    repeat_test_at: float = 0.0  # The earliest time for the next test of that.
    repeat_is_next: bool = False
    last_was_repeat: bool = False
    repeats_taken: int = 0  # Each after a new mailbox was refused, and with no new one taken since.
    taken_at: float = 0.0

    ordinary_at: float = 0.0  # When mail that is not urgent last started, if urgent mail has since.
    started_at: float = 0.0
    forced: bool = False  # An operator asked for a probe now.

    # These are not stored.
    in_flight: int = 0
    first_refusal: int = 0  # The number, among the site's, of the refusal that closed it.
    taken_since: int = 0  # Since it was last closed.
    mailboxes: frozenset[str] = _EMPTY  # Refused since the last success, up to SEVERAL.
    _tries: Tries | None = None
    latest_probe: int = 0  # The last message that probed ahead of its turn.
    jumped: frozenset[Pick] = _EMPTY  # The kinds whose last probe was such a message.

    def stored(self) -> str:
        kept = msgspec.structs.replace(
            self, in_flight=0, first_refusal=0, mailboxes=_EMPTY, _tries=None, latest_probe=0, jumped=_EMPTY
        )
        return msgspec.json.encode(kept).decode()

    @property
    def tries(self) -> Tries:
        self._tries = self._tries or Tries()
        return self._tries

    @property
    def blamed_sender(self) -> str | None:
        """The sender's domain, if the words or the evidence say that the trouble is only that one's."""
        traits, scope = self.key.traits, self.last.scope
        if scope is Scope.SENDER or (traits.author is None and self.isolated):
            return traits.sender_domain
        return traits.author if scope is Scope.AUTHOR or (self.isolated and traits.domain is None) else None

    @property
    def blamed_user(self) -> str:
        """The user whose mail alone is held back, if no sender domain explains it."""
        return (self.key.traits.user or "") if self.isolated and not self.blamed_sender else ""

    @property
    def may_be_mails_fault(self) -> bool:
        """Whether the refused mailboxes or messages would explain it as well as the site's state."""
        return self.closed and not self.proved

    def is_refusing(self, now: float) -> bool:
        """Whether only probes go."""
        return self.closed or bool(self.proved and self.throttle and self.throttle.is_refusing(now))

    def rate(self, now: float) -> float:
        """The recipients a second that it holds mail to, or zero."""
        return self.throttle.rate(now) if self.throttle and (self.proved or self.closed) else 0.0

    def room(self, now: float) -> int | None:
        """The most recipients for the next transaction, if it sets a bound."""
        if self.throttle and self.refuses_whole_messages:  # Splitting one would use up more of the limit.
            return self.throttle.largest_batch
        if self.closed:
            return 1
        return self.throttle.room(now) if self.throttle and self.proved else None

    @property
    def refuses_whole_messages(self) -> bool:
        """Whether its limit says nothing of single recipients."""
        throttle = self.throttle
        return bool(throttle and not throttle.counts_recipients and self.last.stage is not Stage.RCPT)

    def spares(self, traits: Traits) -> bool:
        """Whether a few other senders or domains would explain this limit. A refusal ends the exemption."""
        return self.proved and any(
            0 < len(refused) <= _FEW_PARTIES and party not in refused
            for refused, party in self._parties(traits)
        )

    def note_parties(self, traits: Traits) -> None:
        self.senders, self.domains = (
            refused | {party} if len(refused) <= _FEW_PARTIES else refused
            for refused, party in self._parties(traits)
        )

    def _parties(self, traits: Traits) -> list[tuple[frozenset[Traits], Traits]]:
        return [(self.senders, traits._replace(domain=None)), (self.domains, Traits(traits.domain))]

    def novelty(self, traits: Traits) -> Novelty | None:
        may_differ = self.key.kind is Kind.REFUSALS and self.may_be_mails_fault
        return self.tries.novelty(traits) if may_differ else None

    def probe_at(self, now: float, *, urgent: bool) -> float:
        """When the pace or the back-off next lets a transaction start."""
        if self.closed and self.in_flight:
            return NEVER
        if not (self.proved or urgent) and self.in_flight > self.taken_since // 2:
            return NEVER  # It has only just reopened, and may refuse all that is sent at once.
        return self.expected_at(now, urgent=urgent, in_flight=self.in_flight)

    def expected_at(self, now: float, *, urgent: bool, in_flight: int = 0) -> float:
        if self.forced or now < self.last_at - 1:  # In the second case, the clock has stepped back.
            return now
        if self.throttle:
            paced = self.closed or self.proved
            return self.throttle.free_at(now, in_flight, urgent=urgent) if paced else now
        if urgent and self.last.cause is Cause.RATE_LIMITED:
            return min(self.next_probe, self.last_at + _URGENT_PROBE_GAP)
        return self.next_probe

    def turn(self, stock: Stock, now: float, *, urgent: bool) -> tuple[float, Pick]:
        """When a lane with this stock may next send, and what."""
        if stock.repeat and self._tests_a_repeat(now) and not self.in_flight:
            return now, Pick.REPEAT
        when = self.probe_at(now, urgent=urgent)
        if not self.is_refusing(now):
            # After a refusal, only another mailbox can show whether the trouble is more than the first's.
            wants_new = self.mailboxes or self.may_be_greylisting(now)
            return when, Pick.NEW if stock.new and wants_new else Pick.ANY
        if self.ordinary_at and not (urgent or self.in_flight):  # Urgent mail may have trouble of its own.
            when = min(when, self.ordinary_at + _LONGEST_NEW_GAP)
        if not stock.new:
            return when, Pick.REPEAT
        if not self.in_flight and (extra := self._extra_turn_at(stock)) < when:
            return extra, Pick.NEW
        # The two kinds take turns: a repeat that is taken proves a limit, and a new one spares a colleague.
        if self.last_was_repeat:
            return when, Pick.NEW
        if stock.repeat:
            return when, Pick.REPEAT
        return (when + _GIVE_WAY if self.throttle and not self.proved and when != now else when), Pick.NEW

    def wants_latest(self, pick: Pick) -> bool:
        """The next in line is often like the refused mail, so every other probe is the latest to come."""
        return self.may_be_mails_fault and not self.repeat_is_next and pick not in self.jumped

    def picked(self, pick: Pick, latest: int) -> None:
        """`latest` is the message's id if it goes ahead of its turn, and otherwise zero."""
        self.jumped = self.jumped | {pick} if latest else self.jumped - {pick}
        self.latest_probe = latest or self.latest_probe

    def started(self, now: float, traits: Traits, recipients: int, *, urgent: bool) -> None:
        if (novelty := self.novelty(traits)) and now < self.probe_at(now, urgent=urgent):
            self.tries.use(novelty, now)
        self.in_flight += 1
        self.forced = False
        self.ordinary_at = (self.ordinary_at or self.started_at or now) if urgent else 0.0
        self.started_at = now
        if self.throttle:
            self.throttle.started(now, recipients, urgent=urgent)

    def back_off(self, steps: Sequence[float], now: float, rng: Random) -> None:
        self.probes += 1
        wait = retry.spread(retry.step(steps, self.probes), _PROBE_JITTER, rng)
        self.next_probe = now + max(wait, min(self.last.wait or 0, retry.LONGEST_NAMED_WAIT))

    def refused(self, mailbox: str, traits: Traits, now: float, *, is_new: bool) -> None:
        if not self.mailboxes and not self.closed:
            self.since = now
        if len(self.mailboxes) < SEVERAL:
            self.mailboxes |= {mailbox}
        self.closed |= len(self.mailboxes) >= SEVERAL
        self.tries.refused(traits)
        self.note_parties(traits)
        self.last_was_repeat, self.repeat_is_next = not is_new, False
        if is_new:
            self.new_refused_since, self.new_refused_at = self.new_refused_since or now, now
            if self.may_be_greylisting(now) and now >= self.repeat_test_at:
                self.repeat_is_next = True
                self.repeat_test_at = now + max(GREYLIST_WAIT, (now - self.new_refused_since) / 2)

    def taken(self, traits: Traits, began: float, first_refused: float | None) -> bool:
        """Says whether this shows that the site greylists. A new mailbox has no `first_refused`."""
        if first_refused is None:
            self.new_refused_since, self.repeats_taken = 0.0, 0
        elif self.taken_at <= self.new_refused_at and first_refused <= began - GREYLIST_WAIT:
            self.repeats_taken += 1
        is_sure = first_refused is not None and self._tests_a_repeat(began)
        greylists = is_sure or self.repeats_taken >= _GREYLISTED_REPEATS
        self.taken_since = 1 if self.closed else self.taken_since + 1
        self.closed = self.isolated = self.repeat_is_next = False
        self.repeat_test_at, self.taken_at = 0.0, began
        self.tries.taken(traits)
        self.mailboxes = _EMPTY
        return greylists

    def may_be_greylisting(self, now: float) -> bool:
        return bool(self.throttle) and 0 < self.new_refused_since <= now - GREYLIST_WAIT

    def _tests_a_repeat(self, now: float) -> bool:
        """A limit cannot refuse a new mailbox and take an old one in the same moment. Greylisting does."""
        return self.repeat_is_next and now <= self.new_refused_at + _AT_ONCE

    def _extra_turn_at(self, stock: Stock) -> float:
        """When a new mailbox may be tried ahead of the next probe."""
        when = self.tries.free_at(stock.novelty) if stock.novelty else NEVER
        if self.last_was_repeat:  # Refusing the same mailboxes again says nothing about the others.
            gap = max((self.new_refused_at - self.since) / 2, 30.0 if self.proved else 1.0)
            when = min(when, self.new_refused_at + min(gap, _LONGEST_NEW_GAP))
        return when

"""Whom to blame for one site's refusals. A reply's words are a hint, and other mail's fate is the evidence.

1. A refusal is first blamed on its mailbox, and its recipient follows its own schedule.
2. When several different mailboxes are refused in a row, a block holds back the mail that has the traits
   which they all share. Mail with other traits still goes.
3. If that is refused too, the block widens. If it is taken, the refused mail gets a block of its own.
4. A mailbox that is refused again after others were taken is at fault itself, and is no more evidence.
"""

import copy
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import reduce
from random import Random
from typing import Final, NamedTuple

import msgspec

from relay.core.keys import ANY_MAIL, Key, Kind, Traits
from relay.core.model import Cause, Outcome, Recipient, Scope, Stage
from relay.core.pacing.blocks import GREYLIST_WAIT, SEVERAL, Block
from relay.core.pacing.evidence import Evidence, Suspect, is_evidence, shape_of
from relay.core.pacing.retry import LONGEST_NAMED_WAIT
from relay.core.pacing.throttle import Throttle
from relay.core.verdict import quotable

_BACKED_OFF: Final = (Cause.REPUTATION, Cause.ACCOUNT)  # Going slower does not help with these.
_QUICK_RETRIES: Final[Sequence[float]] = (5.0, 20.0)  # For a lone refusal that speaks of a rate.
_URGENT_RETRIES: Final[Sequence[float]] = (1.3, 2.9, 4.7, 7.1, 9.7, 20.0)  # Out of step with any pace.
_GREYLISTING_REMEMBERED: Final = 3600.0
_LONGEST_GREYLIST_STEP: Final = 600.0  # The wait that was seen to work may be far longer than is needed.
_SOON: Final = 60.0
# A limit a little under our speed refuses often, but seldom several in a row.
_CLOSE_REFUSALS: Final = 5
_CLOSE_SUCCESSES: Final = 15


class Offer(NamedTuple):
    """One transaction, as far as blame is concerned."""

    lane: str
    traits: Traits
    began: float
    after: int  # How many refusals the site had given by then.
    urgent: bool
    backoff: Sequence[float]
    baseline: Throttle  # Has been told of the site's successes, so a new throttle starts from it.
    taken: Sequence[Recipient]
    refused: Sequence[tuple[Outcome, Sequence[Recipient]]]
    has_other_way: bool = False  # A block here would send the mail from another address or by a fallback.


class Advice(NamedTuple):
    """When to try a refused recipient again, in place of its class's schedule."""

    held_by: Block | None = None  # It is due at once, and goes when this lets it.
    keeps_place: bool = True  # Else it goes to the back of its lane.
    retry_in: float = 0.0
    greylisted_for: float = 0.0


class Lesson(msgspec.Struct):
    advice: dict[int, Advice] = {}  # By row.
    wake: list[int] = []  # Rows refused earlier, whose own schedule should no longer hold them.
    changed: list[Block] = []
    ended: list[Block] = []


class _Greylisting(NamedTuple):
    cause: Cause | None  # What its words were read as.
    wait: float
    until: float


class Blame:
    def __init__(self, site: Key, rng: Random) -> None:
        self._site, self._rng = site, rng
        self.blocks: dict[Traits, Block] = {}
        self.evidence = Evidence()
        self._shapes = Counter[tuple[bool, ...]]()  # Which traits the blocks name, to look them up by.
        self._close: deque[tuple[int, Traits, str]] = deque(maxlen=_CLOSE_REFUSALS)
        self._greylisting: _Greylisting | None = None
        self._relented_at = 0.0  # When it last took a mailbox that it had refused for our reputation.
        self.used_at = 0.0

    def block_for(self, traits: Traits) -> Block | None:
        """The one that governs such mail: the narrowest, and one that holds mail before one that does not."""
        best, best_rank = None, (False, -1)
        for pattern in self._patterns_over(traits):
            if block := self.blocks.get(pattern):
                rank = block.closed or block.proved, len(pattern) - pattern.count(None)
                if rank > best_rank:
                    best, best_rank = block, rank
        return best

    def add(self, block: Block) -> None:
        if block.key.traits not in self.blocks:
            self._shapes[shape_of(block.key.traits)] += 1
        self.blocks[block.key.traits] = block

    def remove(self, block: Block) -> None:
        del self.blocks[block.key.traits]
        self._shapes -= Counter([shape_of(block.key.traits)])

    def learn(self, offer: Offer, now: float) -> Lesson:
        lesson, counted, wait = Lesson(), 0, 0.0
        was_proved = bool((before := self.block_for(offer.traits)) and before.proved)
        # A limit takes a message's first recipients and refuses the rest. Otherwise a success says the most.
        ran_out = any(outcome.cause is Cause.RATE_LIMITED for outcome, _ in offer.refused)
        if ran_out and offer.taken:
            self._taken(offer, now, lesson)
        heard = set(held.mailboxes) if offer.refused and (held := self.block_for(offer.traits)) else set()
        for outcome, rows in offer.refused:
            if is_evidence(outcome):
                self.used_at = now
                some = sum([self._refused(offer, outcome, row, now, lesson, heard) for row in rows])
                counted, wait = counted + some, max(wait, (outcome.wait or 0) if some else 0)
        if offer.taken and not ran_out:
            self._taken(offer, now, lesson)
        if (block := self.block_for(offer.traits)) and not block.spares(offer.traits):
            if throttle := block.throttle:
                pace, throttle.unexplained = throttle.pace, block.last.cause is not Cause.RATE_LIMITED
                throttle.ended(now, offer.began, len(offer.taken), counted, min(wait, LONGEST_NAMED_WAIT))
                if (
                    0 < throttle.pace < pace and not was_proved
                ):  # A few broken mailboxes would cut it as well.
                    throttle.distrust_pace()
            elif counted and offer.began >= block.next_probe:  # It was a probe, and not an extra try.
                block.back_off(offer.backoff, now, self._rng)
            lesson.changed.append(block)
        return lesson

    def _taken(self, offer: Offer, now: float, lesson: Lesson) -> None:
        suspects, waiting = self.evidence.taken(offer.traits, offer.taken, offer.after)
        lesson.wake += waiting
        if (grey := self._greylisting) and any(row.attempts for row in offer.taken):
            self._greylisting, self.used_at = grey._replace(until=now + _GREYLISTING_REMEMBERED), now
        block = self.block_for(offer.traits)
        if block is None or block.spares(offer.traits):
            return
        if block.closed and offer.after < block.first_refusal:
            return  # A transaction that was under way when the refusals began says nothing of their end.
        first_refused = _first_refused(offer.taken, suspects, block)
        if block.throttle and (wide := self._limit_around(block)):  # Its mail shared the wider trouble.
            self._end(block, lesson)
            wide.note_parties(offer.traits)
            block = wide
        if block.throttle is None:
            self._relented_at = now if first_refused and block.last.cause is Cause.REPUTATION else 0.0
            self._end(block, lesson)
        elif block.taken(offer.traits, offer.began, first_refused) and first_refused:
            wait = min(max(now - first_refused, GREYLIST_WAIT), LONGEST_NAMED_WAIT)
            self._greylisting = _Greylisting(block.last.cause, wait, now + _GREYLISTING_REMEMBERED)
            self._end(block, lesson)
        elif not block.proved and _proves_limit(offer.taken, suspects, block):
            block.proved = True
            self._absorb(block, lesson, proved_too=True)

    def _limit_around(self, inner: Block) -> Block | None:
        """A wider block that paces mail, or is about to."""
        for pattern in self._patterns_over(inner.key.traits):
            wide = self.blocks.get(pattern)
            if wide and wide is not inner and wide.throttle and (wide.proved or wide.closed):
                return wide if wide.proved or not inner.proved else None
        return None

    def _patterns_over(self, traits: Traits) -> Iterator[Traits]:
        for shape in self._shapes:
            yield Traits(*[value if named else None for value, named in zip(traits, shape, strict=True)])

    def _refused(
        self, offer: Offer, outcome: Outcome, row: Recipient, now: float, lesson: Lesson, heard: set[str]
    ) -> bool:
        """Says whether the refusal counts against the site. That of a witness already `heard` does not."""
        if advice := self._as_greylisting(outcome, row, now):
            lesson.advice[row.id] = advice
            return False
        traits, evidence = offer.traits, self.evidence
        block = self.block_for(traits)
        suspect, is_new = evidence.suspect(traits, row, now, urgent=offer.urgent)
        if suspect.is_guilty(block):
            # Mail that runs close to a limit can lose the race for it several times within a moment.
            may_be_unlucky = block and block.throttle and outcome.cause is block.last.cause
            if may_be_unlucky and suspect.quick_retries < len(_QUICK_RETRIES) and not outcome.wait:
                lesson.advice[row.id] = Advice(retry_in=self._quick_retry(suspect, outcome, block))
            return False
        if block and block.closed and evidence.taken_after >= block.first_refusal > 0:
            block.isolated = True
        counts = block is None or block.is_refusing(now) or _witness(outcome, row) not in heard
        if block:
            self._note(block, offer, outcome, row, now, is_new=is_new)
        if formed := self._review(offer, outcome, row, block, now, lesson, is_new=is_new):
            self._note(formed, offer, outcome, row, now, is_new=is_new)
            block, counts = formed, True
        if block and counts:
            lesson.advice[row.id] = Advice(held_by=block)
            suspect.waiting = 0
        elif retry_in := self._quick_retry(suspect, outcome, block):
            lesson.advice[row.id] = Advice(retry_in=retry_in)
        return block is not None and counts

    def _note(
        self, block: Block, offer: Offer, outcome: Outcome, row: Recipient, now: float, *, is_new: bool
    ) -> None:
        if not block.closed:
            block.first_refusal = self.evidence.refusals
        block.refused(_witness(outcome, row), offer.traits, now, is_new=is_new)
        if block.last_at != now or block.last.cause is not outcome.cause or block.lane != offer.lane:
            block.last, block.last_at, block.lane = _quotable(outcome, offer), now, offer.lane

    def _review(
        self,
        offer: Offer,
        outcome: Outcome,
        row: Recipient,
        block: Block | None,
        now: float,
        lesson: Lesson,
        *,
        is_new: bool,
    ) -> Block | None:
        """Add a refusal to the evidence, and give the block that it now calls for, if there is none yet."""
        evidence = self.evidence
        within = block.key.traits if block and block.isolated else ANY_MAIL
        streak = evidence.refused(offer.traits, outcome, row, within)
        if streak is None:
            if is_new and block is None and (pattern := self._close_together(offer.traits, outcome, row)):
                return self._form(pattern, offer, outcome, now, lesson)
            # A quiet relay may have no second witness before the mail expires, and this block only diverts.
            blocks_our_address = outcome.cause is Cause.REPUTATION and outcome.scope is Scope.SITE
            if blocks_our_address and offer.has_other_way and row.attempts and block is None:
                return self._form(offer.traits, offer, outcome, now, lesson)
            return None
        if outcome.cause is Cause.ACCOUNT:  # If other mail is taken after all, its own try ends the block.
            return None if ANY_MAIL in self.blocks else self._form(ANY_MAIL, offer, outcome, now, lesson)
        cover = self.block_for(streak.common)
        if cover is None:
            formed = self._form(streak.common, offer, outcome, now, lesson)
        elif cover.key.traits == streak.common or cover.is_refusing(now):
            return None
        elif streak.contrasts >= (SEVERAL if cover.proved else 1):  # Its other mail is being taken.
            formed = self._form(streak.common, offer, outcome, now, lesson, like=cover.throttle)
        else:
            return None
        formed.isolated = streak.contrasts > 0
        lesson.wake += [number for number in evidence.waiting_in(streak) if number != row.id]
        return formed if self.block_for(offer.traits) is formed else None

    def _close_together(self, traits: Traits, outcome: Outcome, row: Recipient) -> Traits | None:
        if outcome.cause is not Cause.RATE_LIMITED:
            return None
        close, successes = self._close, self.evidence.successes
        close.append((successes, traits, _witness(outcome, row)))
        if len(close) < _CLOSE_REFUSALS or successes - close[0][0] > _CLOSE_SUCCESSES:
            return None
        if len({witness for *_, witness in close}) < SEVERAL:  # A busy mailbox is refused and taken by turns.
            return None
        pattern = reduce(Traits.common, [one for _, one, _ in close])
        close.clear()
        return pattern

    def _form(
        self,
        pattern: Traits,
        offer: Offer,
        outcome: Outcome,
        now: float,
        lesson: Lesson,
        like: Throttle | None = None,
    ) -> Block:
        """A block that is split off a wider one starts with what that one's throttle has learned."""
        key = self._site._replace(kind=Kind.REFUSALS, traits=pattern)
        block = Block(key, _quotable(outcome, offer), now, now, first_refusal=self.evidence.refusals)
        # A site that relents and soon refuses again limits the pace, whatever it says of our reputation.
        if outcome.cause not in _BACKED_OFF or now < self._relented_at + _SOON:
            block.throttle, block.new_refused_since = copy.copy(like or offer.baseline), now
            for _ in range(SEVERAL):  # The refusals that led up to this one.
                block.throttle.started(offer.began, 1, urgent=offer.urgent)
                block.throttle.ended(now, offer.began, 0, 1)
        if outcome.cause is not Cause.ACCOUNT:
            block.tries.refused(offer.traits)
        self.add(block)
        # Two proved limits that refuse in the same moment are one limit.
        block.proved = bool(block.throttle) and sum(one.proved for one in self._inside(block)) > 1
        self._absorb(block, lesson, proved_too=block.proved)
        lesson.changed.append(block)
        return block

    def _inside(self, wide: Block) -> list[Block]:
        return [
            block
            for pattern, block in self.blocks.items()
            if block is not wide
            and not block.isolated
            and bool(block.throttle) == bool(wide.throttle)
            and wide.key.traits.covers(pattern)
        ]

    def _absorb(self, wide: Block, lesson: Lesson, *, proved_too: bool) -> None:
        """The wider block takes over from those inside it, with what they have learned."""
        for inner in sorted(self._inside(wide), key=lambda block: block.proved):
            if proved_too or not inner.proved:
                if inner.proved or (inner.closed and wide.closed):
                    wide.throttle, wide.since = inner.throttle, min(wide.since, inner.since)
                    wide.new_refused_since = inner.new_refused_since
                    wide.next_probe, wide.probes = inner.next_probe, inner.probes
                    wide.tries.refusals |= inner.tries.refusals
                wide.senders, wide.domains = wide.senders | inner.senders, wide.domains | inner.domains
                self._end(inner, lesson)

    def _end(self, block: Block, lesson: Lesson) -> None:
        self.remove(block)
        lesson.ended.append(block)

    def _quick_retry(self, suspect: Suspect, outcome: Outcome, block: Block | None) -> float:
        """How soon to retry a lone refusal that a limit may explain, or zero."""
        if outcome.wait:
            return 0.0
        is_limited = any(one.proved for one in self.blocks.values())
        if suspect.urgent and is_limited:  # It may share that limit, whose mail the limit's block is sending.
            waits = _URGENT_RETRIES
        else:
            waits = _QUICK_RETRIES if outcome.cause is Cause.RATE_LIMITED or block or is_limited else ()
        if suspect.quick_retries >= len(waits):
            return waits[-1] if suspect.urgent and block and block.proved else 0.0
        suspect.quick_retries += 1
        return waits[suspect.quick_retries - 1]

    def _as_greylisting(self, outcome: Outcome, row: Recipient, now: float) -> Advice | None:
        """At a site that greylists, everything is offered once, and again after the wait."""
        grey = self._greylisting
        if grey is None or now > grey.until or outcome.cause is not grey.cause:
            return None
        waited = (row.attempts - row.throttles) * (interval := min(grey.wait, _LONGEST_GREYLIST_STEP))
        may_be_early = min(waited, now - row.message.created) < 2 * grey.wait
        return Advice(greylisted_for=interval) if may_be_early else None


def _first_refused(rows: Sequence[Recipient], suspects: Sequence[Suspect], block: Block) -> float | None:
    """None if any of these mailboxes is new. After a restart, only the rows remember their refusals."""
    if len(suspects) == len(rows):
        return suspects[0].first_refused
    were_refused = all(row.cause in (block.last.cause, Cause.GREYLISTED) for row in rows)
    return rows[0].message.created if were_refused else None


def _witness(outcome: Outcome, row: Recipient) -> str:
    """What is said of a whole message is one piece of evidence, however many recipients it has."""
    return row.address if outcome.stage is Stage.RCPT or row.message.count == 1 else str(row.message.id)


def _proves_limit(rows: Sequence[Recipient], suspects: Sequence[Suspect], block: Block) -> bool:
    """What was refused must now be taken. If that was a message, another to its mailbox proves nothing."""
    is_same = block.last.stage is Stage.RCPT or any(row.attempts for row in rows)
    return is_same and any(not suspect.is_guilty(block) for suspect in suspects)


def _quotable(outcome: Outcome, offer: Offer) -> Outcome:
    return quotable(outcome, [*offer.taken, *(row for _, rows in offer.refused for row in rows)])

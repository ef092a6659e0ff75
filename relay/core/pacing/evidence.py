"""What one site has refused lately: which mailboxes, and which kinds of mail without a success between."""

from collections.abc import Sequence
from typing import Final

from relay.core.keys import ANY_MAIL, Traits
from relay.core.model import Cause, Outcome, Recipient, Scope, Stage, Verdict
from relay.core.pacing.blocks import SEVERAL, Block
from relay.core.verdict import ABOUT_US, IN_TRANSACTION, UNEXPLAINED

_MOST_SUSPECTS: Final = 2000
_MOST_STREAKS: Final = 2000


def is_evidence(outcome: Outcome) -> bool:
    """Whether a refusal may be about more than its own mailbox or message."""
    if outcome.stage not in IN_TRANSACTION:
        return False
    if outcome.cause is Cause.ACCOUNT:  # "This sender is not verified" must not stop the rest of its domain.
        return outcome.scope is Scope.SITE
    if outcome.cause in ABOUT_US:
        return outcome.scope is not Scope.RECIPIENT
    unclear = outcome.cause in UNEXPLAINED or outcome.scope in (Scope.CONNECTION, Scope.SITE)
    return unclear and outcome.verdict is Verdict.RETRY


def shape_of(pattern: Traits) -> tuple[bool, ...]:
    """Which traits it names."""
    return tuple(value is not None for value in pattern)


class Streak:
    """The refusals of one kind of mail since such mail was last taken."""

    __slots__ = ("common", "contrasts", "ended", "first", "messages", "successes_seen", "witnesses")

    def __init__(self, traits: Traits, first: int, successes: int) -> None:
        self.first = first  # The number of its first refusal.
        self.common = traits  # What the refused mail has in common.
        self.witnesses: list[str] = []  # The first few different mailboxes.
        self.messages: set[int] = set()  # Theirs.
        self.contrasts = 0  # How often the site took other mail between two of these refusals.
        self.successes_seen = successes
        self.ended = False

    def compare(self, successes: int, last_reversal: int, *, was_passed: bool) -> None:
        """Other mail's success is no contrast if that mail had been refused too, as under a shared limit."""
        if last_reversal > self.successes_seen:
            self.contrasts = 0
        elif was_passed:
            self.contrasts += successes != self.successes_seen
        self.successes_seen = successes

    def add(self, traits: Traits, outcome: Outcome, row: Recipient) -> None:
        self.common = self.common.common(traits)
        same_message = outcome.stage is not Stage.RCPT and row.message.id in self.messages
        if len(self.witnesses) < SEVERAL and row.address not in self.witnesses and not same_message:
            self.witnesses.append(row.address)
            self.messages.add(row.message.id)


class Suspect:
    """A mailbox that was refused, and has not been taken since."""

    __slots__ = ("first_refused", "last_refused", "quick_retries", "streak", "strikes", "urgent", "waiting")

    def __init__(self, now: float, streak: Streak) -> None:
        self.first_refused = self.last_refused = now
        self.streak = streak
        self.strikes = 0  # How often it was refused again after like mail had been taken.
        self.quick_retries = 0
        self.waiting = 0  # Its latest row, while that follows its own schedule.
        self.urgent = False

    def is_guilty(self, block: Block | None) -> bool:
        """Under a block, a mailbox may be refused twice by bad luck alone."""
        return self.strikes >= (2 if block else 1)


def _kinds(traits: Traits) -> tuple[Traits, ...]:
    """The patterns that a streak is kept for, widest first."""
    domain, user, sender_domain, author = traits
    return (
        ANY_MAIL,
        Traits(domain=domain),
        Traits(user=user),
        Traits(sender_domain=sender_domain),
        Traits(author=author),
        traits,
    )


def _hinted(traits: Traits, scope: Scope) -> tuple[Traits, ...]:
    """The words say which way to look."""
    match scope:
        case Scope.DOMAIN:
            return Traits(domain=traits.domain), traits
        case Scope.SENDER:
            return Traits(sender_domain=traits.sender_domain), traits
        case Scope.AUTHOR:
            return Traits(author=traits.author), traits
    return _kinds(traits)


class Evidence:
    def __init__(self) -> None:
        self.suspects: dict[str, Suspect] = {}  # By address, oldest first.
        self.successes = self.refusals = 0
        # Mail that was already under way says nothing about a refusal. This is the number of the latest
        # refusal that came before the start of a transaction that was then taken.
        self.taken_after = 0
        self._streaks: dict[Traits, Streak] = {}
        # For each shape of pattern, the count of successes when one last ended a streak.
        self._reversals: dict[tuple[bool, ...], int] = {}

    def suspect(self, traits: Traits, row: Recipient, now: float, *, urgent: bool) -> tuple[Suspect, bool]:
        """Note that the row's mailbox was refused. Also says whether that is the first time."""
        self.refusals += 1
        streak = self._streak(traits, traits)
        known = self.suspects.get(row.address)
        suspect = self.suspects[row.address] = known or Suspect(now, streak)
        if suspect.streak.ended:
            suspect.strikes, suspect.streak = suspect.strikes + 1, streak
        suspect.waiting, suspect.urgent, suspect.last_refused = row.id, urgent, now
        if len(self.suspects) > _MOST_SUSPECTS:
            del self.suspects[next(iter(self.suspects))]
        return suspect, known is None

    def refused(self, traits: Traits, outcome: Outcome, row: Recipient, within: Traits) -> Streak | None:
        """Gives the widest streak that has enough witnesses. Those wider than `within` are left alone."""
        # A provider's words about our account need no second witness.
        needed = 1 if outcome.cause is Cause.ACCOUNT else SEVERAL
        widest = None
        for kind in _hinted(traits, outcome.scope):
            if within.covers(kind):
                streak = self._streak(kind, traits)
                streak.add(traits, outcome, row)
                reversal = self._reversals.get(shape_of(kind), 0)
                streak.compare(self.successes, reversal, was_passed=self.taken_after >= streak.first)
                if widest is None and len(streak.witnesses) >= needed:
                    widest = streak
        return widest

    def taken(self, traits: Traits, rows: Sequence[Recipient], after: int) -> tuple[list[Suspect], list[int]]:
        """Gives the suspects among these, and the urgent rows that were refused since the last success."""
        self.successes, self.taken_after = self.successes + 1, max(self.taken_after, after)
        suspects = [found for row in rows if (found := self.suspects.pop(row.address, None))]
        waiting: list[int] = []
        for kind in _kinds(traits) if self._streaks else ():
            if streak := self._streaks.pop(kind, None):
                streak.ended, self._reversals[shape_of(kind)] = True, self.successes
                waiting += self.waiting_in(streak, only_urgent=True)
        return suspects, waiting

    def waiting_in(self, streak: Streak, *, only_urgent: bool = False) -> list[int]:
        """The rows of a streak's witnesses that follow their own schedule. Each is given once."""
        rows = []
        for suspect in filter(None, map(self.suspects.get, streak.witnesses)):
            if suspect.waiting and not suspect.strikes and (suspect.urgent or not only_urgent):
                rows.append(suspect.waiting)
                suspect.waiting = 0
        return rows

    def forget(self, pattern: Traits) -> None:
        self._streaks = {kind: one for kind, one in self._streaks.items() if not pattern.covers(one.common)}

    def _streak(self, kind: Traits, traits: Traits) -> Streak:
        streak = self._streaks.get(kind)
        if streak is None:
            streak = self._streaks[kind] = Streak(traits, self.refusals, self.successes)
            if len(self._streaks) > _MOST_STREAKS:
                del self._streaks[next(iter(self._streaks))]
        return streak

"""How a new source address earns its volume at one site.

The address has an allowance of recipients for a day, which begins with its first mail. The next day has the
next step's allowance if this one was mostly used and the site did not object. An objection takes it one step
down at once, but only one a day. After the last step there is no allowance to keep to.
"""

from collections.abc import Sequence
from typing import Final

import msgspec

from relay.core.model import Cause, Outcome, Scope, Verdict
from relay.core.pacing.blocks import Block
from relay.core.verdict import IN_TRANSACTION

DAY: Final = 86400.0
USUAL_STEPS: Final = (
    50, 75, 100, 150, 200, 300, 400, 550, 750, 1000, 1400, 1900, 2500, 3500, 4500, 6000, 8000, 11_000, 15_000,
    20_000, 27_000, 36_000, 48_000, 64_000, 85_000, 110_000, 150_000, 200_000, 260_000, 340_000,
)  # fmt: skip
_MOSTLY: Final = 0.75  # Below the `max_share` of bulk mail, so that bulk mail alone can warm an address up.
LONGEST_GREYLISTING: Final = 1800.0
_REMEMBERED: Final = 30 * DAY  # A site forgets an address that has been silent for about so long.


class Progress(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    step: int = 0  # An index into the steps. Past the last, the address is warm.
    day_ends: float = 0.0  # In the past, if no day is running.
    used: int = 0  # Recipients on that day.
    objection: str = ""  # The site's first on that day.


def allowance(progress: Progress, steps: Sequence[int]) -> int | None:
    """None once the address is warm."""
    return steps[progress.step] if progress.step < len(steps) else None


def as_of(progress: Progress, steps: Sequence[int], now: float) -> Progress:
    """A day that has ended is judged here. Days without mail change nothing, until the site forgets us."""
    if now >= progress.day_ends + _REMEMBERED:
        return Progress()
    if now < progress.day_ends - 2 * DAY:  # The clock has been set back.
        return Progress(progress.step, now)
    if now < progress.day_ends:
        return progress
    most = allowance(progress, steps)
    earned = most is not None and not progress.objection and progress.used >= max(1, int(most * _MOSTLY))
    return Progress(progress.step + earned, progress.day_ends)


def after(
    progress: Progress,
    steps: Sequence[int],
    now: float,
    used: int,
    objection: Outcome | None,
    early: float = 0,
) -> Progress:
    """With `early`, this mail may use the next day's allowance so many seconds before that day begins."""
    today = as_of(progress, steps, now + early)
    step, words = today.step, today.objection
    # A warm address meets rate limits in the ordinary course of things, and its pace deals with them.
    if objection and not words and (step < len(steps) or objection.cause is Cause.REPUTATION):
        step, words = max(0, min(step, len(steps)) - 1), objection.reply
    day_ends = today.day_ends if now + early < today.day_ends else max(now, today.day_ends) + DAY
    return Progress(step, day_ends, today.used + used, words)


def forgotten_at(progress: Progress, steps: Sequence[int]) -> float:
    """From then on it is as good as none. A site that gets little mail is thus remembered for one day."""
    has_earned = as_of(progress, steps, progress.day_ends).step > 0
    return progress.day_ends + (_REMEMBERED if has_earned else 0)


def is_lasting(block: Block | None, now: float) -> bool:
    """Whether a site has put everything off for longer than greylisting would explain."""
    return block is not None and block.closed and now >= block.since + LONGEST_GREYLISTING


def is_objection(outcome: Outcome, *, lasting: bool) -> bool:
    """Whether a site's reply is about our address, and not a mailbox, a message, a sender or its own health.

    A deferral that gives no reason counts only as part of a `lasting` run.
    """
    if not outcome.answered or outcome.verdict in (Verdict.DELIVERED, Verdict.AGAIN):
        return False
    if outcome.cause in (Cause.REPUTATION, Cause.RATE_LIMITED):
        return outcome.scope in (Scope.SITE, Scope.HOSTS)
    return lasting and may_be_greylisting(outcome)


def may_be_greylisting(outcome: Outcome) -> bool:
    """Whether a site puts mail off without giving a reason, as many that greylist do."""
    # RFC 3463 §3.8: X.7 is a matter of policy, even where the words say only to try again later.
    is_policy = outcome.cause is Cause.SERVER_ERROR and outcome.status.startswith("4.7.")
    is_unexplained = is_policy or outcome.cause is Cause.OTHER
    is_deferral = outcome.answered and outcome.verdict is Verdict.RETRY and outcome.stage in IN_TRANSACTION
    return is_deferral and is_unexplained

"""Whether a host may be sent the next message's envelope in the same flight as a final dot.

RFC 2920 §3.1 allows it, and it makes one round trip a message where there would be two. But few clients do
it, so a host that offers PIPELINING may still lose those commands, or object to them. One connection tries
it first, and the others follow once that has worked.
"""

import re
from collections.abc import Sequence
from typing import Final

from relay.delivery.protocol import RawReply, code_of

PROMPT: Final = 1.0  # Only a host that answers a final dot within this many seconds is sent envelopes early.
EARLY_PATIENCE: Final = 2.0  # The longest that the next message waits for the dot's reply, or for its own.
# Some servers look for the final dot only at the end of what they read, so they never see one with commands
# behind it. The host was prompt until now, so this much silence in a trial is taken to mean that.
TRIAL_PATIENCE: Final = 15.0
_FIRST_PAUSE: Final = 300.0
_LONGEST_PAUSE: Final = 86400.0
_OBJECTION: Final = re.compile(rb"pipelin|synchroni[sz]", re.IGNORECASE)
_BAD_COMMAND: Final = (500, 503)


class EarlyEnvelopes:
    """What is known of one host. All connections to it share this."""

    __slots__ = ("_is_on_trial", "_next_trial", "_pause", "are_proved", "is_prompt")

    def __init__(self) -> None:
        self.is_prompt = False
        self.are_proved = self._is_on_trial = False
        self._next_trial = 0.0
        self._pause = _FIRST_PAUSE

    def may_send(self, now: float) -> bool:
        return self.is_prompt and (self.are_proved or now >= self._next_trial)

    def sent(self, now: float) -> None:
        if not self.are_proved:
            self._is_on_trial = True
            self._next_trial, self._pause = now + self._pause, min(4 * self._pause, _LONGEST_PAUSE)

    def worked(self) -> None:
        """Only a trial proves anything. After a failure, other connections still have envelopes under way."""
        if self._is_on_trial:
            self.are_proved, self._is_on_trial, self._pause = True, False, _FIRST_PAUSE

    def failed(self, now: float, *, lost_dot: bool = False) -> None:
        """A lost dot may have cost a duplicate, so the next trial is then as late as can be."""
        self.are_proved = self._is_on_trial = False
        self._next_trial = max(self._next_trial, now + (_LONGEST_PAUSE if lost_dot else _FIRST_PAUSE))

    def judge(self, replies: Sequence[RawReply], commands: int, now: float) -> bool:
        """Learn from the replies to an early envelope, and say whether they can be believed."""
        codes = list(map(code_of, replies))
        is_in_step = len(codes) == commands and codes[-1] >= 300 and 354 not in codes[:-1]
        if is_in_step and codes[0] < 300 and codes[-1] == 354:
            self.worked()
        if not codes or max(codes) < 400:
            is_believed = is_in_step
        else:
            first_refused = next(index for index, code in enumerate(codes) if code >= 400)
            # A failure is for good, and a 5xx to MAIL or DATA is how many hosts object to an early command.
            is_about_recipient = is_in_step and 0 < first_refused < commands - 1
            is_plausible = codes[first_refused] < 500 or is_about_recipient
            is_believed = is_plausible and not self.may_have_caused(replies[first_refused])
        if not is_believed:
            self.failed(now)
        return is_believed

    def may_have_caused(self, refusal: RawReply) -> bool:
        """Whether a refusal may be about the early commands, and not about the mail."""
        code, text = refusal
        return not self.are_proved or code in _BAD_COMMAND or bool(_OBJECTION.search(text))

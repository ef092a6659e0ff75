"""Whether a host may be sent the next message's envelope in the same flight as a final dot.

RFC 2920 §3.1 allows it, and it makes one round trip a message where there would be two. But few clients do
it, so a host that offers PIPELINING may still lose those commands, or object to them. One connection tries
it first, and the others follow once that has worked.
"""

import re
from typing import Final

from relay.delivery.protocol import RawReply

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

    __slots__ = ("_next_trial", "_pause", "are_proved", "is_prompt")

    def __init__(self) -> None:
        self.is_prompt = False
        self.are_proved = False
        self._next_trial = 0.0
        self._pause = _FIRST_PAUSE

    def may_send(self, now: float) -> bool:
        return self.is_prompt and (self.are_proved or now >= self._next_trial)

    def sent(self, now: float) -> None:
        if not self.are_proved:
            self._next_trial, self._pause = now + self._pause, min(4 * self._pause, _LONGEST_PAUSE)

    def worked(self) -> None:
        self.are_proved, self._pause = True, _FIRST_PAUSE

    def failed(self, now: float, *, lost_dot: bool = False) -> None:
        """A lost dot may have cost a duplicate, so the next trial is then as late as can be."""
        self.are_proved = False
        self._next_trial = max(self._next_trial, now + (_LONGEST_PAUSE if lost_dot else _FIRST_PAUSE))

    def may_have_caused(self, refusal: RawReply) -> bool:
        """Whether the refusal of a message may be about the commands that followed its dot."""
        code, text = refusal
        return not self.are_proved or code in _BAD_COMMAND or bool(_OBJECTION.search(text))

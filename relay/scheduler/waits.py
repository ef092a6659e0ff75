"""The reasons for which mail that is due may have to wait."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple

import msgspec

from relay.core.keys import Key, LaneKey
from relay.core.model import NEVER, Outcome, Stage
from relay.core.pacing.blocks import Block
from relay.users.users import Hindrance


class Why(StrEnum):
    SENDER = "sender"  # Its user is suspended, its domain is not verified, or its key cannot be used.
    PAUSED = "paused"  # An operator paused it.
    DOWN = "down"  # Its DNS or its hosts fail, or the site blocks it. One probe goes at each back-off step.
    REFUSING = "refusing"  # The site has put off several recipients in a row. Only probes go.
    SLOWED = "slowed"  # It keeps to a pace that was learned from the site's refusals.
    LIMITED = "limited"  # It keeps to a rate or a number of connections from the settings or an operator.
    OVER_QUOTA = "over_quota"  # An hourly or daily quota is used up, or its class's share of it is.
    FORBIDDEN = "forbidden"  # Its From field is not its user's, and this way out would not rewrite it.
    WARMING = "warming"  # A new address has used its day's allowance at the site, or its class's share of it.
    ABSENT = "absent"  # In a cluster: no running relay has the address.


class Wait(NamedTuple):
    why: Why
    key: Key  # What holds the lane back.
    until: float = NEVER  # When to ask again. If it is NEVER, whatever changes the answer wakes the lane.
    block: Block | None = None
    group: Hashable = None  # Lanes of one class that have the same key and group get the same answer.
    overflows: bool = False  # The site slows an address that is warming up, so the mail may use another.
    hindrance: Hindrance | None = None


def last_outcome_for(user: str | None, block: Block) -> Outcome:
    """What a user may be told of a block.

    Its reply is already without the envelope that it answered. One that follows the body of another's message
    may quote anything in that message, so only its codes are given.
    """
    last = block.last
    has_seen_content = last.answered and last.stage is Stage.END
    if not (user and has_seen_content) or (block.lane and LaneKey.parse(block.lane).user == user):
        return last
    return msgspec.structs.replace(last, reply=f"{last.reply[:3]} {last.status} (a reply to other mail)")

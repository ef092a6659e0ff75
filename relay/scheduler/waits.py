"""The reasons for which mail that is due may have to wait."""

from collections.abc import Hashable
from enum import StrEnum
from typing import NamedTuple

from relay.core.blocks import Block
from relay.core.keys import Key
from relay.core.model import NEVER


class Why(StrEnum):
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

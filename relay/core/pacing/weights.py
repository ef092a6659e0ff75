"""Sharing mail among source addresses by weight.

Each message draws a slot when it is accepted. The weights in force turn that slot into an order of addresses,
so queued mail follows a change of the settings, and otherwise keeps its address.
"""

import zlib
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Final

_FEWEST_SLOTS: Final = 32  # Enough for addresses that are added while mail is queued.
_SLOT_BITS: Final = 8  # Each slot can be a lane, so there must not be too many.
_SLOTS_OF_THE_LIGHTEST: Final = 4


def slot_count(weights: Sequence[int]) -> int:
    """A power of two, since only then are the slots evenly spaced."""
    needed = max(_FEWEST_SLOTS, _SLOTS_OF_THE_LIGHTEST * sum(weights) // min(weights))
    return 1 << min((needed - 1).bit_length(), _SLOT_BITS)


def in_order(weights: Sequence[int], slot: int, domain: str) -> list[int]:
    """Indexes into the weights, best first. What one address cannot take is shared by weight as well."""
    # With its bits reversed, each slot halves a gap that the earlier ones leave, however many there are.
    # The domain shifts them all, so that rounding does not favour the same address everywhere.
    evenly = int(f"{slot:0{_SLOT_BITS}b}"[::-1], 2) / 2**_SLOT_BITS
    point = (evenly + zlib.crc32(domain.encode()) / 2**32) % 1
    left, order = list(range(len(weights))), []
    while left:
        ends = list(accumulate(weights[index] for index in left))
        place = min(bisect(ends, point * ends[-1]), len(left) - 1)
        order.append(chosen := left.pop(place))
        point = 1 - (ends[place] - point * ends[-1]) / weights[chosen]
    return order

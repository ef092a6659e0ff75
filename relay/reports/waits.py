"""Times to delivery, as histograms that can be added by joining their text.

Each bin is 26% wider than the one before, so its middle is within 13% of all that it holds. A histogram is
written as entries that each end in a comma. An entry is a bin's count times 100, plus the bin's number.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Final

import msgspec

_BINS: Final = 100
_GROWTH: Final = 2 ** (1 / 3)
_FIRST_TOP: Final = 50  # In milliseconds.
_TOPS: Final = [round(_FIRST_TOP * _GROWTH**n) for n in range(_BINS - 1)]
_MIDDLES: Final = [float(f"{_FIRST_TOP * _GROWTH ** (n - 0.5) / 1000:.3g}") for n in range(_BINS)]
_bin_of_wait: Final = partial(bisect_left, _TOPS)
_decode: Final = msgspec.json.Decoder(list[int]).decode


def histogram(milliseconds: str) -> str:
    """Of waits that are written with commas between them."""
    if "," not in milliseconds:
        return f"{_BINS + _bin_of_wait(int(milliseconds))},"
    counts = Counter(map(_bin_of_wait, _decode(f"[{milliseconds}]")))
    return "".join([f"{count * _BINS + number}," for number, count in counts.items()])


def added(histograms: Iterable[str]) -> str:
    """With one entry for each bin."""
    counts = _counts("".join(histograms))
    return "".join([f"{counts[number] * _BINS + number}," for number in compress(range(_BINS), counts)])


def percentiles(text: str, percents: Sequence[int]) -> list[float | None]:
    """In seconds: the shortest wait that so many of the deliveries did not exceed."""
    if not text:
        return [None] * len(percents)
    so_far = list(accumulate(_counts(text)))
    return [_MIDDLES[bisect_left(so_far, so_far[-1] * percent / 100)] for percent in percents]


def _counts(text: str) -> list[int]:
    counts = [0] * _BINS
    for entry in _decode(f"[{text[:-1]}]"):
        counts[entry % _BINS] += entry // _BINS
    return counts

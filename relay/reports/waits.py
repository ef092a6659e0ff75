"""Times to delivery, as histograms that can be added by joining their text.

Each bin is 26% wider than the one before, so its middle is within 13% of all that it holds. A histogram is
written as entries that each end in a comma. An entry is a bin's count times 100, plus the bin's number.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Final

import msgspec

_BINS: Final = 100
_GROWTH: Final = 2 ** (1 / 3)
_FIRST_TOP: Final = 50  # In milliseconds.
_TOPS: Final = [round(_FIRST_TOP * _GROWTH**n) for n in range(_BINS - 1)]
_MIDDLES: Final = [float(f"{_FIRST_TOP * _GROWTH ** (n - 0.5) / 1000:.3g}") for n in range(_BINS)]
# These three run for each entry or delivery, so they are built-in functions.
_bin_of_wait: Final = partial(bisect_left, _TOPS)
_bin_of: Final = _BINS.__rmod__
_count_of: Final = _BINS.__rfloordiv__
_decode: Final = msgspec.json.Decoder(list[int]).decode


def histogram(milliseconds: str) -> str:
    """Of waits that are written with commas between them."""
    if "," not in milliseconds:
        return f"{_BINS + _bin_of_wait(int(milliseconds))},"
    counts = Counter(map(_bin_of_wait, _decode(f"[{milliseconds}]")))
    return "".join([f"{count * _BINS + number}," for number, count in counts.items()])


def added(histograms: Iterable[str]) -> str:
    """With one entry for each bin."""
    merged: dict[int, int] = {}
    for entry in _entries("".join(histograms)):
        number = entry % _BINS
        merged[number] = merged.get(number, number) + entry - number
    return "".join([f"{entry}," for entry in merged.values()])


def percentiles(text: str, percents: Sequence[int]) -> list[float | None]:
    """In seconds: the shortest wait that so many of the deliveries did not exceed."""
    if not text:
        return [None] * len(percents)
    entries = sorted(_entries(text), key=_bin_of)
    so_far = list(accumulate(map(_count_of, entries)))
    return [_MIDDLES[entries[bisect_left(so_far, so_far[-1] * p / 100)] % _BINS] for p in percents]


def _entries(text: str) -> list[int]:
    return _decode(f"[{text[:-1]}]")

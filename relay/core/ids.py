"""Queue ids: 63-bit numbers that sort by time, shown as 16 hexadecimal digits."""

import re
from typing import Final

_EPOCH: Final = 1_704_067_200  # 2024; 41 bits of hundredths of a second last seven centuries.
_TICKS_A_SECOND: Final = 100
_SERIAL_BITS: Final = 14
_NODE_BITS: Final = 8
_TICK_SHIFT: Final = _SERIAL_BITS + _NODE_BITS

NODES: Final = 1 << _NODE_BITS
MOST_RECIPIENTS: Final = 1 << _SERIAL_BITS


def queue_id(number: int) -> str:
    return f"{number:016X}"


def parse_queue_id(text: str) -> int:
    if not re.fullmatch(r"[0-7][0-9A-Fa-f]{15}", text.strip()):
        raise ValueError(f"{text[:40]!r} is not a queue id, which has 16 hexadecimal digits")
    return int(text, 16)


def first_id_at(when: float) -> int:
    """No id made at or after this time is smaller."""
    return max(0, int((when - _EPOCH) * _TICKS_A_SECOND)) << _TICK_SHIFT


def time_of(number: int) -> float:
    """When this id was made, to a hundredth of a second."""
    return (number >> _TICK_SHIFT) / _TICKS_A_SECOND + _EPOCH


class Ids:
    """Hands out runs of consecutive ids, which never repeat even if the clock steps back."""

    def __init__(self, after: int = 0) -> None:
        self._node = 0
        self._tick = (after >> _TICK_SHIFT) + 1
        self._serial = 0

    def become(self, node: int) -> None:
        self._node = node << _SERIAL_BITS

    def take(self, count: int, now: float) -> int:
        tick = int((now - _EPOCH) * _TICKS_A_SECOND)
        if tick > self._tick or self._serial + count > MOST_RECIPIENTS:
            self._tick, self._serial = max(tick, self._tick + 1), 0
        first = self._tick << _TICK_SHIFT | self._node | self._serial
        self._serial += count
        return first

"""Fixed rates and quotas, as the settings or an operator give them."""

from collections.abc import Iterable
from typing import Final

from relay.core.units import Rate

_SLICES: Final = 96
_CATCH_UP: Final = 0.004  # Alarms ring a little late; without this, fast rates would fall short.


class Spacing:
    """Even gaps between messages."""

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last = 0.0

    def free_at(self, gap: float, now: float) -> float:
        if self._last > now + _CATCH_UP:  # The clock stepped back.
            self._last = now
        return self._last + gap

    def use(self, gap: float, now: float) -> None:
        self._last = max(self._last + gap, now - _CATCH_UP) if gap else now


class Allowance:
    """So many in any window of the rate's period. Uses are counted in slices, and expire with their slice."""

    __slots__ = ("_slice", "rate", "used")

    def __init__(self, rate: Rate, used: dict[int, int] | None = None) -> None:
        self.rate = rate
        self._slice = rate.period / _SLICES
        self.used = used or {}

    def room(self, now: float, share: float = 1.0) -> int:
        oldest = int(now / self._slice) - _SLICES
        if self.used and min(self.used) < oldest:
            self.used = {index: count for index, count in self.used.items() if index >= oldest}
        return max(1, int(self.rate.count * share)) - sum(self.used.values())

    def frees_at(self) -> float:
        """When the oldest use stops counting."""
        return (min(self.used) + _SLICES + 1) * self._slice + 0.001

    def use(self, count: int, when: float) -> None:
        """A negative count gives back what was taken at that time."""
        index = int(when / self._slice)
        if (total := self.used.get(index, 0) + count) > 0:
            self.used[index] = total
        else:
            self.used.pop(index, None)


class Budget:
    """The rates of one site, route or domain."""

    __slots__ = ("gap", "quotas", "spacing")

    def __init__(self) -> None:
        self.gap = 0.0
        self.spacing = Spacing()
        self.quotas: list[Allowance] = []

    def set_rates(self, rates: Iterable[Rate], used: dict[int, dict[int, int]]) -> None:
        """`used` is what `usage` gave, before a restart or a reload."""
        rates = list(rates)
        self.gap = max((rate.period / rate.count for rate in rates if not rate.is_quota), default=0.0)
        self.quotas = [Allowance(rate, dict(used.get(rate.period, {}))) for rate in rates if rate.is_quota]

    def usage(self) -> dict[int, dict[int, int]]:
        return {quota.rate.period: quota.used for quota in self.quotas}

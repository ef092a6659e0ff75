"""How much of each configured rate, quota and cap is in use."""

from collections.abc import Mapping
from typing import Final

import msgspec

from relay.core.keys import Key
from relay.core.pacing.rates import Budget
from relay.core.units import Rate
from relay.scheduler.placement import Cap
from relay.scheduler.waits import Wait, Why
from relay.store.change import Note

_REMEMBERED: Final = 2 * 86400


class Limit:
    __slots__ = ("budget", "cap", "in_flight")

    def __init__(self, cap: Cap) -> None:
        self.cap, self.in_flight, self.budget = cap, 0, Budget()

    def wait(self, share: float, now: float) -> Wait | None:
        """`share` is how far this mail's class may fill a quota."""
        key, budget = self.cap.key, self.budget
        for quota in budget.quotas:
            if quota.room(now, share) <= 0:
                return Wait(Why.OVER_QUOTA, key, quota.frees_at())
        if 0 < self.cap.connections <= self.in_flight:
            return Wait(Why.LIMITED, key)
        if budget.gap and (free_at := budget.spacing.free_at(budget.gap, now)) > now:
            return Wait(Why.LIMITED, key, free_at)
        return None

    def charge(self, recipients: int, now: float) -> None:
        self.in_flight += 1
        self.budget.spacing.use(self.budget.gap, now)
        for quota in self.budget.quotas:
            quota.use(recipients, now)

    def refund(self, recipients: int, charged_at: float) -> None:
        """Providers count only the recipients that they took."""
        for quota in self.budget.quotas:
            quota.use(-recipients, charged_at)

    def note(self, now: float) -> Note:
        usage = msgspec.json.encode(self.budget.usage()).decode()
        return Note("quota", self.cap.key.stored(), usage, now + _REMEMBERED)

    def is_unused(self, now: float) -> bool:
        budget = self.budget
        in_use = self.in_flight or any(quota.room(now) < quota.rate.count for quota in budget.quotas)
        return not in_use and budget.spacing.free_at(budget.gap, now) <= now


class Limits(dict[Key, Limit]):
    """A limit that nothing is using need not be in here."""

    def of(self, cap: Cap) -> Limit:
        limit = self.get(cap.key)
        if limit is None or limit.cap != cap:
            limit = self[cap.key] = limit or Limit(cap)
            limit.cap = cap
            limit.budget.set_rates(cap.rates, limit.budget.usage())
        return limit

    def restore(self, notes: Mapping[str, str]) -> None:
        for name, text in notes.items():
            key, usage = Key.parse(name), msgspec.json.decode(text, type=dict[int, dict[int, int]])
            limit = self[key] = Limit(Cap(key, ()))
            # The real rates come with the first lane that needs them.
            limit.budget.set_rates([Rate(f"1/{'h' if period == 3600 else 'd'}") for period in usage], usage)

    def forget_unused(self, now: float) -> None:
        for key in [key for key, limit in self.items() if limit.is_unused(now)]:
            del self[key]

"""How much a user may submit.

A rate by the second or minute counts messages at this relay. One by the hour or day is a quota of recipients,
which the store keeps and checks as it commits each message. So it survives a crash, and holds across a
cluster.
"""

from typing import Final

from relay.caching import Recent
from relay.core.pacing.rates import Allowance
from relay.core.units import Rate
from relay.store.change import Charge
from relay.users.directory import Directory

_MOST_REMEMBERED: Final = 10_000


class UserRates:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._messages: dict[tuple[str, Rate], Allowance] = {}
        self._last_charges = Recent[str, Charge](_MOST_REMEMBERED)

    def used_up(self, name: str, now: float, *, with_quotas: bool) -> Rate | None:
        """A rate that allows nothing more now. Of the quotas, this knows only what the store last said."""
        allowances = self._allowances(name)
        if with_quotas and (last := self._last_charges.get(self._directory.identity(name))):
            allowances += [Allowance(rate, last.used.get(rate.period)) for rate in self.quotas(name)]
        return next((one.rate for one in allowances if one.room(now) <= 0), None)

    def count_message(self, name: str, when: float, count: int = 1) -> None:
        for allowance in self._allowances(name):
            allowance.use(count, when)

    def quotas(self, name: str) -> list[Rate]:
        user = self._directory.user(name)
        return [rate for rate in user.rate if rate.is_quota] if user else []

    def charge(self, name: str) -> Charge | None:
        """For the `Change` that holds a new message of this user's."""
        quotas = self.quotas(name)
        return Charge(self._directory.identity(name), quotas) if quotas else None

    def note(self, charge: Charge) -> None:
        """Call it once the store has filled the charge in. Only a quota that is used up matters here."""
        if any(sum(charge.used.get(rate.period, {}).values()) >= rate.count for rate in charge.quotas):
            self._last_charges.put(charge.name, charge)

    def _allowances(self, name: str) -> list[Allowance]:
        user = self._directory.user(name)
        rates = [rate for rate in user.rate if not rate.is_quota] if user else []
        return [self._messages.setdefault((name, rate), Allowance(rate)) for rate in rates]

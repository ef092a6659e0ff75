"""Mail unlike any that was refused gets its own try. This bounds the tries that a real block can cost."""

from enum import StrEnum
from typing import Final

import msgspec

from relay.core.keys import Traits

_TRIES_EACH: Final = 2
_AT_ONCE: Final = 6
_GAP: Final = 50.0
_REMEMBERED: Final = 1000


class Novelty(StrEnum):
    """Each has its own allowance, so that a bad sender's many recipient domains do not use up all tries."""

    SENDER = "sender"  # Its user, sender domain or author has not been refused.
    DOMAIN = "domain"  # Its recipient domain has not.
    PAIR = "pair"  # Both have, but not together.


def _names(traits: Traits) -> dict[Novelty, str]:
    sender = f"{traits.user} {traits.sender_domain} {traits.author}"
    return {
        Novelty.SENDER: sender,
        Novelty.DOMAIN: f"{traits.domain}",
        Novelty.PAIR: f"{traits.domain} {sender}",
    }


class Tries(msgspec.Struct, omit_defaults=True):
    refusals: dict[str, int] = {}
    used_until: dict[Novelty, float] = {}

    def refused(self, traits: Traits) -> None:
        for name in _names(traits).values():
            if len(self.refusals) < _REMEMBERED or name in self.refusals:
                self.refusals[name] = self.refusals.get(name, 0) + 1

    def taken(self, traits: Traits) -> None:
        """Such mail is new again, and the try that it may have used is given back."""
        for way, name in _names(traits).items():
            self.refusals.pop(name, None)
            self.used_until[way] = self.used_until.get(way, 0.0) - _GAP

    def novelty(self, traits: Traits) -> Novelty | None:
        """Of the ways in which this mail is new, the one whose next try comes soonest."""
        new = [way for way, name in _names(traits).items() if self.refusals.get(name, 0) < _TRIES_EACH]
        return min([way for way in new if way is not Novelty.PAIR] or new, key=self.free_at, default=None)

    def free_at(self, novelty: Novelty) -> float:
        return self.used_until.get(novelty, 0.0) + _GAP

    def use(self, novelty: Novelty, now: float) -> None:
        self.used_until[novelty] = max(self.used_until.get(novelty, 0.0), now - _AT_ONCE * _GAP) + _GAP

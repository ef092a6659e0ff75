"""How far each new source address has got at each site. `core/pacing/warm_up.py` has the rule."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from relay.config.settings import Settings
from relay.core.keys import Key, Kind
from relay.core.model import Outcome
from relay.core.pacing import warm_up
from relay.core.pacing.warm_up import DAY, Progress
from relay.log import log
from relay.scheduler.lane import Lane
from relay.scheduler.placement import Placement
from relay.scheduler.waits import Wait, Why
from relay.store.change import Note

# Each priority gets a new day so long before the one below it, which is time for its look-ups and reads.
_HEAD_START: Final = 30.0
_NEW: Final = Progress()
_decode: Final = msgspec.json.Decoder(Progress).decode


def key_of(placement: Placement) -> Key:
    return placement.site._replace(kind=Kind.WARM_UP)


def counts(lane: Lane, placement: Placement) -> bool:
    """Whether the lane's mail needs room in an allowance. Greylisted mail had that at its first attempt."""
    return bool(placement.warm_up) and lane.key.source != placement.site.source


class WarmUps:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self.progress = defaultdict[str, dict[str, Progress]](dict)  # By address, and then by site.
        self._reserved = Counter[Key]()  # Recipients whose attempts are under way.

    def is_warming(self, placement: Placement, now: float) -> bool:
        return bool(placement.warm_up) and self._today(placement, now).step < len(placement.warm_up)

    def room(self, lane: Lane, placement: Placement, now: float) -> int | None:
        """How many more recipients of the lane's class may go today. None if there is no bound."""
        today = self._today(placement, now + self._early(lane))
        most = warm_up.allowance(today, placement.warm_up)
        if most is None or not counts(lane, placement):
            return None
        share = self._settings().mail_class(lane.key.mail_class).max_share
        return max(1, int(most * share)) - today.used - self._reserved[placement.site]

    def wait(self, lane: Lane, placement: Placement, now: float) -> Wait | None:
        if (room := self.room(lane, placement, now)) is None:
            return None
        early = self._early(lane)
        day_ends = self._today(placement, now + early).day_ends
        if now < (begins := day_ends - DAY - early):  # A higher priority has begun the day early.
            return Wait(Why.WARMING, key_of(placement), begins)
        if room > 0:
            return None
        return Wait(
            Why.WARMING, key_of(placement), (day_ends if day_ends > now + early else now + DAY) - early
        )

    def reserve(self, placement: Placement, recipients: int) -> None:
        """A negative number gives them back."""
        self._reserved[placement.site] += recipients
        if not self._reserved[placement.site]:
            del self._reserved[placement.site]

    def record(
        self, lane: Lane, placement: Placement, used: int, objection: Outcome | None, now: float
    ) -> Note:
        site, address, steps = placement.site.destination, placement.site.source, placement.warm_up
        before = self.progress[address].get(site, _NEW)
        today = self.progress[address][site] = warm_up.after(
            before, steps, now, used, objection, self._early(lane)
        )
        if today.step != before.step:
            tell = log.warning if today.step < before.step else log.info
            most = warm_up.allowance(today, steps) or "none"
            tell("warm_up.step", source=address, destination=site, allowance=most, reply=today.objection)
        text = msgspec.json.encode(today).decode()
        return Note("warm_up", key_of(placement).stored(), text, warm_up.forgotten_at(today, steps))

    def restore(self, notes: Mapping[str, str]) -> None:
        for name, text in notes.items():
            key = Key.parse(name)
            self.progress[key.source][key.destination] = _decode(text)

    def forget_unused(self, now: float) -> None:
        steps = {str(source.address): source.warm_up for source in self._settings().sources}
        for address, sites in self.progress.items():
            own = steps.get(address) or warm_up.USUAL_STEPS  # The address may yet return to the settings.
            ended = [(site, one) for site, one in sites.items() if now >= one.day_ends]
            for site, one in ended:
                if now >= warm_up.forgotten_at(one, own):
                    del sites[site]

    def _today(self, placement: Placement, now: float) -> Progress:
        known = self.progress[placement.site.source].get(placement.site.destination, _NEW)
        return warm_up.as_of(known, placement.warm_up, now)

    def _early(self, lane: Lane) -> float:
        priorities = {one.priority for one in self._settings().classes.values()}
        return _HEAD_START * sum(priority < lane.priority for priority in priorities)

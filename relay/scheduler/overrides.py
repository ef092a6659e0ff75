"""An operator's pauses and limits on destinations."""

from collections.abc import Iterator, Mapping

import msgspec

from relay.core.keys import EVERYWHERE, Key, Kind, LaneKey
from relay.core.model import NEVER
from relay.core.units import Rate
from relay.delivery.target import Target
from relay.scheduler.placement import Cap
from relay.store.change import Note


class Override(msgspec.Struct, frozen=True):
    destination: (
        str  # A domain, a site or a set of hosts as `destinations list` names it, "route:NAME", or "*".
    )
    mail_class: str = ""  # A pause may be for one class.
    rate: str = ""  # With a rate it is a limit; without, a pause.
    until: float = NEVER
    fallback: bool = True  # Whether the mail that a pause stops may go by a fallback route.

    @property
    def key(self) -> Key:
        return Key(Kind.LIMIT if self.rate else Kind.PAUSE, self.destination, mail_class=self.mail_class)

    def note(self, *, removed: bool = False) -> Note:
        text = None if removed else msgspec.json.encode(self).decode()
        return Note("override", self.key.stored(), text, self.until)


def stored_overrides(notes: Mapping[str, str]) -> dict[Key, Override]:
    return {Key.parse(name): msgspec.json.decode(text, type=Override) for name, text in notes.items()}


class Overrides(dict[Key, Override]):
    def pause_of(self, lane: LaneKey, target: Target | None) -> Override | None:
        """Of several, one that allows no fallback."""
        pauses = (
            self.get(Key(Kind.PAUSE, destination, "", mail_class))
            for destination in (_names(lane, target) if self else ())
            for mail_class in ("", lane.mail_class)
        )
        return min(filter(None, pauses), key=lambda pause: pause.fallback, default=None)

    def limits_on(self, lane: LaneKey, target: Target) -> Iterator[Cap]:
        for destination in _names(lane, target):
            if found := self.get(key := Key(Kind.LIMIT, destination)):
                yield Cap(key, (Rate(found.rate),))


def _names(lane: LaneKey, target: Target | None) -> dict[str, None]:
    return dict.fromkeys((EVERYWHERE, lane.domain, *(target.names if target else ())))

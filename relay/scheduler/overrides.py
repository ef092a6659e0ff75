"""An operator's pauses and limits on destinations and on source addresses."""

from collections.abc import Iterator, Mapping

import msgspec

from relay.core.keys import EVERYWHERE, Key, Kind, LaneKey
from relay.core.model import NEVER
from relay.core.units import Rate
from relay.scheduler.placement import Cap, Placement
from relay.store.change import Note


class Override(msgspec.Struct, frozen=True):
    destination: str  # A domain, a site or hosts as `destinations list` names them, "route:NAME", or "*".
    mail_class: str = ""  # A pause may be for one class.
    rate: str = ""  # With a rate it is a limit; without, a pause.
    until: float = NEVER
    fallback: bool = True  # Whether the mail that a pause stops may go by a fallback route.
    source: str = ""  # Our address, if it is about that. Then the destination is "*".

    @property
    def key(self) -> Key:
        return Key(Kind.LIMIT if self.rate else Kind.PAUSE, self.destination, self.source, self.mail_class)

    def note(self, *, removed: bool = False) -> Note:
        text = None if removed else msgspec.json.encode(self).decode()
        return Note("override", self.key.stored(), text, self.until)


def stored_overrides(notes: Mapping[str, str]) -> dict[Key, Override]:
    return {Key.parse(name): msgspec.json.decode(text, type=Override) for name, text in notes.items()}


class Overrides(dict[Key, Override]):
    def pause_of(self, lane: LaneKey, placement: Placement | None) -> Override | None:
        """Of several, one that allows no fallback."""
        pauses = (
            self.get(Key(Kind.PAUSE, destination, source, mail_class))
            for destination, source in (_names(lane, placement) if self else ())
            for mail_class in ("", lane.mail_class)
        )
        return min(filter(None, pauses), key=lambda pause: pause.fallback, default=None)

    def limits_on(self, lane: LaneKey, placement: Placement) -> Iterator[Cap]:
        for destination, source in _names(lane, placement):
            if found := self.get(key := Key(Kind.LIMIT, destination, source)):
                yield Cap(key, (Rate(found.rate),))


def _names(lane: LaneKey, placement: Placement | None) -> dict[tuple[str, str], None]:
    """Each destination and source that an override on this mail could have."""
    names = [(name, "") for name in (EVERYWHERE, lane.domain, *(placement.target.names if placement else ()))]
    return dict.fromkeys([*names, (EVERYWHERE, placement.address if placement else "")])

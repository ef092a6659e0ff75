"""What a change of settings concerns. Everything else keeps its place, its back-off and its connections."""

from collections.abc import Mapping

from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, Kind, LaneKey, route_named_by, route_site
from relay.core.model import Cause
from relay.core.pacing.blocks import Block
from relay.delivery.target import Router, routes_of


class Difference:
    def __init__(self, old: Settings, old_router: Router, new: Settings, new_router: Router) -> None:
        self._settings = old, new
        self._routes_differ = old.routes != new.routes
        routes = _differing(old_router.routes, new_router.routes)
        destinations = _differing(old.destinations, new.destinations)
        self._classes = _differing(old.classes, new.classes)
        self._names = {*map(route_site, routes), *destinations}
        # These can mend, or break, the way to any destination.
        self.ways_out = _ways_out(old) != _ways_out(new)
        # A new pattern may claim any site, and "*" gives its caps to all.
        self._all = self.ways_out or any(
            name == EVERYWHERE or name.startswith("mx:") for name in destinations
        )

    @property
    def concerns_lanes(self) -> bool:
        return bool(self._all or self._names or self._classes or self._routes_differ)

    def concerns(self, lane: LaneKey) -> bool:
        if self._all or lane.mail_class in self._classes or lane.domain in self._names:
            return True
        return self.changes_route_of(lane)

    def changes_route_of(self, lane: LaneKey) -> bool:
        if not self._routes_differ:
            return False
        before, after = (routes_of(settings, lane) for settings in self._settings)
        return before != after

    def concerns_site(self, site: str) -> bool:
        return self.ways_out or site in self._names

    def may_mend(self, block: Block) -> bool:
        """Our own trouble, such as a missing file, may have been mended with no change to the settings."""
        key = block.key
        if block.last.cause is Cause.LOCAL:
            return True
        if route_named_by(key.destination) is not None and key.destination in self._names:
            return True
        if key.kind is Kind.REFUSALS:
            return False
        return self.ways_out or (
            block.last.cause is Cause.TLS and (self._all or key.destination in self._names)
        )


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> set[str]:
    return {name for name in {*old, *new} if old.get(name) != new.get(name)}


def _ways_out(settings: Settings) -> tuple[object, ...]:
    delivery = settings.delivery
    return (
        settings.hostname, settings.sources, settings.dns, delivery.port, delivery.allow_networks,
        delivery.ca_file, delivery.mta_sts, delivery.only_to, delivery.others, delivery.timeouts,
    )  # fmt: skip

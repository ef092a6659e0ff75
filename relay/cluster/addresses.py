"""Relays that have the same settings but not the same source addresses."""

from collections.abc import Callable
from typing import Final

from relay.config.settings import Settings, Source
from relay.core.keys import route_named_by
from relay.delivery.sources import why_unusable
from relay.log import log
from relay.scheduler.lane import Lane
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Restraints, diverts, key_elsewhere
from relay.scheduler.waits import Wait, Why
from relay.store.leases import site_lease, source_lease

_LONGEST_BELIEVED: Final = 300.0
_ASK_AGAIN: Final = 30.0


class Addresses:
    """Which of `[[sources]]` this machine has, and so which leases it needs."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._checked: tuple[Source, ...] = ()
        self.own: list[str] = []
        self.lacking: set[str] = set()

    @property
    def is_outdated(self) -> bool:
        return self._checked is not self._settings().sources

    def check(self) -> bool:
        """Says whether anything has changed."""
        before, self._checked = (self.own, self.lacking), self._settings().sources
        addresses = {str(source.address) for source in self._checked}
        self.lacking = set(filter(why_unusable, addresses))
        self.own = sorted(addresses - self.lacking)
        if self.lacking and self.lacking != before[1]:
            log.info("cluster.sources_elsewhere", addresses=", ".join(sorted(self.lacking)))
        return (self.own, self.lacking) != before

    def site_lease(self, site: str) -> str:
        if (name := route_named_by(site)) is None:
            # A site's caps, pace and warm-up are for each address, so these relays can all send to it.
            return site_lease(f"{site} from {','.join(self.own)}" if self.lacking else site)
        # A lane may switch between a route and its fallback at any moment, so those have one owner.
        routes = self._settings().routes
        chained = {one for route in routes if route.fallback for one in (route.name, route.fallback)}
        return site_lease("routes with a fallback" if name in chained else site)

    def lease_for(self, placement: Placement) -> str:
        """Its owner is the relay to send this way, or knows which one is."""
        is_lacking = placement.address in self.lacking
        return source_lease(placement.address) if is_lacking else self.site_lease(placement.target.site)

    def is_split(self, lane: Lane) -> bool:
        """Whether the lane's choices may be with different relays."""
        choices = lane.choices
        if self.lacking or (choices and choices[0].target.mx_unknown):
            return True
        return len(choices) > 1 and len({not one.target.route for one in choices}) > 1

    def wait_elsewhere(
        self, lane: Lane, placement: Placement, stored: Restraints, now: float, *, may_move: bool
    ) -> Wait | None:
        """Why the lane should pass over a choice that is not this relay's. None if it should go there."""
        key, answer = key_elsewhere(lane, placement), stored.why_waiting(lane, [placement], now)
        if not isinstance(answer, Placement) and diverts(lane, answer[0]):
            return answer[0]._replace(
                key=key, until=min(answer[0].until, now + _LONGEST_BELIEVED), group=None
            )
        if placement.address in self.lacking and (not may_move or self._has_own_way(lane, placement, stored)):
            return Wait(Why.ABSENT, key, now + _ASK_AGAIN)
        return None

    def _has_own_way(self, lane: Lane, placement: Placement, stored: Restraints) -> bool:
        """A route's caps are shared by all addresses, so its one owner makes do with those that it has."""
        return placement.target.route is not None and any(
            one.site == placement.site
            and one.address not in self.lacking
            and not stored.overrides.pause_of(lane.key, one)
            for one in lane.choices
        )

"""Looking at lanes without changing them. Each reason for a wait comes from `Restraints.why_waiting`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Final

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, NOWHERE
from relay.core.pacing.blocks import Block
from relay.delivery.target import Router
from relay.scheduler.lane import Lane
from relay.scheduler.partition import View
from relay.scheduler.placement import Placement, choices
from relay.scheduler.restraints import why_of
from relay.scheduler.waits import Wait, Why

_LANES_A_TURN: Final = 1000


class Inspection:
    """Of this relay's lanes, or of those that a cluster's store has."""

    def __init__(
        self, settings: Callable[[], Settings], router: Callable[[], Router], clock: Clock, view: View
    ) -> None:
        self._settings, self._router, self._clock = settings, router, clock
        self.lanes, self.restraints, self._targets = view.lanes, view.restraints, view.targets

    async def with_mail(self) -> AsyncIterator[Lane]:
        """There may be very many lanes, so mail gets a turn now and then."""
        for number, lane in enumerate(list(self.lanes.values()), 1):
            if lane.count:
                yield lane
            if number % _LANES_A_TURN == 0:
                await asyncio.sleep(0)

    def choices(self, lane: Lane) -> tuple[Placement, ...]:
        """A lane with no due mail may not have been routed, and nothing is looked up here."""
        if lane.choices or lane.outages:
            return lane.choices
        router = self._router()
        target = router.without_dns(lane.key)
        if target is None or target.mx_unknown:
            target = self._targets.get(lane.name) or router.known_target(lane.key) or target
        return choices(lane.key, target, self._settings(), router) if target else ()

    def site_of(self, lane: Lane) -> str:
        site = lane.site_name or next((one.target.site for one in self.choices(lane)), "")
        return "" if site == NOWHERE else site

    def names(self, lane: Lane) -> set[str]:
        """Those by which an operator can pause the lane's mail."""
        names = {EVERYWHERE, lane.key.domain, lane.site_name}
        for key in lane.outages:
            names.add(key.destination)
        for placement in self.choices(lane)[:1]:
            names.update(placement.target.names)
        return names

    def waits_of(self, lane: Lane) -> tuple[Wait, ...]:
        answer = self.restraints.why_waiting(lane, self.choices(lane), self._clock.now())
        return () if isinstance(answer, Placement) else answer

    def wait_of(self, lane: Lane) -> Wait | None:
        """Of a lane that may send, this gives the block whose probe or next turn it would be."""
        if waits := self.waits_of(lane):
            return waits[0]._replace(until=min(_expected(wait, lane, self._clock.now()) for wait in waits))
        answer = self.restraints.why_waiting(lane, self.choices(lane), now := self._clock.now())
        for block in shown_blocks(
            self.restraints.blocks_at(lane, answer if isinstance(answer, Placement) else None), now
        ):
            return Wait(why_of(block, now), block.key, now, block)
        return None

    def blocks_on(self, lane: Lane) -> list[Block]:
        restraints = self.restraints
        if not (restraints.blocks.outages or restraints.blocks.blame):
            return []
        found = [block for one in self.choices(lane) or (None,) for block in restraints.blocks_at(lane, one)]
        return shown_blocks({block.key: block for block in found}.values(), self._clock.now())


def shown_blocks(blocks: Iterable[Block], now: float) -> list[Block]:
    """Those that hold any mail back."""
    return [block for block in blocks if block.closed or block.rate(now)]


def _expected(wait: Wait, lane: Lane, now: float) -> float:
    """A wait for a transaction in flight has no time, but ends soon."""
    if wait.block:
        return min(wait.until, max(now, wait.block.expected_at(now, urgent=lane.is_urgent)))
    return now if wait.why is Why.LIMITED else wait.until

"""Why mail that is due waits. The dispatcher obeys `why_waiting`, and every explanation quotes it.

A recipient waits for one of three things, which `queue show` tells apart:

1. Its own time. It is held by an operator, scheduled by its sender, or waiting for its next retry.
2. Something that holds its whole lane back. That is decided here, and `waits.Why` lists the reasons.
3. Its turn, or a free connection, at a site that may be sent to. That is the dispatcher's business.

Nothing here does any I/O, changes a lane or uses up a limit.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

import msgspec

from relay.config.settings import Settings
from relay.core.keys import EVERYWHERE, FOREIGN_AUTHOR, NOWHERE, Key, Kind, LaneKey, Traits
from relay.core.model import Cause, Recipient
from relay.core.pacing.blocks import Block, Pick, Stock
from relay.core.pacing.warm_up import is_lasting
from relay.delivery.target import routes_of
from relay.scheduler.blocks import Blocks
from relay.scheduler.lane import Lane
from relay.scheduler.limits import Limit, Limits
from relay.scheduler.overrides import Overrides
from relay.scheduler.placement import Placement
from relay.scheduler.waits import Wait, Why
from relay.scheduler.warm_ups import WarmUps, counts
from relay.users.users import Hindrance


class Terms(msgspec.Struct, frozen=True, gc=False):
    """What the next transaction of a lane that may send must keep to."""

    most_recipients: int
    limits: Sequence[Limit] = ()
    outages: Sequence[Block] = ()  # It is a probe of these.
    block: Block | None = None
    refusals: int = 0  # How many the site has given so far.
    pick: Pick = Pick.ANY
    wanted: Callable[[Recipient], bool] | None = None  # The recipients that suit `pick`.
    latest: int = 0  # The id of the message that probes ahead of its turn, if one does.


class Restraints:
    def __init__(
        self,
        settings: Callable[[], Settings],
        overrides: Overrides,
        blocks: Blocks,
        limits: Limits,
        hindrance: Callable[[LaneKey], Hindrance | None],
    ) -> None:
        self._settings, self.hindrance = settings, hindrance
        self.overrides, self.blocks, self.limits = overrides, blocks, limits
        self.warm_ups = WarmUps(settings)
        # In a cluster: why ways out that are not this relay's were closed, when it last asked the store.
        self.elsewhere: dict[Key, Wait] = {}

    def why_waiting(
        self, lane: Lane, choices: Sequence[Placement], now: float
    ) -> Placement | tuple[Wait, ...]:
        """The first of the lane's choices that is open now, or else what it waits for at each.

        A lane that has not been routed has no choices. Then no waits means that it should be routed.
        """
        if hindrance := self.hindrance(lane.key):
            sender = Traits(user=lane.key.user, author=lane.key.author)
            return (Wait(Why.SENDER, Key(Kind.SENDER, EVERYWHERE, traits=sender), hindrance=hindrance),)
        if not choices:
            return self._before_routing(lane, now)
        if self._is_plain(lane, choices[0]):
            return choices[0]
        waits: tuple[Wait, ...] = ()
        site_to_skip = ""
        for placement in choices:
            if placement.target.site == site_to_skip:
                continue
            wait = self._wait_at(lane, placement, now)
            if wait is None:
                return placement
            if all(wait.key != other.key for other in waits):
                waits += (wait,)
            if not self.passes_on(lane, wait):
                break
            if wait.why is Why.REFUSING and not wait.overflows:
                # Asking again from another address would look like spam.
                site_to_skip = placement.target.site
        return waits

    def passes_on(self, lane: Lane, wait: Wait) -> bool:
        """Whether the mail may try its next choice. An operator's pause can forbid that."""
        pause = self.overrides.get(wait.key)
        return diverts(lane, wait) and (pause is None or pause.fallback)

    def is_clear(self, lane: Lane) -> bool:
        """Whether a ready lane is at its first choice with nothing that could hold it back, as most are."""
        return (
            bool(lane.choices)
            and lane.placement is lane.choices[0]
            and self._is_plain(lane, lane.choices[0])
            and not self.hindrance(lane.key)
        )

    def _is_plain(self, lane: Lane, placement: Placement) -> bool:
        may_be_held = self.overrides or placement.limits or placement.warm_up or self.elsewhere
        return not (may_be_held or self.blocks.has_any_at(placement)) and lane.key.author != FOREIGN_AUTHOR

    def _before_routing(self, lane: Lane, now: float) -> tuple[Wait, ...]:
        if wait := self._paused(lane, None):
            return (wait,)
        outages = self.blocks.outages_of(lane.key, None)
        if outages and any(route.hosts for route in routes_of(self._settings(), lane.key)):
            return ()  # A route's hosts can be reached without the domain's DNS.
        if wait := self._down(lane, outages, now):
            return (wait,)
        known = [self.blocks.outages.get(key) for key in lane.outages]
        waits = [self._down(lane, [outage], now) if outage else None for outage in known]
        return tuple(filter(None, waits)) if all(waits) else ()

    def _wait_at(self, lane: Lane, placement: Placement, now: float) -> Wait | None:
        """The reasons, in the order in which they are asked."""
        return (
            self._paused(lane, placement)
            or self._forbidden(lane, placement)
            or self._closed_elsewhere(lane, placement, now)
            or self._down(lane, self.blocks.outages_of(lane.key, placement), now)
            or (self.warm_ups.wait(lane, placement, now) if placement.warm_up else None)
            or self._refused(lane, placement, now)
            or self._limited(lane, placement, now)
        )

    def _paused(self, lane: Lane, placement: Placement | None) -> Wait | None:
        pause = self.overrides.pause_of(lane.key, placement)
        return Wait(Why.PAUSED, pause.key, pause.until) if pause else None

    def _forbidden(self, lane: Lane, placement: Placement) -> Wait | None:
        target = placement.target
        if (
            lane.key.author != FOREIGN_AUTHOR
            or target.outcome
            or (target.any_route and target.any_route.rewrite_from)
        ):
            return None
        return Wait(Why.FORBIDDEN, Key(Kind.AUTHOR, target.site))

    def _closed_elsewhere(self, lane: Lane, placement: Placement, now: float) -> Wait | None:
        if not self.elsewhere:
            return None
        wait = self.elsewhere.get(absence_of(placement.address))
        wait = wait or self.elsewhere.get(key_elsewhere(lane, placement))
        return wait if wait and now < wait.until else None

    def _down(self, lane: Lane, outages: Sequence[Block], now: float) -> Wait | None:
        for outage in outages:
            if (probe_at := outage.probe_at(now, urgent=lane.is_urgent)) > now:
                return Wait(Why.DOWN, outage.key, probe_at, outage)
        return None

    def _refused(self, lane: Lane, placement: Placement, now: float) -> Wait | None:
        block = self.blocks.refusals_of(lane.key, placement)
        if block is None:
            return None
        stock = self._stock(lane, placement, block, now)
        when, _ = block.turn(stock, now, urgent=lane.is_urgent)
        if when <= now:
            return None
        # Most of a new address's mail is bound to overflow anyway, so it must not queue up behind its pace.
        # Greylisted mail would have to start again elsewhere, so it puts up with a limit.
        is_a_limit = block.proved or block.last.cause is Cause.RATE_LIMITED
        overflows = self.warm_ups.is_warming(placement, now) and (
            lane.is_urgent or is_lasting(block, now) or (is_a_limit and counts(lane, placement))
        )
        return Wait(why_of(block, now), block.key, when, block, stock, overflows)

    def _limited(self, lane: Lane, placement: Placement, now: float) -> Wait | None:
        share = self._share(lane)
        waits = [wait for limit in self._limits_at(lane, placement) if (wait := limit.wait(share, now))]
        return max(waits, key=lambda wait: diverts(lane, wait), default=None)

    def terms(self, lane: Lane, placement: Placement, now: float) -> Terms:
        """For a placement that `why_waiting` has just given."""
        most, blocks = placement.caps.recipients_per_message, self.blocks
        if self._is_plain(lane, placement):
            return Terms(most)
        limits, share = self._limits_at(lane, placement), self._share(lane)
        most = min([most, *(quota.room(now, share) for limit in limits for quota in limit.budget.quotas)])
        if placement.warm_up:
            most = min(most, self.warm_ups.room(lane, placement, now) or most)
        outages, block = blocks.outages_of(lane.key, placement), blocks.refusals_of(lane.key, placement)
        refusals = blame.evidence.refusals if (blame := blocks.blame.get(placement.site)) else 0
        if block is None:
            return Terms(most, limits, outages, None, refusals)
        _, pick = block.turn(self._stock(lane, placement, block, now), now, urgent=lane.is_urgent)
        most = min(most, block.room(now) or most)
        if latest := self._latest(lane, placement, block, pick):
            wanted = _probe_with(latest, block)
            return Terms(most, limits, outages, block, refusals, pick, wanted, latest.message.id)
        return Terms(most, limits, outages, block, refusals, pick, self._wanted(lane, placement, block, pick))

    def blocks_at(self, lane: Lane, placement: Placement | None) -> list[Block]:
        """The outages and refusals that the lane meets there, whether or not it may send now."""
        found = self.blocks.outages_of(lane.key, placement)
        if placement is None:
            return [*found, *filter(None, map(self.blocks.outages.get, lane.outages))]
        return [*found, *filter(None, [self.blocks.refusals_of(lane.key, placement)])]

    def _limits_at(self, lane: Lane, placement: Placement) -> list[Limit]:
        caps = list(placement.limits)
        if self.overrides and placement.target.site != NOWHERE:
            caps += self.overrides.limits_on(lane.key, placement)
        return [self.limits.of(cap) for cap in caps]

    def _share(self, lane: Lane) -> float:
        return self._settings().mail_class(lane.key.mail_class).max_share

    def _stock(self, lane: Lane, placement: Placement, block: Block, now: float) -> Stock:
        """Whether the lane has mail for mailboxes that the site has refused, and for others."""
        if not (block.mailboxes or block.is_refusing(now) or block.may_be_greylisting(now)):
            return Stock()
        suspects = self.blocks.blame[placement.site].evidence.suspects
        kinds = {row.address in suspects for row in _rows_in_window(lane)}
        on_disk = lane.loading or (lane.disk_due <= now and not lane.searched)
        if on_disk and lane.key.source == placement.address != "":  # All of it has been refused from here.
            return Stock(False in kinds, True, block.novelty(lane.key.traits))
        return Stock(on_disk or False in kinds, True in kinds, block.novelty(lane.key.traits))

    def _latest(self, lane: Lane, placement: Placement, block: Block, pick: Pick) -> Recipient | None:
        """The newest recipient that suits `pick`, of the untried mail that came since the refusals began."""
        if not block.wants_latest(pick):
            return None
        suspects = self.blocks.blame[placement.site].evidence.suspects
        untried = [
            row
            for row in _rows_in_window(lane)
            if not row.attempts
            and row.message.created > block.since
            and row.message.id != block.latest_probe
            and (row.address in suspects) == (pick is Pick.REPEAT)
        ]
        return max(untried, key=attrgetter("message.id"), default=None)

    def _wanted(
        self, lane: Lane, placement: Placement, block: Block, pick: Pick
    ) -> Callable[[Recipient], bool] | None:
        suspects = self.blocks.blame[placement.site].evidence.suspects
        if pick is Pick.NEW:
            return lambda row: row.address not in suspects
        if pick is Pick.REPEAT and (
            repeats := [row for row in _rows_in_window(lane) if row.address in suspects]
        ):
            # A test for greylisting wants the longest wait, and any other probe another mailbox each time.
            when = attrgetter("first_refused" if block.repeat_is_next else "last_refused")
            chosen = min(repeats, key=lambda row: when(suspects[row.address]))
            return _probe_with(chosen, block)
        return None


def why_of(block: Block, now: float) -> Why:
    return Why.DOWN if not block.throttle else Why.REFUSING if block.is_refusing(now) else Why.SLOWED


def _probe_with(chosen: Recipient, block: Block) -> Callable[[Recipient], bool]:
    if block.refuses_whole_messages:
        return lambda row: row.message.id == chosen.message.id
    return lambda row: row is chosen


def _rows_in_window(lane: Lane) -> list[Recipient]:
    return [row for batch in lane.window for row in batch.rows if lane.waiting.get(row.id) is row]


def absence_of(address: str) -> Key:
    return Key(Kind.ELSEWHERE, EVERYWHERE, address)


def key_elsewhere(lane: Lane, placement: Placement) -> Key:
    return Key(Kind.ELSEWHERE, placement.target.site, placement.address, lane.key.mail_class, lane.key.traits)


def diverts(lane: Lane, wait: Wait) -> bool:
    """Whether mail tries its next choice. It does not if the wait is only for a destination's pace."""
    if wait.overflows:
        return True
    if wait.why is Why.LIMITED and wait.key.destination == EVERYWHERE and wait.key.source:
        return lane.key.source != wait.key.source  # Greylisted mail would have to start again elsewhere.
    if wait.why is Why.REFUSING and wait.block:
        return wait.block.announced or wait.block.last.cause is not Cause.RATE_LIMITED
    return wait.why not in (Why.SLOWED, Why.LIMITED)

"""Counting what the writer commits. This runs for every recipient, so it keeps to plain numbers."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from typing import Final

import msgspec

from relay.config.settings import Settings
from relay.core.keys import route_named_by
from relay.core.model import Cause, State
from relay.reports.periods import MINUTE, floor
from relay.store.change import Change
from relay.store.rollups import OTHER, EventSum

NO_CAUSE: Final = "none"
_DELIVERED: Final = State.DELIVERED  # An enumeration's attribute is slow to look up.
_WITH_CAUSE: Final = ("deferred", "failed", "bounced")
_WITHOUT_CAUSE: Final = ("accepted", "delivered", "cancelled", "refused", "complained", "unsubscribed")
_BY_ROUTE: Final = ("delivered", "deferred", "failed", "bounced", "complained")
_NO_ROUTE: Final = "none"
_DELIVERY_BOUNDS: Final = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 14400, 86400)
_COMMIT_BOUNDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Durations:
    """How many took up to each bound, and how many took longer."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.seconds += seconds


class _Detail(msgspec.Struct, gc=False):
    cause: str | None = None


_read_detail: Final = msgspec.json.Decoder(_Detail).decode


class Tally:
    def __init__(self) -> None:
        self.outcomes = {(outcome, NO_CAUSE): 0 for outcome in (*_WITHOUT_CAUSE, *_WITH_CAUSE)}
        self.outcomes |= {(outcome, cause.value): 0 for outcome in _WITH_CAUSE for cause in Cause}
        self.delivery = defaultdict[str, Durations](lambda: Durations(_DELIVERY_BOUNDS))  # By class.
        self.commits = Durations(_COMMIT_BOUNDS)

    def observe(self, changes: Sequence[Change], seconds: float) -> None:
        delivery, accepted, delivered = self.delivery, 0, 0
        for change in changes:
            if change.duplicate_of:
                continue
            for arrival in change.arrivals:
                accepted += len(arrival.rows)
            for row in change.rows:
                if row.state is _DELIVERED:
                    delivered += 1
                    message = row.message
                    began, send_at = message.created, message.options.send_at
                    waited = row.finished - (send_at if send_at > began else began)
                    delivery[message.mail_class].add(waited if waited > 0 else 0.0)
            # The other outcomes come from events, as a row is also written without one, and may move on.
            for _, kind, _, _, detail in change.events:
                if detail:
                    self._count(kind, detail)
        self.outcomes["accepted", NO_CAUSE] += accepted
        self.outcomes["delivered", NO_CAUSE] += delivered
        self.commits.add(seconds)

    def _count(self, kind: str, detail: str) -> None:
        if kind in _WITH_CAUSE:
            self.outcomes[kind, _read_detail(detail).cause or NO_CAUSE] += 1
        elif kind in _WITHOUT_CAUSE:
            self.outcomes[kind, NO_CAUSE] += 1


class RouteTally:
    """Outcomes by route and source. They come from the roll-ups' sums, so they cost a recipient nothing."""

    def __init__(self, settings: Callable[[], Settings], started: float) -> None:
        self._settings = settings
        self._first_minute = floor(started, MINUTE)  # History that is counted late is no news.
        self._counts = Counter[tuple[str, str, str]]()

    def observe(self, sums: Sequence[EventSum]) -> None:
        routes, sources = self._named()
        for one in sums:
            if one.type in _BY_ROUTE and one.minute >= self._first_minute:
                route = route_named_by(one.site) or _NO_ROUTE
                labels = (
                    route if route in routes else OTHER,
                    one.source if one.source in sources else "default",
                )
                self._counts[one.type, *labels] += one.events

    def counts(self) -> dict[tuple[str, str, str], int]:
        """With a zero for each series that the settings allow, so that its first rise is seen."""
        return dict.fromkeys(product(_BY_ROUTE, *self._named()), 0) | self._counts

    def _named(self) -> tuple[list[str], list[str]]:
        settings = self._settings()
        routes = [_NO_ROUTE, *(route.name for route in settings.routes if not route.mx)]
        return routes, ["default", *(str(source.address) for source in settings.sources)]

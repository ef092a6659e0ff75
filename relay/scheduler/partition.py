"""Which lanes and sites are this relay's. Alone, all are; `relay.cluster` has the other case."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from relay.delivery.sources import why_unusable
from relay.delivery.target import Target
from relay.scheduler.lane import Lane
from relay.scheduler.restraints import Restraints
from relay.store.change import Marked


class View(NamedTuple):
    """The whole queue, or the lanes of it that were asked for, to look at only."""

    lanes: Mapping[str, Lane]
    restraints: Restraints
    targets: Mapping[str, Target]  # By lane, where another relay has routed it.


class Partition:
    is_shared = False

    @property
    def idle(self) -> bool:
        return True

    def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    def tidy(self) -> None:
        pass

    def has_lane(self, lane: Lane) -> bool:
        """After a False, the lane is marked in the agenda if it turns out to be ours."""
        return True

    def has_site(self, lane: Lane) -> bool:
        """After a False, the lane is LEASING until the dispatcher is told to `make_idle` or `drop` it."""
        return True

    async def take_unowned(self, marked: Iterable[Marked]) -> None:
        """Become the owner of those of these rows' lanes that have none."""

    async def wait_for_owners(self, marked: Iterable[Marked], *, briefly: bool = False) -> set[int]:
        """Once this returns, no other relay begins a body against these rows' pending actions.

        Gives the rows whose owners have not answered. With `briefly`, they get little time for that.
        """
        return set()

    async def count_unfinished(self) -> int | None:
        """In the whole queue. None if this relay's own memory shows everything."""
        return None

    async def absent(self, addresses: Iterable[str]) -> set[str]:
        """Those of our source addresses that no relay has."""
        return set(filter(why_unusable, addresses))

    async def all_restraints(self) -> Restraints | None:
        """None if this relay's own memory shows everything."""
        return None

    async def view(self, lanes: Iterable[str] | None) -> View | None:
        """None if this relay's own memory shows everything."""
        return None

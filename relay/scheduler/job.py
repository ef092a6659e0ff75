"""The scheduler's record of one attempt, from when its rows are cut from a lane until it is settled."""

from relay.config.settings import Settings
from relay.core.model import Recipient
from relay.delivery.attempt import Attempt
from relay.scheduler.lane import Batch, Lane
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Terms


class Job:
    __slots__ = (
        "attempt", "batch", "began", "choices", "claimed", "delivered", "holds_probe", "holds_rows",
        "is_charged", "lane", "owner", "placement", "reserved", "settings", "terms",
    )  # fmt: skip

    def __init__(
        self,
        lane: Lane,
        placement: Placement,
        batch: Batch,
        terms: Terms,
        began: float,
        settings: Settings,
        owner: str,
    ) -> None:
        self.lane, self.placement, self.batch, self.terms, self.began = lane, placement, batch, terms, began
        self.choices = lane.choices
        self.settings = settings  # Those that it was made under.
        self.owner = owner  # This relay's token at that time.
        self.attempt: Attempt | None = None  # Once it is prepared.
        self.claimed: list[Recipient] | None = None  # Once MAIL is on its way: the rows still to be settled.
        self.delivered = 0
        self.holds_rows = True  # They are in no window and not yet claimed, so it must give them back.
        self.is_charged = False  # It counts against the limits of its terms.
        self.reserved = 0  # Recipients for which it holds room in a new address's allowance.
        self.holds_probe = False  # It counts as in flight for the blocks of its terms.

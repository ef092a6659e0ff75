"""The scheduler's record of one attempt, from when its rows are cut from a lane until it is settled."""

import msgspec

from relay.config.settings import Settings
from relay.core.model import Recipient
from relay.delivery.attempt import Attempt
from relay.scheduler.lane import Batch, Lane
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Terms


class Job(msgspec.Struct, eq=False):
    lane: Lane
    choices: tuple[Placement, ...]  # The lane's, when the job began.
    placement: Placement
    batch: Batch
    terms: Terms
    began: float
    settings: Settings  # Those that it was made under.
    owner: str  # This relay's token at that time.
    attempt: Attempt | None = None  # Once it is prepared.
    claimed: list[Recipient] | None = None  # Once MAIL is on its way: the rows still to be settled.
    delivered: int = 0
    holds_rows: bool = True  # They are in no window and not yet claimed, so it must give them back.
    is_charged: bool = False  # It counts against the limits of its terms.
    reserved: int = 0  # Recipients for which it holds room in a new address's allowance.
    holds_probe: bool = False  # It counts as in flight for the blocks of its terms.

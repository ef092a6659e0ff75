"""A lane in memory: its state, and the part of its mail that has been read."""

from enum import Enum
from typing import Final

from relay.clock import Alarm
from relay.core.keys import Key, LaneKey
from relay.core.model import NEVER, Content, Message, Recipient
from relay.scheduler.placement import Placement
from relay.scheduler.waits import Wait


class LaneState(Enum):
    IDLE = "idle"  # None of its mail is due. An alarm is set for the first that will be.
    ROUTING = "routing"  # Its domain is being looked up.
    LEASING = "leasing"  # In a cluster: the lease on its site is being asked for.
    WAITING = "waiting"  # Its `waits` hold it back, and it stands in the waitlist for each.
    READY = "ready"  # It may send, and takes turns with the other lanes at its site.


# A look-up or a lease ends by making the lane idle, and the dispatcher then decides afresh.
MOVES: Final = {
    LaneState.IDLE: (LaneState.READY, LaneState.WAITING, LaneState.ROUTING, LaneState.LEASING),
    LaneState.ROUTING: (LaneState.IDLE,),
    LaneState.LEASING: (LaneState.IDLE,),
    LaneState.WAITING: (LaneState.IDLE,),
    LaneState.READY: (LaneState.IDLE,),
}


class Batch:
    """The rows of one message in one lane."""

    __slots__ = ("content", "message", "rows", "weight")

    def __init__(self, rows: list[Recipient], content: Content | None) -> None:
        self.message: Message = rows[0].message
        self.rows = rows
        self.content = content
        self.weight = len(content.head) + len(content.body) if content else 0


class Lane:
    __slots__ = (
        "alarm", "busy", "choices", "count", "delivered_at", "disk_due", "is_dirty", "key", "loading",
        "name", "newest_mail", "outages", "placement", "priority", "routed_until", "searched", "site_name",
        "state", "waiting", "waits", "window",
    )  # fmt: skip

    def __init__(self, name: str) -> None:
        self.name = name
        self.key = LaneKey.parse(name)
        self.priority = 0  # Its class's.
        self.is_dirty = False

        # The backlog writes these.
        self.count = 0  # Unfinished rows, wherever they are.
        self.site_name = ""  # What they are counted under.
        self.disk_due = NEVER  # No row that is on disk only is due before this.
        self.newest_mail = 0.0  # When its newest mail may first be sent, as far as this process knows.
        self.loading = False
        self.searched = False  # The disk has no due row for a mailbox that the site has not refused.
        self.window: list[Batch] = []
        self.waiting: dict[int, Recipient] = {}
        self.busy: dict[int, bool] = {}  # True for a row that has a pending action.

        # The dispatcher writes these.
        self.state = LaneState.IDLE
        self.alarm: Alarm | None = None  # For its next row on disk.
        self.delivered_at = 0.0
        self.choices: tuple[Placement, ...] = ()  # Where it can go, best first. Empty until it is routed.
        self.routed_until = 0.0
        self.placement: Placement | None = None  # While it is READY: the choice that is open.
        self.waits: tuple[Wait, ...] = ()  # While it is WAITING: one for each choice.
        self.outages: tuple[Key, ...] = ()  # If all its hosts were down: these spare it a look-up meanwhile.

    @property
    def is_urgent(self) -> bool:
        return self.priority > 0

    def has_work(self, now: float) -> bool:
        return bool(self.window) or self.disk_due <= now or self.loading

    def move_to(self, state: LaneState) -> None:
        if state not in MOVES[self.state]:
            raise RuntimeError(f"a lane that is {self.state.value} cannot become {state.value}")
        self.state = state

"""A change to the queue: everything in it is committed together, or nothing is."""

from typing import NamedTuple

import msgspec

from relay.core.keys import Key
from relay.core.model import Action, Content, EventType, Message, Recipient, State
from relay.core.suppression.rules import Evidence
from relay.core.units import Rate


class Arrival(msgspec.Struct, gc=False):
    """A new message. The store writes its `accepted` events."""

    message: Message
    content: Content
    rows: list[Recipient]
    about: tuple[int, ...] = ()  # For a report: the rows that it tells of. It is queued only if they change.


class Pending(NamedTuple):
    """An action that is promised, and that the owner of the row's lane has yet to carry out."""

    id: int
    recipient: int
    action: Action


class Marked(NamedTuple):
    """An unfinished row that has been given a pending action."""

    id: int
    lane: str
    # The row's own, or those that earlier pending actions lead to, if this action applies to them.
    state: State
    reason: str


class Note(NamedTuple):
    kind: str
    name: str
    value: str | None  # JSON; None removes the note.
    expires: float


class StoredRecord(NamedTuple):
    """A user or a domain; see `relay.users.records`."""

    kind: str
    name: str
    version: int
    value: str  # JSON, or nothing if it was removed.


class Charge(msgspec.Struct):
    """The quotas that a new message must fit in."""

    name: str
    quotas: list[Rate]
    # The store fills in these.
    exceeded: Rate | None = None
    used: dict[int, dict[int, int]] = {}  # By a quota's period: the `used` of its `Allowance`.


class Capture(NamedTuple):
    time: float
    message: int
    sender: str
    recipients: list[str]
    raw: bytes


# Time, type, message id, recipient id, and JSON with whatever those two rows will not always say.
EventRow = tuple[float, str, int, int, str]


# A message's id and what was heard of it; or 0 and a digest of a provider's event.
NoticeKey = tuple[int, str]


class Notice(msgspec.Struct, gc=False):
    """Feedback after delivery. It takes effect only if the store has none of its keys yet."""

    keys: tuple[NoticeKey, ...]
    event: EventRow
    evidence: Evidence | None = None
    reached: str = ""  # The address whose count of bounces it clears.
    renews: bool = False  # A repeat counts too, if the entry that it made has been removed since.
    row: Recipient | None = None
    counts_as: str = ""  # For its user's `suspend_at`: "bounces", "complaints" or nothing.
    is_new: bool = False  # The store fills this in.


class Change(msgspec.Struct):
    """A row changes only if it is as it was when it was read; see `transitions.py`."""

    arrivals: list[Arrival] = []
    rows: list[Recipient] = []
    moved: dict[int, str] = {}  # By id: the lanes that some of those rows go to.
    events: list[EventRow] = []
    notes: list[Note] = []
    evidence: list[Evidence] = []
    reached: list[str] = []  # Addresses whose count of bounces a delivery clears.
    captures: list[Capture] = []
    requests: list[tuple[int, Action]] = []  # Rows to give a pending action.
    carried_out: list[Pending] = []
    resumed: list[Key] = []  # Blocks that an operator ended, for other relays to hear of.
    provider_ids: list[tuple[str, int]] = []  # What a provider will call a message, and the message.
    notices: list[Notice] = []  # With any, the store sets `events`, `evidence` and `reached` from them.
    records: list[StoredRecord] = []  # Their versions must follow on from the store's.

    # These are about the first arrival.
    charge: Charge | None = None
    idempotency_key: str = ""
    fingerprint: str = ""  # Of its content. A repeat must have the same.
    replace_keys: list[str] = []  # One for each of its rows.
    copy_of: list[Recipient] = []  # Failed rows that it resends.

    # The store fills in these.
    retried: bool = False  # A commit of it failed, or seemed to.
    left_out: bool = False  # It was over its quota, or its records were out of date. It is now empty.
    stale: list[Recipient] = []  # Rows that were left out, since they had changed or are another relay's.
    marked: list[Marked] = []
    duplicate_of: int = 0  # The key was known, or the rows were resent already, so nothing was written.
    key_reused: bool = False  # Then: the key came with other content before.

    @property
    def is_empty(self) -> bool:
        return not (self.rows or self.notes or self.events or self.requests or self.carried_out)

    def moves(self) -> list[tuple[Recipient, str]]:
        """Each row that changes its lane, with the new one."""
        return [(row, self.moved[row.id]) for row in self.rows if row.id in self.moved]

    def leave_out(self) -> None:
        """It is emptied, so that nothing that looks at a commit takes it to have been written."""
        self.left_out, self.charge, self.idempotency_key = True, None, ""
        self.arrivals, self.rows, self.events, self.notes, self.evidence = [], [], [], [], []
        self.records, self.notices, self.replace_keys, self.copy_of = [], [], [], []

    def add_event(
        self, kind: EventType, now: float, detail: dict[str, object], row: Recipient | None = None
    ) -> None:
        text = msgspec.json.encode({name: value for name, value in detail.items() if value != ""}).decode()
        self.events.append((now, kind.value, row.message.id if row else 0, row.id if row else 0, text))

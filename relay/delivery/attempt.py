"""What the scheduler hands to a session, and what it gets back."""

from typing import NamedTuple, Protocol

import msgspec

from relay.config.settings import Source
from relay.core.model import Content, Message, Outcome, Recipient, Stage
from relay.delivery.target import Target


class Attempt(msgspec.Struct, gc=False):
    """One message, for some of its recipients at one domain."""

    target: Target
    source: Source | None
    message: Message
    content: Content
    sender: str  # For MAIL FROM.
    author: str  # The domain of the From field, as the receiver will see it.
    international: bool  # An address in the envelope is not ASCII.
    messages_per_connection: int
    probe: bool  # It tests an outage, so it ignores what is remembered of failures.
    tries_other_hosts: bool


class Result(msgspec.Struct, gc=False):
    """Recipients with the same fate share an outcome. One that is about the destination may have none."""

    outcomes: list[tuple[Outcome, list[Recipient]]]
    site: str
    source: str = ""
    route: str = ""
    tls: str = ""  # Such as "TLSv1.3", or empty in clear.
    duration: float = 0.0  # Seconds since the attempt began.
    connected: bool = False  # A host was ready for MAIL.


class Stall(NamedTuple):
    """A session has waited for a host for a long time."""

    host: str
    stage: Stage  # MAIL stands for the whole envelope, and END for the body and its answer.
    since: float

    @property
    def is_connecting(self) -> bool:
        return self.stage not in (Stage.MAIL, Stage.END)


class Owner(Protocol):
    """What a session asks of whoever gave it an attempt."""

    def claim(self) -> list[Recipient]:
        """Called just before MAIL. Gives the recipients that are still to be sent, which may be none."""

    def may_go_on(self) -> bool:
        """Whether claimed recipients may be offered to one more host."""

    async def cleared(self) -> bool:
        """Awaited before each body. If it gives False, the transaction is dropped."""

    def take_next_attempt(self) -> bool:
        """Reserve waiting mail for this session to send next, if there is any. It is not yet claimed."""

    async def next_attempt(self) -> tuple[Attempt, list[Recipient]] | None:
        """That mail, if it can be made ready at once."""

    def drop_next_attempt(self) -> None: ...

    async def report(self, result: Result) -> None:
        """The fate of some recipients, while the others go on to another host."""

    def stall_changed(self) -> None: ...

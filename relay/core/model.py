"""Messages, recipients and what becomes of them. One vocabulary for code, schema, logs and docs."""

from enum import IntFlag, StrEnum
from typing import Any, Final, NamedTuple

import msgspec

NEVER: Final = 1e15  # A time that does not come.


class State(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    DELIVERED = "delivered"
    FAILED = "failed"
    CANCELLED = "cancelled"


MOVES: Final[dict[State, frozenset[State]]] = {
    State.QUEUED: frozenset(State),
    State.HELD: frozenset({State.QUEUED, State.HELD, State.FAILED, State.CANCELLED}),
    State.DELIVERED: frozenset(),
    State.FAILED: frozenset(),
    State.CANCELLED: frozenset(),
}


class Action(StrEnum):
    """What can be asked for a recipient, by an operator, its user or a newer message with its replace key."""

    RETRY = "retry"
    WAKE = "wake"  # The relay's own: it is due at once, but still waits for its destination's next probe.
    HOLD = "hold"
    RELEASE = "release"
    USER_HOLD = "user_hold"
    USER_RELEASE = "user_release"
    CANCEL = "cancel"
    USER_CANCEL = "user_cancel"
    REPLACE = "replace"


class Effect(NamedTuple):
    applies_to: frozenset[State]
    leaves: State
    reason: str = ""  # The row's, afterwards.


UNFINISHED: Final = frozenset({State.QUEUED, State.HELD})
BY_USER: Final = "user"  # The reason of a row that its own user has held or cancelled.
EFFECTS: Final = {
    Action.RETRY: Effect(frozenset({State.QUEUED}), State.QUEUED),
    Action.WAKE: Effect(frozenset({State.QUEUED}), State.QUEUED),
    Action.HOLD: Effect(frozenset({State.QUEUED}), State.HELD),
    Action.RELEASE: Effect(frozenset({State.HELD}), State.QUEUED),
    Action.USER_HOLD: Effect(frozenset({State.QUEUED}), State.HELD, BY_USER),
    Action.USER_RELEASE: Effect(frozenset({State.HELD}), State.QUEUED),
    Action.CANCEL: Effect(UNFINISHED, State.CANCELLED, "operator"),
    Action.USER_CANCEL: Effect(UNFINISHED, State.CANCELLED, BY_USER),
    Action.REPLACE: Effect(UNFINISHED, State.CANCELLED, "replaced"),
}
# A user can release only its own hold, and an operator's hold takes the place of a user's.
ENDS_USERS_HOLD: Final = (Action.USER_RELEASE, Action.HOLD)


def applies(action: Action, state: State, reason: str) -> bool:
    if state is State.HELD and action in ENDS_USERS_HOLD:
        return reason == BY_USER
    return state in EFFECTS[action].applies_to


class Cause(StrEnum):
    GREYLISTED = "greylisted"
    RATE_LIMITED = "rate_limited"
    REPUTATION = "reputation"
    MAILBOX_FULL = "mailbox_full"
    BAD_MAILBOX = "bad_mailbox"
    BAD_DOMAIN = "bad_domain"
    SENDER_AUTH = "sender_auth"
    CONTENT = "content"
    TOO_LARGE = "too_large"
    TLS = "tls"
    SERVER_ERROR = "server_error"
    OTHER = "other"
    ACCOUNT = "account"  # Only from a route's host.
    DNS = "dns"
    NETWORK = "network"
    LOCAL = "local"


NO_SUCH_ADDRESS: Final = (Cause.BAD_MAILBOX, Cause.BAD_DOMAIN)


class Scope(StrEnum):
    """Whom a refusal is about, and so who else would be refused."""

    RECIPIENT = "recipient"  # This mailbox, or this one message.
    TRANSACTION = "transaction"  # Too many recipients at once.
    CONNECTION = "connection"  # This connection only: used up, out of sequence, needs TLS.
    AUTHOR = "author"  # All mail with this From domain.
    SENDER = "sender"  # All mail from this sender's domain.
    DOMAIN = "domain"  # All mail to this recipient domain.
    HOSTS = "hosts"  # All mail for this exact set of hosts.
    SITE = "site"  # All our mail to this site or through this route.


class Stage(StrEnum):
    LOCAL = "local"
    DNS = "dns"
    CONNECT = "connect"  # And the greeting.
    EHLO = "ehlo"
    TLS = "tls"
    AUTH = "auth"
    MAIL = "mail"
    RCPT = "rcpt"
    DATA = "data"
    END = "end"  # The body and its final dot.


class Verdict(StrEnum):
    DELIVERED = "delivered"
    RETRY = "retry"  # On the class's schedule, or when the destination recovers.
    AGAIN = "again"  # At once, in another transaction; not an attempt.
    DOUBT = "doubt"  # A few more tries, then fail.
    FAIL = "fail"


class Reason(StrEnum):
    """Why a recipient ended failed."""

    REJECTED = "rejected"
    EXPIRED = "expired"
    ATTEMPTS = "attempts"
    SUPPRESSED = "suppressed"
    UNDELIVERABLE = "undeliverable"


class EventType(StrEnum):
    ACCEPTED = "accepted"
    DEFERRED = "deferred"
    DELAYED = "delayed"
    DELIVERED = "delivered"
    FAILED = "failed"
    CANCELLED = "cancelled"
    HELD = "held"
    RELEASED = "released"
    REFUSED = "refused"
    SUPPRESSED = "suppressed"
    BOUNCED = "bounced"
    COMPLAINED = "complained"
    UNSUBSCRIBED = "unsubscribed"
    CONFIRMED = "confirmed"  # A provider says that the recipient's own server took it.
    DESTINATION_PAUSED = "destination_paused"
    DESTINATION_RESUMED = "destination_resumed"
    USER_SUSPENDED = "user_suspended"
    USER_RESUMED = "user_resumed"


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """The result of one attempt for one recipient, with its evidence."""

    verdict: Verdict
    stage: Stage
    status: str  # RFC 3463.
    reply: str  # The server's reply with its code or, if `answered` is false, our own words.
    host: str = ""
    source: str = ""  # Our address, if [[sources]] chose it.
    cause: Cause | None = None
    scope: Scope = Scope.RECIPIENT
    wait: float | None = None  # Seconds that the reply asked for.
    answered: bool = False
    dsn_passed_on: bool = False  # The next hop took over the sender's NOTIFY request.


class Trait(IntFlag):
    """What a message's bytes need from a receiving host."""

    EIGHT_BIT_BODY = 1
    LONG_LINES = 2  # In the head or the body.


class Content(msgspec.Struct, gc=False):
    """A message's bytes. On the wire they are `head` (stuffed), an empty line, the body and a dot."""

    head: bytes  # The header fields, each ending in CRLF. Not dot-stuffed.
    body: bytes  # Dot-stuffed lines that each end in CRLF, or nothing. Empty if `path` is set.
    path: str = ""  # A file that holds the body instead, in the same form.
    body_size: int = 0
    traits: int = 0
    file_checksum: int = 0  # Of the file at `path`, once it is stored. Zero if it is not known.


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What few messages have."""

    metadata: dict[str, Any] | None = None
    send_at: float = 0.0
    envid: str = ""  # RFC 3461 §4.4, still in xtext.
    ret: str = ""  # RFC 3461 §4.3: "FULL", "HDRS" or nothing.
    is_report: bool = False  # A DSN that we wrote or, if it has a client, a stranger's mail that we pass on.
    is_copy: bool = False  # For `copy_to`. It counts as a report too: nobody is told if it fails.
    is_dead_letter: bool = False  # An undeliverable report on its way to the postmaster.
    author_checked: bool = False  # Its From domain is not its envelope's, and its user was allowed to use it.
    unsubscribe_link: bool = False  # Each recipient gets a copy of its own, with its own link.


NO_OPTIONS: Final = Options()


class Message(msgspec.Struct, gc=False):
    id: int  # Its recipients have this id and the `count - 1` that follow.
    count: int
    sender: str  # Empty for the null sender.
    mail_class: str
    created: float
    expires: float
    size: int
    message_id: str = ""
    subject: str = ""  # Decoded, cleaned and capped.
    client: str = ""
    user: str = ""
    tag: str = ""
    options: Options = NO_OPTIONS


class Recipient(msgspec.Struct, gc=False):
    """One row of the queue."""

    id: int
    message: Message
    address: str
    lane: str  # A LaneKey, as it is stored.
    due: float  # The next attempt; NEVER while held.
    deadline: float  # The delay notice, if one is still owed; else the message's expiry.
    notify: str = ""  # RFC 3461 §4.1, in upper case: "NEVER", "SUCCESS,FAILURE", ... or nothing.
    orcpt: str = ""  # RFC 3461 §4.2, as sent: "rfc822;" and xtext.
    state: State = State.QUEUED
    attempts: int = 0
    doubts: int = 0  # Attempts that ended in doubt.
    throttles: int = 0  # Attempts that met the site's trouble, and so did not advance the retry schedule.
    # The last outcome.
    cause: str = ""
    status: str = ""
    reply: str = ""
    host: str = ""  # Empty unless `reply` is about that host.
    source: str = ""
    reason: str = ""  # Once failed or cancelled, or while its user holds it.
    finished: float = 0.0
    version: int = 0  # How often the row had been changed when it was read.
    resent_as: int = 0  # The message that an operator made of this failed row.
    site: str = ""  # Of the last attempt.
    # How it was delivered.
    tls: str = ""
    duration: float = 0.0
    alias: str = ""  # The address that the client gave, if an alias made this one of it.

"""What each operation takes. The descriptions are also the API's reference and the commands' help."""

from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, field

from relay.core.model import Cause, EventType, State
from relay.core.suppression.rules import Listing


class Form(Enum):
    """Marks a field that `decoding` reads in a way of its own."""

    TEXT = auto()  # Content, which may be large.
    BASE64 = auto()  # Likewise.
    MAILBOXES = auto()  # As one string, they have commas between them.
    HEADERS = auto()
    SECRET = auto()  # It is kept out of the audit log.


def about(text: str) -> Meta:
    return Meta(description=text)


# In JSON this is a string. A long one is decoded to UTF-8 instead of to a str, which takes four bytes for
# every character as soon as it has one emoji. msgspec cannot be given the union.
if TYPE_CHECKING:
    LongText = str | bytes
else:
    LongText = str

Mailboxes = Annotated[tuple[str, ...], Form.MAILBOXES]
SomeText = Annotated[str, Meta(min_length=1, max_length=1000)]
Sought = Annotated[str, Meta(max_length=1000)]
PageSize = Annotated[int, Meta(ge=1, le=10_000), about("The most that one answer holds.")]
Cursor = Annotated[str, about("From the previous answer, to go on where it ended.")]
Wait = Annotated[
    str, about('If there is nothing yet, wait so long for it, like "10s". Five minutes at most.')
]
DestinationName = Annotated[str, about('A domain, a site as it is listed, a route\'s name, or "*".')]
SourceAddress = Annotated[str, about("An IP address from [[sources]].")]
Lasting = Annotated[
    str | None, about('How long it lasts, like "2h", or the date of its end. Default: until it is ended.')
]
AsUser = Annotated[str | None, about("Only this user's mail. A user's token implies it.")]
Order = Literal["oldest", "newest", "finished"]
Heard = Literal["bounced", "complained", "unsubscribed", "confirmed"]
WHYS: Final = (
    "held", "scheduled", "paused", "limited", "slowed", "warming", "absent", "route", "user", "domain", "key",
    "turn",
)  # fmt: skip
Owner = Annotated[str | None, about("Only if it is this user's. A user's token implies it.")]
GroupBy = Literal["reply", "domain", "client", "sender", "cause", "class", "state", "tag", "user", "why"]
ReportBy = Literal["hour", "day", "user", "sender_domain", "class", "tag", "site", "source", "cause"]
MOST_REPORT_ROWS: Final = 100_000


class Request(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Nothing(Request, frozen=True, kw_only=True):
    pass


# The queue.


class Filter(Request, frozen=True, kw_only=True):
    """Chooses recipients. All that is given must match."""

    queue_id: Annotated[tuple[str, ...], about("Any of these messages.")] = ()
    state: Annotated[tuple[State, ...], about("Any of these states.")] = ()
    domain: Annotated[str | None, about("The recipient's domain.")] = None
    cause: Annotated[Cause | None, about("The cause of the last refusal.")] = None
    reply: Annotated[SomeText | None, about("Text in the last reply.")] = None
    why: Annotated[str | None, about(f"Why it waits: a cause, or {', '.join(WHYS)}.")] = None
    feedback: Annotated[Heard | None, about("What was heard after its delivery, like bounced.")] = None
    recipient: Annotated[Sought | None, about("An address, or the alias that led to it; * is wild.")] = None
    sender: Annotated[Sought | None, about("The envelope sender; * is wild, and <> is the null sender.")] = (
        None
    )
    mail_class: Annotated[str | None, about("The message's class.")] = field(default=None, name="class")
    message_id: Annotated[str | None, about("The Message-ID, with or without its <>.")] = None
    subject: Annotated[SomeText | None, about("Text in the subject.")] = None
    tag: Annotated[str | None, about("The X-Relay-Tag.")] = None
    client: Annotated[str | None, about("The IP address that submitted it; * is wild.")] = None
    user: Annotated[str | None, about("The login that submitted it. A user's token implies it.")] = None
    older_than: Annotated[
        str | None, about("Accepted longer ago than this, like 2h, or before this date.")
    ] = None
    newer_than: Annotated[str | None, about("Accepted within this time, like 15m, or since this date.")] = (
        None
    )
    finished_within: Annotated[str | None, about("Delivered, failed or cancelled within this time.")] = None


class ListQueue(Filter, frozen=True, kw_only=True):
    order: Annotated[Order, about("Which come first: by acceptance, or the last that finished.")] = "oldest"
    total: Annotated[bool, about("Count all that match, which takes longer.")] = False
    limit: PageSize = 100
    cursor: Cursor = ""


class GroupQueue(Filter, frozen=True, kw_only=True):
    by: Annotated[GroupBy, about("What the recipients of a group have in common.")]
    limit: PageSize = 100


class ChangeQueue(Filter, frozen=True, kw_only=True):
    all: Annotated[bool, about("Needed when there is no filter.")] = False
    dry_run: Annotated[bool, about("Only count. The answer's cursor leaves out mail that comes later.")] = (
        False
    )
    breakdown: Annotated[bool, about("In a dry run, also count by class and by tag.")] = False
    limit: Annotated[int, Meta(ge=0), about("Stop after about so many, with a cursor. 0: do them all.")] = 0
    cursor: Cursor = ""


class ShowMessage(Request, frozen=True, kw_only=True):
    queue_id: str
    zone: Annotated[
        Sought, about("For the times in explanations, like Europe/Oslo. Default: the relay's.")
    ] = ""
    user: AsUser = None


class Drain(Request, frozen=True, kw_only=True):
    wait: Annotated[str, about("How long to wait for the queue to empty. Five minutes at most.")] = "0s"
    due: Annotated[bool, about("Wait only while this relay has mail that can go now.")] = False


# Destinations.


class ListDestinations(Request, frozen=True, kw_only=True):
    search: Annotated[str, about("Text in the name of the destination, or of one of its domains.")] = ""
    troubled: Annotated[bool, about("Only those that are down, paused, limited or slowed.")] = False
    limit: PageSize = 100
    cursor: Cursor = ""


class Pause(Request, frozen=True, kw_only=True):
    destination: DestinationName
    mail_class: Annotated[str | None, about("Only this class.")] = field(default=None, name="class")
    duration: Lasting = field(default=None, name="for")
    fallback: Annotated[bool, about("With false, its mail waits even if it has a fallback route.")] = True
    dry_run: Annotated[bool, about("Only say what it would do.")] = False


class Limit(Request, frozen=True, kw_only=True):
    destination: DestinationName
    rate: Annotated[str, about('Like "10/s" or "500/h".')]
    duration: Lasting = field(default=None, name="for")
    dry_run: Annotated[bool, about("Only say what it would do.")] = False


class _Ending(Request, frozen=True, kw_only=True):
    id: Annotated[str | None, about("End only the restraint with this id.")] = None
    mail_class: Annotated[str | None, about("End only this class's pause.")] = field(
        default=None, name="class"
    )
    only: Annotated[Literal["paused", "limited", "down", "slowed"] | None, about("End only this kind.")] = (
        None
    )


class Resume(_Ending, frozen=True, kw_only=True):
    destination: DestinationName


# Source addresses.


class ListSources(Request, frozen=True, kw_only=True):
    source: Annotated[str, about("Only this address.")] = ""
    search: Annotated[str, about("Only the sites with this text in their names.")] = ""
    limit: Annotated[int, Meta(ge=0, le=10_000), about("The most sites to show for each address.")] = 20


class PauseSource(Request, frozen=True, kw_only=True):
    source: SourceAddress
    mail_class: Annotated[str | None, about("Only this class.")] = field(default=None, name="class")
    duration: Lasting = field(default=None, name="for")


class LimitSource(Request, frozen=True, kw_only=True):
    source: SourceAddress
    rate: Annotated[str, about('To all destinations together, like "10/s" or "500/h".')]
    duration: Lasting = field(default=None, name="for")


class ResumeSource(_Ending, frozen=True, kw_only=True):
    source: SourceAddress


# Suppressions.


class ListSuppressions(Request, frozen=True, kw_only=True):
    search: Annotated[Sought, about("Text in the address.")] = ""
    user: Annotated[
        str | None, about("Only the opt-outs from this user's own domains. Its token implies it.")
    ] = None
    limit: PageSize = 100
    cursor: Cursor = ""


class NewSuppression(Request, frozen=True, kw_only=True, gc=False):
    address: Annotated[str, about("An address, or *@ and a domain.")]
    reason: Annotated[Listing, about("Decides which mail it stops; `manual` stops all.")] = Listing.MANUAL
    expires: Annotated[str | None, about('A date, or a duration like "30d". Default: never.')] = None
    sender_domain: Annotated[
        str, about("For a complaint or an unsubscribe: stop only this domain's mail.")
    ] = ""
    detail: Annotated[str, about("A note.")] = ""
    created: Annotated[str | None, about("When it was first listed. Default: now.")] = None


class AddSuppressions(Request, frozen=True, kw_only=True):
    entries: Annotated[list[NewSuppression], Meta(min_length=1, max_length=10_000)]


class RemoveSuppression(Request, frozen=True, kw_only=True):
    address: str
    reason: Annotated[Listing | None, about("Only its entries with this reason. Default: all.")] = None
    sender_domain: Annotated[str | None, about("Only the entry for this sender; empty: for all senders.")] = (
        None
    )


class ImportSuppressions(Request, frozen=True, kw_only=True):
    csv: Annotated[LongText, Form.TEXT, about("The file's text.")]
    reason: Annotated[Listing | None, about("For lines that do not give their own. Default: manual.")] = None


# Users and domains.


class ListUsers(Request, frozen=True, kw_only=True):
    search: Annotated[str, about("Text in the name.")] = ""
    suspended: Annotated[bool, about("Only those that are suspended.")] = False
    limit: PageSize = 100
    cursor: Cursor = ""


class NameUser(Request, frozen=True, kw_only=True):
    name: str


class ShowUser(NameUser, frozen=True, kw_only=True):
    user: Annotated[str | None, about("A user's token implies it, and shows only that user.")] = None


class PutUser(NameUser, frozen=True, kw_only=True):
    """These replace all the user's settings."""

    sender_domains: Annotated[
        tuple[str, ...],
        Meta(max_length=1000),
        about("Patterns for domains to send as, beside its registered ones."),
    ] = ()
    mail_class: Annotated[str | None, about("The class of its mail.")] = field(default=None, name="class")
    classes: Annotated[
        tuple[str, ...], Meta(max_length=100), about("Those that it may have. Default: any.")
    ] = ()
    rate: Annotated[
        tuple[str, ...], Meta(max_length=10), about('Like "1000/h", which counts recipients.')
    ] = ()
    suspend_at: Annotated[dict[str, float] | None, about("Shares of `bounces` and of `complaints`.")] = None


class SuspendUser(NameUser, frozen=True, kw_only=True):
    reason: Annotated[str, Meta(max_length=300), about("The user can see it.")] = ""


class AddToken(NameUser, frozen=True, kw_only=True):
    label: Annotated[str, Meta(max_length=100), about("What it is for.")] = ""


class RemoveToken(NameUser, frozen=True, kw_only=True):
    id: str


class PutWebhook(NameUser, frozen=True, kw_only=True):
    url: Annotated[str, Meta(max_length=2000)]
    secret: Annotated[
        str, Meta(max_length=200), Form.SECRET, about("Default: the one it has, or a new one.")
    ] = ""
    events: Annotated[tuple[EventType, ...], Meta(max_length=100), about("Default: all.")] = ()


class ListDomains(Request, frozen=True, kw_only=True):
    search: Annotated[str, about("Text in the name.")] = ""
    user: Owner = None
    unverified: Annotated[bool, about("Only those whose key is not published.")] = False
    limit: PageSize = 100
    cursor: Cursor = ""


class NameDomain(Request, frozen=True, kw_only=True):
    domain: str
    user: Owner = None


class PutDomain(Request, frozen=True, kw_only=True):
    """What is left out stays as it is."""

    domain: str
    user: Annotated[str | None, about("Whose it is. Default: the operator's own.")] = None
    return_path: Annotated[str | None, about("A subdomain for its return paths; empty for none.")] = None


class Rekey(Request, frozen=True, kw_only=True):
    old_key: Annotated[str, Meta(pattern=r"[^\r\n]"), Form.SECRET, about("What store.key was before.")]


class ListAudit(Request, frozen=True, kw_only=True):
    search: Annotated[str, about("Text anywhere in the entry.")] = ""
    limit: PageSize = 100
    cursor: Cursor = ""


# Events and mail.


class ListEvents(Request, frozen=True, kw_only=True):
    after: Annotated[str, about("An event's id, or the previous answer's cursor.")] = ""
    since: Annotated[str | None, about('Without `after`: start so long ago, like "1h".')] = None
    last: Annotated[
        Annotated[int, Meta(ge=0, le=10**9)] | None, about("Without `after`: start so many from the end.")
    ] = None
    type: Annotated[tuple[EventType, ...], about("Any of these types.")] = ()
    queue_id: Annotated[str | None, about("Only this message's.")] = None
    user: AsUser = None
    limit: PageSize = 1000
    wait: Wait = "0s"


class AskReport(Request, frozen=True, kw_only=True):
    since: Annotated[str, about('So long ago, like "30d", or a date or time, by default in UTC.')] = "30d"
    until: Annotated[str | None, about("Likewise, and not included. Default: now.")] = None
    by: Annotated[tuple[ReportBy, ...], about("What the mail of a row has in common.")] = ()
    user: AsUser = None
    sender_domain: Annotated[str | None, about("Only mail from this domain.")] = None
    mail_class: Annotated[str | None, about("Only this class.")] = field(default=None, name="class")
    tag: Annotated[str | None, about("Only mail with this tag.")] = None
    site: Annotated[str | None, about("Only this site.")] = None
    source: Annotated[str | None, about("Only mail from this address of ours.")] = None
    cause: Annotated[Cause | None, about("Only refusals with this cause.")] = None
    limit: Annotated[int, Meta(ge=1, le=MOST_REPORT_ROWS), about("The most rows to give.")] = MOST_REPORT_ROWS
    format: Annotated[Literal["json", "csv"], about("CSV has only the rows.")] = "json"


class Attachment(Request, frozen=True, kw_only=True):
    filename: str = ""
    content: Annotated[bytes, Form.BASE64, about("In base64.")]
    content_type: str = "application/octet-stream"
    content_id: Annotated[str | None, about('Makes it an inline part, for "cid:" in the HTML.')] = None


class Submission(Request, frozen=True, kw_only=True):
    sender: Annotated[str, about("An address, or `Name <address>`.")] = field(name="from")
    to: Mailboxes = ()
    cc: Mailboxes = ()
    bcc: Mailboxes = ()
    reply_to: Mailboxes = ()
    subject: str = ""
    text: Annotated[LongText | None, Form.TEXT] = None
    html: Annotated[LongText | None, Form.TEXT] = None
    headers: Annotated[dict[str, str | None], Form.HEADERS] = {}
    attachments: Annotated[tuple[Attachment, ...], Meta(max_length=10_000)] = ()
    raw: Annotated[
        bytes | None, Form.BASE64, about("A whole message in base64. `from` and `to` are its envelope.")
    ] = None
    mail_class: Annotated[str | None, about("As X-Relay-Class.")] = field(default=None, name="class")
    lifetime: Annotated[str | None, about("As X-Relay-Lifetime.")] = None
    send_at: Annotated[str | None, about("As X-Relay-Send-At.")] = None
    idempotency_key: Annotated[str | None, about("Or give the header Idempotency-Key.")] = None
    replace_key: Annotated[str | None, about("As X-Relay-Replace-Key.")] = None
    tag: Annotated[str | None, about("As X-Relay-Tag.")] = None
    metadata: Annotated[dict[str, Any] | None, about("Comes back in every event.")] = None
    user: Annotated[str | None, about("Submit as this user. A user's token implies it.")] = None


class Feedback(Request, frozen=True, kw_only=True):
    recipient: str
    type: Literal["bounced", "complained"]
    status: Annotated[
        str, Meta(pattern=r"^([45]\.[0-9]{1,3}\.[0-9]{1,3})?$"), about("Of a bounce, like 5.1.1.")
    ] = ""
    reply: Annotated[str, about("What the receiving server said.")] = ""
    queue_id: str | None = None
    message_id: str | None = None


class ListCaptured(Request, frozen=True, kw_only=True):
    to: Annotated[Sought, about("A recipient's whole address, or a part such as `ana@`; * is wild.")] = ""
    subject: Annotated[Sought, about("Text in the subject.")] = ""
    search: Annotated[Sought, about("Text in the subject, the sender or a recipient.")] = ""
    bodies: Annotated[bool, about("With false, only the envelope, the subject and the size.")] = True
    after: Annotated[str, about("Only mail caught after the one with this id.")] = ""
    before: Annotated[str, about("Only mail caught before the one with this id.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000), about("So many of the newest.")] = 50
    wait: Wait = "0s"


class ShowCaptured(Request, frozen=True, kw_only=True):
    id: str


class GetAttachment(ShowCaptured, frozen=True, kw_only=True):
    index: Annotated[int, Meta(ge=0), about("Its place in `attachments`, from 0.")]


class MoveClock(Request, frozen=True, kw_only=True):
    advance: Annotated[str, about('Like "1h".')]

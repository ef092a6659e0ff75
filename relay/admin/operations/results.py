"""What each operation gives. Times are RFC 3339 in UTC; a `cursor` is null on the last page."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from relay.core.model import NEVER, State
from relay.core.units import format_time
from relay.store.events import Event

WaitsFor = Literal[
    "sending",
    "paused",
    "down",
    "limited",
    "slowed",
    "connection",
    "warming",
    "absent",
    "route",
    "user",
    "domain",
    "key",
    "suppressed",
]


def time_or_none(when: float) -> str | None:
    return format_time(when) if 0 < when < NEVER else None


class Refusal(Struct):
    recipient: str
    status: str
    reply: str


class Failure(Struct, omit_defaults=True):
    error: str
    refused: list[Refusal] = []


# The queue.


class MessageFacts(Struct, kw_only=True, gc=False):
    """What all the recipients of a message share."""

    queue_id: str
    message_id: str
    sender: str
    subject: str
    mail_class: str = field(name="class")
    tag: str
    client: str
    user: str
    size: int
    created: str
    send_at: str | None
    expires: str


class Row(MessageFacts, kw_only=True, gc=False):
    """One recipient of one message. `alias` is the address that the application gave, if it was another."""

    recipient: str
    alias: str
    state: State
    attempts: int
    next_attempt: str | None
    cause: str
    reply: str
    status: str
    host: str
    reason: str
    finished: str | None
    waits_for: WaitsFor | None
    can_retry: bool
    can_resend: bool
    resent_as: str | None
    bounce: str  # What a bounce after its delivery said.
    feedback: list[str] = []  # What was heard after delivery: the types of those events, in order.


class ExplainedRow(Row, kw_only=True, gc=False):
    explanation: str = ""


class Rows(Struct):
    """`refused` has the newest mail that never entered the queue, in a search by address for failed mail."""

    recipients: list[Row]
    cursor: str | None
    now: str
    total: int | None = None
    refused: list[Event] = []


class Group(Struct):
    value: str
    recipients: int


class Groups(Struct):
    """Largest first. `total` and `group_count` include those past the limit."""

    groups: list[Group]
    total: int
    group_count: int


class Story(MessageFacts, kw_only=True):
    """A message, what became of each recipient, and all that happened on the way."""

    metadata: dict[str, Any] | None
    recipients: list[ExplainedRow]
    events: list[Event]
    now: str


class Skipped(Struct):
    queue_id: str
    recipient: str
    why: str


class Resent(Struct):
    queue_id: str
    original: str
    recipients: int


class StillWaiting(Struct):
    why: str
    because: str  # The same in words.
    recipients: int


class Breakdown(Struct):
    """What a change would touch. A resend skips those `without_content` and repeats `resent_before`."""

    classes: Groups
    tags: Groups
    without_content: int = 0
    resent_before: int = 0


class Changed(Struct):
    """Counts of recipients. Those `in_flight` get their outcome first, then the action if it applies.

    Those `pending` are with a relay that has not answered. The action precedes their next attempt.
    `still_waiting` counts, by why, those that a retry or a release does not send now.
    """

    matched: int = 0
    changed: int = 0
    in_flight: int = 0
    pending: int = 0
    still_waiting: list[StillWaiting] = []
    breakdown: Breakdown | None = None
    skipped: list[Skipped] = []
    resent: list[Resent] = []
    cursor: str | None = None

    def note_still_waiting(self, more: list[StillWaiting]) -> None:
        for one in more:
            if known := next((old for old in self.still_waiting if old.why == one.why), None):
                known.recipients += one.recipients
            else:
                self.still_waiting.append(one)


class Draining(Struct):
    draining: bool
    queued: int
    held: int
    sending: bool | UnsetType = UNSET  # Given with `due`: some of it can still go now.


# Destinations.


class Restraint(Struct, kw_only=True):
    """One thing that holds a destination's mail back. While it is `down`, `until` is the next probe.

    `domain`, `sender_domain`, `user` and `source` are given if it holds back only that part of the mail.
    For `stalled`, `reply` says what a slow connection is waiting for. A pause has a `fallback` if its mail
    goes that way meanwhile. Those with an `id` can be resumed.
    """

    id: str = ""
    kind: Literal["paused", "down", "limited", "over_quota", "warming", "slowed", "stalled"]
    mail_class: str = field(default="", name="class")
    domain: str = ""
    sender_domain: str = ""
    user: str = ""
    source: str = ""
    rate: str = ""
    since: str | None = None
    until: str | None = None
    cause: str = ""
    reply: str = ""
    replied: str | None = None
    fallback: str = ""


class Quota(Struct):
    rate: str
    used: int


class PausedElsewhere(Struct):
    """So many of a site's recipients wait for a pause that has another destination's name."""

    destination: str
    mail_class: str = field(name="class")
    recipients: int


class HeldSender(Struct):
    """A suspended user, or a domain whose mail waits for its DNS record or its key."""

    kind: Literal["user", "domain", "key"]
    name: str
    why: str
    queued: int


class Destination(Struct, kw_only=True):
    """`state` is the kind of its first restraint.

    Without one it is `paused` if it has `paused_elsewhere`, `senders_held` if all of its mail waits for
    `held_senders`, and otherwise `ok`. Those are the few with the most mail here.
    With `overlaps`, it is listed for its restraints, and the sites that its mail goes to count that too.
    """

    destination: str
    state: str
    queued: int
    classes: dict[str, int]
    overlaps: bool
    paused_elsewhere: list[PausedElsewhere]
    held_senders: list[HeldSender]
    domains: list[str]
    connections: int
    most_connections: int | None
    learned_rate: float | None
    quotas: list[Quota]
    reply: str
    restraints: list[Restraint]


class Destinations(Struct):
    destinations: list[Destination]
    total: int
    cursor: str | None
    now: str


class Overridden(Struct):
    """`queued` counts the recipients that it applies to now. They go by `fallback`, if one is named.

    `replaces` is the earlier pause of the same mail, or the earlier limit, whose place it takes.
    """

    destination: str
    until: str | None
    queued: int
    fallback: str
    replaces: Restraint | None


class Lifted(Restraint, kw_only=True):
    destination: str


class Resumed(Struct):
    destination: str
    ended: int
    lifted: list[Lifted]
    remaining: list[str]


# Source addresses.


class SourceAtSite(Struct, kw_only=True):
    """`step` counts from 1. It and `allowance` are null if the address is warm here, or has no warm-up.

    `used` recipients count against the day that lasts until `day_ends`. `objection` is that day's first.
    """

    site: str
    step: int | None
    allowance: int | None
    used: int
    day_ends: str | None
    objection: str
    restraints: list[Restraint]


class Source(Struct, kw_only=True):
    """`state` is `paused`, `absent` (no relay has the address), `limited`, `troubled`, `warming` or `ok`.

    `routes` are those that name it. `restraints` are an operator's. `sites` are the first few of
    `total_sites`: those with trouble, and then those that it has sent the most today.
    """

    source: str
    hostname: str
    weight: int
    state: str
    routes: list[str]
    warm_up: list[int]
    restraints: list[Restraint]
    sites: list[SourceAtSite]
    total_sites: int
    troubled_sites: int


class Sources(Struct):
    sources: list[Source]
    now: str


class SourceOverridden(Struct):
    """`queued` recipients have no other address to go from, and now wait for this one."""

    source: str
    until: str | None
    queued: int


class SourceResumed(Struct):
    source: str
    ended: int
    lifted: list[Lifted]
    remaining: list[Restraint]


# Status.


class Recent(Struct):
    """Recipients, over the last `seconds`: an hour, or less on a busy relay."""

    seconds: float
    accepted: int
    delivered: int
    deferred: int
    failed: int


class WebhookState(Struct):
    url: str
    events_behind: int
    seconds_behind: float
    error: str


class RefusedClient(Struct):
    """`who` is a user that is over its rate, or the address of a client that may not relay."""

    reason: str
    who: str
    refusals: int
    last: str


class Status(Struct, kw_only=True):
    """`destinations` are the first few of the `troubled` ones. `only_to` is null while it is off.

    `sources` are those of our addresses that are paused, limited or absent.
    """

    running: bool
    hostname: str
    now: str
    started: str | None
    smtp: list[str]
    http: str | None
    dev: bool
    draining: bool
    problems: list[str]
    only_to: list[str] | None
    turned_away: list[RefusedClient]
    held_senders: list[HeldSender]
    key_faults: list[str]
    queued: int
    held: int
    oldest: str | None
    recent: Recent
    inbound_connections: int
    outbound_connections: int
    troubled: int
    destinations: list[Destination]
    sources: list[Source]
    webhooks: list[WebhookState]


class Health(Struct):
    healthy: bool
    problems: list[str]


# Suppressions.


class Suppression(Struct, gc=False):
    address: str
    reason: str
    expires: str | None
    created: str | None
    sender_domain: str
    detail: str


class Suppressions(Struct):
    """While `enabled` is false, no entry stops any mail."""

    suppressions: list[Suppression]
    cursor: str | None
    enabled: bool
    now: str


class Count(Struct, omit_defaults=True):
    count: int
    listed_for_longer: int = 0  # Of those added, so many already had an entry that outlasts the new one.
    already_listed: int = 0  # And so many had one that lasts as long or longer, or were given twice.
    expires: str | None = None  # The end of the first that was added.
    still_listed_as: str = ""  # After a removal: the entry of the whole domain, if there is one.
    still_listed_for: list[str] = []  # And the reasons of the address's own entries that are left.


class BadLine(Struct):
    line: int
    problem: str


class Imported(Struct):
    imported: int
    bad_lines: list[BadLine]  # The API gives the first 10,000.
    left_out: int = 0  # How many there were in all.
    already_listed: int = 0  # Lines that repeat an entry, or an earlier line. They are not in `imported`.


# Users and domains.


class Token(Struct):
    id: str
    label: str
    created: str


class NewToken(Struct):
    """The token is shown only this once. It is a bearer token and an SMTP password."""

    id: str
    token: str


class Suspension(Struct):
    since: str
    reason: str


class Webhook(Struct):
    """`url` is without its login, path and query. `error` is why the last POST failed."""

    url: str
    events: list[str]
    error: str


class NewWebhook(Struct):
    """`secret` is null if the webhook keeps the one that it had."""

    url: str
    events: list[str]
    secret: str | None


class User(Struct, kw_only=True):
    """`sender_domains` is null for a user in the settings file that may send as any domain."""

    name: str
    in_file: bool
    created: str | None
    domains: list[str]
    sender_domains: list[str] | None
    mail_class: str | None = field(name="class")
    classes: list[str]
    rate: list[str]
    quotas: list[Quota]
    suspend_at: dict[str, float] | None
    suspended: bool
    suspension: Suspension | None
    tokens: list[Token]
    webhook: Webhook | None


class Users(Struct):
    users: list[User]
    total: int
    cursor: str | None


class UserRemoved(Struct):
    """`cancelled` counts the recipients that were still waiting."""

    name: str
    domains: list[str]
    cancelled: int


class DnsRecord(Struct):
    """`needed_until` is set for a replaced key. Only the answer to `verify` has a `problem`."""

    name: str
    type: Literal["TXT", "CNAME"]
    value: str
    purpose: Literal["dkim", "spf", "dmarc", "return_path"]
    published: bool
    needed_until: str | None
    problem: str


class Domain(Struct, kw_only=True):
    """While it is `rotating`, a new key awaits its record. `key_error` is why its key cannot be used."""

    domain: str
    user: str | None
    verified: bool
    rotating: bool
    key_error: str
    return_path: str | None
    created: str
    records: list[DnsRecord]


class Domains(Struct):
    domains: list[Domain]
    total: int
    cursor: str | None


class DomainRemoved(Struct):
    domain: str


class Rekeyed(Struct):
    """Counts of domains and webhooks. Those that are `unreadable` were encrypted with yet another key."""

    changed: int
    unreadable: int


class AuditEntry(Struct, kw_only=True):
    """`by` is "admin" or "user NAME". `status` is HTTP's, and null if the operation has not ended."""

    id: str
    time: str
    by: str
    via: str
    client: str
    operation: str
    request: dict[str, Any]
    status: int | None = None


class Audit(Struct):
    """Newest first."""

    entries: list[AuditEntry]
    cursor: str | None


# Events and mail.


class Events(Struct):
    """Pass `cursor` as `after` to read on. With `more`, there is no need to wait before that."""

    events: list[Event]
    cursor: str
    more: bool


class Submitted(Struct):
    queue_id: str
    refused: list[Refusal]


class Noted(Struct):
    """`queue_id` is null if the feedback named no message that is still known."""

    queue_id: str | None


class File(Struct):
    """Over HTTP, the answer is the content itself."""

    filename: str
    content_type: str
    content: bytes


class CapturedAttachment(Struct):
    filename: str
    content_type: str
    size: int
    content_id: str


class CapturedAddresses(Struct):
    """As the header has them. `bcc` has the recipients that neither `to` nor `cc` names."""

    author: str = field(name="from")
    to: str
    cc: str
    bcc: str
    reply_to: str


class CapturedMail(Struct, kw_only=True, omit_defaults=True):
    """`from` and `to` are the envelope, and `raw` is the whole message in base64.

    A list without bodies has only the fields down to `size`.
    """

    id: str
    time: str
    queue_id: str | None
    sender: str = field(name="from")
    to: list[str]
    subject: str
    size: int
    addresses: CapturedAddresses | None = None
    text: str | None = None
    html: str | None = None
    links: list[str] | None = None
    attachments: list[CapturedAttachment] | None = None
    raw: bytes | None = None


class Captured(Struct):
    """Oldest first."""

    messages: list[CapturedMail]


class Now(Struct):
    now: str


# Reports.


class ReportRow(Struct, kw_only=True, gc=False):
    """It has only the fields that were grouped by. `deferred` counts attempts, and the rest recipients."""

    hour: str | UnsetType = UNSET  # Only a date, where that day's hours have been merged.
    day: str | UnsetType = UNSET
    user: str | UnsetType = UNSET
    sender_domain: str | UnsetType = UNSET
    mail_class: str | UnsetType = field(default=UNSET, name="class")
    tag: str | UnsetType = UNSET
    site: str | UnsetType = UNSET
    source: str | UnsetType = UNSET
    cause: str | UnsetType = UNSET
    accepted: int
    delivered: int
    deferred: int
    failed: int
    cancelled: int
    bounced: int
    complained: int
    unsubscribed: int
    bounce_rate: float | None
    complaint_rate: float | None
    p50_seconds: float | None
    p95_seconds: float | None


class Report(Struct):
    now: str
    since: str  # What was asked for, widened to whole hours or days.
    until: str
    time_zone: str
    by: list[str]
    rows: list[ReportRow]
    row_count: int  # More than there are `rows`, if `limit` left some out.
    total: ReportRow
    limits: dict[str, float]  # The rates at which the large providers object.
    caveat: str  # Why the figures may be too low, if they may.

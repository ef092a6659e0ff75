"""Every setting, with its type, default and help. The example file and the manual are made from this."""

import socket
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from relay.config.tables import Table, doc
from relay.config.values import (
    Address,
    Domain,
    Duration,
    DurationOrOff,
    Host,
    HostOrOff,
    IPAddress,
    MailHost,
    MailPatterns,
    NameServer,
    Networks,
    Patterns,
    Rates,
    Secret,
    Size,
    WarmUp,
)
from relay.core.ids import MOST_RECIPIENTS
from relay.core.model import Cause, EventType, Scope


def durations(text: str) -> tuple[Duration, ...]:
    return tuple(map(Duration.read, text.split()))


Positive = Annotated[int, Meta(ge=1, le=10**12)]
Steps = Annotated[tuple[Duration, ...], Meta(min_length=1)]
TlsLevel = Literal["off", "opportunistic", "required", "verified"]


class Listener(Table, frozen=True, kw_only=True):
    """Where SMTP clients connect. Repeat the table for several."""

    address: Annotated[Host, doc("Address and port. Port 0 takes a free one.")] = Host.read("127.0.0.1:2525")
    trusted_networks: Annotated[Networks, doc("Clients that may relay without a login.")] = Networks(
        ["127.0.0.0/8", "::1/128"]
    )
    tls: Annotated[
        Literal["off", "starttls", "implicit"], doc('"off", "starttls" or "implicit".', "starttls")
    ] = "off"
    certificate: Annotated[Path | None, doc("PEM certificate chain, for TLS.", "relay.pem")] = None
    key: Annotated[Path | None, doc("PEM private key. Default: in the certificate's file.", "relay.key")] = (
        None
    )
    legacy_tls: Annotated[bool, doc("Also take TLS 1.0, TLS 1.1 and weak keys, for old printers.")] = False
    mail_class: Annotated[str, doc("The class of mail that names none.")] = field(
        default="default", name="class"
    )
    proxy_from: Annotated[Networks, doc("Balancers that must send a PROXY header, and are believed.")] = (
        Networks()
    )
    auth_without_tls: Annotated[bool, doc("Offer AUTH in the clear, to trusted_networks only.")] = False
    on_bad_recipient: Annotated[
        Literal["refuse", "accept"],
        doc('"accept" answers 250 and then reports a failure, for clients that give up at a 550.'),
    ] = "refuse"


Share = Annotated[float, Meta(gt=0, le=1)]


class SuspendAt(Table, frozen=True, kw_only=True):
    """Suspend the user at these shares of its last day's recipients, once there are 200. Default: never."""

    bounces: Annotated[Share | None, doc("Mailboxes and domains that do not exist.", 0.1)] = None
    complaints: Annotated[Share | None, doc("Complaints of spam.", 0.005)] = None


class User(Table, frozen=True, kw_only=True):
    """A login for SMTP AUTH or the HTTP API."""

    password_hash: Annotated[Secret | None, doc("From `relay hash-password`.")] = None
    token: Annotated[Secret | None, doc("HTTP: submits as this user, reads only this user's mail.")] = None
    sender_domains: Annotated[
        MailPatterns | None,
        doc(
            "For the envelope sender, and for From unless a route rewrites it. Default: any.", ["example.com"]
        ),
    ] = None
    mail_class: Annotated[str | None, doc("The class of its mail.", "transactional")] = field(
        default=None, name="class"
    )
    classes: Annotated[
        tuple[str, ...], doc("The classes that it may have. Default: any.", ["transactional"])
    ] = ()
    rate: Annotated[
        Rates, doc("Messages a second or minute, recipients an hour or day; past that, 4xx.", "1000/h")
    ] = Rates()
    suspend_at: SuspendAt | None = None

    def may_send_as(self, domain: str) -> bool:
        return self.sender_domains is None or domain in self.sender_domains


class Rule(Table, frozen=True, kw_only=True):
    """Sets the class for clients that cannot set a header. All that is given must match; the first wins."""

    subject: Annotated[Patterns | None, doc("Patterns for the decoded subject.", "*reset*")] = None
    sender: Annotated[MailPatterns | None, doc("Patterns for the envelope sender.", "alerts@*")] = None
    networks: Annotated[Networks | None, doc("The client's address.", ["10.1.0.0/16"])] = None
    users: Annotated[Patterns | None, doc("The logged-in user.", ["billing"])] = None
    headers: Annotated[dict[str, Patterns], doc("Patterns by header name.", {"Precedence": "bulk"})] = field(
        default_factory=dict
    )
    mail_class: Annotated[str, doc("The class to give.", "urgent")] = field(name="class")


class Limits(Table, frozen=True, kw_only=True):
    """What clients may bring."""

    message_size: Annotated[Size, doc("The largest message.")] = Size.read("50MB")
    recipients: Annotated[int, Meta(ge=1, le=MOST_RECIPIENTS), doc("Recipients of one message.")] = 1000
    connections: Annotated[Positive, doc("Inbound connections, in all.")] = 1000
    connections_per_client: Annotated[Positive, doc("From one address outside trusted_networks.")] = 100
    header_size: Annotated[Size, doc("All of a message's header fields together.")] = Size.read("500KB")
    header_count: Annotated[Positive, doc("Header fields of one message.")] = 2000
    hops: Annotated[Positive, doc("Received fields; a message with more is looping.")] = 50
    idle: Annotated[Duration, doc("How long a client may take over a command, or stay silent.")] = Duration(
        300
    )
    data_time: Annotated[Duration, doc("How long one message may take to arrive.")] = Duration(3600)
    min_free_disk: Annotated[Size, doc("Below this, new mail gets 452 while the queue drains.")] = Size.read(
        "256MB"
    )


class Dns(Table, frozen=True, kw_only=True):
    """How names are looked up."""

    servers: Annotated[
        tuple[NameServer, ...], doc("Recursive name servers. Default: the system's.", ["127.0.0.1:5353"])
    ] = ()
    trust_ad: Annotated[bool, doc("The resolver validates DNSSEC, so DANE applies.")] = False
    timeout: Annotated[Duration, doc("For one look-up, over all servers and tries.")] = Duration(15)


class Timeouts(Table, frozen=True, kw_only=True):
    """How long a receiving host may take. The defaults follow RFC 5321 §4.5.3.2."""

    connect: Annotated[Duration, doc("To open the connection, and for a TLS handshake.")] = Duration(30)
    greeting: Annotated[Duration, doc("For its 220.")] = Duration(300)
    command: Annotated[Duration, doc("To answer EHLO, STARTTLS, AUTH, MAIL or RCPT.")] = Duration(300)
    data_start: Annotated[Duration, doc("To answer DATA.")] = Duration(120)
    data_block: Annotated[Duration, doc("To take each block of the body.")] = Duration(180)
    data_end: Annotated[Duration, doc("To answer the final dot.")] = Duration(600)
    idle: Annotated[Duration, doc("How long we keep an unused connection for more mail.")] = Duration(5)


class Delivery(Table, frozen=True, kw_only=True):
    """Outbound mail in general."""

    port: Annotated[int, Meta(ge=1, le=65535), doc("The port of MX hosts.")] = 25
    connections: Annotated[Positive, doc("Outbound connections, in all.")] = 500
    allow_networks: Annotated[
        Networks, doc("MX addresses on loopback or link-local are refused unless listed.", ["127.0.0.0/8"])
    ] = Networks()
    ca_file: Annotated[Path | None, doc("Trusted roots. Default: the system's.", "ca.pem")] = None
    mta_sts: Annotated[bool, doc("Follow the MTA-STS policies that domains publish.")] = True
    doubt: Annotated[tuple[Duration, ...], doc("Waits, ±25%, before believing a doubtful refusal.")] = (
        durations("1m 5m 15m 1h")
    )
    only_to: Annotated[
        MailPatterns | None, doc("For staging: no other address is ever sent anything.", ["*@example.com"])
    ] = None
    others: Annotated[
        Literal["capture", "refuse"], doc('For mail outside only_to: "capture" or "refuse".')
    ] = "capture"
    timeouts: Timeouts = Timeouts()


class Source(Table, frozen=True, kw_only=True):
    """An address of ours to send from. Default: the kernel's choice."""

    address: Annotated[IPAddress, doc("Must be on this machine.", "192.0.2.10")]
    hostname: Annotated[Domain | None, doc("Its EHLO name. Default: hostname.", "out1.example.com")] = None
    weight: Annotated[Positive, doc("Its share of the mail, against the other addresses of a route.")] = 1
    warm_up: Annotated[
        WarmUp,
        doc("For a new address: true, or its recipients a day at each site, step by step.", [50, 100, 200]),
    ] = WarmUp()


class MailClass(Table, frozen=True, kw_only=True):
    """How long a kind of mail is worth trying. A class that you add starts from `default`."""

    lifetime: Annotated[Duration, doc("No attempt starts after this.")] = Duration.read("5d")
    retry: Annotated[Steps, doc("Waits between attempts; the last repeats.")] = durations(
        "1m 2m 5m 10m 20m 40m 80m 160m 4h"
    )
    jitter: Annotated[float, Meta(ge=0, le=0.9), doc("Each wait is spread by this share, either way.")] = 0.2
    delay_notice: Annotated[DurationOrOff, doc("When the sender is told of a delay; false for never.")] = (
        DurationOrOff.read("4h")
    )
    max_attempts: Annotated[int, Meta(ge=0), doc("The most attempts to make; 0 means no limit.")] = 0
    priority: Annotated[int, Meta(ge=-1000, le=1000), doc("Higher goes first.")] = 0
    max_share: Annotated[
        float, Meta(gt=0, le=1), doc("The share of a quota or a warm-up allowance that this class may fill.")
    ] = 1.0


class Caps(Table, frozen=True, kw_only=True):
    """What [destinations] and [[routes]] have in common. What is left out comes from `"*"`."""

    connections: Annotated[Positive | None, doc("Connections at once.")] = None
    rate: Annotated[
        Rates | None,
        doc("Messages a second or minute, recipients an hour or day. Default: no cap.", ["30/m", "10000/d"]),
    ] = None
    messages_per_connection: Annotated[
        Positive | None, doc("After so many messages, a new connection is opened.")
    ] = None
    recipients_per_message: Annotated[Positive | None, doc("Recipients of one transaction.")] = None
    max_queued: Annotated[Positive | None, doc("Waiting recipients; past that, 452 at RCPT.")] = None
    backoff: Annotated[Steps | None, doc("Waits between probes while it is down; the last repeats.")] = None


class Destination(Caps, frozen=True, kw_only=True):
    """Caps for each site (`"*"`), for one site (`"mx:*.google.com"`), or for one recipient domain."""

    tls: Annotated[
        TlsLevel | None, doc('"required" means encrypted; "verified" also needs a valid certificate.')
    ] = None


class OAuth2(Table, frozen=True, kw_only=True):
    """Log in with XOAUTH2. With a refresh_token that grant is used, else client credentials."""

    token_url: Annotated[str, doc("The token endpoint.", "https://login.example.com/oauth2/token")]
    client_id: Annotated[str, doc("The application's id.", "relay")]
    client_secret: Annotated[Secret | None, doc("The application's secret.")] = None
    scope: Annotated[str | None, doc("The scope to ask for.", "https://outlook.office365.com/.default")] = (
        None
    )
    refresh_token: Annotated[Secret | None, doc("A user's long-lived grant.")] = None


class RouteFeedback(Table, frozen=True, kw_only=True):
    """Take the provider's own webhooks, at `/hooks/ROUTE` on the public port."""

    provider: Annotated[
        Literal["ses", "postmark", "sendgrid", "mailgun"],
        doc('"ses", "postmark", "sendgrid" or "mailgun".', "ses"),
    ]
    secret: Annotated[Secret, doc("The password of HTTP Basic, with any user name.")]
    signing_key: Annotated[
        Secret | None,
        doc("Posts must be signed: SendGrid's or Mailgun's key, or for SES the ARNs of your SNS topics."),
    ] = None


class Route(Caps, frozen=True, kw_only=True):
    """Through fixed hosts, or by MX. All that is given must match; the first match wins; no match: by MX."""

    name: Annotated[str, doc("For commands and fallback. Default: the first host, or mx.", "ses")] = ""
    recipient_domains: Annotated[MailPatterns | None, doc("Patterns. Default: any.", ["*"])] = None
    sender_domains: Annotated[
        MailPatterns | None, doc("Patterns for the envelope sender's.", ["example.com"])
    ] = None
    users: Annotated[Patterns | None, doc("The logged-in user.", ["billing"])] = None
    classes: Annotated[Patterns | None, doc("The message's class.", ["bulk"])] = None
    hosts: Annotated[
        tuple[MailHost, ...],
        Meta(min_length=1),
        doc("In order of preference. Required without mx.", ["smtp.provider.example:587"]),
    ] = ()
    mx: Annotated[bool, doc("Instead of hosts: deliver by MX, from this route's sources.")] = False
    tls: Annotated[
        TlsLevel | None, doc('As in [destinations], or "off". Default: "verified" with a login.', "verified")
    ] = None
    implicit_tls: Annotated[bool | None, doc("TLS from the first byte. Default: on port 465.", False)] = None
    username: Annotated[str | None, doc("For AUTH.", "apikey")] = None
    password: Annotated[Secret | None, doc("For AUTH PLAIN or LOGIN.")] = None
    certificate: Annotated[Path | None, doc("A client certificate that identifies us.", "client.pem")] = None
    key: Annotated[Path | None, doc("Its key. Default: in the certificate's file.", "client.key")] = None
    on_reject: Annotated[
        Literal["retry", "fail"] | None,
        doc(
            '"retry" tries a 5xx again, as in delivery.doubt. Default: "retry" with a login, else "fail".',
            "retry",
        ),
    ] = None
    fallback: Annotated[
        str | None, doc("The route to use while this is down, paused or over quota.", "other")
    ] = None
    rewrite_from: Annotated[
        Address | None,
        doc(
            "Replaces the envelope sender, From and Sender. The old From stays as name and Reply-To.",
            "relay@example.com",
        ),
    ] = None
    bounce_sender: Annotated[
        Address | None,
        doc("Replaces the null sender, for hosts that refuse it.", "mailer-daemon@example.com"),
    ] = None
    remove_headers: Annotated[
        Patterns, doc("Patterns for fields to remove, before signing.", ["X-Originating-IP"])
    ] = Patterns()
    headers: Annotated[dict[str, str], doc("Fields to set.", {"X-SES-CONFIGURATION-SET": "app"})] = field(
        default_factory=dict
    )
    sources: Annotated[
        tuple[IPAddress, ...], doc("Which [[sources]] to use. Default: all.", ["192.0.2.10"])
    ] = ()
    oauth2: OAuth2 | None = None
    feedback: RouteFeedback | None = None

    @property
    def tls_level(self) -> TlsLevel:
        return self.tls or ("verified" if self.username else "opportunistic")

    @property
    def doubts_refusals(self) -> bool:
        return self.on_reject == "retry" if self.on_reject else bool(self.username)


class DkimKey(Table, frozen=True, kw_only=True):
    """A signing key, chosen by the From header's domain. A domain with several is signed with each."""

    domain: Annotated[Domain, doc("Also signs for its subdomains that have no key.", "example.com")]
    selector: Annotated[Domain, doc("The record is at SELECTOR._domainkey.DOMAIN.", "s1")]
    key: Annotated[Path, doc("An RSA or Ed25519 key in PEM, from `relay dkim-key`.", "s1.pem")]
    sign_all: Annotated[bool, doc("Sign every other domain's mail as well, for feedback loops.")] = False


class CauseRule(Table, frozen=True, kw_only=True):
    """Teaches the relay what a reply means. These are tried before the built-in rules."""

    phrases: Annotated[
        tuple[str, ...],
        Meta(min_length=1),
        doc('Any of these, ignoring case and punctuation; "..." skips words.', ["try ... after lunch"]),
    ]
    cause: Annotated[Cause, doc("What such a reply means.", "rate_limited")]
    scope: Annotated[Scope | None, doc("Whom it is about. Default: as usual for the cause.", "site")] = None


class Suppression(Table, frozen=True, kw_only=True):
    """The list of addresses that are sent nothing."""

    enabled: Annotated[bool, doc("Feed and obey the list.")] = True
    soft_bounces: Annotated[
        Positive, doc("Messages in a row that end in a full mailbox before it is listed.")
    ] = 5


class Feedback(Table, frozen=True, kw_only=True):
    """Bounces and complaints that arrive after delivery."""

    domain: Annotated[
        Domain | None,
        doc(
            "Return paths go to this domain, whose MX is the relay. Default: left alone.",
            "bounces.example.com",
        ),
    ] = None


class Public(Table, frozen=True, kw_only=True):
    """A second HTTP port, for the internet. It serves providers' webhooks and unsubscribe links only."""

    address: Annotated[HostOrOff, doc("Address and port; false for none.", "127.0.0.1:2581")] = (
        HostOrOff.read(False)
    )
    url: Annotated[str | None, doc("How it is reached from outside.", "https://mail.example.com")] = None


class Unsubscribe(Table, frozen=True, kw_only=True):
    """One-click unsubscribe (RFC 8058). It needs `public.url`."""

    classes: Annotated[
        tuple[str, ...], doc("Their mail gets a link for each recipient, unless it has its own.", ["bulk"])
    ] = ()


class Webhook(Table, frozen=True, kw_only=True):
    """An endpoint that is sent the event log."""

    url: Annotated[str, doc("Gets a POST for each batch.", "https://app.example.com/mail-events")]
    secret: Annotated[Secret | None, doc("Signs each POST, as Standard Webhooks says.")] = None
    events: Annotated[tuple[EventType, ...], doc("Default: all.", ["failed", "bounced"])] = ()
    users: Annotated[tuple[str, ...], doc("Only these users' events. Default: all events.", ["billing"])] = ()
    retry: Annotated[Steps, doc("Waits after a failed POST; the last repeats.")] = durations(
        "1s 5s 30s 2m 10m"
    )


class Http(Table, frozen=True, kw_only=True):
    """The API, the metrics and the dashboard."""

    address: Annotated[HostOrOff, doc("Address and port; false for none.")] = HostOrOff.read("127.0.0.1:2580")
    token: Annotated[Secret | None, doc("The admin's. Default: made at first start, in data_dir.")] = None
    metrics_token: Annotated[Secret | None, doc("Opens /metrics only.")] = None


class Retention(Table, frozen=True, kw_only=True):
    """How long finished mail is remembered."""

    history: Annotated[Duration, doc("Finished recipients and their events.")] = Duration.read("7d")
    failed_bodies: Annotated[Duration, doc("The bodies of failed mail, so that it can be resent.")] = (
        Duration.read("3d")
    )
    unsent_events: Annotated[Duration, doc("Events that a webhook has not had yet.")] = Duration.read("30d")
    audit: Annotated[Duration, doc("The audit log.")] = Duration.read("400d")
    reports: Annotated[Duration, doc("The sums that reports are made from.")] = Duration.read("400d")


class Storage(Table, frozen=True, kw_only=True):
    """Where the queue is kept. Default: SQLite in data_dir."""

    url: Annotated[
        Secret | None, doc("A PostgreSQL that relays share, like `postgresql://relay@db/relay`.")
    ] = None
    key: Annotated[Secret | None, doc("Encrypts the DKIM keys and webhook secrets in the store.")] = None
    lease: Annotated[Duration, doc("How long a silent relay keeps its share of the work.")] = Duration(30)


class Logging(Table, frozen=True, kw_only=True):
    """The log, on standard error."""

    format: Annotated[
        Literal["text", "json"], doc('"text" or "json"; a line for each thing that happens.')
    ] = "text"
    level: Annotated[
        Literal["debug", "info", "warning", "error"], doc('"debug", "info", "warning" or "error".')
    ] = "info"


class Settings(Table, frozen=True, kw_only=True):
    hostname: Annotated[Domain, doc("Our name. Default: this machine's full name.", "relay.example.com")] = (
        field(default_factory=lambda: Domain(socket.getfqdn().lower()))
    )
    data_dir: Annotated[Path, doc("The queue's folder; one running relay for each.")] = Path("relay-data")
    stop_timeout: Annotated[Duration, doc("How long a clean stop waits for mail in flight.")] = Duration(30)
    postmaster: Annotated[
        Address | None, doc("Gets <postmaster>'s mail and undeliverable DSNs.", "ops@example.com")
    ] = None
    copy_to: Annotated[
        Address | None, doc("Gets a blind copy of all submitted mail.", "archive@example.com")
    ] = None
    aliases_file: Annotated[
        Path | None, doc("Aliases for this machine's own names, in sendmail's format.", "/etc/aliases")
    ] = None
    listeners: tuple[Listener, ...] = (Listener(),)
    users: dict[str, User] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    aliases: Annotated[
        dict[str, tuple[Address, ...]],
        doc(
            "Recipients to replace, by address or pattern, on every way in.", {"root@*": ["ops@example.com"]}
        ),
    ] = field(default_factory=dict)
    limits: Limits = Limits()
    dns: Dns = Dns()
    delivery: Delivery = Delivery()
    sources: tuple[Source, ...] = ()
    classes: dict[str, MailClass] = field(default_factory=dict)  # Loading adds the built-in ones.
    destinations: dict[str, Destination] = field(default_factory=dict)  # Loading adds "*" and providers.
    routes: tuple[Route, ...] = ()
    dkim: tuple[DkimKey, ...] = ()
    causes: tuple[CauseRule, ...] = ()
    suppression: Suppression = Suppression()
    feedback: Feedback = Feedback()
    public: Public = Public()
    unsubscribe: Unsubscribe = Unsubscribe()
    webhooks: tuple[Webhook, ...] = ()
    http: Http = Http()
    retention: Retention = Retention()
    store: Storage = Storage()
    log: Logging = Logging()

    def mail_class(self, name: str) -> MailClass:
        """Queued mail may name a class that has since been removed."""
        return self.classes.get(name) or self.classes["default"]

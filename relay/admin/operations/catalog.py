"""Every operation, declared once for the control socket, the HTTP API and its OpenAPI description."""

from dataclasses import dataclass
from typing import Any, Final, Generic, Literal, TypeVar

from relay.admin.operations import requests as asks
from relay.admin.operations import results as gives

Asked = TypeVar("Asked", bound=asks.Request)
Given = TypeVar("Given")


@dataclass(frozen=True, eq=False)
class Operation(Generic[Asked, Given]):
    name: str
    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str  # A name in braces is a field of the request.
    request: type[Asked]
    result: type[Given]
    summary: str
    status: int = 200
    # Without this, only the admin may call it. With it, so may a user's token, and `Operations.call` then
    # sets the request's `user` to that user. The handler must show and change only what is that user's.
    for_users: bool = False
    audited: bool = True  # Unless it is a GET. Only what changes no setting and no queued mail is left out.

    def __post_init__(self) -> None:
        if self.for_users and "user" not in self.request.__struct_fields__:
            raise TypeError(f"{self.name} is open to users, so its request needs a field `user`")

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")


def _change(action: str, summary: str) -> Operation[asks.ChangeQueue, gives.Changed]:
    return Operation(
        f"queue.{action}",
        "POST",
        f"/v1/queue/{action}",
        asks.ChangeQueue,
        gives.Changed,
        summary,
        for_users=True,
    )


# fmt: off
STATUS: Final = Operation(
    "status", "GET", "/v1/status", asks.Nothing, gives.Status,
    "Queue depth and age, rates, and the destinations in trouble.",
)
SUBMIT: Final = Operation(
    "messages.submit", "POST", "/v1/messages", asks.Submission, gives.Submitted,
    "Queue a message. The answer comes once it is on disk.", status=202, for_users=True, audited=False,
)
SHOW: Final = Operation(
    "messages.show", "GET", "/v1/messages/{queue_id}", asks.ShowMessage, gives.Story,
    "Every attempt, why a message waits, and what happens next.", for_users=True,
)
EVENTS: Final = Operation(
    "events.list", "GET", "/v1/events", asks.ListEvents, gives.Events,
    "The event log, oldest first.", for_users=True,
)
REPORT: Final = Operation(
    "report", "GET", "/v1/report", asks.AskReport, gives.Report,
    "Counts, rates and times to delivery, by day, user, site and so on.", for_users=True,
)
FEEDBACK: Final = Operation(
    "feedback", "POST", "/v1/feedback", asks.Feedback, gives.Noted,
    "Record a bounce or complaint that a provider reported.", status=202, audited=False,
)
QUEUE: Final = Operation(
    "queue.list", "GET", "/v1/queue", asks.ListQueue, gives.Rows,
    "A row for each recipient; by default, the unfinished.", for_users=True,
)
GROUPS: Final = Operation(
    "queue.groups", "GET", "/v1/queue/groups", asks.GroupQueue, gives.Groups,
    "Count recipients by reply, domain, client, sender and so on.", for_users=True,
)
CHANGES: Final = {
    "retry": _change("retry", "Try queued mail now."),
    "hold": _change("hold", "Keep queued mail from being sent. It still expires."),
    "release": _change("release", "Let held mail go."),
    "cancel": _change("cancel", "End waiting mail for good, without a bounce."),
    "resend": _change("resend", "Queue failed mail again, as new messages."),
}
DRAIN: Final = Operation(
    "drain.start", "POST", "/v1/drain", asks.Drain, gives.Draining,
    "Refuse new mail with a temporary error, and wait for the queue to empty.",
)
UNDRAIN: Final = Operation(
    "drain.end", "DELETE", "/v1/drain", asks.Nothing, gives.Draining,
    "Take new mail again.",
)
DESTINATIONS: Final = Operation(
    "destinations.list", "GET", "/v1/destinations", asks.ListDestinations, gives.Destinations,
    "Each destination's state, learned limits and last reply.",
)
PAUSE: Final = Operation(
    "destinations.pause", "POST", "/v1/destinations/pause", asks.Pause, gives.Overridden,
    "Send nothing to a destination. Its mail goes by its fallback route, or waits and still expires.",
)
LIMIT: Final = Operation(
    "destinations.limit", "POST", "/v1/destinations/limit", asks.Limit, gives.Overridden,
    "Send to a destination no faster than a rate.",
)
RESUME: Final = Operation(
    "destinations.resume", "POST", "/v1/destinations/resume", asks.Resume, gives.Resumed,
    "End a destination's pauses and limits, the relay's own too.",
)
SOURCES: Final = Operation(
    "sources.list", "GET", "/v1/sources", asks.ListSources, gives.Sources,
    "Each of our addresses, with its warm-up and its trouble at each site.",
)
PAUSE_SOURCE: Final = Operation(
    "sources.pause", "POST", "/v1/sources/pause", asks.PauseSource, gives.SourceOverridden,
    "Send nothing from an address. Its mail goes from another, or waits.",
)
LIMIT_SOURCE: Final = Operation(
    "sources.limit", "POST", "/v1/sources/limit", asks.LimitSource, gives.SourceOverridden,
    "Send from an address no faster than a rate. The rest goes from another, or waits.",
)
RESUME_SOURCE: Final = Operation(
    "sources.resume", "POST", "/v1/sources/resume", asks.ResumeSource, gives.SourceResumed,
    "End an address's pauses and limits, the relay's own too. Its warm-up goes on.",
)
SUPPRESSIONS: Final = Operation(
    "suppressions.list", "GET", "/v1/suppressions", asks.ListSuppressions, gives.Suppressions,
    "The entries in force, by address.", for_users=True,
)
SUPPRESS: Final = Operation(
    "suppressions.add", "POST", "/v1/suppressions", asks.AddSuppressions, gives.Count,
    "List addresses, so that they are sent nothing.",
)
UNSUPPRESS: Final = Operation(
    "suppressions.remove", "DELETE", "/v1/suppressions/{address}", asks.RemoveSuppression, gives.Count,
    "Forget all about an address, or only its entry for one reason.",
)
IMPORT: Final = Operation(
    "suppressions.import", "POST", "/v1/suppressions/import", asks.ImportSuppressions, gives.Imported,
    "List the addresses in a CSV file, and report each line that cannot be used.",
)
USERS: Final = Operation(
    "users.list", "GET", "/v1/users", asks.ListUsers, gives.Users,
    "The stored users and those of the settings file, by name.",
)
USER: Final = Operation(
    "users.show", "GET", "/v1/users/{name}", asks.ShowUser, gives.User,
    "One user, with its quotas and the ids of its tokens.", for_users=True,
)
PUT_USER: Final = Operation(
    "users.put", "PUT", "/v1/users/{name}", asks.PutUser, gives.User,
    "Make a user, or replace its settings.",
)
REMOVE_USER: Final = Operation(
    "users.remove", "DELETE", "/v1/users/{name}", asks.NameUser, gives.UserRemoved,
    "Remove a user with its tokens, domains and keys, and cancel its waiting mail.",
)
SUSPEND_USER: Final = Operation(
    "users.suspend", "POST", "/v1/users/{name}/suspend", asks.SuspendUser, gives.User,
    "Refuse a user's new mail, and keep its waiting mail where it is.",
)
RESUME_USER: Final = Operation(
    "users.resume", "POST", "/v1/users/{name}/resume", asks.NameUser, gives.User,
    "End a user's suspension.",
)
ADD_TOKEN: Final = Operation(
    "users.tokens.add", "POST", "/v1/users/{name}/tokens", asks.AddToken, gives.NewToken,
    "Give a user one more token.",
)
REMOVE_TOKEN: Final = Operation(
    "users.tokens.remove", "DELETE", "/v1/users/{name}/tokens/{id}", asks.RemoveToken, gives.User,
    "End a token, on open connections too.",
)
PUT_WEBHOOK: Final = Operation(
    "users.webhook.put", "PUT", "/v1/users/{name}/webhook", asks.PutWebhook, gives.NewWebhook,
    "Send a user its own events.",
)
REMOVE_WEBHOOK: Final = Operation(
    "users.webhook.remove", "DELETE", "/v1/users/{name}/webhook", asks.NameUser, gives.User,
    "Stop sending a user its events.",
)
DOMAINS: Final = Operation(
    "domains.list", "GET", "/v1/domains", asks.ListDomains, gives.Domains,
    "The registered domains, by name.", for_users=True,
)
DOMAIN: Final = Operation(
    "domains.show", "GET", "/v1/domains/{domain}", asks.NameDomain, gives.Domain,
    "One domain, with the DNS records to publish.", for_users=True,
)
PUT_DOMAIN: Final = Operation(
    "domains.put", "PUT", "/v1/domains/{domain}", asks.PutDomain, gives.Domain,
    "Register a domain and make its DKIM key, or change its return path.",
)
REMOVE_DOMAIN: Final = Operation(
    "domains.remove", "DELETE", "/v1/domains/{domain}", asks.NameDomain, gives.DomainRemoved,
    "Remove a domain and its keys.",
)
VERIFY_DOMAIN: Final = Operation(
    "domains.verify", "POST", "/v1/domains/{domain}/verify", asks.NameDomain, gives.Domain,
    "Check a domain's DNS now.", for_users=True, audited=False,
)
ROTATE_KEY: Final = Operation(
    "domains.rotate", "POST", "/v1/domains/{domain}/rotate", asks.NameDomain, gives.Domain,
    "Make a new key. The old one signs until the new one is published.",
)
REKEY: Final = Operation(
    "store.rekey", "POST", "/v1/store/rekey", asks.Rekey, gives.Rekeyed,
    "Encrypt with store.key what an earlier key encrypted.",
)
AUDIT: Final = Operation(
    "audit", "GET", "/v1/audit", asks.ListAudit, gives.Audit,
    "Who changed what, newest first.",
)
CAPTURED: Final = Operation(
    "captured", "GET", "/v1/captured", asks.ListCaptured, gives.Captured,
    "Mail that --dev or only_to caught.",
)
CAPTURED_MAIL: Final = Operation(
    "captured.show", "GET", "/v1/captured/{id}", asks.ShowCaptured, gives.CapturedMail,
    "One caught message, without `raw`.",
)
CAPTURED_RAW: Final = Operation(
    "captured.raw", "GET", "/v1/captured/{id}/raw", asks.ShowCaptured, gives.File,
    "A caught message as an .eml file.",
)
CAPTURED_ATTACHMENT: Final = Operation(
    "captured.attachment", "GET", "/v1/captured/{id}/attachments/{index}", asks.GetAttachment, gives.File,
    "One attachment or inline image of a caught message.",
)
DEV_RESET: Final = Operation(
    "dev.reset", "POST", "/v1/dev/reset", asks.Nothing, gives.Now,
    "Forget all mail, suppressions and pauses.",
)
DEV_CLOCK: Final = Operation(
    "dev.clock", "POST", "/v1/dev/clock", asks.MoveClock, gives.Now,
    "Move time forward, playing each retry, notice and expiry on the way.", audited=False,
)
# fmt: on

AnyOperation = Operation[Any, Any]

"""What feedback means, whichever way it came: its event, and its evidence for the suppression list.

The finished row never changes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple

import msgspec

from relay.caching import Recent
from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.core.bounces.feedback import STATUS, Finding
from relay.core.ids import queue_id
from relay.core.model import NO_SUCH_ADDRESS, Cause, EventType, Recipient, Stage
from relay.core.replies.causes import Classifier, Reading
from relay.core.replies.reply import Reply
from relay.core.suppression.rules import Evidence, Listing
from relay.log import log
from relay.store.change import Change, Note, Notice
from relay.store.store import Store

_PER_SENDER: Final = (Listing.COMPLAINT, Listing.UNSUBSCRIBE)
_SAYS_NOTHING: Final = ("", "5.0.0", "4.0.0")
_MOST_READINGS: Final = 1000


class Forgotten(NamedTuple):
    """What is still known of a message that has no rows here."""

    message: int = 0
    sender_domain: str = ""


class Notices:
    def __init__(
        self,
        settings: Callable[[], Settings],
        classifier: Callable[[], Classifier],
        clock: Clock,
        store: Store,
    ) -> None:
        self._settings, self._classifier, self._clock, self._store = settings, classifier, clock, store
        self._readings = Recent[tuple[object, ...], Reading](_MOST_READINGS)

    def notice(
        self,
        finding: Finding,
        row: Recipient | None,
        *,
        suppresses: bool = True,
        forgotten: Forgotten = Forgotten(),  # noqa: B008
        more: Mapping[str, str] | None = None,
    ) -> Notice:
        """`more` has further fields for the event. One of a kind counts for each recipient of a message."""
        address, now, kind = row.address if row else finding.recipient, self._clock.now(), finding.type
        message, sender_domain = (row.message.id, domain_of(row.message.sender)) if row else forgotten
        detail = {"recipient": address, "status": finding.status, "reply": finding.reply, **(more or {})}
        if row is None:  # Reports can then still say whose mail it was.
            detail["sender_domain"] = sender_domain
        listing, severity = None, ""
        if kind is EventType.BOUNCED:
            detail["cause"], is_soft, listing = self._weigh_bounce(finding, address, sender_domain)
            detail["reason"], severity = "dropped" * finding.is_dropped, "soft" * is_soft
        elif kind is EventType.COMPLAINED:
            detail["feedback_type"], listing = finding.feedback_type, Listing.COMPLAINT
        elif kind is EventType.UNSUBSCRIBED:
            detail["sender_domain"], listing = (
                sender_domain,
                None if finding.is_partial else Listing.UNSUBSCRIBE,
            )
        if not suppresses or finding.is_guess or (row and row.message.options.is_report):
            listing = None
        lowered, ids = address.lower(), (message, row.id) if row else (0, 0)
        text = msgspec.json.encode({name: value for name, value in detail.items() if value}).decode()
        # A bounce that lists the address must not pass for a repeat of one that did not.
        name = f"{kind.value} {severity}{'+' if listing else ''} {lowered}"
        notice = Notice(((message, name),) if message else (), (now, kind.value, *ids, text))
        notice.row = row
        if kind is EventType.COMPLAINED:
            notice.counts_as = "complaints"
        elif kind is EventType.BOUNCED and not severity and detail["cause"] in NO_SUCH_ADDRESS:
            notice.counts_as = "bounces"
        suppression, listed = self._settings().suppression, self._store.listed
        if listing and suppression.enabled:
            listed.add([lowered])
            about = sender_domain if listing in _PER_SENDER else ""
            needed = suppression.soft_bounces
            notice.evidence = Evidence(lowered, listing, now, finding.reply, about, needed, *ids)
        elif kind is EventType.CONFIRMED and listed.might_have(lowered):
            notice.reached = lowered
        return notice

    async def commit(self, notices: list[Notice], notes: Sequence[Note] = ()) -> None:
        """Returns once they are on disk. Raises StoreError."""
        if notices or notes:
            await self._store.writer.commit(Change(notices=notices, notes=list(notes)), log_notices)

    def _weigh_bounce(
        self, finding: Finding, address: str, sender_domain: str
    ) -> tuple[Cause, bool, Listing | None]:
        """Its cause, whether it is soft, and what it is evidence of."""
        reply = Reply.parse(finding.reply)
        is_soft = finding.is_soft or finding.status.startswith("4") or reply.code // 100 == 4
        status = finding.status
        if status in _SAYS_NOTHING and (quoted := STATUS.search(reply.text)):  # Some always give 5.0.0.
            status = quoted[0]
        if finding.is_dropped and finding.cause:  # The words are the provider's own, not a receiver's.
            cause, about_sender = finding.cause, False
        else:
            reading = self._read(reply, status, address, sender_domain)
            cause, about_sender = reading.cause, reading.about_sender
            if cause is Cause.OTHER and finding.cause and status in _SAYS_NOTHING:
                cause = finding.cause
        if about_sender or cause not in (Cause.BAD_MAILBOX, Cause.MAILBOX_FULL):
            return cause, is_soft, finding.listed_for
        is_proof = cause is Cause.BAD_MAILBOX and not is_soft
        return cause, is_soft, Listing.BAD_MAILBOX if is_proof else Listing.SOFT_BOUNCES

    def _read(self, reply: Reply, status: str, address: str, sender_domain: str) -> Reading:
        """A batch has the same few replies many times over, but for the address in them."""
        classifier = self._classifier()
        text = reply.text if status in reply.text else f"{status} {reply.text}"
        domain = domain_of(address)
        # Another domain's name reads the same, unless the reply mentions it.
        shape = text.replace(address, "\0")
        key = (classifier, reply.code, shape, sender_domain, domain if domain in shape.lower() else "")
        return self._readings.get(key) or self._readings.put(
            key,
            classifier.read(
                Reply(reply.code, text), stage=Stage.RCPT, sender_domain=sender_domain, recipient=address
            ),
        )


def log_notices(change: Change) -> None:
    """Call it after the commit, which leaves out the repeats."""
    for _, kind, message, _, detail in change.events:
        log.info(kind, queue_id=queue_id(message) if message else "", **msgspec.json.decode(detail))

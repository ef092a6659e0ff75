"""The one way into the queue, for SMTP, HTTP and sendmail alike."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import BadAddress, domain_of, envelope_address
from relay.core.ids import queue_id
from relay.core.keys import FOREIGN_AUTHOR
from relay.core.mime.fingerprint import fingerprint
from relay.core.mime.headers import field_value
from relay.core.model import NO_OPTIONS, Cause, Content, Options, Outcome, Reason, Stage, Verdict
from relay.core.refused import Refused
from relay.core.steering import UNSTEERED, Steering, read_steering
from relay.core.suppression.rules import first_stop
from relay.core.verdict import trouble
from relay.delivery.target import Router
from relay.feedback.notices import log_notices
from relay.feedback.reports import Reports
from relay.intake.budget import MemoryBudget
from relay.intake.draft import NO_SPACE, Draft, too_large
from relay.intake.envelope import Client, Envelope, subscriber
from relay.intake.head import Head, class_by_rules, read_head, stamped
from relay.intake.permissions import NotAllowed, Permissions
from relay.intake.recipients import RecipientChecks, SuppressedAddress
from relay.intake.turned_away import TurnedAway
from relay.log import log
from relay.queue.arrivals import Arrivals
from relay.queue.copies import Copies
from relay.queue.transitions import Transitions
from relay.scheduler.scheduler import Scheduler
from relay.store.change import Arrival, Change
from relay.store.database import StoreError
from relay.store.files import remove
from relay.store.store import Store

_PASSED_ON: Final = Options(is_report=True)
_DISCARDED: Final = Outcome(
    Verdict.DELIVERED, Stage.LOCAL, "2.0.0", "Discarded: it is an alias for /dev/null"
)


class KeyReused(Refused):
    def __init__(self, earlier: int) -> None:
        super().__init__(
            554, "5.6.0",
            f"This idempotency key stands for another message, {queue_id(earlier)}; give each its own key",
        )  # fmt: skip


class Accepted(msgspec.Struct, gc=False):
    queue_id: str
    failed: dict[str, Refused]  # Recipients that were recorded as failed at once.


class Admission:
    """Call `begin`, then `recipients.add` for each, fill a `draft`, and `accept`. Each raises Refused."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        router: Callable[[], Router],
        clock: Clock,
        store: Store,
        arrivals: Arrivals,
        transitions: Callable[[], Transitions],
        recipients: RecipientChecks,
        reports: Reports,
        scheduler: Scheduler,
        turned_away: TurnedAway,
        copies: Copies,
        permissions: Permissions,
    ) -> None:
        self.settings, self.recipients, self.turned_away = settings, recipients, turned_away
        self._router, self._clock, self._store, self._scheduler = router, clock, store, scheduler
        self._arrivals, self._transitions, self._reports = arrivals, transitions, reports
        self._copies, self.permissions = copies, permissions
        self.draining = False
        self.budget = MemoryBudget()

    def has_room(self, size: int = 0) -> bool:
        reserve = self.settings().limits.min_free_disk
        return self._store.folder.has_room(size, reserve, self._scheduler.backlog.total)

    def begin(self, client: Client, sender: str, size: int = 0) -> Envelope:
        settings = self.settings()
        try:
            sender = sender and envelope_address(sender, settings.hostname)
        except BadAddress as error:
            raise Refused(501, "5.1.7", f"Bad sender address: {error}") from None
        if size > settings.limits.message_size:
            raise too_large(settings.limits)
        if self.draining:
            raise Refused(451, "4.3.2", "The relay is draining its queue and takes no new mail")
        if not self.has_room(size):
            raise Refused(*NO_SPACE)
        envelope = Envelope(client, sender, domain_of(sender))
        if client.user:
            self.permissions.begin(envelope)
        return envelope

    def draft(self, *, stuffed: bool) -> Draft:
        return Draft(self._store.files, self.settings().limits, self.budget, stuffed=stuffed)

    async def accept(
        self, envelope: Envelope, content: Content, steering: Mapping[str, str] | None = None
    ) -> Accepted:
        """Returns once the message is synced. `steering` has X-Relay-* values that outrank the message's."""
        try:
            if envelope.is_for_loop and await self._reports.take(
                content, subscriber(envelope.client.address)
            ):
                remove(content.path)
                return Accepted(queue_id(self._store.ids.take(1, self._clock.now())), {})
            change = await self._prepare(envelope, content, steering)
            if content.path:
                await self._store.files.keep(content)
            if self.settings().copy_to and change.arrivals:
                change.arrivals += await self._copies.of(change.arrivals[0])
        except BaseException as error:
            remove(content.path)
            if isinstance(error, OSError | StoreError):
                raise _cannot_store(error) from None
            raise
        arrivals, charge = change.arrivals, change.charge
        try:
            if arrivals:
                await self._scheduler.accept(change)  # If cancelled, the commit goes on and needs the file.
        except StoreError as error:
            self._discard_bodies(content, arrivals)
            raise _cannot_store(error) from None
        client = envelope.client
        if change.duplicate_of or change.left_out:
            self._discard_bodies(content, arrivals)
            if client.user and arrivals:
                self.permissions.refund(arrivals[0].message)
        if charge:
            self.permissions.check_charge(client.user, charge)
        if change.duplicate_of:
            if change.key_reused:
                raise KeyReused(change.duplicate_of)
            log.info(
                "repeated", queue_id=queue_id(change.duplicate_of), client=client.address, user=client.user
            )
            return Accepted(queue_id(change.duplicate_of), envelope.doomed)
        if change.notices:
            log_notices(change)
        message = change.arrivals[0].message
        name = queue_id(message.id)
        log.info(
            "accepted", queue_id=name, sender=message.sender, recipients=message.count, size=message.size,
            mail_class=message.mail_class, message_id=message.message_id, client=client.address,
            user=client.user,
        )  # fmt: skip
        return Accepted(name, envelope.doomed)

    def _discard_bodies(self, content: Content, arrivals: list[Arrival]) -> None:
        for one in (content, *(arrival.content for arrival in arrivals[1:])):
            self._store.files.discard(one)

    async def _prepare(self, envelope: Envelope, content: Content, given: Mapping[str, str] | None) -> Change:
        settings, client = self.settings(), envelope.client
        trusted = client.trusted and not envelope.is_report
        head = read_head(content.head, settings, envelope.sender, trusted=trusted)
        author, digest = head.author, ""
        if not trusted:  # A stranger's mail steers nothing, and is never signed.
            steering, mail_class, options = UNSTEERED, "default", _PASSED_ON
        else:
            steering = self._steering(head, given)
            if client.user:  # It may have changed while the message was coming in.
                self.permissions.check(client, envelope.sender, steering.mail_class)
            mail_class = steering.mail_class or self._class_of(envelope, head)
            options = NO_OPTIONS
            if steering.metadata is not None or steering.send_at or envelope.envid or envelope.ret:
                options = Options(steering.metadata, steering.send_at, envelope.envid, envelope.ret)
            if client.user:
                author = self._checked_author(envelope, head, mail_class)
                if author not in (FOREIGN_AUTHOR, envelope.sender_domain):
                    options = msgspec.structs.replace(options, author_checked=True)
            wants_link = mail_class in settings.unsubscribe.classes and envelope.sender
            if wants_link and field_value(head.fields, b"list-unsubscribe") is None:
                options = msgspec.structs.replace(options, unsubscribe_link=True)
            if steering.idempotency_key:
                digest = await _fingerprint(content, head)
            if envelope.listed and (refusal := self._obey_suppressions(envelope, mail_class)):
                return await self._repeat_or_refuse(envelope, steering.idempotency_key, digest, refusal)
        if not self.has_room(0 if content.path else content.body_size):
            raise Refused(*NO_SPACE)
        charge = self.permissions.count_message(client.user) if client.user else None

        addressees = list(envelope.addressees.values())
        sender = "" if options is _PASSED_ON else envelope.sender
        message = self._arrivals.message(sender, len(addressees), mail_class, options, steering.lifetime)
        only_recipient = addressees[0].address if len(addressees) == 1 and not envelope.doomed else ""
        content.head, message.message_id = stamped(
            head, client, settings.hostname, queue_id(message.id), only_recipient, message.created
        )
        message.subject, message.tag = head.subject, steering.tag
        message.client, message.user = client.address, client.user
        change = Change([self._arrivals.arrival(message, content, addressees, author)], charge=charge)
        if steering.idempotency_key:
            change.idempotency_key = self._idempotency_key(envelope, steering.idempotency_key)
            change.fingerprint = digest
        if steering.replace_key:
            submitter, key = self._submitter(envelope), steering.replace_key
            change.replace_keys = [_digest(submitter, key, one.address.lower()) for one in addressees]
        if envelope.doomed or envelope.discarded:
            self._finish_at_once(envelope, change)
        if envelope.answers:
            change.notices = await self._reports.to_return_path(envelope.answers, content)
        return change

    def _steering(self, head: Head, given: Mapping[str, str] | None) -> Steering:
        fields = head.steering
        if given:
            fields = [*given.items(), *(field for field in fields if field[0].title() not in given)]
        return read_steering(fields, self.settings().classes, self._clock.now()) if fields else UNSTEERED

    def _class_of(self, envelope: Envelope, head: Head) -> str:
        settings, client = self.settings(), envelope.client
        by_rule = class_by_rules(settings, envelope, head) if settings.rules else None
        if client.user:
            return self.permissions.class_for(client, by_rule)
        return by_rule or client.mail_class

    def _checked_author(self, envelope: Envelope, head: Head, mail_class: str) -> str:
        """A From field that is not the user's own is allowed only where a route rewrites it."""
        name = envelope.client.user
        if self.permissions.may_be_author(name, head):
            return head.author
        router, sender_domain = self._router(), envelope.sender_domain
        routes = (
            router.route_for(domain_of(to), mail_class, sender_domain, name) for to in envelope.addressees
        )
        if not all(route and route.rewrite_from for route in routes):
            raise NotAllowed(550, "5.7.1", "The From field must be in one of this login's domains")
        return FOREIGN_AUTHOR

    async def earlier(self, envelope: Envelope, content: Content, idempotency_key: str) -> int | None:
        """The message that this one repeats. Ask before refusing one whose every recipient is now barred."""
        head = read_head(content.head, self.settings(), envelope.sender, trusted=True)
        return await self._earlier(envelope, idempotency_key, await _fingerprint(content, head))

    async def _earlier(self, envelope: Envelope, idempotency_key: str, digest: str) -> int | None:
        key = self._idempotency_key(envelope, idempotency_key)
        earlier = (await self._store.idempotency_keys([key], self._clock.now())).get(key)
        if earlier and earlier.differs_from(digest):
            raise KeyReused(earlier.message)
        return earlier.message if earlier else None

    async def _repeat_or_refuse(
        self, envelope: Envelope, idempotency_key: str, digest: str, refusal: Refused
    ) -> Change:
        if idempotency_key and (number := await self._earlier(envelope, idempotency_key, digest)):
            return Change(duplicate_of=number)
        for address, own in envelope.doomed.items():
            self.recipients.tell_of(envelope, address, own)
        raise refusal

    def _submitter(self, envelope: Envelope) -> str:
        user = envelope.client.user
        return f"user {self.permissions.identity(user)}" if user else envelope.sender.lower()

    def _idempotency_key(self, envelope: Envelope, key: str) -> str:
        """By whom the client named: which of them we take may change between a message and its repeat."""
        return _digest(self._submitter(envelope), key, *sorted(envelope.named))

    def _obey_suppressions(self, envelope: Envelope, mail_class: str) -> Refused | None:
        """Gives the refusal for the whole message, if no recipient is left."""
        now, sender_domain = self._clock.now(), envelope.sender_domain
        for address, entries in envelope.listed.items():
            if address in envelope.addressees and (
                entry := first_stop(entries, now, sender_domain, mail_class)
            ):
                envelope.doomed[address] = SuppressedAddress(entry)
        if len(envelope.doomed) == len(envelope.addressees) and not envelope.client.accepts_bad_recipients:
            return next(iter(envelope.doomed.values()))
        return None

    def _finish_at_once(self, envelope: Envelope, change: Change) -> None:
        arrival, transitions = change.arrivals[0], self._transitions()
        transitions.change = change
        for row in arrival.rows:
            if refusal := envelope.doomed.get(row.address):
                cause = Cause.BAD_DOMAIN if refusal.status in ("5.1.2", "5.1.10") else Cause.LOCAL
                transitions.quote(row, trouble(Stage.LOCAL, cause, refusal.status, refusal.text))
                transitions.fail(
                    row, Reason.SUPPRESSED if isinstance(refusal, SuppressedAddress) else Reason.UNDELIVERABLE
                )
            elif row.address in envelope.discarded:
                transitions.delivered(row, _DISCARDED)
        transitions.write_reports({arrival.message.id: arrival.content})


async def _fingerprint(content: Content, head: Head) -> str:
    """The steering fields are left out: a repeat may well name a later time to send."""
    submitted = msgspec.structs.replace(content, head=head.fields)
    return await asyncio.to_thread(fingerprint, submitted) if content.path else fingerprint(submitted)


def _digest(*parts: str) -> str:
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


def _cannot_store(error: Exception) -> Refused:
    if isinstance(error, OSError):  # The writer logs its own.
        log.error("store.cannot_write", error=str(error))
    return Refused(451, "4.3.0", "The relay cannot store mail just now; try again later")

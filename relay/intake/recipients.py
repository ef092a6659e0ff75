"""What can be known at RCPT is refused at RCPT, not bounced later."""

import asyncio
import time
from collections.abc import Callable

from relay.clock import Clock
from relay.config.aliases import Aliases
from relay.config.settings import Settings
from relay.core.address import LONGEST_ADDRESS, BadAddress, domain_of, envelope_address
from relay.core.bounces.return_path import read_return_path
from relay.core.ids import MOST_RECIPIENTS
from relay.core.model import EventType
from relay.core.refused import Refused
from relay.core.replies.reply import clean_text
from relay.core.suppression.rules import Suppressed, first_stop, why_suppressed
from relay.delivery.dns.resolver import DnsTrouble, MailHosts
from relay.delivery.target import Router, no_mail_taken
from relay.feedback.reports import is_loop_address, rows_sent_with
from relay.intake.envelope import Envelope
from relay.intake.turned_away import Ground, TurnedAway
from relay.log import log
from relay.queue.arrivals import Addressee
from relay.queue.suppressions import Suppressions
from relay.scheduler.scheduler import Scheduler
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.store import Store
from relay.users.directory import Directory


class SuppressedAddress(Refused):
    def __init__(self, entry: Suppressed) -> None:
        super().__init__(550, "5.7.1", why_suppressed(entry))


class RecipientChecks:
    def __init__(
        self,
        settings: Callable[[], Settings],
        aliases: Callable[[], Aliases],
        router: Callable[[], Router],
        clock: Clock,
        store: Store,
        suppressions: Suppressions,
        scheduler: Scheduler,
        directory: Directory,
        turned_away: TurnedAway,
    ) -> None:
        self._directory, self._turned_away = directory, turned_away
        self._settings, self._aliases, self._router = settings, aliases, router
        self._clock, self._store, self._suppressions, self._scheduler = clock, store, suppressions, scheduler

    async def add(self, envelope: Envelope, text: str, notify: str = "", orcpt: str = "") -> None:
        """Raises Refused."""
        try:
            await self._add(envelope, text, notify, orcpt)
            envelope.named.add(text.lower())
        except Refused as refusal:
            if not refusal.is_temporary and len(envelope.named) < MOST_RECIPIENTS:
                envelope.named.add(text[:LONGEST_ADDRESS].lower())
            self.tell_of(envelope, text, refusal)
            raise
        except StoreError as error:
            log.error("store.cannot_read", error=str(error))
            raise Refused(451, "4.3.0", "The relay cannot read its store just now; try again later") from None

    def tell_of(self, envelope: Envelope, recipient: str, refusal: Refused) -> None:
        """Clients often ignore a partial refusal, so it is also an event."""
        client, writer = envelope.client, self._store.writer
        detail: dict[str, object] = {
            "sender": envelope.sender, "recipient": clean_text(recipient, 320), "status": refusal.status,
            "reply": str(refusal), "client": client.address, "user": client.user,
        }  # fmt: skip
        log.info("refused", **detail)
        if client.trusted and not writer.fault:
            if isinstance(refusal, SuppressedAddress):
                detail["reason"] = "suppressed"
            (change := Change()).add_event(EventType.REFUSED, self._clock.now(), detail)
            writer.record(change)

    async def _add(self, envelope: Envelope, text: str, notify: str, orcpt: str) -> None:
        settings, client = self._settings(), envelope.client
        count = len(envelope.addressees)
        if count >= settings.limits.recipients or count >= envelope.most_recipients or envelope.answers:
            raise _too_many()
        try:
            address = envelope_address(text, settings.hostname)
        except BadAddress as error:
            refusal = Refused(501, "5.1.3", f"Bad recipient address: {error}")
            if not (client.trusted and client.accepts_bad_recipients):
                raise refusal from None
            shown = clean_text(text, 200).replace(" ", "_").replace("@", "(at)") + "@invalid"
            envelope.addressees[shown], envelope.doomed[shown] = Addressee(shown, notify), refusal
            return
        named, is_for_loop = address, bool(settings.feedback.domain) and is_loop_address(address, settings)
        if count and is_for_loop != envelope.is_for_loop:
            raise _too_many()
        if is_for_loop:
            envelope.is_for_loop, address = True, str(settings.postmaster or address)
        elif settings.postmaster and address.lower() == f"postmaster@{settings.hostname}":
            address = str(settings.postmaster)  # RFC 5321 §4.5.1: from anyone.
        elif self._takes_bounces(address, settings) and await self._is_return_path(envelope, address):
            address = envelope.answers[0].message.sender
        elif not client.trusted:
            self._turned_away.note(Ground.UNTRUSTED, client.address, self._clock.now())
            raise Refused(550, "5.7.1", "Relaying denied: log in, or send from one of the trusted_networks")

        # Where sendmail has completed a bare name, it gives that name as the original recipient.
        was_bare = bool(orcpt) and orcpt == f"rfc822;{text.rpartition('@')[0].replace('+', '+2B')}"
        aliases = envelope.aliases = envelope.aliases or self._aliases()
        refusals = {}
        if not (targets := aliases.expand(address, was_bare=was_bare)):
            if not aliases.discards(address, was_bare=was_bare):
                envelope.aliases = None  # The client may try again in this transaction.
                raise Refused(450, "4.2.4", "The address is an alias for a list that has nobody in it")
            envelope.addressees[address] = Addressee(address, "NEVER")
            envelope.discarded += (address,)
            return
        if count + len(targets) > MOST_RECIPIENTS:
            raise _too_many()
        for target in targets if client.trusted and not envelope.is_report else ():
            try:
                await self._check(envelope, target, settings)
            except Refused as refusal:
                if refusal.is_temporary:
                    raise
                refusals[target] = refusal
        if refusals:
            if len(refusals) == len(targets) and not client.accepts_bad_recipients:
                raise refusals[targets[0]]
            envelope.doomed.update(refusals)
        for target in targets:
            envelope.addressees.setdefault(
                target, Addressee(target, notify, orcpt, "" if target == named else named)
            )

    def _takes_bounces(self, address: str, settings: Settings) -> bool:
        """A registered domain may have had other hosts for return paths before. The seal decides."""
        if not (settings.feedback.domain or self._directory.domains):
            return False
        domain = domain_of(address)
        return domain == settings.feedback.domain or self._directory.domain_over(domain) is not None

    async def _is_return_path(self, envelope: Envelope, address: str) -> bool:
        named = read_return_path(self._store.secret, address)
        if named is None:
            return False
        if envelope.addressees:
            raise _too_many()
        envelope.answers = await rows_sent_with(self._store, named)
        if not envelope.answers:
            raise Refused(550, "5.1.1", "The message that this address names is no longer known")
        return True

    async def _check(self, envelope: Envelope, address: str, settings: Settings) -> None:
        domain, sender_domain = domain_of(address), envelope.sender_domain
        if not self._store.listed.is_empty and (listed := await self._suppressions.entries_of([address])):
            envelope.listed |= listed
            if entry := first_stop(listed[address], self._clock.now(), sender_domain, None):
                raise SuppressedAddress(entry)
        if (only_to := settings.delivery.only_to) is not None and address not in only_to:
            if settings.delivery.others == "refuse":
                raise Refused(550, "5.7.1", "The address is outside delivery.only_to")
            return
        router = self._router()
        if not (settings.routes and router.may_go_to_hosts(domain, sender_domain, envelope.client.user)):
            found = router.resolver.cached_mail_hosts(domain) or await self._look_up(envelope, domain)
            if found and found.missing:
                outcome = no_mail_taken(domain, found)
                raise Refused(556 if found.missing == "null_mx" else 550, outcome.status, outcome.reply)
        if self._scheduler.is_full(domain, sender_domain, envelope.client.user):
            raise Refused(452, "4.3.1", f"Too much mail is already waiting for {domain}; try again later")

    async def _look_up(self, envelope: Envelope, domain: str) -> MailHosts | None:
        """In doubt, accept: the queue looks again."""
        if envelope.dns_patience <= 0:
            return None
        began = time.monotonic()
        try:
            async with asyncio.timeout(envelope.dns_patience):
                return await self._router().resolver.mail_hosts(domain)
        except (DnsTrouble, TimeoutError):
            return None
        finally:
            envelope.dns_patience -= time.monotonic() - began


def _too_many() -> Refused:
    return Refused(452, "4.5.3", "Too many recipients; send the rest in another message")

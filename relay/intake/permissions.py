"""What a user may submit: as whom, in which class, and how much."""

from functools import partial
from typing import NoReturn

from relay.clock import Clock
from relay.core.address import domain_of
from relay.core.model import Message
from relay.core.refused import Refused
from relay.core.units import Rate
from relay.intake.envelope import Client, Envelope
from relay.intake.head import Head, is_authored_by, may_name
from relay.intake.turned_away import Ground, TurnedAway
from relay.store.change import Charge
from relay.users.users import Users


class NotAllowed(Refused):
    """The refusal is about who asks, not about the message."""


class Permissions:
    """Each method is for a client that has logged in, and may raise Refused."""

    def __init__(self, clock: Clock, users: Users, turned_away: TurnedAway) -> None:
        self._clock, self._turned_away = clock, turned_away
        self._directory, self._rates = users.directory, users.rates
        self.identity = users.directory.identity

    def begin(self, envelope: Envelope) -> None:
        client = envelope.client
        self.check(client, envelope.sender)
        # A request may turn out to be a repeat, which needs no quota. An SMTP client is spared sending it.
        is_smtp = client.protocol != "HTTP"
        if rate := self._rates.used_up(client.user, self._clock.now(), with_quotas=is_smtp):
            self._refuse_over(client.user, rate)
        for quota in self._rates.quotas(client.user) if is_smtp else ():
            envelope.most_recipients = min(envelope.most_recipients, quota.count)

    def check(self, client: Client, sender: str, asked_class: str | None = None) -> None:
        directory, name = self._directory, client.user
        user = directory.user(name)
        if user is None or (client.token and directory.holder_of(client.token) != name):
            raise NotAllowed(530, "5.7.0", "This login has ended; connect and log in again")
        if name in directory.suspensions:  # It may be resumed, so a client with a queue keeps the mail.
            raise NotAllowed(450, "4.7.1", "This login is suspended")
        if sender and not directory.may_send_as(name, domain_of(sender)):
            raise NotAllowed(550, "5.7.1", f"This login may not send as {domain_of(sender)}")
        if asked_class and user.classes and asked_class not in user.classes:
            raise NotAllowed(
                550, "5.7.1", f"This login may ask only for the classes {', '.join(user.classes)}"
            )

    def class_for(self, client: Client, by_rule: str | None) -> str:
        """For mail that asks for none. A user writes what the rules match, so they cannot lift its bounds."""
        user = self._directory.user(client.user)
        assert user
        offered = [name for name in (by_rule, user.mail_class, client.mail_class) if name]
        return (
            next((name for name in offered if not user.classes or name in user.classes), None)
            or user.classes[0]
        )

    def may_be_author(self, name: str, head: Head) -> bool:
        user = self._directory.user(name)
        if user and user.sender_domains is None:
            return not may_name(lambda domain: self._directory.is_anothers(domain, name), head)
        return is_authored_by(partial(self._directory.may_send_as, name), head)

    def count_message(self, name: str) -> Charge | None:
        """Gives what the message's `Change` is to be charged. After its commit, call `check_charge`."""
        now = self._clock.now()
        if rate := self._rates.used_up(name, now, with_quotas=False):
            self._refuse_over(name, rate)
        self._rates.count_message(name, now)
        return self._rates.charge(name)

    def refund(self, message: Message) -> None:
        """It was counted, but not queued."""
        self._rates.count_message(message.user, message.created, -1)

    def check_charge(self, name: str, charge: Charge) -> None:
        self._rates.note(charge)
        if charge.exceeded:
            self._refuse_over(name, charge.exceeded)

    def _refuse_over(self, name: str, rate: Rate) -> NoReturn:
        self._turned_away.note(Ground.USER_RATE, name, self._clock.now())
        advice = "try again later" + ", or with fewer recipients" * rate.is_quota
        raise Refused(451, "4.7.1", f"This login may send {rate} at most; {advice}")

"""A new message's rows."""

from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.core.ids import Ids
from relay.core.keys import lane_suffix
from relay.core.model import NO_OPTIONS, Content, Message, Options, Recipient
from relay.core.pacing.weights import slot_count
from relay.store.change import Arrival


class Addressee(NamedTuple):
    address: str
    notify: str = ""
    orcpt: str = ""
    alias: str = ""


class Arrivals:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, rng: Random, ids: Ids) -> None:
        self._settings, self._clock, self._rng, self._ids = settings, clock, rng, ids

    def message(
        self,
        sender: str,
        count: int,
        mail_class: str,
        options: Options = NO_OPTIONS,
        lifetime: float | None = None,
    ) -> Message:
        now, lifetime = self._clock.now(), lifetime or self._settings().mail_class(mail_class).lifetime
        expires = round(max(now, options.send_at) + lifetime, 3)  # Whole milliseconds are stored exactly.
        return Message(
            self._ids.take(count, now), count, sender, mail_class, now, expires, 0, options=options
        )

    def arrival(
        self, message: Message, content: Content, addressees: Sequence[Addressee], author: str = ""
    ) -> Arrival:
        """`author` is the domain of the From field, if it is known."""
        settings = self._settings()
        message.size = len(content.head) + 2 + content.body_size
        due = max(message.created, message.options.send_at)
        notice = settings.mail_class(message.mail_class).delay_notice
        deadline = min(round(due + notice, 3), message.expires) if notice else message.expires
        sources = settings.sources
        slot = self._rng.randrange(slot_count([one.weight for one in sources])) if sources else 0
        suffix = lane_suffix(message.mail_class, domain_of(message.sender), message.user, slot, author)
        rows = [
            Recipient(
                number,
                message,
                address,
                domain_of(address) + suffix,
                due,
                deadline,
                notify,
                orcpt,
                alias=alias,
            )
            for number, (address, notify, orcpt, alias) in enumerate(addressees, message.id)
        ]
        return Arrival(message, content, rows)

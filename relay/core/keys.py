"""The typed names of lanes, and of the things that can hold a lane back."""

import hashlib
import sys
from collections.abc import Iterable
from enum import StrEnum
from typing import Final, NamedTuple

import msgspec

EVERYWHERE: Final = "*"
NOWHERE: Final = "nowhere"  # The site of mail whose outcome needs no connection.
# In place of a From domain that the user may not send as. Such mail leaves only by a route that rewrites it.
FOREIGN_AUTHOR: Final = "!"
_LONGEST_SITE_NAME: Final = 300


class Traits(NamedTuple):
    """What a receiver can tell mail apart by. As a pattern, None matches any value."""

    domain: str | None = None  # The recipient's.
    user: str | None = None
    sender_domain: str | None = None  # The envelope's.
    author: str | None = None  # The From field's domain.

    def covers(self, other: "Traits") -> bool:
        return all(own is None or own == theirs for own, theirs in zip(self, other, strict=True))

    def common(self, other: "Traits") -> "Traits":
        """The narrowest pattern that covers both."""
        return Traits(*(own if own == theirs else None for own, theirs in zip(self, other, strict=True)))


ANY_MAIL: Final = Traits()


class LaneKey(NamedTuple):
    """A lane is the mail that always waits and travels together.

    Its key holds everything that a route, a pause, a priority or a receiver's block can depend on. So the
    queue is read lane by lane, and mail that must wait is never in the way of mail that can go.
    """

    domain: str
    mail_class: str
    sender_domain: str
    user: str
    slot: int  # Picks among [[sources]] by their weights.
    author: str
    source: str = ""  # In place of a slot: the address that greylisted mail must return from.

    @classmethod
    def parse(cls, stored: str) -> "LaneKey":
        # Many lanes share these words, so each is kept once.
        domain, mail_class, sender_domain, user, slot, *author = map(sys.intern, stored.split(" "))
        number, source = (int(slot), "") if slot.isdigit() else (0, slot)
        return cls(
            domain, mail_class, sender_domain, user, number, author[0] if author else sender_domain, source
        )

    def kept_to(self, source: str) -> str:
        """The stored key of the lane for such mail that has been greylisted at this address."""
        return self.domain + lane_suffix(self.mail_class, self.sender_domain, self.user, source, self.author)

    @property
    def traits(self) -> Traits:
        return Traits(self.domain, self.user, self.sender_domain, self.author)


def lane_suffix(mail_class: str, sender_domain: str, user: str, slot: int | str, author: str) -> str:
    """A recipient's domain and this make a stored LaneKey. The author is left out if it is the sender's."""
    suffix = f" {mail_class} {sender_domain} {user} {slot}"
    return f"{suffix} {author}" if author and author != sender_domain else suffix


class Kind(StrEnum):
    PAUSE = "pause"  # An operator's pause.
    LIMIT = "limit"  # An operator's limit.
    SITE = "site"  # A site's connections, rates and quotas.
    DOMAIN_CAP = "domain_cap"  # The caps that the settings give one domain.
    DOMAIN = "domain"  # An outage of a domain's DNS or TLS policy.
    HOSTS = "hosts"  # An outage of an exact set of hosts.
    REFUSALS = "refusals"  # A site refuses or throttles the mail that has certain traits.
    AUTHOR = "author"  # The From field may not leave by this route.
    WARM_UP = "warm_up"  # A new source address's allowance at a site.
    ELSEWHERE = "elsewhere"  # In a cluster: a way out that is another relay's, or no relay's.
    SENDER = "sender"  # Something about a user or its From domain that a person must mend.


class Key(NamedTuple):
    """Names one thing that can hold mail back."""

    kind: Kind
    destination: str  # As commands, events and the API name it: a domain, "mx:…", "route:NAME" or "*".
    source: str = ""  # Our address, if it is about only one of them.
    mail_class: str = ""
    traits: Traits = ANY_MAIL

    def stored(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def parse(cls, stored: str) -> "Key":
        return msgspec.json.decode(stored, type=cls)


def route_site(name: str) -> str:
    return f"route:{name}"


def route_named_by(destination: str) -> str | None:
    return destination.removeprefix("route:") if destination.startswith("route:") else None


def hosts_site(hosts: Iterable[str]) -> str:
    """The name of a set of MX hosts. A stranger's DNS chooses them, so its length is bounded."""
    names = sorted(hosts)
    whole = ",".join(names)
    if len(whole) <= _LONGEST_SITE_NAME:
        return f"mx:{whole}"
    return f"mx:{names[0]},+{hashlib.blake2b(whole.encode(), digest_size=8).hexdigest()}"

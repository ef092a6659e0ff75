"""Who is sending, and to whom."""

import ipaddress

import msgspec

from relay.config.aliases import Aliases
from relay.core.ids import MOST_RECIPIENTS
from relay.core.model import Recipient
from relay.core.refused import Refused
from relay.core.suppression.rules import Suppressed
from relay.queue.arrivals import Addressee


def subscriber(address: str) -> str:
    """What limits for one client count by: whoever has one IPv6 address has all of its /64."""
    return str(ipaddress.IPv6Network((address, 64), strict=False)) if ":" in address else address


class Client(msgspec.Struct):
    address: str  # An IP address; empty for a command run on this machine.
    trusted: bool  # It may relay: it is on a trusted network, or logged in.
    user: str = ""
    name: str = ""  # From EHLO.
    protocol: str = "HTTP"  # For the Received field (RFC 3848).
    mail_class: str = "default"
    accepts_bad_recipients: bool = False
    token: bytes = b""  # The digest of the token that an SMTP client logged in with.


class Envelope(msgspec.Struct):
    client: Client
    sender: str
    sender_domain: str
    envid: str = ""
    ret: str = ""
    named: set[str] = set()  # As the client gave them, in lower case, with those refused for good.
    aliases: Aliases | None = None  # Their files are looked at once for a message, at its first recipient.
    addressees: dict[str, Addressee] = {}  # After aliases, by address.
    doomed: dict[str, Refused] = {}  # Those of them that were accepted only to be reported as failed.
    discarded: tuple[str, ...] = ()  # Those of them that are aliases for /dev/null.
    listed: dict[str, list[Suppressed]] = {}  # Entries whose effect depends on the class.
    answers: list[Recipient] = []  # If the mail is for a return path: the rows that were sent with it.
    is_for_loop: bool = False  # The mail is for a feedback loop's address.
    most_recipients: int = MOST_RECIPIENTS  # A message with more could never fit its user's quotas.
    dns_patience: float = 1.0  # Seconds left for look-ups at RCPT.

    @property
    def is_report(self) -> bool:
        """Then it is a stranger's mail, whoever brought it."""
        return self.is_for_loop or bool(self.answers)

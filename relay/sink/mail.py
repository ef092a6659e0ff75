"""A received message, and the parts of it that a test or a person looks at."""

import email
import email.policy
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from email.message import EmailMessage, MIMEPart
from functools import cached_property
from typing import NamedTuple

from relay.sink.links import links_in_html, links_in_text


class Attachment(NamedTuple):
    filename: str
    content_type: str
    content: bytes


@dataclass
class Mail:
    sender: str  # Empty for the null sender.
    recipients: list[str]
    raw: bytes = field(repr=False)  # Without dot-stuffing.
    _: KW_ONLY
    # Keywords are in upper case; one without a value has "".
    mail_parameters: dict[str, str] = field(default_factory=dict)
    rcpt_parameters: dict[str, dict[str, str]] = field(default_factory=dict)  # By recipient.
    tls: bool = False
    login: str = ""  # The user's name.
    client: str = ""  # Its IP address.
    helo: str = ""
    connection: int = 0  # Which of the sink's connections, from 1.
    time: float = 0.0

    @cached_property
    def parsed(self) -> EmailMessage:
        return email.message_from_bytes(self.raw, policy=email.policy.default)

    @cached_property
    def subject(self) -> str:
        return str(self.parsed.get("Subject", ""))

    @cached_property
    def text(self) -> str:
        """The plain body, decoded, with LF line ends. Empty if there is none."""
        return self._body("plain")

    @cached_property
    def html(self) -> str:
        return self._body("html")

    @cached_property
    def links(self) -> list[str]:
        """The HTML body's link targets, then the plain body's web addresses, each once."""
        return list(dict.fromkeys([*links_in_html(self.html), *links_in_text(self.text)]))

    @cached_property
    def attachments(self) -> list[Attachment]:
        return [
            Attachment(part.get_filename(""), part.get_content_type(), _content(part))
            for part in self.attached_parts
        ]

    @property
    def attached_parts(self) -> list[MIMEPart]:
        """Every part but the two bodies, inline images included."""
        bodies = [self.parsed.get_body((subtype,)) for subtype in ("plain", "html")]
        return [part for part in _leaves(self.parsed) if not any(part is body for body in bodies)]

    def _body(self, subtype: str) -> str:
        part = self.parsed.get_body((subtype,))
        if part is None:
            return ""
        try:
            text = str(part.get_content())
        except LookupError:  # Its charset is unknown.
            text = _content(part).decode(errors="replace")
        return text.replace("\r\n", "\n")


@dataclass(kw_only=True)
class Transaction(Mail):
    """What the client has said so far, as a script's functions see it. `raw` is empty until the end."""

    recipient: str = field(default="", repr=False)  # The one that RCPT last named.
    password: str = field(default="", repr=False)  # Or the bearer token.
    mechanism: str = field(default="", repr=False)
    earlier: int = field(default=0, repr=False)  # Messages already taken on this connection.


def _leaves(part: MIMEPart) -> Iterator[MIMEPart]:
    """An attached message is one leaf."""
    if part.get_content_maintype() == "multipart":
        for inner in part.iter_parts():
            yield from _leaves(inner)
    else:
        yield part


def _content(part: MIMEPart) -> bytes:
    if part.is_multipart():
        return b"".join(inner.as_bytes(policy=email.policy.SMTPUTF8) for inner in part.iter_parts())
    content = part.get_payload(decode=True)
    return content if isinstance(content, bytes) else b""

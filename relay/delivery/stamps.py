"""What one attempt adds to a message so that we hear what became of it: a return path, and header fields."""

import hashlib
import re
from functools import lru_cache
from typing import Final

import msgspec

from relay.config.settings import Route, Settings
from relay.core.address import domain_of
from relay.core.bounces.provider_ids import ECHO_FIELDS, with_echo
from relay.core.bounces.return_path import seal
from relay.core.mime.header_edits import set_fields, signed_names, without
from relay.core.mime.header_encoding import custom_field, field
from relay.core.mime.headers import field_value, field_values
from relay.core.model import Content, Recipient
from relay.core.suppression.links import PATH, Links, Subscription

_END_OF_FIELD: Final = re.compile(rb"\n(?![ \t])")
_NOT_IN_AN_IDENTIFIER: Final = re.compile(r"[^\w.-]", re.ASCII)
_ONE_CLICK: Final = b"List-Unsubscribe-Post: List-Unsubscribe=One-Click\r\n"  # RFC 8058 §3.1


class Stamps:
    def __init__(self, secret: bytes) -> None:
        self._secret, self._links = secret, Links(secret)

    def stamped(
        self, settings: Settings, route: Route | None, row: Recipient, content: Content, own_host: str = ""
    ) -> tuple[str, Content]:
        """The envelope sender and the content, for a transaction whose first recipient is `row`.

        `own_host` is the author's own host for return paths. A provider that reports back would not know it.
        """
        message, head, added = row.message, content.head, b""
        sender, is_personal = message.sender, message.options.unsubscribe_link
        if route and route.feedback:
            head = _with_echo(head, route, route.feedback.provider, message.id)
        if not sender:
            sender = str(route.bounce_sender) if route and route.bounce_sender else ""
        else:
            if domain := settings.feedback.domain:
                ours = seal(self._secret, message.id, row.address if is_personal else domain_of(row.address))
                host = own_host if own_host and not (route and route.feedback) else domain
                sender, added = f"{ours}@{host}", f"X-Feedback-Seal: {ours}\r\n".encode()
                if not (route and route.hosts) and _may_add(head, b"feedback-id"):
                    added += _feedback_id(message.tag, message.mail_class, domain_of(message.sender), domain)
            if is_personal and settings.public.url and _may_link(head, route):
                if field_value(head, b"list-unsubscribe-post") is not None:  # RFC 8058 §3.1 allows only one.
                    head = without(head, b"list-unsubscribe-post")
                added += self._unsubscribe_fields(settings.public.url, row)
            if route and route.rewrite_from:
                sender = route.rewrite_from
        if added:  # They go under our Received field, which is the first.
            first = _END_OF_FIELD.search(head)
            at = first.end() if first else 0
            head = head[:at] + added + head[at:]
        if head is content.head:
            return sender, content
        return sender, msgspec.structs.replace(content, head=head)

    def _unsubscribe_fields(self, url: str, row: Recipient) -> bytes:
        message = row.message
        token = self._links.token(
            Subscription(message.id, row.address, domain_of(message.sender), message.user)
        )
        return field(b"List-Unsubscribe", f"<{url.rstrip('/')}{PATH}{token}>".encode()) + _ONE_CLICK


def _is_signed(head: bytes, name: bytes) -> bool:
    """A signature of the application's that names a field breaks if that field is added or changed."""
    return any(name in signed_names(signature) for signature in field_values(head, b"dkim-signature"))


def _may_add(head: bytes, name: bytes) -> bool:
    return field_value(head, name) is None and not _is_signed(head, name)


def _may_link(head: bytes, route: Route | None) -> bool:
    if route and "list-unsubscribe" in map(str.lower, route.headers):
        return False
    return _may_add(head, b"list-unsubscribe") and not _is_signed(head, b"list-unsubscribe-post")


def _with_echo(head: bytes, route: Route, provider: str, message: int) -> bytes:
    name = ECHO_FIELDS[provider].lower()
    for own, text in route.headers.items():
        if own.lower() == name:  # The preparer leaves this one to us, or it would replace the queue id.
            head = set_fields(head, custom_field(own, text))
    return head if _is_signed(head, name.encode()) else with_echo(head, provider, message)


@lru_cache(maxsize=1024)
def _feedback_id(tag: str, mail_class: str, sender_domain: str, feedback_domain: str) -> bytes:
    """Gmail counts complaints by up to three identifiers, and then the sender's of 5 to 15 characters."""
    parts = [_NOT_IN_AN_IDENTIFIER.sub("-", part)[:64] for part in (tag, mail_class, sender_domain) if part]
    sender_id = hashlib.sha256(feedback_domain.encode()).hexdigest()[:12]
    return f"Feedback-ID: {':'.join(parts)}:{sender_id}\r\n".encode()

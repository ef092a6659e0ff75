"""What admission reads from a message's header fields, and what it adds to them."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec

from relay.config.settings import Settings
from relay.core.address import BadAddress, parse_domain
from relay.core.mime.header_edits import without
from relay.core.mime.headers import LONGEST_FROM, author_domain, decoded, field_value, field_values, mail_date
from relay.core.mime.mailboxes import exposed_domains
from relay.core.mime.required_fields import has_author, has_message_id, mended
from relay.core.refused import Refused
from relay.core.replies.reply import clean_text
from relay.core.steering import FIELD_NAMES, refuse_if_misspelt
from relay.intake.envelope import Client, Envelope

_STEERING: Final = tuple(name.lower().encode() for name in FIELD_NAMES)
_BLIND: Final = (b"bcc", b"resent-bcc")  # RFC 5322 §3.6.3: the other recipients must not see these.
_WANTED: Final = re.compile(
    rb"\n(received|from|date|message-id|subject|x-relay-[\w-]{1,30}|%s)[ \t]*:([^\r]*(?:\r\n[ \t][^\r]*)*)"
    % b"|".join(_BLIND),
    re.IGNORECASE,
)
_LONGEST_READ: Final = 2000  # Of a subject or a Message-ID.
_LONGEST_STEERING: Final = 65_536  # Far past what is valid, however it is encoded.
_LONGEST_KEPT: Final = 300


class Head(msgspec.Struct, gc=False):
    fields: bytes  # Without Bcc and the steering fields.
    steering: list[tuple[str, str]]
    subject: str
    message_id: str | None
    has_date: bool
    author: str  # The domain of the From field; empty unless there is just one.


def read_head(head: bytes, settings: Settings, sender: str, *, trusted: bool) -> Head:
    """A trusted client's From, Date and Message-ID are mended first, if they need it."""
    most = settings.limits.header_count
    if (lines := head.count(b"\n")) > most and lines - head.count(b"\n ") - head.count(b"\n\t") > most:
        raise Refused(552, "5.3.4", f"The message has more than {most} header fields")
    read, is_sound = _read(head, settings, trusted)
    if is_sound or not trusted:
        return read
    again, _ = _read(mended(read.fields, sender, settings.hostname), settings, trusted)
    return msgspec.structs.replace(again, steering=read.steering)


def _read(head: bytes, settings: Settings, trusted: bool) -> tuple[Head, bool]:
    """Also says whether From, Date and Message-ID need no mending, which one pass can tell."""
    limits, authors, is_sound = settings.limits, [], True
    hops, has_date, subject, message_id, steering = 0, False, "", None, []
    unwanted: set[bytes] = set()
    for given, folded in _WANTED.findall(b"\n" + head):
        name = given.lower()
        if name == b"received":
            hops += 1
        elif name == b"from":
            authors.append(folded.replace(b"\r\n", b"").strip())
            is_sound = is_sound and has_author(folded.rstrip())
        elif name == b"date":
            has_date, is_sound = True, is_sound and bool(folded.strip())
        elif name == b"subject":
            subject = _text(folded[:_LONGEST_READ])
        elif name == b"message-id":
            is_sound = is_sound and bool(has_message_id(folded))
            message_id = clean_text(_text(folded[:_LONGEST_READ]), _LONGEST_KEPT)
        elif name in _BLIND:
            unwanted.add(name)
        elif name in _STEERING:
            unwanted.add(name)
            steering.append((name.decode(), _text(folded[:_LONGEST_STEERING])))
        elif trusted:
            refuse_if_misspelt(given.decode())
    if hops > limits.hops:  # RFC 5321 §6.3
        raise Refused(554, "5.4.6", f"The message has made more than {limits.hops} hops, so it is looping")
    read = Head(
        without(head, *unwanted) if unwanted else head,
        steering,
        clean_text(subject, _LONGEST_KEPT),
        message_id,
        has_date,
        author_domain(authors),
    )
    return read, bool(authors) and is_sound


def _text(folded: bytes) -> str:
    return decoded(folded.replace(b"\r\n", b"").strip())


def is_authored_by(may_send_as: Callable[[str], bool], head: Head) -> bool:
    """Whether the From field is in the user's domains, however a receiver reads it."""
    if not (head.author and may_send_as(head.author)):
        return False
    value = field_value(head.fields, b"from") or b""
    if value.count(b"@") == 1:
        return True
    try:
        domains = {parse_domain(domain.decode(errors="replace")).lower() for domain in exposed_domains(value)}
    except BadAddress:
        return False
    return all(map(may_send_as, domains))


def may_name(is_sought: Callable[[str], bool], head: Head) -> bool:
    """Whether a receiver might take such a domain for the author's, even in a malformed From field."""
    if head.author:
        return is_sought(head.author)
    value = b",".join(field_values(head.fields, b"from"))
    if len(value) > LONGEST_FROM:  # It is not read, so it could name anyone.
        return True
    for domain in exposed_domains(value):
        with suppress(BadAddress):
            if is_sought(parse_domain(domain.decode(errors="replace").rstrip(".")).lower()):
                return True
    return False


def class_by_rules(settings: Settings, envelope: Envelope, head: Head) -> str | None:
    client = envelope.client
    for rule in settings.rules:
        if (
            (rule.subject is None or head.subject in rule.subject)
            and (rule.sender is None or envelope.sender in rule.sender)
            and (rule.networks is None or client.address in rule.networks)
            and (rule.users is None or (client.user and client.user in rule.users))
            and all(
                any(
                    decoded(value[:_LONGEST_READ]) in patterns
                    for value in field_values(head.fields, name.encode())
                )
                for name, patterns in rule.headers.items()
            )
        ):
            return rule.mail_class
    return None


def stamped(
    head: Head, client: Client, hostname: str, name: str, only_recipient: str, now: float
) -> tuple[bytes, str]:
    """The fields under our trace field (RFC 5321 §4.4) and whatever they lacked; and the Message-ID."""
    date = mail_date(now)
    literal = f"[IPv6:{client.address}]" if ":" in client.address else f"[{client.address}]"
    origin = f"from {client.name or literal} ({literal})\r\n\t" if client.address else ""
    # Naming one of several recipients would show it to the others.
    target = f"\r\n\tfor <{only_recipient}>" if only_recipient.isascii() and only_recipient else ""
    added = f"Received: {origin}by {hostname} with {client.protocol} id {name}{target};\r\n\t{date}\r\n"
    if not head.has_date:
        added += f"Date: {date}\r\n"
    message_id = head.message_id
    if message_id is None:
        message_id = f"<{name}@{hostname}>"
        added += f"Message-ID: {message_id}\r\n"
    return added.encode() + head.fields, message_id

"""What sendmail makes of its input: the envelope, and a message that can leave this machine."""

import os
import pwd
import re
from collections.abc import Mapping
from typing import BinaryIO, Final

import msgspec

from relay.cli.sendmail.options import Failure, Options
from relay.core.address import BadAddress, envelope_address
from relay.core.mime.header_edits import without
from relay.core.mime.header_encoding import ADDRESS_FIELDS, field, named_address
from relay.core.mime.headers import decoded, field_value, field_values, fields, mail_date, value_of
from relay.core.mime.incoming import BYTE_ORDER_MARKS, content_of, wide_encoding
from relay.core.mime.mailboxes import Entry, entries
from relay.core.mime.wire import blocks, stuffed, unstuffed
from relay.core.model import Content

LARGEST: Final = 250_000_000
_HAS_HEADER: Final = re.compile(
    rb"(?im)^(?:\r?\n|(?:%s)?(?:resent-)?(?:from|to|b?cc|subject)[ \t]*:)" % BYTE_ORDER_MARKS
)
# Other text, such as "Backup server", is a name: with a domain after it, it would still be no address.
_is_login: Final = re.compile(rb"[\w.+$-]+").fullmatch
_LONE_DOTS: Final = (b".\n", b".\r\n", b".")


def read_input(stream: BinaryIO, *, dot_ends: bool) -> bytes:
    if dot_ends:
        data = bytearray()
        while (line := stream.readline(LARGEST + 1 - len(data))) and line not in _LONE_DOTS:
            data += line
        message = bytes(data)
    else:
        message = stream.read(LARGEST + 1)
    if len(message) > LARGEST:
        raise Failure(os.EX_DATAERR, f"the message is larger than {LARGEST} bytes")
    return message


def _addresses(values: list[bytes]) -> list[str]:
    return [
        entry.address.decode(errors="surrogateescape")
        for value in values
        for entry in entries(value)
        if entry.address
    ]


def account(uid: int) -> tuple[str, str]:
    """The login name and the full name. A container's user often has neither."""
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return f"uid{uid}", ""
    return user.pw_name, user.pw_gecos.partition(",")[0]


class Envelope(msgspec.Struct):
    sender: str | None  # Unchecked. None stands for the user's login name.
    full_name: str  # For the From field, if the message has none.
    parameters: list[str]  # Of MAIL.
    recipients: dict[str, list[str]]  # Unchecked, each with its parameters for RCPT.

    def __post_init__(self) -> None:
        """It may come from the spool, where a line break could have been put in to add a command."""
        words = [*self.parameters, *(word for own in self.recipients.values() for word in own)]
        if not "".join(words).isprintable():
            raise ValueError("a parameter has a control character")
        os.fsencode("".join([self.sender or "", self.full_name, *self.recipients]))  # As any argument can be.


def content_from(message: bytes) -> Content:
    if codec := wide_encoding(message):  # As Windows PowerShell writes its files.
        message = message.decode(codec, "replace").encode()
    message = message.replace(b"\r\r\n", b"\r\n")  # Converted twice, each line would end the header.
    # A script's output has no header, even if its first line has a colon, as a time or a URL does.
    return content_of(message if _HAS_HEADER.search(message) else b"\r\n" + message)


def envelope_from(options: Options, head: bytes) -> Envelope:
    named = list(map(os.fsencode, options.recipients))
    if options.from_headers:
        names = [b"to", b"cc", b"bcc"]
        resent = [b"resent-" + name for name in names]  # RFC 5322 §3.6.6
        if any(field_values(head, name) for name in resent):
            names = resent
        named += [value for name in names for value in field_values(head, name)]
    if not (recipients := _addresses(named)):
        raise Failure(os.EX_DATAERR, "no recipients: no address is in the arguments or, with -t, the header")
    own_name = os.environ.get("NAME", account(os.getuid())[1]) if options.sender is None else ""
    return Envelope(
        options.sender,
        options.full_name or own_name,
        as_words({"RET": options.ret, "ENVID": options.envid}),
        dict.fromkeys(recipients, as_words({"NOTIFY": options.notify})),
    )


def as_words(parameters: Mapping[str, str]) -> list[str]:
    """Those that ask for reports (RFC 3461). The others follow from the message."""
    return [
        f"{name}={parameters[name]}" for name in ("RET", "ENVID", "NOTIFY", "ORCPT") if parameters.get(name)
    ]


def completed_recipient(recipient: str, words: list[str], domain: str, has_dsn: bool) -> str:
    """The argument of RCPT, with a domain for a bare name. Raises BadAddress.

    The name goes along as the original recipient, which tells the relay to look it up in its aliases file.
    """
    has_original = any(word.upper().startswith("ORCPT=") for word in words)
    if has_dsn and _is_login(os.fsencode(recipient)) and not has_original:
        words = [*words, f"ORCPT=rfc822;{recipient.replace('+', '+2B')}"]
    return " ".join([f"TO:<{envelope_address(recipient, domain)}>", *words])


class Letter:
    """Bare names stay bare until the relay has said what its domain is."""

    def __init__(self, content: Content, envelope: Envelope, uid: int) -> None:
        self._head, self.body = without(content.head, b"bcc", b"resent-bcc"), content.body
        self.envelope, self._uid = envelope, uid

    def sender(self, domain: str) -> str:
        given = self.envelope.sender
        found = [account(self._uid)[0]] if given is None else _addresses([os.fsencode(given)])
        try:
            if len(found) > 1:
                raise BadAddress("there must be only one")
            return envelope_address(found[0], domain) if found else ""
        except BadAddress as error:
            raise Failure(os.EX_DATAERR, f"bad sender address: {error}") from None

    def make_repeatable(self) -> None:
        """With an idempotency key, it is safe to offer the message again after its 250 was lost."""
        if field_value(self._head, b"x-relay-idempotency-key") is None:
            self._head = b"X-Relay-Idempotency-Key: %s\r\n" % os.urandom(16).hex().encode() + self._head

    def to_keep(self, now: float) -> list[bytes]:
        """The message in pieces, for the spool. It gets its date now, and not when the relay takes it."""
        has_date = field_value(self._head, b"date") is not None
        date = b"" if has_date else f"Date: {mail_date(now)}\r\n".encode()
        return [date, self._head, b"\r\n", *unstuffed(blocks(self.body))]

    def head(self, domain: str) -> bytes:
        """Dot-stuffed like `body`, and with the empty line that ends it."""
        head = b"".join(
            _qualified(name, whole, domain.encode()) if name in ADDRESS_FIELDS else whole
            for name, whole in fields(self._head)
        )
        if field_value(head, b"from") is None:
            author = self.sender(domain) or f"{account(self._uid)[0]}@{domain}"
            name = " ".join(self.envelope.full_name.split())
            head += field(b"From", named_address(os.fsencode(name), author.encode()))
        return stuffed(head) + b"\r\n"


def _qualified(name: bytes, whole: bytes, domain: bytes) -> bytes:
    """Cron writes "From: root (Cron Daemon)", which receivers refuse. Any other field keeps every byte."""
    named = list(entries(value_of(whole)))
    addresses = [entry.address for entry in named if entry.address]
    # In "From: Lee, Ana <ana@example.net>", the first word is part of a name and not a second author.
    if not any(map(_is_login, addresses)) or (name == b"from" and len(addresses) > 1):
        return whole
    value = b" ".join(_written(entry, domain) for entry in named)
    return field(whole.partition(b":")[0], value.strip())


def _written(entry: Entry, domain: bytes) -> bytes:
    name = decoded(entry.name).encode() if b"=?" in entry.name else entry.name
    if not entry.address:
        return (named_address(name, b"").removesuffix(b" <>") if entry.end == b":" else b"") + entry.end
    address = b"%s@%s" % (entry.address, domain) if _is_login(entry.address) else entry.address
    return named_address(name, address) + entry.end

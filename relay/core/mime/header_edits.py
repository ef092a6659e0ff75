"""Changing a head. Fields that need no change keep every byte."""

import re
from collections.abc import Callable
from typing import Final

from relay.core.mime.header_encoding import LONGEST_WORD, ascii_value, field, folded, named_address
from relay.core.mime.headers import LONGEST_FROM, decoded, field_values, fields, value_of
from relay.core.mime.mailboxes import Entry, entries, exposed_domains
from relay.core.mime.wire import LONGEST_LINE, has_long_line

_SIGNED_NAMES: Final = re.compile(rb"(?:\A|;)\s*h\s*=([^;]*)")


def signed_names(signature: bytes) -> set[bytes]:
    """The fields that the value of a DKIM-Signature covers, in lower case (RFC 6376 §3.5)."""
    return {
        name
        for names in _SIGNED_NAMES.findall(signature)
        for name in b"".join(names.lower().split()).split(b":")
    }


def without(head: bytes, *names: bytes) -> bytes:
    return b"".join(whole for name, whole in fields(head) if name not in names)


def without_matching(head: bytes, is_unwanted: Callable[[str], bool]) -> bytes:
    """A signature that covered such a field goes too: a broken one looks worse to a receiver than none."""
    present = fields(head)
    unwanted = {name for name, _ in present if is_unwanted(name.decode("latin-1"))}
    return b"".join(
        whole
        for name, whole in present
        if name not in unwanted
        and not (name == b"dkim-signature" and unwanted & signed_names(value_of(whole)))
    )


def set_fields(head: bytes, new: bytes) -> bytes:
    """With the fields in `new` at the end, in place of any that have their names."""
    return without(head, *(name for name, _ in fields(new))) + new


def fitted(head: bytes, *, ascii_only: bool) -> bytes:
    """With lines over 998 bytes folded and, if asked, all that is not ASCII encoded."""
    if (head.isascii() or not ascii_only) and not has_long_line(head):
        return head
    return b"".join(_fitted_field(name, whole, ascii_only) for name, whole in fields(head))


def _fitted_field(name: bytes, whole: bytes, ascii_only: bool) -> bytes:
    must_encode = ascii_only and not whole.isascii()
    if not (must_encode or has_long_line(whole)):
        return whole
    written_name, colon, _ = whole.partition(b":")
    if not colon or len(written_name) > LONGEST_WORD:  # No fold or encoding is legal in a name.
        return whole
    if must_encode or max(map(len, whole.split())) > LONGEST_WORD:
        return field(written_name, ascii_value(name, value_of(whole)))
    return b"\r\n".join(folded(line) if len(line) > LONGEST_LINE else line for line in whole.split(b"\r\n"))


def _mailboxes(head: bytes, name: bytes) -> list[Entry]:
    value = b",".join(field_values(head, name))
    return [entry for entry in entries(value) if entry.address] if len(value) <= LONGEST_FROM else []


def rewrite_from(head: bytes, address: str) -> bytes:
    """From and Sender become the address. The author stays as the name and, by default, as Reply-To."""
    new = address.encode()
    authors, senders = _mailboxes(head, b"from"), _mailboxes(head, b"sender")
    is_clear = len(authors) == 1 and len(exposed_domains(b",".join(field_values(head, b"from")))) == 1
    is_author = is_clear and authors[0].address.lower() == new.lower()
    if is_author and all(sender.address.lower() == new.lower() for sender in senders):
        return head
    added = field(b"Sender", new) if senders else b""
    if not is_author:
        names = [decoded(author.name or author.address).encode() for author in authors]
        added = field(b"From", named_address(b", ".join(names), new)) + added
        reachable = [
            named_address(decoded(author.name).encode(), author.address)
            for author in authors
            if b"@" in author.address
        ]
        if reachable and not any(field_values(head, b"reply-to")):
            added += field(b"Reply-To", b", ".join(reachable))
    # Every signature covers From, and a broken one looks worse to a receiver than none.
    return set_fields(without(head, b"dkim-signature", b"sender"), added)

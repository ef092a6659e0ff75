"""The commands that open a transaction: MAIL, RCPT and DATA."""

from collections.abc import Container, Sequence

import msgspec

from relay.core.model import Recipient
from relay.delivery.outgoing import Outgoing


class Mail(msgspec.Struct, gc=False):
    """What one transaction sends."""

    sender: str
    rows: Sequence[Recipient]
    outgoing: Outgoing
    author: str  # The domain of the From field, which a refusal may name.


def envelope(mail: Mail, extensions: Container[str]) -> list[str]:
    """`extensions` are the host's, in lower case."""
    sender, rows, outgoing = mail.sender, mail.rows, mail.outgoing
    first = f"MAIL FROM:<{sender}>"
    if "size" in extensions:
        first += f" SIZE={outgoing.size}"
    if outgoing.eight_bit and "8bitmime" in extensions:
        first += " BODY=8BITMIME"
    is_utf8 = "smtputf8" in extensions and (outgoing.utf8 or not (sender + rows[0].address).isascii())
    if is_utf8:
        first += " SMTPUTF8"
    if "dsn" not in extensions:
        return [first + "\r\n", *[f"RCPT TO:<{row.address}>\r\n" for row in rows], "DATA\r\n"]
    options = rows[0].message.options  # RFC 3461 §5.2.1: pass the sender's wishes on.
    commands = [first + _parameter("RET", options.ret) + _parameter("ENVID", options.envid) + "\r\n"]
    for row in rows:
        notify = "NEVER" if sender and not row.message.sender else row.notify  # Under bounce_sender.
        orcpt = row.orcpt if is_utf8 or row.orcpt.isascii() else ""
        commands.append(
            f"RCPT TO:<{row.address}>{_parameter('NOTIFY', notify)}{_parameter('ORCPT', orcpt)}\r\n"
        )
    return [*commands, "DATA\r\n"]


def _parameter(name: str, value: str) -> str:
    return f" {name}={value}" if value else ""

"""Lines of a message, and the dot-stuffed form in which SMTP carries them (RFC 5321 §4.5.2)."""

import codecs
import re
from collections.abc import Iterable, Iterator
from mmap import mmap
from typing import Final

Body = bytes | mmap

LONGEST_LINE: Final = 998  # Without its CRLF, RFC 5322 §2.1.1.
BLOCK_SIZE: Final = 1 << 16

_LEADING_DOT: Final = re.compile(rb"\n\.")  # Scans in a third of the time that `bytes.replace` takes.


def has_long_line(body: Body, start: int = 0, end: int | None = None) -> bool:
    end = len(body) if end is None else end
    last_break, reach = body.rfind, LONGEST_LINE + 2
    while end - start > reach:
        if not (start := last_break(b"\n", start, start + reach) + 1):
            return True
    return end - max(start, last_break(b"\n", start, end) + 1) > LONGEST_LINE


def is_utf8(pieces: Iterable[bytes]) -> bool:
    """Whether the pieces, joined, are well-formed UTF-8."""
    try:
        for _ in codecs.iterdecode(pieces, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def with_crlf(text: bytes) -> bytes:
    """With each bare CR or LF made a CRLF."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text.replace(b"\n", b"\r\n")


def blocks(body: Body, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Pieces of bounded size. None ends inside a CRLF or inside a quoted-printable "=XX"."""
    end = len(body) if end is None else end
    while end - start > BLOCK_SIZE:
        block = body[start : start + BLOCK_SIZE]
        size = block.rfind(b"\n") + 1 or max(block.rfind(b"=", -3), 0) or len(block.removesuffix(b"\r"))
        yield block[:size]
        start += size
    if start < end:
        yield body[start:end]


def stuffed(lines: bytes) -> bytes:
    lines = _LEADING_DOT.sub(b"\n..", lines)
    return b"." + lines if lines.startswith(b".") else lines


def unstuffed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The pieces may be cut anywhere, but none is empty."""
    starts_line = True
    for piece in pieces:
        plain = _LEADING_DOT.sub(b"\n", piece) if b"." in piece else piece
        yield plain.removeprefix(b".") if starts_line else plain
        starts_line = piece.endswith(b"\n")

"""Turning what a client sends into the wire form that the queue stores: CRLF ends, dots stuffed."""

import codecs
import io
import re
from typing import Final

from relay.core.mime.wire import LONGEST_LINE, has_long_line, with_crlf
from relay.core.model import Content, Trait

_END: Final = b"\r\n.\r\n"
_LINE_BREAK: Final = re.compile(rb"[\r\n]")
# A single dot after a bare LF was not stuffed by the client; a dot alone must not become an end of data.
_UNSTUFFED_DOT: Final = re.compile(rb"\n\.(?:(?<!\r\n\.)(?!\.)|(?![^\r\n]))")
# Editors start a file with a byte order mark, so a header built from templates can have one on any line.
# The second form is the first after it was read as Latin-1 and encoded again.
BYTE_ORDER_MARKS: Final = rb"(?:\xef\xbb\xbf|\xc3\xaf\xc2\xbb\xc2\xbf){1,3}"
_MARKED_LINE: Final = re.compile(rb"\n" + BYTE_ORDER_MARKS)
_FIELD_NAME: Final = rb"[!-9;-~]{1,997}[ \t]{0,9}:"
_MBOX_LINE: Final = re.compile(rb"\r\n(?:%s)?>?From (?![ \t]*:)[^\r]*(?=\r\n)" % BYTE_ORDER_MARKS)
_NOT_A_FIELD: Final = re.compile(rb"\n(?![ \t]|%s|%s%s)" % (_FIELD_NAME, BYTE_ORDER_MARKS, _FIELD_NAME))
_RETURNS: Final = re.compile(rb"\r+")
_WORTH_TRYING_EVEN: Final = 16_384
_LONGEST_FIELD_NAME: Final = 1030


def _has_bare_line_ends(data: bytes) -> bool:
    # This decoder notes the kinds of line end in one pass; counting or a pattern takes two or three.
    decoder = io.IncrementalNewlineDecoder(None, translate=False)
    decoder.decode(data.decode("latin-1"), final=True)
    return decoder.newlines not in (None, "\r\n")


def _without_even_lines(data: bytes) -> bytes:
    """Cut out the run of even lines at its middle, if there is one. They need no further checks.

    Even lines end in CRLF and have one legal length, like the base64 that most of a large message is. This
    blanks their ends and lets the C library search for others. Without this shortcut, relaying a 5 MB message
    takes about a third more CPU.
    """
    middle = data.find(b"\r\n", len(data) // 2)
    width = data.find(b"\r\n", middle + 2, middle + LONGEST_LINE) - middle
    if middle < 0 or width <= 0:
        return data
    before, after = (_leading_returns(data[middle::step]) - 1 for step in (-width, width))
    start, end, count = middle - before * width, middle + after * width, before + after
    lines = bytearray(memoryview(data)[start:end])
    if lines[1::width] != b"\n" * count:
        return data
    lines[::width] = lines[1::width] = bytes(count)
    return data if b"\r" in lines or b"\n" in lines else data[:start] + data[end:]


def _leading_returns(data: bytes) -> int:
    found = _RETURNS.match(data)
    return found.end() if found else 0


def _find_end(data: bytes) -> int:
    """The C library leaps over what has no dot, such as base64, far faster than it looks for five bytes."""
    end = data.find(_END, 0, data.rfind(b".", 0, -3) + 3)
    return len(data) - len(_END) if end < 0 and data.endswith(_END) else end


class WireReader:
    """Takes a message in chunks that are split anywhere, and gives back its wire form in pieces.

    The first piece starts with an extra CRLF, so that the first line is a line like any other.
    """

    __slots__ = ("_column", "_held", "_stuffed", "long_lines", "rest")

    def __init__(self, *, stuffed: bool) -> None:
        """`stuffed` is true after DATA, whose end this finds, and false for BDAT and whole messages."""
        self._stuffed = stuffed
        self._held = b"\r\n"
        self._column = 0
        self.long_lines = False
        self.rest: bytes | None = None  # Once the final dot is seen: the bytes after it.

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        # Only CRLF.CRLF ends DATA (RFC 5321 §4.1.1.4); anything looser lets a message smuggle in another.
        if self._stuffed and (end := _find_end(data)) >= 0:
            self.rest = data[end + len(_END) :]
            return self._normalise(data[: end + 2])
        # Hold back a line break near the end, as what it means depends on the bytes to come.
        found = _LINE_BREAK.search(data, max(0, len(data) - 4))
        cut = found.start() if found else len(data)
        if cut and data[cut - 1 : cut + 1] == b"\r\n":
            cut -= 1
        self._held = data[cut:]
        return self._normalise(data[:cut])

    def finish(self) -> bytes:
        """The last piece of a message that has no final dot."""
        return self._normalise(self._held if self._held.endswith((b"\n", b"\r")) else self._held + b"\r\n")

    def _normalise(self, piece: bytes) -> bytes:
        given, uneven = piece, _without_even_lines(piece) if len(piece) > _WORTH_TRYING_EVEN else piece
        is_bare = _has_bare_line_ends(uneven)
        if not self._stuffed:
            piece = with_crlf(piece) if is_bare else piece
            piece = piece.replace(b"\n.", b"\n..") if b"." in piece else piece
        elif is_bare or piece.endswith(b"\n."):
            piece = with_crlf(_UNSTUFFED_DOT.sub(b"\n..", piece.replace(b"\r.", b"\r..")))
        if not self.long_lines:
            first_break = piece.find(b"\r")
            self._column += len(piece) if first_break < 0 else first_break
            unchecked = uneven if piece == given else piece  # A stuffed dot makes any line longer.
            self.long_lines = self._column > LONGEST_LINE or has_long_line(unchecked)
            if first_break >= 0:
                self._column = len(piece) - piece.rfind(b"\n") - 1
        return piece


def wide_encoding(start: bytes) -> str | None:
    """The codec, if a message starts with the byte order mark of UTF-32 or UTF-16."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def split_head(wire: bytes, *, whole: bool) -> tuple[bytes, bytes] | None:
    """The header fields and the body of what `WireReader` gave, or None if more is needed to tell.

    The first line that is no field starts the body, so text from a script needs no empty line before it.
    """
    start = mbox.end() if (mbox := _MBOX_LINE.match(wire)) else 0
    if wire[start + 2 : start + 3] in (b" ", b"\t"):
        return b"", wire[start + 2 :]
    found = _NOT_A_FIELD.search(wire, start)
    if not found or not (whole or len(wire) - found.end() > _LONGEST_FIELD_NAME):
        return None
    end = found.end()
    head = wire[start:end].replace(b"\n.", b"\n")
    if not head.isascii():
        head = _MARKED_LINE.sub(b"\n", head)
    return head[2:], wire[end + 2 if wire.startswith(b"\r\n", end) else end :]


_EIGHT_BIT_BODY: Final = Trait.EIGHT_BIT_BODY.value
_LONG_LINES: Final = Trait.LONG_LINES.value


def traits_of(*, eight_bit: bool, long_lines: bool) -> int:
    return eight_bit * _EIGHT_BIT_BODY | long_lines * _LONG_LINES


def content_of(message: bytes) -> Content:
    """For a small, whole message that is not dot-stuffed."""
    reader = WireReader(stuffed=False)
    head, body = split_head(reader.feed(message) + reader.finish(), whole=True) or (b"", b"")
    return Content(
        head, body, "", len(body), traits_of(eight_bit=not body.isascii(), long_lines=reader.long_lines)
    )

"""DKIM's "relaxed" canonical forms (RFC 6376 §3.4.2, §3.4.4), in linear time."""

import hashlib
import re
from collections.abc import Iterable
from typing import Final

from relay.core.mime.wire import BLOCK_SIZE, unstuffed

_SPARE_SPACE: Final = re.compile(rb" [ \r]")
_SPACES: Final = re.compile(rb"  +")


def canonical_field(name: bytes, field: bytes) -> bytes:
    """Without a CRLF. `name` is in lower case."""
    value = field.partition(b":")[2].replace(b"\r\n", b"").replace(b"\t", b" ")
    return name + b":" + (_SPACES.sub(b" ", value) if b"  " in value else value).strip(b" ")


def _without_spare_space(text: bytes) -> bytes:
    # A search for one byte runs at memory speed, a hundred times as fast as one for two.
    if b"\t" in text:
        text = text.replace(b"\t", b" ")
    if (first := text.find(b" ")) >= 0 and _SPARE_SPACE.search(text, first, text.rfind(b" ") + 2):
        text = _SPACES.sub(b" ", text).replace(b" \r\n", b"\r\n")
    return text


def body_hash(pieces: Iterable[bytes]) -> bytes:
    """The SHA-256 of a dot-stuffed body, which may be cut anywhere."""
    digest = hashlib.sha256()
    # Line ends and a last space count only if text follows, perhaps many pieces later.
    line_ends, undecided, has_text = 0, b"", False
    for piece in unstuffed(filter(None, pieces)):
        piece = _without_spare_space(undecided + piece)
        text = piece.rstrip(b" \r\n")
        if text:
            for done in range(0, line_ends, BLOCK_SIZE):
                digest.update(b"\r\n" * min(line_ends - done, BLOCK_SIZE))
            digest.update(text)
            line_ends, has_text = 0, True
        tail = piece[len(text) :]
        line_ends += tail.count(b"\n")
        undecided = tail.rpartition(b"\n")[2]
    if has_text:
        digest.update(b"\r\n")
    return digest.digest()

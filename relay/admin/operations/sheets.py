"""Suppressions between CSV and the operations' structs, a batch at a time, for commands and the API alike."""

import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from relay.admin.operations.problems import invalid
from relay.admin.operations.requests import NewSuppression
from relay.admin.operations.results import BadLine, Suppression, time_or_none
from relay.core.suppression.csv_files import Entry, read_suppressions, write_suppressions
from relay.core.suppression.rules import Listing
from relay.core.units import parse_time

BATCH: Final = 2000  # Mail waits for the transaction that writes one.
_BATCH_TEXT: Final = 500_000  # Characters. Even with JSON's escapes, a batch then fits in one request.
_BLOCK: Final = 1 << 20
_WORKBOOKS: Final = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # How .xlsx, .ods and .numbers start; and .xls.


def as_utf8(data: bytes, encoding: str) -> bytes:
    """Raises UnicodeError if the file is not in this encoding, and LookupError if there is no such one.

    Raises Problem if it is no text at all.
    """
    if data.startswith(_WORKBOOKS):
        raise invalid("the file is a spreadsheet or an archive, not CSV; save it as CSV in UTF-8")
    text, converted = io.TextIOWrapper(io.BytesIO(data), encoding, newline=""), io.BytesIO()
    while block := text.read(_BLOCK):
        if "\0" in block:  # UTF-16 without a byte order mark, and some binary files, are valid UTF-8.
            raise UnicodeError("it has NUL bytes")
        if encoding != "utf-8":
            converted.write(block.encode())
    return data if encoding == "utf-8" else converted.getvalue()


def read_batches(
    data: bytes, now: float, reason: Listing | None
) -> Iterator[tuple[list[NewSuppression], list[BadLine]]]:
    entries: list[NewSuppression] = []
    bad_lines: list[BadLine] = []
    size = 0
    for row in read_suppressions(data, now, reason):
        if isinstance(row, Entry):
            size += len(row.address) + len(row.sender_domain) + len(row.detail)
            entries.append(
                NewSuppression(
                    address=row.address,
                    reason=Listing(row.reason),
                    expires=time_or_none(row.expires or 0),
                    sender_domain=row.sender_domain,
                    detail=row.detail,
                    created=time_or_none(row.created),
                )
            )
        else:
            bad_lines.append(BadLine(row.line, row.text))
        if len(entries) + len(bad_lines) >= BATCH or size > _BATCH_TEXT:
            yield entries, bad_lines
            entries, bad_lines, size = [], [], 0
    yield entries, bad_lines


def as_csv(page: Iterable[Suppression], *, header: bool) -> bytes:
    entries = (
        Entry(
            one.address,
            one.reason,
            parse_time(one.expires) if one.expires else None,
            one.sender_domain,
            one.detail,
            parse_time(one.created) if one.created else 0.0,
        )
        for one in page
    )
    return "".join(islice(write_suppressions(entries), 0 if header else 1, None)).encode()

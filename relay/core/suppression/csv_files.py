"""The suppression list as CSV: in, as spreadsheets and other providers save it; out, safe to open."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Final, NamedTuple

import msgspec

from relay.core.address import BadAddress, parse_domain
from relay.core.model import NEVER
from relay.core.replies.reply import clean_text
from relay.core.suppression.csv_rows import LONGEST_LINE, rows
from relay.core.suppression.providers import CLUES, letters, reason_named, reason_of
from relay.core.suppression.rules import SOFT_BOUNCES_LAST, Listing, parse_listed
from relay.core.suppression.sheet_dates import Order, order_shown, parse_sheet_date
from relay.core.units import format_time

# Headings by their letters alone, best first: Mailchimp has "Email Address" beside a postal "Address".
_HEADINGS: Final = {
    "address": (
        "emailaddress", "email", "emailaddresses", "emails", "recipientemail", "recipientaddress",
        "emailadresse", "adresseemail", "recipient", "address", "addresses", "mail",
    ),
    "reason": ("reason", "suppressionreason", "unsubreason", "type"),
    "expires": (
        "expires", "expiresat", "expireson", "expiresutc", "expiry", "expirydate", "expiration",
        "expirationdate", "until", "validuntil",
    ),
    "sender_domain": ("senderdomain", "sendingdomain"),
    "detail": ("detail", "details", "error", "note", "notes", "comment", "comments", "description"),
    "listed": ("listed",),
}  # fmt: skip
_NOTHING: Final = frozenset({"", "-", "–", "—", "n/a", "#n/a", "na", "none", "null", "never"})
_YEAR_9999: Final = parse_sheet_date("9999-01-01")  # How databases say "never".
_DELIMITERS: Final = ",;\t|"
_OPENING_ROWS: Final = 50  # Where the header and the delimiter are looked for.

# What may come before the rows: a byte order mark, and Excel's line that names the delimiter.
_PREAMBLE: Final = re.compile(rb'(?:\xef\xbb\xbf)?(?:"?sep=([,;\t|])"?[,;\t]*(?![^\r\n]))?', re.IGNORECASE)
_YEAR_LAST: Final = re.compile(rb"[-/., ][0-9]{1,2}[-/., ]{1,2}[0-9]{4}")
_NAME_AND_ADDRESS: Final = re.compile(r"([^<>]*)<([^<>]+)>")
_INVISIBLE: Final = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))  # They come with pasted text.
# An apostrophe makes a cell text. Where spreadsheets split at semicolons, a cell starts after each of them.
_FORMULA: Final = r"""(?=[\s"]*[=+\-@'])"""
_UNGUARDED: Final = re.compile(rf"(^|;){_FORMULA}")
_GUARDED: Final = re.compile(rf"(^|;)'{_FORMULA}")


class Entry(msgspec.Struct, frozen=True, gc=False):
    address: str  # In lower case.
    reason: str = Listing.MANUAL.value
    expires: float | None = None  # None: until removed.
    sender_domain: str = ""
    detail: str = ""
    created: float = 0.0  # Zero if the file does not say.


class Problem(msgspec.Struct, frozen=True, gc=False):
    line: int  # Counted from 1.
    text: str  # Why the line was left out.


class _Header(NamedTuple):
    line: int
    cells: list[str]
    columns: dict[str, int]
    clues: dict[str, int]  # The columns by which providers say why an address is listed.


def write_suppressions(entries: Iterable[Entry]) -> Iterator[str]:
    """The header, then a line for each entry; each ends in CRLF (RFC 4180 §2)."""
    yield ",".join(_HEADINGS) + "\r\n"
    for entry in entries:
        expires = "" if entry.expires is None or entry.expires >= NEVER else format_time(entry.expires)
        listed = format_time(entry.created) if entry.created else ""
        cells = (entry.address, entry.reason, expires, entry.sender_domain, clean_text(entry.detail), listed)
        yield ",".join(map(safe_cell, cells)) + "\r\n"


def safe_cell(text: str) -> str:
    if _UNGUARDED.search(text):
        text = _UNGUARDED.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text or ";" in text else text


def read_suppressions(data: bytes, now: float, reason: Listing | None = None) -> Iterator[Entry | Problem]:
    """An entry or a problem for each row but the header, the titles above it and blank ones.

    The data is valid UTF-8. `reason` is for the rows that do not give their own.
    """
    preamble = _PREAMBLE.match(data)
    assert preamble
    start = preamble.end()
    candidates = preamble[1].decode() if preamble[1] else _DELIMITERS
    openings = {one: list(islice(rows(data, start, one), _OPENING_ROWS)) for one in candidates}
    delimiter = max(openings, key=lambda candidate: _fit(openings[candidate]))
    header = _find_header(openings[delimiter])
    has_dates = (header is None or "expires" in header.columns) and _YEAR_LAST.search(data)
    orders = _date_orders(rows(data, start, delimiter)) if has_dates else {}
    for line, cells in rows(data, start, delimiter):
        try:
            if not cells:
                yield Problem(line, f"it is longer than {LONGEST_LINE} bytes")
            elif header is None:
                yield _entry_by_content(cells, now, orders, reason)
            elif line < header.line:
                if _addresses_in(cells):
                    yield Problem(line, f"it is above the header, which is on line {header.line}")
            elif cells != header.cells:  # Files that were joined repeat it.
                yield _entry_by_header(cells, header, now, orders, reason)
        except ValueError as error:
            yield Problem(line, str(error))


def _date_orders(all_rows: Iterable[tuple[int, list[str]]]) -> dict[int, Order]:
    """For each column whose unambiguous dates agree, whether they have the day or the month first."""
    shown: dict[int, set[Order]] = defaultdict(set)
    for _, cells in all_rows:
        for place, cell in enumerate(cells):
            if cell[:1].isdigit() and (order := order_shown(cell)):
                shown[place].add(order)
    return {place: orders.pop() for place, orders in shown.items() if len(orders) == 1}


def _fit(opening: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many headings, then how many addresses, these rows have when split at one delimiter."""
    header = _find_header(opening)
    return len(header.columns) if header else 0, sum(len(_addresses_in(cells)) for _, cells in opening)


def _find_header(opening: list[tuple[int, list[str]]]) -> _Header | None:
    best, seen_address = None, False
    for line, cells in opening:
        if any("@" in cell for cell in cells):
            seen_address = True
            continue
        names = [letters(cell) for cell in cells]
        columns = {
            column: names.index(heading)
            for column, headings in _HEADINGS.items()
            for heading in reversed(headings)
            if heading in names
        }
        if ("address" in columns or not seen_address) and len(columns) > (len(best.columns) if best else 0):
            clues = {name: place for place, name in enumerate(names) if name in CLUES}
            best = _Header(line, cells, columns, clues)
    return best


def _entry_by_header(
    cells: list[str], header: _Header, now: float, orders: Mapping[int, Order], default: Listing | None
) -> Entry:
    if any(cells[len(header.cells) :]) and len(header.cells) > 1:
        raise ValueError("it has more cells than the header; put quotes around a cell that has the delimiter")
    given = {column: _unguard(cells[place]) for column, place in header.columns.items() if place < len(cells)}
    if "address" not in header.columns or len(cells) > len(header.cells):
        address = _only_address(cells)[1]
    else:
        address = _address(given.get("address", ""))
    word, detail = given.get("reason", ""), given.get("detail", "")
    clues = {name: cells[place] if place < len(cells) else "" for name, place in header.clues.items()}
    reason = reason_of(word, clues) or default or Listing.MANUAL
    expires = _expiry(given.get("expires", ""), orders.get(header.columns.get("expires", -1)))
    if expires is not None and expires <= now:
        raise ValueError(f"it expired at {format_time(expires)}")
    if not _is_our_word(word, reason):
        detail = ": ".join(filter(None, (word, detail)))
        expires = expires or _usual_end(reason, now)
    sender_domain = _sender_domain(given.get("sender_domain", ""))
    return Entry(
        address, reason.value, expires, sender_domain, clean_text(detail), _listed_at(given.get("listed"))
    )


def _entry_by_content(
    cells: list[str], now: float, orders: Mapping[int, Order], default: Listing | None
) -> Entry:
    """Without a header, a date counts as the expiry only if it is still to come; a past one is a note."""
    own_place, address = _only_address(cells)
    reason, expires, usual_end, notes = None, None, None, []
    for place, cell in enumerate(cells):
        if not cell or place == own_place:
            continue
        if reason is None and (reason := reason_named(cell)):
            if _is_our_word(cell, reason):
                continue
            usual_end = _usual_end(reason, now)
        if expires is None and (expires := _future_date(cell, now, orders.get(place))):
            continue
        notes.append(_unguard(cell))
    reason = reason or default or Listing.MANUAL
    return Entry(address, reason.value, expires or usual_end, "", clean_text(", ".join(notes)))


def _is_our_word(word: str, reason: Listing) -> bool:
    return word == reason or letters(word) == letters(reason)


def _usual_end(reason: Listing, now: float) -> float | None:
    """A provider's soft bounce lasts only as long as one of ours."""
    return now + SOFT_BOUNCES_LAST if reason is Listing.SOFT_BOUNCES else None


def _unguard(cell: str) -> str:
    return _GUARDED.sub(r"\1", cell) if "'" in cell else cell


def _address(cell: str) -> str:
    text = cell if cell.isascii() else cell.translate(_INVISIBLE).strip()
    if text.endswith(">") and (named := _NAME_AND_ADDRESS.fullmatch(text)):
        text = named[2].strip()
        if "@" in named[1] and text not in named[1]:
            raise ValueError(f"{cell[:80]!r} has several addresses; put each on a line of its own")
    elif text.startswith("'") and text.endswith("'"):  # As Outlook copies them.
        text = text[1:-1]
    if not text:
        raise ValueError("it has no address")
    try:
        return parse_listed(text.lower().removeprefix("mailto:"))
    except BadAddress as error:
        raise ValueError(f"{cell[:80]!r}: {error}") from None


def _addresses_in(cells: list[str]) -> dict[int, str]:
    found = {}
    for place, cell in enumerate(cells):
        if "@" in cell:
            with suppress(ValueError):
                found[place] = _address(_unguard(cell))
    return found


def _only_address(cells: list[str]) -> tuple[int, str]:
    found = _addresses_in(cells)
    if len(set(found.values())) > 1:
        raise ValueError(
            'it has several addresses; put each on a line of its own, or head one column "address"'
        )
    if not found:
        _address(next((cell for cell in cells if "@" in cell), ""))  # Raises, and says what is wrong.
        raise ValueError("it has no address")
    place, address = next(iter(found.items()))
    if "." not in address.rpartition("@")[2] and any(cells[place + 1 :]):  # As in "ana@example,com".
        raise ValueError(f"{address!r} looks cut short: its domain has no dot")
    return place, address


def _expiry(cell: str, order: Order | None) -> float | None:
    moment = NEVER if cell.lower() in _NOTHING else parse_sheet_date(cell, order)
    return moment if moment < _YEAR_9999 else None


def _listed_at(cell: str | None) -> float:
    """A date that cannot be read is no reason to leave an address out."""
    with suppress(ValueError):
        return parse_sheet_date(cell) if cell else 0.0
    return 0.0


def _future_date(cell: str, now: float, order: Order | None) -> float | None:
    if cell.isdigit():  # As likely a telephone number as a Unix time.
        return None
    try:
        moment = _expiry(cell, order)
    except ValueError:
        return None
    return moment if moment and moment > now else None


def _sender_domain(cell: str) -> str:
    if cell.lower() in _NOTHING:
        return ""
    try:
        return parse_domain(cell.removeprefix("@")).lower()
    except BadAddress as error:
        raise ValueError(f"the sender's domain {cell[:80]!r}: {error}") from None

"""Mail that `only_to` or `--dev` caught."""

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from relay.core.mime.headers import decoded, field_value
from relay.core.replies.reply import clean_text
from relay.store.change import Capture
from relay.store.conditions import Conditions
from relay.store.database import Columns, Database

_COLUMNS: Final = Columns("time real, message int, sender text, recipients text, subject text, raw blob")
_LONGEST_SUBJECT: Final = 1000


class Caught(NamedTuple):
    """What can be said of a message without reading it."""

    id: int
    time: float
    message: int
    sender: str
    recipients: list[str]
    subject: str
    size: int


def insert(db: Database, captures: Sequence[Capture]) -> None:
    # An address holds no line break, so one on each side of each lets `find` match whole addresses.
    rows = [
        (c.time, c.message, c.sender, "\n".join(["", *c.recipients, ""]), _subject(c.raw), c.raw)
        for c in captures
    ]
    db.take_turns("captured")
    db.insert("captured", _COLUMNS, rows)


def _subject(raw: bytes) -> str:
    value = field_value(raw[: raw.find(b"\r\n\r\n") + 2], b"subject") or b""
    return clean_text(decoded(value[: 10 * _LONGEST_SUBJECT]), _LONGEST_SUBJECT)


def find(
    db: Database,
    *,
    to: str = "",
    subject: str = "",
    text: str = "",
    after: int = 0,
    before: int = 0,
    limit: int = 100,
) -> list[Caught]:
    """The newest that match, oldest first. `to` is a pattern; `text` is in an address or in the subject."""
    where, anywhere = Conditions(db), Conditions(db)
    where.add("id > ? AND id < ?", after, before or 2**62)
    where.like("recipients", f"*\n{to}\n*" if to else None)
    where.containing("subject", subject or None)
    if text:
        anywhere.like("(sender || recipients)", f"*{text}*")
        anywhere.containing("subject", text)
    where.any_of(anywhere)
    rows = db.execute(
        f"""SELECT id, time, message, sender, recipients, subject, length(raw) FROM captured
            WHERE {where} ORDER BY id DESC LIMIT ?""",
        [*where.values, limit],
    )
    return [
        Caught(number, time, message, sender, recipients.strip("\n").split("\n"), subject, size)
        for number, time, message, sender, recipients, subject, size in reversed(rows)
    ]


def read(db: Database, ids: Iterable[int]) -> dict[int, bytes]:
    condition, listed = db.among("id", ids)
    rows = db.execute(f"SELECT id, raw FROM captured WHERE {condition}", [listed])
    return {number: bytes(raw) for number, raw in rows}

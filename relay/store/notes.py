"""Small named JSON values that must outlive a restart."""

from collections.abc import Iterable, Sequence
from typing import Final

import msgspec

from relay.core.keys import Kind
from relay.core.model import NEVER
from relay.store.change import Note
from relay.store.database import Columns, Database

_COLUMNS: Final = Columns("kind text, name text, value text, expires real")
_KEY: Final = Columns("kind text, name text")


def write(db: Database, notes: Sequence[Note]) -> None:
    latest = {(note.kind, note.name): note for note in notes}
    replace = "ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value, expires = excluded.expires"
    db.insert("notes", _COLUMNS, [note for note in latest.values() if note.value is not None], replace)
    if removed := [key for key, note in latest.items() if note.value is None]:
        db.with_rows("DELETE FROM notes WHERE (kind, name) IN ({rows})", _KEY, removed)


def read(db: Database, kind: str, name: str) -> str | None:
    value: str | None = db.value("SELECT value FROM notes WHERE kind = ? AND name = ?", [kind, name])
    return value


def read_all(db: Database, kind: str, now: float) -> dict[str, str]:
    return dict(
        db.select(tuple[str, str], ["name", "value"], "notes WHERE kind = ? AND expires > ?", [kind, now])
    )


def read_after(db: Database, kind: str, now: float, after: str, limit: int) -> dict[str, str]:
    """Those with the next so many names."""
    rest = "notes WHERE kind = ? AND name > ? AND expires > ? ORDER BY name LIMIT ?"
    return dict(db.select(tuple[str, str], ["name", "value"], rest, [kind, after, now, limit]))


def read_some(db: Database, kind: str, names: Iterable[str]) -> dict[str, str]:
    condition, listed = db.among("name", names)
    return dict(
        db.select(tuple[str, str], ["name", "value"], f"notes WHERE kind = ? AND {condition}", [kind, listed])
    )


def page(db: Database, kind: str, before: str, containing: str, limit: int) -> list[str]:
    """Values, from the last name back. Without `before`, it starts at the very last."""
    rest = """notes WHERE kind = ? AND name < ? AND (? = '' OR replace(value, ?, '') <> value)
        ORDER BY name DESC LIMIT ?"""
    found = db.select(
        tuple[str, str], ["name", "value"], rest, [kind, before or "~", containing, containing, limit]
    )
    return [value for _, value in sorted(found, reverse=True)]


def read_about(db: Database, kind: str, destinations: Iterable[str], now: float) -> dict[str, str]:
    """Of notes that are named by a `Key`: those of these destinations."""
    # A stored key starts with its kind and its destination, so each pair is a range of the index.
    pairs = [(one, name) for name in set(destinations) for one in Kind]
    _, starts = db.among("", [msgspec.json.encode(pair).decode()[:-1] for pair in pairs])
    given = "unnest(?::text[]) AS given(value)" if db.shared else "json_each(?) AS given"
    rest = f"""{given} CROSS JOIN notes n WHERE n.kind = ?
        AND n.name > given.value AND n.name < given.value || '-' AND n.expires > ?"""
    return dict(db.select(tuple[str, str], ["n.name", "n.value"], rest, [starts, kind, now])) if pairs else {}


def read_or_set(db: Database, kind: str, name: str, value: str) -> str:
    """The first value that any relay on this store ever offered."""
    db.insert("notes", _COLUMNS, [(kind, name, value, NEVER)], "ON CONFLICT DO NOTHING")
    return read(db, kind, name) or value

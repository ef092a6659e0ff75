"""The table of message contents. A large body is only named here; see files.py."""

from collections.abc import Iterable, Iterator, Sequence
from os.path import basename
from typing import Final

from xxhash import xxh3_64_intdigest

from relay.core.model import Content
from relay.store.change import Arrival
from relay.store.database import Columns, Database, MissingBody
from relay.store.files import as_stored

LARGEST_INLINE: Final = 256 * 1024
_COLUMNS: Final = Columns(
    "id int, last int, traits int, size int, file text, checksum int, file_checksum int, head blob, body blob"
)


def _checksum(head: bytes, body: bytes) -> int:
    return as_stored(xxh3_64_intdigest(body, xxh3_64_intdigest(head)))


def insert(db: Database, arrivals: Sequence[Arrival]) -> None:
    rows = []
    for arrival in arrivals:
        m, c = arrival.message, arrival.content
        rows.append((
            m.id, m.id + m.count - 1, c.traits, c.body_size, c.path and basename(c.path),
            _checksum(c.head, c.body), c.file_checksum, c.head, c.body,
        ))  # fmt: skip
    db.insert("bodies", _COLUMNS, rows)


def _read(db: Database, ids: Iterable[int]) -> Iterator[tuple[int, Content | None]]:
    condition, listed = db.among("id", ids)
    sql = f"SELECT id, head, body, file, size, traits, file_checksum, checksum FROM bodies WHERE {condition}"
    for number, head, body, file, size, traits, file_checksum, checksum in db.execute(sql, [listed]):
        content = Content(bytes(head), bytes(body), file, size, traits, file_checksum)
        yield number, content if checksum in (0, _checksum(content.head, content.body)) else None


def read(db: Database, ids: Iterable[int]) -> dict[int, Content]:
    """Those that are there and unharmed. A `path` is still only a name."""
    return {number: content for number, content in _read(db, ids) if content}


def read_one(db: Database, message: int) -> Content:
    for _, content in _read(db, [message]):
        if content is None:
            raise MissingBody("the message's stored content is damaged: it does not match its checksum")
        return content
    raise MissingBody("the message's content is no longer kept")


def kept(db: Database, ids: Iterable[int]) -> set[int]:
    condition, listed = db.among("id", ids)
    return {number for (number,) in db.select(tuple[int], ["id"], f"bodies WHERE {condition}", [listed])}


def free(db: Database, sizes: dict[int, int], failed_before: float = 0.0) -> list[str]:
    """Of these messages, by id, delete the bodies that no recipient needs. Gives their files' names."""
    # A list of ids costs a temporary table, which is most of the work for one.
    condition, listed = ("id = ?", *sizes) if len(sizes) == 1 else db.among("id", sizes)
    unneeded = f"""bodies WHERE {condition} AND NOT EXISTS (
        SELECT 1 FROM recipients r WHERE r.id BETWEEN bodies.id AND bodies.last
        AND (r.finished = 0 OR r.state = 'failed' AND r.finished >= ?))"""
    names = []
    if max(sizes.values()) > LARGEST_INLINE:  # Only then can there be a file.
        found = db.select(tuple[str], ["file"], f"{unneeded} AND file <> ''", [listed, failed_before])
        names = [name for (name,) in found]
    db.execute(f"DELETE FROM {unneeded}", [listed, failed_before])
    if names and db.shared:
        condition, listed = db.among("file", names)
        db.execute(f"DELETE FROM body_parts WHERE {condition}", [listed])
    return names


def file_names(db: Database) -> set[str]:
    return {name for (name,) in db.select(tuple[str], ["file"], "bodies WHERE file <> ''")}

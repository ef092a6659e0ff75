"""Forgetting what is old, a little at a time so that mail never waits for it."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, NamedTuple

from relay.core.ids import first_id_at
from relay.core.suppression.rules import REMEMBERED
from relay.store import bodies, feedback, rollups
from relay.store.database import Columns, Database
from relay.store.files import BodyFiles

_STEP: Final = 1000
_NOTICE_KEYS_LAST: Final = 7 * 86400  # At least. Providers repeat a post for up to three days.


class Access(NamedTuple):
    """How the steps reach the store. Each takes a function of a `Database`, and its arguments."""

    read: Callable[..., Awaitable[Any]]
    write: Callable[..., Awaitable[Any]]
    files: BodyFiles


async def forget_old(
    store: Access, now: float, *, history: float, failed_bodies: float, keep_events_after: int
) -> None:
    """Events with ids past `keep_events_after` are kept however old, with the rows that they tell of."""
    while await store.write(_drop_events, now - history, keep_events_after):
        pass
    oldest_event = await store.read(
        lambda db: db.value("SELECT time FROM events WHERE id > ? ORDER BY id LIMIT 1", [keep_events_after])
    )
    cutoff = min(now - history, oldest_event or now)
    await _walk(store, _stale_bodies, _drop_bodies, max(now - failed_bodies, cutoff))
    await _walk(store, _stale_messages, _drop_messages, cutoff)
    await store.write(_drop_small_things, now, now - history)
    await _drop_lapsed_suppressions(store, now - REMEMBERED)
    await _drop_provider_ids(store, cutoff)
    await _drop_notice_keys(store, min(cutoff, now - _NOTICE_KEYS_LAST))


async def _walk(
    store: Access,
    find: Callable[[Database, int, float], list[int]],
    drop: Callable[[Database, list[int], float], list[str]],
    cutoff: float,
) -> None:
    after = 0
    while ids := await store.read(find, after, cutoff):  # The search is the slow part, so a reader does it.
        store.files.remove(await store.write(drop, ids, cutoff))
        after = ids[-1]


def _drop_events(db: Database, cutoff: float, up_to: int) -> bool:
    # The newest event stays, so that SQLite never uses its id again.
    dropped = db.select(
        tuple[int, float],
        ["id", "time"],
        "events WHERE id <= ? AND id < (SELECT max(id) FROM events) ORDER BY id LIMIT ?",
        [up_to, 5 * _STEP],
    )
    old = [number for number, time in dropped if time < cutoff]
    if old:
        db.execute("DELETE FROM events WHERE id <= ? AND time < ?", [old[-1], cutoff])
    return len(old) > _STEP


def _stale(db: Database, table: str, last: str, after: int, cutoff: float) -> list[int]:
    rest = f"""{table} t WHERE t.id > ? AND t.id < ? AND NOT EXISTS (
        SELECT 1 FROM recipients r WHERE r.id BETWEEN t.id AND {last} AND (r.finished = 0 OR r.finished >= ?))
        ORDER BY t.id LIMIT ?"""
    return [
        number
        for (number,) in db.select(
            tuple[int], ["t.id"], rest, [after, first_id_at(cutoff + 1), cutoff, _STEP]
        )
    ]


def _stale_bodies(db: Database, after: int, cutoff: float) -> list[int]:
    return _stale(db, "bodies", "t.last", after, cutoff)


def _stale_messages(db: Database, after: int, cutoff: float) -> list[int]:
    return _stale(db, "messages", "t.id + t.count - 1", after, cutoff)


def _drop_bodies(db: Database, ids: list[int], cutoff: float) -> list[str]:
    return bodies.free(db, dict.fromkeys(ids, bodies.LARGEST_INLINE + 1), cutoff)


def _drop_messages(db: Database, ids: list[int], cutoff: float) -> list[str]:
    db.execute(
        """DELETE FROM idempotency_keys WHERE message BETWEEN ? AND ?
           AND EXISTS (SELECT 1 FROM recipients WHERE id = idempotency_keys.message)
           AND NOT EXISTS (SELECT 1 FROM recipients WHERE id BETWEEN idempotency_keys.message AND last
                           AND state NOT IN ('failed', 'cancelled'))""",
        [ids[0], ids[-1]],
    )
    condition, listed = db.among("m.id", ids)
    db.execute(
        f"""DELETE FROM recipients WHERE id IN (
                SELECT r.id FROM messages m JOIN recipients r ON r.id BETWEEN m.id AND m.id + m.count - 1
                WHERE {condition})""",
        [listed],
    )
    db.execute(f"DELETE FROM messages AS m WHERE {condition}", [listed])
    return []


def _drop_small_things(db: Database, now: float, cutoff: float) -> None:
    db.execute("DELETE FROM idempotency_keys WHERE expires < ?", [now])
    db.execute("DELETE FROM replace_keys WHERE NOT EXISTS (SELECT 1 FROM recipients WHERE id = recipient)")
    db.execute("DELETE FROM notes WHERE expires < ?", [now])
    db.execute("DELETE FROM captured WHERE time < ?", [cutoff])


async def _drop_lapsed_suppressions(store: Access, cutoff: float) -> None:
    lapsed = "suppressions WHERE expires < ? AND created < ?"

    def drop(db: Database, addresses: list[str]) -> None:
        condition, listed = db.among("address", addresses)
        db.execute(f"DELETE FROM {lapsed} AND {condition}", [cutoff, cutoff, listed])

    while found := await store.read(
        lambda db: db.select(tuple[str], ["address"], f"{lapsed} LIMIT {_STEP}", [cutoff, cutoff])
    ):
        await store.write(drop, [address for (address,) in found])


async def _drop_provider_ids(store: Access, cutoff: float) -> None:
    rest = f"""provider_ids p WHERE name >= ? AND message < ?
        AND NOT EXISTS (SELECT 1 FROM messages WHERE id = p.message) ORDER BY name LIMIT {_STEP}"""

    def find(db: Database, start: str) -> list[tuple[str, int]]:
        return db.select(tuple[str, int], ["name", "message"], rest, [start, first_id_at(cutoff + 1)])

    start = ""
    while found := await store.read(find, start):
        await store.write(_drop_keys, "provider_ids", feedback.PROVIDER_IDS, found)
        start = found[-1][0]


async def _drop_notice_keys(store: Access, cutoff: float) -> None:
    rest = f"""notice_keys WHERE (message, name) > (?, ?) AND message < ? AND created < ?
        ORDER BY message, name LIMIT {_STEP}"""

    def find(db: Database, after: tuple[int, str]) -> list[tuple[int, str]]:
        return db.select(
            tuple[int, str], ["message", "name"], rest, [*after, first_id_at(cutoff + 1), cutoff]
        )

    after = (0, "")
    while found := await store.read(find, after):
        await store.write(_drop_keys, "notice_keys", feedback.NOTICE_KEY, found)
        after = found[-1]


def _drop_keys(db: Database, table: str, key: Columns, keys: list[Any]) -> None:
    db.with_rows(f"DELETE FROM {table} WHERE ({key.listed}) IN ({{rows}})", key, keys)


def forget_everything(db: Database) -> None:
    """For `--dev`. Call it only when nothing is in flight."""
    for table in (
        "messages",
        "bodies",
        "recipients",
        "idempotency_keys",
        "replace_keys",
        "suppressions",
        "captured",
        "pending_actions",
        "provider_ids",
        "notice_keys",
    ):
        db.execute(f"DELETE FROM {table}")
    # A blank newest event keeps ids rising, so that cursors stay true.
    db.execute("DELETE FROM events WHERE id < (SELECT max(id) FROM events)")
    db.execute("UPDATE events SET type = '', message = 0, recipient = 0, detail = ''")
    db.execute(
        "DELETE FROM notes WHERE kind IN ('block', 'quota', 'override', 'user_quotas', 'user_results')"
    )
    rollups.forget(db)

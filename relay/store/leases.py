"""The SQL by which relays on one PostgreSQL share the work. All times here are the database's.

A relay is a row of `relays` that it keeps renewing, and it owns the `leases` that bear its token. Leases
end only when the relay gives them up, or when another finds its row expired and removes both.
"""

import hashlib
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

import msgspec

from relay.core.ids import NODES
from relay.store.database import Columns, Database, StoreError
from relay.store.ownership import Topic

CHANNEL: Final = "('relay_' || current_schema())::name::text"  # The cast cuts it to the length allowed.
_LONGEST_NAME: Final = 500  # In characters, of up to four bytes. An index takes 2,704 bytes.
_NOW: Final = "extract(epoch FROM clock_timestamp())::float8"
_LARGEST_NOTICE: Final = 7000  # PostgreSQL allows 8000 bytes.
_LEASES: Final = Columns("name text, token text")


def lane_lease(lane: str) -> str:
    return f"lane {lane}"


def source_lease(address: str) -> str:
    """A relay that has the address takes this, so that the others can find it."""
    return f"source {address}"


def join(db: Database, token: str, name: str, seconds: float) -> int:
    """Gives a number that no other relay has, for its queue ids."""
    db.take_turns("relays")
    free = set(range(1, NODES)) - {number for (number,) in db.execute("SELECT number FROM relays")}
    if not free:
        raise StoreError(f"a queue takes {NODES - 1} relays at most")
    number = random.choice(list(free))
    db.execute(f"INSERT INTO relays VALUES (?, ?, ?, {_NOW} + ?)", [number, token, name, seconds])
    return number


def site_lease(site: str) -> str:
    """Leases are taken many at a time, so no site may have a name that the table would refuse."""
    if len(site) > _LONGEST_NAME or not site.isprintable():
        site = hashlib.blake2b(site.encode(errors="replace"), digest_size=16).hexdigest()
    return f"site {site}"


def renew(db: Database, token: str, seconds: float) -> bool:
    """False if another relay has given this one up for dead."""
    alive = msgspec.json.encode([token, Topic.ALIVE, []]).decode()
    sql = f"UPDATE relays SET expires = {_NOW} + ? WHERE token = ? RETURNING pg_notify({CHANNEL}, ?)::text"
    return bool(db.execute(sql, [seconds, token, alive]))


def reap(db: Database) -> tuple[bool, float]:
    """Whether any work was freed, and the seconds until the next relay expires."""
    dead = [token for (token,) in db.execute(f"DELETE FROM relays WHERE expires < {_NOW} RETURNING token")]
    freed = any([drop_all(db, token) for token in dead])  # noqa: C419
    return freed, db.value(f"SELECT min(expires) - {_NOW} FROM relays") or 0.0


def leave(db: Database, token: str) -> bool:
    db.execute("DELETE FROM relays WHERE token = ?", [token])
    return drop_all(db, token)


def drop_all(db: Database, token: str) -> bool:
    return bool(
        db.value(
            "WITH gone AS (DELETE FROM leases WHERE token = ? RETURNING 1) SELECT count(*) FROM gone", [token]
        )
    )


def live_nodes(db: Database) -> list[str]:
    return [name for (name,) in db.execute(f"SELECT name FROM relays WHERE expires > {_NOW} ORDER BY name")]


def _stays_alive(db: Database, token: str) -> bool:
    """Until this transaction ends, the relay cannot be reaped, which would leave a new lease behind."""
    return bool(db.execute("SELECT 1 FROM relays WHERE token = ? FOR KEY SHARE", [token]))


def acquire(db: Database, token: str, names: Iterable[str]) -> set[str]:
    """Those of the names that are now this relay's."""
    wanted = sorted(set(names))  # One order for all, so that two relays cannot deadlock.
    if not _stays_alive(db, token):
        raise StoreError("this relay's lease has ended")
    db.insert("leases", _LEASES, [(name, token) for name in wanted], "ON CONFLICT DO NOTHING")
    return still_held(db, token, wanted)


def still_held(db: Database, token: str, names: Iterable[str]) -> set[str]:
    """And they stay so until this transaction ends."""
    condition, listed = db.among("name", names)
    rest = f"leases WHERE token = ? AND {condition} FOR KEY SHARE"
    return {name for (name,) in db.select(tuple[str], ["name"], rest, [token, listed])}


def owners(db: Database, names: Iterable[str]) -> dict[str, str]:
    """The token that each lease bears, if it has one."""
    condition, listed = db.among("name", names)
    return dict(db.select(tuple[str, str], ["name", "token"], f"leases WHERE {condition}", [listed]))


def lanes_after(db: Database, after: str, limit: int) -> list[str]:
    """The next few lanes that have unfinished rows. It costs one step in the index for each lane."""
    following = "SELECT lane FROM recipients WHERE finished = 0 AND lane > {} ORDER BY lane LIMIT 1"
    sql = f"""WITH RECURSIVE found (name) AS (
        ({following.format("?")})
        UNION ALL SELECT ({following.format("name")}) FROM found WHERE name IS NOT NULL
    ) SELECT name FROM found WHERE name IS NOT NULL LIMIT ?"""
    return [name for (name,) in db.execute(sql, [after, limit])]


def release(db: Database, token: str, names: Iterable[str]) -> None:
    condition, listed = db.among("name", names)
    db.execute(f"DELETE FROM leases WHERE token = ? AND {condition}", [token, listed])


def hand_over(db: Database, token: str, to_owner_of: Mapping[str, str]) -> None:
    """Give each lease to the relay that has the other, or give it up if none does."""
    for name, other in to_owner_of.items():
        heir = db.value("SELECT token FROM leases WHERE name = ?", [other])
        if heir and _stays_alive(db, heir):
            db.execute("UPDATE leases SET token = ? WHERE name = ? AND token = ?", [heir, name, token])
        else:
            release(db, token, [name])


def notify(db: Database, token: str, topic: Topic, items: Sequence[object]) -> None:
    notice = msgspec.json.encode([token, topic, items])
    if len(notice) <= _LARGEST_NOTICE:
        db.execute(f"SELECT pg_notify({CHANNEL}, ?)", [notice.decode()])
    elif len(items) > 1:
        notify(db, token, topic, items[: len(items) // 2])
        notify(db, token, topic, items[len(items) // 2 :])
    else:
        notify(db, token, Topic.UNTOLD, [])

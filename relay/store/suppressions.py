"""The suppression list, and a filter that keeps nearly all look-ups away from it."""

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import msgspec

from relay.core.address import domain_of, with_a_labels
from relay.core.model import NEVER
from relay.core.suppression.rules import (
    WHOLE_DOMAIN,
    Evidence,
    Listing,
    Suppressed,
    names_for,
    stronger,
    weigh,
)
from relay.core.units import format_time
from relay.store.change import EventRow
from relay.store.conditions import Conditions
from relay.store.database import Columns, Database

_COLUMNS: Final = Columns(
    "address text, reason text, sender_domain text, expires real, created real, strikes int, detail text"
)
_FILTER_BITS: Final = 1 << 25  # 4 MB; with a million entries, one look-up in 300 goes to the table in vain.


class AddressFilter:
    """A Bloom filter of the lower-case addresses that have any entry. Until it is filled, all might."""

    def __init__(self) -> None:
        self._bits = bytearray()
        self._whole_domains: set[str] = set()
        self.filled = False

    @property
    def is_empty(self) -> bool:
        return self.filled and not self._bits

    def add(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            if address.startswith(WHOLE_DOMAIN):
                self._whole_domains.add(domain_of(address))
            bits = self._bits = self._bits or bytearray(_FILTER_BITS // 8)
            code = hash(address)
            for bit in (code % _FILTER_BITS, (code >> 32) % _FILTER_BITS):
                bits[bit >> 3] |= 1 << (bit & 7)

    def might_have(self, address: str) -> bool:
        if not (self.filled and self._bits):
            return not self.filled
        if self._whole_domains and domain_of(address) in self._whole_domains:
            return True
        code = hash(address.lower())
        one, other = code % _FILTER_BITS, (code >> 32) % _FILTER_BITS
        return bool(self._bits[one >> 3] >> (one & 7) & self._bits[other >> 3] >> (other & 7) & 1)


def addresses_after(db: Database, after: str, limit: int) -> list[str]:
    rest = "suppressions WHERE address > ? ORDER BY address LIMIT ?"
    return [address for (address,) in db.select(tuple[str], ["address"], rest, [after, limit])]


def entries_for(db: Database, addresses: Iterable[str]) -> list[Suppressed]:
    """Those of the addresses and of their whole domains, lapsed ones too."""
    return _named(db, {name for address in addresses for name in names_for(address)})


def _named(db: Database, names: Iterable[str]) -> list[Suppressed]:
    condition, listed = db.among("address", list(names))
    return db.select(Suppressed, _COLUMNS.names, f"suppressions WHERE {condition}", [listed])


def page(
    db: Database,
    now: float,
    after: Sequence[str],
    limit: int,
    containing: str = "",
    of_senders: Sequence[str] | None = None,
) -> list[Suppressed]:
    """Entries in force, in order of address, reason and sender domain, after those three values."""
    where = Conditions(db)
    where.add("(address, reason, sender_domain) > (?, ?, ?) AND expires > ?", *(after or ("", "", "")), now)
    if of_senders is not None:
        where.add("sender_domain <> ''")  # In the words of its index.
        where.add(*db.among("sender_domain", of_senders))
    if containing:
        # The entry of a whole domain bears on each address there.
        local, _, domain = containing.rpartition("@")
        either = Conditions(db)
        either.like("address", f"*{containing}*")
        either.equal("address", with_a_labels(WHOLE_DOMAIN + domain).lower() if local else None)
        where.any_of(either)
    rest = f"suppressions WHERE {where} ORDER BY address, reason, sender_domain LIMIT ?"
    return db.select(Suppressed, _COLUMNS.names, rest, [*where.values, limit])


def sender_domains(db: Database) -> list[str]:
    """Those that any entry is about."""
    rest = "suppressions WHERE sender_domain <> '' GROUP BY sender_domain"
    return [domain for (domain,) in db.select(tuple[str], ["sender_domain"], rest)]


def _key(entry: Suppressed | Evidence) -> tuple[str, str, str]:
    return entry.address, entry.reason.value, entry.sender_domain


def is_in_force(db: Database, evidence: Evidence) -> bool:
    """Whether the entry that this evidence would make is there already."""
    entries = _named(db, [evidence.address])
    return any(_key(entry) == _key(evidence) and entry.expires > evidence.time for entry in entries)


class Added(NamedTuple):
    """How many of the new entries met one that lasts at least as long, and one that lasts longer."""

    already_listed: int
    listed_for_longer: int


def add(db: Database, entries: Sequence[Suppressed]) -> Added:
    """Never shortens an entry."""
    db.take_turns("suppressions")
    known = {_key(entry): entry for entry in _named(db, {entry.address for entry in entries})}
    repeats = 0
    for entry in entries:
        old = known.get(_key(entry))
        repeats += old is not None and old.expires >= entry.expires
        known[_key(entry)] = stronger(old, entry)
    put(db, [known[_key(entry)] for entry in entries])
    return Added(repeats, sum(known[_key(entry)].expires > entry.expires for entry in entries))


def put(db: Database, entries: Iterable[Suppressed]) -> None:
    latest = {_key(entry): entry for entry in entries}
    db.insert(
        "suppressions",
        _COLUMNS,
        [(*key, e.expires, e.created, e.strikes, e.detail) for key, e in latest.items()],
        """ON CONFLICT (address, reason, sender_domain) DO UPDATE SET expires = excluded.expires,
           created = excluded.created, strikes = excluded.strikes, detail = excluded.detail""",
    )


def remove(
    db: Database, address: str, now: float, reason: str | None = None, sender_domain: str | None = None
) -> int:
    """Forget the address's entries, or those with these values, and say how many were in force."""
    db.take_turns("suppressions")
    where = Conditions(db)
    where.equal("address", address.lower())
    where.equal("reason", reason)
    where.equal("sender_domain", sender_domain)
    in_force: int = db.value(
        f"SELECT count(*) FROM suppressions WHERE {where} AND expires > ?", [*where.values, now]
    )
    db.execute(f"DELETE FROM suppressions WHERE {where}", where.values)
    return in_force


def clear_counts(db: Database, addresses: Sequence[str]) -> None:
    """A delivery shows that the mailbox works, whatever bounced before."""
    condition, listed = db.among("address", addresses)
    automatic = f"reason IN ('{Listing.BAD_MAILBOX}', '{Listing.SOFT_BOUNCES}')"
    db.execute(f"UPDATE suppressions SET strikes = 0 WHERE {condition} AND {automatic}", [listed])


def record(db: Database, evidence: Sequence[Evidence]) -> list[EventRow]:
    """Gives an event for each address that this lists."""
    db.take_turns("suppressions")
    known = {_key(entry): entry for entry in _named(db, {item.address for item in evidence})}
    changed, events = [], []
    for item in evidence:
        key = _key(item)
        if entry := weigh(item, known.get(key)):
            known[key] = entry
            changed.append(entry)
            if entry.expires > item.time:
                detail = {"recipient": entry.address, "reason": entry.reason, "reply": entry.detail or None}
                detail["expires"] = format_time(entry.expires) if entry.expires < NEVER else None
                text = msgspec.json.encode({name: value for name, value in detail.items() if value}).decode()
                events.append((item.time, "suppressed", item.message, item.recipient, text))
    put(db, changed)
    return events

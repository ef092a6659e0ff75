"""What each user has sent lately, and how it went. Both are notes, named by the user's identity."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

import msgspec

from relay.core.pacing.rates import Allowance
from relay.store import keys, notes
from relay.store.change import Change, Note
from relay.store.database import Database

Results = Counter[tuple[int, str]]  # By hour, and by "recipients", "bounces" or "complaints".
Used = dict[int, dict[int, int]]  # By a quota's period: the `used` of its `Allowance`.

_QUOTAS: Final = "user_quotas"
_RESULTS: Final = "user_results"
_RECENT_HOURS: Final = 24
_KEPT: Final = 2 * 86400
_read_used: Final = msgspec.json.Decoder(Used).decode
_read_results: Final = msgspec.json.Decoder(list[tuple[tuple[int, str], int]]).decode


def quotas_used(db: Database, names: Sequence[str]) -> dict[str, Used]:
    return {name: _read_used(text) for name, text in notes.read_some(db, _QUOTAS, names).items()}


def charge(db: Database, changes: Sequence[Change]) -> None:
    """Count each new message's recipients against its user's quotas, or leave it out if they do not fit."""
    db.take_turns("usage")
    now = changes[0].arrivals[0].message.created
    used = quotas_used(db, [change.charge.name for change in changes if change.charge])
    repeats: set[str] = set()
    if keyed := [change.idempotency_key for change in changes if change.idempotency_key]:
        db.take_turns("keys")
        repeats.update(keys.matching(db, keyed, now))
    charged = set()
    for change in changes:
        assert change.charge
        charge, count = change.charge, change.arrivals[0].message.count
        own = charge.used = used.setdefault(charge.name, {})
        if change.idempotency_key in repeats:  # It will not be queued again, so it costs nothing.
            continue
        allowances = [Allowance(rate, own.get(rate.period)) for rate in charge.quotas]
        charge.exceeded = next((one.rate for one in allowances if one.room(now) < count), None)
        if charge.exceeded:
            change.leave_out()
            continue
        for period, allowance in {one.rate.period: one for one in allowances}.items():
            allowance.use(count, now)
            own[period] = allowance.used
        charged.add(charge.name)
        repeats.update(filter(None, [change.idempotency_key]))
    notes.write(db, [_note(_QUOTAS, name, used[name], now) for name in charged])


def hour_of(when: float) -> int:
    return int(when // 3600)


def add_results(db: Database, news: Mapping[str, Results], now: float) -> dict[str, Counter[str]]:
    """Gives each of these users' totals over the last day."""
    db.take_turns("results")
    stored, oldest = notes.read_some(db, _RESULTS, news), hour_of(now) - _RECENT_HOURS
    totals, written = {name: Counter[str]() for name in news}, []
    for name, new in news.items():
        results = new + Counter(dict(_read_results(stored.get(name, "[]"))))
        recent = [(key, count) for key, count in results.items() if key[0] >= oldest]
        for (_, what), count in recent:
            totals[name][what] += count
        written.append(_note(_RESULTS, name, recent, now))
    notes.write(db, written)
    return totals


def without_results(name: str) -> Note:
    return Note(_RESULTS, name, None, 0.0)


def _note(kind: str, name: str, value: object, now: float) -> Note:
    return Note(kind, name, msgspec.json.encode(value).decode(), now + _KEPT)

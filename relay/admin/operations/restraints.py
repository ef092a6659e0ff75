"""Pauses, limits and blocks as the requests about destinations and sources take and show them."""

import hashlib
from functools import partial
from typing import Final

from msgspec.structs import asdict

from relay.admin.operations.narrative import kind_of
from relay.admin.operations.problems import invalid, parsed
from relay.admin.operations.results import Lifted, Restraint, time_or_none
from relay.admin.operations.times import parse_end
from relay.config.errors import nearest
from relay.config.settings import Settings
from relay.core.keys import Key
from relay.core.model import NEVER
from relay.core.pacing.blocks import Block
from relay.core.units import format_time
from relay.scheduler import controls
from relay.scheduler.overrides import Override
from relay.scheduler.restraints import why_of


def end_of(duration: str | None, now: float) -> float:
    return NEVER if duration is None else parsed(partial(parse_end, now=now), duration, "for")


def known_class(name: str | None, settings: Settings) -> str:
    if name is not None and name not in settings.classes:
        raise invalid(f"class: there is no class {name[:40]!r}; {nearest(name, settings.classes)}")
    return name or ""


def all_lifted(lifted: controls.Lifted, now: float) -> list[Lifted]:
    return [
        *(Lifted(destination=one.destination, **asdict(of_override(one))) for one in lifted.overrides),
        *(Lifted(destination=one.key.destination, **asdict(of_block(one, now))) for one in lifted.blocks),
    ]


def chosen(only: str | None, id: str | None) -> controls.Wanted:
    """What a resume is to end: those of one kind, the one with this id, or all."""
    return lambda why, key, block: only in (None, kind_of(why, block)) and id in (None, _id_of(key))


def _id_of(key: Key) -> str:
    return hashlib.blake2b(key.stored().encode(), digest_size=8).hexdigest()


def of_override(override: Override, fallback: str = "") -> Restraint:
    kind: Final = "limited" if override.rate else "paused"
    return Restraint(
        id=_id_of(override.key),
        kind=kind,
        mail_class=override.mail_class,
        source=override.source,
        rate=override.rate,
        until=time_or_none(override.until),
        fallback=fallback,
    )


def of_block(block: Block, now: float) -> Restraint:
    kind, sender, pace = kind_of(why_of(block, now), block), block.blamed_sender, block.rate(now)
    rate = f"{pace:.0f}/s" if pace >= 10 else f"{max(1, pace * 60):.0f}/m"
    return Restraint(
        id=_id_of(block.key),
        kind=kind,
        domain=block.key.traits.domain or "",
        sender_domain="" if sender is None else sender or "<>",
        user=block.blamed_user,
        source=block.key.source,
        rate=rate if kind == "slowed" else "",
        since=format_time(block.since),
        until=format_time(max(now, block.expected_at(now, urgent=False))) if block.is_refusing(now) else None,
        cause=block.last.cause or "",
        reply=block.last.reply,
        replied=format_time(block.last_at),
    )

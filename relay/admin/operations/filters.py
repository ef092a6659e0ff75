"""From an operator's filter to the store's search."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from relay.admin.operations.narrative import kind_of_wait
from relay.admin.operations.problems import invalid, parsed
from relay.admin.operations.requests import WHYS, Filter
from relay.admin.operations.times import parse_start
from relay.config.values import ascii_pattern
from relay.core.address import parse_domain, without_name
from relay.core.ids import first_id_at, parse_queue_id, queue_id
from relay.core.model import Cause, State
from relay.scheduler.overview import Overview
from relay.store.search import LAST_ID, Search, Waits


def is_empty(given: Filter) -> bool:
    """Empty text, as from a script's unset variable, narrows next to nothing, so it does not count."""
    return all(getattr(given, name) in (None, (), "") for name in Filter.__struct_fields__)


async def search_for(given: Filter, states: Iterable[State], overview: Overview, now: float) -> Search:
    if (domain := given.domain) is not None:
        domain = parsed(parse_domain, domain.strip().removeprefix("@").removesuffix("."), "domain").lower()
    if given.why not in (None, *WHYS, *Cause):
        raise invalid(f"why: give a cause, or one of {', '.join(WHYS)}")
    down_lanes: tuple[str, ...] = ()
    if given.cause or given.reply:
        down_lanes = tuple(
            lane
            for lane, error in (await overview.last_errors(given.user)).items()
            if given.cause in (None, error.cause) and (given.reply or "").lower() in error.reply.lower()
        )

    def start(age: str, field: str) -> float:
        return min(max(0, parsed(lambda text: parse_start(text, now), age, field)), now + 86400)

    def id_at(age: str, field: str) -> int:
        return first_id_at(start(age, field)) - 1

    return Search(
        states=frozenset(states),
        after=0 if given.newer_than is None else max(0, id_at(given.newer_than, "newer_than")),
        up_to=LAST_ID if given.older_than is None else max(0, id_at(given.older_than, "older_than")),
        messages=tuple(parsed(parse_queue_id, text, "queue_id") for text in given.queue_id),
        domain=domain,
        recipient=_address(given.recipient, "recipient"),
        why=given.why,
        waits=await lane_waits(overview, now) if given.why else None,
        feedback=given.feedback,
        finished_after=None
        if given.finished_within is None
        else start(given.finished_within, "finished_within"),
        cause=given.cause and given.cause.value,
        reply=given.reply,
        down_lanes=down_lanes,
        sender="" if given.sender == "<>" else _address(given.sender, "sender"),
        mail_class=given.mail_class and given.mail_class.lower(),
        message_id=given.message_id,
        subject=given.subject,
        tag=given.tag,
        client=given.client,
        user=given.user,
    )


async def lane_waits(overview: Overview, now: float) -> Waits:
    """A lane whose destination takes nothing is filed under the cause of that."""
    lanes: dict[str, list[str]] = {}
    for lane, wait in (await overview.waits()).items():
        cause = wait.block.last.cause if wait.block and wait.block.closed else None
        kind = kind_of_wait(wait)
        lanes.setdefault(cause or (Cause.OTHER if kind == "down" else kind), []).append(lane)
    return Waits(now, lanes)


def _address(pattern: str | None, field: str) -> str | None:
    if pattern is None:
        return None
    if "@" not in pattern and "*" not in pattern:
        raise invalid(
            f'{field}: {pattern[:80]!r} is not an address; for a part of one, write it like "*ana*"'
        )
    pattern = without_name(pattern).strip("<>")
    return pattern if "*" in pattern else parsed(ascii_pattern, pattern, field)


def cursor_of(search: Search) -> str:
    """What is left of the search's range of ids."""
    return queue_id(search.after) + queue_id(search.up_to)


def resumed(search: Search, cursor: str) -> Search:
    if not cursor:
        return search
    if not re.fullmatch(r"(?:[0-7][0-9A-F]{15}){2}", cursor):
        raise invalid("cursor: give the one from the previous answer, as it is")
    return replace(search, after=int(cursor[:16], 16), up_to=int(cursor[16:], 16))

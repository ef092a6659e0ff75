"""Looking at the queue: rows, groups, and one message's story."""

import asyncio
import re
from collections import Counter
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Final, TypeVar

from msgspec.structs import replace

from relay.admin.operations import filters
from relay.admin.operations.later_feedback import bounce_in, kinds_of
from relay.admin.operations.narrative import narrate, outlasts_a_retry, waits_for
from relay.admin.operations.outlooks import Outlook, Outlooks
from relay.admin.operations.problems import Problem, parsed
from relay.admin.operations.requests import Filter, GroupBy, GroupQueue, ListQueue, ShowMessage
from relay.admin.operations.results import ExplainedRow, Group, Groups, Row, Rows, Story, time_or_none
from relay.admin.operations.times import Present, zone_named
from relay.clock import Clock
from relay.core.ids import parse_queue_id, queue_id
from relay.core.keys import LaneKey
from relay.core.model import UNFINISHED, Message, Outcome, Recipient, State
from relay.core.units import format_time
from relay.scheduler.overview import Overview
from relay.scheduler.waits import last_outcome_for
from relay.store import search
from relay.store.store import Store

R = TypeVar("R", bound=Row)

_REFUSALS_SHOWN: Final = 20
# Receivers put a token of their own in each reply, which would make each a group of one.
_TOKEN: Final = re.compile(r"(?<![\w.-])(?=[\w.-]*[0-9][\w.-]*[0-9])(?![0-9.]{1,15}(?![\w.-]))[\w.-]{8,}")
_HOST_NAME: Final = re.compile(r"\.[a-z]{2,}\.?$")


def unknown_message(name: str) -> Problem:
    text = f"there is no message {name.upper()}; finished mail is forgotten after retention.history"
    return Problem(HTTPStatus.NOT_FOUND, text)


class QueueViews:
    def __init__(self, clock: Clock, store: Store, overview: Overview, outlooks: Outlooks) -> None:
        self._clock, self._store, self._overview, self._outlooks = clock, store, overview, outlooks

    async def rows(self, request: ListQueue) -> Rows:
        store, wanted = self._store, await self._search(request)
        page, cursor = await self._page(wanted, request)
        outlooks, now = await self._outlooks.of(page), self._clock.now()
        shown = [_shown(Row, *pair, request.user, now) for pair in zip(page, outlooks, strict=True)]
        found = Rows(shown, cursor, format_time(now))
        if request.total:
            found.total = await store.count(wanted) if cursor or request.cursor else len(page)
        if (wanted.recipient or wanted.sender) and not request.cursor:
            found.refused = await store.find_refused(wanted, _REFUSALS_SHOWN)
        return found

    async def _page(self, wanted: search.Search, request: ListQueue) -> tuple[list[Recipient], str | None]:
        """A cursor is a range of ids. In the order of finishing, its start is the last row that was given."""
        limit, rest = request.limit, filters.resumed(wanted, request.cursor)
        if request.order == "finished":
            found = await self._store.find_last_finished(
                wanted, limit + 1, rest.after if request.cursor else 0
            )
        else:
            found = await self._store.find(rest, limit + 1, newest_first=request.order == "newest")
        if len(found) <= limit:
            return found, None
        last = found[limit - 1].id
        rest = replace(rest, up_to=last - 1) if request.order == "newest" else replace(rest, after=last)
        return found[:limit], filters.cursor_of(rest)

    async def groups(self, request: GroupQueue) -> Groups:
        return await self.grouped(await self._search(request), request.by, request.limit)

    async def grouped(self, wanted: search.Search, by: GroupBy, limit: int) -> Groups:
        counts = Counter[str]()
        errors = await self._overview.last_errors(wanted.user) if by in ("cause", "reply") else {}
        if by == "why" and not wanted.waits:
            wanted = replace(wanted, waits=await filters.lane_waits(self._overview, self._clock.now()))
        after: int | None = wanted.after
        while after is not None:
            tallies, after = await self._store.tally(replace(wanted, after=after), by)
            await asyncio.to_thread(_add_up, tallies, by, errors, counts)
        return Groups([Group(*pair) for pair in counts.most_common(limit)], counts.total(), len(counts))

    async def show(self, request: ShowMessage) -> Story:
        number = parsed(parse_queue_id, request.queue_id, "queue_id")
        rows = await self._store.rows_of_message(number)
        if not rows or request.user not in (None, rows[0].message.user):
            raise unknown_message(request.queue_id)
        present = Present(self._clock.now(), zone_named(request.zone) if request.zone else None)
        recipients = []
        for row, outlook in zip(rows, await self._outlooks.of(rows), strict=True):
            recipients.append(shown := _shown(ExplainedRow, row, outlook, request.user, present.now))
            shown.explanation = narrate(row, outlook, present)
        return Story(
            **_facts_of(rows[0].message),
            metadata=rows[0].message.options.metadata,
            recipients=recipients,
            events=await self._store.timeline(number),
            now=format_time(present.now),
        )

    async def _search(self, given: Filter) -> search.Search:
        """Whoever names a message, or asks how mail ended, wants to hear of finished mail too."""
        wants_finished = given.queue_id or given.message_id or given.feedback or given.finished_within
        states = given.state or (State if wants_finished else UNFINISHED)
        return await filters.search_for(given, states, self._overview, self._clock.now())


def _facts_of(message: Message) -> dict[str, Any]:
    """The fields of `MessageFacts`."""
    return {
        "queue_id": queue_id(message.id),
        "message_id": message.message_id,
        "sender": message.sender,
        "subject": message.subject,
        "mail_class": message.mail_class,
        "tag": message.tag,
        "client": message.client,
        "user": message.user,
        "size": message.size,
        "created": format_time(message.created),
        "send_at": time_or_none(message.options.send_at),
        "expires": format_time(message.expires),
    }


def _shown(kind: type[R], row: Recipient, outlook: Outlook, user: str | None, now: float) -> R:
    is_waiting = row.state is State.QUEUED and not outlook.standing.sending
    shown = kind(
        **_facts_of(row.message),
        recipient=row.address,
        alias=row.alias,
        state=row.state,
        attempts=row.attempts,
        next_attempt=None if outlook.stop else time_or_none(outlook.due),
        cause=row.cause,
        reply=row.reply,
        status=row.status,
        host=row.host,
        reason=row.reason,
        finished=time_or_none(row.finished),
        waits_for=waits_for(outlook) if row.state is State.QUEUED else None,
        can_retry=is_waiting and not outlasts_a_retry(row, outlook, now),
        can_resend=row.state is State.FAILED and outlook.has_body and not outlook.stop,
        resent_as=queue_id(row.resent_as) if row.resent_as else None,
        bounce=bounce_in(outlook.later),
        feedback=kinds_of(outlook.later),
    )
    if (wait := outlook.standing.wait) and (block := wait.block) and block.closed and not row.cause:
        last = last_outcome_for(user, block)
        shown.cause, shown.status, shown.host, shown.reply = (
            last.cause or "",
            last.status,
            last.host,
            last.reply,
        )
    return shown


def _add_up(
    tallies: list[search.Tally], by: str, errors: Mapping[str, Outcome], counts: Counter[str]
) -> None:
    for value, untried_lane, rows in tallies:
        if error := errors.get(untried_lane):
            value = error.reply if by == "reply" else error.cause or ""
        if by == "reply":
            value = _TOKEN.sub(lambda token: token[0] if _HOST_NAME.search(token[0]) else "...", value)
        elif by in ("domain", "class"):
            lane = LaneKey.parse(value)
            value = lane.domain if by == "domain" else lane.mail_class
        counts[value] += rows

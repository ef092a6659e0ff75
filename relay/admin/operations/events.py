"""What has happened to mail: the event log, and later feedback."""

from relay.admin.operations.long_poll import LongPolls
from relay.admin.operations.problems import invalid, parsed, whole_number
from relay.admin.operations.requests import Feedback, ListEvents
from relay.admin.operations.results import Events, Noted
from relay.clock import Clock
from relay.core.address import parse_address
from relay.core.bounces.feedback import Finding
from relay.core.ids import parse_queue_id, queue_id
from relay.core.model import EventType, Recipient
from relay.core.replies.reply import clean_text
from relay.core.units import parse_duration
from relay.events.watches import Watch
from relay.feedback.notices import Notices
from relay.store import search
from relay.store.store import Store


class EventOperations:
    def __init__(self, clock: Clock, store: Store, feedback: Notices, polls: LongPolls) -> None:
        self._clock, self._store, self._feedback, self._polls = clock, store, feedback, polls

    async def events(self, request: ListEvents) -> Events:
        message = None if request.queue_id is None else parsed(parse_queue_id, request.queue_id, "queue_id")
        after = await self._start(request, message)

        name = None if message is None else queue_id(message)
        watch = Watch((kind, request.user, name) for kind in request.type or [None])

        async def look() -> Events:
            nonlocal after
            after = max(after, watch.quiet_up_to)
            while True:
                page = await self._store.read_events(
                    after=after,
                    limit=request.limit,
                    types=request.type,
                    users=() if request.user is None else [request.user],
                    message=message,
                )
                after = page.cursor
                if page.events or not page.more:
                    return Events(page.events, str(page.cursor), page.more)

        return await self._polls.until(look, lambda page: page.events, request.wait, watch)

    async def _start(self, request: ListEvents, message: int | None) -> int:
        if request.after:
            return whole_number(request.after, "after")
        after = 0
        if request.since is not None:
            since = self._clock.now() - parsed(parse_duration, request.since, "since")
            after = await self._store.last_event_before(0, since)
        if request.last is not None:
            types = [kind.value for kind in request.type]
            after = max(
                after,
                await self._store.event_before_last(request.last, types, message, request.user),
            )
        return after

    async def feedback(self, request: Feedback) -> Noted:
        """It counts even if the message is no longer known: the address is what matters."""
        address = parsed(parse_address, request.recipient.strip(), "recipient")
        row = await self._row_named_by(request, address)
        kind = EventType(request.type)
        finding = Finding(kind, address, status=request.status, reply=clean_text(request.reply))
        notice = self._feedback.notice(finding, row)
        notice.keys = ()  # The caller's word counts each time that it is given.
        await self._feedback.commit([notice])
        return Noted(queue_id(row.message.id) if row else None)

    async def _row_named_by(self, request: Feedback, address: str) -> Recipient | None:
        if request.queue_id:
            rows = await self._store.rows_of_message(parsed(parse_queue_id, request.queue_id, "queue_id"))
            own = [row for row in rows if row.address.lower() == address.lower()]
            if rows and not own:
                raise invalid(f"recipient: message {request.queue_id} was not for {address}")
        elif request.message_id and "*" not in address:
            wanted = search.Search(message_id=request.message_id, recipient=address)
            own = await self._store.find(wanted, 1, newest_first=True)
        else:
            own = []
        return own[0] if own else None

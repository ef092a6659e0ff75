"""Retry, hold, release, cancel and resend, a few hundred recipients at a time so that mail keeps flowing."""

from collections import Counter
from collections.abc import Sequence
from typing import Final, Literal

from msgspec.structs import replace

from relay.admin.operations import filters
from relay.admin.operations.caller import ADMIN, Caller
from relay.admin.operations.narrative import OUTLAST_A_RETRY, outlasts_a_retry
from relay.admin.operations.outlooks import Outlooks
from relay.admin.operations.problems import invalid
from relay.admin.operations.queue_views import QueueViews, unknown_message
from relay.admin.operations.requests import ChangeQueue
from relay.admin.operations.resends import Resends
from relay.admin.operations.results import Breakdown, Changed, Skipped, StillWaiting
from relay.clock import Clock
from relay.core import model
from relay.core.ids import queue_id
from relay.core.model import State
from relay.log import log
from relay.scheduler.scheduler import Scheduler
from relay.store import search
from relay.store.store import Store

Action = Literal["retry", "hold", "release", "cancel", "resend"]

_FOUND_AT_ONCE: Final = 5000
_READ_AT_ONCE: Final = 1000
_CHANGED_AT_ONCE: Final = 250
_GROUPS_SHOWN: Final = 8
# An action also applies to mail that an earlier, pending action is about to bring into its state.
_RELEASES: Final = (model.Action.RELEASE, model.Action.USER_RELEASE)
_FOLLOWS: Final = {
    model.Action.RETRY: _RELEASES,
    model.Action.WAKE: _RELEASES,
    model.Action.HOLD: _RELEASES,
    model.Action.USER_HOLD: _RELEASES,
    model.Action.RELEASE: (model.Action.HOLD, model.Action.USER_HOLD),
    model.Action.USER_RELEASE: (model.Action.USER_HOLD,),
}
_FOR_A_USER: Final = {
    "retry": model.Action.WAKE,  # A back-off protects everyone's mail, so only an operator cuts it short.
    "hold": model.Action.USER_HOLD,
    "release": model.Action.USER_RELEASE,
    "cancel": model.Action.USER_CANCEL,
}


class QueueChanges:
    def __init__(
        self,
        clock: Clock,
        store: Store,
        scheduler: Scheduler,
        resends: Resends,
        views: QueueViews,
        outlooks: Outlooks,
    ) -> None:
        self._clock, self._store, self._scheduler, self._resends = clock, store, scheduler, resends
        self._views, self._outlooks = views, outlooks

    async def change(self, action: Action, request: ChangeQueue, caller: Caller = ADMIN) -> Changed:
        if filters.is_empty(replace(request, user=None) if caller.user else request) and not request.all:
            raise invalid(f"give a queue id or a filter; to {action} everything, say `all`")
        store, asked = self._store, _asked_of_rows(action, caller)
        wanted = await self._search(action, asked, request)
        done = Changed()
        if wanted.messages and not request.cursor:
            done.skipped = await self._left_alone(action, asked, wanted)
        if request.dry_run:
            done.matched, done.cursor = await store.count(wanted), filters.cursor_of(wanted)
            if request.breakdown:
                done.breakdown = await self._break_down(action, wanted, done.matched)
            return done
        at_once = min(request.limit or _FOUND_AT_ONCE, _FOUND_AT_ONCE)
        while ids := await store.find_ids(wanted, at_once):
            done.matched += len(ids)
            if asked:
                await self._apply(asked, ids, done)
            else:
                await self._resends.resend(
                    ids, done, again=not wanted.not_resent, up_to=wanted.up_to, by_user=bool(caller.user)
                )
            wanted = replace(wanted, after=ids[-1])
            if len(ids) < at_once:
                break
            if 0 < request.limit <= done.matched:
                done.cursor = filters.cursor_of(wanted)
                break
        log.info(f"operator.{action}", matched=done.matched, changed=done.changed)
        return done

    async def _search(
        self, action: Action, asked: model.Action | None, request: ChangeQueue
    ) -> search.Search:
        states = _applies_to(action).intersection(request.state or State)
        if not states:
            raise invalid(f"state: {_only_for(action)}")
        if asked is model.Action.HOLD and State.HELD in (request.state or State):
            states |= {State.HELD}  # The search leaves only what its user holds.
        wanted = await filters.search_for(request, states, self._scheduler.overview, self._clock.now())
        # Mail that comes while the job runs is not what was meant, and resent mail would come round again.
        wanted = replace(wanted, up_to=min(wanted.up_to, await self._store.highest_id()))
        if asked:
            wanted = replace(
                wanted,
                or_awaiting=_FOLLOWS.get(asked, ()),
                not_held_by_operator=asked in model.ENDS_USERS_HOLD,
            )
        elif not wanted.messages:  # A row is resent again only if it is asked for by name.
            wanted = replace(wanted, not_resent=True)
        return filters.resumed(wanted, request.cursor)

    async def _break_down(self, action: Action, wanted: search.Search, matched: int) -> Breakdown:
        found = Breakdown(
            await self._views.grouped(wanted, "class", _GROUPS_SHOWN),
            await self._views.grouped(wanted, "tag", _GROUPS_SHOWN),
        )
        if action == "resend":
            found.without_content = await self._store.count(replace(wanted, without_body=True))
            if not wanted.not_resent:
                found.resent_before = matched - await self._store.count(replace(wanted, not_resent=True))
        return found

    async def _left_alone(
        self, action: Action, asked: model.Action | None, wanted: search.Search
    ) -> list[Skipped]:
        """For each message that was named and that the action cannot touch: why not."""
        skipped = []
        for number in wanted.messages:
            rows = await self._store.rows_of_message(number)
            if not rows or wanted.user not in (None, rows[0].message.user):
                raise unknown_message(queue_id(number))
            if any(
                model.applies(asked, row.state, row.reason) if asked else row.state is State.FAILED
                for row in rows
            ):
                continue
            pending = await self._store.pending_actions_of([row.id for row in rows if not row.finished])
            if not any(one.action in wanted.or_awaiting for one in pending):
                skipped += [
                    Skipped(queue_id(number), row.address, _why_not(action, row.state)) for row in rows
                ]
        return skipped

    async def _apply(self, asked: model.Action, ids: Sequence[int], done: Changed) -> None:
        if model.EFFECTS[asked].leaves is State.QUEUED:
            done.note_still_waiting(await self._still_waiting(ids))
        for start in range(0, len(ids), _CHANGED_AT_ONCE):
            acted = await self._scheduler.act(asked, ids[start : start + _CHANGED_AT_ONCE])
            done.changed += acted.changed
            done.in_flight += acted.in_flight
            done.pending += acted.pending

    async def _still_waiting(self, ids: Sequence[int]) -> list[StillWaiting]:
        """Neither action lifts a pause, a limit, a sender's time to send or a suppression."""
        counts = Counter[str]()
        for start in range(0, len(ids), _READ_AT_ONCE):
            rows, now = await self._store.rows_by_id(ids[start : start + _READ_AT_ONCE]), self._clock.now()
            for row, outlook in zip(rows, await self._outlooks.of(rows), strict=True):
                if not row.finished and (why := outlasts_a_retry(row, outlook, now)):
                    counts[why] += 1
        return [StillWaiting(why, OUTLAST_A_RETRY[why], count) for why, count in counts.items()]


def _asked_of_rows(action: Action, caller: Caller) -> model.Action | None:
    """None for a resend, which makes new rows instead."""
    if caller.user and action in _FOR_A_USER:
        return _FOR_A_USER[action]
    return None if action == "resend" else model.Action(action)


def _why_not(action: Action, state: State) -> str:
    if action == "release" and state is State.HELD:
        return "an operator holds it, and only an operator can release it"
    return f"its state is {state}, and {_only_for(action)}"


def _applies_to(action: Action) -> frozenset[State]:
    return frozenset({State.FAILED}) if action == "resend" else model.EFFECTS[model.Action(action)].applies_to


def _only_for(action: Action) -> str:
    return f"{action} is for {' or '.join(sorted(_applies_to(action), reverse=True))} mail"

"""The queue's store: every operation that the rest of the relay can ask of it, by name."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, Final, ParamSpec, TypeVar

from relay.core.ids import Ids
from relay.core.model import Content
from relay.core.suppression.rules import Suppressed
from relay.store import (
    bodies,
    captured,
    events,
    feedback,
    keys,
    leases,
    notes,
    pending,
    records,
    retention,
    rollups,
    rows,
    search,
    suppressions,
    transitions,
    usage,
    webhook_cursors,
)
from relay.store.apply import apply
from relay.store.change import Change
from relay.store.database import Database, Session
from relay.store.files import BodyFiles
from relay.store.folder import DataFolder
from relay.store.ownership import Ownership, Topic
from relay.store.sqlite import Sqlite
from relay.store.watch import Watch
from relay.store.writer import Writer

T = TypeVar("T")
P = ParamSpec("P")
_Work = Callable[Concatenate[Database, P], T]
_Operation = Callable[Concatenate["Store", P], Coroutine[Any, Any, T]]

_FILTER_STEP: Final = 5000
_VACUUM_STEP: Final = 1000
# A batch is brief if it takes a few milliseconds. A row costs as much as so many bytes of body.
_BRIEF_WEIGHT: Final = 4_000_000
_ROW_WEIGHT: Final = 10_000
_FEW_CHANGES: Final = 4  # One acceptance, and the outcomes of those just before it.


def _fetch(query: _Work[P, T]) -> _Operation[P, T]:
    """A look-up by key, which mail may wait for."""
    return lambda store, /, *args, **kwargs: store._fetching.run(lambda db: query(db, *args, **kwargs))


def _search(query: _Work[P, T]) -> _Operation[P, T]:
    """A read that may be slow. It has a connection of its own, which mail never waits for."""
    return lambda store, /, *args, **kwargs: store._read(query, *args, **kwargs)


def _transaction(work: _Work[P, T]) -> Callable[Concatenate["Store", P], asyncio.Future[T]]:
    """It takes its place among the writer's jobs when it is called, and runs whether or not it is awaited."""
    return lambda store, /, *args, **kwargs: store._write(work, *args, **kwargs)


class Store:
    """Recipients and events change only through a `Change`, given to `writer`. All else is named here."""

    # Mail. A read sees every commit that has been answered, and may see later ones.
    rows_by_id = _fetch(rows.by_id)
    rows_of_message = _fetch(rows.of_message)
    load_due = _fetch(rows.load_due)
    overdue = _fetch(rows.overdue)
    contents = _fetch(bodies.read)
    pending_actions = _fetch(pending.read)
    pending_actions_of = _fetch(pending.of_rows)
    look_for_actions = _fetch(pending.look_for)
    has_unfinished = _fetch(rows.has_unfinished)
    idempotency_keys = _fetch(keys.matching)
    highest_id = _fetch(rows.highest_id)
    survey = _search(rows.survey)
    deferred_for = _search(rows.deferred_for)
    body_file_names = _search(bodies.file_names)
    _content = _fetch(bodies.read_one)

    # An operator's searches.
    find = _search(search.find)
    find_ids = _search(search.find_ids)
    find_last_finished = _search(search.find_last_finished)
    find_refused = _search(search.find_refused)
    kept_bodies = _search(bodies.kept)
    count = _search(search.count)
    tally = _search(search.tally)
    held_count = _search(search.held_count)
    waiting_since = _search(events.waiting_since)
    find_captured = _search(captured.find)
    read_captured = _search(captured.read)

    # Events.
    read_events = _search(events.read)
    timeline = _search(events.timeline)
    latest_event_id = _fetch(events.latest_id)
    events_waiting_after = _fetch(events.waiting_after)
    last_event_before = _search(events.last_id_before)
    event_before_last = _search(search.event_before_last)
    recent_events = _search(search.recent_events)
    webhook_progress = _fetch(webhook_cursors.read)
    enrol_webhooks = _transaction(webhook_cursors.enrol)

    # Roll-ups of the events.
    rollup_progress = _fetch(rollups.progress)
    first_rollups = _fetch(rollups.first_starts)
    sum_events = _search(rollups.sum_events)
    rollup_rows = _search(rollups.rows_of)
    rollup_periods = _search(rollups.periods_in)
    add_up_rollups = _search(rollups.add_up)
    advance_rollups = _transaction(rollups.advance)

    # Feedback after delivery. It is written through a `Change`.
    locate = _fetch(feedback.locate)
    later_events = _search(events.later)

    # The suppression list. Ask `listed.might_have` before `suppressed`.
    suppressed = _fetch(suppressions.entries_for)
    suppressions_page = _search(suppressions.page)
    suppressed_senders = _search(suppressions.sender_domains)
    unsuppress = _transaction(suppressions.remove)

    # Notes. They are written through a `Change`.
    note = _fetch(notes.read)
    notes_named = _fetch(notes.read_some)
    notes_of_kind = _search(notes.read_all)
    notes_after = _search(notes.read_after)
    few_notes_of_kind = _fetch(notes.read_all)
    notes_about = _fetch(notes.read_about)
    notes_page = _search(notes.page)
    note_or_set = _transaction(notes.read_or_set)

    # Users and domains. Records and quotas are written through a `Change`.
    records_after = _fetch(records.after)
    quotas_used = _fetch(usage.quotas_used)
    add_results = _transaction(usage.add_results)

    # Leases, where relays share a database.
    acquire_leases = _transaction(leases.acquire)
    lease_owners = _fetch(leases.owners)
    lanes_after = _fetch(leases.lanes_after)
    release_leases = _transaction(leases.release)

    forget_everything = _transaction(retention.forget_everything)

    def __init__(
        self,
        folder: DataFolder,
        files: BodyFiles,
        ownership: Ownership,
        ids: Ids,
        *,
        writing: Session,
        fetching: Session,
        searching: Session,
    ) -> None:
        self.folder = folder
        self.files = files
        self.ownership = ownership
        self.ids = ids
        self.secret = b""  # Seals return paths. Every relay on the store has the same.
        self.writer = Writer(writing, self._commit)
        self.watch = Watch(self.writer, ownership, writing, fetching, searching)
        self.listed = suppressions.AddressFilter()
        self._writing, self._fetching, self._searching = writing, fetching, searching
        self._removing = ThreadPoolExecutor(1, "remove")  # Freeing a large file can outlast many commits.
        self._last_removal: Future[None] | None = None

    @property
    def idle(self) -> bool:
        return self.writer.idle and (self._last_removal is None or self._last_removal.done())

    async def content(self, message: int) -> Content:
        """Raises MissingBody. A body in a file still needs `files.verify`."""
        content = await self._content(message)
        if content.path:
            await self.files.locate(content)
        return content

    async def suppress(self, entries: Sequence[Suppressed]) -> suppressions.Added:
        """List addresses on an admin's word."""
        addresses = [entry.address for entry in entries]
        self.listed.add(addresses)

        def add(db: Database) -> suppressions.Added:
            self.ownership.announce(db, Topic.LISTED, addresses)
            return suppressions.add(db, entries)

        return await self._write(add)

    def announce(self, topic: Topic, items: Sequence[object]) -> asyncio.Future[None]:
        """Tell the other relays of something that changes nothing here."""
        return self.writer.run(lambda db: self.ownership.announce(db, topic, items))

    async def rename_in_history(self, user: str, up_to: int) -> None:
        """Give a removed user's messages up to this id, and its events and reports, another name."""
        start: int | None = 0
        while start is not None:
            start = await self._write(records.rename_in_history, user, start, up_to)

    async def fill_filter(self) -> None:
        after = ""
        while addresses := await self._read(suppressions.addresses_after, after, _FILTER_STEP):
            self.listed.add(addresses)
            after = addresses[-1]
        self.listed.filled = True

    async def take_lanes(self, token: str, lanes: Iterable[str]) -> tuple[set[str], list[rows.LaneSummary]]:
        """Lease those that are free. Gives all of them that are now ours, and what they hold."""
        by_lease = {leases.lane_lease(lane): lane for lane in lanes}

        def take(db: Database) -> tuple[set[str], list[rows.LaneSummary]]:
            ours = {by_lease[lease] for lease in leases.acquire(db, token, by_lease)}
            return ours, rows.survey(db, ours) if ours else []

        return await self._write(take)

    async def hand_over_lanes(self, token: str, site_leases: Mapping[str, str]) -> None:
        """Give each lane to the relay that has its site's lease, or give it up if none does."""

        def hand_over(db: Database) -> None:
            leases.hand_over(db, token, {leases.lane_lease(lane): site for lane, site in site_leases.items()})
            self.ownership.announce(db, Topic.HANDED, list(site_leases))

        await self._write(hand_over)

    async def forget_old(
        self, now: float, *, history: float, failed_bodies: float, keep_events_after: int
    ) -> None:
        access = retention.Access(self._read, self._write, self.files)
        await retention.forget_old(
            access, now, history=history, failed_bodies=failed_bodies, keep_events_after=keep_events_after
        )

    async def give_back_space(self, keep_bytes: int = 0) -> None:
        """Shrink the database's file, unless its free part is small enough to be used again soon."""

        def step(db: Database) -> bool:
            if not isinstance(db, Sqlite):
                return False
            spare = db.value("SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size")
            return bool(spare > keep_bytes and db.give_back_space(_VACUUM_STEP))

        while await self.writer.run(step):
            await asyncio.sleep(0)

    async def close(self) -> None:
        await self.writer.close()
        self.watch.close()
        await self.ownership.leave()
        await asyncio.to_thread(self._removing.shutdown)
        await self.files.close()
        for session in (self._searching, self._fetching, self._writing):
            await session.close()
        self.folder.unlock()

    async def _read(self, query: _Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._searching.run(lambda db: query(db, *args, **kwargs))

    def _write(self, work: _Work[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        return self.writer.run(lambda db: db.transact(lambda db: work(db, *args, **kwargs)))

    async def _commit(self, changes: Sequence[Change]) -> None:
        weight, acceptances, in_doubt = 0, 0, False
        for change in changes:
            acceptances += not change.rows
            in_doubt |= change.retried
            weight += (len(change.rows) + len(change.requests) + len(change.notices)) * _ROW_WEIGHT
            weight += len(change.captures) * _BRIEF_WEIGHT
            for arrival in change.arrivals:
                weight += len(arrival.rows) * _ROW_WEIGHT + len(arrival.content.body)
        alone = len(changes) <= _FEW_CHANGES and acceptances == 1
        transact = partial(self._writing.transact, brief=weight < _BRIEF_WEIGHT, alone=alone)
        try:  # A commit that seemed to fail may have been made, and then its rows have moved on.
            freed = await transact(partial(self._apply, changes=changes, check_first=in_doubt))
        except transitions.Stale:
            freed = await transact(partial(self._apply, changes=changes, check_first=True))
        if freed:
            self._last_removal = self._removing.submit(self.files.remove, freed)

    def _apply(self, db: Database, changes: Sequence[Change], check_first: bool) -> list[str]:
        foreign_lanes = self.ownership.foreign_lanes(db, changes)
        if check_first or foreign_lanes:
            transitions.leave_out_stale(db, changes, foreign_lanes)
        freed = apply(db, changes)
        self.ownership.announce_changes(db, changes)
        return freed

"""The part of the queue that is in memory: a bounded window on each lane.

A row is in one of three places. It is on disk only. Or it is *waiting*: in a window, or with a worker that
has not sent MAIL yet, and anyone may still take it away. Or it is *busy*: it belongs to whoever claimed it
until their change is committed.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Final

from relay.clock import Clock
from relay.core.ids import queue_id
from relay.core.keys import Kind
from relay.core.model import NEVER, Content, Recipient
from relay.log import log
from relay.queue.transitions import Transitions
from relay.scheduler.agenda import Agenda, Wakeup
from relay.scheduler.lane import Batch, Lane, LaneState
from relay.store.change import Arrival, Change
from relay.store.writer import Writer

_MOST_ROWS: Final = 20_000  # In all windows together.
_MOST_BYTES: Final = 32_000_000
_MOST_FRESH_ROWS: Final = 5000  # In one lane.
PAUSE_AFTER_BUG: Final = 60.0
MANY_LANES: Final = 2000  # Up to this, an empty lane is kept for a while in case more mail comes.

_lane_of: Final = attrgetter("lane")


class Backlog:
    """Each change to a lane's rows marks it in the agenda. Deadlines and pending actions set `sweep`."""

    def __init__(
        self, writer: Writer, clock: Clock, agenda: Agenda, sweep: Wakeup, priority_of: Callable[[str], int]
    ) -> None:
        self._writer, self._clock, self._agenda, self._sweep = writer, clock, agenda, sweep
        self._priority_of = priority_of
        self.lanes: dict[str, Lane] = {}
        self.total = 0
        self.depth = Counter[str]()  # Unfinished rows by domain, and by site as far as it is known.
        self._rows = 0
        self._bytes = 0
        self._reads: list[set[int]] = []

    @property
    def crowded(self) -> bool:
        return self._rows > _MOST_ROWS

    @property
    def spare_bytes(self) -> int:
        return _MOST_BYTES - self._bytes

    def lane(self, name: str) -> Lane:
        lane = self.lanes.get(name)
        if lane is None:
            lane = self.lanes[name] = Lane(name)
            lane.priority = self._priority_of(lane.key.mail_class)
            lane.newest_mail = self._clock.now()
        return lane

    def count(self, lane: Lane, more: int) -> None:
        if more < -lane.count:  # In a cluster, a count can lag until the next survey.
            more = -lane.count
        lane.count += more
        self.total += more
        self.depth[lane.key.domain] += more
        self.depth[lane.site_name] += more

    def count_under(self, lane: Lane, site_name: str) -> None:
        self.depth[lane.site_name] -= lane.count
        self.depth[site_name] += lane.count
        self._forget_if_zero(lane.site_name)
        lane.site_name = site_name

    def note_due(self, lane: Lane, due: float) -> None:
        """The disk has a row of this lane that is due then."""
        lane.disk_due, lane.searched = min(lane.disk_due, due), False
        lane.newest_mail = max(lane.newest_mail, due)
        self._agenda.mark(lane)

    def drop_if_empty(self, lane: Lane) -> None:
        is_empty = not (lane.count or lane.waiting or lane.busy or lane.loading) and lane.disk_due == NEVER
        if is_empty and lane.state is LaneState.IDLE:
            self.disown(lane)

    def disown(self, lane: Lane) -> None:
        """Know nothing more of the lane, except the rows that are busy."""
        self.spill(lane)
        lane.waiting.clear()
        self.count(lane, -lane.count)
        lane.disk_due, lane.alarm = NEVER, None  # The alarm refers back to the lane.
        if not lane.busy and self.lanes.get(lane.name) is lane:
            del self.lanes[lane.name]
        self._forget_if_zero(lane.key.domain, lane.site_name)

    def _forget_if_zero(self, *names: str) -> None:
        for name in names:
            if not self.depth[name]:
                del self.depth[name]

    # Into memory.

    @contextmanager
    def reading(self) -> Iterator[set[int]]:
        """Wrap each read of rows in this. It gives the rows that changed meanwhile, whose copies are stale.

        So a read may take any time, and be overtaken by any number of commits.
        """
        self._reads.append(outdated := set[int]())
        try:
            yield outdated
        finally:
            self._reads = [one for one in self._reads if one is not outdated]

    def committed(self, change: Change, in_line: Batch | None = None) -> None:
        """Take in a change's new mail, and let go of its rows. Those of `in_line` go back into the window."""
        if change.duplicate_of:
            return
        for arrival in change.arrivals:
            self._offer(arrival)
        if change.marked:
            self.withdraw((row.id, row.lane) for row in change.marked)
        for row in change.stale:
            # The move was logged when it was made, so the log must say that it did not count.
            name = queue_id(row.message.id)
            log.info("not_recorded", queue_id=name, recipient=row.address, state=row.state.value)
            self._read_again(row)
        written = change.rows
        if in_line:
            held = {row.id for row in in_line.rows}
            written = [row for row in change.rows if row.id not in held]
            in_line.rows = [row for row in change.rows if row.id in held]
            for row in in_line.rows:
                row.version += 1
            self.put_back(in_line.rows, in_line.content)
        if written:
            self.release(written)
        for row, name in change.moves() if change.moved else ():
            self.count(self.lane(row.lane), -1)
            self.count(lane := self.lane(name), 1)
            self.note_due(lane, row.due)

    def _offer(self, arrival: Arrival) -> None:
        """Fresh mail skips the way back from disk, unless older mail is ahead of it there."""
        by_lane: dict[str, list[Recipient]] = {}
        for row in arrival.rows:
            by_lane.setdefault(row.lane, []).append(row)
        now = self._clock.now()
        self._sweep.set_at(arrival.rows[0].deadline)
        for name, rows in by_lane.items():
            lane = self.lane(name)
            self.count(lane, len(rows))
            # A row may have failed at once, and a read may have seen the commit before we heard of it.
            rows = [
                row for row in rows if not (row.finished or row.id in lane.waiting or row.id in lane.busy)
            ]
            if not rows:
                continue
            behind = lane.disk_due <= now and not _may_probe_with_latest(lane)
            behind = behind or lane.loading or len(lane.waiting) >= _MOST_FRESH_ROWS
            if behind or self.crowded or arrival.message.options.send_at > now:
                self.note_due(lane, rows[0].due)
            else:
                lane.newest_mail = max(lane.newest_mail, now)
                self.add(lane, Batch(rows, arrival.content if self._bytes < _MOST_BYTES else None))
                self._agenda.mark(lane, wake=False)

    def add(self, lane: Lane, batch: Batch, *, first: bool = False) -> None:
        lane.window.insert(0 if first else len(lane.window), batch)
        for row in batch.rows:
            lane.waiting[row.id] = row
        self._rows += len(batch.rows)
        self._bytes += batch.weight

    # Out of the window.

    def cut(self, lane: Lane, most: int, wanted: Callable[[Recipient], bool] | None = None) -> Batch | None:
        """The next transaction's rows, which go on waiting until they are claimed."""
        position = 0
        while position < len(lane.window):
            batch = lane.window[position]
            waiting = self.still_waiting(lane, batch.rows)
            rows = list(filter(wanted, waiting)) if wanted else waiting
            if waiting and not rows:
                position += 1
                continue
            del lane.window[position]
            self._rows -= len(batch.rows)
            self._bytes -= batch.weight
            if len(waiting) > 1:
                if batch.message.options.unsubscribe_link:
                    rows = rows[:1]
                # A host without SMTPUTF8 must still get the recipients that do not need it.
                plain = rows[0].address.isascii()
                rows = [row for row in rows if row.address.isascii() is plain][:most]
                if len(rows) < len(waiting):
                    taken = {row.id for row in rows}
                    self.add(
                        lane,
                        Batch([row for row in waiting if row.id not in taken], batch.content),
                        first=True,
                    )
            if rows:
                batch.rows = rows
                return batch
        return None

    def still_waiting(self, lane: Lane, rows: Iterable[Recipient]) -> list[Recipient]:
        waiting = lane.waiting
        return [row for row in rows if waiting.get(row.id) is row]

    def give_back(self, lane: Lane, batch: Batch) -> None:
        """Rows that were cut but not claimed go to the front of the line."""
        if rows := self.still_waiting(lane, batch.rows):
            self.add(lane, Batch(rows, batch.content), first=True)
            self._agenda.mark(lane)

    def spill(self, lane: Lane, keep: int = 0) -> None:
        """Leave all but the window's first batches to the disk, which has them too."""
        spilled, lane.window = lane.window[keep:], lane.window[:keep]
        for batch in spilled:
            self._rows -= len(batch.rows)
            self._bytes -= batch.weight
            for row in self.still_waiting(lane, batch.rows):
                del lane.waiting[row.id]
                lane.disk_due, lane.searched = min(lane.disk_due, row.due), False
        for rows in (lane.waiting, lane.busy):
            if not rows:
                rows.clear()  # An emptied dictionary keeps its table until it is cleared.

    def withdraw(self, rows: Iterable[tuple[int, str]]) -> None:
        """These rows, by id and lane, have a pending action. None is sent again until that is carried out."""
        for number, name in rows:
            self._outdate(number)
            if lane := self.lanes.get(name):
                if number in lane.busy:
                    lane.busy[number] = True
                elif row := lane.waiting.pop(number, None):
                    self.note_due(lane, row.due)
        self._sweep.set()

    # Claims.

    def claim(self, lane: Lane, rows: Iterable[Recipient]) -> list[Recipient]:
        claimed = self.still_waiting(lane, rows)
        for row in claimed:
            del lane.waiting[row.id]
            lane.busy[row.id] = False
        return claimed

    def claim_stored(self, row: Recipient, *, has_action: bool = False) -> bool:
        """Claim a row that was read from the store. If it is busy, its release brings the sweeper back."""
        lane = self.lane(row.lane)
        if row.id in lane.busy:
            lane.busy[row.id] |= has_action
            return False
        lane.waiting.pop(row.id, None)
        lane.busy[row.id] = False
        return True

    def busy_ids(self) -> list[int]:
        return [number for lane in self.lanes.values() if lane.busy for number in lane.busy]

    def record(self, transitions: Transitions, in_line: Batch | None = None) -> asyncio.Future[None]:
        for row, _ in transitions.unsettled:
            self.set_aside(row, PAUSE_AFTER_BUG)
        then = partial(self.committed, in_line=in_line) if in_line else self.committed
        return self._writer.record(transitions.change, then)

    def put_back(self, rows: Sequence[Recipient], content: Content | None) -> None:
        """Claimed rows of one message that are the same on disk go to the front of the line."""
        if not rows:
            return
        lane = self.lane(rows[0].lane)
        free = [row for row in rows if not (row.finished or lane.busy.get(row.id))]
        self.release(rows, keep=free)
        if free:
            self.add(lane, Batch(free, content), first=True)

    def release(self, rows: Sequence[Recipient], keep: Sequence[Recipient] = ()) -> None:
        """Let go of claimed rows that are the same on disk."""
        kept = {row.id for row in keep} if keep else ()
        for name, group in groupby(rows, _lane_of):
            lane, finished, released = self.lane(name), 0, 0
            for row in group:
                released += 1
                if self._reads:
                    self._outdate(row.id)
                if lane.busy.pop(row.id, False):
                    self._sweep.set()
                if row.finished:
                    finished += 1
                    continue
                self._sweep.set_at(row.deadline)
                if row.id not in kept:
                    lane.disk_due, lane.searched = min(lane.disk_due, row.due), False
            if finished:
                self.count(lane, -finished)
            # A row that will be retried gives its lane work. A finished one does not, but the lane's last
            # busy row may be all that keeps it from being forgotten, or handed to another relay.
            if finished < released or (
                not lane.busy and (lane.disk_due < NEVER or lane.window or len(self.lanes) > MANY_LANES)
            ):
                self._agenda.mark(lane)

    def set_aside(self, row: Recipient, seconds: float) -> None:
        """A claimed row that cannot be dealt with just now stays busy, and is then read again."""
        self._clock.call_at(self._clock.now() + seconds, partial(self._read_again, row))

    def _read_again(self, row: Recipient) -> None:
        """Let go of a claimed row whose state on disk is not known."""
        lane = self.lane(row.lane)
        lane.busy.pop(row.id, None)
        self._outdate(row.id)
        self.note_due(lane, self._clock.now())
        self._sweep.set()

    def _outdate(self, number: int) -> None:
        for outdated in self._reads:
            outdated.add(number)


def _may_probe_with_latest(lane: Lane) -> bool:
    """Then new mail must be in memory, where probes are picked from."""
    block = lane.waits[-1].block if lane.waits else None
    return block is not None and block.key.kind is Kind.REFUSALS and block.may_be_mails_fault

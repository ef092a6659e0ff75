"""The scheduler's one loop. Whatever changes a lane or a site only marks it; all scheduling is here."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Final

from relay.clock import Alarm, Clock
from relay.config.settings import Settings
from relay.core.keys import Key, Kind
from relay.core.model import NEVER
from relay.core.pacing.blocks import Pick, Stock
from relay.delivery.session import Session
from relay.delivery.target import Router, Target
from relay.log import log
from relay.scheduler.agenda import Agenda
from relay.scheduler.attempts import Attempts
from relay.scheduler.backlog import MANY_LANES, PAUSE_AFTER_BUG, Backlog
from relay.scheduler.crew import Crew
from relay.scheduler.job import Job
from relay.scheduler.lane import Lane, LaneState
from relay.scheduler.loader import LANES_A_READ, Loader
from relay.scheduler.partition import Partition
from relay.scheduler.placement import Placement, choices
from relay.scheduler.restraints import Restraints, Terms
from relay.scheduler.routing import Lookups
from relay.scheduler.sites import Site
from relay.scheduler.waitlist import Waitlist
from relay.scheduler.waits import Wait, Why

_STALEST: Final = 300.0  # How long past its expiry a DNS answer serves a lane that had to wait its turn.
_CROWD_A_TURN: Final = 50  # Other mail needs about ten turns of the event loop.
_CROWD_PAUSE: Final = 0.001  # A loop that never rests keeps the interpreter lock from the database's threads.
# A lane that waits for a pace keeps the start of its window, if few others wait for the same.
_BATCHES_KEPT: Final = 100
_SHORT_LINE: Final = 16
_LASTING: Final = (Why.SENDER, Why.PAUSED, Why.OVER_QUOTA, Why.FORBIDDEN, Why.WARMING, Why.ABSENT)


class Dispatcher:
    def __init__(
        self,
        settings: Callable[[], Settings],
        router: Callable[[], Router],
        clock: Clock,
        agenda: Agenda,
        backlog: Backlog,
        loader: Loader,
        restraints: Restraints,
        waitlist: Waitlist,
        attempts: Attempts,
        crew: Crew,
    ) -> None:
        self._settings, self._router, self._clock = settings, router, clock
        self._agenda, self._backlog, self._loader = agenda, backlog, loader
        self._restraints, self._waitlist, self._attempts, self._crew = restraints, waitlist, attempts, crew
        self.lookups = Lookups(router, clock, self._routed)
        self._partition, self._is_alone = Partition(), True
        self._task: asyncio.Task[None] | None = None

    def start(self, partition: Partition) -> None:
        self._partition, self._is_alone = partition, not partition.is_shared
        self._task = asyncio.create_task(self._run(), name="dispatcher")
        self._crew.start(self)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None
        self.lookups.cancel()

    @property
    def idle(self) -> bool:
        return not (self.lookups.tasks or (self._task and self._agenda.has_work.is_set()))

    async def _run(self) -> None:
        agenda = self._agenda
        while await agenda.has_work.wait():
            for _ in range(min(len(agenda.crowd), _CROWD_A_TURN)):
                agenda.mark(agenda.crowd.popleft())
            self.run_pending()
            if agenda.crowd:
                await asyncio.sleep(_CROWD_PAUSE)

    def after_commit(self, changes: object, seconds: float) -> None:
        """New mail starts at once, without waiting for the loop's own task to have its turn."""
        if self._task and self._agenda.lanes:
            self.run_pending()

    def run_pending(self) -> None:
        """Every dirty lane is in its place before a site is served, so that priority decides."""
        agenda, now = self._agenda, self._clock.now()
        while True:
            if agenda.lanes:
                lane = agenda.lanes.popleft()
                lane.is_dirty = False
                self._review_safely(lane, now)
            elif site := self._crew.next_site():
                try:
                    self._serve(site, now)
                except Exception as error:  # One site's trouble must not stop all mail.
                    log.bug("site.not_served", error, destination=site.key.destination)
                    self._crew.unmark(site)
                    self._clock.call_at(now + PAUSE_AFTER_BUG, partial(self._agenda.mark_all, site.lanes))
            else:
                break
        if not agenda.crowd:
            agenda.has_work.clear()

    def reconsider(self, lane: Lane) -> None:
        """Route the lane afresh, since what it was routed by has changed."""
        self.make_idle(lane)
        lane.choices = lane.outages = ()
        lane.priority = self._settings().mail_class(lane.key.mail_class).priority

    def make_idle(self, lane: Lane) -> None:
        """Take the lane out of whatever line it stands in. This is the first half of each change of state."""
        state = lane.state
        if state is LaneState.IDLE:
            return
        if state is LaneState.READY:
            self._crew.remove(lane)
        elif state is LaneState.WAITING:
            self._waitlist.leave(lane)
        elif state is LaneState.ROUTING:
            self.lookups.forget(lane)
        lane.move_to(LaneState.IDLE)

    def drop(self, lane: Lane) -> None:
        """The lane is no longer this relay's."""
        self.reconsider(lane)
        self._waitlist.call_next(lane)
        self._backlog.disown(lane)

    # Lanes.

    def _review_safely(self, lane: Lane, now: float) -> None:
        try:
            self._review(lane, now)
        except Exception as error:  # One lane's trouble must not stop all mail.
            log.bug("lane.not_scheduled", error, domain=lane.key.domain)
            self.reconsider(lane)
            self._waitlist.call_next(lane)
            self._clock.call_at(now + PAUSE_AFTER_BUG, partial(self._agenda.mark, lane))

    def _review(self, lane: Lane, now: float) -> None:
        """Put the lane in the state that it should now be in."""
        if lane.state is LaneState.ROUTING or lane.state is LaneState.LEASING:
            return
        if not (self._partition.has_lane(lane) and lane.has_work(now)):
            self._rest(lane, now)
            return
        if now > lane.routed_until:
            lane.choices = ()
        if not lane.choices and (target := self._router().without_dns(lane.key)):
            self._route(lane, target, now)
        if lane.choices and not self._partition.has_site(lane):
            self.make_idle(lane)
            lane.move_to(LaneState.LEASING)
            return
        answer = self._restraints.why_waiting(lane, lane.choices, now)
        if isinstance(answer, Placement):
            self._make_ready(lane, answer)
        elif answer and not self._needs_mx_fallback(lane, answer[-1]):
            self._make_wait(lane, answer, now)
        else:
            self.make_idle(lane)
            lane.move_to(LaneState.ROUTING)
            self.lookups.start(
                lane, fresh=Key(Kind.DOMAIN, lane.key.domain) in self._restraints.blocks.outages
            )

    def _needs_mx_fallback(self, lane: Lane, last: Wait) -> bool:
        """The domain is looked up only now, so that DNS cannot slow mail which a provider takes."""
        is_unknown = bool(lane.choices) and lane.choices[0].target.mx_unknown
        return is_unknown and last.why is not Why.SENDER and self._restraints.passes_on(lane, last)

    def _routed(self, lane: Lane, target: Target) -> None:
        self.make_idle(lane)
        self._route(lane, target, self._clock.now())
        self._agenda.mark(lane)

    def _route(self, lane: Lane, target: Target, now: float) -> None:
        lane.choices, lane.outages = choices(lane.key, target, self._settings(), self._router()), ()
        lane.routed_until = max(target.expires, now) + _STALEST
        if lane.site_name != (site := lane.choices[0].target.site):
            self._backlog.count_under(lane, site)

    def _make_ready(self, lane: Lane, placement: Placement) -> None:
        if lane.placement is not placement:
            self.make_idle(lane)
            lane.move_to(LaneState.READY)
            self._crew.add(lane, placement)
        self._crew.mark(placement.site)

    def _make_wait(self, lane: Lane, waits: tuple[Wait, ...], now: float) -> None:
        if not self._waitlist.is_in_line_for(lane, waits):
            self.make_idle(lane)
            lane.move_to(LaneState.WAITING)
        self._waitlist.join(lane, waits)
        self._waitlist.call_next(lane)
        last = waits[-1]
        is_lasting = last.why in _LASTING or (
            last.why is Why.DOWN
            and last.key.kind is not Kind.REFUSALS
            and bool(last.block and last.block.announced)
        )
        is_crowded = self._waitlist.length_of(lane) > _SHORT_LINE
        if is_crowded and isinstance(last.group, Stock) and last.group.repeat:
            # It keeps a refused message to probe with. If it forgot that it has no other kind, it would be
            # read again and again.
            self._backlog.spill(lane, 1)
            lane.searched = not last.group.new
        elif is_lasting or is_crowded:
            self._backlog.spill(lane)
        elif last.until > now + 1 and len(lane.window) > 2 * _BATCHES_KEPT:
            self._backlog.spill(lane, _BATCHES_KEPT)
        if lane.choices:
            lane.routed_until = lane.choices[0].target.expires
            all_down = all(wait.key.kind is Kind.HOSTS for wait in waits)
            lane.outages = tuple(wait.key for wait in waits) if all_down else ()
            if is_lasting and len(self._backlog.lanes) > MANY_LANES:
                lane.choices = ()

    def _rest(self, lane: Lane, now: float) -> None:
        self.make_idle(lane)
        self._waitlist.call_next(lane)
        if now < lane.disk_due < NEVER:
            lane.alarm = lane.alarm or Alarm(self._clock, partial(self._agenda.mark, lane))
            lane.alarm.set_by(lane.disk_due)
        if len(self._backlog.lanes) > MANY_LANES:
            lane.choices = ()
            self._backlog.spill(lane)
            self._backlog.drop_if_empty(lane)

    # Sites.

    def _serve(self, site: Site, now: float) -> None:
        """Start one attempt at the site, if it can have one. Starting it marks the site again."""
        crew = self._crew
        lane = crew.next_lane(site, now, site.has_room_for)
        if lane is None:
            return
        if site.busy >= site.cap and lane is site.lanes.only and not site.stalled:  # Usual under load.
            self._waitlist.call_next(lane, only_across_sites=True)
            return
        placement = self._confirmed_placement(site, lane, now)
        if placement is None:
            return
        terms = self._restraints.terms(lane, placement, now)
        if not crew.has_room(site, lane, now, probe=bool(terms.outages)):
            self._waitlist.call_next(lane, only_across_sites=True)
            return
        batch = self._backlog.cut(lane, terms.most_recipients, terms.wanted)
        if batch is None:
            self._fetch_more(site, lane, placement, terms, now)
            return
        job = self._attempts.begin(lane, placement, batch, terms, now)
        crew.assign(site, job, now)
        self._end_turn(site, job, now)

    def job_to_follow(self, site: Site, session: Session) -> Job | None:
        """The site's next job, if it can go on the session's connection and needs no outcome first."""
        if self._agenda.has_work.is_set():
            self.run_pending()
        now = self._clock.now()
        lane = self._crew.next_lane(site, now, site.may_keep_connection_for)
        if lane is None or not site.may_keep_connection_for(lane, now):
            return None
        placement = self._confirmed_placement(site, lane, now)
        if placement is None:
            self._agenda.has_work.set()
            return None
        terms, most = self._restraints.terms(lane, placement, now), placement.caps.messages_per_connection
        if (
            terms.outages
            or terms.block
            or not session.is_connected_for(placement.target, placement.source, most)
        ):
            return None
        batch = self._backlog.cut(lane, terms.most_recipients, terms.wanted)
        if batch is None:
            return None
        job = self._attempts.begin(lane, placement, batch, terms, now)
        self._end_turn(site, job, now)
        return job

    def _confirmed_placement(self, site: Site, lane: Lane, now: float) -> Placement | None:
        """None if the lane may no longer send at this site. The site is then marked for its other lanes."""
        placement = lane.placement
        if not (
            lane.window and now <= lane.routed_until and self._restraints.is_clear(lane) and self._is_alone
        ):
            self._review_safely(lane, now)  # Another lane may have used up what this one was waiting for.
            self._crew.unmark(site)
        if lane.placement is not placement:
            self._crew.mark(site.key)
            return None
        return placement

    def _end_turn(self, site: Site, job: Job, now: float) -> None:
        lane, placement, terms = job.lane, job.placement, job.terms
        site.lanes.end_turn(lane)
        if not placement.target.route:
            lane.routed_until = placement.target.expires
        if self._backlog.crowded and site.lanes.size > 1 and site.lanes.first() is not lane:
            self._backlog.spill(lane)
        elif lane.disk_due <= now and not terms.outages:
            self._loader.read_ahead(lane, now)
        if lane.has_work(now):  # It is looked at again before its next turn.
            self._waitlist.call_next(lane)
        else:
            self._rest(lane, now)

    def _fetch_more(self, site: Site, lane: Lane, placement: Placement, terms: Terms, now: float) -> None:
        """The lane whose turn it is has nothing suitable in memory. The site waits while it is read."""
        if terms.pick is Pick.NEW and lane.window:
            self._loader.search(lane, self._restraints.blocks.blame[placement.site].evidence.suspects)
        for upcoming in islice(site.lanes.upcoming(lane), 1 if self._backlog.crowded else LANES_A_READ):
            self._loader.read_ahead(upcoming, now)
        self._loader.read_ahead(lane, now)
        if lane.loading:
            self._crew.promise(site)
        else:  # Its window held only rows that have been taken away.
            self._agenda.mark(lane)

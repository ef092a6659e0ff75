"""The workers: which site has how many, when one is started, and when one must give its connection up."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, Protocol

from relay.clock import Alarm, Clock
from relay.core.keys import NOWHERE, Key
from relay.core.model import NEVER, Stage
from relay.delivery.attempt import Stall
from relay.delivery.connector import Connector
from relay.delivery.session import PATIENCE, Session
from relay.log import log
from relay.scheduler.agenda import Agenda
from relay.scheduler.attempts import Attempts
from relay.scheduler.backlog import MANY_LANES
from relay.scheduler.job import Job
from relay.scheduler.lane import Lane
from relay.scheduler.placement import Placement
from relay.scheduler.pool import Need, Pool, need_of
from relay.scheduler.sites import Sender, Site
from relay.scheduler.worker import Worker

_TURN: Final = 20  # Transactions for which a worker keeps a connection that other sites want.


class JobSource(Protocol):
    """What the crew asks of the dispatcher."""

    def run_pending(self) -> None: ...
    def job_to_follow(self, site: Site, session: Session) -> Job | None: ...


class Crew:
    def __init__(
        self, connector: Callable[[], Connector], clock: Clock, agenda: Agenda, attempts: Attempts, size: int
    ) -> None:
        self._connector, self._clock, self._agenda, self._attempts = connector, clock, agenda, attempts
        self.sites: dict[Key, Site] = {}
        self.workers: set[Worker] = set()
        self.stalled: dict[Worker, None] = {}  # Longest stalled first.
        self.pool = Pool(size)
        self._dirty: dict[Site, None] = {}
        # For each set of silent hosts, the one worker that waits out the full timeout.
        self._silent: dict[Key, Worker] = {}
        self._interrupted = 0
        self._check_by = Alarm(clock, self._check).set_by  # One alarm watches every session for silence.
        self._dispatcher: JobSource | None = None

    def start(self, dispatcher: JobSource) -> None:
        """A worker that has finished runs the dispatcher's loop itself, which saves it a wait."""
        self._dispatcher = dispatcher

    def stop(self) -> list[asyncio.Task[None]]:
        """Gives the workers' tasks. Those that have sent MAIL go on until they have an outcome."""
        self._dispatcher = None
        for worker in list(self.workers):
            worker.stop()
        return [worker.task for worker in self.workers]

    @property
    def working(self) -> int:
        return len(self.workers) - len(self.pool.idle)

    def forget_unused(self, now: float) -> None:
        for site in [site for site in self.sites.values() if site.is_unused and not site.is_delivering(now)]:
            del self.sites[site.key]

    # What the dispatcher asks.

    def add(self, lane: Lane, placement: Placement) -> None:
        site = self.sites.get(placement.site) or self.sites.setdefault(placement.site, Site(placement.site))
        site.cap, lane.placement = placement.caps.connections, placement
        site.lanes.add(lane)

    def remove(self, lane: Lane) -> None:
        assert lane.placement
        site, lane.placement = self.sites[lane.placement.site], None
        site.lanes.remove(lane)
        self.pool.stop_waiting(site)
        if site.lanes or not site.workers or self.pool.promised:
            self._wake(site)

    def mark(self, site: Key) -> None:
        self._dirty[self.sites[site]] = None

    def unmark(self, site: Site) -> None:
        self._dirty.pop(site, None)

    def next_site(self) -> Site | None:
        """Those that have waited for a connection come first."""
        site = self.pool.next_in_line() or (self._dirty.popitem()[0] if self._dirty else None)
        if site and self.pool.promised:
            self.pool.promised.discard(site)
        return site

    def next_lane(self, site: Site, now: float, has_room: Callable[[Lane, float], bool]) -> Lane | None:
        if not site.lanes:
            if not site.workers and len(self.sites) > MANY_LANES and self.sites.get(site.key) is site:
                del self.sites[site.key]
            return None
        if site.lanes.only:
            return site.lanes.only
        lane, first = site.lanes.next_up(), site.lanes.first()
        # Now and then a lower priority has a turn. It loses that turn if only the connection that is kept
        # for urgent mail is free, or if this attempt is the one probe that the site gets.
        if lane is not first and (not has_room(lane, now) or self._attempts.would_probe(first, now)):
            return first
        return lane

    def has_room(self, site: Site, lane: Lane, now: float, *, probe: bool) -> bool:
        """If it has none, the site is marked again when it may have."""
        if not site.has_room_for(lane, now):
            if site.stalled and not any(worker.interrupted for worker in site.stalled):
                self._interrupt([one for one in site.stalled if _yields_to(one, lane)][:1])
            return False
        if site.idle or self.pool.has_room(site, need := need_of(site, lane, now, probe=probe)):
            return True
        self.pool.wait(site, lane, need)
        self._free_stalled_connections()
        return False

    def promise(self, site: Site) -> None:
        if not site.idle and site.key.destination != NOWHERE:
            self.pool.promised.add(site)

    def assign(self, site: Site, job: Job, now: float) -> None:
        placement = job.placement
        site.busy += 1
        self.pool.stop_waiting(site)
        if site.lanes.size > 1 or job.lane.has_work(now):
            self._dirty[site] = None
        self._check_by(now + PATIENCE)
        for worker in reversed(site.idle):
            most = placement.caps.messages_per_connection
            if worker.session.is_connected_for(placement.target, placement.source, most):
                worker.assign(job)
                return
        if site.idle:
            site.idle[0].assign(job)
            return
        new = Worker(self, self._attempts, self._connector, self._clock, site, job)
        site.workers.add(new)
        self.workers.add(new)
        self.pool.open += site.key.destination != NOWHERE

    # What a worker asks.

    def job_ended(self, worker: Worker) -> None:
        worker.site.busy -= 1
        if worker.interrupted:
            self._interrupted -= 1
            worker.interrupted = False

    def find_job(self, worker: Worker) -> None:
        """Give the worker a job if there is one for it now."""
        site = worker.site
        if self._dispatcher and site.lanes and self._may_stay(worker):
            # An idle worker comes first, since its last outcome is committed and this one's may not be.
            site.idle.insert(0, worker)
            self._dirty[site] = None
            self._dispatcher.run_pending()
            if site.idle and site.idle[0] is worker:
                del site.idle[0]
        elif site.lanes:  # Its job's end may have made room for another worker.
            self._wake(site)

    def find_next_job(self, worker: Worker) -> Job | None:
        """A job for the worker to start on before its present one has ended."""
        site = worker.site
        if not (self._dispatcher and site.lanes.size and self._may_stay(worker)):
            return None
        try:
            return self._dispatcher.job_to_follow(site, worker.session)
        except Exception as error:  # The message that is under way must not pay for it.
            log.bug("site.not_served", error, destination=site.key.destination)
            return None

    def next_job_began(self, worker: Worker) -> None:
        site = worker.site
        site.busy += 1
        self._check_by(self._clock.now() + PATIENCE)
        # Its last success may have earned the site another worker.
        if site.lanes.size and site.busy < site.cap:
            self._wake(site)

    def may_idle(self, worker: Worker) -> bool:
        pool = self.pool
        return self._may_stay(worker) and pool.can_spare_idle and not pool.waiting(Need.OTHER, worker.site)

    def must_see_quit(self, worker: Worker) -> bool:
        """Whether another connection may take its place at once, so that the host must see this one end."""
        pool = self.pool
        return bool(worker.site.lanes or pool.can_spare_idle or pool.waiting(Need.OTHER))

    def set_idle(self, worker: Worker, *, idle: bool) -> None:
        if idle:
            worker.site.idle.append(worker)
            self.pool.idle[worker] = None
        elif worker in worker.site.idle:
            worker.site.idle.remove(worker)
            self.pool.idle.pop(worker, None)

    def retire(self, worker: Worker) -> None:
        site = worker.site
        self.set_idle(worker, idle=False)
        site.workers.discard(worker)
        self.workers.discard(worker)
        self.pool.open -= site.key.destination != NOWHERE
        if site.lanes.size or self.pool.waiting(Need.OTHER) or len(self.sites) > MANY_LANES:
            self._wake(site)

    def _wake(self, site: Site) -> None:
        self._dirty[site] = None
        self._agenda.has_work.set()

    def _may_stay(self, worker: Worker) -> bool:
        site, pool = worker.site, self.pool
        if not self._dispatcher or site.has_too_many(self._clock.now()):
            return False
        if site.key.destination == NOWHERE or pool.open < pool.size // 2:
            return True
        if worker.jobs >= _TURN:
            return not pool.waiting(Need.OTHER, site)
        return not pool.waiting(Need.URGENT if len(site.workers) == 1 else Need.FIRST, site)

    # Hosts that keep a worker waiting.

    def stall_changed(self, worker: Worker) -> None:
        site, job, stall = worker.site, worker.job, worker.session.stall
        if job and stall:
            site.stalled.add(worker)
            self.stalled[worker] = None
            self._on_stall(worker, job, stall)
        else:
            site.stalled.discard(worker)
            self.stalled.pop(worker, None)
            if job and self._silent.get(job.placement.hosts) is worker:
                del self._silent[job.placement.hosts]
            self._check_by(self._clock.now() + PATIENCE)
        self._wake(site)

    def _on_stall(self, worker: Worker, job: Job, stall: Stall) -> None:
        if self._attempts.stalled(job, stall, worker.site, worker.session):
            # One connection to silent hosts is enough to hear when they answer.
            is_surplus = self._silent.setdefault(job.placement.hosts, worker) is not worker
            if is_surplus:
                worker.dismiss()
        elif stall.stage is Stage.MAIL and self._attempts.has_open_fallback(job, worker.site):
            self._interrupt([worker])
        self._free_stalled_connections()

    def _free_stalled_connections(self) -> None:
        """When the pool is full, sites that may well take mail come before hosts that do not even greet."""
        wanted = self.pool.waiting(Need.DELIVERING) - self._interrupted
        if wanted > 0 and self.stalled:
            for_urgent = self.pool.waiting(Need.URGENT) > 0
            workers = [one for one in self.stalled if _can_be_given_up(one)]
            chosen = [one for one in workers if not _is_spared(one, for_urgent)]
            # Beyond their share of the pool, the spared ones go too, the latest to stall first.
            surplus = len(self.stalled) - self._interrupted - len(chosen) - self.pool.room_for_probes
            spared = [one for one in reversed(workers) if _is_spared(one, for_urgent)]
            self._interrupt([*chosen, *spared[: max(0, surplus)]][:wanted])

    def _interrupt(self, workers: Sequence[Sender]) -> None:
        for worker in workers:
            if not worker.interrupted:
                self._interrupted += 1
                worker.interrupt()

    def _check(self) -> None:
        now = self._clock.now()
        times = [
            worker.session.check(now) if worker.is_sending else now + PATIENCE
            for worker in list(self.workers)
            if worker.job
        ]
        # A lane is reviewed at its turn, but no turn comes at a site whose every connection has stalled.
        # Meanwhile a pause, or the end of one, may have opened another way for it.
        for site in {worker.site for worker in self.stalled}:
            times.append(now + PATIENCE)
            if site.lanes and len(site.stalled) == len(site.workers):
                self._agenda.mark_all(site.lanes)
        self._check_by(max(min(times, default=NEVER), now + 0.5))


def _yields_to(worker: Sender, lane: Lane) -> bool:
    stall, job = worker.session.stall, worker.job
    return bool(stall and job and stall.stage is not Stage.END and job.lane.priority < lane.priority)


def _can_be_given_up(worker: Worker) -> bool:
    stall = worker.session.stall
    return bool(stall and worker.job and not worker.interrupted and stall.stage is not Stage.END)


def _is_spared(worker: Worker, for_urgent: bool) -> bool:
    """A probe or a retry is spared, so that a host that is merely slow gets its mail in the end."""
    stall, job = worker.session.stall, worker.job
    assert stall and job
    is_retry = bool(job.terms.outages) if stall.is_connecting else job.batch.rows[0].attempts > 0
    return is_retry and (job.lane.is_urgent or not for_urgent)

"""One task that owns one session, and gives it a site's attempts one after another."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from relay.clock import Clock
from relay.core.model import Recipient
from relay.countdown import Countdown
from relay.delivery.attempt import Attempt, Result
from relay.delivery.connector import Connector
from relay.delivery.session import Session
from relay.log import log
from relay.scheduler.attempts import Attempts
from relay.scheduler.job import Job
from relay.scheduler.sites import Site
from relay.store.database import StoreError


class Supervisor(Protocol):
    """What a worker asks of the crew."""

    def job_ended(self, worker: "Worker") -> None: ...
    def find_job(self, worker: "Worker") -> None: ...
    def find_next_job(self, worker: "Worker") -> Job | None: ...
    def next_job_began(self, worker: "Worker") -> None: ...
    def may_idle(self, worker: "Worker") -> bool: ...
    def must_see_quit(self, worker: "Worker") -> bool: ...
    def set_idle(self, worker: "Worker", *, idle: bool) -> None: ...
    def stall_changed(self, worker: "Worker") -> None: ...
    def retire(self, worker: "Worker") -> None: ...


class Worker:
    def __init__(
        self,
        crew: Supervisor,
        attempts: Attempts,
        connector: Callable[[], Connector],
        clock: Clock,
        site: Site,
        job: Job,
    ) -> None:
        self._crew, self._attempts = crew, attempts
        self.site = site
        self.session = Session(connector, clock, self)
        self.job: Job | None = job
        self._next_job: Job | None = None  # It is taken just before the final dot of `job`.
        self.jobs = 0
        self.is_sending = self.leaving = self.interrupted = False
        self._stopping = False
        self._recorded: asyncio.Future[None] | None = None  # The commit of its last outcome.
        self._woken: asyncio.Future[None] | None = None
        self._idle_time = Countdown(self._hang_up_if_idle)
        self.task = asyncio.create_task(self._run(), name=f"deliver {site.key.destination}")
        self.task.add_done_callback(self._done)

    def assign(self, job: Job | None) -> None:
        """For a worker that is idle. Without a job, it hangs up."""
        self.job = job
        self._crew.set_idle(self, idle=False)
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def interrupt(self) -> None:
        self.interrupted = True
        self.session.interrupt()

    def dismiss(self) -> None:
        """Drop an attempt that has claimed nothing. It does not count as one."""
        if self.job and self.job.claimed is None:
            self.task.cancel()

    def stop(self) -> None:
        """Leave at once, unless there is an outcome to wait for or to record."""
        self._stopping = True
        if self.job:
            self.dismiss()
        else:
            self.assign(None)

    async def _run(self) -> None:
        crew, idle_time = self._crew, 0.0
        while job := self.job:
            await self._attempt(job)
            self._end_job()
            self.jobs, idle_time = self.jobs + 1, job.settings.delivery.timeouts.idle
            if self._next_job:
                self.job, self._next_job = self._next_job, None
                crew.next_job_began(self)
                continue
            crew.find_job(self)
            if self.job is None and self._recorded and not self._recorded.done():
                await self._recorded  # With nothing to send, it can share the next acceptance's sync.
                crew.find_job(self)
            if self.job is None and self.session.connection and crew.may_idle(self):
                await self._wait_for_work(idle_time)
        self.leaving = True
        await self.session.close(wait=crew.must_see_quit(self))

    def _end_job(self) -> None:
        if job := self.job:
            self.job = None
            self._attempts.end(job)
            self._crew.job_ended(self)

    def _done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, StoreError):
            log.bug("delivery.worker_failed", error)
        self._idle_time.close()
        self.session.end()
        self._end_job()
        self.drop_next_attempt()
        self._crew.retire(self)

    def _wait_for_work(self, seconds: float) -> asyncio.Future[None]:
        self._woken = self.task.get_loop().create_future()
        self._crew.set_idle(self, idle=True)
        self._idle_time.start(seconds)
        return self._woken

    def _hang_up_if_idle(self) -> None:
        if self._woken and not self._woken.done():
            self.assign(None)

    async def _attempt(self, job: Job) -> None:
        """Whatever goes wrong, each row is settled or put back."""
        try:
            attempt = job.attempt or await self._attempts.prepare(job)
            if attempt is None or self._stopping:
                return
            self.is_sending = True
            result = await self.session.deliver(attempt)
        except Exception as error:
            self.session.abort()
            self.session.drop_next_mail()
            result = self._attempts.own_fault(job, error)
        finally:
            self.is_sending = False
        await self.report(result)

    # What the session asks.

    def claim(self) -> list[Recipient]:
        return self._attempts.claim(self.job) if self.job and not self._stopping else []

    def may_go_on(self) -> bool:
        return self.job is not None and not self._stopping and self._attempts.may_go_on(self.job)

    async def cleared(self) -> bool:
        """A body waits for the last outcome's commit, so a crash repeats at most one message a connection."""
        if self._recorded and not self._recorded.done():
            await self._attempts.hurried(self._recorded)
        return self.job is not None and await self._attempts.may_send_body(self.job)

    def take_next_attempt(self) -> bool:
        self._next_job = self._crew.find_next_job(self)
        return self._next_job is not None

    async def next_attempt(self) -> tuple[Attempt, list[Recipient]] | None:
        return await self._attempts.prepare_early(self._next_job) if self._next_job else None

    def drop_next_attempt(self) -> None:
        if job := self._next_job:
            self._next_job = None
            self._attempts.end(job)

    async def report(self, result: Result) -> None:
        assert self.job
        earlier = self._recorded
        self._recorded = await self._attempts.settle(self.job, result, self.site, self.session) or earlier
        # A refused transaction sends no body, and so has not waited for the commit before it. Waiting here
        # keeps a worker from running ahead of the store.
        if earlier and earlier is not self._recorded and not earlier.done():
            await self._attempts.hurried(earlier)

    def stall_changed(self) -> None:
        self._crew.stall_changed(self)

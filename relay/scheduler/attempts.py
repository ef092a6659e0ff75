"""A job's life: it becomes an `Attempt` for a session, and the session's `Result` becomes transitions."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Final

import msgspec

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.core.ids import queue_id
from relay.core.model import Cause, Content, Outcome, Recipient, Stage, Verdict
from relay.core.pacing.blame import Advice
from relay.core.pacing.blocks import SEVERAL
from relay.core.pacing.warm_up import LONGEST_GREYLISTING, is_lasting, is_objection, may_be_greylisting
from relay.core.verdict import quotable, trouble
from relay.delivery.attempt import Attempt, Result, Stall
from relay.delivery.dkim import UnusableKey
from relay.delivery.session import Session
from relay.delivery.stamps import Stamps
from relay.log import log
from relay.queue.suppressions import Suppressions
from relay.queue.transitions import Deferral, Transitions
from relay.scheduler import warm_ups
from relay.scheduler.backlog import Backlog
from relay.scheduler.health import NO_ADVICE, Health
from relay.scheduler.job import Job
from relay.scheduler.lane import Batch, Lane
from relay.scheduler.placement import Placement
from relay.scheduler.restraints import Restraints, Terms
from relay.scheduler.screening import Screening, needs_screening
from relay.scheduler.sites import Site
from relay.scheduler.waitlist import Waitlist
from relay.store.database import MissingBody, StoreError
from relay.store.leases import lane_lease
from relay.store.store import Store

_PAUSE_FOR_STORE: Final = 1.0


class Attempts:
    def __init__(
        self,
        settings: Callable[[], Settings],
        clock: Clock,
        store: Store,
        transitions: Callable[[], Transitions],
        suppressions: Suppressions,
        backlog: Backlog,
        restraints: Restraints,
        waitlist: Waitlist,
        health: Health,
        return_host: Callable[[str], str],
    ) -> None:
        self._settings, self._clock, self._store = settings, clock, store
        self._transitions, self._suppressions = transitions, suppressions
        self._backlog, self._restraints, self._waitlist, self._health = backlog, restraints, waitlist, health
        self._stamps, self._return_host = Stamps(store.secret), return_host

    def begin(self, lane: Lane, placement: Placement, batch: Batch, terms: Terms, now: float) -> Job:
        job = Job(
            lane, lane.choices, placement, batch, terms, now, self._settings(), self._store.ownership.token
        )
        if terms.limits or placement.warm_up:
            self._charge(job)
        if terms.outages or terms.block:
            self._health.begin(job)
        return job

    def end(self, job: Job) -> None:
        if job.holds_rows:
            self._backlog.give_back(job.lane, job.batch)
        for row in job.claimed or ():  # Only a bug, or a stop that ran out of time, leaves any.
            self._backlog.set_aside(row, _PAUSE_FOR_STORE)
        if job.is_charged:
            self._refund(job)
        if job.holds_probe:
            self._health.end_probe(job)

    def _charge(self, job: Job) -> None:
        job.is_charged = True
        for limit in job.terms.limits:
            limit.charge(len(job.batch.rows), job.began)
        if warm_ups.counts(job.lane, job.placement):
            self._reserve(job, len(job.batch.rows))

    def _refund(self, job: Job) -> None:
        job.is_charged = False
        for limit in job.terms.limits:
            limit.in_flight -= 1
            limit.refund(len(job.batch.rows) - job.delivered, job.began)
            self._waitlist.wake(limit.cap.key)
        if job.reserved:
            self._reserve(job, -job.reserved)
            self._waitlist.wake(warm_ups.key_of(job.placement))

    def _reserve(self, job: Job, recipients: int) -> None:
        job.reserved += recipients
        self._restraints.warm_ups.reserve(job.placement, recipients)

    # Before MAIL.

    async def prepare(self, job: Job) -> Attempt | None:
        """None if no row is left to send."""
        lane, batch, placement = job.lane, job.batch, job.placement
        content = batch.content
        if content is None:
            if not self._backlog.still_waiting(lane, batch.rows):
                return None
            content = batch.content = await self._store.content(batch.message.id)
        if content.path and not placement.target.outcome:
            await self._store.files.verify(content)
        if needs_screening(job, self._suppressions) and not await self._screen(job, content):
            return None
        block, route = job.terms.block, placement.target.any_route
        own_host = self._return_host(lane.key.author) if job.settings.feedback.domain else ""
        sender, content = self._stamps.stamped(job.settings, route, batch.rows[0], content, own_host)
        return Attempt(
            placement.target,
            placement.source,
            batch.message,
            content,
            sender,
            domain_of(route.rewrite_from) if route and route.rewrite_from else lane.key.author,
            not (sender.isascii() and batch.rows[0].address.isascii()),
            placement.caps.messages_per_connection,
            bool(job.terms.outages),
            # A site that is known to limit the pace does so at all its hosts, whatever its words.
            not (block and block.proved and block.last.cause is not Cause.RATE_LIMITED),
        )

    async def prepare_early(self, job: Job) -> tuple[Attempt, list[Recipient]] | None:
        """For a job whose envelope may follow another's dot. None if that would keep the dot waiting."""
        content = job.batch.content
        if content is None or content.path or needs_screening(job, self._suppressions):
            return None
        job.attempt = await self.prepare(job)
        return (job.attempt, job.batch.rows) if job.attempt and self.may_go_on(job) else None

    async def _screen(self, job: Job, content: Content) -> bool:
        """Says whether any row is left."""
        screening = Screening(job, content)
        await screening.prepare(self._suppressions)
        transitions = self._transitions()
        screening.settle(self._backlog.still_waiting(job.lane, job.batch.rows), transitions)
        if self._backlog.claim(
            job.lane, [*transitions.change.rows, *(row for row, _ in transitions.unsettled)]
        ):
            job.claimed = []  # A stop cancels a job whose `claimed` is None, and this one has rows to record.
            await transitions.send_to_postmaster()
            await self.hurried(self._record(job, transitions, []))
            job.claimed = None
        return bool(self._backlog.still_waiting(job.lane, job.batch.rows))

    def claim(self, job: Job) -> list[Recipient]:
        """Connecting may have taken minutes, so whatever could stop the attempt is asked again."""
        job.claimed = self._backlog.claim(job.lane, job.batch.rows) if self.may_go_on(job) else []
        if job.claimed:
            job.holds_rows = False
            if not job.is_charged and (job.terms.limits or job.placement.warm_up):  # A silent host answered.
                self._charge(job)
        return job.claimed

    def may_go_on(self, job: Job) -> bool:
        lane, overrides = job.lane, self._restraints.overrides
        return (
            job.settings is self._settings()
            and self._clock.now() < job.batch.message.expires
            and not (overrides and overrides.pause_of(lane.key, job.placement))
            and not self._restraints.hindrance(lane.key)
            and not (job.claimed and any(lane.busy.get(row.id) for row in job.claimed))
            and self._still_owns(job)
        )

    async def may_send_body(self, job: Job) -> bool:
        ownership = self._store.ownership
        return not ownership.shared or (await ownership.may_send(job.claimed or ()) and self._still_owns(job))

    def _still_owns(self, job: Job) -> bool:
        ownership = self._store.ownership
        return not ownership.shared or (
            job.owner == ownership.token and ownership.owns(lane_lease(job.lane.name))
        )

    def would_probe(self, lane: Lane, now: float) -> bool:
        return any(block.is_refusing(now) for block in self._restraints.blocks_at(lane, lane.placement))

    # A host that keeps the attempt waiting.

    def stalled(self, job: Job, stall: Stall, site: Site, session: Session) -> bool:
        """Says whether all its hosts are silent. Then its rows may go another way meanwhile."""
        is_silent = (
            stall.is_connecting
            and job.claimed is None
            and not site.others_connected_to(job.placement.target.reach, session)
        )
        self._health.stalled(job, stall, is_silent=is_silent)
        if is_silent and job.holds_rows:
            job.holds_rows = False
            self._backlog.give_back(job.lane, job.batch)
            self._refund(job)
        return is_silent

    def has_open_fallback(self, job: Job, site: Site) -> bool:
        now, lane = self._clock.now(), job.lane
        sites = [placement.target.site for placement in job.choices]
        if site.is_delivering(now) or site.key.destination not in sites:
            return False
        if job.placement.target.mx_unknown:
            return True
        later = job.choices[sites.index(site.key.destination) :]
        others = [placement for placement in later if placement.target.site != site.key.destination]
        return bool(others) and isinstance(self._restraints.why_waiting(lane, others, now), Placement)

    # After it.

    def own_fault(self, job: Job, error: Exception) -> Result:
        name, result = queue_id(job.batch.message.id), Result([], job.placement.target.site)
        rows = job.claimed = job.claimed or self._backlog.claim(job.lane, job.batch.rows)
        if not rows:
            return result
        if isinstance(error, StoreError | OSError):
            log.error("delivery.cannot_read", queue_id=name, error=str(error))
            if not isinstance(error, MissingBody | OSError):  # The database is away; that is no attempt.
                return result
            words = "The relay cannot read the message, or a file that it needs; see its log"
        elif isinstance(error, UnusableKey):  # Its lane could not know, or the key has only just broken.
            log.error("delivery.cannot_sign", queue_id=name, error=str(error))
            words = "The relay cannot use the DKIM key that should sign the message; see its log"
        else:
            log.bug("delivery.failed", error, queue_id=name)
            words = "An error in the relay; see its log"
        result.outcomes.append((trouble(Stage.LOCAL, Cause.LOCAL, "4.3.0", words), list(rows)))
        return result

    async def settle(
        self, job: Job, result: Result, site: Site, session: Session
    ) -> asyncio.Future[None] | None:
        """Gives the future of the commit, if there is anything to write."""
        transitions = self._transitions()
        try:
            advice = self._health.learn(job, result, site, session, transitions.change)
        except Exception as error:  # The rows' own fate matters more than what it teaches.
            log.bug("destination.not_updated", error, destination=result.site)
            advice = NO_ADVICE
        in_line: list[Recipient] = []
        settled, how = 0, (result.site, result.tls, int(result.duration * 1000) / 1000)
        for outcome, rows in result.outcomes:
            settled += len(rows)
            if outcome.verdict is Verdict.AGAIN:
                self._backlog.put_back(rows, job.batch.content)
                continue
            for row in rows:
                row.site, row.tls, row.duration = how
            if outcome.verdict is Verdict.DELIVERED:
                job.delivered, job.lane.delivered_at = job.delivered + len(rows), transitions.now
                transitions.each(rows, transitions.delivered, outcome)
                if (route := job.placement.target.route) and route.feedback:
                    transitions.expect_feedback(route.feedback.provider, job.batch.message, outcome.reply)
                continue
            suppresses = _proves_bad_mailbox(job, outcome, rows)
            for row in rows:
                given = advice.get(row.id)
                transitions.each([row], _refuse, transitions, job, outcome, given, suppresses)
                if given and given.held_by and given.keeps_place and outcome.verdict is Verdict.RETRY:
                    in_line.append(row)
        if job.claimed and settled < len(job.claimed):  # The others go on to another host.
            ids = {row.id for _, rows in result.outcomes for row in rows}
            job.claimed = [row for row in job.claimed if row.id not in ids]
        elif job.claimed:
            job.claimed = []
        if job.placement.site.source:
            self._settle_for_source(job, result, advice, transitions)
            in_line = [row for row in in_line if row.id not in transitions.change.moved]
        if job.terms.limits and job.delivered:
            self._note_quotas(job, transitions)
        if transitions.change.is_empty and not transitions.unsettled:
            return None
        if transitions.dead_reports:
            await transitions.send_to_postmaster()
        return self._record(job, transitions, in_line)

    def hurried(self, recorded: asyncio.Future[None]) -> asyncio.Future[None]:
        self._store.writer.hurry()
        return recorded

    def _settle_for_source(
        self, job: Job, result: Result, advice: Mapping[int, Advice], transitions: Transitions
    ) -> None:
        """Greylisted rows keep the address whatever happens next, so they count for its warm-up now."""
        lane, placement, change = job.lane, job.placement, transitions.change
        used, objection = 0, None
        for outcome, rows in result.outcomes:
            if outcome.verdict is Verdict.AGAIN:
                continue
            given = [advice.get(row.id) or Advice() for row in rows]
            greylisted = [
                row
                for row, one in zip(rows, given, strict=True)
                if row.cause == Cause.GREYLISTED and not (row.finished or one.held_by)
            ]
            kept = greylisted
            # Mail leaves a new address as its allowance fills. It takes minutes to prove that a site
            # greylists, so a deferral without a reason is treated as if it did.
            if may_be_greylisting(outcome) and self._restraints.warm_ups.is_warming(
                placement, transitions.now
            ):
                kept = [row for row in rows if not row.finished]
            if lane.key.source != placement.address:
                change.moved |= {row.id: lane.key.kept_to(placement.address) for row in kept}
            elif kept and not greylisted and (address := self._way_around_warm_up(job, transitions.now)):
                change.moved |= {row.id: lane.key.kept_to(address) for row in kept}
            used += len(rows) if outcome.verdict is Verdict.DELIVERED else len(kept)
            lasting = any(is_lasting(one.held_by, transitions.now) for one in given)
            if not greylisted and is_objection(outcome, lasting=lasting):
                is_sites_own = self._health.speaks_for_site(job, outcome.host)
                objection = quotable(outcome, job.batch.rows) if is_sites_own else objection
        if not warm_ups.counts(lane, placement):
            used = 0
        if placement.warm_up and (used or objection):
            self._reserve(job, -min(used, job.reserved))
            change.notes.append(
                self._restraints.warm_ups.record(lane, placement, used, objection, transitions.now)
            )

    def _way_around_warm_up(self, job: Job, now: float) -> str | None:
        """An established address to try instead. One or two recipients form no block that would move them."""
        is_warming, row = self._restraints.warm_ups.is_warming, job.batch.rows[0]
        waited = now - max(row.message.created, row.message.options.send_at)
        is_overdue = waited >= LONGEST_GREYLISTING or (job.lane.is_urgent and row.attempts >= SEVERAL)
        if not (is_overdue and is_warming(job.placement, now)):
            return None
        alike = (one for one in job.choices if one.target is job.placement.target)
        return next((one.address for one in alike if not is_warming(one, now)), None)

    def _note_quotas(self, job: Job, transitions: Transitions) -> None:
        for limit in job.terms.limits:
            if limit.budget.quotas:
                transitions.change.notes.append(limit.note(transitions.now))

    def _record(self, job: Job, transitions: Transitions, in_line: list[Recipient]) -> asyncio.Future[None]:
        content = job.batch.content
        if transitions.reported_on:
            transitions.write_reports({job.batch.message.id: content} if content else {})
        recorded = self._backlog.record(transitions, Batch(in_line, content) if in_line else None)
        if in_line:  # They are the next to go.
            self._store.writer.hurry()
        return recorded


def _refuse(
    row: Recipient,
    transitions: Transitions,
    job: Job,
    outcome: Outcome,
    advice: Advice | None,
    suppresses: bool,
) -> None:
    now, deferral = transitions.now, None
    if advice and advice.held_by:
        expected = advice.held_by.expected_at(now, urgent=job.lane.is_urgent)
        deferral = Deferral(row.due if advice.keeps_place else now, max(now, expected))
    elif advice and advice.retry_in:
        deferral = Deferral(now + advice.retry_in, now + advice.retry_in)
    elif advice and advice.greylisted_for:
        wait = None if job.lane.is_urgent else advice.greylisted_for  # Urgent mail's own steps are shorter.
        outcome = msgspec.structs.replace(outcome, cause=Cause.GREYLISTED, wait=outcome.wait or wait)
    transitions.refused(row, outcome, deferral, suppresses=suppresses)


def _proves_bad_mailbox(job: Job, outcome: Outcome, rows: list[Recipient]) -> bool:
    """Only the domain's own MX can. Some, such as Yahoo's, name an unknown user only after the body."""
    names_one = outcome.stage is Stage.RCPT or (outcome.stage is Stage.END and len(rows) == 1)
    return names_one and outcome.cause is Cause.BAD_MAILBOX and job.placement.target.route is None

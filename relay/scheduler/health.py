"""Reading each result for what it says of its destination, and starting and ending blocks.

Failures before MAIL are outages, and are handled here. `core/pacing/blame.py` decides about refusals.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import dropwhile
from random import Random
from typing import Final

import msgspec

from relay.clock import Alarm, Clock
from relay.core.keys import Key, Kind, route_named_by
from relay.core.model import Action, Cause, EventType, Outcome, Recipient, Scope, Stage, Verdict
from relay.core.pacing.blame import Advice, Offer
from relay.core.pacing.blocks import SEVERAL, Block
from relay.core.pacing.evidence import is_evidence
from relay.core.units import format_time
from relay.core.verdict import IN_TRANSACTION, UNEXPLAINED, is_hosts_own_failure, quotable, trouble
from relay.delivery.attempt import Result, Stall
from relay.delivery.session import Session
from relay.delivery.target import Router
from relay.log import log
from relay.scheduler.blocks import Blocks
from relay.scheduler.job import Job
from relay.scheduler.sites import Site
from relay.scheduler.waitlist import Waitlist
from relay.store.change import Change, Note
from relay.store.writer import Writer

NO_ADVICE: Final[Mapping[int, Advice]] = {}
_KEPT: Final = 86400.0  # How long a stored block outlives its last refusal.
# A site that puts everything off for so long is paused. A rate limit does so briefly all the time.
_ANNOUNCED_AFTER: Final = 20.0
_LIMIT_ANNOUNCED_AFTER: Final = 120.0
_UNNEEDED: Final = 240.0  # A block ends so long after its probe was due, if no mail came for it.
_TIDY_GAP: Final = 60.0
_EVIDENCE_KEPT: Final = 3600.0


class Health:
    def __init__(
        self,
        router: Callable[[], Router],
        clock: Clock,
        rng: Random,
        writer: Writer,
        blocks: Blocks,
        waitlist: Waitlist,
    ) -> None:
        self._router, self._clock, self._rng, self._writer = router, clock, rng, writer
        self._blocks, self._waitlist = blocks, waitlist
        self._tidy_alarm = Alarm(clock, self.tidy)

    def begin(self, job: Job) -> None:
        job.holds_probe = True
        if job.terms.block:
            job.terms.block.picked(job.terms.pick, job.terms.latest)
        for block in _blocks_of(job):
            block.started(job.began, job.lane.key.traits, len(job.batch.rows), urgent=job.lane.is_urgent)

    def end_probe(self, job: Job) -> None:
        """The job no longer keeps others from going. If it settled nothing, the next message is the probe."""
        if job.holds_probe:
            job.holds_probe = False
            for block in _blocks_of(job):
                block.in_flight -= 1
                self._waitlist.wake(block.key)

    def probe_now(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.forced = True
            self._waitlist.wake(block.key)

    def stalled(self, job: Job, stall: Stall, *, is_silent: bool) -> None:
        """Mail does not queue up behind hosts that do not greet. Only their timeout is announced."""
        if is_silent and not self._is_outdated(job):
            words = f"{stall.host} has not answered for {self._clock.now() - stall.since:.0f} seconds"
            silence = trouble(stall.stage, Cause.NETWORK, "4.4.2", words, scope=Scope.HOSTS, host=stall.host)
            self._fail(job.placement.hosts, job, silence, None)
        self._is_foreign(job, [stall.host], is_trouble=True)
        self.end_probe(job)

    def learn(
        self, job: Job, result: Result, site: Site, session: Session, change: Change
    ) -> Mapping[int, Advice]:
        """Gives advice for those of the result's rows that the destination's trouble holds back."""
        now, outcomes = self._clock.now(), result.outcomes
        all_taken = len(outcomes) == 1 and outcomes[0][0].verdict is Verdict.DELIVERED
        if all_taken and not self._blocks.has_any_at(job.placement):  # The usual case.
            site.delivered(len(outcomes[0][1]), now)
            return NO_ADVICE
        if self._is_outdated(job):
            if outcomes and not result.connected:  # The route's new hosts deserve a try at once.
                outcomes[0] = msgspec.structs.replace(outcomes[0][0], verdict=Verdict.AGAIN), outcomes[0][1]
            return NO_ADVICE
        if not result.connected:
            return self._not_connected(job, result, site, session, change) if outcomes else NO_ADVICE
        taken = [row for outcome, rows in outcomes if outcome.verdict is Verdict.DELIVERED for row in rows]
        refused = [pair for pair in outcomes if pair[0].verdict not in (Verdict.DELIVERED, Verdict.AGAIN)]
        if refused and not taken and self._should_fall_back(job, refused[0][0], site, now):
            outcome, rows = refused[0]
            outage = self._fail(job.placement.hosts, job, quotable(outcome, job.batch.rows), change)
            return dict.fromkeys([row.id for row in rows], Advice(outage, keeps_place=False))
        if taken or refused or not outcomes:
            self._end_outages(job, change, site)
        if self._is_foreign(job, [outcome.host for outcome, _ in outcomes], is_trouble=bool(refused)):
            return NO_ADVICE
        advice = self._blame(job, site, taken, refused, change)
        if taken:
            site.delivered(len(taken), now)
        return advice

    def end(self, block: Block, change: Change) -> None:
        self.forget(block.key)
        self.tell_of_end(block, change)

    def forget(self, key: Key) -> None:
        self._blocks.remove(key)
        self._waitlist.release(key)

    def tidy(self) -> None:
        """A site that has recovered stops being shown as down or slowed, even if no mail goes there."""
        now, change = self._clock.now(), Change()
        for block in list(self._blocks):
            if (spent_at := _spent_at(block)) > now:
                self._tidy_by(spent_at)
            elif not (block.in_flight or block.key in self._waitlist):
                self.end(block, change)
        for site, blame in list(self._blocks.blame.items()):
            if not blame.blocks and now > blame.used_at + _EVIDENCE_KEPT:
                del self._blocks.blame[site]
        if change.notes:
            self._writer.record(change)

    def _tidy_by(self, when: float) -> None:
        self._tidy_alarm.set_by(math.ceil(when / _TIDY_GAP) * _TIDY_GAP)  # Many blocks share one round.

    def _is_outdated(self, job: Job) -> bool:
        """Whether a reload has changed the job's route, so that its result says nothing of the new one."""
        route = job.placement.target.route
        return route is not None and route not in self._router().routes.values()

    def speaks_for_site(self, job: Job, host: str) -> bool:
        return self._router().speaks_for(job.placement.target.site, host)

    def _is_foreign(self, job: Job, hosts: Iterable[str], *, is_trouble: bool) -> bool:
        router, target = self._router(), job.placement.target
        is_foreign = not all(self.speaks_for_site(job, host) for host in hosts)
        if is_foreign and is_trouble:
            router.set_apart(target.domain, self._clock.now())
            job.lane.routed_until = 0.0
        return is_foreign

    # Outages.

    def _not_connected(
        self, job: Job, result: Result, site: Site, session: Session, change: Change
    ) -> Mapping[int, Advice]:
        (outcome, rows), domain = result.outcomes[0], Key(Kind.DOMAIN, job.lane.key.domain)
        if outcome.stage is Stage.LOCAL:  # Our own trouble with one message says nothing of the destination.
            return NO_ADVICE
        # While it talks to our other connections it is not down; it only wants no more of them.
        may_be_full = outcome.scope is Scope.HOSTS and outcome.cause in (*UNEXPLAINED, Cause.RATE_LIMITED)
        if may_be_full and (others := site.others_connected_to(job.placement.target.reach, session)):
            site.crowded(others, self._clock.now())
            result.outcomes[0] = msgspec.structs.replace(outcome, verdict=Verdict.AGAIN), rows
            return NO_ADVICE
        # A site that has been limiting our messages may say so as early as its greeting.
        has_refused = site.key in self._blocks.blame and not job.terms.outages
        if may_be_full and has_refused and outcome.cause is Cause.RATE_LIMITED:
            refusal = msgspec.structs.replace(outcome, stage=Stage.MAIL, scope=Scope.SITE)
            return self._blame(job, site, [], [(refusal, rows)], change)
        got_further = outcome.scope is not Scope.DOMAIN and outcome.cause is not Cause.LOCAL
        if got_further and job.terms.outages and (outage := self._blocks.outages.get(domain)):
            self.end(outage, change)
        if outcome.scope not in (Scope.HOSTS, Scope.DOMAIN):
            return NO_ADVICE
        key = domain if outcome.scope is Scope.DOMAIN else job.placement.hosts
        outage = self._fail(key, job, quotable(outcome, job.batch.rows), change)
        # They go to the back of the line, so that each probe is another message.
        return dict.fromkeys([row.id for row in rows], Advice(outage, keeps_place=False))

    def _should_fall_back(self, job: Job, outcome: Outcome, site: Site, now: float) -> bool:
        """Where an outage only diverts the mail, a little evidence is enough, even from one message."""
        route = job.placement.target.route
        if not (route and route.fallback):
            return False
        if _is_stuck_and_urgent(job, outcome, site) and self._has_other_way(job):
            return True
        is_about_mailbox = (
            outcome.stage is Stage.RCPT and outcome.answered and outcome.scope is Scope.RECIPIENT
        )
        is_lost = outcome.cause is Cause.NETWORK and outcome.stage in IN_TRANSACTION
        if is_about_mailbox or not (is_lost or is_hosts_own_failure(outcome)):
            return False
        site.failures += 1
        return site.failures >= SEVERAL or not site.is_delivering(now)

    def _fail(self, key: Key, job: Job, outcome: Outcome, change: Change | None) -> Block:
        """Without a change, the outage is neither stored nor announced."""
        now, outage = self._clock.now(), self._blocks.outages.get(key)
        # An attempt that was already under way does not lengthen the back-off.
        is_probe = outage is None or (
            any(outage is one for one in job.terms.outages) and (job.holds_probe or now >= outage.next_probe)
        )
        outage = self._blocks.outages[key] = outage or Block(key, outcome, now, now)
        outage.last, outage.last_at, outage.lane = outcome, now, job.lane.name
        if is_probe:
            outage.back_off(job.placement.caps.backoff, now, self._rng)
        if change:
            self._announce(outage, change)
            change.notes.append(_note(outage))
        self._waitlist.wake(key)
        self._tidy_by(_spent_at(outage))
        return outage

    def _end_outages(self, job: Job, change: Change, site: Site) -> None:
        for outage in self._blocks.outages_of(job.lane.key, job.placement):
            # A success from before the outage began says nothing of its end, unless the hosts were only slow.
            is_probe = any(outage is one for one in job.terms.outages)
            if is_probe or job.began > outage.since or not outage.announced:
                self.end(outage, change)
                site.start_slowly()

    # Refusals.

    def _blame(
        self,
        job: Job,
        site: Site,
        taken: list[Recipient],
        refused: list[tuple[Outcome, list[Recipient]]],
        change: Change,
    ) -> Mapping[int, Advice]:
        if site.key not in self._blocks.blame and not any(is_evidence(outcome) for outcome, _ in refused):
            return NO_ADVICE
        now, lane, blame = self._clock.now(), job.lane, self._blocks.blame_at(site.key)
        before = blame.block_for(lane.key.traits)
        was_proved, was_closed = bool(before and before.proved), bool(before and before.closed)
        backoff = job.placement.caps.backoff
        offer = Offer(
            lane.name, lane.key.traits, job.began, job.terms.refusals, lane.is_urgent, backoff, site.baseline,
            taken, refused, bool(refused) and self._has_other_way(job),
        )  # fmt: skip
        lesson = blame.learn(offer, now)
        change.requests += [(number, Action.WAKE) for number in lesson.wake]
        for block in lesson.ended:
            self.tell_of_end(block, change)
            self._waitlist.release(block.key)
            if not block.throttle:
                site.start_slowly()
        for block in lesson.changed:
            if self._blocks.get(block.key) is block:
                self._review(block, change, now, is_news=bool(refused) or int(now) != int(site.delivered_at))
        if before and self._blocks.get(before.key) is before:
            if before.proved and not was_proved:
                rate, reply = round(before.rate(now), 3), before.last.reply
                log.warning("destination_slowed", **about(before), per_second=rate, reply=reply)
            if not was_proved and (before.proved or (was_closed and not before.closed)):
                self._waitlist.release(before.key)
        return lesson.advice

    def _has_other_way(self, job: Job) -> bool:
        """Whether a later source address or route of the job's has no trouble with such mail."""
        lane, blocks = job.lane.key, self._blocks
        later = dropwhile(lambda one: one is not job.placement, job.choices)
        return job.placement.target.mx_unknown or any(
            one.site != job.placement.site
            and not (blocks.outages_of(lane, one) or blocks.refusals_of(lane, one))
            for one in later
        )

    def _review(self, block: Block, change: Change, now: float, *, is_news: bool) -> None:
        patience = _LIMIT_ANNOUNCED_AFTER if block.last.cause is Cause.RATE_LIMITED else _ANNOUNCED_AFTER
        if block.closed and (not block.throttle or now >= block.since + patience):
            self._announce(block, change)
        elif block.announced and not block.closed:
            self._tell_of_resume(block, change)
        if is_news:
            change.notes.append(_note(block))
            self._tidy_by(_spent_at(block))
        self._waitlist.wake(block.key)

    # Telling of it.

    def _announce(self, block: Block, change: Change) -> None:
        if not block.announced:
            block.announced, last, now = True, block.last, self._clock.now()
            detail = about(block) | {"cause": last.cause, "reply": last.reply, "host": last.host}
            detail["next_attempt"] = format_time(max(now, block.expected_at(now, urgent=False)))
            change.add_event(EventType.DESTINATION_PAUSED, now, detail)
            log.warning("destination_paused", **detail)

    def tell_of_end(self, block: Block, change: Change) -> None:
        change.notes.append(Note("block", block.key.stored(), None, 0))
        if block.announced:
            self._tell_of_resume(block, change)

    def _tell_of_resume(self, block: Block, change: Change) -> None:
        block.announced = False
        change.add_event(EventType.DESTINATION_RESUMED, self._clock.now(), about(block))
        log.info("destination_resumed", **about(block))


def about(block: Block) -> dict[str, object]:
    """A block in the words of an event. Its `destination` is a name that `resume` takes."""
    key, traits = block.key, block.key.traits
    detail: dict[str, object] = {
        "destination": key.destination,
        "scope": key.kind.value,
        "source": key.source,
    }
    if key.kind is Kind.REFUSALS:
        sender_domain = block.blamed_sender
        detail |= {"scope": "site" if sender_domain is None else "sender", "domain": traits.domain or ""}
        by_mx = route_named_by(key.destination) is None
        is_domains = block.last.scope is Scope.DOMAIN or block.last.cause in UNEXPLAINED
        if traits.domain and sender_domain is None and by_mx and is_domains:
            detail |= {"destination": traits.domain, "scope": "domain"}
        detail["user"] = block.blamed_user
        detail["sender_domain"] = "" if sender_domain is None else sender_domain or "<>"
    return {name: value for name, value in detail.items() if value}


def _is_stuck_and_urgent(job: Job, outcome: Outcome, site: Site) -> bool:
    """A quiet relay may have no other mail to show whose trouble this is before the message expires."""
    row = job.batch.rows[0]
    return (
        job.lane.is_urgent
        and outcome.stage is Stage.RCPT
        and outcome.verdict is Verdict.RETRY
        and outcome.cause in (*UNEXPLAINED, Cause.RATE_LIMITED)
        and row.attempts >= SEVERAL - 1
        and site.delivered_at < row.message.created
    )


def _blocks_of(job: Job) -> list[Block]:
    return [*job.terms.outages, *filter(None, [job.terms.block])]


def _spent_at(block: Block) -> float:
    needed_until = block.throttle.needed_until if block.throttle else block.next_probe + _UNNEEDED
    return max(needed_until, block.last_at + _UNNEEDED)


def _note(block: Block) -> Note:
    return Note("block", block.key.stored(), block.stored(), max(block.last_at, block.next_probe) + _KEPT)

"""The scheduler as the rest of the relay sees it. This is also where its parts are put together."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from itertools import islice
from random import Random
from typing import Final, NamedTuple

from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.keys import Kind, route_named_by, route_site
from relay.core.model import EFFECTS, NEVER, Action, Cause, State, applies
from relay.delivery.connector import Connector
from relay.delivery.target import Router, routes_of
from relay.log import log
from relay.queue.suppressions import Suppressions
from relay.queue.transitions import Transitions
from relay.scheduler.agenda import Agenda, Wakeup
from relay.scheduler.attempts import Attempts
from relay.scheduler.backlog import Backlog
from relay.scheduler.blocks import Blocks
from relay.scheduler.controls import Controls
from relay.scheduler.crew import Crew
from relay.scheduler.destination_list import DestinationList
from relay.scheduler.dispatcher import Dispatcher
from relay.scheduler.health import Health
from relay.scheduler.lane import LaneState
from relay.scheduler.limits import Limits
from relay.scheduler.loader import Loader
from relay.scheduler.overrides import Overrides
from relay.scheduler.overview import Overview
from relay.scheduler.partition import Partition
from relay.scheduler.placement import caps_of
from relay.scheduler.reload import Difference
from relay.scheduler.restraints import Restraints
from relay.scheduler.sweeper import Sweeper
from relay.scheduler.waitlist import Waitlist
from relay.store.change import Change
from relay.store.database import StoreError
from relay.store.store import Store
from relay.users.users import Users

_AT_ONCE: Final = 500
_LINED_UP_A_SECOND: Final = 2000
_WAIT_FOR_REPLACEMENT: Final = 1.0
_REROUTE_AFTER: Final = 900.0


class Acted(NamedTuple):
    changed: int
    in_flight: int  # These have the action pending. It follows their outcome, if it still applies.
    pending: int = 0  # These are with a relay that has not answered. The action precedes their next attempt.


class Scheduler:
    """Once loaded it can change the queue. It sends and expires mail only between `start` and `stop`."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        connector: Callable[[], Connector],
        clock: Clock,
        rng: Random,
        store: Store,
        transitions: Callable[[], Transitions],
        suppressions: Suppressions,
        users: Users,
    ) -> None:
        def router() -> Router:
            return connector().router

        self._settings, self._connector, self._clock, self._store = settings, connector, clock, store
        self.partition = Partition()  # A cluster puts its own here before `load`.
        self.agenda, self.sweep = Agenda(), Wakeup(clock)
        self.backlog = Backlog(
            store.writer, clock, self.agenda, self.sweep, lambda name: settings().mail_class(name).priority
        )
        self.restraints = Restraints(settings, Overrides(), Blocks(rng), Limits(), users.hindrance)
        self._waitlist = waitlist = Waitlist(clock, self.agenda)
        self.health = Health(router, clock, rng, store.writer, self.restraints.blocks, waitlist)
        attempts = Attempts(
            settings,
            clock,
            store,
            transitions,
            suppressions,
            self.backlog,
            self.restraints,
            waitlist,
            self.health,
            users.return_host,
        )
        self.crew = Crew(connector, clock, self.agenda, attempts, settings().delivery.connections)
        self._loader = Loader(store, clock, self.backlog, self.agenda)
        self.dispatcher = Dispatcher(
            settings, router, clock, self.agenda, self.backlog, self._loader, self.restraints, waitlist,
            attempts, self.crew,
        )  # fmt: skip
        self.overview = Overview(
            settings, router, clock, self.backlog, self.restraints, self.crew, lambda: self.partition
        )
        self.destinations = DestinationList(settings, clock, self.overview, self.crew)
        self.controls = Controls(
            clock, store, self.restraints.overrides, waitlist, self.health, self.overview
        )
        self._sweeper = Sweeper(
            clock,
            store,
            transitions,
            self.backlog,
            self.health,
            self.sweep,
            self.overview.blocks_on,
            users.hindrance,
        )
        users.observers.append(lambda: waitlist.release_senders(users.hindrance))
        store.writer.observers.append(self.dispatcher.after_commit)
        self._retrying: set[asyncio.Task[None]] = set()
        self._smallest_queue_cap = _smallest_queue_cap(settings())

    async def load(self) -> None:
        await self.controls.read_overrides()
        if self._store.ownership.shared:  # Lanes, and what is known of their sites, come with their leases.
            return
        store, now = self._store, self._clock.now()
        for name, count, due in await store.survey():
            lane = self.backlog.lane(name)
            self.backlog.count(lane, count)
            lane.disk_due = due
        after = ""
        while notes := await store.notes_after("block", now, after, _AT_ONCE):  # There may be very many.
            self.restraints.blocks.restore(notes)
            after = max(notes)
        self.restraints.limits.restore(await store.notes_of_kind("quota", now))
        self.restraints.warm_ups.restore(await store.notes_of_kind("warm_up", now))
        self._resume_outages(now)

    def _resume_outages(self, now: float) -> None:
        """Looking up and probing every dead domain at the start would be a storm of its own."""
        settings, outages = self._settings(), self.restraints.blocks.outages
        # A lane whose probe is due does not stand in line for it. By this time, all are in their lines.
        lined_up_at = now + len(outages) // _LINED_UP_A_SECOND
        for key, outage in outages.items():
            met = self.backlog.lanes.get(outage.lane)
            if met is None or route_named_by(key.destination) is not None:
                continue
            outage.lane = met.name  # Equal words, which are now kept once.
            if not met.is_urgent:
                outage.next_probe = max(outage.next_probe, lined_up_at)
            if key.kind is Kind.HOSTS and len(routes_of(settings, met.key)) <= 1:
                met.outages += (key,)
        addresses = {str(source.address) for source in settings.sources} or {""}
        for lane in self.backlog.lanes.values():
            if lane.outages and {key.source for key in lane.outages} != addresses:  # A way may be open.
                lane.outages = ()

    def start(self) -> None:
        self._sweeper.expires = True
        self.sweep.set()
        self.controls.start()
        self.dispatcher.start(self.partition)
        self.partition.start()
        self.agenda.mark_all(self.backlog.lanes.values())

    async def stop(self, timeout: float) -> None:
        """Transactions that have sent MAIL get so long to finish. Nothing else is waited for."""
        self._sweeper.expires = False
        self.dispatcher.stop()
        for task in self._retrying:
            task.cancel()
        if tasks := [*self.crew.stop(), *self._retrying, *self.dispatcher.lookups.tasks]:
            _, late = await asyncio.wait(tasks, timeout=timeout)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)
            if late:
                effect = "their mail is tried again at the next start"
                log.warning("stop.timed_out", abandoned=len(late), effect=effect)
        await self.partition.stop()
        await self._loader.close()

    async def close(self, timeout: float) -> None:
        await self.stop(timeout)
        await self._sweeper.close(timeout)

    @property
    def idle(self) -> bool:
        """Nothing is under way, so only time or new mail can make something happen."""
        return not self.crew.working and self.waits_only_for_receivers

    @property
    def waits_only_for_receivers(self) -> bool:
        parts = self.dispatcher, self._loader, self._sweeper, self.partition, self._store
        no_alarm_is_due = (self._clock.next_alarm or NEVER) > self._clock.now()
        return all(part.idle for part in parts) and not self._retrying and no_alarm_is_due

    def reconfigured(self, old: Settings, old_router: Router) -> None:
        """Call this once the new settings are in force."""
        settings = self._settings()
        difference = Difference(old, old_router, settings, self._connector().router)
        self._smallest_queue_cap = _smallest_queue_cap(settings)
        self.crew.pool.resize(settings.delivery.connections)
        if difference.concerns_lanes:
            lanes = [lane for lane in self.backlog.lanes.values() if difference.concerns(lane.key)]
            for lane in lanes:
                self.dispatcher.reconsider(lane)
            self.agenda.mark_all(lanes)
        for site in self.crew.sites.values():
            for worker in list(site.idle) if difference.concerns_site(site.key.destination) else ():
                worker.assign(None)
        if difference.ways_out:
            self.partition.tidy()  # Other relays must hear which source addresses this one has.
        self.health.probe_now(filter(difference.may_mend, self.restraints.blocks))
        self.agenda.has_work.set()
        task = asyncio.create_task(self._retry_what_may_be_mended(difference), name="reload")
        self._retrying.add(task)
        task.add_done_callback(self._retrying.discard)

    async def _retry_what_may_be_mended(self, difference: Difference) -> None:
        """Mail that our own files stopped, or our account on a route that changed, need not wait its time."""
        lanes = [lane for lane in self.backlog.lanes.values() if lane.count]
        mended = {
            Cause.LOCAL: [lane.name for lane in lanes],
            Cause.ACCOUNT: [lane.name for lane in lanes if difference.changes_route_of(lane.key)],
        }
        try:
            for cause, names in mended.items():
                ids = await self._store.deferred_for(cause, names) if names else []
                for start in range(0, len(ids), _AT_ONCE):
                    await self.act(Action.RETRY, ids[start : start + _AT_ONCE])
        except StoreError as error:
            log.error("reload.cannot_retry", error=str(error))

    def tidy(self) -> None:
        """Forget the lanes, sites, limits and blocks that no mail has needed for a while."""
        now = self._clock.now()
        for lane in [lane for lane in self.backlog.lanes.values() if not lane.count]:
            if lane.state is LaneState.WAITING and not (
                lane.busy or lane.loading or self.partition.is_shared
            ):
                self.dispatcher.drop(lane)  # All its mail expired or was cancelled while it waited.
            else:
                self.backlog.drop_if_empty(lane)
        self.crew.forget_unused(now)
        self.restraints.limits.forget_unused(now)
        self.restraints.warm_ups.forget_unused(now)
        self.health.tidy()
        self.partition.tidy()
        # Only a probe looks its domain up again, and one of the others may have moved to hosts that work.
        behind = (
            lane for key in self._waitlist.shared_outages() for lane in self._waitlist.lanes_behind(key)
        )
        stale = list(islice((lane for lane in behind if now > lane.routed_until + _REROUTE_AFTER), _AT_ONCE))
        for lane in stale:
            self.dispatcher.reconsider(lane)
        self.agenda.mark_all(stale)

    # Mail.

    async def accept(self, change: Change) -> None:
        """Returns once the new mail is on disk. From then on, no mail that it replaces starts an attempt."""
        await self._store.writer.commit(change, self.backlog.committed)
        if change.marked:
            with contextlib.suppress(Exception):  # The action is stored, and a later sweep carries it out.
                async with asyncio.timeout(_WAIT_FOR_REPLACEMENT):
                    await self._sweeper.carry_out(change.marked)
                    await self.partition.wait_for_owners(change.marked, briefly=True)

    def is_full(self, domain: str, sender_domain: str, user: str) -> bool:
        if self.backlog.total < self._smallest_queue_cap:
            return False
        connector, settings, depth = self._connector(), self._settings(), self.backlog.depth
        own = settings.destinations.get(domain)
        if own and own.max_queued and depth[domain] >= own.max_queued:
            return True
        if (route := connector.router.route_for(domain, None, sender_domain, user)) and route.hosts:
            site = route_site(route.name)
        else:
            found = connector.resolver.cached_mail_hosts(domain)
            site = connector.router.site_of(found) if found and found.hosts else domain
        return max(depth[site], depth[domain]) >= caps_of(settings, site).max_queued

    async def act(self, action: Action, ids: Sequence[int]) -> Acted:
        """Do this to recipients, by id. Give a few hundred at a time, so that mail need not wait.

        The action is stored first, so it holds whatever happens next. The rest only counts its effect.
        """
        store, change = self._store, Change(requests=[(number, action) for number in ids])
        await store.writer.commit(change, self.backlog.committed)
        await self.partition.take_unowned(change.marked)
        await self._sweeper.carry_out(change.marked)
        unanswered = await self.partition.wait_for_owners(change.marked)
        leaves = EFFECTS[action].leaves
        applied = {row.id for row in change.marked if applies(action, row.state, row.reason)}
        pending = {one.recipient for one in await store.pending_actions_of(applied)}
        done = applied - pending
        if leaves is not State.QUEUED:  # An outcome may have come first.
            done = {row.id for row in await store.rows_by_id(done) if row.state is leaves}
        unanswered &= pending
        return Acted(len(done), len(applied) - len(done) - len(unanswered), len(unanswered))

    async def forget_everything(self) -> None:
        """For `--dev`: all mail, suppressions and pauses. Mail that is being sent is finished first."""
        await self.stop(1.0)
        await self._sweeper.sweep()
        self._store.writer.hurry()
        await self._store.forget_everything()  # Mail that comes from now on is counted from now on.
        for lane in list(self.backlog.lanes.values()):
            lane.busy.clear()
            self.dispatcher.drop(lane)
        blocks = self.restraints.blocks
        for known in (
            self.restraints.overrides,
            self.restraints.limits,
            blocks.outages,
            blocks.blame,
            self.crew.sites,
        ):
            known.clear()
        self.start()


def _smallest_queue_cap(settings: Settings) -> int:
    return min(
        one.max_queued for one in (*settings.destinations.values(), *settings.routes) if one.max_queued
    )

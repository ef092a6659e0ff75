"""Our source addresses: how each is doing at each site, and an operator's pauses and limits."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Final

from relay.admin.operations.problems import invalid, parsed
from relay.admin.operations.requests import LimitSource, ListSources, PauseSource, ResumeSource
from relay.admin.operations.restraints import all_lifted, chosen, end_of, known_class, of_block, of_override
from relay.admin.operations.results import (
    Restraint,
    Source,
    SourceAtSite,
    SourceOverridden,
    SourceResumed,
    Sources,
    time_or_none,
)
from relay.clock import Clock
from relay.config import settings as config
from relay.config.errors import nearest
from relay.config.values import IPAddress
from relay.core.keys import EVERYWHERE
from relay.core.pacing import warm_up
from relay.core.pacing.warm_up import Progress
from relay.core.units import Rate, format_time
from relay.log import log
from relay.scheduler.controls import Controls
from relay.scheduler.inspection import shown_blocks
from relay.scheduler.overrides import Override
from relay.scheduler.overview import Overview
from relay.scheduler.restraints import Restraints

_HELD_BACK: Final = ("paused", "absent", "limited")
_NEW: Final = Progress()


class SourceOperations:
    def __init__(
        self, settings: Callable[[], config.Settings], clock: Clock, controls: Controls, overview: Overview
    ) -> None:
        self._settings, self._clock, self._controls, self._overview = settings, clock, controls, overview

    async def list(self, request: ListSources) -> Sources:
        only = self._known(request.source) if request.source else ""
        restraints, absent = await self._overview.everything(), await self._overview.absent_sources()
        shown = []
        for source in self._settings().sources:
            if only in ("", source.address):
                shown.append(one := self._without_sites(source, [*restraints.overrides.values()], absent))
                _add_sites(one, restraints, request, self._clock.now())
        return Sources(shown, format_time(self._clock.now()))

    async def held_back(self) -> Sequence[Source]:
        if not (sources := self._settings().sources):
            return []
        overrides, absent = await self._overview.overrides(), await self._overview.absent_sources()
        shown = (self._without_sites(source, overrides, absent) for source in sources)
        return [one for one in shown if one.state in _HELD_BACK]

    async def pause(self, request: PauseSource) -> SourceOverridden:
        mail_class, until = known_class(request.mail_class, self._settings()), self._end(request.duration)
        return await self._set(
            Override(EVERYWHERE, mail_class, until=until, source=self._known(request.source))
        )

    async def limit(self, request: LimitSource) -> SourceOverridden:
        rate, until = parsed(Rate, request.rate, "rate"), self._end(request.duration)
        return await self._set(
            Override(EVERYWHERE, rate=str(rate), until=until, source=self._known(request.source))
        )

    async def resume(self, request: ResumeSource) -> SourceResumed:
        # An override may outlive its address's place in the settings.
        overridden = [one.source for one in await self._overview.overrides() if one.source]
        source = self._known(request.source, overridden)
        ended = await self._controls.resume_source(
            source, request.mail_class, chosen(request.only, request.id)
        )
        lifted = all_lifted(ended, self._clock.now())
        log.info("operator.resume", source=source, ended=len(lifted))
        remaining = [of_override(one) for one in await self._overview.overrides() if one.source == source]
        return SourceResumed(source, len(lifted), lifted, remaining)

    async def _set(self, override: Override) -> SourceOverridden:
        await self._controls.set_override(override)
        source, until = override.source, time_or_none(override.until)
        action = "operator.limit" if override.rate else "operator.pause"
        log.info(action, source=source, mail_class=override.mail_class, rate=override.rate, until=until)
        return SourceOverridden(source, until, await self._overview.waiting_for(override.key))

    def _end(self, duration: str | None) -> float:
        return end_of(duration, self._clock.now())

    def _known(self, text: str, also: Sequence[str] = ()) -> str:
        """A mistyped address would stop nothing, while the operator believes that it does."""
        address = str(parsed(IPAddress.read, text, "source"))
        known = [*(str(source.address) for source in self._settings().sources), *also]
        if address not in known:
            hint = f"; {nearest(address, known)}" if known else ""
            raise invalid(f"source: {address} is not in [[sources]]{hint}")
        return address

    def _without_sites(
        self, source: config.Source, overrides: Sequence[Override], absent: set[str]
    ) -> Source:
        settings, address = self._settings(), str(source.address)
        restraints = [of_override(one) for one in overrides if one.source == address]
        states = {*(one.kind for one in restraints), *(["absent"] if address in absent else ())}
        return Source(
            source=address,
            hostname=str(source.hostname or settings.hostname),
            weight=source.weight,
            state=next((one for one in _HELD_BACK if one in states), "warming" if source.warm_up else "ok"),
            routes=[route.name for route in settings.routes if address in route.sources],
            warm_up=[*source.warm_up],
            restraints=restraints,
            sites=[],
            total_sites=0,
            troubled_sites=0,
        )


def _add_sites(shown: Source, restraints: Restraints, request: ListSources, now: float) -> None:
    steps, search = shown.warm_up, request.search.lower()
    at_site = defaultdict[str, list[Restraint]](list)
    for block in shown_blocks(
        [block for block in restraints.blocks if block.key.source == shown.source], now
    ):
        at_site[block.key.destination].append(of_block(block, now))
    known = restraints.warm_ups.progress[shown.source] if steps else {}
    today = {
        site: warm_up.as_of(known.get(site, _NEW), steps, now)
        for site in known.keys() | at_site.keys()
        if search in site.lower()
    }
    troubled = {site for site, progress in today.items() if progress.objection or site in at_site}
    for site in heapq.nsmallest(
        request.limit, today, key=lambda site: (site not in troubled, -today[site].used, site)
    ):
        progress = today[site]
        allowance = warm_up.allowance(progress, steps)
        shown.sites.append(
            SourceAtSite(
                site=site,
                step=progress.step + 1 if allowance else None,
                allowance=allowance,
                used=progress.used,
                day_ends=format_time(progress.day_ends) if progress.day_ends > now else None,
                objection=progress.objection,
                restraints=at_site[site],
            )
        )
    shown.total_sites, shown.troubled_sites = len(today), len(troubled)
    if troubled and shown.state not in _HELD_BACK:
        shown.state = "troubled"

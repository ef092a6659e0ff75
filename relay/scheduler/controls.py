"""An operator's say over destinations and source addresses: pausing, limiting and resuming them."""

from collections.abc import Callable
from typing import NamedTuple

from relay.clock import Clock
from relay.core.keys import EVERYWHERE, Key
from relay.core.model import NEVER, EventType
from relay.core.pacing.blocks import Block
from relay.core.units import format_time
from relay.scheduler.health import Health
from relay.scheduler.overrides import Override, Overrides, stored_overrides
from relay.scheduler.overview import Overview
from relay.scheduler.restraints import why_of
from relay.scheduler.waitlist import Waitlist
from relay.scheduler.waits import Why
from relay.store.change import Change
from relay.store.store import Store

Wanted = Callable[[Why, Key, Block | None], bool]


class Lifted(NamedTuple):
    overrides: list[Override]
    blocks: list[Block]


class Controls:
    def __init__(
        self,
        clock: Clock,
        store: Store,
        overrides: Overrides,
        waitlist: Waitlist,
        health: Health,
        overview: Overview,
    ) -> None:
        self._clock, self._store, self._overrides = clock, store, overrides
        self._waitlist, self._health, self._overview = waitlist, health, overview
        self._changes = 0
        self._running = False

    def start(self) -> None:
        self._running = True
        for override in self._overrides.values():
            self._end_in_time(override)

    async def read_overrides(self) -> None:
        """Take over what the store says, which another relay may have changed."""
        changes = -1
        while changes != self._changes:  # One that was set here meanwhile may be missing from the read.
            changes = self._changes
            stored = stored_overrides(await self._store.few_notes_of_kind("override", self._clock.now()))
        for key in {*stored, *self._overrides}:
            if stored.get(key) != self._overrides.get(key):
                self._replace(key, stored.get(key))

    async def set_override(self, override: Override) -> None:
        change = Change(notes=[override.note()])
        if not override.rate:
            until = format_time(override.until) if override.until < NEVER else ""
            change.add_event(
                EventType.DESTINATION_PAUSED, self._clock.now(), _about(override) | {"until": until}
            )
        await self._store.writer.commit(change, lambda _: self._replace(override.key, override))

    async def resume(
        self,
        destination: str,
        mail_class: str | None = None,
        wanted: Wanted = lambda why, key, block: True,
    ) -> Lifted:
        """End the overrides that bear this name and, unless a class is named, the relay's own blocks."""
        blocks = await self._overview.blocks_named(destination) if mail_class is None else []
        return await self._lift(destination, "", mail_class, blocks, wanted)

    async def resume_source(self, source: str, mail_class: str | None, wanted: Wanted) -> Lifted:
        """The same for one of our addresses. Its warm-up goes on."""
        blocks = await self._overview.blocks_from(source) if mail_class is None else []
        return await self._lift(EVERYWHERE, source, mail_class, blocks, wanted)

    async def _lift(
        self,
        destination: str,
        source: str,
        mail_class: str | None,
        blocks: list[Block],
        wanted: Wanted,
    ) -> Lifted:
        if self._store.ownership.shared:
            await self.read_overrides()
        now, change = self._clock.now(), Change()
        lifted = Lifted(
            [
                override
                for override in self._overrides.values()
                if (override.destination, override.source) == (destination, source)
                and mail_class in (None, override.mail_class)
                and wanted(Why.LIMITED if override.rate else Why.PAUSED, override.key, None)
            ],
            [block for block in blocks if wanted(why_of(block, now), block.key, block)],
        )
        for override in lifted.overrides:
            self._tell_of_end(override, change)
        for block in lifted.blocks:
            self._health.tell_of_end(block, change)
        change.resumed = [block.key for block in lifted.blocks]

        def committed(_: Change) -> None:
            for override in lifted.overrides:
                self._replace(override.key, None)
            for key in change.resumed:
                self._health.forget(key)

        await self._store.writer.commit(change, committed)
        return lifted

    def _replace(self, key: Key, override: Override | None) -> None:
        """Lanes meet a new override at their next turn, so only those behind this key are marked."""
        self._changes += 1
        self._overrides.pop(key, None)
        if override:
            self._overrides[key] = override
            self._end_in_time(override)
        self._waitlist.release(key)

    def _end_in_time(self, override: Override) -> None:
        def end() -> None:
            if self._overrides.get(override.key) is not override:
                return
            if self._clock.now() < override.until:
                self._end_in_time(override)
                return
            self._replace(override.key, None)
            if self._store.ownership.owns("housekeeping"):  # One relay tells of it.
                self._tell_of_end(override, change := Change())
                self._store.writer.record(change)

        if override.until < NEVER and self._running:
            self._clock.call_at(override.until, end)

    def _tell_of_end(self, override: Override, change: Change) -> None:
        change.notes.append(override.note(removed=True))
        if not override.rate:
            change.add_event(EventType.DESTINATION_RESUMED, self._clock.now(), _about(override))


def _about(override: Override) -> dict[str, object]:
    return {
        "destination": override.destination,
        "scope": "operator",
        "class": override.mail_class,
        "source": override.source,
    }

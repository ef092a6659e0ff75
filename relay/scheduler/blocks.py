"""The table of what is known to be wrong with destinations. `health.py` keeps it up to date."""

from collections.abc import Iterator, Mapping
from random import Random

import msgspec

from relay.core.keys import ANY_MAIL, Key, Kind, LaneKey
from relay.core.model import Cause
from relay.core.pacing.blame import Blame
from relay.core.pacing.blocks import Block
from relay.scheduler.placement import Placement


def _site_of(key: Key) -> Key:
    return Key(Kind.SITE, key.destination, key.source)


class Blocks:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self.outages: dict[Key, Block] = {}  # Of a domain's DNS or TLS policy, or of a set of hosts.
        self.blame: dict[Key, Blame] = {}  # By site, for those that have refused mail lately.

    def __iter__(self) -> Iterator[Block]:
        yield from self.outages.values()
        for blame in self.blame.values():
            yield from blame.blocks.values()

    def blame_at(self, site: Key) -> Blame:
        return self.blame.get(site) or self.blame.setdefault(site, Blame(site, self._rng))

    def has_any_at(self, placement: Placement) -> bool:
        """Whether anything is known against this way out, for any mail."""
        outages = self.outages
        if outages and (placement.hosts in outages or placement.domain in outages):
            return True
        return placement.site in self.blame if self.blame else False

    def outages_of(self, lane: LaneKey, placement: Placement | None) -> list[Block]:
        """Without a placement, only the domain's own is known."""
        if not self.outages:
            return []
        found = [self.outages.get(Key(Kind.DOMAIN, lane.domain))]
        if placement:
            # A route's hosts need no MX records. A TLS policy that cannot be met holds the mail on any route.
            if placement.target.route and found[0] and found[0].last.cause is Cause.DNS:
                found.clear()
            found.append(self.outages.get(placement.hosts))
        return [outage for outage in found if outage]

    def refusals_of(self, lane: LaneKey, placement: Placement) -> Block | None:
        blame = self.blame.get(placement.site) if self.blame else None
        block = blame.block_for(lane.traits) if blame and blame.blocks else None
        return None if block and block.spares(lane.traits) else block

    def get(self, key: Key) -> Block | None:
        if key.kind is not Kind.REFUSALS:
            return self.outages.get(key)
        blame = self.blame.get(_site_of(key))
        return blame.blocks.get(key.traits) if blame else None

    def remove(self, key: Key) -> None:
        """The refusals that led to the block are forgotten with it."""
        if key.kind is not Kind.REFUSALS:
            self.outages.pop(key, None)
        elif block := self.get(key):
            blame = self.blame[_site_of(key)]
            blame.remove(block)
            blame.evidence.forget(key.traits)

    def restore(self, notes: Mapping[str, str]) -> None:
        for text in notes.values():
            block = msgspec.json.decode(text, type=Block)
            if block.key.kind is Kind.REFUSALS:
                self.blame_at(_site_of(block.key)).add(block)
            else:
                block.key = block.key._replace(traits=ANY_MAIL)  # Each has been given a copy of it.
                self.outages[block.key] = block

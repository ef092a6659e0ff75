"""How much of a hidden limit the relay uses. Hours pass on a test clock, whatever the machine's speed."""

import asyncio
import math
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Final

from benchmark.lab import Lab
from benchmark.report import Figure, Figures
from relay.sink.misbehaviour import Stage
from relay.testing import LocalRelay

_URGENT_MESSAGES: Final = 15


@dataclass(frozen=True)
class Paced:
    """A backlog of bulk mail for a site with one hidden limit, and now and then an urgent message."""

    about: str
    seconds: float
    count: int  # The most recipients that the site takes in a window, or saves up.
    window: float = 0.0
    slides: bool = False
    earned: Callable[[float], float] | None = None  # For a bucket: what it has earned by each time.
    ban: float = 0.0
    strays: float = 0.0
    words: str = "450 4.7.1 Rate limit exceeded, please send more slowly"
    sizes: tuple[int, ...] = (1,)
    counts_messages: bool = False  # It counts and refuses at MAIL, however many recipients follow.
    domains: int = 1
    senders: int = 1
    least_used: float = 85

    async def __call__(self, lab: Lab) -> Figures:
        scaled = replace(self, seconds=self.seconds * min(1, lab.options.scale))
        used, refused, late = await asyncio.to_thread(scaled.play, lab.options.folder)
        yield Figure("Share of the limit that was used", used, "%", least=self.least_used)
        yield Figure("Recipients refused", refused, "%", most=6)
        yield Figure("Urgent mail's longest wait, beyond what the site imposes", late, "s", most=30)

    @property
    def most(self) -> float:
        """What a sender that knows the limit delivers."""
        if self.earned:
            return self.count + self.earned(self.seconds)
        return self.count * math.ceil(self.seconds / self.window)

    def play(self, parent: Path) -> tuple[float, float, float]:
        with (
            tempfile.TemporaryDirectory(dir=parent) as folder,
            LocalRelay(Path(folder), mx=True, timeout=600) as relay,
        ):
            site, began = _Site(self), relay.now()
            domains = [f"d{n}.test" for n in range(self.domains)]
            for domain in domains:
                sink = relay.add_mx(domain, "mx.site.test")
            stage: Stage = "mail" if self.counts_messages else "rcpt"
            sink.on(stage, lambda _: None if site.takes(relay.now() - began) else self.words)
            self._queue_backlog(relay, domains)
            sent, gap = {}, 0.75 * self.seconds / _URGENT_MESSAGES
            for n in range(_URGENT_MESSAGES):
                relay.advance(gap)
                sent[address := f"urgent{n}@{domains[0]}"] = relay.now()
                relay.send(
                    address, sender="app@s0.test", subject=address, headers={"X-Relay-Class": "urgent"}
                )
            relay.advance(max(0, began + self.seconds - relay.now() - 0.01))
            arrived = {address: mail.time for mail in sink.mail for address in mail.recipients}
            longest = max(arrived.get(address, relay.now()) - when for address, when in sent.items())
        imposed = self.window or self.ban or self.seconds / (self.most - self.count)
        refused = 100 * site.refused / (site.taken + site.refused)
        used = len({mail.subject for mail in sink.mail}) if self.counts_messages else len(arrived)
        return 100 * used / self.most, refused, max(0, longest - imposed)

    def _queue_backlog(self, relay: LocalRelay, domains: list[str]) -> None:
        chance, sizes, queued = Random(0), cycle(self.sizes), 0
        with relay.smtp() as client:
            while queued < 1.1 * self.most:
                domain, sender = chance.choice(domains), f"news@s{chance.randrange(self.senders)}.test"
                recipients = [f"u{queued}.{n}@{domain}" for n in range(next(sizes))]
                client.sendmail(sender, recipients, f"X-Relay-Class: bulk\nSubject: {queued}\n\nNews\n")
                queued += 1 if self.counts_messages else len(recipients)


class _Site:
    def __init__(self, limit: Paced) -> None:
        self._limit, self._chance = limit, Random(0)
        self._counted: deque[float] = deque()  # When each recipient that was taken stops counting.
        self._spent = self._banned_until = 0.0
        self.taken = self.refused = 0

    def takes(self, now: float) -> bool:
        taken = self._chance.random() >= self._limit.strays and now >= self._banned_until and self._spend(now)
        self.taken, self.refused = self.taken + taken, self.refused + (not taken)
        return taken

    def _spend(self, now: float) -> bool:
        limit = self._limit
        if limit.earned:
            self._spent = max(self._spent, limit.earned(now))
            has_room = self._spent + 1 <= limit.earned(now) + limit.count
            self._spent += has_room
        else:
            while self._counted and self._counted[0] <= now:
                self._counted.popleft()
            if has_room := len(self._counted) < limit.count:
                self._counted.append(now + limit.window - (0 if limit.slides else now % limit.window))
        if not has_room:
            self._banned_until = now + limit.ban
        return has_room


_STEADY: Final = Paced("3 a second, with 30 saved up", 900, 30, earned=lambda t: 3 * t)
SCENARIOS: Final = {
    "steady": _STEADY,
    "trickle": Paced("one in 8 seconds", 5 * 3600, 8, earned=lambda t: t / 8),
    "minute": Paced("100 in each minute", 1800, 100, window=60),
    "hour": Paced("1,000 in any hour", 4 * 3600, 1000, window=3600, slides=True),
    "lifted": Paced("1 a second, then 6", 1200, 15, earned=lambda t: t + 5 * max(0, t - 600), least_used=75),
    "tightened": Paced("8 a second, then 1", 1800, 20, earned=lambda t: t + 7 * min(t, 200)),
    "penalty": Paced("a 90-second ban for going over", 3600, 25, earned=lambda t: t, ban=90, least_used=60),
    "stray": replace(_STEADY, about="steady, and 2% are refused at random", strays=0.02),
    "unexplained": replace(_STEADY, about="steady, in words that name no rate", words="451 Try later"),
    "recipients": replace(
        _STEADY, about="steady, with up to 25 recipients", count=80, sizes=(1, 25, 1, 1, 6)
    ),
    "messages": replace(
        _STEADY, about="steady, counting messages that have 10 recipients", sizes=(10,), counts_messages=True
    ),
    "shared": replace(_STEADY, about="steady, for 100 domains and 5 senders", domains=100, senders=5),
}

"""Receivers with hidden limits, and a sender that obeys a throttle. No network and no clock are involved."""

import heapq
import math
from collections import deque
from copy import deepcopy
from dataclasses import dataclass, field
from random import Random

from relay.core.model import NEVER
from relay.core.pacing.throttle import Throttle

KINDS = ("bucket", "fixed", "sliding", "ban", "renewed ban", "changing", "strays", "recipients", "messages")


class Unlimited:
    def takes(self, now: float) -> bool:
        return True


@dataclass
class Bucket:
    """Earns `rate` tokens a second and saves up to `burst`. Asking for one too many brings a ban."""

    rate: float
    burst: float
    ban: float = 0.0
    renews: bool = False  # Each attempt during the ban starts it again.
    change: tuple[float, float] = (math.inf, 0.0)  # When the rate changes, and to what.
    used: float = 0.0
    counted: float = 0.0
    banned_until: float = 0.0

    def earned(self, now: float) -> float:
        when, later = self.change
        return self.rate * min(now, when) + later * max(0.0, now - when)

    def takes(self, now: float) -> bool:
        self.used = max(0.0, self.used - self.earned(now) + self.earned(self.counted))
        self.counted = now
        banned = now < self.banned_until
        if not banned and self.used + 1 <= self.burst + 1e-9:
            self.used += 1
            return True
        if self.renews or not banned:
            self.banned_until = now + self.ban
        return False

    def most(self, seconds: float) -> float:
        return self.burst + self.earned(seconds)


@dataclass
class Window:
    """Takes `count` in any `period` if it slides, or else in each period of its own clock."""

    count: int
    period: float
    slides: bool = False
    phase: float = 0.0  # How far into its period that clock is at first.
    expiries: deque[float] = field(default_factory=deque)

    def takes(self, now: float) -> bool:
        while self.expiries and self.expiries[0] <= now:
            self.expiries.popleft()
        if len(self.expiries) >= self.count:
            return False
        self.expiries.append(now + self.period - (0 if self.slides else (now + self.phase) % self.period))
        return True

    def most(self, seconds: float) -> float:
        return self.count * math.ceil((seconds + self.phase) / self.period - 1e-9)


@dataclass
class Story:
    limit: Unlimited | Bucket | Window
    seconds: float
    bulk: list[tuple[float, int]] = field(default_factory=lambda: [(0.0, 10**9)])  # When, and how many.
    urgent: list[float] = field(default_factory=list)
    sizes: tuple[int, ...] = (1,)  # Recipients of each bulk message, in turn.
    counts_messages: bool = False
    strays: float = 0.0
    outage: tuple[float, float] = (0.0, 0.0)
    latency: float = 0.0  # Of a transaction, give or take half.
    connections: int = 5  # Three at first, growing to this.
    named_wait: float = 0.0  # What each refusal asks for.
    seed: int = 0


@dataclass
class Result:
    throttle: Throttle
    taken: int = 0
    refused: int = 0
    last_taken_at: float = 0.0
    urgent_waits: list[float] = field(default_factory=list)

    @property
    def refused_share(self) -> float:
        return self.refused / (self.taken + self.refused)


def play(story: Story) -> Result:
    chance, limit, result = Random(story.seed), deepcopy(story.limit), Result(Throttle())
    throttle = result.throttle
    arrivals = deque(sorted([*story.bulk, *((when, 0) for when in story.urgent)]))
    urgent: deque[float] = deque()  # When each waiting urgent message came.
    flying: list[tuple[float, float, int, int, float]] = []
    now, backlog, turn, rest = 0.0, 0, 0, 0  # `rest` is what is left of the message at the head of the line.

    def answer() -> bool:
        down = story.outage[0] <= now < story.outage[1]
        return not down and chance.random() >= story.strays and limit.takes(now)

    while now < story.seconds:
        while arrivals and arrivals[0][0] <= now:
            when, count = arrivals.popleft()
            backlog += count
            if not count:
                urgent.append(when)
        while flying and flying[0][0] <= now:
            _, began, taken, refused, came = heapq.heappop(flying)
            throttle.ended(now, began, taken, refused, story.named_wait if refused else 0.0)
            result.taken += taken
            result.refused += refused
            if taken:
                result.last_taken_at = now
            if came < 0:
                backlog, rest = backlog + refused, rest + refused * (len(story.sizes) > 1)
            elif taken:
                result.urgent_waits.append(now - came)
            else:
                urgent.appendleft(came)
        free = NEVER
        if (urgent or backlog) and len(flying) < min(story.connections, 3 + result.taken // 10):
            free = throttle.free_at(now, len(flying), urgent=bool(urgent))
        if free > now:
            now = min(free, flying[0][0] if flying else NEVER, arrivals[0][0] if arrivals else NEVER)
            continue
        if urgent:
            came, count = urgent.popleft(), 1
        else:
            if not rest:
                rest, turn = story.sizes[turn % len(story.sizes)], turn + 1
            came, count = -1.0, min(rest, backlog, max(story.sizes), throttle.room(now))
            backlog, rest = backlog - count, rest - count
        throttle.started(now, count, urgent=came >= 0)
        taken = count * answer() if story.counts_messages else sum(answer() for _ in range(count))
        heapq.heappush(
            flying, (now + story.latency * chance.uniform(0.5, 1.5), now, taken, count - taken, came)
        )
    result.urgent_waits += [story.seconds - came for came in urgent]
    return result


def random_story(kind: str, seed: int) -> Story:
    """An endless backlog, for long enough to deliver some thousands and to see several windows or bans."""
    chance = Random(f"{kind} {seed}")

    def between(low: float, high: float) -> float:
        return low * (high / low) ** chance.random()

    rate = between(0.05, 50)
    seconds = 3000 / rate
    limit: Bucket | Window = Bucket(rate, round(between(2, 200)))
    if kind in ("fixed", "sliding"):
        period = chance.choice([1, 10, 60, 300, 900, 3600])
        count = round(between(max(2, period / 8), min(50 * period, 2000)))
        rate, phase = count / period, chance.random() * period * (kind == "fixed")
        limit = Window(count, period, kind == "sliding", phase)
        seconds = period * max(5, 3000 // count) - phase
    elif kind in ("ban", "renewed ban"):
        rate, ban = between(0.2, 3), between(10, 300)
        limit = Bucket(rate, round(between(10, 100)), ban, kind == "renewed ban")
        seconds = max(3000 / rate, 30 * ban)
    elif kind == "changing":
        rate = between(0.2, 5)
        later = rate * between(0.1, 10)
        limit = Bucket(rate, round(between(5, 50)), change=(1000 / rate, later))
        seconds = 1000 / rate + max(3000 / later, 600 / rate, 200)
        rate = max(rate, later)
    story = Story(limit, seconds, seed=seed, connections=chance.randint(5, 20))
    # The connections can carry well over the limit, so that it is the limit that binds.
    story.latency = chance.choice([0, min(between(0.001, 2), story.connections / rate / 3)])
    if kind != "renewed ban":  # Probes for urgent mail would renew it for ever.
        story.urgent = [seconds * n / 25 for n in range(1, 21)]
    story.strays = 0.02 * (kind == "strays")
    if kind in ("recipients", "messages"):
        story.sizes = tuple(chance.choice([1, 1, 1, 2, 5, 20, 50]) for _ in range(11))
        story.counts_messages = kind == "messages"
    return story


def share_used(story: Story, result: Result) -> float:
    """What was delivered, against a sender that knows the limit."""
    assert not isinstance(story.limit, Unlimited)
    worth = sum(story.sizes) / len(story.sizes) if story.counts_messages else 1
    return result.taken / (story.limit.most(story.seconds) * worth)

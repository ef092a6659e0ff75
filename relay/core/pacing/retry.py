"""When a recipient is tried again."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Final, Protocol

LONGEST_NAMED_WAIT: Final = 3600.0
_GREYLIST_WAIT: Final = 300.0
_DOUBT_JITTER: Final = 0.25


class Schedule(Protocol):
    @property
    def retry(self) -> Sequence[float]: ...
    @property
    def jitter(self) -> float: ...
    @property
    def max_attempts(self) -> int: ...


def step(steps: Sequence[float], failures: int) -> float:
    """The wait after so many failures. The last step repeats."""
    return steps[min(max(failures, 1), len(steps)) - 1]


def spread(wait: float, jitter: float, rng: Random) -> float:
    return wait * rng.uniform(1 - jitter, 1 + jitter)


def named_wait(seconds: float, jitter: float, rng: Random) -> float:
    """Spread upward only: coming back early would be refused again."""
    return min(seconds, LONGEST_NAMED_WAIT) * rng.uniform(1, 1 + jitter) + 1


def retry_wait(
    schedule: Schedule, failures: int, rng: Random, *, greylisted: bool, asked: float | None
) -> float:
    usual = step(schedule.retry, failures)
    if greylisted:
        if asked is not None:
            return named_wait(asked, schedule.jitter, rng)
        usual = min(usual, _GREYLIST_WAIT)
    wait = spread(usual, schedule.jitter, rng)
    return wait if asked is None else max(wait, named_wait(asked, schedule.jitter, rng))


def doubt_wait(steps: Sequence[float], doubts: int, rng: Random) -> float:
    return spread(step(steps, doubts), _DOUBT_JITTER, rng)


def within_lifetime(due: float, now: float, began: float, expires: float) -> float:
    """Bring an attempt forward to one last try shortly before expiry, unless that try is past."""
    last_try = expires - min(60.0, (expires - began) / 10)
    return last_try if now < last_try and due >= expires else min(due, expires)


def attempt_times(schedule: Schedule, lifetime: float) -> Iterator[float]:
    """Seconds from acceptance to each attempt, if all are deferred, without jitter."""
    at, attempts = 0.0, 0
    while at < lifetime and (not schedule.max_attempts or attempts < schedule.max_attempts):
        yield at
        attempts += 1
        at = within_lifetime(at + step(schedule.retry, attempts), at, 0, lifetime)

"""The throttle against receivers with hidden limits, and its rules one at a time."""

from random import Random
from statistics import median

import msgspec
import pytest

from relay.core.model import NEVER
from relay.core.pacing.throttle import Throttle
from tests.core.receivers import KINDS, Bucket, Story, Unlimited, Window, play, random_story, share_used

HOUR = 3600.0
NOON = 1_800_000_000.0


def send(throttle: Throttle, now: float, taken: int = 0, refused: int = 0, wait: float = 0.0) -> None:
    throttle.started(now, max(1, taken + refused), urgent=False)
    throttle.ended(now, now, taken, refused, wait)


def refusing() -> Throttle:
    throttle = Throttle()
    for _ in range(4):
        send(throttle, NOON, refused=1)
    assert throttle.is_refusing(NOON)
    return throttle


def slowed() -> Throttle:
    """Held to about one a second from ten seconds past noon."""
    throttle = refusing()
    send(throttle, NOON + 10, taken=1)
    return throttle


LIMITS = {
    "bucket": (Story(Bucket(5, 20), 600), 0.95),
    "slow bucket": (Story(Bucket(0.1, 5), 4 * HOUR), 0.95),
    "minute": (Story(Window(120, 60), 1500), 0.9),
    "five seconds": (Story(Window(100, 5, slides=True), 200), 0.9),
    "hour": (Story(Window(800, HOUR, slides=True), 4 * HOUR), 0.9),
    "lifted": (Story(Bucket(0.5, 10, change=(600, 5)), 1200), 0.8),
    "tightened": (Story(Bucket(10, 20, change=(200, 0.5)), 2000), 0.95),
    "ban": (Story(Bucket(1, 30, ban=120), HOUR), 0.7),
    "named ban": (Story(Bucket(1, 30, ban=120), HOUR, named_wait=120), 0.7),
    "strays": (Story(Bucket(10, 100), 300, strays=0.02), 0.95),
    "counts recipients": (Story(Bucket(3, 100), 1200, sizes=(1, 40, 1, 5, 20)), 0.95),
    "counts messages": (Story(Bucket(1, 20), 1200, sizes=(1, 40, 1, 5, 20), counts_messages=True), 0.85),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_hidden_limit_is_used_and_kept(name: str) -> None:
    story, least = LIMITS[name]
    story.urgent = [story.seconds * n / 25 for n in range(1, 21)]
    result = play(story)
    assert share_used(story, result) > least
    assert result.refused_share < 0.06
    assert result.throttle.rate(story.seconds) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_random_receivers(kind: str) -> None:
    played = [(story := random_story(kind, seed), play(story)) for seed in range(9)]
    assert median(share_used(*pair) for pair in played) > (0.6 if "ban" in kind else 0.9)
    assert median(result.refused_share for _, result in played) < 0.06


def test_a_short_backlog_learns_a_fast_limit_cheaply() -> None:
    result = play(Story(Bucket(20, 20), 60, bulk=[(0, 400)], latency=0.005))
    assert result.taken == 400
    assert result.last_taken_at < 22
    assert result.refused < 25


def test_an_hourly_quota_leaves_room_for_urgent_mail_once_it_is_known() -> None:
    urgent = [HOUR * n / 10 for n in range(12, 19)]
    result = play(Story(Window(800, HOUR, slides=True), 2 * HOUR, urgent=urgent))
    assert max(result.urgent_waits) < 30


@pytest.mark.parametrize("latency", [0.001, 0.2])
def test_stray_errors_do_not_slow_a_site_without_a_limit(latency: float) -> None:
    story = Story(Unlimited(), 1000 * latency, strays=0.02, latency=latency, connections=20)
    assert play(story).taken > 0.95 * 20 * 1000


@pytest.mark.parametrize("length", [300, 1800, HOUR, 5 * HOUR])
@pytest.mark.parametrize("gap_before", [2, 60, HOUR])
def test_a_backlog_drains_soon_after_an_outage(length: float, gap_before: float) -> None:
    before = [(n * gap_before, 1) for n in range(int(HOUR / gap_before))]
    recovered = HOUR + length
    result = play(Story(Unlimited(), recovered + 600, [*before, (HOUR, 500)], outage=(HOUR, recovered)))
    assert result.taken == len(before) + 500
    assert result.throttle.rate(recovered + 600) == 0


@pytest.mark.parametrize("limit", [Bucket(5, 20), Window(120, 60)], ids=["bucket", "window"])
def test_an_outage_does_not_lower_a_known_limit(limit: Bucket | Window) -> None:
    result = play(Story(limit, 4200, outage=(600, 2400)))
    assert result.taken > 0.8 * limit.most(2400)


def test_light_traffic_does_not_keep_a_site_slowed_or_delay_a_later_burst() -> None:
    light = [(60.0 * n, 1) for n in range(30)]
    result = play(Story(Unlimited(), 1201, [*light, (1200, 500)], outage=(600, 700)))
    assert result.taken == 21 + 500


def test_urgent_mail_goes_within_half_a_minute_of_the_end_of_an_outage() -> None:
    result = play(Story(Unlimited(), 2 * HOUR, [(0, 50)], urgent=[100], outage=(0, HOUR), latency=1))
    assert result.urgent_waits[0] < HOUR - 100 + 30


def test_a_lone_refusal_changes_nothing() -> None:
    throttle = Throttle()
    send(throttle, NOON, refused=1)
    assert throttle.free_at(NOON, 5, urgent=False) <= NOON
    assert throttle.rate(NOON) == 0
    assert throttle.room(NOON) > 1000


def test_one_probe_goes_at_a_time_but_a_hung_one_does_not_hold_urgent_mail() -> None:
    throttle = refusing()
    assert throttle.room(NOON) <= 2
    assert throttle.free_at(NOON, 1, urgent=False) == NEVER
    assert NOON < throttle.free_at(NOON, 1, urgent=True) < NOON + 30


def test_a_transaction_that_was_under_way_does_not_end_a_run() -> None:
    throttle = refusing()
    throttle.ended(NOON, NOON, 1, 0)
    throttle.ended(NOON + 1, NOON - 1, 1, 0)
    assert throttle.is_refusing(NOON + 1)


def test_a_probe_that_says_nothing_is_followed_by_another() -> None:
    throttle = refusing()
    send(throttle, NOON + 5)
    assert throttle.is_refusing(NOON + 5)
    assert throttle.free_at(NOON + 5, 0, urgent=False) <= NOON + 5


def test_bulk_mail_keeps_a_named_wait_while_urgent_mail_probes() -> None:
    throttle = Throttle()
    send(throttle, NOON, refused=1, wait=1800)
    assert NOON + 20 < throttle.free_at(NOON, 0, urgent=True) < NOON + 30
    send(throttle, NOON + 27, taken=1)
    assert throttle.free_at(NOON + 27, 0, urgent=True) < NOON + 29
    send(throttle, NOON + 29, taken=1)
    assert throttle.free_at(NOON + 1700, 0, urgent=False) == NOON + 1800


@pytest.mark.parametrize("throttle", [refusing(), slowed()], ids=["refusing", "slowed"])
def test_a_site_without_traffic_is_forgotten(throttle: Throttle) -> None:
    assert throttle.rate(NOON + 20) > 0
    assert throttle.rate(NOON + 600) == 0
    assert not throttle.is_refusing(NOON + 600)


def test_a_clock_that_steps_back_does_not_lengthen_a_wait() -> None:
    throttle, yesterday = slowed(), NOON - 24 * HOUR
    assert yesterday < throttle.free_at(yesterday, 0, urgent=False) < yesterday + 2
    assert throttle.rate(yesterday + 600) == 0


def test_a_fresh_throttle_is_stored_as_nothing() -> None:
    assert msgspec.json.encode(Throttle()) == b"{}"


@pytest.mark.parametrize("seed", range(10))
def test_any_results_and_any_clock_leave_a_bounded_wait_that_survives_a_restart(seed: int) -> None:
    chance, throttle, now = Random(seed), Throttle(), NOON
    for _ in range(1000):
        now += (
            chance.choice([0, 0, 0.001, 1, 30, 200]) if chance.random() < 0.98 else chance.uniform(-1e6, 1e6)
        )
        began, (taken, refused) = now, chance.choices([0, 1, 50], [5, 5, 1], k=2)
        throttle.started(now, max(1, taken + refused), urgent=False)
        now += chance.choice([0, 0, 2, -1])
        throttle.ended(now, began, taken, refused, HOUR * (chance.random() < 0.005))
        assert throttle.free_at(now, 0, urgent=True) < now + 30
        assert throttle.free_at(now, 0, urgent=False) <= now + HOUR + 0.001
        assert throttle.room(now) >= 1
        assert msgspec.json.decode(msgspec.json.encode(throttle), type=Throttle) == throttle

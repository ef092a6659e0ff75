"""Retry times, rates and ids."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.config.settings import MailClass, durations
from relay.core.ids import MOST_RECIPIENTS, Ids, first_id_at, parse_queue_id, queue_id
from relay.core.pacing import retry
from relay.core.pacing.rates import Allowance
from relay.core.units import Rate

NOW = 1_800_000_000.0
SLOW = MailClass(retry=durations("10m 1h"))


def waits(failures=1, **reading):
    rng = Random(1)
    return [
        retry.retry_wait(SLOW, failures, rng, **{"greylisted": False, "asked": None} | reading)
        for _ in range(300)
    ]


@pytest.mark.parametrize(
    ("given", "least", "most"),
    [
        ({}, 480, 720),
        ({"failures": 9}, 2880, 4320),
        ({"greylisted": True}, 240, 360),
        ({"greylisted": True, "asked": 30}, 31, 37),
        ({"greylisted": True, "asked": 10**6}, 3601, 4321),
        ({"asked": 1800}, 1801, 2161),
        ({"asked": 5}, 480, 720),
    ],
)
def test_waits_fill_their_range(given, least, most):
    margin = (most - least) / 20
    assert least <= min(waits(**given)) < least + margin
    assert most - margin < max(waits(**given)) <= most


def test_there_is_one_last_try_shortly_before_expiry():
    assert list(retry.attempt_times(SLOW, 7200)) == [0, 600, 4200, 7140]
    assert list(retry.attempt_times(MailClass(max_attempts=2), 7200)) == [0, 60]


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(0, 900), max_size=200))
def test_no_window_holds_more_than_the_allowance(gaps):
    allowance, now, used = Allowance(Rate("7/h")), NOW, []
    for gap in gaps:
        now += gap
        if allowance.room(now) > 0:
            allowance.use(1, now)
            used.append(now)
        else:
            assert now < allowance.frees_at() <= used[-7] + 3640
    assert all(later - earlier >= 3600 for earlier, later in zip(used, used[7:], strict=False))


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, MOST_RECIPIENTS), st.floats(-1, 1)), max_size=50))
def test_ids_never_overlap_whatever_the_clock_does(takes):
    ids, last = Ids(), 0
    for count, offset in takes:
        first = ids.take(count, NOW + offset)
        assert (
            first > last and first >= first_id_at(NOW + offset) and parse_queue_id(queue_id(first)) == first
        )
        last = first + count - 1

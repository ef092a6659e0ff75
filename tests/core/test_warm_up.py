"""The rule by which a new address earns its volume, and how mail is shared by weight."""

from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from relay.core.model import Cause, Stage
from relay.core.pacing.warm_up import DAY, USUAL_STEPS, Progress, after, allowance, as_of, forgotten_at
from relay.core.pacing.weights import in_order, slot_count
from relay.core.verdict import trouble

START = 1_800_000_000.0
BLOCKED, TOO_FAST = (
    trouble(Stage.MAIL, cause, "4.7.1", "No") for cause in (Cause.REPUTATION, Cause.RATE_LIMITED)
)

some_steps = st.lists(st.integers(1, 200), min_size=1, max_size=6).map(sorted)
# Seconds since the last offer, recipients that want to go, and what the site says.
histories = st.lists(
    st.tuples(
        st.sampled_from([0, 60, DAY / 2, DAY - 1, DAY, DAY + 1, 5 * DAY, 40 * DAY]),
        st.integers(1, 300),
        st.sampled_from([None, None, None, BLOCKED, TOO_FAST]),
    ),
    max_size=40,
)
some_weights = st.lists(st.integers(1, 20), min_size=1, max_size=8)


def play(steps, history):
    """Send as much as is allowed. Gives the time and the progress before and after each offer."""
    progress, now = Progress(), START
    for gap, wanted, objection in history:
        now += gap
        today = as_of(progress, steps, now)
        most = allowance(today, steps)
        if (used := wanted if most is None else min(wanted, most - today.used)) > 0:
            before, progress = progress, after(progress, steps, now, used, objection)
            yield now, before, progress, objection


@given(some_steps, histories)
def test_a_step_up_is_earned_by_one_whole_day_well_used(steps, history):
    for now, before, progress, _ in play(steps, history):
        assert 0 <= progress.step <= min(before.step + 1, len(steps))
        if progress.step > before.step:
            assert now >= before.day_ends and not before.objection
            assert before.used >= steps[before.step] * 3 // 4


@given(some_steps, histories)
def test_days_do_not_overlap_and_use_is_never_forgotten_within_one(steps, history):
    for now, before, progress, _ in play(steps, history):
        if now < before.day_ends:
            assert progress.day_ends == before.day_ends and progress.used > before.used
        else:
            assert progress.day_ends == now + DAY


@given(some_steps, histories)
def test_only_the_first_objection_of_a_day_takes_a_step(steps, history):
    for now, before, progress, objection in play(steps, history):
        today = as_of(before, steps, now)
        is_warm = today.step == len(steps)
        counts = objection and not today.objection and not (is_warm and objection is TOO_FAST)
        assert progress.step == max(0, today.step - bool(counts))


@given(some_steps, histories, st.floats(0, 60 * DAY))
def test_neither_looking_nor_forgetting_changes_the_answer(steps, history, later):
    for now, _, progress, _ in play(steps, history):
        seen = as_of(progress, steps, now + later)
        assert as_of(as_of(progress, steps, now + later / 2), steps, now + later) == seen
        if now + later >= forgotten_at(progress, steps):
            assert (seen.step, seen.used, seen.objection) == (0, 0, "")


def test_the_usual_steps_take_a_month_and_none_is_steep():
    days = [progress for *_, progress, _ in play(USUAL_STEPS, [(DAY, 10**6, None)] * 31)]
    assert [progress.used for progress in days] == [*USUAL_STEPS, 10**6]
    assert USUAL_STEPS[0] == 50 and all(low < high <= low * 1.5 for low, high in pairwise(USUAL_STEPS))


def test_a_clock_that_is_set_back_neither_earns_a_step_nor_stops_mail():
    progress = after(Progress(1, START), [10, 20, 40], START, 20, None)
    assert as_of(progress, [10, 20, 40], START - 365 * DAY).used == 0
    assert as_of(progress, [10, 20, 40], START - 365 * DAY).step <= 1


@given(some_weights, st.from_regex(r"[a-z]{1,8}\.test", fullmatch=True))
def test_each_address_gets_its_share_of_the_slots(weights, domain):
    slots = slot_count(weights)
    orders = [in_order(weights, slot, domain) for slot in range(slots)]
    assert all(sorted(order) == list(range(len(weights))) for order in orders)
    firsts = Counter(order[0] for order in orders)
    for index, weight in enumerate(weights):
        assert firsts[index] and abs(firsts[index] - slots * weight / sum(weights)) <= 1


def test_what_an_address_cannot_take_is_shared_by_weight():
    orders = [in_order([4, 3, 1], slot, "one.test") for slot in range(32)]
    assert Counter(order[1] for order in orders if order[0] == 0) == {1: 12, 2: 4}

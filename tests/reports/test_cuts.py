"""Folding rare values away, and merging histograms."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relay.reports import waits
from relay.reports.cuts import Cut, fold
from relay.store.rollups import FIELDS


def row(user="", site="", tag="", cause="", delivered=0, failed=0):
    return (user, site, "", "", tag, "", cause, 0, delivered, 0, failed, 0, 0, 0, 0, "100," * delivered)


names = st.sampled_from(["", "other", *"abcdefgh"])


@given(
    st.lists(st.builds(row, names, names, names, names, st.integers(1, 50)), min_size=1), st.integers(1, 30)
)
def test_rows_are_bounded_and_totals_are_kept(rows, most):
    folded = fold(rows, Cut(("site", "tag", "cause"), most))
    assert len(folded) <= most
    assert sum(one[8] for one in folded) == sum(one[8] for one in rows)
    assert waits.added(one[-1] for one in folded) == waits.added(one[-1] for one in rows)


def test_one_users_flood_of_tags_takes_nothing_from_the_others():
    flood = [row("loud", "mx:big", f"order-{n}", delivered=1) for n in range(20_000)]
    quiet = [row("quiet", site, "reset", delivered=2) for site in ("mx:big", "mx:small")]
    folded = fold([*flood, row("loud", "mx:big", "news", delivered=500), *quiet], Cut(FIELDS, 2000))
    assert len(folded) <= 2000
    assert [one[:9] for one in folded if one[0] == "quiet"] == [one[:9] for one in quiet]
    tags = Counter({one[4]: one[8] for one in folded if one[0] == "loud"})
    assert ([tag for tag, _ in tags.most_common(2)], tags.total()) == (["other", "news"], 20_500)


def test_a_site_that_is_kept_keeps_its_failures():
    rows = [row(site=f"mx:{n}", delivered=1000 // n) for n in range(1, 500)]
    rows += [row(site=f"mx:{n}", cause="content", failed=1) for n in range(1, 500)]
    failed = Counter()
    for one in fold(rows, Cut(("site", "cause"), 40)):
        failed[one[1]] += one[10]
    assert failed == {f"mx:{n}": 1 for n in range(1, 21)} | {"other": 479}


@pytest.mark.parametrize("parts", [1, 7, 1000])
def test_percentiles_of_merged_histograms_are_those_of_all_the_waits(parts):
    rng = Random(parts)
    times = [60 + int(rng.lognormvariate(8, 3)) for _ in range(1000)]
    histograms = [waits.histogram(",".join(map(str, times[n::parts]))) for n in range(parts)]
    exact = [sorted(times)[place] / 1000 for place in (499, 949)]
    for text in ("".join(histograms), waits.added(histograms)):
        assert waits.percentiles(text, (50, 95)) == pytest.approx(exact, rel=0.13)


def test_no_wait_is_out_of_range():
    assert waits.percentiles("", (50,)) == [None]
    low, high = waits.percentiles(waits.histogram(f"-5000,{10**14}"), (50, 95))
    assert low < 0.05 and high > 365 * 86400

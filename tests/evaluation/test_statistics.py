from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit
from scipy.stats import binomtest

from reflectory.evaluation.statistics import accuracy, paired_gain, pass_at_k


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer(grades, k):
    k = min(k, len(grades))
    assert pass_at_k(len(grades), sum(grades), k) == pytest.approx(
        fmean(map(any, combinations(grades, k)))
    )


@pytest.mark.parametrize("right", [0, 3, 150, 300])
def test_one_greedy_run_gets_wilsons_interval(right):
    found = accuracy([1] * right + [0] * (300 - right))
    assert (found.low, found.high) == pytest.approx(
        binomtest(right, 300).proportion_ci(method="wilson"), abs=5e-4
    )


@given(
    arrays(
        float,
        st.tuples(st.integers(1, 4), st.integers(1, 9)),
        elements=st.sampled_from([0, 0.25, 1]),
    )
)
def test_an_interval_holds_its_estimate_and_has_some_width(scores):
    for found, floor in ((accuracy(scores), 0), (paired_gain(scores, scores[0][::-1]), -1)):
        assert floor <= found.low <= found.value <= found.high <= 1
        assert found.low < found.high


def test_pairing_finds_a_gain_that_separate_intervals_would_miss():
    start, student = [1] * 150 + [0] * 150, [1] * 162 + [0] * 138
    assert paired_gain(student, start).value == pytest.approx(0.04)
    assert paired_gain(student, start).low > 0 > paired_gain(student[::-1], start).low


@pytest.mark.parametrize(
    ("problems", "seeds", "seed_noise"), [(30, 1, 0), (300, 1, 0), (300, 5, 0.4)]
)
def test_gain_intervals_cover_the_truth(problems, seeds, seed_noise):
    random = np.random.default_rng(0)

    def chances(problems, seeds):
        ease = 1.5 * random.normal(size=problems)
        return expit(ease), expit(ease + 0.5 + seed_noise * random.normal(size=(seeds, 1)))

    truth = fmean(
        after.mean() - before.mean() for before, after in (chances(999, 99) for _ in range(99))
    )
    covered = 0
    for _ in range(1500):
        before, after = (random.random(p.shape) < p for p in chances(problems, seeds))
        found = paired_gain(after, before)
        covered += found.low <= truth <= found.high
    assert 0.925 < covered / 1500 < 0.975

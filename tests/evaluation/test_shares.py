"""Intervals for shares, against the exact binomial one, and by simulation for how often they miss the truth."""

import numpy as np
import pytest
from scipy import stats

from demur.evaluation.intervals import patient_weights, share

DRAWS = 600
MOST_MISSES_ON_A_SIDE = stats.binom.ppf(0.995, DRAWS, 0.025)


def share_of(hits, patients, weights=None):
    return share(hits, np.full(len(hits), True), patients, weights)


@pytest.mark.parametrize(("hits", "cases"), [(1, 52), (0, 10), (10, 10), (5, 21), (153, 403)])
def test_with_one_row_a_patient_both_ends_are_the_exact_binomial_ones(hits, cases):
    ours = share_of(np.arange(cases) < hits, np.arange(cases))
    assert (ours.low, ours.high) == pytest.approx(tuple(stats.binomtest(hits, cases).proportion_ci()))
    assert (ours.hits, ours.cases) == (hits, cases)


@pytest.mark.parametrize("hits", [0, 1, 60])
def test_copies_of_each_patients_row_do_not_narrow_the_interval(hits):
    patients = np.arange(200).repeat(10)
    ours = share_of(patients < hits, patients)
    assert (ours.low, ours.high) == pytest.approx(tuple(stats.binomtest(hits, 200).proportion_ci()))


def test_a_patients_independent_rows_do_narrow_the_interval():
    hits = np.random.default_rng(0).random(2000) < 0.3
    ours, exact = share_of(hits, np.arange(500).repeat(4)), stats.binomtest(int(hits.sum()), 2000).proportion_ci()
    assert (ours.low, ours.high) == pytest.approx(tuple(exact), abs=0.002)


def test_each_patients_weights_add_up_to_one_over_the_rows_that_count():
    patients, among = np.array([0, 0, 0, 1, 2, 2]), np.array([True, True, False, False, True, False])
    assert patient_weights(patients) == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1, 1 / 2, 1 / 2])
    assert patient_weights(patients, among) == pytest.approx([1 / 2, 1 / 2, 0, 0, 1, 0])


@pytest.mark.parametrize("by_patient", [False, True])
@pytest.mark.parametrize(
    ("people", "rate", "likeness"), [(10, 0.3, 0.5), (50, 0.02, 0.1), (50, 0.05, 0.9), (300, 0.1, 0.5)]
)
def test_intervals_miss_the_truth_at_most_one_time_in_forty_on_each_side(people, rate, likeness, by_patient):
    """Patients have 1 to 8 images, and each has a rate of their own, so that their images are alike."""
    rng, spread = np.random.default_rng(0), 1 / likeness - 1
    too_high = too_low = 0
    for _ in range(DRAWS):
        patients = np.arange(people).repeat(rng.choice([1, 2, 8], people, p=[0.4, 0.5, 0.1]))
        hits = rng.random(len(patients)) < rng.beta(rate * spread, (1 - rate) * spread, people)[patients]
        ours = share_of(hits, patients, patient_weights(patients) if by_patient else None)
        too_high, too_low = too_high + (ours.low > rate), too_low + (ours.high < rate)
    assert max(too_high, too_low) <= MOST_MISSES_ON_A_SIDE

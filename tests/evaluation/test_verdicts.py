"""Verdicts, by example and by simulation for how often they are wrong."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from demur.evaluation.intervals import Share, exact_interval, patient_weights, share
from demur.evaluation.verdicts import coverage_band, judge_coverage, judge_error
from demur.uncertainty.predictions import conformal_threshold

DRAWS = 300
MOST_WRONG = stats.binom.ppf(0.995, DRAWS, 0.025)


def observed(hits, cases):
    return share(np.arange(cases) < hits, np.full(cases, True), np.arange(cases))


@pytest.mark.parametrize(
    ("wrong", "accepted", "verdict"),
    [
        (5, 21, "undecided"),
        (12, 100, "undecided"),
        (1, 52, "undecided"),  # whose interval reaches 10.3%
        (0, 35, "undecided"),
        (0, 36, "met"),
        (50, 1000, "met"),
        (120, 1000, "broken"),
        (153, 403, "broken"),
        (0, 0, "undecided"),
    ],
)
def test_a_limit_of_a_tenth_is_met_or_broken_only_by_the_whole_interval(wrong, accepted, verdict):
    assert judge_error(observed(wrong, accepted), 0.1).verdict == verdict


@pytest.mark.parametrize(("wrong", "accepted"), [(0, 10), (5, 21), (12, 100)])
def test_the_cases_said_to_decide_a_promise_do_and_a_fifth_fewer_do_not(wrong, accepted):
    growth = judge_error(observed(wrong, accepted), 0.1).growth
    for factor, decided in ((1, True), (0.8, False)):
        hits, misses = factor * growth * wrong, factor * growth * (accepted - wrong)
        low, high = stats.beta.ppf(0.025, hits, misses + 1), stats.beta.ppf(0.975, hits + 1, misses)
        assert (low > 0.1 or high <= 0.1) == decided


def test_a_promise_that_does_not_hold_is_met_in_under_a_tenth_of_cases_however_often_cases_are_added():
    """At a true error of 10.1%, with a look after every 20 more cases, up to 2,000."""
    sizes = np.arange(20, 2001, 20)
    wrong = np.random.default_rng(0).binomial(20, 0.101, (2000, len(sizes))).cumsum(1)

    def most_wrong_that_is_met(size):
        return next(k for k in range(size // 10, -2, -1) if k < 0 or is_met(k, size))

    def is_met(hits, size):
        interval = exact_interval(hits / size, size)
        rate = Share(interval.value, interval.low, interval.high, hits, size, size)
        return interval.high <= 0.1 and judge_error(rate, 0.1).verdict == "met"

    by_the_interval_alone = (stats.beta.ppf(0.975, wrong + 1, sizes - wrong) <= 0.1).any(1).mean()
    met = (wrong <= [most_wrong_that_is_met(size) for size in sizes]).any(1).mean()
    assert by_the_interval_alone > 0.1 > met


def test_no_number_of_cases_decides_a_rate_that_is_at_its_limit():
    assert judge_error(observed(10, 100), 0.1).growth is None


@pytest.mark.parametrize(
    ("rate", "people", "verdict", "least", "most"),
    [
        (0.101, 40, "met", 0, MOST_WRONG),
        (0.101, 400, "met", 0, MOST_WRONG),
        (0.1, 40, "broken", 0, MOST_WRONG),
        (0.1, 400, "broken", 0, MOST_WRONG),
        (0.04, 400, "met", 0.9 * DRAWS, DRAWS),
        (0.2, 400, "broken", 0.9 * DRAWS, DRAWS),
    ],
)
def test_verdicts_on_errors_are_seldom_wrong_at_the_limit_and_decided_away_from_it(rate, people, verdict, least, most):
    rng, verdicts = np.random.default_rng(0), Counter()
    for _ in range(DRAWS):
        patients = np.arange(people).repeat(rng.choice([1, 2, 8], people, p=[0.4, 0.5, 0.1]))
        wrong = rng.random(len(patients)) < rng.beta(rate, 1 - rate, people)[patients]
        accepted = rng.random(len(patients)) < 0.7
        verdicts[judge_error(share(wrong, accepted, patients, patient_weights(patients)), 0.1).verdict] += 1
    assert least <= verdicts[verdict] <= most


def coverage_verdicts(calibration_size, cases, shift=0.0):
    """Of conformal thresholds that are set on normal scores, and tested on scores that lie `shift` higher."""
    rng, verdicts = np.random.default_rng(0), Counter()
    for _ in range(DRAWS):
        threshold = conformal_threshold(stats.norm.cdf(rng.normal(size=calibration_size)), 0.1)
        covered = int((stats.norm.cdf(rng.normal(shift, size=cases)) <= threshold).sum())
        verdicts[judge_coverage(observed(covered, cases), 0.1, calibration_size).verdict] += 1
    return verdicts


@pytest.mark.parametrize(("calibration_size", "cases"), [(10, 100), (59, 600), (400, 40)])
def test_a_correct_calibration_is_called_broken_at_most_one_time_in_forty(calibration_size, cases):
    assert coverage_verdicts(calibration_size, cases)["broken"] <= MOST_WRONG


def test_with_enough_patients_a_correct_calibration_is_met_and_one_that_covers_three_quarters_is_broken():
    assert coverage_verdicts(300, 300)["met"] >= 0.9 * DRAWS
    assert coverage_verdicts(300, 300, shift=stats.norm.ppf(0.9) - stats.norm.ppf(0.75))["broken"] >= 0.9 * DRAWS


@pytest.mark.parametrize(
    ("covered", "cases", "calibration_size", "verdict"),
    [(9, 10, 500, "undecided"), (830, 1000, 19, "undecided"), (910, 1000, 19, "met"), (880, 1000, 200, "met")],
)
def test_coverage_inside_the_band_is_met_only_once_that_means_something(covered, cases, calibration_size, verdict):
    assert judge_coverage(observed(covered, cases), 0.1, calibration_size).verdict == verdict


def test_the_band_holds_95_in_100_simulated_calibrations():
    rng = np.random.default_rng(0)
    true_coverage = np.sort(rng.random((20_000, 59)))[:, 53]  # the 54th smallest of 59 uniform scores
    simulated = np.quantile(rng.binomial(200, true_coverage) / 200, [0.025, 0.975])
    assert coverage_band(0.1, 59, 200) == pytest.approx(tuple(simulated), abs=0.006)

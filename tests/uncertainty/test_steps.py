import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapie.classification import SplitConformalClassifier
from scipy import special, stats
from sklearn.linear_model import LogisticRegression

from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.predictions import (
    CutPoints,
    LogitScaling,
    Predictions,
    class_scores,
    conformal_threshold,
    nig_variances,
    plain_scores,
)
from demur.uncertainty.risk import Bound, Cases, RiskCoverage, area_under, certify, fewest_cases, plain_threshold
from demur.uncertainty.sample import one_per_patient
from demur.uncertainty.target_fitting import best_score
from samples import KL


def test_scaling_undoes_overconfidence_and_class_weights():
    rng = np.random.default_rng(0)
    true = rng.normal(-3, 2, 20_000)
    labels = (rng.random(len(true)) < special.expit(true)).astype(int)
    logits = np.stack([0 * true, 3 * (true + np.log(19))], 1)
    np.testing.assert_allclose(LogitScaling.fit(logits, labels, 2)(logits)[:, 1], special.expit(true), atol=0.03)


def test_a_grades_probability_is_the_student_ts_mass_between_its_cuts():
    cdf = stats.t.cdf([0.5, 1.2, 2.5, 3.5], 6, 1.4, 2 * np.sqrt(0.5 * 3 / 6))
    result = CutPoints([0.5, 1.2, 2.5, 3.5], 2)(np.array([[1.4, 2, 3, 0.5]]))
    np.testing.assert_allclose(result[0], np.diff([0, *cdf, 1]))


def test_cut_points_and_scale_are_recovered():
    rng, cuts = np.random.default_rng(0), [0.8, 1.3, 2.6, 3.3]
    gamma = rng.uniform(0, 4, 5000)
    labels = np.digitize(gamma + 0.5 * rng.standard_t(4, len(gamma)), cuts)
    fitted = CutPoints.fit(np.stack([gamma, *np.ones((3, 5000)) * [[1], [2], [1]]], 1), labels, 5)
    np.testing.assert_allclose([*fitted.cuts, fitted.scale], [*cuts, 0.5], atol=0.06)


@pytest.mark.parametrize(
    ("n", "alpha", "expected"), [(9, 0.1, 0.09), (8, 0.1, 1), (19, 0.1, 0.18), (99, 0.3, 0.7), (0, 0.1, 1)]
)
def test_the_conformal_threshold_has_the_exact_rank(n, alpha, expected):
    assert conformal_threshold(np.arange(n, 0, -1) / 100, alpha) == expected


def test_plain_sets_are_mapies_with_the_prediction_added():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1499)
    x = labels[:, None] + rng.normal(size=(len(labels), 2))
    model = LogisticRegression().fit(x[:500], labels[:500])
    oracle = SplitConformalClassifier(model, 0.9, "lac", prefit=True).conformalize(x[500:1000], labels[500:1000])
    scores = class_scores(model.predict_proba(x), model.predict(x), graded=False)
    ours = scores[1000:] <= conformal_threshold(scores[np.arange(500, 1000), labels[500:1000]], 0.1)
    theirs = oracle.predict_set(x[1000:])[1][..., 0] | np.eye(3, dtype=bool)[model.predict(x[1000:])]
    # MAPIE rounds the same quantile up once more, so it may admit a sliver that we do not.
    assert (ours <= theirs).all() and (ours == theirs).mean() > 0.995


@given(st.lists(st.floats(0.001, 1), min_size=5, max_size=5), st.integers(0, 4), st.floats(0, 1))
def test_a_set_of_grades_is_a_range_around_the_prediction(weights, prediction, threshold):
    scores = class_scores(np.array([weights]) / sum(weights), np.array([prediction]), graded=True)
    members = np.flatnonzero(scores[0] <= threshold)
    assert prediction in members and (np.diff(members) == 1).all()


@pytest.mark.parametrize(("decision", "expected"), [("likeliest", 0), ("median", 1), ("mean", 2)])
def test_each_decision_rule_picks_its_grade(decision, expected):
    assert Promises(decision=decision).predict(KL, np.array([[0.4, 0.15, 0.05, 0.1, 0.3]])) == [expected]


@pytest.mark.parametrize(
    ("wrong", "expected"), [("side", [0, 0, 1, 1, 1]), ("grade", [1, 0, 1, 1, 1]), ("far", [0, 0, 0, 1, 1])]
)
def test_each_meaning_of_wrong_for_a_predicted_grade_of_one(wrong, expected):
    assert Promises(wrong=wrong).errors(KL)[1].tolist() == expected


def test_a_rate_given_in_percent_is_an_error():
    with pytest.raises(DemurError, match="between 0 and 1"):
        Promises(max_error=10)


@pytest.mark.parametrize(("limit", "errors", "cases"), [(0.1, 0, 22), (0.1, 1, 38), (0.05, 0, 45)])
def test_the_smallest_sample_passes_and_one_case_fewer_does_not(limit, errors, cases):
    def passes(n):
        rows = Cases(np.zeros(n), np.arange(n) < errors)
        return certify([Bound(limit, rows, rows)], 0.1) is not None

    assert fewest_cases(limit, 0.1, errors) == cases
    assert passes(cases) and not passes(cases - 1)


def test_the_plain_threshold_is_the_widest_that_meets_the_target():
    assert plain_threshold(Cases(np.arange(6.0), np.array([0, 1, 0, 0, 1, 1])), 0.25) == 3


def test_tied_scores_enter_the_risk_coverage_curve_together():
    for wrong in ([0, 1, 0, 1], [0, 0, 1, 1]):
        coverage, risk = RiskCoverage(np.array([0.1, 0.5, 0.5, 0.9]), np.array(wrong))()
        np.testing.assert_allclose([coverage, risk], [[0.25, 0.75, 1], [0, 1 / 3, 0.5]])
        assert area_under(coverage, risk) == pytest.approx((0 + 1 / 3 + 1 / 3 + 0.5) / 4)


def test_each_patient_gives_one_row_and_any_row_may_be_it():
    patients = np.array(["a", "b", "a", "c", "b"])
    picks = [one_per_patient(patients, seed) for seed in range(20)]
    assert all(sorted(patients[rows]) == ["a", "b", "c"] for rows in picks)
    assert set(np.concatenate(picks)) == set(range(5))


def features(n, seed):
    return np.random.default_rng(seed).normal(size=(n, 30)) * np.linspace(0.2, 3, 30)


@pytest.mark.parametrize(("patients", "most"), [(999, 0.02), (30, 0.12)])
def test_few_familiar_cases_and_all_far_ones_are_called_unfamiliar(patients, most):
    familiarity = OodDetector.fit(features(400, 0), features(patients, 1))
    assert 0 < familiarity.is_outlier(familiarity.model.distance(features(5000, 2))).mean() < most
    assert familiarity.is_outlier(familiarity.model.distance(features(100, 3) + 5)).all()


@pytest.mark.parametrize(
    ("cases", "zoom", "differs"), [(50, 1, False), (50_000, 1.03, False), (50, 1.3, True), (3, 1.3, False)]
)
def test_another_site_needs_a_real_effect_and_not_just_size(cases, zoom, differs):
    familiarity = OodDetector.fit(features(400, 0), features(3000, 1))
    assert familiarity.is_shifted(familiarity.model.distance(zoom * features(cases, 2))) == differs


def test_the_evidential_variances_are_the_mean_of_the_inverse_gamma_and_the_variance_of_the_mean():
    variances = nig_variances(np.array([[1.4, 2.5, 3, 0.5]]))
    assert variances["aleatoric"] == pytest.approx([stats.invgamma.mean(3, scale=0.5)])
    assert variances["epistemic"] == pytest.approx([stats.t.var(6, scale=np.sqrt(0.5 / (2.5 * 3)))])


def test_the_plain_scores_are_one_less_the_maximum_and_scipys_entropy():
    probabilities = np.array([[0.2, 0.7, 0.1], [1, 0, 0]])
    scores = plain_scores(probabilities)
    assert scores["msp"] == pytest.approx([0.3, 0])
    assert scores["entropy"] == pytest.approx(stats.entropy(probabilities, axis=1))


@pytest.mark.parametrize(
    ("place", "target", "expected"), [(39, KL, "other"), (10, KL, "error"), (39, Target("ill"), "error")]
)
def test_another_score_is_chosen_only_for_grades_and_if_it_clearly_beats_the_probability_of_error(
    place, target, expected
):
    # The one error comes tenth of 40. Putting it eleventh lowers the AURC by 7%, and putting it last by 98%.
    scores = {"error": np.arange(40.0), "other": np.where(np.arange(40) == 9, place + 0.5, np.arange(40))}
    assert best_score(Predictions(target, None, None, scores, None), np.arange(40) == 9) == expected

import numpy as np
import pandas as pd
import pytest
from dcurves import dca
from mapie.metrics.classification import classification_coverage_score
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from demur.evaluation.bootstrap import Estimate, bootstrap, share
from demur.evaluation.comparison import mcnemar, paired_differences
from demur.evaluation.metrics import all_metrics, quality_statistic
from demur.evaluation.outcomes import Outcomes
from demur.evaluation.ranking import Ranking
from demur.evaluation.results import tidy
from demur.evaluation.subgroups import to_levels
from demur.evaluation.utility import Costs, cost_curve, decision_curve
from demur.evaluation.verdicts import Verdict
from demur.targets import Target
from demur.uncertainty import Promises
from samples import KL, simulated_table


def outcomes(table, target=KL):
    table = table if "image" in table else table.assign(image=range(len(table)))
    return Outcomes.of(tidy(table.assign(target=target.name)), target, Promises())


def binary(p1, label, **columns):
    return outcomes(pd.DataFrame({"p0": 1 - np.array(p1), "p1": p1, "label": label, **columns}), Target("ill"))


@pytest.mark.parametrize("weighted", [False, True])
def test_grading_metrics_are_scikit_learns(weighted):
    table = simulated_table()
    weights = np.random.default_rng(0).integers(0, 4, len(table)) if weighted else np.ones(len(table))
    p, y, w = table.filter(regex=r"p\d").to_numpy(), table.label, {"sample_weight": weights}
    predicted, risk = p.argmax(1), p[:, 2:].sum(1).round(12)
    expected = {
        "accuracy": sk.accuracy_score(y, predicted, **w),
        "qwk": sk.cohen_kappa_score(y, predicted, weights="quadratic", **w),
        "kappa": sk.cohen_kappa_score(y, predicted, **w),
        "macro_f1": sk.f1_score(y, predicted, average="macro", **w),
        "macro_recall": sk.recall_score(y, predicted, average="macro", **w),
        "auroc": sk.roc_auc_score(y >= 2, risk, **w),
        "auprc": sk.average_precision_score(y >= 2, risk, **w),
        "nll": sk.log_loss(y, p, **w),
        "brier": sk.brier_score_loss(y, p, **w),
        "mse": sk.mean_squared_error(y, p @ np.arange(5), **w),
    }
    ours = quality_statistic(outcomes(table))(weights)
    assert {name: ours[name] for name in expected} == pytest.approx(expected)


def test_binary_metrics_with_ties_are_scikit_learns():
    table = simulated_table(classes=2)
    p, y = table.p1.round(1).to_numpy() * 0.98 + 0.011, table.label.to_numpy()
    observed, stated = calibration_curve(y, p, n_bins=15)
    sizes = np.histogram(p, 15, (0, 1))[0]
    expected = {
        "auroc": sk.roc_auc_score(y, p),
        "auprc": sk.average_precision_score(y, p),
        "brier": sk.brier_score_loss(y, p),
        "sensitivity": sk.recall_score(y, p > 0.5),
        "specificity": sk.recall_score(y, p > 0.5, pos_label=0),
        "ppv": sk.precision_score(y, p > 0.5),
        "npv": sk.precision_score(y, p > 0.5, pos_label=0),
        "ece": np.average(np.abs(observed - stated), weights=sizes[sizes > 0]),
    }
    ours = all_metrics(binary(p, y))
    assert {name: ours[name].value for name in expected} == pytest.approx(expected)


def test_set_coverage_is_mapies():
    table = simulated_table()
    sets = table.filter(regex=r"p\d").to_numpy() > 0.2
    table["set"] = [str(set(np.flatnonzero(members).tolist())) for members in sets]
    expected = classification_coverage_score(table.label, sets[..., None])[0]
    assert all_metrics(outcomes(table))["set_coverage"].value == pytest.approx(expected)


def test_net_benefit_is_that_of_dcurves():
    table, thresholds = simulated_table(classes=2).round(2), np.arange(1, 20) / 20
    expected = dca(data=table[["label", "p1"]], outcome="label", modelnames=["p1"], thresholds=thresholds)
    ours = decision_curve(Ranking(table.p1.to_numpy(), table.label.to_numpy() == 1), np.ones(len(table)), thresholds)
    np.testing.assert_allclose(ours["net_benefit"], expected.query("model == 'p1'").net_benefit, atol=1e-12)
    np.testing.assert_allclose(ours["treat_all"], expected.query("model == 'all'").net_benefit, atol=1e-12)


def test_cost_counts_the_model_the_reviews_and_the_errors_that_remain():
    referred, cost = cost_curve(binary([0.45, 0.7, 0.9, 0.01], [1, 0, 1, 0]), Costs(1, 10, 100, 1000))
    assert referred.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert (4 * cost).tolist() == [1104, 114, 24, 34, 44]


def test_referred_rows_count_and_refused_rows_leave_their_patient_needing_a_reader():
    status = ["accepted", "accepted", "accepted", "referred", "accepted", "refused"]
    ours = all_metrics(
        binary([0.1, 0.2, 0.9, 0.4, 0.9, np.nan], [0, 1, 1, 1, 1, 1], status=status, patient=list("aabbcc"))
    )
    expected = {"accuracy": 0.6, "accepted_share": 0.8, "accepted_error": 0.25, "missed_share": 0.25}
    expected |= {"accepted_healthy_error": 0.5, "accepted_ill_error": 0, "accepted_patient_share": 1 / 3}
    assert {name: ours[name].value for name in expected} == pytest.approx(expected)


def test_an_undefined_metric_is_null_and_never_zero():
    ours = all_metrics(binary([0.1, 0.2], [0, 0], status=["referred"] * 2))
    for name in ("auroc", "auprc", "sensitivity", "ppv", "kappa", "accepted_error"):
        assert ours[name].to_json() == {"value": None, "low": None, "high": None}


def test_copies_of_a_patients_rows_do_not_narrow_an_interval():
    hits, patients = np.arange(200) < 60, np.arange(200).repeat(10)
    exact = stats.binomtest(60, 200).proportion_ci(method="wilson")
    by_weights = bootstrap(lambda weights: {"mean": np.average(hits[patients], weights=weights)}, patients)["mean"]
    for estimate in (by_weights, share(hits[patients], patients >= 0, patients)):
        assert (estimate.low, estimate.high) == pytest.approx(exact, abs=0.01)


def test_one_patient_gives_no_interval():
    ours = all_metrics(binary([0.1, 0.8, 0.6], [0, 1, 0], patient="same"))
    assert np.isnan(ours["nll"].low) and (ours["accuracy"].low, ours["accuracy"].high) == (0, 1)


def test_no_error_in_a_few_cases_is_not_certainty():
    assert share(np.full(10, False), np.full(10, True), np.arange(10)).high == pytest.approx(1 - 0.025**0.1)


@pytest.mark.parametrize(
    ("observed", "at_least", "outcome"),
    [
        ((0.12, 0.09, 0.15), False, "held"),
        ((0.13, 0.11, 0.15), False, "broken"),
        ((0.05, 0.01, 0.09), True, "broken"),
        ((np.nan,) * 3, False, "not tested"),
    ],
)
def test_a_promise_is_broken_only_when_its_whole_interval_is(observed, at_least, outcome):
    assert Verdict("", Estimate(*observed), 0.1, at_least).outcome == outcome


def test_paired_tests_see_a_small_consistent_gain():
    labels = np.ones(300, int)
    worse, better = (binary(np.where(np.arange(300) < right, 0.9, 0.1), labels) for right in (150, 159))
    gain = paired_differences(better, worse)["accuracy"]
    assert gain.estimate.value == pytest.approx(0.03) and gain.estimate.low > 0 and gain.p_value < 0.01
    assert mcnemar(better, worse) == pytest.approx(2 * 0.5**9)
    assert paired_differences(worse, worse)["accuracy"].p_value == 1


def test_numbers_become_quartiles():
    levels = to_levels(pd.Series([*map(str, range(8, 16)), ""]))
    assert list(levels.categories) == ["8 to 9", "10 to 11", "12 to 13", "14 to 15", "unknown"]

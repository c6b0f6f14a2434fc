import numpy as np
import pandas as pd
import pytest
from dcurves import dca
from mapie.metrics.classification import classification_coverage_score
from scipy import stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from demur.evaluation.comparison import mcnemar, paired_differences
from demur.evaluation.intervals import bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import Ranking, all_metrics, likeliest_finding, quality_statistic, selection_statistic
from demur.evaluation.referral import (
    Costs,
    by_rater_agreement,
    compare_scores,
    cost_curve,
    coverage_sweep,
    decision_curve,
    risk_sweep,
)
from demur.evaluation.subgroups import to_levels
from demur.report.names import metric_name
from demur.results.table import tidy
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import AcceptanceRule, CoveragePoint, RiskPoint, TargetCalibration
from demur.uncertainty.predictions import LogitScaling
from samples import KL, simulated_table


def labelled(table, target=KL):
    table = table if "image" in table else table.assign(image=range(len(table)))
    return LabelledRows.of(tidy(table.assign(target=target.name)), target, Promises())


def binary(p1, label, **columns):
    return labelled(pd.DataFrame({"p0": 1 - np.array(p1), "p1": p1, "label": label, **columns}), Target("ill"))


@pytest.mark.parametrize("weighted", [False, True])
def test_grading_metrics_are_scikit_learns(weighted):
    table = simulated_table()
    weights = np.random.default_rng(0).integers(0, 4, len(table)) if weighted else np.ones(len(table))
    p, y, w = table.filter(regex=r"p\d").to_numpy(), table.label, {"sample_weight": weights}
    predicted, p_ill = p.argmax(1), p[:, 2:].sum(1).round(12)
    expected = {
        "accuracy": sk.accuracy_score(y, predicted, **w),
        "qwk": sk.cohen_kappa_score(y, predicted, weights="quadratic", **w),
        "kappa": sk.cohen_kappa_score(y, predicted, **w),
        "macro_f1": sk.f1_score(y, predicted, average="macro", **w),
        "macro_recall": sk.recall_score(y, predicted, average="macro", **w),
        "auroc": sk.roc_auc_score(y >= 2, p_ill, **w),
        "auprc": sk.average_precision_score(y >= 2, p_ill, **w),
        "nll": sk.log_loss(y, p, **w),
        "brier": sk.brier_score_loss(y, p, **w),
        "mse": sk.mean_squared_error(y, p @ np.arange(5), **w),
    }
    ours = quality_statistic(labelled(table))(weights)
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
    assert all_metrics(labelled(table))["set_coverage"].value == pytest.approx(expected)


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
    assert (by_weights.low, by_weights.high) == pytest.approx(exact, abs=0.01)


def test_one_patient_gives_no_interval():
    ours = all_metrics(binary([0.1, 0.8, 0.6], [0, 1, 0], patient="same"))
    assert np.isnan(ours["nll"].low) and (ours["accuracy"].low, ours["accuracy"].high) == (0, 1)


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


def test_for_grades_ece_is_of_the_probability_of_oa_and_mse_of_the_severity():
    table = simulated_table().assign(severity=np.linspace(0, 4, 400))
    p_ill = (table.p2 + table.p3 + table.p4).clip(upper=1)
    observed, stated = calibration_curve(table.label >= 2, p_ill, n_bins=15)
    ours = quality_statistic(labelled(table))(np.ones(400))
    assert ours["ece"] == pytest.approx(np.average(abs(observed - stated), weights=np.histogram(p_ill, 15, (0, 1))[0]))
    assert ours["mse"] == pytest.approx(sk.mean_squared_error(table.label, table.severity))


def test_risk_at_90_coverage_and_coverage_at_5_risk_count_the_surest_cases():
    wrong = np.isin(np.arange(1, 41), [10, 26, 33, 39])  # by rank: 1 in the first 25 is 4%, and 2 in 32 is 6.25%
    ours = selection_statistic(binary(np.linspace(0.01, 0.4, 40), 1 * wrong))(np.ones(40))
    assert (ours["risk_at_90_coverage"], ours["coverage_at_5_risk"]) == pytest.approx((3 / 36, 25 / 40))


def test_the_roc_and_precision_recall_curves_are_scikit_learns():
    table, grid = simulated_table(classes=2), np.linspace(0.013, 0.993, 50)
    p_ill, ill = table.p1.round(2).to_numpy(), table.label.to_numpy() == 1
    ours = Ranking(p_ill, ill).curves(np.ones(400), grid)
    np.testing.assert_allclose(ours["roc"], np.interp(grid, *sk.roc_curve(ill, p_ill)[:2]))
    precision, recall, _ = sk.precision_recall_curve(ill, p_ill)
    np.testing.assert_allclose(ours["precision"], [precision[recall >= wanted][-1] for wanted in grid])


def test_the_decision_and_impact_curves_count_those_at_or_above_each_threshold():
    ranking = Ranking(np.array([0.1, 0.2, 0.2, 0.6, 0.9]), np.array([False, True, False, False, True]))
    ours = decision_curve(ranking, np.ones(5), np.array([0.2, 0.5, 0.95]))
    assert 5 * ours["flagged"] == pytest.approx([4, 2, 0]) and 5 * ours["flagged_ill"] == pytest.approx([2, 1, 0])
    assert 5 * ours["net_benefit"] == pytest.approx([2 - 2 / 4, 1 - 1, 0])


SIX = {"p1": [0.02, 0.04, 0.25, 0.45, 0.65, 0.97], "label": [0, 0, 1, 0, 0, 1]}


def fitted_with(**sweeps):
    return TargetCalibration(Target("ill"), LogitScaling(1, [0, 0]), "error", [1, 1], [], 6, **sweeps)


def test_each_policy_of_the_risk_sweep_is_scored_on_the_rows_that_it_accepts():
    sets = ["{0}", "{0}", "{0}", "{0, 1}", "{0, 1}", "{1}"]
    certified = [AcceptanceRule(0, [0], 0.3), AcceptanceRule(1, [1], None)]
    point = RiskPoint(0.1, certified, [AcceptanceRule(None, [0, 1], 0.05)])
    policies = risk_sweep(binary(**SIX, set=sets, familiar=[0, 1, 1, 1, 1, 1]), fitted_with(risk_sweep=[point]))
    expected = {
        "certified": (2 / 6, 1 / 2, np.nan, 1 / 2),
        "plain threshold": (2 / 6, 0, 1, 1),
        "accept everything": (1, 2 / 6, 1 / 2, 3 / 4),
        "accept one-class sets": (4 / 6, 1 / 4, 1, 2 / 3),
    }
    assert [(p.name, p.verdict) for p in policies] == list(
        zip(expected, ["undecided", "undecided", "", ""], strict=True)
    )
    observed = [[e.value for e in (p.accepted, p.error, p.ppv, p.npv)] for p in policies]
    np.testing.assert_allclose(observed, list(expected.values()))


def test_the_coverage_sweep_counts_raw_sets_by_their_mass_and_conformal_ones_by_each_classs_threshold():
    points = [CoveragePoint(0.8, [0.5, 0.7]), CoveragePoint(0.9, [0.7, 0.7]), CoveragePoint(0.95, [0.7, 0.8])]
    swept = coverage_sweep(binary(**SIX), fitted_with(coverage_sweep=points))
    assert [6 * swept["raw"][level].value for level in (0.6, 0.7, 0.8)] == pytest.approx([4, 5, 6])
    assert [6 * each.value for each in swept["conformal"].values()] == pytest.approx([4, 5, 6])


def test_scores_are_compared_by_aurc_and_by_mann_whitney_on_one_image_a_patient():
    rng = np.random.default_rng(0)
    uncertainty = rng.uniform(0, 0.5, 40)
    wrong, noise = rng.random(40) < uncertainty, rng.random(40)
    twice = binary(uncertainty.repeat(2), 1 * wrong.repeat(2), u_noise=noise.repeat(2), patient=np.arange(40).repeat(2))
    ours = compare_scores(twice, twice.wrong)["noise"]
    area, of_msp = ((wrong[score.argsort()].cumsum() / np.arange(1, 41)).mean() for score in (noise, uncertainty))
    assert (ours.aurc.value, ours.against_msp.value) == pytest.approx((area, area - of_msp))
    assert ours.p_value == pytest.approx(stats.mannwhitneyu(noise[wrong], noise[~wrong]).pvalue)


def test_raters_who_differ_are_told_from_those_who_agree_by_welchs_test():
    uncertainty = [0.1, 0.15, 0.05, 0.3, 0.45, 0.2, 0.4]
    raters = {"ill_rater1": list("0010111"), "ill_rater2": [*"001101", ""], "ill_rater3": [*"0", "", *"1110", ""]}
    agreed, disputed, p_value = by_rater_agreement(binary(uncertainty, [0] * 7, **raters))
    assert (agreed.tolist(), disputed.tolist()) == (uncertainty[:3], uncertainty[3:6])
    assert p_value == pytest.approx(stats.ttest_ind(uncertainty[:3], uncertainty[3:6], equal_var=False).pvalue)


def findings(p_ill, present):
    """An `LabelledRows` for each column, each with its rows in another order."""
    tables = [
        pd.DataFrame({"image": range(len(p1)), "p0": 1 - p1, "p1": p1, "label": label}).sample(frac=1, random_state=k)
        for k, (p1, label) in enumerate(zip(p_ill.T, present.T, strict=True))
    ]
    return [labelled(table, Target(name)) for table, name in zip(tables, "abc", strict=True)]


def test_the_likeliest_findings_accuracy_precision_recall_and_f1_are_scikit_learns():
    rng = np.random.default_rng(0)
    true = rng.integers(3, size=60)
    p_ill = 0.5 * rng.random((60, 3)) + 0.2 * np.eye(3)[true]
    ours = likeliest_finding(findings(p_ill, np.eye(3, dtype=int)[true]))
    by_finding = np.transpose(sk.precision_recall_fscore_support(true, p_ill.argmax(1))[:3])
    for name, expected in zip("abc", by_finding, strict=True):
        assert all(map(metric_name, ours[name]))
        assert [e.value for e in ours[name].values()] == pytest.approx(
            [sk.accuracy_score(true, p_ill.argmax(1)), *expected]
        )


@pytest.mark.parametrize("last", [[0, 0, 0], [1, 1, 0], [1, np.nan, 0]])
def test_there_is_no_likeliest_finding_unless_every_image_has_exactly_one(last):
    assert likeliest_finding(findings(np.full((4, 3), 0.3), np.vstack([np.eye(3), last]))) == {}


def test_the_calibration_line_and_the_likelihood_ratios_match_their_references():
    from scipy import optimize, special
    from scipy.stats.contingency import relative_risk
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 400)
    ill = rng.random(400) < special.expit(0.5 * logits - 1)
    table = pd.DataFrame({"p0": special.expit(-logits), "p1": special.expit(logits), "label": 1 * ill, "target": "x"})
    metrics = all_metrics(LabelledRows.of(table.assign(image=table.index.astype(str)), Target("x"), Promises()))
    slope = LogisticRegression(C=1e9, tol=1e-9).fit(logits[:, None], ill).coef_[0, 0]
    intercept = optimize.brentq(lambda shift: (special.expit(logits + shift) - ill).sum(), -5, 5)
    assert (metrics["calibration_slope"].value, metrics["calibration_intercept"].value) == pytest.approx(
        (slope, intercept), abs=1e-4
    )
    assert metrics["calibration_slope"].low < 0.5 < metrics["calibration_slope"].high < 1
    for name, answer in (("positive", logits > 0), ("negative", logits <= 0)):
        reference = relative_risk(answer[ill].sum(), ill.sum(), answer[~ill].sum(), (~ill).sum())
        found = metrics[f"{name}_likelihood_ratio"]
        assert (found.value, found.low, found.high) == pytest.approx(
            (reference.relative_risk, *reference.confidence_interval())
        )

"""From a results table to verdicts, a decision and its sentence. Each table is built from the counts that matter."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from demur.evaluation.assessment import assess
from demur.evaluation.subgroups import group_metrics, subgroups
from demur.report.conclusion import caveats, conclude, recommendation, uses
from demur.report.evaluation import write_report
from demur.report.first_page import first_page, write_first_page
from demur.results.context import Context
from demur.results.table import tidy
from demur.targets import Target
from demur.uncertainty import Plan, Promises
from demur.uncertainty.calibration import AcceptanceRule, Calibration, ClearRule, TargetCalibration
from demur.uncertainty.predictions import LogitScaling
from demur.uncertainty.target_fitting import open_rules
from demur.workflows.reporting import closing_lines
from samples import KL

DR, AMD = Target("dr"), Target("amd")


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """No verdict rests on the bootstrap, which is most of an assessment's time."""
    monkeypatch.setattr("demur.evaluation.assessment.all_metrics", group_metrics)


def rows(number, label, prediction, status="accepted", target=DR, **columns):
    """Rows that are all alike. With no `prediction` they are ungradable."""
    answer = {}
    if prediction is not None:
        probabilities = np.where(np.arange(target.classes) == prediction, 0.96, 0.04 / (target.classes - 1))
        answer = {f"p{k}": p for k, p in enumerate(probabilities)}
    given = {"target": target.name, "status": status, "reason": "", "label": label, "prediction": prediction}
    return pd.DataFrame({"instance": 0, **given, **answer, **columns}, index=range(number))


def table_of(*parts):
    table = pd.concat(parts, ignore_index=True)
    return tidy(table.assign(image=table.groupby("target").cumcount().astype(str)))


def context_of(*targets, rules=None, clear=None, promises=None, set_sizes=None, **fields):
    fitted = [
        TargetCalibration(
            target,
            LogitScaling(1, [0] * target.classes),
            "error",
            [1.0] * target.classes,
            rules or [replace(rule, threshold=0.5) for rule in open_rules(target)],
            patients=500,
            set_sizes=set_sizes or [500] * target.classes,
        )
        for target in targets
    ]
    clear = clear or ClearRule([target.name for target in targets], by_answers=True)
    return Context("model 1", Calibration(promises or Promises(), fitted, weights="w", clear=clear), **fields)


def assessed(table, *targets, **settings):
    targets = targets or (DR,)
    return assess(table, targets, context_of(*targets, **settings))


def verdicts(assessment):
    return {check.metric.removesuffix("_by_patient"): check.verdict for check in assessment.checks}


FLAWLESS = rows(100, 0, 0), rows(100, 1, 1)
ONE_RULE = [AcceptanceRule(None, [0, 1, 2, 3, 4], 0.5)]


def test_five_wrong_in_21_is_undecided_and_says_how_many_more_images_would_decide():
    assessment = assessed(table_of(rows(100, 0, 0), rows(16, 1, 1), rows(5, 0, 1), rows(79, 1, 1, "referred")))
    conclusion = conclude(assessment)
    assert assessment.decision == "undecided" and '5 of 21 accepted "ill" answers were wrong' in conclusion.sentence
    # The exact interval at that rate first clears 10% with 29 answers, which takes 38% more than these 200 images.
    (check,) = (check for check in assessment.checks if check.verdict == "undecided")
    assert 60 <= check.more_images <= 90 and f"about {check.more_images} more images" in conclusion.next_step


def test_a_grader_that_grades_too_high_is_not_supported_and_is_told_to_adapt():
    table = table_of(rows(153, 1, 2, target=KL), rows(200, 3, 3, target=KL), rows(50, 0, 0, target=KL))
    conclusion = conclude(assessed(table, KL, rules=ONE_RULE, bundle="knee_kl", data="my knees"))
    assert (
        conclusion.sentence == "Not supported here: 153 of 403 accepted answers were wrong, against a promise of 10%."
    )
    assert "grades too high" in conclusion.why
    assert conclusion.command == "demur calibrate knee_kl --data 'my knees' --out local --adapt"


def test_each_promise_is_judged_by_its_own_rate_and_limit():
    table = table_of(rows(900, 0, 0), rows(20, 1, 0), rows(280, 1, 1), rows(40, 0, 1))
    assessment = assessed(table, promises=Promises(max_error=0.05, max_missed=0.15))
    observed = {check.metric: (check.observed.value, check.limit, check.verdict) for check in assessment.checks}
    assert observed == {
        "accepted_healthy_error_by_patient": (pytest.approx(20 / 920), 0.05, "met"),
        "missed_share_by_patient": (pytest.approx(20 / 300), 0.15, "met"),
        "accepted_ill_error_by_patient": (pytest.approx(40 / 320), 0.05, "broken"),
    }


CALLS_EVERYONE_HEALTHY = rows(950, 0, 0, target=KL), rows(50, 3, 0, target=KL)


def test_a_grader_that_calls_everyone_healthy_breaks_the_bound_on_missed_disease():
    assessment = assessed(table_of(*CALLS_EVERYONE_HEALTHY), KL)
    assert verdicts(assessment) == {
        "accepted_healthy_error": "met",
        "missed_share": "broken",
        "accepted_ill_error": "undecided",
    }
    assert conclude(assessment).sentence.startswith("Not supported here: 50 of 50 ill cases were accepted as healthy")


def test_a_calibration_with_one_rule_for_all_grades_is_held_to_the_bound_on_missed_disease_too():
    assessment = assessed(table_of(*CALLS_EVERYONE_HEALTHY), KL, rules=ONE_RULE)
    assert verdicts(assessment) == {"accepted_error": "met", "missed_share": "broken"}
    assert assessment.decision == "not supported"


def test_a_void_study_is_scored_by_what_the_thresholds_would_have_done():
    table = table_of(rows(35, 1, 1), rows(14, 1, 0), rows(51, 0, 0)).assign(validated="void", outcome="unsure")
    assert assessed(table).outcomes[""].ill_clear.hits == 14


def test_a_cleared_study_that_its_reader_found_ungradable_is_an_error():
    table = table_of(*FLAWLESS, rows(30, None, 0, audit_ungradable="1"))
    error = assessed(table).outcomes[""].clear_error
    assert (error.hits, error.cases) == (30, 130)


def test_a_few_patients_with_many_hard_images_do_not_break_a_promise_about_patients():
    easy = [rows(450, k, k, patient=[f"{k}-{n}" for n in range(450)]) for k in (0, 1)]
    hard = rows(400, np.arange(400) % 2, 1, patient=[f"hard-{n // 8}" for n in range(400)])
    assessment = assessed(table_of(*easy, hard))
    metrics = assessment.evidence[0].metrics
    assert metrics["accepted_ill_error"].value == pytest.approx(200 / 850) and metrics["accepted_ill_error"].low > 0.1
    assert metrics["accepted_ill_error_by_patient"].value == pytest.approx(25 / 500)
    assert assessment.decision == "supported" and "200 of 850" in conclude(assessment).why


def test_an_ungradable_image_counts_as_neither_accepted_nor_missed():
    table = table_of(
        rows(2, 1, 0), rows(4, 1, 1), rows(4, 1, None, "referred"), rows(5, 0, 0), rows(5, 0, None, "referred")
    )
    assessment = assessed(table)
    expected = {"accuracy": 9 / 11, "accepted_share": 11 / 20, "missed_share": 0.2, "ungradable_share": 9 / 20}
    expected |= {"operating_sensitivity": 0.8, "operating_specificity": 0.5}
    assert {key: assessment.evidence[0].metrics[key].value for key in expected} == pytest.approx(expected)
    outcomes = assessment.outcomes[""]
    assert (outcomes.ill_clear.value, outcomes.healthy_clear.value) == pytest.approx((0.2, 0.5))


def test_referring_everything_is_not_supported_by_default():
    table = table_of(rows(100, 0, 0, "referred"), rows(100, 1, 1, "referred"))
    assessment = assessed(table, rules=open_rules(DR))
    assert not assessment.checks and assessment.decision == "undecided"
    assert "saves no reading" in conclude(assessment).sentence


def test_a_side_that_accepts_nothing_makes_no_promise():
    healthy_only = [AcceptanceRule(0, [0], 0.5), AcceptanceRule(1, [1], None)]
    assessment = assessed(table_of(rows(100, 0, 0), rows(100, 1, 1, "referred")), rules=healthy_only)
    assert verdicts(assessment) == {"accepted_healthy_error": "met", "missed_share": "met"}
    assert assessment.decision == "supported"


def test_sets_that_are_too_narrow_leave_the_decision_undecided():
    table = table_of(rows(100, 0, 0, set="{0}"), rows(60, 1, 1, set="{1}"), rows(40, 1, 0, "referred", set="{0}"))
    assessment = assessed(table)
    assert verdicts(assessment)["set_coverage_1"] == "broken" and assessment.decision == "undecided"
    assert "60 of 100 lists of plausible answers held the true one" in conclude(assessment).sentence


def test_a_rare_class_is_judged_by_its_own_few_patients():
    """About 25 of the 500 set its threshold, for which 80% is within the band. For all 500 it would not be."""
    ill = rows(80, 1, 1, set="{1}"), rows(20, 1, 0, "referred", set="{0}")
    assert (
        verdicts(assessed(table_of(rows(1900, 0, 0, set="{0}"), *ill), set_sizes=[475, 25]))["set_coverage_1"]
        == "undecided"
    )


def test_met_promises_do_not_support_a_model_on_images_that_it_has_seen_or_for_a_target_without_labels():
    assert assessed(table_of(*FLAWLESS)).decision == "supported"
    assert assessed(table_of(*FLAWLESS), seen=3).decision == "undecided"
    partly = assessed(table_of(*FLAWLESS, rows(200, None, 0, target=AMD)), DR, AMD)
    assert partly.decision == "undecided" and "no case has a label for amd" in conclude(partly).sentence


@pytest.mark.parametrize("covers", [["amd"], ["dr", "amd"]])
def test_with_labels_for_one_disease_the_cleared_are_counted_and_their_promise_is_said_to_be_unchecked(covers):
    dr = rows(57, 0, 0, "referred"), rows(2, 1, 0, "referred"), rows(41, 1, 1)
    table = table_of(*dr, rows(100, None, 0, "referred", AMD))
    assessment = assessed(table, DR, AMD, clear=ClearRule(covers, 1, threshold=0.2))
    assert conclude(assessment).sentence == (
        "Undecided: 59 of 100 patients were clear, and the promise for those was not checked, since no case has a "
        "label for amd."
    )
    assert not [check for check in assessment.checks if not check.target]
    assert [use.answer for use in uses(assessment)] == ["not yet", "not checked"]
    assert "2 of 43 patients who have it were cleared" in uses(assessment)[0].why


def test_the_recommendation_names_the_diseases_that_the_model_may_and_may_not_be_used_for():
    good, poor = [rows(100, k, k, target=AMD) for k in (0, 1)], [rows(100, k, 1, target=AMD) for k in (0, 0)]
    both, one = (assessed(table_of(*FLAWLESS, *amd).assign(validated="here"), DR, AMD) for amd in (good, poor))
    assert recommendation(both) == "Yes: this model can be used here for dr and amd."
    assert recommendation(one) == "No: do not rely on this model here for amd."
    assert recommendation(assessed(table_of(*FLAWLESS).assign(validated="elsewhere"))).startswith("Not yet")


def test_the_first_page_has_no_jargon(tmp_path):
    table = table_of(rows(100, 0, 0, set="{0}"), rows(60, 1, 1, set="{1}"), rows(40, 1, 0, "referred", set="{0}"))
    context = context_of(DR)
    context = replace(context, calibration=replace(context.calibration, plan=Plan(rows="cross_fitted")))
    write_first_page(tmp_path / "page.html", assess(table.assign(validated="void"), [DR], context))
    assert not re.findall(r"(?i)\b(?:void|cross-fitted|sets)\b", (tmp_path / "page.html").read_text())


@pytest.mark.usefixtures("unrendered")
def test_the_terminal_gives_the_first_pages_figures_also_where_patients_have_several_images(tmp_path):
    hard = rows(40, np.arange(40) % 2, 1, patient=[f"hard-{n // 8}" for n in range(40)])
    easy = rows(60, 0, 0, np.where(np.arange(60) < 45, "accepted", "referred"), patient=list(map(str, range(60))))
    lines = closing_lines(write_report(table_of(easy, hard), [DR], context_of(DR), tmp_path), tmp_path)
    page = (tmp_path / "report.html").read_text().partition("The figures in full")[0]
    printed = [
        re.search(r"  ([\d.]+%?) ", line)[1] for line in lines if re.match("dr +(Acce|Wrong|Sens|Spec|AUROC)", line)
    ]
    assert len(printed) == 5 and f"{50 / 65:.1%}" in printed and all(f"<td>{figure} (" in page for figure in printed)


def test_outcomes_are_scored_by_study_for_the_healthy_the_ill_and_each_disease():
    """Each patient has two eyes. Of the 40 with AMD in one, the model sees it in 10; all 360 with DR are found."""
    patients = np.arange(2000) // 2
    dr = rows(720, 1, 1), rows(1200, 0, 0, "referred"), rows(80, 0, None, "referred")
    amd = [rows(720, 0, 0, target=AMD), *[rows(1, 1, 1, target=AMD), rows(1, 0, 0, target=AMD)] * 10]
    amd += [rows(60, np.arange(60) % 2, 0, "referred", AMD), rows(1120, 0, 0, "referred", AMD)]
    table = table_of(*dr, *amd, rows(80, 0, None, "referred", AMD)).assign(patient=np.tile(patients, 2).astype(str))
    assessment = assessed(table, DR, AMD, clear=ClearRule(["dr", "amd"], 2, threshold=0.2))
    rates = assessment.outcomes[""]
    shares = rates.healthy_clear, rates.ill_clear, rates.by_target["dr"], rates.by_target["amd"], rates.clear_error
    assert [(each.hits, each.cases) for each in shares] == [(560, 600), (30, 400), (0, 360), (30, 40), (30, 590)]
    assert {check.metric: check.verdict for check in assessment.checks if not check.target} == {
        "clear_error": "met",
        "ill_clear_share": "undecided",
    }
    assert any("patients with amd are cleared" in caveat for caveat in caveats(assessment))


@pytest.mark.parametrize(
    ("validated", "wrong", "trusted"),
    [("here", 0, True), ("here", 50, False), ("elsewhere", 0, False), ("void", 0, False)],
)
def test_green_and_no_reader_are_shown_only_where_validated_here_and_unbroken(tmp_path, validated, wrong, trusted):
    assessment = assessed(table_of(*FLAWLESS, rows(wrong, 0, 1)).assign(validated=validated))
    write_first_page(tmp_path / "page.html", assessment)
    page = (tmp_path / "page.html").read_text()
    assert ("no reader" in page, "#009e73" in page) == (trusted, trusted)
    assert assessment.context.calibration.identifier in page


def test_the_first_page_gives_acceptance_and_error_by_grade_device_age_and_sex():
    old, new = {"device": "Old", "sex": "F", "age": "70"}, {"device": "New", "sex": "M", "age": ""}
    table = table_of(
        rows(30, 0, 0, **new), rows(10, 0, 1, **old), rows(20, 1, 1, **old), rows(10, 1, None, "referred", **old)
    )
    by_group = {
        row[0]: (row[1], row[2].split()[0], row[3]) for row in first_page(assessed(table)).sections[-1].tables[0].rows
    }
    assert by_group["Truth: present"] == ("30", "66.7%", "0 of 20")
    assert by_group["Device: Old"] == by_group["Sex: F"] == by_group["Age: 70"] == ("40", "75.0%", "10 of 30")
    assert by_group["Device: New"] == by_group["Age: unknown"] == ("30", "100.0%", "0 of 30")


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_a_site_that_breaks_a_promise_is_not_hidden_by_pooling(tmp_path):
    large = rows(100, 0, 0, site="large"), rows(900, 1, 1, site="large")
    table = table_of(*large, rows(20, 0, 1, site="small"), rows(20, 1, 1, site="small"))
    metrics = write_report(table, [DR], context_of(DR), tmp_path)
    assert metrics["dr"]["accepted_ill_error"].high < 0.1
    assert metrics["dr"]["site/small/accepted_ill_error"].value == 0.5

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["format_version"], summary["decision"]) == (1, "not supported")
    assert "at small, 20 of 40" in summary["sentence"]
    assert [point["site"] for point in summary["operating_points"]] == ["large", "small"]
    lines = closing_lines(metrics, tmp_path)
    assert summary["sentence"] in lines[-4:]
    assert all("large: " in line or "small: " in line for line in lines if line.startswith("dr "))


def test_a_device_whose_images_are_all_ungradable_is_a_subgroup_with_none_accepted():
    table = table_of(rows(5, 0, 0, set="{0}", device="Good"), rows(5, 1, None, "referred", device="Bad"))
    bad, good = subgroups(assessed(table).evidence[0].labelled)
    assert (bad.level, bad.size, bad.metrics["accepted_share"].value) == ("Bad", 5, 0)
    assert np.isnan(bad.metrics["accuracy"].value) and good.metrics["accepted_share"].value == 1

import math

import numpy as np
import pandas as pd
import pytest

from demur.evaluation.monitoring import drift_of, watches_of
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.monitor import Cusum, is_shown_within

DISEASE = Target("disease")


def audits_to_alarm(cusum, faults):
    """For each row of faults, the number of audits up to its first alarm; its length if there is none."""
    reached = cusum.sums(faults) >= cusum.threshold
    return np.where(reached.any(1), reached.argmax(1) + 1, faults.shape[1]), reached.any(1)


def screened(patients, missed, audit_share, rng):
    """A fifth are ill, of whom a share is accepted as healthy. All the referred are read, and some of the accepted."""
    ill = rng.random(patients) < 0.2
    accepted = np.where(ill, rng.random(patients) < missed, rng.random(patients) < 0.9)
    label = pd.Series(ill.astype(int), dtype="Int64").where(~accepted | (rng.random(patients) < audit_share))
    status = np.where(accepted, "accepted", "referred")
    return pd.DataFrame({"target": "disease", "status": status, "prediction": 0, "label": label})


def test_the_sum_follows_pages_recursion():
    faults, expected = np.random.default_rng(0).random(300) < 0.15, [0.0]
    for fault in faults:
        expected.append(max(0, expected[-1] + math.log(0.25 / 0.1 if fault else 0.75 / 0.9)))
    assert Cusum(0.1).sums(faults) == pytest.approx(expected[1:])
    assert Cusum(0.1).threshold == pytest.approx(5.3, abs=0.005)


def test_a_rise_to_35_percent_is_caught_within_a_median_of_30_audits_even_after_good_months():
    rng = np.random.default_rng(0)
    faults = np.hstack([rng.random((1000, 1000)) < 0.03, rng.random((1000, 200)) < 0.35])
    assert 15 < np.median(audits_to_alarm(Cusum(0.1), faults)[0] - 1000) <= 30


@pytest.mark.parametrize("limit", [0.01, 0.05, 0.1, 0.2, 0.4])
def test_false_alarms_at_the_limit_come_at_most_once_in_2000_audits(limit):
    audits, alarmed = audits_to_alarm(Cusum(limit), np.random.default_rng(0).random((400, 4000)) < limit)
    assert 3000 < audits.sum() / alarmed.sum() < 7000


def test_a_device_at_the_limit_is_cleared_in_under_a_tenth_of_cases():
    faults = np.random.default_rng(0).random((1000, 500)) < 0.1
    assert 0.03 < np.mean([is_shown_within(0.1, each, delta=0.1) for each in faults]) <= 0.1


def test_missed_disease_is_weighted_by_the_chance_of_an_audit():
    """Unweighted, 40% missed would look like 6%, since every referred patient is read but only one accepted in ten."""
    rng = np.random.default_rng(0)

    def alarms(missed):
        tables = (screened(5000, missed, 0.1, rng) for _ in range(15))
        return sum(watches_of(t, [DISEASE], Promises())[-1].alarm_row is not None for t in tables)

    assert alarms(0.1) <= 1 and alarms(0.4) >= 14


def test_several_views_of_one_study_are_one_audit():
    rows = {"target": "disease", "status": "accepted", "prediction": 0, "label": 1}
    table = pd.DataFrame(rows | {"study": np.repeat(list("abcdefg"), 3)})
    assert watches_of(table, [DISEASE], Promises())[0].alarm_row == 18
    assert watches_of(table.drop(columns="study"), [DISEASE], Promises())[0].alarm_row == 6


def test_only_the_device_whose_images_moved_is_warned_of():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"image": np.arange(600).astype(str), "device": ["A", "B"] * 300, "status": "accepted"})
    table = table.assign(p0=0.9, p1=0.1, u_distance=rng.normal(10, 1, 600))
    assert drift_of(table) == []
    table.loc[(table.index >= 500) & (table.device == "B"), "u_distance"] += 1.5
    assert [(drift.device, "distance" in drift.measure) for drift in drift_of(table)] == [("B", True)]


def test_false_findings_raise_an_alarm_though_they_are_few_among_the_accepted():
    """Findings are a tenth of the accepted answers, and half of them are false."""
    rng, pooled, by_side = np.random.default_rng(0), 0, 0
    for _ in range(20):
        called_ill = rng.random(1000) < 0.1
        label = np.where(called_ill, rng.random(1000) < 0.5, rng.random(1000) < 0.005).astype(int)
        table = pd.DataFrame({"target": "disease", "status": "accepted", "prediction": 1 * called_ill, "label": label})
        alarms = {(each.kind, each.side): each.alarm_row for each in watches_of(table, [DISEASE], Promises())}
        pooled, by_side = pooled + bool(alarms["error", ""]), by_side + bool(alarms["error", "ill"])
    assert pooled <= 2 and by_side == 20


def test_an_accepted_answer_that_its_reader_found_ungradable_is_a_fault_and_no_missed_disease():
    rows = {"target": "disease", "status": "accepted", "prediction": 0, "audit_ungradable": 1}
    table = pd.DataFrame(rows | {"label": pd.array([None] * 6, "Int64")})
    assert [each.alarm_row for each in watches_of(table, [DISEASE], Promises())] == [6, 6, None, None]

import json

import numpy as np
import pandas as pd
import pytest

from samples import STORED, run_cli

pytestmark = pytest.mark.usefixtures("unrendered")


def answers(wrong, **columns):
    """Accepted answers of another model, with a label where `wrong` is not None."""
    prediction = np.arange(len(wrong)) % 2
    label = [None if fault is None else said ^ fault for said, fault in zip(prediction, wrong, strict=True)]
    probabilities = {"p0": 0.9 - 0.8 * prediction, "p1": 0.1 + 0.8 * prediction}
    return pd.DataFrame({"status": "accepted", "prediction": prediction, **probabilities, "label": label, **columns})


def monitored(tmp_path, *tables, options=()):
    paths = [tmp_path / f"{number}.csv" for number in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        table.to_csv(path, index=False)
    status = run_cli("monitor", *paths, "--out", tmp_path / "out", "--overwrite", *options)
    return status, json.loads((tmp_path / "out/monitor.json").read_text()) if status < 2 else None


def test_the_alarm_row_counts_every_row_of_every_table(tmp_path):
    """Six wrong audits in a row raise it. Referred and unlabelled rows are no audits."""
    later = answers([1, None] * 8).assign(status=["referred"] + ["accepted"] * 15)
    status, found = monitored(tmp_path, answers([0] * 40), later)
    assert (status, found["alarm_row"], found["watches"][0]["rise_row"]) == (1, 40 + 13, 40 + 3)
    assert "Alarm at row 53" in (tmp_path / "out/monitor.html").read_text()
    assert monitored(tmp_path, answers([0] * 40), later, options=["--max-error", 0.5, "--max-missed", 0.5])[0] == 0


def test_tallies_go_by_day_and_by_device(tmp_path):
    table = answers(
        [1, 0, 0, None] * 30,
        device=["A", "A", "B", "B"] * 30,
        date=np.repeat(["2025-01-01", "2025-01-02", "2025-01-04"], 40),
    )
    found = monitored(tmp_path, table, options=["--max-error", 0.6, "--max-missed", 0.6])[1]
    assert found["alarm_row"] is None and found["period"] == "day"
    assert {day: tally["volume"] for day, tally in found["periods"].items()} == dict.fromkeys(table.date, 40)
    a, b = found["devices"].values()
    assert (a["error"]["value"], a["saved"], b["error"]["value"], b["saved"]) == (0.5, 0, 0, 0.5)
    assert b["error"]["high"] == pytest.approx(1 - 0.025 ** (1 / 30))

    stored = json.loads((STORED / "monitor_1/monitor.json").read_text())
    assert set(stored) <= set(found) and set(stored["watches"][0]) <= set(found["watches"][0])


def test_grades_are_wrong_only_across_the_disease_line_unless_told(tmp_path):
    table = pd.DataFrame(
        {"status": ["accepted"] * 10, "prediction": 3, "label": 4, "p0": 0, "p1": 0, "p2": 0, "p3": 1, "p4": 0}
    )
    assert monitored(tmp_path, table)[0] == 0
    assert monitored(tmp_path, table, options=["--wrong", "grade"])[1]["alarm_row"] == 6


def test_a_table_with_no_audit_says_that_it_can_raise_no_alarm(tmp_path, capsys):
    status, found = monitored(tmp_path, answers([None] * 5).drop(columns="label"))
    assert (status, found["total"]["error"]["value"]) == (0, None)
    assert "no alarm can be raised" in capsys.readouterr().err
    assert monitored(tmp_path, answers([0] * 5).drop(columns="status"))[0] == 2
    assert "has no status column" in capsys.readouterr().err


def test_a_products_yes_or_no_is_watched_for_missed_disease_without_being_asked(tmp_path):
    """At 3% prevalence it misses half of the ill, and yet only 1.5% of its answers are wrong."""
    rng = np.random.default_rng(0)
    ill = rng.random(2000) < 0.03
    said = np.where(ill & (rng.random(2000) < 0.5), "yes", "no")
    table = pd.DataFrame({"accession": np.arange(2000), "prediction": said, "nodule": 1 * ill})
    status, found = monitored(tmp_path, table, options=["--target", "nodule"])
    assert status == 1 and [(each["target"], each["kind"]) for each in found["watches"] if each["alarm_row"]] == [
        ("nodule", "missed")
    ]

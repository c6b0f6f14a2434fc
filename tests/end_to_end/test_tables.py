"""The commands that take any model's predictions."""

import json
import shutil

import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

from samples import STORED, heavy_imports, run_cli, simulated_table


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def test_help_imports_nothing_heavy():
    assert heavy_imports("--help") == []


def test_a_report_needs_no_torch_and_keeps_text_as_text(tmp_path):
    table = simulated_table()
    table["image"] = "<script>alert(1)</script>" + table.image
    table["site"] = ["<b>$a_$</b>", "=B"] * 200
    table["patient_name"] = "Jane Doe"
    table["label_rater1"], table["label_rater2"] = table.label, table.label.where(table.index % 3 > 0, 0)
    assert heavy_imports("report", saved(table, tmp_path / "p.csv"), "--out", tmp_path / "out") == ["numpy"]

    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page and "&lt;b&gt;$a_$" in page and "not a medical device" in page
    assert not any(text in page for text in ("<script", "Jane Doe", 'src="http', 'href="http'))
    qwk = json.loads((tmp_path / "out" / "metrics.json").read_text())["label"]["qwk"]
    expected = cohen_kappa_score(table.label, table.filter(regex=r"p\d").to_numpy().argmax(1), weights="quadratic")
    assert qwk["low"] < qwk["value"] == pytest.approx(expected) and qwk["high"] > qwk["value"]
    for name in ("confusion", "roc", "reliability", "decision_curve", "cost", "risk_coverage", "raters"):
        assert (tmp_path / "out" / "figures" / f"label_{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("text", "flags"), [("label,p0,p1\n0,1,0\n", []), ("label,p0,p1,p2\n0,1,0,0\n2,.5,.2,.3\n", ["--unordered"])]
)
def test_a_tiny_table_gets_a_report_with_undefined_metrics_left_out_or_null(tmp_path, text, flags):
    (tmp_path / "p.csv").write_text(text)
    assert run_cli("report", tmp_path / "p.csv", "--out", tmp_path, *flags) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())["label"]
    assert metrics.get("auroc", {"value": None})["value"] is None and "qwk" not in metrics


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize("classes", [2, 5])
def test_another_models_table_is_calibrated_applied_and_reported(tmp_path, capsys, classes):
    old, new = (saved(simulated_table(3000, classes, seed, 2.0), tmp_path / f"{seed}.csv") for seed in (0, 1))
    assert run_cli("calibrate", old, "--out", tmp_path / "thresholds", "--max-error", 0.08) == 0
    assert "at most 8% of accepted" in capsys.readouterr().out
    assert run_cli("predict", tmp_path / "thresholds", new, "--out", tmp_path / "out") == 0
    assert pd.read_csv(tmp_path / "out" / "predictions.csv").image.equals(pd.read_csv(new).image)

    assert run_cli("report", tmp_path / "out" / "predictions.csv", "--out", tmp_path / "out") == 0
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())["label"]
    assert metrics["accepted_share"]["value"] > 0.5 and metrics["accepted_error"]["value"] < 0.09
    assert "At most 8% of accepted" in (tmp_path / "out" / "report.html").read_text()
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["decision"] != "not supported" and summary["sentence"] in capsys.readouterr().err.splitlines()[-4:]
    assert summary["calibration"] == pd.read_csv(tmp_path / "out" / "predictions.csv").calibration[0]


def test_compare_pairs_rows_by_image_whatever_their_order(tmp_path):
    good = simulated_table()
    poor = good.assign(p0=good.p1, p1=good.p0).iloc[::-1]
    assert (
        run_cli("compare", saved(good, tmp_path / "good.csv"), saved(poor, tmp_path / "poor.csv"), "--out", tmp_path)
        == 0
    )
    content = json.loads((tmp_path / "comparison.json").read_text())["label"]
    right = [(table.filter(regex=r"p\d").to_numpy().argmax(1) == table.label).mean() for table in (good, poor)]
    assert content["poor"]["difference"]["accuracy"]["value"] == pytest.approx(right[1] - right[0])
    assert content["poor"]["difference"]["accuracy"]["p"] < 0.01
    assert (tmp_path / "figures" / "label_radar.png").is_file()


def test_compare_refuses_tables_that_disagree_on_the_labels(tmp_path, capsys):
    tables = [saved(simulated_table(seed=seed), tmp_path / f"{seed}.csv") for seed in (0, 1)]
    assert run_cli("compare", *tables, "--out", tmp_path) == 2
    assert "other labels" in capsys.readouterr().err


@pytest.mark.usefixtures("unrendered")
def test_a_site_that_labels_one_of_a_bundles_targets_is_compared_on_that_one(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(STORED / "fundus_2/results", tmp_path / name)
        table = pd.read_csv(tmp_path / name / "predictions.csv")
        saved(table.assign(label=table.label.where(table.target == "dr")), tmp_path / name / "predictions.csv")
    assert run_cli("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path) == 0
    content = json.loads((tmp_path / "comparison.json").read_text())
    assert list(content) == ["dr"] and content["dr"]["a"]["calibration"] in (tmp_path / "comparison.html").read_text()

"""The commands that take any model's predictions."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from PIL import Image
from sklearn.metrics import cohen_kappa_score

from demur.tracking.store import tracking_uri
from samples import STORED, heavy_imports, run_cli, save_png, simulated_table


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def test_help_imports_nothing_heavy():
    assert heavy_imports("--help") == []


@pytest.mark.slow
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


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize(
    ("text", "flags"), [("label,p0,p1\n0,1,0\n", []), ("label,p0,p1,p2\n0,1,0,0\n2,.5,.2,.3\n", ["--unordered"])]
)
def test_a_tiny_table_gets_a_report_with_undefined_metrics_left_out_or_null(tmp_path, text, flags):
    (tmp_path / "p.csv").write_text(text)
    assert run_cli("report", tmp_path / "p.csv", "--out", tmp_path, *flags) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())["label"]
    assert metrics.get("auroc", {"value": None})["value"] is None and "qwk" not in metrics


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.slow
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


@pytest.mark.slow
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
@pytest.mark.slow
def test_a_site_that_labels_one_of_a_bundles_targets_is_compared_on_that_one(tmp_path):
    for name in ("a", "b"):
        shutil.copytree(STORED / "fundus_2/results", tmp_path / name)
        table = pd.read_csv(tmp_path / name / "predictions.csv")
        saved(table.assign(label=table.label.where(table.target == "dr")), tmp_path / name / "predictions.csv")
    assert run_cli("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path) == 0
    content = json.loads((tmp_path / "comparison.json").read_text())
    assert list(content) == ["dr"] and content["dr"]["a"]["calibration"] in (tmp_path / "comparison.html").read_text()


def vendors_table(size=400, seed=0):
    table = simulated_table(size, 2, seed, 3.0)
    accession, ages = [f"{seed}{row:06}" for row in range(size)], 40 + np.arange(size) % 41
    columns = {"accession": accession, "mrn": accession, "score": table.p1, "label": table.label, "age": ages}
    return pd.DataFrame(columns | {"order_id": accession, "patient_name": "Jane Doe"})


def test_a_vendors_scores_are_calibrated_and_its_disease_and_columns_come_through(tmp_path):
    old, new = saved(vendors_table(), tmp_path / "old.csv"), vendors_table(30, 1).drop(columns="label")
    new.loc[3, "score"] = None
    for name, words in (("named", ["--target", "pneumothorax"]), ("plain", [])):
        assert run_cli("calibrate", old, "--out", tmp_path / name, *words) == 0
        assert (
            run_cli("predict", tmp_path / name, saved(new, tmp_path / "new.csv"), "--out", tmp_path / f"{name}2") == 0
        )
    table, outcomes = (
        pd.read_csv(tmp_path / "named2" / name, dtype=str) for name in ("predictions.csv", "outcomes.csv")
    )
    assert table.accession.tolist() == table.order_id.tolist() == outcomes.accession.tolist() == new.accession.tolist()
    assert "patient_name" not in table and (outcomes.outcome[3], outcomes.needs_reader[3]) == ("ungradable", "1")
    assert "No sign of pneumothorax." in set(outcomes.impression)
    assert "No sign of disease." in set(pd.read_csv(tmp_path / "plain2/outcomes.csv").impression)


@pytest.mark.usefixtures("unrendered")
def test_a_yes_or_no_is_evaluated_but_neither_ranked_nor_calibrated(tmp_path, capsys):
    scores = vendors_table()
    said = saved(
        scores.drop(columns="score").assign(prediction=np.where(scores.score > 0.5, "yes", "no")), tmp_path / "said.csv"
    )
    assert run_cli("report", said, "--out", tmp_path / "report") == 0
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())["label"]
    assert metrics["sensitivity"]["value"] == pytest.approx((scores.score[scores.label == 1] > 0.5).mean())
    assert not {"auroc", "ece", "aurc", "calibration_slope"} & set(metrics)
    assert run_cli("calibrate", said, "--out", tmp_path / "none") == 2 and "cannot be ranked" in capsys.readouterr().err
    assert run_cli("compare", saved(scores, tmp_path / "scores.csv"), said, "--out", tmp_path) == 0
    content = json.loads((tmp_path / "comparison.json").read_text())["label"]
    assert (content["scores"]["rank"], content["said"]["rank"]) == (1, None)


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_models_are_ranked_by_the_reading_that_they_save_at_one_promise(tmp_path):
    """Half are ill. One model is sure and right of all; the other of 60 in 100, and tosses a coin for the rest."""
    ill, row = np.arange(200) % 2, np.arange(200)
    sharp = pd.DataFrame({"image": row, "label": ill, "score": 0.1 + 0.8 * ill})
    blunt = sharp.assign(score=np.where(row < 120, sharp.score, 0.4 + 0.2 * (row // 2 % 2)))
    assert (
        run_cli(
            "compare", saved(blunt, tmp_path / "blunt.csv"), saved(sharp, tmp_path / "sharp.csv"), "--out", tmp_path
        )
        == 0
    )
    content = json.loads((tmp_path / "comparison.json").read_text())["label"]
    assert [(each["rank"], each["metrics"]["reading_saved"]["value"]) for each in content.values()] == [
        (2, 0.6),
        (1, 1),
    ]
    gain = content["sharp"]["difference"]["reading_saved"]
    assert 0 < gain["low"] < gain["value"] == pytest.approx(0.4) and gain["high"] > 0.4


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize("files", ["copied and renamed", "gone"])
@pytest.mark.slow
def test_compare_knows_a_case_by_its_picture_or_else_by_the_end_of_its_path(tmp_path, files):
    table = simulated_table(12, 2)
    other = table.assign(image=[f"/elsewhere/{name}" for name in table.image])
    if files != "gone":
        other["image"] = [f"{11 - row}.png" for row in range(12)]  # so that each name is another picture's
        (tmp_path / "b").mkdir()
        for row in range(12):
            pixels = np.kron(np.random.default_rng(row).integers(0, 255, (12, 12), np.uint8), np.ones((8, 8), np.uint8))
            Image.open(save_png(tmp_path / "a" / table.image[row], pixels)).save(
                tmp_path / "b" / other.image[row], "JPEG"
            )
        other["image"] = [str(tmp_path / "b" / name) for name in other.image]
    (tmp_path / "a").mkdir(exist_ok=True)
    assert (
        run_cli("compare", saved(table, tmp_path / "a/a.csv"), saved(other, tmp_path / "b.csv"), "--out", tmp_path) == 0
    )
    assert "12 cases that every model answered" in (tmp_path / "comparison.html").read_text()
    assert json.loads((tmp_path / "comparison.json").read_text())["label"]["b"]["difference"]["brier"]["high"] == 0


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_a_run_is_compared_with_its_own_recalibration_on_relative_paths_and_what_differs_is_named(trained, tmp_path):
    local, splits = tmp_path / "local", pd.read_csv(trained / "splits.csv", dtype=str)
    relative = saved(
        splits.assign(image=splits.image.str.removeprefix(f"{trained.resolve()}/")), trained / "relative.csv"
    )
    assert run_cli("calibrate", trained, "--data", relative, "--out", local, "--max-error", 0.3) == 0
    assert run_cli("evaluate", local, "--data", trained / "splits.csv", "--out", tmp_path / "again") == 0
    relative.unlink()
    assert run_cli("compare", trained, tmp_path / "again", "--out", tmp_path / "out") == 0
    content = json.loads((tmp_path / "out/comparison.json").read_text())["kl"]
    assert [each["settings"] for each in content.values()] == [{"max_error": "0.1"}, {"max_error": "0.3"}]
    assert content["again"]["difference"]["accuracy"]["value"] == pytest.approx(0, abs=0.1)


def test_a_training_runs_paper_has_its_true_splits_and_settings(trained):
    paper, splits = trained / "paper", pd.read_csv(trained / "splits.csv")
    table = pd.read_csv(paper / "table1.csv", index_col=0)
    for name, rows in splits.groupby("split"):
        assert table[name]["Patients"] == str(rows.patient.nunique())
        assert table[name]["Osteoarthritis: grade 2, n (%)"] == f"{(rows.kl == 2).sum()} ({(rows.kl == 2).mean():.1%})"
        assert f"{len(rows)} images of {rows.patient.nunique()} patients" in "".join(
            ElementTree.parse(paper / "flow.svg").getroot().itertext()
        )
    methods = (paper / "methods.md").read_text()
    assert all(
        text in methods for text in ("resnet10t", "32 x 64 pixels", "4 epochs", "batch size 16", "random weights")
    )


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_a_reports_paper_has_every_metric_and_every_item_and_mlflow_gets_nobodys_name(tmp_path):
    table = vendors_table(60).assign(image=[f"Doe_{n}.dcm" for n in range(60)], ward=["Smith", "Jones"] * 30)
    (tmp_path / "Doe").mkdir()
    assert run_cli("report", saved(table, tmp_path / "Doe/p.csv"), "--out", tmp_path / "scored") == 0
    paper, stored = tmp_path / "scored/paper", json.loads((tmp_path / "scored/metrics.json").read_text())["label"]
    metrics = pd.read_csv(paper / "metrics.csv", index_col="metric")
    assert list(metrics.index) == list(stored) and metrics.low["auroc"] == pytest.approx(stored["auroc"]["low"])
    assert (
        pd.read_csv(paper / "table1.csv", index_col=0)
        .test["Age, median (quartiles)"]
        .startswith(f"{table.age.median():g} (")
    )
    items = re.findall(r"(?m)^\| (\d+[a-g]?) \| .+ \| (.+) \|$", (paper / "checklist.md").read_text())
    assert [number for number, _ in items[:44]] == [str(n) for n in range(1, 45)] and len(items) == 44 + 52
    assert items[24][1] == "**Author to supply.**" and "Clopper-Pearson" in items[28][1]  # training, and uncertainty

    client = MlflowClient(tracking_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("reports").experiment_id], "run_name = 'scored'")
    assert run.data.metrics["label/auroc_low"] == stored["auroc"]["low"]
    assert json.loads(run.inputs.dataset_inputs[0].dataset.profile) == {"images": 60, "patients": 60}
    logged = Path(client.download_artifacts(run.info.run_id, "report", str(tmp_path)))
    assert all(name in (tmp_path / "scored/report.html").read_text() for name in ("Doe_", "Smith"))
    assert {path.name for path in logged.iterdir()} == {"report.html", "metrics.json", "summary.json"}
    assert not [
        path
        for path in logged.iterdir()
        if re.search(r"\b(Doe|Smith)[_/<\"]", re.sub('src="[^"]*"', "", path.read_text()))
    ]


def test_an_authors_own_paper_is_never_replaced(tmp_path, capsys):
    (tmp_path / "paper").mkdir()
    (tmp_path / "paper/methods.md").write_text("# Methods\n\nMine.\n")
    assert run_cli("report", saved(vendors_table(20), tmp_path / "p.csv"), "--out", tmp_path, "--overwrite") == 2
    assert "paper/methods.md, which Demur did not write" in capsys.readouterr().err

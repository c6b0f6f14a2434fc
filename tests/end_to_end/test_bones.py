import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import demur
from demur.bundle.folder import Bundle
from demur.evaluation.detection import Located
from demur.evaluation.labelled import LabelledRows
from demur.imaging.geometry import overlaps
from demur.results.any_model import read_results
from demur.synthetic.bones import FINDINGS, draw_bone
from demur.system.files import read_json
from demur.uncertainty import Promises
from samples import run_cli, save_png

pytestmark = pytest.mark.slow

UNSCORED = ("--set", "score_test=false")


@pytest.fixture(scope="module")
def run(scratch):
    settings = ("--set", "drawn_patients=300", "--set", "steps=50", "--epochs", 3, *UNSCORED)
    assert run_cli("train", "bone_findings", "--out", scratch / "bones", *settings) == 0
    return scratch / "bones"


@pytest.fixture(scope="module")
def predicted(run, scratch):
    pd.read_csv(run / "splits.csv", dtype=str).query("split == 'test'").to_csv(run / "held.csv", index=False)
    (run / "held.boxes.csv").write_bytes((run / "splits.boxes.csv").read_bytes())
    assert run_cli("predict", run, run / "held.csv", "--out", scratch / "bones_predicted") == 0
    return scratch / "bones_predicted" / "predictions.csv"


def test_all_three_findings_are_learnt_and_located(run, predicted):
    for target in demur.load(run).targets:
        labelled = LabelledRows.of(read_results(predicted), target, Promises())
        matches, patients = Located.beside(predicted).matches(labelled)
        assert roc_auc_score(labelled.labels, labelled.p_ill) > 0.9
        assert matches.average_precision(np.ones(len(patients))) > 0.6


def test_boxes_are_in_the_pixels_of_the_original_and_are_drawn_on_the_overlay(run, tmp_path):
    pixels, marks = draw_bone(FINDINGS, np.random.default_rng(1), pixels=640)
    assert run_cli("predict", run, save_png(tmp_path / "large.png", pixels), "--explain", "--out", tmp_path) == 0
    boxes = pd.read_csv(tmp_path / "boxes.csv").drop_duplicates("label").set_index("label")
    for label, box in marks:
        assert overlaps(boxes.loc[[label], "x1":"y2"].to_numpy(), np.array([box])) > 0.4
    (overlay,) = (tmp_path / "overlays").iterdir()
    yellow = (np.asarray(Image.open(overlay)) == (240, 228, 66)).all(2)
    assert yellow.sum() > 200


def test_two_teachers_at_a_higher_resolution_teach_the_boxes_of_a_student_that_learns_none_itself(run, tmp_path):
    second = Bundle(run).copy_to(tmp_path / "second").root
    settings = (f"distil_from={json.dumps([str(run), str(second)])}", "box_weight=0", "image_size=[80,80]", "steps=50")
    options = ("--preset", "demo", "--epochs", 3, *(f"--set={s}" for s in settings))
    assert run_cli("train", "bone_findings", "--data", run / "splits.csv", "--out", tmp_path / "run", *options) == 0
    metrics = read_json(tmp_path / "run/test/metrics.json")
    assert np.mean([metrics[finding]["ap"]["value"] for finding in FINDINGS]) > 0.4


def test_a_teacher_whose_cells_mean_something_else_is_refused(run, tmp_path, capsys):
    options = ("--preset", "demo", "--set", f"distil_from={run}", "--set", "outlined=[]")
    assert run_cli("train", "bone_findings", "--data", run / "splits.csv", "--out", tmp_path / "run", *options) == 2
    assert "give both the same outlined" in capsys.readouterr().err


def test_a_negative_is_referred(run, tmp_path):
    pixels = draw_bone([], np.random.default_rng(0))[0]
    table = demur.load(run).read(save_png(tmp_path / "a.png", pixels), save_png(tmp_path / "b.png", 255 - pixels))
    assert table.reason.str.contains("negative").tolist() == [False] * 3 + [True] * 3


def test_the_report_of_a_table_with_boxes_has_their_metrics_and_the_body_parts(predicted, tmp_path):
    for name in ("boxes.csv", "true_boxes.csv"):
        (tmp_path / name).write_bytes(predicted.with_name(name).read_bytes())
    pd.read_csv(predicted).query("target == 'implant'").to_csv(tmp_path / "implants.csv", index=False)
    assert run_cli("report", tmp_path / "implants.csv", "--out", tmp_path) == 0
    metrics = read_json(tmp_path / "metrics.json")["implant"]
    assert all(metrics[key]["value"] > 0.5 for key in ("ap", "ap_ill_only", "froc", "box_iou", "box_recall", "f1"))
    assert "body_part: hand" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "figures/implant_froc.png").is_file()


@pytest.mark.usefixtures("unrendered")
def test_abnormality_is_fine_tuned_from_findings_on_muras_layout_and_scored_by_study(run, tmp_path):
    rng = np.random.default_rng(0)
    for patient in range(80):
        split, label = "valid" if patient < 20 else "train", ("negative", "positive")[patient % 2]
        for view in (1, 2):
            place = f"MURA-v1.1/{split}/XR_HAND/patient{patient:05}/study1_{label}/image{view}.png"
            save_png(tmp_path / place, draw_bone(["fracture"] * (patient % 2), rng)[0])
    data = ("--data", tmp_path / "MURA-v1.1", "--finetune-from", run, "--epochs", 1)
    assert run_cli("train", "bone_abnormality", *data, "--out", tmp_path / "run") == 0
    studies = pd.read_csv(tmp_path / "run/test/predictions.csv").groupby("study")[["label", "p1"]].mean()
    assert len(studies) == 20
    measured = read_json(tmp_path / "run/test/metrics.json")["abnormal"]["study_auroc"]["value"]
    assert measured == pytest.approx(roc_auc_score(studies.label, studies.p1)) and measured > 0.8
    assert pd.read_csv(tmp_path / "run/test/boxes.csv").empty


def test_the_papers_recipe_trains_and_stops_early_for_good(run, tmp_path, capsys):
    table = pd.read_csv(run / "splits.csv", dtype=str).query("split != 'test'")
    table.to_csv(tmp_path / "labels.csv", index=False)
    (tmp_path / "boxes.csv").write_bytes((run / "splits.boxes.csv").read_bytes())
    small = ("backbone=resnet10t", "pretrained=false", "freeze_through=layer1", "image_size=[64,64]", "patch=1")
    settings = [part for each in (*small, "exclusive=true", "stop_after=1") for part in ("--set", each)]
    command = ("train", "bone_findings", "--preset", "paper", "--data", tmp_path, "--out", tmp_path / "run")
    assert run_cli(*command, *settings) == 2 and "exclusive needs one each" in capsys.readouterr().err
    table[table[list(FINDINGS)].astype(int).sum(axis=1) == 1].to_csv(tmp_path / "labels.csv", index=False)
    assert run_cli(*command, *settings, *UNSCORED) == 0
    assert "Stopping, after 1 epoch without progress" in capsys.readouterr().err
    assert run_cli("train", tmp_path / "run", "--resume") == 0
    assert "has finished" in capsys.readouterr().err


def test_the_shipped_bundles_find_real_fractures_and_refer_a_fundus_photo(data_folder):
    folder = data_folder / "bone_fracatlas"
    rows = pd.read_csv(folder / "labels.csv").query("split == 'val'").groupby("fracture").sample(14, random_state=0)
    stranger = data_folder / "fundus_odir/images/0_left.jpg"
    for name, offered in (("bone_abnormality", ["abnormal"]), ("bone_findings", ["fracture", "implant"])):
        table = demur.load(name).read(*(folder / image for image in rows.image), stranger)
        assert list(table.target.unique()) == offered and set(table.status[-len(offered) :]) == {"referred"}
        assert roc_auc_score(rows.fracture, table[table.target == offered[0]].p1[:-1]) > 0.8

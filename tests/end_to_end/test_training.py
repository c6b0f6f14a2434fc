import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from filelock import FileLock
from mlflow import MlflowClient

import demur
from demur.bundle.folder import SHIPPED
from demur.system.files import LOCK_FILE, read_json
from samples import STORED, TINY, film, knee, run_cli, save_png

pytestmark = pytest.mark.slow

FAST = (*TINY, "--set", "drawn_patients=60", "--set", "score_test=false", "--epochs", 1)


def monai(*arguments):
    return subprocess.run([sys.executable, "-m", "monai.bundle", *map(str, arguments)], capture_output=True, text=True)


def test_the_demo_learns_and_says_everywhere_that_its_images_were_drawn(trained):
    assert read_json(trained / "test" / "metrics.json")["kl"]["qwk"]["value"] > 0.7
    assert read_json(trained / "configs" / "metadata.json")["trained_on_drawn_images"] is True
    for name in ("docs/README.md", "test/report.html", "test/predictions.csv"):
        assert "drawn images" in (trained / name).read_text()


def test_no_patient_is_in_two_of_the_written_splits(trained):
    splits = pd.read_csv(trained / "splits.csv")
    assert splits.groupby("patient").split.nunique().max() == 1 and splits.split.nunique() == 4


def test_mlflow_has_settings_code_data_curves_results_and_the_bundle(trained, scratch):
    client = MlflowClient(f"sqlite:///{scratch}/runs/mlflow.db")
    run = client.get_run(read_json(trained / "training" / "state.json")["mlflow_run"])
    assert run.info.status == "FINISHED"
    assert (run.data.params["preset"], run.data.params["image_size"]) == ("demo", "[32, 64]")
    assert len(run.data.tags["data.fingerprint"]) == 64 and run.data.tags["demur.version"] == demur.__version__
    identifier = pd.read_csv(trained / "test/predictions.csv").calibration[0]
    assert (run.data.tags["calibration"], run.data.tags["validated"]) == (
        identifier,
        "elsewhere",
    )  # the images were drawn
    curve = client.get_metric_history(run.info.run_id, "val_qwk")
    assert [point.step for point in curve] == [1, 2, 3, 4]
    assert run.data.metrics["best_val_qwk"] == max(point.value for point in curve)
    assert {"test/kl/qwk", "train_loss", "val_epistemic"} <= set(run.data.metrics)
    assert "report/report.html" in [item.path for item in client.list_artifacts(run.info.run_id, "report")]

    bundle = client.download_artifacts(run.info.run_id, "bundle", str(scratch))
    image = trained / "drawn" / "0000L.png"
    pd.testing.assert_frame_equal(demur.load(bundle).read(image), demur.load(trained).read(image))


@pytest.mark.usefixtures("unrendered")
def test_monais_commands_run_a_moved_bundle_and_give_the_readers_numbers(trained, run_copy, tmp_path):
    from monai.bundle import run

    scored = pd.read_csv(trained / "test" / "predictions.csv").set_index("image")
    run(
        config_file=str(run_copy / "configs/evaluate.json"),
        dataset_dir=str(trained / "drawn"),
        output_dir=str(tmp_path / "e"),
    )
    assert read_json(tmp_path / "e" / "metrics.json") == read_json(trained / "test" / "metrics.json")

    shutil.copy(trained / "drawn" / scored.index[0], save_png(tmp_path / "in" / "a.png", knee()))
    (tmp_path / "in" / "b.png").touch()
    config = run_copy / "configs" / "inference.json"
    result = monai("run", "--config_file", config, "--dataset_dir", tmp_path / "in", "--output_dir", tmp_path / "i")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert pd.read_csv(tmp_path / "i" / "predictions.csv").p2[0] == pytest.approx(scored.p2.iloc[0], abs=1e-5)


@pytest.mark.parametrize("bundle", [SHIPPED / "knee_kl", STORED / "fundus_3"], ids=lambda path: path.name)
def test_monais_load_returns_the_trained_network_whole_and_starts_no_run(bundle, tmp_path, monkeypatch):
    from monai.bundle import load

    monkeypatch.chdir(tmp_path)
    network = load(bundle.name, bundle_dir=bundle.parent, device="cpu")
    torch.testing.assert_close(network.state_dict(), torch.load(bundle / "models/model.pt"), check_dtype=False)
    assert not network.training and list(tmp_path.iterdir()) == []


def test_monais_command_gives_one_line_for_a_misspelt_setting():
    result = monai("run", "--config_file", SHIPPED / "knee_kl" / "configs" / "train.json", "--epocs", 5)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1] == 'error: there is no setting "epocs"; did you mean "epochs"?'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--preset", "tiny"], "compact, gpu, paper, demo and auto"),
        (["--preset", "compact"], "needs labelled images"),
        (["--epochs", 0], "above 0"),
        (["--set", "batch_size=many"], "must be a whole number"),
        (["--set", "memory=off"], "true or false"),
        (["--set", "backbone=resnot"], "not a timm model"),
        (["--set", "loss::side_wieght=1"], "side_wieght"),
        (["--set", "los::side_weight=1"], "no place for a setting"),
        (["--set", "alpha=5"], "between 0 and 1"),
        (["--set", "device=cuda:99"], "not available"),
        (["--resume"], "no run to resume"),
        (["--out", SHIPPED / "knee_kl"], "inside the shipped bundles"),
    ],
)
def test_a_bad_setting_stops_in_one_line_and_leaves_no_run(tmp_path, capsys, arguments, cause):
    assert run_cli("train", "knee_kl", "--set", "drawn_patients=30", "--out", tmp_path / "run", *arguments) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_finished_run_is_not_overwritten(run_copy, capsys):
    assert run_cli("train", "knee_kl", "--out", run_copy) == 2
    assert "already holds a run" in capsys.readouterr().err


def test_resuming_a_finished_run_restores_its_damaged_weights_and_calibration(tmp_path):
    assert run_cli("train", "knee_kl", "--out", tmp_path, *FAST, "--set=drawn_patients=20") == 0
    for path in (tmp_path / "models/model.pt", tmp_path / "models/calibration.json"):
        whole = path.read_bytes()
        path.write_bytes(whole[:100])
        assert run_cli("train", tmp_path, "--resume") == 0
        assert path.read_bytes() == whole


def test_a_second_training_on_one_folder_is_refused_before_it_writes(tmp_path, capsys):
    with FileLock(tmp_path / LOCK_FILE):
        assert run_cli("train", "knee_kl", "--out", tmp_path, *FAST) == 2
    assert "another command is writing" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} <= {LOCK_FILE}


def test_a_value_written_into_train_json_wins_over_the_preset_by_both_ways_to_train(tmp_path):
    from monai.bundle import run

    bundle = shutil.copytree(SHIPPED / "knee_kl", tmp_path / "mine", ignore=shutil.ignore_patterns("model.pt"))
    config = bundle / "configs/train.json"
    small = {"backbone": "test_resnet", "image_size": [32, 64], "drawn_patients": 20, "score_test": False}
    config.write_text(json.dumps(read_json(config) | small | {"epochs": 2}))
    assert run_cli("train", bundle, "--out", tmp_path / "demur") == 0
    run(config_file=str(config), output_dir=str(tmp_path / "monai"))
    for name in ("demur", "monai"):
        assert read_json(tmp_path / name / "configs/metadata.json")["training"]["epochs"] == 2


def test_overrides_travel_with_the_softmax_baselines_weights(tmp_path):
    parts = [f"--set={name}" for name in ("asymmetry=false", "memory=False", "evidential=false", "framing::centre=0.4")]
    assert run_cli("train", "knee_kl", "--out", tmp_path, *FAST, *parts) == 0
    reader = demur.load(tmp_path)
    assert reader.predictor.framing.centre == 0.4
    assert set(reader.predictor.network.state_dict()) >= {"head.weight"} and reader.predictor.network.encoder is None
    table = reader.read(tmp_path / "drawn" / "0000L.png")
    assert "u_epistemic" not in table and table.filter(regex=r"^p\d").sum(axis=1)[0] == pytest.approx(1)


def test_fine_tuning_starts_from_the_bundles_weights_and_shape_and_says_when_to_adapt(trained, tmp_path, capsys):
    settings = ("--epochs", 1, "--set", "learning_rate=1e-9", "--set", "score_test=false")
    assert (
        run_cli(
            "train", "knee_kl", "--finetune-from", trained, "--data", trained / "drawn", "--out", tmp_path, *settings
        )
        == 0
    )
    before, after = (torch.load(folder / "models" / "model.pt", weights_only=True) for folder in (trained, tmp_path))
    torch.testing.assert_close(after["head.linear.weight"], before["head.linear.weight"])
    assert read_json(tmp_path / "configs" / "inference.json")["image_size"] == [32, 64]
    assert 0 < (said := capsys.readouterr().err).index("--out NEW --adapt") < said.index("Epoch 1")  # 29 patients


def test_fine_tuning_refuses_to_calibrate_on_what_the_weights_were_trained_on(trained, tmp_path, capsys):
    command = ("train", "knee_kl", "--finetune-from", trained, "--data", trained / "drawn", "--out", tmp_path)
    assert run_cli(*command, "--seed", 1) == 2
    assert "of the calibration and test images" in capsys.readouterr().err


def test_a_student_takes_on_the_grades_of_its_teacher_and_inherits_what_that_has_seen(trained, tmp_path):
    """The student's own labels are all wrong, so what it gets right it has from the teacher."""
    table = pd.read_csv(trained / "splits.csv", dtype={"patient": str})
    table = pd.concat(
        [table.query("split == 'train'").head(160), table.query("split != 'train'").groupby("split").head(20)]
    )
    table.assign(kl=table.kl.where(table.split != "train", 4 - table.kl)).to_csv(tmp_path / "labels.csv", index=False)
    teaching = (f"--set=distil_from={trained}", "--set=distil_weight=50", "--preset=demo", "--epochs=3")
    assert run_cli("train", "knee_kl", "--data", tmp_path, "--out", tmp_path / "run", *FAST, *teaching) == 0
    test = table.query("split == 'test'")
    assert demur.load(tmp_path / "run").read(*test.image).severity.corr(test.kl.reset_index(drop=True)) > 0.5
    seen = [read_json(run / "models/calibration.json")["seen"]["trained"] for run in (trained, tmp_path / "run")]
    assert seen[0] == seen[1]


def test_the_paper_preset_runs_on_a_small_convnext(trained, tmp_path):
    pd.read_csv(trained / "splits.csv").groupby("split").head(16).to_csv(tmp_path / "labels.csv", index=False)
    small = ["backbone=convnext_atto", "pretrained=false", "image_size=[64,64]", "score_test=false"]
    command = ("train", "knee_kl", "--preset", "paper", "--data", tmp_path, "--out", tmp_path / "run", "--epochs", 1)
    assert run_cli(*command, *(f"--set={setting}" for setting in small)) == 0
    groups = torch.load(tmp_path / "run" / "training" / "checkpoint.pt")["optimizer"]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx([1e-6, 1e-5, 1e-5, 1e-5])
    assert demur.load(tmp_path / "run").read(trained / "drawn" / "0000L.png").prediction[0] in range(5)


@pytest.mark.usefixtures("unrendered")
def test_training_finds_the_knees_on_whole_films_and_stops_at_a_fault_until_told(tmp_path, capsys):
    rows = ["image,kl,side,patient", "gone.png,1,L,x"]
    for n in range(20):
        pair = [knee(n % 5, "R", n), knee(4 - n % 5, "L", n + 50)]
        save_png(tmp_path / f"{n}.png", film(pair, (300, 460), [(40 + 4 * n, 20 + n), (70, 280 - n)]))
        rows += [f"{n}.png,{n % 5},R,{n}", f"{n}.png,{4 - n % 5},L,{n}"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    command = ("train", "knee_kl", "--data", tmp_path, "--preset", "demo", "--out", tmp_path / "run", "--epochs", 1)
    assert run_cli(*command, "--set", "find_knees=true") == 2
    assert "row 2 (gone.png)" in capsys.readouterr().err
    assert run_cli(*command, "--set", "find_knees=true", "--set", "skip_faulty=true") == 0
    table = pd.read_csv(tmp_path / "run" / "test" / "predictions.csv")
    assert table.side.tolist() == ["R", "L"] * 3
    assert table.label[::2].tolist() == [patient % 5 for patient in table.patient[::2]]


@pytest.mark.parametrize(("how", "folds"), [(["--folds", 2], {1, 2}), (["--leave-out", "sex"], {"F", "M"})])
@pytest.mark.usefixtures("unrendered")
def test_cross_validation_scores_each_patient_once_with_a_model_that_never_saw_them(trained, tmp_path, how, folds):
    table = pd.read_csv(trained / "splits.csv", dtype=str).head(160)
    table.to_csv(tmp_path / "labels.csv", index=False)
    assert (
        run_cli("crossval", "knee_kl", "--data", tmp_path, "--out", tmp_path / "cv", "--preset", "demo", *how, *FAST)
        == 0
    )
    pooled = pd.read_csv(tmp_path / "cv" / "predictions.csv")
    assert sorted(pooled.image) == sorted(table.query("split != 'test'").image) and set(pooled.fold) == folds
    splits = pd.read_csv(tmp_path / "cv" / "fold1" / "splits.csv")
    assert set(splits.query("split != 'test'").patient).isdisjoint(pooled.patient[pooled.fold == min(folds)])
    assert json.loads((tmp_path / "cv" / "metrics.json").read_text())["kl"]["rows"]["value"] == len(pooled)

    # Its folds make an ensemble, whose thresholds every patient has set, through the fold that did not see them.
    assert run_cli("ensemble", tmp_path / "cv", "--out", tmp_path / "ensemble") == 0
    reader = demur.load(tmp_path / "ensemble")
    assert (
        reader.calibration.plan.rows == "cross_fitted"
        and reader.calibration.targets[0].patients == pooled.patient.nunique()
    )
    assert reader.bundle.calibrated_here and reader.read(pooled.image[0]).validated[0] == "elsewhere"  # being drawn


def test_an_ensemble_answers_with_the_mean_of_its_runs_and_calibrates_on_patients_that_none_saw(trained, tmp_path):
    splits = pd.read_csv(trained / "splits.csv", dtype=str)
    held_out = splits.query("split == 'calibration'")
    taken = held_out.patient.unique()[:5]  # which the second run trains on
    second = (
        splits.groupby("split").head(30).assign(split=lambda rows: rows.split.mask(rows.patient.isin(taken), "train"))
    )
    second.to_csv(tmp_path / "labels.csv", index=False)
    assert run_cli("train", "knee_kl", "--preset=demo", "--data", tmp_path, "--out", tmp_path / "second", *FAST) == 0
    assert run_cli("ensemble", trained, tmp_path / "second", "--out", tmp_path / "both") == 0

    one, other, both = (demur.load(run) for run in (trained, tmp_path / "second", tmp_path / "both"))
    frames = torch.rand(2, *both.predictor.frame).numpy()
    answers = [reader.predictor.runtime(frames)["nig"] for reader in (one, other, both)]
    assert answers[2] == pytest.approx((answers[0] + answers[1]) / 2, rel=1e-4, abs=1e-5)
    assert both.calibration.targets[0].patients == held_out.patient.nunique() - 5


@pytest.mark.parametrize(("other", "cause"), [("fundus_3", "differ in"), ("bone_3", "two or more different runs")])
def test_runs_that_cannot_be_averaged_are_refused(other, cause, tmp_path, capsys):
    assert run_cli("ensemble", STORED / "bone_3", STORED / other, "--out", tmp_path / "out") == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_cross_fitting_trains_on_every_patient_and_sets_thresholds_on_answers_of_models_that_never_saw_them(tmp_path):
    smaller = ("--set=drawn_patients=40", "--set=backbone=test_resnet")
    assert run_cli("train", "knee_kl", "--out", tmp_path, *FAST, *smaller, "--set=cross_fit=2") == 0
    splits = pd.read_csv(tmp_path / "splits.csv")
    assert set(splits.split) == {"train", "val", "test"}
    patients = set(splits.query("split == 'train'").patient)

    folds = [pd.read_csv(tmp_path / f"training/fold{n}/splits.csv").groupby("split").patient.agg(set) for n in (1, 2)]
    assert folds[0].calibration == folds[1].train == patients - folds[0].train
    calibration = demur.load(tmp_path).calibration
    assert calibration.targets[0].patients == len(patients)
    assert len(calibration.detector.reference) == splits.query("split == 'val'").patient.nunique()
    assert "approximate" in (tmp_path / "docs/README.md").read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_bundle_trained_on_a_gpu_gives_the_same_answers_on_a_cpu(trained):
    on_gpu, on_cpu = (demur.load(trained, device).read(trained / "drawn" / "0000L.png") for device in ("cuda", "cpu"))
    assert on_gpu.severity[0] == pytest.approx(on_cpu.severity[0], abs=0.01)

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import demur
from demur.bundle.folder import Bundle
from demur.inference.loading import load_predictor
from demur.inference.runtimes import OnnxRuntime
from demur.synthetic.bones import draw_bone
from demur.system.files import read_json, write_json
from demur.workflows.configs import run_config
from samples import STORED, film, heavy_imports, knee, on_torch, run_cli, save_png

EXPORTED = STORED / "bone_exported_3"


def assert_same_answers(original, exported, *images):
    theirs, ours = on_torch(original).read(*images), demur.load(exported).read(*images)
    assert "refused" not in set(ours.status)
    pd.testing.assert_frame_equal(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.slow
def test_the_shipped_knee_bundle_finds_and_grades_knees_without_torch(tmp_path):
    assert run_cli("export", "knee_kl", "--out", tmp_path / "onnx") == 0
    moved = (tmp_path / "onnx").rename(tmp_path / "moved")
    save_png(tmp_path / "in/film.png", film([knee(0, "R"), knee(4, "L")], (401, 603), [(100, 60), (110, 380)]))
    save_png(tmp_path / "in/crop.png", knee())
    assert_same_answers("knee_kl", moved, tmp_path / "in")
    assert heavy_imports("predict", moved, tmp_path / "in", "--explain", "--out", tmp_path / "out") == ["numpy"]
    assert sorted(path.name for path in (moved / "models").iterdir()) == [
        "calibration.json",
        "finder.onnx",
        "joint_space.onnx",
        "manifest.json",
        "model.onnx",
        "prosthesis.npz",
    ]
    for name in ("calibration.json", "model.onnx"):  # export only leaves files out
        assert (moved / "models" / name).read_bytes() == (Bundle.find("knee_kl").models / name).read_bytes()
    assert str(Bundle.find("knee_kl").root.parents[1]).encode() not in (moved / "models/model.onnx").read_bytes()


@pytest.mark.slow
def test_a_users_own_bundle_with_test_time_views_is_exported(tmp_path):
    assert run_cli("export", STORED / "fundus_2", "--out", tmp_path / "onnx") == 0
    assert_same_answers(STORED / "fundus_2", tmp_path / "onnx", STORED / "fundus_2/images")


def test_boxes_are_exported_from_a_bundle_that_had_no_graph(tmp_path):
    assert run_cli("export", STORED / "bone_2", "--out", tmp_path / "onnx") == 0
    assert run_cli("predict", tmp_path / "onnx", STORED / "bone_2/images", "--out", tmp_path) == 0
    boxes, stored = (pd.read_csv(folder / "boxes.csv") for folder in (tmp_path, STORED / "bone_2/results"))
    assert len(stored)
    pd.testing.assert_frame_equal(boxes, stored, atol=0.11)


def test_a_graph_that_differs_from_its_network_is_refused_and_nothing_is_left(tmp_path, monkeypatch, capsys):
    run = OnnxRuntime._run
    monkeypatch.setattr(OnnxRuntime, "_run", lambda self, image: [output + 0.1 for output in run(self, image)])
    assert run_cli("export", STORED / "bone_2", "--out", tmp_path / "onnx") == 2
    assert "its calibration would not hold" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["train", EXPORTED], "need the original"),
        (["train", "bone_findings", "--finetune-from", EXPORTED], "need the original"),
        (["export", EXPORTED, "--out", "again"], "already exported"),
        (["predict", EXPORTED, EXPORTED / "images", "--device", "cuda:0"], "runs on the CPU"),
    ],
)
def test_what_an_exported_bundle_cannot_do_is_said_in_one_line(capsys, command, cause):
    assert run_cli(*command) == 2 and cause in capsys.readouterr().err.splitlines()[-1]


def test_an_exported_bundle_runs_under_monai_and_says_that_grad_cam_needs_the_original(tmp_path, capsys):
    places = {"dataset_dir": str(EXPORTED / "images"), "output_dir": str(tmp_path), "explain": True}
    table = run_config(Bundle(EXPORTED), "inference", places)
    np.testing.assert_allclose(table.p1, pd.read_csv(EXPORTED / "results/predictions.csv").p1, atol=1e-4)
    assert len(list((tmp_path / "overlays").iterdir())) == 4
    assert run_cli("predict", EXPORTED, EXPORTED / "images", "--maps", "--out", tmp_path / "maps") == 0
    assert "no Grad-CAM" in capsys.readouterr().err


@pytest.mark.slow
def test_an_exported_bundle_is_recalibrated_without_torch(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(30):
        save_png(tmp_path / f"{n}.png", draw_bone(["fracture"] * (n % 2), rng)[0])
    (tmp_path / "labels.csv").write_text("image,fracture\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(30)))
    assert heavy_imports("calibrate", EXPORTED, "--data", tmp_path, "--out", tmp_path / "here") == ["numpy"]
    assert demur.load(tmp_path / "here").bundle.metadata["recalibrated"]["images"] == 30


@pytest.mark.parametrize("stored", [EXPORTED, STORED / "knee_exported_manifest_1"], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda copy: copy.weights.write_bytes(b"half a gra"), "model.onnx is damaged"),
        (lambda copy: copy.weights.unlink(), "model.onnx is missing"),
    ],
)
def test_a_damaged_or_altered_export_is_refused(tmp_path, stored, damage, cause):
    damage(Bundle(shutil.copytree(stored, tmp_path / "copy")))
    with pytest.raises(demur.DemurError, match=cause):
        demur.load(tmp_path / "copy")


def test_the_network_of_an_export_cannot_be_changed_in_its_config(tmp_path):
    copy = Bundle(STORED / "knee_exported_manifest_1").copy_to(tmp_path)
    write_json(copy.config("inference"), read_json(copy.config("inference")) | {"mirror": True})
    with pytest.raises(demur.DemurError, match="change them in the original"):
        demur.load(tmp_path)


def test_onnx_runtime_is_told_to_send_no_telemetry_before_it_is_imported():
    program = "import os, sys, demur; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], env={}, text=True) == "1 False\n"


def one_view(predictor):
    """MONAI exports `network_def`, which the predictor may average with its mirror image."""
    return getattr(predictor.network, "members", [predictor.network])[0]


def monai_arguments(bundle, path):
    files = {"config_file": bundle.config("inference"), "meta_file": bundle.config("metadata")}
    return {"net_id": "network_def", "filepath": str(path), "ckpt_file": str(bundle.weights)} | {
        name: str(file) for name, file in files.items()
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["knee_kl", "fundus_screening", "bone_findings"])
def test_monais_ckpt_export_gives_the_networks_outputs_for_any_batch(tmp_path, name):
    from monai.bundle import ckpt_export

    ckpt_export(**monai_arguments(Bundle.find(name), tmp_path / "model.ts"))
    predictor = load_predictor(Bundle.find(name), "cpu")
    images = torch.rand(2, *predictor.frame)
    with torch.no_grad():
        theirs, ours = one_view(predictor)(images), torch.jit.load(tmp_path / "model.ts")(images)
    theirs.pop("candidates", None), ours.pop("candidates", None)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_monais_onnx_export_gives_the_networks_outputs(tmp_path, shipped):
    import onnxruntime
    from monai.bundle import onnx_export

    onnx_export(**monai_arguments(shipped.bundle, tmp_path / "model.onnx"))
    image = np.random.default_rng(0).random((1, *shipped.predictor.frame), np.float32)
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": image})
    with torch.no_grad():
        logits = one_view(shipped.predictor)(torch.from_numpy(image))["logits"]
    np.testing.assert_allclose(outputs[-1], logits, atol=1e-4)

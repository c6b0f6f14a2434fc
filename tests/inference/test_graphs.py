import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import demur
from demur.bundle.folder import SHIPPED, Bundle
from demur.bundle.manifest import MODEL, Manifest
from demur.config.entries import model_sha256
from demur.inference import load_predictor
from demur.inference.graphs import write_manifest
from demur.inference.loading import Loader
from demur.inference.runtimes import OnnxRuntime, TorchRuntime
from demur.system.errors import explain
from demur.system.files import read_json, sha256, write_json
from demur.workflows.configs import run_config
from samples import STORED, heavy_imports, knee, on_torch, save_png

WITH_MANIFEST, WITH_GRAPH_INDEX = STORED / "fundus_manifest_1", STORED / "fundus_ensemble_4"
in_both_forms = pytest.mark.parametrize("stored", [WITH_MANIFEST, WITH_GRAPH_INDEX], ids=lambda path: path.name)


def copy_of(stored, tmp_path):
    return Bundle.find(stored).copy_to(tmp_path / "copy")


def edit(path, **changes):
    write_json(path, read_json(path) | changes)


def assert_stored_probabilities(table, stored):
    np.testing.assert_allclose(table.p1, pd.read_csv(stored / "results/predictions.csv").p1, atol=1e-4)


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_a_shipped_manifest_is_that_of_its_config_and_has_the_hash_of_every_model_file(folder):
    bundle, advice = Bundle(folder), "run scripts/models/make_graphs.py"
    manifest, config = Manifest.read(bundle.manifest_file), read_json(bundle.config("inference"))
    assert manifest.config_sha256 == model_sha256(config), advice
    assert Manifest.describe(config).with_files_of(manifest) == manifest
    files = {path.name: sha256(path) for path in bundle.models.iterdir() if path.suffix != ".json"}
    assert manifest.files == files and all(map(Loader(bundle, manifest).has_graph, manifest.networks)), advice
    assert (bundle.models / "model.onnx").stat().st_size < 1.5 * bundle.weights.stat().st_size  # float16 too


@pytest.mark.slow
def test_the_plain_command_grades_a_knee_and_draws_its_overlay_without_torch(tmp_path):
    image = save_png(tmp_path / "knee.png", knee())
    assert heavy_imports("predict", "knee_kl", image, "--explain", "--out", tmp_path / "out") == ["numpy"]


def test_a_trained_bundle_answers_from_its_graph_as_it_does_on_torch(trained):
    reader, images = demur.load(trained, "cpu"), sorted((trained / "drawn").rglob("*.png"))[:8]
    assert isinstance(reader.predictor.runtime, OnnxRuntime)
    pd.testing.assert_frame_equal(reader.read(*images), on_torch(trained).read(*images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("knee_kl", "knee_oai/images/9000*.jpg"),
        ("fundus_screening", "fundus_odir/images/0_*.jpg"),
        ("bone_findings", "bone_fracatlas/images/IMG000001*.jpg"),
    ],
)
def test_shipped_graphs_agree_with_torch_on_real_images(data_folder, name, images):
    some = sorted(data_folder.glob(images))[:2]
    theirs, ours = on_torch(name).read(*some), demur.load(name, "cpu").read(*some)
    pd.testing.assert_frame_equal(ours, theirs, atol=2e-3, rtol=2e-3)


@in_both_forms
def test_maps_that_a_graph_cannot_give_come_from_the_torch_network(stored):
    ours, theirs = (load_predictor(Bundle(stored), "cpu", on_torch) for on_torch in (False, True))
    frame = np.random.default_rng(0).random(ours.frame, np.float32)
    expected = theirs.runtime.explain(frame)
    assert isinstance(ours.runtime, OnnxRuntime) and expected
    np.testing.assert_equal(ours.runtime.explain(frame), expected)


def other_weights(bundle):
    torch.save({name: tensor * 2 for name, tensor in torch.load(bundle.weights).items()}, bundle.weights)


def other_setting(bundle):
    edit(bundle.config("inference"), method="mc_dropout")


def damaged_graph(bundle):
    next(bundle.models.glob("*.onnx")).write_bytes(b"half a gra")


def no_list_of_graphs(bundle):
    for name in ("manifest.json", "graphs.json"):
        (bundle.models / name).unlink(missing_ok=True)


@in_both_forms
@pytest.mark.parametrize("change", [other_weights, other_setting, damaged_graph, no_list_of_graphs])
def test_a_graph_never_answers_for_another_model(stored, change, tmp_path):
    change(copy := copy_of(stored, tmp_path))
    assert isinstance(load_predictor(copy, "cpu").runtime, TorchRuntime)


def test_a_change_that_leaves_the_network_alone_keeps_its_graph(tmp_path):
    edit((copy := copy_of(WITH_MANIFEST, tmp_path)).config("inference"), batch_size=7)
    predictor = load_predictor(copy, "cpu")
    assert predictor.batch_size == 7 and isinstance(predictor.runtime, OnnxRuntime)


def test_an_edited_method_is_refused_by_the_calibration_and_then_written_into_the_manifest(tmp_path):
    other_setting(copy := copy_of(WITH_MANIFEST, tmp_path))
    with pytest.raises(demur.DemurError, match=r"was fitted with network sampling .*demur calibrate"):
        demur.load(copy.root, "cpu")
    write_manifest(copy)
    predictor = load_predictor(copy, "cpu")
    assert isinstance(predictor.runtime, OnnxRuntime) and predictor.settings["network"]["sampling"][0] == "mc_dropout"


def test_prediction_runs_no_expression_of_a_config(tmp_path):
    copy, trace = copy_of(WITH_MANIFEST, tmp_path), tmp_path / "ran"
    edit(copy.config("inference"), dropout=f"$open({str(trace)!r}, 'w') and 0.1")
    with pytest.raises(demur.DemurError, match="prediction runs no Python from a config"):
        demur.load(copy.root, "cpu")
    assert not trace.exists()


def test_an_expression_that_a_user_wrote_into_a_bundle_of_an_earlier_release_still_counts(tmp_path):
    copy = copy_of(STORED / "fundus_3", tmp_path)
    imports = [*read_json(copy.config("inference"))["imports"], "$from demur.data import PaddedFraming"]
    edit(copy.config("inference"), imports=imports, framing="$PaddedFraming(@image_size, colour=@members > 0)")
    assert_stored_probabilities(demur.load(copy.root, "cpu").read(STORED / "fundus_3/images"), STORED / "fundus_3")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda copy: edit(copy.manifest_file, format_version=2), "by a later Demur"),
        (lambda copy: edit(copy.manifest_file, targets=[]), r"manifest.json is damaged \(targets: "),
        (lambda copy: edit(copy.manifest_file, files={"../model.pt": ""}), r"manifest.json is damaged \(files"),
        (lambda copy: edit(copy.manifest_file, networks={}), 'no network called "model"'),
        (lambda copy: edit(copy.manifest_file, framing={"_target_": "lab.Framing"}), "needs lab.Framing"),
        (lambda copy: copy.manifest_file.write_text("{"), "not valid JSON"),
        (lambda copy: (copy.models / "prosthesis.npz").unlink(), "prosthesis.npz is missing"),
        (lambda copy: shutil.copy(copy.weights, copy.models / "prosthesis.npz"), "prosthesis.npz is damaged, or was"),
    ],
)
def test_a_damaged_manifest_or_model_file_is_refused_by_name(damage, cause, tmp_path):
    damage(copy := copy_of("knee_kl", tmp_path))
    with pytest.raises(demur.DemurError, match=cause):
        demur.load(copy.root, "cpu")


@pytest.mark.slow
def test_a_copy_of_a_bundle_of_an_earlier_release_is_finished_in_the_present_form(tmp_path):
    write_manifest(copy := copy_of(WITH_GRAPH_INDEX, tmp_path))
    names = sorted(path.name for path in copy.models.iterdir())
    assert names == ["calibration.json", "manifest.json", "model.onnx", "model.pt"]
    assert "demur.inference.Predictor" not in json.dumps(read_json(copy.config("inference")))
    reader = demur.load(copy.root, "cpu")
    assert isinstance(reader.predictor.runtime, OnnxRuntime)
    assert_stored_probabilities(reader.read(WITH_GRAPH_INDEX / "images"), WITH_GRAPH_INDEX)


def test_a_gpu_that_torch_can_use_is_preferred_to_the_graphs(monkeypatch):
    loader = Loader(Bundle(WITH_MANIFEST), Bundle(WITH_MANIFEST).manifest)
    monkeypatch.setattr("demur.inference.loading.has_nvidia_card", lambda: True)
    monkeypatch.setattr("demur.networks.weights.choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(Loader, "torch_runtime", lambda *_: "on torch")
    assert loader.runtime(MODEL, "auto") == "on torch" and isinstance(loader.runtime(MODEL, "cpu"), OnnxRuntime)


@in_both_forms
def test_monais_command_answers_from_the_graph_too(stored, tmp_path, monkeypatch):
    monkeypatch.delattr(TorchRuntime, "__call__")
    places = {"dataset_dir": str(stored / "images"), "output_dir": str(tmp_path), "device": "cpu"}
    assert_stored_probabilities(run_config(Bundle(stored), "inference", places), stored)


def test_under_monais_command_an_override_of_the_network_is_not_passed_over(tmp_path):
    places = {"dataset_dir": str(WITH_MANIFEST / "images"), "output_dir": str(tmp_path), "device": "cpu"}
    with pytest.raises(RuntimeError) as raised:
        run_config(Bundle(WITH_MANIFEST), "inference", places | {"views": 3})
    assert "was fitted with network sampling" in explain(raised.value)


def test_a_network_that_has_no_graph_stays_on_torch_and_says_why(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("no such operator")

    other_weights(copy := copy_of(WITH_MANIFEST, tmp_path))
    monkeypatch.setattr(torch.onnx, "export", refuse)
    write_manifest(copy)
    assert "will predict on torch" in (said := capsys.readouterr().err) and "no such operator" in said
    assert sorted(path.name for path in copy.models.iterdir()) == ["calibration.json", "manifest.json", "model.pt"]

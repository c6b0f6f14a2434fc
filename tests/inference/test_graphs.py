import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import demur
from demur.bundle.folder import SHIPPED, Bundle
from demur.inference import graphs
from demur.inference.loading import load_predictor
from demur.inference.onnx_runtime import OnnxRuntime
from demur.inference.torch_runtime import TorchRuntime
from demur.networks import onnx_graph
from demur.system.files import read_json, write_json
from demur.workflows.configs import run_config
from demur.workflows.graphs import add_graphs
from samples import STORED, heavy_imports, knee, on_torch, save_png

WITH_GRAPHS = STORED / "fundus_ensemble_4"


def has_graphs(bundle):
    return graphs.has_graphs(read_json(bundle.config("inference")), bundle)


@pytest.fixture
def copy(tmp_path):
    return Bundle(shutil.copytree(WITH_GRAPHS, tmp_path / "copy"))


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_shipped_graphs_are_those_of_the_shipped_weights_and_hold_no_copy_of_them(folder):
    bundle = Bundle(folder)
    assert has_graphs(bundle), "run scripts/models/make_graphs.py"
    assert (bundle.models / "model.graph.onnx").stat().st_size < bundle.weights.stat().st_size / 2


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


def test_maps_that_a_graph_cannot_give_come_from_the_torch_network():
    ours, theirs = (load_predictor(Bundle(WITH_GRAPHS), "cpu", on_torch) for on_torch in (False, True))
    frame = np.random.default_rng(0).random(ours.frame, np.float32)
    expected = theirs.runtime.explain(frame)
    assert isinstance(ours.runtime, OnnxRuntime) and expected
    np.testing.assert_equal(ours.runtime.explain(frame), expected)


def other_weights(bundle):
    torch.save({name: tensor * 2 for name, tensor in torch.load(bundle.weights).items()}, bundle.weights)


def other_setting(bundle):
    config = read_json(bundle.config("inference"))
    write_json(bundle.config("inference"), config | {"method": "mc_dropout"})


@pytest.mark.parametrize(
    "change",
    [
        other_weights,
        other_setting,
        lambda bundle: (bundle.models / "model.graph.onnx").write_bytes(b"half a gra"),
        lambda bundle: (bundle.models / "graphs.json").write_text('{"format_version": 2}'),
    ],
)
def test_a_graph_never_answers_for_another_model(copy, change):
    change(copy)
    assert isinstance(load_predictor(copy, "cpu").runtime, TorchRuntime)


def test_a_gpu_that_torch_can_use_is_preferred_to_the_graphs(monkeypatch):
    config = read_json(Bundle(WITH_GRAPHS).config("inference"))
    monkeypatch.setattr(graphs, "has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("demur.networks.weights.choose_device", lambda _: torch.device("cuda"))
    assert graphs.on_graphs(config | {"device": "auto"}, Bundle(WITH_GRAPHS)) is None
    assert graphs.on_graphs(config | {"device": "cpu"}, Bundle(WITH_GRAPHS))


def test_monais_command_answers_from_the_graph_too(tmp_path, monkeypatch):
    monkeypatch.delattr(TorchRuntime, "__call__")
    places = {"dataset_dir": str(WITH_GRAPHS / "images"), "output_dir": str(tmp_path), "device": "cpu"}
    table = run_config(Bundle(WITH_GRAPHS), "inference", places)
    np.testing.assert_allclose(table.p1, pd.read_csv(WITH_GRAPHS / "results/predictions.csv").p1, atol=1e-4)


def test_a_network_that_has_no_graph_stays_on_torch_and_says_why(copy, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("no such operator")

    other_weights(copy)
    monkeypatch.setattr(onnx_graph, "traced_graph", refuse)
    monkeypatch.setattr(onnx_graph, "captured_graph", refuse)
    add_graphs(copy)
    assert "will predict on torch" in (said := capsys.readouterr().err) and "no such operator" in said
    assert sorted(path.name for path in copy.models.iterdir()) == ["calibration.json", "model.pt"]

"""A model from elsewhere gives its own probabilities as a bundle, and that bundle works everywhere."""

import json

import numpy as np
import onnx
import pandas as pd
import pytest
import requests
from onnx import TensorProto, helper
from PIL import Image
from scipy import special

import demur
from clinic import TOKEN, WITH_TOKEN, label_server, run_app, save_sample, save_study_image, served
from demur.bundle.folder import Bundle
from samples import STORED, chest, heavy_imports, run_cli, save_png

WEIGHTS = np.random.default_rng(0).normal(0, 1, (16, 5)).astype(np.float32)


def save_onnx(path, classes=1, shape=("N", 1, 32, 32), last=(), element=TensorProto.FLOAT):
    """The mean of each of 4 x 4 tiles of the first channel, times `WEIGHTS`; and then the operation `last`."""
    first = [0, 3, 1, 2] if shape[3] == 3 else [0, 1, 2, 3]
    nodes = [
        helper.make_node("Cast", ["x"], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["float"], ["turned"], perm=first),
        helper.make_node("Gather", ["turned", "red"], ["plane"], axis=1),
        helper.make_node("AveragePool", ["plane"], ["tiles"], kernel_shape=[8, 8], strides=[8, 8]),
        helper.make_node("Flatten", ["tiles"], ["features"]),
        helper.make_node("MatMul", ["features", "weights"], ["logits"]),
        helper.make_node(last or "Identity", ["logits"], ["image"]),  # names that the bundle's graph has too
    ]
    scale = 255 if element == TensorProto.UINT8 else 1
    stored = {"weights": WEIGHTS[:, :classes] / scale, "red": np.array([0])}
    inputs = [helper.make_tensor_value_info("x", element, shape)]
    outputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, None)]
    tensors = [onnx.numpy_helper.from_array(values, name) for name, values in stored.items()]
    graph = helper.make_graph(nodes, "tiles", inputs, outputs, tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


@pytest.fixture
def dull(tmp_path):
    """A grey picture that uses only the middle of its range, which the model must get as it is."""
    pixels = np.random.default_rng(1).integers(60, 180, (4, 4), np.uint8).repeat(8, 0).repeat(8, 1)
    return save_png(tmp_path / "dull.png", pixels), pixels[::8, ::8].ravel() / 255


def probabilities(tmp_path, image, model, *options):
    assert run_cli("wrap", model, "--target", "Lung nodule", "--out", tmp_path / "wrapped", *options) == 0
    table = demur.load(tmp_path / "wrapped").read(image)
    assert set(table.status) == {"referred"} and table.target[0] == "lung_nodule"
    return table.filter(regex=r"^p\d").to_numpy()


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, []),
        ({"last": "Sigmoid"}, []),
        ({"shape": (4, 3, 32, 32)}, []),
        ({"shape": ("N", 32, 32, 3), "element": TensorProto.UINT8}, []),
        ({"shape": ("N", "C", "H", "W")}, ["--size", 32, "--channels", 1]),
    ],
)
def test_one_output_is_a_logit_in_whatever_form_the_graph_takes_its_image(tmp_path, dull, form, options):
    found = probabilities(tmp_path, dull[0], save_onnx(tmp_path / "m.onnx", **form), *options)
    assert found[0, 1] == pytest.approx(special.expit(dull[1] @ WEIGHTS[:, 0]), abs=1e-5)


def test_several_outputs_are_classes_and_the_mean_and_deviation_are_applied(tmp_path, dull, capsys):
    model = save_onnx(tmp_path / "m.onnx", 5, last="Softmax")
    found = probabilities(tmp_path, dull[0], model, "--mean", 0.5, "--std", 0.25, "--ill-from", 2)
    assert found[0] == pytest.approx(special.softmax((dull[1] - 0.5) / 0.25 @ WEIGHTS), abs=1e-5)
    said = capsys.readouterr().out
    assert all(text in said for text in ("32 x 32, grey", "5 numbers (before its softmax), grades", "Features: 16,"))


def test_each_of_several_targets_takes_its_own_logit(tmp_path, dull):
    options = "--index", 3, "--target", "effusion", "--index", 1
    found = probabilities(tmp_path, dull[0], save_onnx(tmp_path / "m.onnx", 5), *options)
    assert found[:, 1] == pytest.approx(special.expit(dull[1] @ WEIGHTS[:, [3, 1]]), abs=1e-5)


@pytest.mark.parametrize(
    ("form", "options", "way_out"),
    [
        ({"shape": ("N", 1, "H", "W")}, [], "give it, as in --size 224"),
        ({"shape": ("N", "C", 32, 32)}, [], "give --channels 1"),
        ({"shape": ("N", 1, "H", "W")}, ["--size", 64], "check --size and --channels"),
        ({"classes": 5}, ["--target", "b"], "give one --index for each --target"),
        ({"classes": 5}, ["--index", 5], "--index runs from 0 to 4"),
        ({}, ["--mean", "0.1,0.2"], "one number or 1"),
        ({}, ["--output", "none"], "its outputs are image"),
        (None, [], "give the file as --weights"),
    ],
)
def test_what_cannot_be_told_is_asked_for_and_nothing_is_left_behind(tmp_path, capsys, form, options, way_out):
    (model := tmp_path / "m.onnx").write_bytes(b"\x80\x02 weights")
    if form is not None:
        save_onnx(model, **form)
    assert run_cli("wrap", model, "--target", "a", "--out", tmp_path / "out", *options) == 2
    assert way_out in capsys.readouterr().err and list(tmp_path.iterdir()) == [model]


def test_a_model_that_is_given_as_a_bundle_is_told_to_be_wrapped(tmp_path, capsys):
    assert run_cli("calibrate", save_onnx(tmp_path / "m.onnx"), "--data", tmp_path, "--out", tmp_path / "out") == 2
    assert "make one with: demur wrap" in capsys.readouterr().err


@pytest.mark.slow
def test_wrapping_an_onnx_file_needs_no_torch(tmp_path):
    arguments = "wrap", save_onnx(tmp_path / "m.onnx"), "--target", "a", "--like", "knee_kl", "--out", tmp_path / "out"
    assert heavy_imports(*arguments) == ["numpy"]


def test_a_borrowed_locator_finds_each_knee_and_its_rules_turn_other_images_away(tmp_path):
    model = save_onnx(tmp_path / "m.onnx", 5)
    assert run_cli("wrap", model, "--target", "kl", "--like", "knee_kl", "--out", tmp_path / "out") == 0
    reader = demur.load(tmp_path / "out")
    assert reader.targets[0].ill_from == 2
    assert reader.read(save_sample("knee_kl", tmp_path / "knees.dcm")).side.tolist() == ["R", "L"]
    assert reader.read(save_sample("fundus_screening", tmp_path / "eye.dcm")).gradable.tolist() == [0]


def test_a_stored_wrapped_bundle_gives_the_same_probability(dull):
    found = demur.load(STORED / "wrapped_1").read(dull[0]).p1[0]
    assert found == pytest.approx(special.expit((dull[1] - 0.5) / 0.25 @ WEIGHTS[:, 0]), abs=1e-5)


@pytest.fixture
def photograph(tmp_path):
    patches = np.random.default_rng(2).integers(0, 256, (9, 13, 3), np.uint8)
    return save_png(tmp_path / "photograph.png", np.array(Image.fromarray(patches).resize((390, 270), Image.BICUBIC)))


def small_network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(32, 3))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(deprecated|jit)")
@pytest.mark.parametrize("form", ["script", "program", "factory"])
def test_a_torch_model_gives_its_own_probabilities(tmp_path, dull, form, capsys):
    import torch

    network, image = small_network().eval(), torch.tensor(np.array(Image.open(dull[0])) / 255).float()[None, None]
    model, options = tmp_path / "model.pt2", ["--size", 32]
    if form == "script":
        torch.jit.script(network).save(model)
    elif form == "program":
        torch.export.save(torch.export.export(network, (image.repeat(2, 1, 1, 1),)), model)
        options = []
    else:
        network[-1].weight.data *= 5
        torch.save({"state_dict": network.state_dict()}, model)
        model, options = f"{__file__}:small_network", [*options, "--weights", model]
    found = probabilities(tmp_path, dull[0], model, *options)
    assert found == pytest.approx(network(image).softmax(1).detach().numpy(), abs=1e-5)
    assert "Features: 32," in capsys.readouterr().out


@pytest.mark.external
def test_a_pretrained_timm_network_gives_its_own_probabilities(tmp_path, photograph):
    import timm

    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(transform(Image.open(photograph))[None]).softmax(1).detach().numpy()
    found = probabilities(tmp_path, photograph, "timm:resnet18.a1_in1k")
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_fine_tuned_transformers_classes_and_pooling_are_read_from_its_weights(tmp_path, photograph, capsys):
    import timm
    import torch

    network = timm.create_model("test_vit", num_classes=5, global_pool="avg").eval()
    network.head.weight.data *= 20
    torch.save({"model": network.state_dict()}, weights := tmp_path / "checkpoint.pth")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    found = probabilities(tmp_path, photograph, "timm:test_vit", "--weights", weights)
    assert found == pytest.approx(
        network(transform(Image.open(photograph))[None]).softmax(1).detach().numpy(), abs=1e-5
    )
    assert run_cli("wrap", "timm:test_resnet", "--weights", weights, "--target", "a", "--out", tmp_path / "other") == 2
    assert "does not fit the network" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_zoo_bundle_gives_what_its_own_preprocessing_and_network_give(tmp_path, photograph, capsys):
    import torch
    from monai.bundle import ConfigParser

    steps = [
        {"_target_": "LoadImaged", "keys": "@key"},
        {"_target_": "EnsureChannelFirstd", "keys": "@key", "channel_dim": -1},
        {"_target_": "Resized", "keys": "@key", "spatial_size": "@size", "mode": "bilinear"},
        {"_target_": "CastToTyped", "keys": "@key", "dtype": "$torch.float32"},
        {"_target_": "NormalizeIntensityd", "keys": "@key", "nonzero": True, "channel_wise": True},
    ]
    config = {
        "imports": ["$import torch"],
        "bundle_root": "/workspace/bundle",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "key": "image",
        "size": [48, 64],
        "network_def": {
            "_target_": "Classifier",
            "in_shape": [3, 48, 64],
            "classes": 2,
            "channels": [4, 8],
            "strides": [2, 2],
        },
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": steps},
    }
    parser, root = ConfigParser(config), tmp_path / "zoo"
    network = parser.get_parsed_content("network_def").eval()
    (root / "configs").mkdir(parents=True), (root / "models").mkdir()
    (root / "configs/inference.json").write_text(json.dumps(config))
    torch.save(network.state_dict(), root / "models/model.pt")
    image = parser.get_parsed_content("preprocessing")({"image": str(photograph)})["image"]
    expected = network(image[None]).softmax(1).detach().numpy()
    assert probabilities(tmp_path, photograph, root) == pytest.approx(expected, abs=1e-4)

    steps.append({"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x / 2"})
    (root / "configs/inference.json").write_text(json.dumps(config))
    assert run_cli("wrap", root, "--target", "a", "--out", tmp_path / "other") == 2
    assert "has Lambdad, which is random or runs its own Python; give --size" in capsys.readouterr().err


@pytest.fixture(scope="module", params=["with features", "without"])
def certified(request, tmp_path_factory):
    """A model that measures the brightness of the lungs' bases, calibrated on 300 chests."""
    folder, rng = tmp_path_factory.mktemp("chests"), np.random.default_rng(0)
    for number in range(360):
        kind = ("normal", "effusion")[number % 2]
        save_png(
            folder / ("labelled" if number < 300 else "later") / str(number % 2) / f"{number}.png", chest(kind, rng)
        )
    model = onnx.load(save_onnx(folder / "m.onnx"))
    bases = np.zeros((16, 1), np.float32)
    bases[8:12] = 12
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(bases, "weights"))
    if request.param == "without":
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(bases.T, "weights"))
        model.graph.node[5].CopyFrom(helper.make_node("Mul", ["features", "weights"], ["logits"]))
        model.graph.node[6].CopyFrom(helper.make_node("ReduceSum", ["logits"], ["image"]))
    onnx.save(model, folder / "m.onnx")
    assert run_cli("wrap", folder / "m.onnx", "--target", "effusion", "--mean", 0.52, "--out", folder / "wrapped") == 0
    with pytest.MonkeyPatch.context() as patch:  # these synthetic chests are all alike enough to be taken for copies
        patch.setattr("demur.data.seen._LEAST_CORRELATION", 0.9999)
        patch.setattr("demur.data.seen._MOST_BITS_APART", 0)
        assert run_cli("calibrate", folder / "wrapped", "--data", folder / "labelled", "--out", folder / "local") == 0
        yield folder, request.param == "with features"


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_a_certified_wrapped_bundle_works_with_every_command(certified, tmp_path, capsys):
    from demur.workflows.configs import run_config

    (folder, has_features), local = certified, certified[0] / "local"
    checked = demur.evaluate(local, folder / "later", tmp_path / "checked")
    assert checked.metrics.loc["effusion", "accepted_share"].value > 0.8 and checked.decision != "not supported"
    assert "trained elsewhere (an ONNX file)" in (tmp_path / "checked/paper/methods.md").read_text()
    assert run_cli("check", local, folder / "labelled") == 0
    assert run_cli("export", local, "--out", tmp_path / "copy") == 0
    film = save_sample("bone_findings", tmp_path / "film.dcm")
    assert run_cli("predict", tmp_path / "copy", film, "--explain", "--dicom", "--out", tmp_path / "read") == 0
    assert pd.read_csv(tmp_path / "read/predictions.csv").familiar.tolist() == [int(not has_features)]
    run_config(Bundle(local), "inference", {"dataset_dir": str(film), "output_dir": str(tmp_path / "by_monai")})
    adapting = "calibrate", local, "--data", folder / "later", "--adapt", "--out", tmp_path / "adapted"
    assert run_cli(*adapting) == (0 if has_features else 2)
    assert run_cli("train", local, "--data", folder / "later") == 2 and "cannot train" in capsys.readouterr().err


@pytest.mark.external
def test_a_certified_wrapped_bundle_serves_the_pages_and_deploy(certified, tmp_path, monkeypatch):
    from demur.apps.deploy.packaging import write_app
    from demur.apps.web import offered_bundles, web_app

    monkeypatch.setenv("no_proxy", "127.0.0.1"), monkeypatch.setenv("DEMUR_TOKEN", TOKEN)
    local, film = certified[0] / "local", save_sample("bone_findings", tmp_path / "study/film.dcm")
    expected = demur.load(local).read(film).p1[0]
    with served(web_app(offered_bundles([str(local)]), 10)) as address:
        answers = [requests.post(f"{address}/read/local", files={"files": film.read_bytes()}).json()["images"][0]]
    with label_server(local, certified[0] / "later", tmp_path / "labels") as address:
        upload = {"params": {"output": "json"}, "files": {"file": film.read_bytes()}, "headers": WITH_TOKEN}
        answers.append(requests.post(f"{address}/infer/wrapped", **upload).json())
    if certified[1]:
        ended = run_app(
            write_app(Bundle(local), tmp_path / "app"), "-i", film.parent, "-o", tmp_path / "out", home=tmp_path
        )
        assert ended.returncode == 0, ended.stderr[-3000:]
        answers += json.loads((tmp_path / "out/results.json").read_text())["images"]
    assert [each["answers"][0]["probabilities"][1] for each in answers] == pytest.approx([expected] * len(answers))


@pytest.mark.slow
@pytest.mark.usefixtures("unrendered")
def test_a_wrapped_bundle_goes_from_shadow_to_live_at_a_site(certified, tmp_path):
    from demur.site.commissioning import commission
    from ward import Ward, new_site

    folder, rng = certified[0], np.random.default_rng(1)
    ward = Ward(new_site(tmp_path / "site", [Bundle(folder / "local")], audit={"reads_to_commission": 120}))

    def film(number):
        ward.truth[f"A{number}"] = number % 2
        own = {"PatientID": f"P{number}", "AccessionNumber": f"A{number}", "StudyInstanceUID": f"2.25.{number + 1}"}
        return save_study_image(tmp_path / "x.dcm", chest(("normal", "effusion")[number % 2], rng), **own).read_bytes()

    ward.receive(*map(film, range(120)))
    ward.read(ward.reports())
    commission(ward.site, "local", "Dr Head", {})
    ward.receive(film(121))
    assert (ward.status.state, ward.reports()[-1].outcome, ward.reports()[-1].validated) == ("live", "finding", "here")

"""The checks of MONAI's model zoo, and the entries for MONAI's programs. The schema's is in test_real_images.py."""

import io

import numpy as np
import pytest
import torch
from monai.bundle import create_workflow, verify_net_in_out

from demur.bundle.folder import SHIPPED, Bundle, RunFolder
from demur.bundle.writing import network_data_format, write_configs
from demur.data.sources import load_inputs
from demur.inference import load_predictor
from demur.networks import ClinNet
from demur.system.files import read_json, write_json
from samples import ROOT, TINY_BONES, TINY_EYES, film, knee, save_dicom, save_png

TINY_KNEES = {"backbone": "test_resnet", "image_size": [32, 64], "score_test": False}
TINY = {
    "knee_kl": TINY_KNEES,
    "fundus_screening": TINY_EYES,
    "bone_abnormality": TINY_BONES,
    "bone_findings": TINY_BONES,
}


@pytest.fixture(params=[*TINY, pytest.param("trained", marks=pytest.mark.slow)])
def bundle(request):
    return Bundle.find(request.getfixturevalue("trained") if request.param == "trained" else request.param)


def workflow_of(bundle, kind, **overrides):
    return create_workflow(config_file=str(bundle.config(kind)), workflow_type=kind, **overrides)


def check_shape(bundle, metadata):
    verify_net_in_out("network_def", str(metadata), str(bundle.config("inference")), bundle_root=str(bundle.root))


def test_a_copy_has_a_licence_the_terms_of_its_data_and_a_changelog(bundle, tmp_path):
    copy = bundle.copy_to(tmp_path)
    assert (copy.root / "LICENSE").read_text().endswith((ROOT / "LICENSE").read_text())
    assert "Terms: CC BY 4.0" in copy.data_license.read_text()  # a trained knee bundle holds the shipped finder
    assert copy.metadata["version"] in copy.metadata["changelog"]


def test_a_bundle_passes_the_checks_of_inference_and_its_metadata_has_its_networks_outputs(bundle):
    assert workflow_of(bundle, "inference").check_properties() == []
    check_shape(bundle, bundle.config("metadata"))
    predictor = load_predictor(bundle, "cpu")
    assert bundle.metadata["network_data_format"] == network_data_format(bundle, predictor.frame, predictor.runtime)


def test_the_check_of_shapes_reads_the_answer(tmp_path):
    bundle = Bundle.find("knee_kl")
    metadata = bundle.metadata
    metadata["network_data_format"]["outputs"]["pred"]["num_channels"] = 2
    write_json(tmp_path / "metadata.json", metadata)
    with pytest.raises(ValueError, match="output channel number `1` doesn't match"):
        check_shape(bundle, tmp_path / "metadata.json")


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_a_bundle_has_the_properties_of_training(name, tmp_path):
    workflow = workflow_of(Bundle.find(name), "train", output_dir=str(tmp_path), drawn_patients=20, **TINY[name])
    assert workflow.check_properties() == []
    assert workflow.trainer.data_loader.dataset is workflow.train_dataset
    assert workflow.trainer.inferer is workflow.train_inferer


def test_properties_that_are_set_later_choose_the_preset_and_the_schedule(trained, tmp_path):
    workflow = workflow_of(Bundle.find("knee_kl"), "train", output_dir=str(tmp_path), device="cpu", **TINY_KNEES)
    assert workflow.parser["preset"] == "demo"
    workflow.dataset_dir, workflow.max_epochs = str(trained / "drawn"), 3
    workflow.initialize()
    settled = [workflow.parser[key] for key in ("preset", "batch_size", "epochs", "backbone")]
    assert settled == ["compact", 32, 3, "test_resnet"] and workflow.max_epochs == 3


def test_monais_evaluator_gives_the_raw_outputs_of_prediction_for_each_knee(shipped, tmp_path):
    save_png(tmp_path / "both.png", film([knee(1, "R"), knee(3, "L", 1)], (300, 460), [(40, 20), (70, 280)]))
    save_dicom(tmp_path / "scan.dcm", knee(), Modality="CT")
    evaluator = workflow_of(shipped.bundle, "inference", dataset_dir=str(tmp_path), device="cpu").evaluator
    evaluator.run()

    batch, outputs = evaluator.state.batch, evaluator.state.output
    assert [(item["side"], "CT" in item["doubt"]) for item in batch] == [("R", False), ("L", False), ("", True)]
    expected = [raw.network.answer for raw in shipped.predictor.run(load_inputs([tmp_path], shipped.targets))]
    np.testing.assert_allclose([output["pred"]["logits"] for output in outputs], expected, rtol=1e-3, atol=1e-3)


def test_a_networks_outputs_can_be_saved_and_loaded_as_tensors():
    outputs = ClinNet("test_resnet").eval()(torch.rand(1, 1, 32, 32))
    torch.save(outputs, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), outputs)


@pytest.mark.parametrize(("parent", "restricted"), [(None, False), ("fundus_screening", True)])
def test_a_run_inherits_the_terms_of_the_weights_that_it_starts_from(tmp_path, parent, restricted):
    source = Bundle(SHIPPED / "fundus_screening")
    config = read_json(source.config("train")) | {"dataset_dir": "DATA", "finetune_from": parent, "distil_from": None}
    write_configs(config, {}, source, run := RunFolder(tmp_path))
    terms = run.data_license.read_text()
    assert "before you share it" in terms and ("RESEARCH USE ONLY" in terms) == restricted

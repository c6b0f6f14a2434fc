import json

import pandas as pd
import pytest
import torch

import demur
from demur.data import TrainingData, write_drawn_retinas
from demur.system.files import read_json
from samples import TINY_BONES, TINY_EYES, run_cli

GRADE = {"_target_": "demur.targets.Target", "name": "dr_grade", "classes": 5, "ill_from": 2}
KINDS = {"_target_": "demur.targets.Target", "name": "kind", "classes": 3}
METRIC = "evaluator::key_val_metric"
SMALL = {
    "knee_kl": {"backbone": "test_resnet", "image_size": [32, 64]},
    "fundus_screening": TINY_EYES,
    "bone_findings": TINY_BONES,
}


def train(bundle, out, settings, *more):
    options = [f"--set={key}={json.dumps(value)}" for key, value in (SMALL[bundle] | settings).items()]
    return run_cli("train", bundle, "--out", out, *options, *more)


@pytest.mark.parametrize(
    ("bundle", "settings", "cause"),
    [
        ("knee_kl", {"targets": [GRADE, GRADE | {"name": "other"}]}, "ClinNet learns one graded target"),
        ("knee_kl", {"targets": [KINDS]}, "the evidential head needs ordered grades"),
        ("knee_kl", {"evidential": False, "network_def::classes": 3}, "gives 3 logits, but kl has 5 classes"),
        ("knee_kl", {"loss": {"_target_": "demur.losses.ClassLoss"}}, "ClassLoss needs logits"),
        ("knee_kl", {f"{METRIC}::classes": 3}, "grading_metrics is set to 3 classes, but kl has 5"),
        ("knee_kl", {METRIC: {"_target_": "demur.engines.screening_metrics"}}, "screening_metrics needs logits"),
        ("knee_kl", {"augmentation::mixup": 0.2}, "a target has more classes"),
        ("fundus_screening", {"loss": {"_target_": "demur.losses.ClinNetLoss"}}, "ClinNetLoss needs one answer"),
        ("fundus_screening", {"loss_kind": "hinge"}, "must be cross_entropy or flsd53"),
        ("fundus_screening", {"method": "msp", "score": "variance"}, 'score is "variance"'),
        ("fundus_screening", {"mirror": True}, "mirror needs images"),
        ("bone_findings", {"loss": {"_target_": "demur.losses.ClassLoss"}}, "leave the box head untrained"),
        (
            "fundus_screening",
            {"preset": "demo", "train_backbone": True, "later_frozen": "layer1"},
            'later_frozen is "l',
        ),
        ("bone_findings", {"freeze_through": "denseblock1"}, 'freeze_through is "denseblock1"'),
        ("bone_findings", {"stage": 9}, 'stage is 9, but backbone "test_resnet" has stages 1 to 4'),
        ("bone_findings", {"framing::colour": True}, "HybridNet cannot take the framing's frames"),
    ],
)
def test_parts_that_do_not_fit_stop_the_run_before_the_audit(bundle, settings, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TrainingData, "__init__", lambda *_, **__: pytest.fail("the audit began"))
    assert train(bundle, tmp_path / "run", settings) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ({"preset": "compact", "pretrained": False}, "val_auroc"),
        (
            {"preset": "end_to_end", "pretrained": False, "backbone": "test_resnet"}
            | {METRIC: {"_target_": "demur.engines.grading_metrics", "classes": 5}},
            "val_qwk",
        ),
    ],
    ids=["frozen", "end to end"],
)
@pytest.mark.slow
@pytest.mark.usefixtures("without_graphs")
def test_the_fundus_bundle_trains_on_a_graded_target(settings, metric, tmp_path):
    table = pd.read_csv(path := write_drawn_retinas(tmp_path / "data", 30), dtype={"patient": str})
    table.assign(dr_grade=table.index // 2 % 5)[["image", "patient", "dr_grade"]].to_csv(path, index=False)
    assert train("fundus_screening", tmp_path / "run", settings | {"targets": [GRADE]}, "--data", path) == 0

    assert metric in torch.load(tmp_path / "run/training/checkpoint.pt")["history"][0]["metrics"]
    assert read_json(tmp_path / "run/configs/metadata.json")["network_data_format"]["outputs"]["pred"][
        "spatial_shape"
    ] == [5, 5]
    row = demur.load(tmp_path / "run").read(path.parent / table.image[0]).iloc[0]
    assert row.target == "dr_grade" and sum(row[f"p{grade}"] for grade in range(5)) == pytest.approx(1, abs=1e-4)

"""Targets that follow a grade cannot contradict it: in the network, after calibration, or in a label table."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from demur import DemurError
from demur.data.formats.label_table import read_label_table
from demur.networks.heads import ClassLayers, against_class_zero
from demur.targets import Target
from demur.uncertainty import Plan, Sample, decide, fit
from demur.uncertainty.statement import statement

TARGETS = [
    Target("glaucoma"),
    Target("dr", grade_column="dr_grade", in_clear=False),
    Target("referable_dr", grade_column="dr_grade", from_grade=2),
    Target("dr_grade", 5, 1, in_clear=False),
]


def eyes(number, seed, shift=0.0):
    """Outputs whose grades are too high by `shift`, and whose followers' own are noise."""
    rng = np.random.default_rng(seed)
    grade, glaucoma = rng.choice(5, number, p=[0.55, 0.15, 0.15, 0.1, 0.05]), rng.integers(2, size=number)
    seen = grade + shift + rng.normal(0, 0.5, number)
    noise = rng.normal(size=(number, 2))
    raw = [np.outer(glaucoma - 0.5 + noise[:, 0] / 3, [0, 6]), noise, noise, -2 * (seen[:, None] - np.arange(5)) ** 2]
    return raw, np.column_stack([glaucoma, grade >= 1, grade >= 2, grade]), rng.normal(size=(number, 4))


@pytest.mark.parametrize(("unknown", "adapt"), [([], False), ([2, 3], False), ([2, 3], True)])
def test_followers_are_sums_of_the_grades_and_their_labels_alone_can_calibrate_those(unknown, adapt):
    raw, labels, features = eyes(300, 0, shift=0.7)
    labels[:, unknown] = -1
    calibration = fit(
        Sample(raw, labels, np.arange(300), features=features), TARGETS, plan=Plan.of_options(adapt=adapt)
    )
    raw, labels, features = eyes(2000, 1, shift=0.7)
    _, dr, referable, grade = decide(calibration, raw, features)
    for follower, line in ((dr, 1), (referable, 2)):
        assert follower.probabilities[:, 1] == pytest.approx(grade.probabilities[:, line:].sum(1), abs=1e-9)
        assert (follower.prediction == (grade.prediction >= line)).all()
    assert dr.probabilities[:, 1].mean() == pytest.approx(labels[:, 1].mean(), abs=0.06)
    assert (dr.status == "accepted").any() and (grade.status == "accepted").any() != bool(unknown)


def test_a_disease_that_a_grade_and_its_follower_share_is_named_once():
    raw, labels, _ = eyes(600, 0)
    targets = [replace(target, condition="retinopathy") if not target.in_clear else target for target in TARGETS]
    assert "- It does not rule out retinopathy." in statement(fit(Sample(raw, labels, np.arange(600)), targets))


def test_a_network_mixes_numbers_of_classes_and_sums_the_grades_for_their_followers():
    torch.manual_seed(0)
    _, dr, referable, grade = probabilities = (
        against_class_zero(ClassLayers(TARGETS, 8)(torch.randn(6, 8)))[:, :, 0].softmax(-1).unbind(1)
    )
    assert all(each[:, 2:].max() < 1e-9 for each in probabilities[:3]) and grade.min() > 1e-3
    assert torch.allclose(dr[:, 1], grade[:, 1:].sum(1)) and torch.allclose(referable[:, 1], grade[:, 2:].sum(1))


@pytest.mark.parametrize(
    ("targets", "cells"), [(TARGETS, "1,,0"), (TARGETS, ",1,1"), (TARGETS[:3], "0,,3"), (TARGETS[:3], "0,1,")]
)
def test_labels_that_no_grade_could_give_are_a_fault(targets, cells, tmp_path):
    (tmp_path / "labels.csv").write_text(f"image,dr,referable_dr,dr_grade\na.png,1,,Moderate\nb.png,{cells}\n")
    with pytest.raises(DemurError, match=r"row 3: .* cannot all be true") as raised:
        read_label_table(tmp_path / "labels.csv", targets)
    assert raised.value.cases[0].labels == {"dr": 1, "referable_dr": 1} | {t.name: 2 for t in targets[3:]}

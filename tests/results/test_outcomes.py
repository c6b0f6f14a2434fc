"""One outcome for a study, how far it is validated, and the words for it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from demur.results.outcomes import outcomes_of
from demur.results.rows import with_validity
from demur.results.studies import by_study as combined_views
from demur.results.table import tidy
from demur.results.wording import by_image, by_study
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.decision import ANOTHER_SITE, NEW_DEVICE
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.predictions import LogitScaling
from demur.uncertainty.target_fitting import referring_all
from samples import KL

FRACTURE = Target("fracture", condition="a fracture", boxes="own")
BOX_COLUMNS = ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]
NO_BOXES = pd.DataFrame(columns=BOX_COLUMNS)
NO_ANSWER = {
    "status": "referred",
    "reason": "why",
    "prediction": None,
    "p0": None,
    "p1": None,
    "set": "",
    "gradable": 0,
}
TOO_POOR = {"status": "referred", "reason": "too dark", "gradable": 0, "familiar": 0}


def calibration_for(target, clear=True):
    rule = ClearRule([target.name], threshold=0.1, patients=100) if clear else None
    return Calibration(Promises(), [referring_all(target, LogitScaling.unchanged(target.classes))], clear=rule)


def row(p=0.02, **changes):
    status, reason = ("referred", "the model is not sure enough") if 0.03 < p < 0.9 else ("accepted", "")
    answer = {"status": status, "reason": reason, "prediction": int(p > 0.5), "p0": 1 - p, "p1": p, "set": "{0}"}
    flags = {"familiar": 1, "gradable": 1, "suits": 1, "validated": "here", "uncertainty": min(p, 1 - p)}
    return {"instance": 0, "side": "", "target": "fracture", "study": "S", **answer, **flags, **changes}


def knee(grade, **changes):
    return row(target="kl", prediction=grade, **{f"p{k}": 0.96 if k == grade else 0.01 for k in range(5)}) | changes


def table_of(*rows):
    return tidy(pd.DataFrame([{"image": f"{number}.png", **each} for number, each in enumerate(rows)]))


@pytest.mark.parametrize(
    ("rows", "outcome", "status"),
    [
        ([row(0.04), row(0.05)], "clear", "accepted"),
        ([row(0.06), row(0.05)], "unsure", "referred"),  # 1 - 0.94 * 0.95 > 0.1
        ([row(), row(0.95)], "finding", "accepted"),
        ([row(0.2), row(0.95)], "finding", "referred"),
        ([row(), row(0.6)], "finding", "referred"),
        ([row(), row(**NO_ANSWER, suits=0)], "clear", "accepted"),
        ([row(side="R"), row(**NO_ANSWER, suits=0, side="R")], "clear", "accepted"),
        ([row(side="R"), row(**NO_ANSWER, suits=0, side="L")], "unsure", "referred"),
        ([row(), row(**NO_ANSWER)], "unsure", "referred"),
        ([row(), row(**TOO_POOR)], "unsure", "referred"),
        ([row(), row(**NO_ANSWER | {"status": "refused"})], "unsure", "referred"),
        ([row(), row(status="referred", reason="odd", familiar=0)], "unsure", "referred"),
        ([row(0.95, **TOO_POOR)], "ungradable", "referred"),
    ],
    ids=[
        *("low together", "too high together", "sure finding", "finding beside a doubt", "probable finding"),
        *("other view", "other view of that side", "only view of a side", "nothing to grade", "too poor"),
        *("damaged file", "out of distribution", "no image read"),
    ],
)
def test_a_study_gets_one_outcome(rows, outcome, status):
    (study,) = outcomes_of(table_of(*rows), calibration_for(FRACTURE)).itertuples()
    assert (study.outcome, study.status, bool(study.reason)) == (outcome, status, status == "referred")


def test_a_calibration_with_no_study_threshold_clears_a_study_whose_rows_are_all_accepted():
    table = table_of(row(), row(), row(study="T"), row(0.04, study="T"))
    assert outcomes_of(table, calibration_for(FRACTURE, clear=False)).outcome.tolist() == ["clear", "unsure"]


def test_rows_go_by_study_else_by_patient_else_by_image():
    owners = [("A", "1"), ("B", "1"), ("A", "1"), ("C", ""), ("C", ""), ("", ""), ("", "")]
    table = table_of(*(row(patient=patient, study=study) for patient, study in owners))
    images = outcomes_of(table, calibration_for(FRACTURE)).images.tolist()
    assert images == ["0.png; 2.png", "1.png", "3.png; 4.png", "5.png", "6.png"]


def test_findings_name_each_knee_and_the_priority_is_the_likeliest():
    table = table_of(knee(1, side="L"), knee(3, side="R"))
    boxes = pd.DataFrame([(image, 0, "knee", 1, 0, 0, 9, 9) for image in table.image], columns=BOX_COLUMNS)
    (study,) = outcomes_of(table, calibration_for(KL), boxes).itertuples()
    assert study.findings == "right knee KL 3; left knee KL 1" and study.priority == pytest.approx(0.98)


def test_a_lateral_view_does_not_override_the_frontal_one_among_the_combined_views():
    table = table_of(knee(0), knee(3, status="referred", gradable=0, suits=0), knee(0, study="T"), knee(0, study="T"))
    views = combined_views(table).set_index("study")
    assert (views.prediction["S"], views.status["S"]) == (0, "accepted")


def test_only_the_rows_of_a_device_that_differs_or_is_new_are_void():
    rng = np.random.default_rng(0)
    detector = OodDetector(None, np.sort(rng.normal(size=300)))
    calibration = replace(calibration_for(FRACTURE), detector=detector, devices=("same", "changed"))
    devices = ["same"] * 40 + ["changed"] * 12 + ["new"]
    rows = [row(study="", device=name, u_distance=rng.normal(3 * (name == "changed"))) for name in devices]
    table, warnings = with_validity(table_of(*rows), calibration, local=True)
    assert table.groupby("device").validated.unique().map(list).to_dict() == {
        "same": ["here"], "changed": ["void"], "new": ["void"],
    }  # fmt: skip
    assert warnings == [ANOTHER_SITE, NEW_DEVICE] and set(table.warning[table.device == "same"]) == {""}
    assert set(table.status) == {"accepted"} and set(table.calibration) == {calibration.identifier}


@pytest.mark.parametrize(("validated", "tone"), [("here", "clear"), ("elsewhere", "quiet"), ("void", "quiet")])
def test_green_and_no_reader_are_only_for_what_was_validated_here(validated, tone):
    (study,) = by_study(table_of(row(validated=validated)), NO_BOXES, calibration_for(FRACTURE))
    (answer,) = study.images[0].answers
    here = validated == "here"
    assert (study.tone, answer.tone, study.needs_reader) == (tone, tone, not here)
    assert ("needs no reader" in study.decision, "10%" in answer.words.decision) == (here, here)


def test_only_an_accepted_answer_says_no_sign_and_then_it_shows_no_box():
    table = table_of(row(), row(0.3), row(0.3), row(**TOO_POOR))
    boxes = pd.DataFrame([(f"{n}.png", 0, "fracture", 0.64, 0, 0, 9, 9) for n in (0, 1, 3)], columns=BOX_COLUMNS)
    answers = [image.answers[0] for image in by_image(table, boxes, calibration_for(FRACTURE))]
    assert [(answer.words.result, len(answer.boxes)) for answer in answers] == [
        ("No sign of a fracture", 0),
        ("Possible signs of a fracture", 1),
        ("A fracture is not ruled out", 0),
        ("No answer", 0),
    ]

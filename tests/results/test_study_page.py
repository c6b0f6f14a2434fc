"""What a clinician is shown of a study: its marks, and its one page."""

import io
from dataclasses import replace

import numpy as np
import pytest
from pypdf import PdfReader

from demur.anatomy.evidence import Evidence, Measurement
from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.results.marks import Mark, marked_picture, marks_of
from demur.results.record import Validity, studies_of
from demur.results.study_page import study_page
from demur.results.table import measurement_rows
from demur.results.wording import earlier_lines
from demur.targets import Target
from records import FRACTURE, calibration_for, images, knee, row, studies
from samples import KL

GREY = Picture(np.full((200, 200), 0.3, np.float32))
WIDTH = Measurement("jsw_medial", 2.4, "mm", (((50, 100), (50, 106)),), "at the detector")


def knee_study(grade, plausible, date="2026-03-01", side="R", validated="here", patient="P7"):
    calibration = calibration_for(replace(KL, advice="Compare with earlier films."))
    (image,) = images([knee(grade, set=plausible, side=side, date=date, patient=patient)], calibration)
    evidence = Evidence((WIDTH,), left_out={"jsw_lateral": "metal lies across the joint"})
    image = replace(image, regions=(replace(image.regions[0], evidence=evidence),))
    return studies_of([image], calibration, lambda _: [Validity(validated)])[0]


def text_of(pdf):
    (page,) = PdfReader(io.BytesIO(pdf)).pages
    return " ".join(page.extract_text().split())


def test_the_page_has_the_finding_the_widths_what_was_left_out_and_what_to_do():
    study = knee_study(3, "{2, 3}", patient="<b>Ж&7")
    text = text_of(study_page(study, lambda _: GREY, "knee 1.0", [knee_study(1, "{0, 1}", "2024-01-05")]))
    for words in (
        "Patient <b>Ж&7",
        study.words.impression,
        "Plausible: grade 2 or grade 3",
        "Medial joint space 2.4 mm",
        "Lateral joint space not measured: metal lies across the joint",
        "Widths are at the detector",
        "2024-01-05, right: estimated grade 1; medial joint space 2.4 mm. Worse now.",
        "Compare with earlier films.",
        "not a medical device",
    ):
        assert words in text
    assert [(each["name"], each["side"]) for each in measurement_rows(study.images)] == [("jsw_medial", "R")]


def test_a_study_of_many_images_still_has_one_page_which_is_the_same_each_time():
    (study,) = studies([row()] * 60)
    first, second = (study_page(study, lambda _: GREY, "bones 1.0") for _ in range(2))
    assert first == second and "Not shown: 56 more pictures" in text_of(first)


@pytest.mark.parametrize(
    ("before", "said"),
    [
        ((2, "{1, 2}"), "No definite change since."),
        ((1, "{1}"), "Worse now."),
        ((4, "{4}"), "Better now."),
        ((1, "{1}", "2024-01-05", "L"), "mm."),
        ((1, "{1}", "2024-01-05", "R", "void"), "mm."),
    ],
)
def test_a_difference_is_a_change_only_for_one_side_whose_sets_do_not_overlap(before, said):
    (line,) = earlier_lines(knee_study(3, "{2, 3}"), [knee_study(*before)])
    assert line.endswith(said)


@pytest.mark.parametrize(("p", "kinds"), [(0.02, [[], []]), (0.3, [[], ["likeliest"]]), (0.95, [["finding"]] * 2)])
def test_an_unsure_study_shows_its_one_likeliest_place_dashed(p, kinds):
    boxes = [(f"{number}.png", 0, "fracture", score, 1, 2, 30, 40) for number, score in enumerate((0.1, 0.2))]
    (study,) = studies([row(p), row(p)], calibration_for(FRACTURE), boxes)
    marks = [marks_of(study, image) for image in study.images]
    assert [[mark.kind for mark in own] for own in marks] == kinds
    assert all(mark.dashed == (mark.kind == "likeliest") for own in marks for mark in own)


def test_labels_do_not_overprint():
    def yellow(text, boxes):
        corners = [((80 + n, 90), (120 + n, 90), (120 + n, 110), (80 + n, 110)) for n in range(boxes)]
        marks = [Mark(0, "finding", each, True, False, "#ffff00", text) for each in corners]
        return int((np.asarray(marked_picture(GREY, marks, Box(0, 0, 200, 200), 600))[..., 0] > 200).sum())

    one, three = (yellow("fracture", boxes) - yellow("", boxes) for boxes in (1, 3))
    assert three == pytest.approx(3 * one, rel=0.1)


def test_the_worst_grade_comes_first_however_sure_a_milder_one_is():
    calibration = calibration_for(Target("kl", 5, 1, "retinopathy", urgent_from=3))
    doubtful = {"p0": 0.3, "p1": 0.0, "p2": 0.0, "p3": 0.1, "p4": 0.6}
    mild, proliferative = studies([knee(1, study="A"), knee(4, study="B", **doubtful)], calibration)
    assert proliferative.priority > mild.priority
    assert (mild.words.verdict, proliferative.words.verdict) == ("Finding", "Urgent finding")

"""One outcome for a study, how far it is validated, and the words for it."""

from dataclasses import replace

import numpy as np
import pytest

from demur.results.record import ANOTHER_SITE, NEW_DEVICE, batch_validity, studies_of
from demur.results.table import outcome_row, outcomes_table, predictions_table
from demur.results.wording import answer_lines, finding_lines
from demur.targets import Target
from demur.uncertainty.out_of_distribution import OodDetector
from records import FRACTURE, IMPLANT, NO_ANSWER, TOO_POOR, calibration_for, cards, images, knee, row, studies
from samples import KL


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
        ([row(), row(**NO_ANSWER, suits=0, side="L")], "clear", "accepted"),
        ([row(), *(row(**NO_ANSWER, suits=0, side=side) for side in "LR")], "unsure", "referred"),
        ([row(), row(**NO_ANSWER)], "unsure", "referred"),
        ([row(), row(**TOO_POOR)], "unsure", "referred"),
        ([row(), row(**NO_ANSWER | {"status": "refused"})], "unsure", "referred"),
        ([row(), row(status="referred", reason="odd", familiar=0)], "unsure", "referred"),
        ([row(0.95, **TOO_POOR)], "ungradable", "referred"),
    ],
    ids=[
        *("low together", "too high together", "sure finding", "finding beside a doubt", "probable finding"),
        *("other view", "other view of that side", "only view of a side", "other view of perhaps that side"),
        *("other views of both sides", "nothing to grade", "too poor"),
        *("damaged file", "out of distribution", "no image read"),
    ],
)
def test_a_study_gets_one_outcome(rows, outcome, status):
    (study,) = outcomes_table(studies(rows)).itertuples()
    assert (study.outcome, study.status, bool(study.reason)) == (outcome, status, status == "referred")
    assert study.needs_reader == (status == "referred")


@pytest.mark.parametrize(("p", "threshold", "outcome"), [(0.02, 0.01, "clear"), (0.05, 0.1, "unsure")])
def test_a_study_of_one_question_takes_the_decision_on_its_answer(p, threshold, outcome):
    """The row's threshold is 0.03, and so on the other side of p than the study's."""
    assert studies([row(p)], calibration_for(FRACTURE, threshold=threshold))[0].outcome == outcome


def test_a_calibration_with_no_study_threshold_clears_a_study_whose_rows_are_all_accepted():
    rows = [row(), row(), row(study="T"), row(0.04, study="T")]
    found = studies(rows, calibration_for(FRACTURE, threshold=None, by_answers=True))
    assert [study.outcome for study in found] == ["clear", "unsure"]


def test_a_study_that_lacks_the_answer_for_a_disease_is_not_clear_of_it():
    (study,) = studies([row()], calibration_for(FRACTURE, Target("tumour")))
    assert study.outcome == "unsure" and "no answer for tumour" in study.decision.reason


@pytest.mark.parametrize(
    ("stray", "referred"),
    [("a/1/IM2", {"A"}), ("a/2/IM1", {"A"}), ("mixed/IM3", set()), ("IM1", set())],
    ids=["beside its image", "alone in its series", "among two studies", "above them all"],
)
def test_a_file_too_damaged_to_name_its_study_refers_the_one_whose_folder_it_is_in(stray, referred):
    rows = [row(image=name, study=study) for name, study in (("a/1/IM1", "A"), ("mixed/IM1", "B"), ("mixed/IM2", "C"))]
    *read, unread = studies([*rows, row(**NO_ANSWER | {"status": "refused"}, image=stray, study="")])
    assert {each.study for each in read if each.outcome != "clear"} == referred and unread.outcome == "ungradable"


def test_rows_go_by_study_else_by_patient_else_by_image():
    owners = [("A", "1"), ("B", "1"), ("A", "1"), ("C", ""), ("C", ""), ("", ""), ("", "")]
    found = outcomes_table(studies([row(patient=patient, study=study) for patient, study in owners]))
    assert found.images.tolist() == ["0.png; 2.png", "1.png", "3.png; 4.png", "5.png", "6.png"]


def test_a_table_that_numbers_no_instances_keeps_each_side_of_a_film_to_itself():
    (study,) = studies([row(image="film", side="L"), row(0.95, image="film", side="R")])
    assert study.words.findings == "fracture (right)"


@pytest.mark.parametrize("sides", ["LR", ("", "")])
def test_a_films_row_with_no_answer_is_not_hidden_by_its_other_row(sides):
    unanswered = row(**NO_ANSWER | {"gradable": 1}, image="film", side=sides[1])  # another model's has no such flag
    (study,) = studies([row(image="film", side=sides[0]), unanswered])
    assert study.outcome == "unsure"


def test_findings_name_each_knee_and_the_priority_is_the_likeliest():
    boxes = [(f"{number}.png", 0, "knee", 1, 0, 0, 9, 9) for number in (0, 1)]
    (study,) = studies([knee(1, side="L"), knee(3, side="R")], calibration_for(KL), boxes)
    assert study.words.findings == "right knee KL 3; left knee KL 1" and study.priority == pytest.approx(0.98)
    assert study.words.impression == "Signs of OA: right knee KL 3; left knee KL 1."


def test_the_words_do_not_repeat_what_a_grade_says():
    any_oa = Target("oa", condition="OA", grade_column="kl", from_grade=2)
    severe = Target("severe", condition="severe OA", grade_column="kl", from_grade=3)
    rows = [row(0.97, target="oa"), row(0.97, target="severe"), knee(3)]
    (study,) = studies([each | {"image": "film", "side": "R"} for each in rows], calibration_for(any_oa, severe, KL))
    assert study.words.impression == "Signs of OA: right KL 3."
    assert finding_lines(study) == ["Right: Signs of severe OA. Signs of OA (estimated grade 3 of 4)."]


def test_an_image_that_cannot_be_read_says_why_once_for_all_its_targets():
    rows = [row(**TOO_POOR, image="film", target=name) for name in ("fracture", "implant")]
    (study,) = studies(rows, calibration_for(FRACTURE, IMPLANT))
    assert answer_lines(study, study.images[0]) == ["Not read, since too dark."]


def test_a_healthy_grade_that_no_promise_covers_is_not_among_the_findings():
    rows = [row(0.95, image="film"), knee(0, image="film")]
    (study,) = studies(rows, calibration_for(FRACTURE, replace(KL, in_clear=False)))
    assert study.words.findings == "fracture"


def batch(devices, calibration, shifts, rng):
    rows = [row(study="", device=name, u_distance=rng.normal(10 + shifts.get(name, 0))) for name in devices]
    own = images(rows, calibration)
    return predictions_table(own, studies_of(own, calibration, batch_validity(calibration, local=True)))


def test_only_the_studies_of_a_device_that_differs_or_is_new_are_void():
    rng = np.random.default_rng(0)
    detector = OodDetector(None, np.sort(rng.normal(10, size=300)))
    calibration = replace(calibration_for(FRACTURE), detector=detector, devices=("same", "changed"))
    table = batch(["same"] * 40 + ["changed"] * 12 + ["new"], calibration, {"changed": 3}, rng)
    said = table.drop_duplicates(["device", "validated", "outcome"])
    assert said[["device", "validated", "warning", "outcome", "needs_reader"]].to_numpy().tolist() == [
        ["same", "here", "", "clear", 0],
        ["changed", "void", ANOTHER_SITE, "unsure", 1],
        ["new", "void", NEW_DEVICE, "unsure", 1],
    ]
    assert set(table.status) == {"accepted"} and set(table.calibration) == {calibration.identifier}


def test_a_device_that_took_a_fifth_of_the_calibration_images_is_judged_by_its_own():
    """Its distances lie 0.75 standard deviations above the other device's."""
    rng, devices, void = np.random.default_rng(0), np.where(np.arange(210) < 42, "minor", "major"), np.zeros(3)
    for _ in range(100):
        features = rng.normal(10 + 0.75 * (devices == "minor"))[:, None]
        detector = OodDetector.fit(rng.normal(size=(1000, 1)), features, devices)
        usual, changed = (detector.model.distance(rng.normal(mean, size=(50, 1))) for mean in (10.75, 12))
        void += [detector.is_shifted(usual), *(detector.is_shifted(each, ["minor"]) for each in (usual, changed))]
    against_all, against_its_own, after_a_change = void
    assert against_all > 40 and against_its_own <= 4 and after_a_change >= 95


@pytest.mark.parametrize(("p", "outcome"), [(0.02, "unsure"), (0.95, "finding")])
def test_a_void_study_is_never_clear_or_accepted(p, outcome):
    (study,) = studies([row(p)], validated="void")
    written = outcome_row(study)
    assert (written["outcome"], written["status"], written["needs_reader"]) == (outcome, "referred", 1)
    assert study.by_thresholds.status == "accepted" and "a person should read" in written["impression"]
    assert cards(study)[0].words.result in ("A fracture is not ruled out", "Probable signs of a fracture")


@pytest.mark.parametrize(("validated", "tone"), [("here", "clear"), ("elsewhere", "quiet"), ("void", "unsure")])
def test_green_and_no_reader_are_only_for_what_was_validated_here(validated, tone):
    (study,) = studies([row()], validated=validated)
    (card,), here = cards(study), validated == "here"
    assert (study.words.tone, card.tone, study.needs_reader) == (tone, tone, not here)
    assert ("needs no reader" in study.words.decision, "10%" in card.words.decision) == (here, here)


def test_an_answer_that_is_accepted_by_itself_does_not_say_no_sign_in_a_study_that_is_referred():
    boxes = [(f"{n}.png", 0, "fracture", 0.64, 0, 0, 9, 9) for n in (1, 3)]
    (study,) = studies([row(), row(0.3), row(0.3), row(**TOO_POOR)], boxes=boxes)
    assert [(card.words.verdict, card.words.result, len(card.boxes)) for card in cards(study)] == [
        ("Needs a reader", "A fracture is not ruled out", 0),
        ("Needs a reader", "Possible signs of a fracture", 1),
        ("Needs a reader", "A fracture is not ruled out", 0),
        ("Could not be read", "No answer", 0),
    ]


def test_an_answer_that_is_referred_by_itself_says_no_sign_and_shows_no_box_in_a_clear_study():
    (study,) = studies([row(0.04, set="{0, 1}"), row(0.04)], boxes=[("0.png", 0, "fracture", 0.64, 0, 0, 9, 9)])
    for card in cards(study):
        assert (card.words.verdict, card.words.result, card.boxes) == ("Nothing found", "No sign of a fracture", [])
        assert "ruled out" not in card.words.set


@pytest.mark.parametrize(
    ("p", "outcome", "verdict", "result"),
    [
        (0.003, "clear", "Estimate only", "An implant is unlikely (below 1%)"),
        (0.3, "clear", "Estimate only", "The chance of an implant is 30%"),
        (0.97, "finding", "Finding", "Probable signs of an implant"),
    ],
)
def test_an_implant_is_neither_a_disease_nor_left_open_on_every_film(p, outcome, verdict, result):
    implant = row(p, target="implant", image="0.png", status="referred", reason="not certified")
    (study,) = studies([row(), implant], calibration_for(FRACTURE, IMPLANT))
    words = cards(study)[1].words
    assert (study.outcome, words.verdict, words.result) == (outcome, verdict, result)
    assert "disease" not in f"{study.words.verdict} {study.words.impression}".lower()

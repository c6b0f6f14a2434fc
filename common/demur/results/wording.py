"""The results by image and by study, with the words that a clinician reads. Every page and DICOM report shows these.

To a screener, "referred" means "send to the clinic", so these words never use it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from demur.results.naming import class_names, place_name, sentence_case, target_title
from demur.results.outcomes import outcomes_of, study_numbers
from demur.results.table import set_members
from demur.targets import Target
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.decision import ACCEPTED, ELSEWHERE, HERE, REFUSED, VOID
from demur.uncertainty.statement import NO_BOUND_ON_MISSED, conditions_cleared, listed, percent

Tone = Literal["finding", "clear", "quiet", "unsure", "ungradable"]
"""Only "clear" may be shown in green. "quiet" is nothing found by a model that was not validated here."""

VERDICTS: dict[Tone, str] = {
    "finding": "Disease found",
    "clear": "Nothing found",
    "quiet": "Nothing found, not validated here",
    "unsure": "Needs a reader",
    "ungradable": "Could not be read",
}
VALIDATION = {
    HERE: "Validated here: the thresholds were set on your own cases.",
    ELSEWHERE: "Not validated here: the thresholds were set on other cases, and may not hold at this site.",
    VOID: "Not valid here: the stated error rates do not apply to these images.",
}


@dataclass(frozen=True)
class FoundBox:
    """In pixels of the image as displayed."""

    label: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True)
class Words:
    """An answer for a person.

    Args:
        classes: names each probability.
        verdict: a few words for a badge.
        note: why the answer is not the likeliest class, if it is not.
    """

    title: str
    result: str
    classes: list[str]
    set: str
    decision: str
    verdict: str
    note: str = ""


@dataclass(frozen=True)
class Answer:
    """One row of the results table, with the findings of its target that are sure enough to show.

    Where there is nothing to grade, `prediction` and `uncertainty` are None, and the lists are empty.
    """

    instance: int
    side: str
    target: str
    status: str
    reason: str
    prediction: int | None
    probabilities: list[float]
    set: list[int]
    uncertainty: float | None
    boxes: list[FoundBox]
    words: Words
    tone: Tone
    gradable: bool
    validated: str
    calibration: str


@dataclass(frozen=True)
class ImageAnswers:
    """All that is said of one image: its answers, or else why it was refused."""

    image: str
    answers: list[Answer]
    refusal: str = ""


@dataclass(frozen=True)
class StudyAnswers:
    """A row of the outcomes, with its words and its images. `needs_reader` is false only where validated here."""

    study: str
    patient: str
    outcome: str
    status: str
    reason: str
    findings: str
    priority: float | None
    validated: str
    calibration: str
    tone: Tone
    verdict: str
    decision: str
    needs_reader: bool
    images: list[ImageAnswers]


def by_image(table: pd.DataFrame, boxes: pd.DataFrame, calibration: Calibration) -> list[ImageAnswers]:
    """A Reader's results, in the order of the table."""
    images = {image.image: image for study in by_study(table, boxes, calibration) for image in study.images}
    return [images[name] for name in table.image.unique()]


def by_study(table: pd.DataFrame, boxes: pd.DataFrame, calibration: Calibration) -> list[StudyAnswers]:
    """The same by study, in the order of the outcomes."""
    found: dict[tuple[str, int, str], list[FoundBox]] = {}
    for image, instance, *box in boxes.itertuples(index=False):
        found.setdefault((image, instance, box[0]), []).append(FoundBox(*box))
    rows: dict[int, dict[str, list[dict[str, Any]]]] = {}
    for number, row in zip(study_numbers(table).tolist(), table.to_dict("records"), strict=True):
        rows.setdefault(number, {}).setdefault(row["image"], []).append(row)

    studies = []
    for outcome, images in zip(outcomes_of(table, calibration, boxes).to_dict("records"), rows.values(), strict=True):
        cleared = outcome["outcome"] == "clear"
        studies.append(
            _study(outcome, calibration, [_image(own, found, calibration, cleared) for own in images.values()])
        )
    return studies


def _study(outcome: Mapping[str, Any], calibration: Calibration, images: list[ImageAnswers]) -> StudyAnswers:
    promises, validated = calibration.promises, outcome["validated"]
    tone = _nothing_found(validated) if outcome["outcome"] == "clear" else outcome["outcome"]
    if outcome["status"] != ACCEPTED:
        decision = _needs_reader(outcome["reason"])
    elif validated != HERE:
        decision = _not_validated(validated)
    elif outcome["outcome"] == "finding":
        decision = "The model is sure enough of what it found."
    else:
        decision = f"No sign of {conditions_cleared(calibration)}. It needs no reader."
        if all(fitted.bounds_missed for fitted in calibration.targets):
            decision += f" At most {percent(promises.max_missed)} of ill patients get this answer{_hedge(calibration)}."
        else:
            decision += f" {NO_BOUND_ON_MISSED}"
    return StudyAnswers(
        **{
            name: outcome[name]
            for name in ("study", "patient", "outcome", "status", "reason", "findings", "calibration")
        },
        priority=None if np.isnan(outcome["priority"]) else float(outcome["priority"]),
        validated=validated,
        tone=tone,
        verdict=VERDICTS[tone],
        decision=decision,
        needs_reader=outcome["status"] != ACCEPTED or validated != HERE,
        images=images,
    )


def _image(
    rows: Sequence[Mapping[str, Any]],
    found: Mapping[tuple[str, int, str], list[FoundBox]],
    calibration: Calibration,
    cleared: bool,
) -> ImageAnswers:
    name, targets = rows[0]["image"], {fitted.target.name: fitted for fitted in calibration.targets}
    read = [row for row in rows if row["status"] != REFUSED]
    several = len({row["instance"] for row in read}) > 1
    answers = [
        _answer(
            row,
            targets[row["target"]],
            calibration,
            found.get((name, row["instance"], row["target"]), []),
            several,
            cleared,
        )
        for row in read
    ]
    return ImageAnswers(name, answers, "" if answers else rows[0]["reason"])


def _answer(
    row: Mapping[str, Any],
    fitted: TargetCalibration,
    calibration: Calibration,
    boxes: Sequence[FoundBox],
    several: bool,
    study_cleared: bool,
) -> Answer:
    target, gradable = fitted.target, bool(row.get("gradable", 1))
    prediction = None if pd.isna(row["prediction"]) else int(row["prediction"])
    probabilities = [] if prediction is None else [float(row[f"p{k}"]) for k in range(target.classes)]
    members, validated = set_members(row["set"]), row.get("validated", ELSEWHERE)
    cleared = study_cleared and (calibration.clear is None or target.name in calibration.clear.covers)
    tone = _tone(target, prediction if gradable else None, row["status"] == ACCEPTED, cleared, validated)

    # An answer of "nothing found" shows no box. A finding always shows its best one, however unsure that is.
    shown = [box for n, box in enumerate(boxes) if box.score >= target.shown_score or (n == 0 and tone == "finding")]
    shown = shown if tone in ("finding", "unsure") else []
    place = place_name(row["side"]) or (f"number {row['instance'] + 1} from the picture's left" if several else "")
    if row.get("side_assumed"):
        place += " (side assumed)"
    words = Words(
        title=target_title(target) + (f", {place}" if place else ""),
        result=_result(target, prediction if gradable else None, row["status"] == ACCEPTED, bool(shown)),
        classes=class_names(target),
        set=_set(target, members, calibration, bool(row["familiar"]) and validated == HERE) if gradable else "",
        decision=_decision(row, fitted, calibration, validated, cleared and gradable),
        verdict=VERDICTS[tone],
        note=_note(target, prediction, probabilities) if gradable else "",
    )
    return Answer(
        instance=int(row["instance"]),
        side=row["side"],
        target=target.name,
        status=row["status"],
        reason=row["reason"],
        prediction=prediction,
        probabilities=probabilities,
        set=members,
        uncertainty=None if prediction is None else float(row["uncertainty"]),
        boxes=shown,
        words=words,
        tone=tone,
        gradable=gradable,
        validated=validated,
        calibration=calibration.identifier,
    )


def _tone(target: Target, prediction: int | None, accepted: bool, cleared: bool, validated: str) -> Tone:
    if prediction is None:
        return "ungradable"
    if target.ill_from is None:
        return "finding" if accepted else "unsure"
    if prediction >= target.ill_from:
        return "finding"
    return _nothing_found(validated) if accepted or cleared else "unsure"


def _nothing_found(validated: str) -> Tone:
    return "clear" if validated == HERE else "quiet"


def _result(target: Target, prediction: int | None, accepted: bool, boxed: bool) -> str:
    """Only an accepted answer is worded as a fact. A grade is an estimate, since the promise is about the disease."""
    if prediction is None:
        return "No answer"
    name, disease = class_names(target)[prediction], target.disease
    if target.ill_from is None:
        return name if accepted else f"Possibly {name.lower()}"
    if prediction >= target.ill_from:
        result = f"Signs of {disease}" if accepted else f"Probable signs of {disease}"
    elif accepted:
        result = f"No sign of {disease}"
    else:
        result = f"Possible signs of {disease}" if boxed else f"{sentence_case(disease)} is not ruled out"
    scale = "" if target.names else f" of {target.classes - 1}"
    return f"{result} (estimated {name.lower()}{scale})" if target.graded else result


def _note(target: Target, prediction: int | None, probabilities: Sequence[float]) -> str:
    if prediction is None or prediction == np.argmax(probabilities):
        return ""
    return (
        f"The estimate weighs all the grades, so it need not be the likeliest single one. Those that count as "
        f"{target.disease} add up to {sum(probabilities[target.ill_from :]):.0%}."
    )


def _set(target: Target, members: Sequence[int], calibration: Calibration, promised: bool) -> str:
    if len(members) in (0, target.classes):
        return "No answer can be ruled out."
    plausible = f"Plausible: {listed([class_names(target)[number].lower() for number in members])}."
    if not promised:
        return f"{plausible} No stated rate applies to this image."
    return f"{plausible} Such a list holds the truth {percent(1 - calibration.promises.alpha)} of the time or more."


def _decision(
    row: Mapping[str, Any], fitted: TargetCalibration, calibration: Calibration, validated: str, cleared: bool
) -> str:
    if row["status"] != ACCEPTED and not cleared:
        return _needs_reader(row["reason"])
    if validated != HERE:
        return _not_validated(validated)
    if row["status"] != ACCEPTED:
        return "The study as a whole is clear, though this image alone would not have been enough."
    promises, target = calibration.promises, fitted.target
    promise = (
        f"The model is sure enough. For patients like those that it was calibrated on, at most "
        f"{percent(promises.max_error)} of accepted answers are {promises.wrong_means(target)}{_hedge(calibration)}."
    )
    return promise if fitted.bounds_missed or target.ill_from is None else f"{promise} {NO_BOUND_ON_MISSED}"


def _needs_reader(reason: str) -> str:
    return f"A person should read this: {reason}."


def _not_validated(validated: str) -> str:
    why = VALIDATION.get(validated, VALIDATION[ELSEWHERE])
    return f"The model is sure enough, but a person should still read this. {why}"


def _hedge(calibration: Calibration) -> str:
    roughly = "about " if calibration.cross_fitted else ""
    return f" (with {roughly}{percent(1 - calibration.promises.delta)} confidence)"

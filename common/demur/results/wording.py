"""The results image by image, with the words that a clinician reads. Every page and DICOM report shows these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from demur.results.table import set_members
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.statement import percent

_SIDES = {"L": "left", "R": "right"}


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
    """An answer for a person. `classes` names each probability."""

    title: str
    result: str
    classes: list[str]
    set: str
    decision: str


@dataclass(frozen=True)
class Answer:
    """One row of the results table, with the findings of its target that are sure enough to show."""

    instance: int
    side: str
    target: str
    status: str
    reason: str
    prediction: int
    probabilities: list[float]
    set: list[int]
    uncertainty: float
    boxes: list[FoundBox]
    words: Words


@dataclass(frozen=True)
class ImageAnswers:
    """All that is said of one image: its answers, or else why it was refused."""

    image: str
    answers: list[Answer]
    refusal: str = ""


def by_image(table: pd.DataFrame, boxes: pd.DataFrame, calibration: Calibration) -> list[ImageAnswers]:
    """A Reader's results, in the order of the table."""
    targets = {fitted.target.name: fitted.target for fitted in calibration.targets}
    found: dict[tuple[str, int, str], list[FoundBox]] = {}
    for image, instance, *box in boxes.itertuples(index=False):
        found.setdefault((image, instance, box[0]), []).append(FoundBox(*box))

    images = []
    for image, rows in table.groupby("image", sort=False):
        read = rows[rows.status != "refused"]
        answers = [
            _answer(
                row,
                targets[row["target"]],
                calibration.promises,
                found.get((image, row["instance"], row["target"]), []),
                several=read.instance.nunique() > 1,
            )
            for row in read.to_dict("records")
        ]
        images.append(ImageAnswers(image, answers, "" if answers else rows.reason.iloc[0]))
    return images


def target_title(target: Target) -> str:
    """For instance "KL grade", "Fracture" or "AMD"."""
    if target.graded:
        return f"{target.name.upper() if len(target.name) <= 3 else _sentence(target.name)} grade"
    name = target.condition if target.binary and target.condition != "disease" else target.name
    return _sentence(name.removeprefix("a ").removeprefix("an "))


def class_names(target: Target) -> list[str]:
    if target.names:
        return [_sentence(name) for name in target.names]
    if target.binary:
        return ["Absent", "Present"]
    return [f"{'Grade' if target.graded else 'Class'} {number}" for number in range(target.classes)]


def _answer(
    row: dict[str, Any], target: Target, promises: Promises, boxes: Sequence[FoundBox], several: bool
) -> Answer:
    prediction = int(row["prediction"])
    members = set_members(row["set"])
    place = _SIDES.get(row["side"]) or (f"number {row['instance'] + 1} from the picture's left" if several else "")
    words = Words(
        title=target_title(target) + (f", {place}" if place else ""),
        result=_result(target, prediction),
        classes=class_names(target),
        set=_set(target, members, promises, covered=bool(row["familiar"])),
        decision=_decision(target, row["reason"], promises),
    )
    # A finding that is predicted always shows its best box, however unsure that is.
    shown = [box for n, box in enumerate(boxes) if box.score >= target.shown_score or (n == 0 and prediction == 1)]
    return Answer(
        instance=int(row["instance"]),
        side=row["side"],
        target=target.name,
        status=row["status"],
        reason=row["reason"],
        prediction=prediction,
        probabilities=[float(row[f"p{number}"]) for number in range(target.classes)],
        set=members,
        uncertainty=float(row["uncertainty"]),
        boxes=shown,
        words=words,
    )


def _result(target: Target, prediction: int) -> str:
    name = class_names(target)[prediction]
    if target.ill_from is None:
        return name
    ill = prediction >= target.ill_from
    if target.binary:
        return f"{'Signs' if ill else 'No sign'} of {target.condition}"
    scale = "" if target.names else f" of {target.classes - 1}"
    return f"{name}{scale}, which counts as {'' if ill else 'no '}{target.condition}"


def _set(target: Target, members: Sequence[int], promises: Promises, covered: bool) -> str:
    names = [class_names(target)[number].lower() for number in members]
    if len(names) == target.classes:
        return "No answer can be ruled out."
    if not names:
        return "No answer fits the image well."
    listed = names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
    if not covered:
        return f"Plausible: {listed}. No stated rate applies to this image."
    return f"Plausible: {listed}. Such a list holds the truth at least {percent(1 - promises.alpha)} of the time."


def _decision(target: Target, reason: str, promises: Promises) -> str:
    if reason:
        return f"A person should read this: {reason}."
    return (
        f"The model is sure enough. On images like those that it was calibrated on, at most "
        f"{percent(promises.max_error)} of accepted answers are {promises.wrong_means(target)} "
        f"(with {percent(1 - promises.delta)} confidence)."
    )


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]

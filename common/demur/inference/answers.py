"""From a network's candidate boxes to findings on the picture."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from demur.anatomy.regions import Framing
from demur.imaging.geometry import Box, carry, overlaps
from demur.inference.attention import attention_columns
from demur.inference.predictor import RawOutput, Refusal
from demur.results.rows import answer_columns
from demur.results.table import is_own_column, tidy
from demur.targets import Target
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED, decide

LEAST_SCORE = 0.05
_SAME_FINDING = 0.3  # IoU


def suppress(candidates: np.ndarray) -> np.ndarray:
    """Of (N, 5), those above the least score that no surer one overlaps: non-maximum suppression."""
    boxes = candidates[np.argsort(-candidates[:, 4], kind="stable")]
    boxes = boxes[boxes[:, 4] >= LEAST_SCORE]
    same = overlaps(boxes[:, :4], boxes[:, :4]) > _SAME_FINDING
    kept: list[int] = []
    for index in range(len(boxes)):
        if not same[index, kept].any():
            kept.append(index)
    return boxes[kept]


def boxes_of(output: RawOutput, targets: Sequence[Target], framing: Framing) -> Iterator[tuple[str, float, Box]]:
    """An output's own region, if it has a name, and then its findings, the surest of each first, on the picture."""
    region = output.region
    if region.label:
        yield region.label, region.score, output.image.placement.to_stored(region.box)
    if output.network.candidates is None or region.empty:
        return
    picture = Box(0, 0, *output.image.size[::-1])
    for target, candidates in zip(targets, output.network.candidates, strict=False):
        found = suppress(candidates.astype(float)) if target.boxes == "own" else np.empty((0, 5))
        corners = carry(found[:, :4], Box(0, 0, framing.columns, framing.rows), framing.window(region.box))
        for score, box in zip(found[:, 4], corners, strict=True):
            if min((inside := Box(*box).intersection(picture)).width, inside.height) >= 1:  # else on the padding
                yield target.name, round(float(score), 4), output.image.placement.to_stored(inside)


_BOX_COLUMNS = ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]
_WITHOUT_AN_ANSWER = ["status", "reason", "familiar"]  # all that a row keeps where there is nothing to grade


def results_table(entries: Sequence[RawOutput | Refusal], calibration: Calibration) -> pd.DataFrame:
    """A row for each entry and target. None of them depends on another entry."""
    read = {index: entry for index, entry in enumerate(entries) if isinstance(entry, RawOutput)}
    refusals = {index: entry.reason for index, entry in enumerate(entries) if isinstance(entry, Refusal)}
    refused = pd.DataFrame({"status": REFUSED, "reason": pd.Series(refusals, dtype=str)})
    identity = pd.DataFrame([_identity(entry) for entry in entries])
    context = pd.DataFrame([_context(entry) for entry in entries])

    parts = []
    for fitted, answers in zip(calibration.targets, _answers(list(read.values()), calibration), strict=True):
        with_rows = [part for part in (answers.set_axis(list(read)), refused) if len(part)]
        answers = pd.concat(with_rows or [answers]).reindex(columns=answers.columns)
        labels = [entry.case.labels.get(fitted.target.name) for entry in entries]
        parts.append(identity.assign(target=fitted.target.name).join(answers).assign(label=labels).join(context))
    return tidy(pd.concat(parts).sort_index(kind="stable"))


def box_rows(outputs: Sequence[RawOutput], targets: Sequence[Target], framing: Framing) -> pd.DataFrame:
    rows = [
        (output.case.image, output.instance, label, score, *np.round(box, 1))
        for output in outputs
        for label, score, box in boxes_of(output, targets, framing)
    ]
    return pd.DataFrame(rows, columns=_BOX_COLUMNS)


def stacked(outputs: Sequence[RawOutput]) -> tuple[list[np.ndarray], np.ndarray | None, np.ndarray | None]:
    """The raw outputs of each target, the features and the descriptors, as `Sample` and `decide` take them."""

    def stack(arrays: list[np.ndarray | None]) -> np.ndarray | None:
        return None if arrays[0] is None else np.array(arrays, float)

    networks = [output.network for output in outputs]
    answers = list(np.array([each.answer for each in networks], float).swapaxes(0, 1))
    return answers, stack([each.features for each in networks]), stack([each.descriptor for each in networks])


def _answers(outputs: Sequence[RawOutput], calibration: Calibration) -> list[pd.DataFrame]:
    """For each target, the columns that say what the model made of each output."""
    if not outputs:
        return [_no_answers(fitted.target) for fitted in calibration.targets]
    attention = pd.DataFrame([attention_columns(output.network.attention) for output in outputs])
    nothing_to_grade = np.array([output.region.empty for output in outputs])
    tables = []
    for decisions in decide(calibration, *stacked(outputs), doubts=[output.region.doubt for output in outputs]):
        table = answer_columns(decisions).assign(u_distance=decisions.distance, familiar=1 * decisions.in_distribution)
        table = table.join(attention)
        answers = table.columns.difference(_WITHOUT_AN_ANSWER)
        tables.append(table.assign(**{name: table[name].mask(nothing_to_grade) for name in answers}))
    return tables


def _no_answers(target: Target) -> pd.DataFrame:
    """For a batch in which nothing could be read: the columns that every results table has."""
    probabilities = [f"p{k}" for k in range(target.classes)]
    scores = ["uncertainty", "u_error", "u_msp", "u_entropy", *["severity"] * target.graded]
    answer = ["status", "reason", "prediction", *probabilities, "set", *scores, "prediction_name"]
    return pd.DataFrame(columns=[*answer, "u_distance", "familiar"])


def _identity(entry: RawOutput | Refusal) -> dict[str, Any]:
    instance = entry.instance if isinstance(entry, RawOutput) else 0
    return {"image": entry.case.image, "instance": instance, "side": entry.case.side}


def _context(entry: RawOutput | Refusal) -> dict[str, Any]:
    """Whose image it is, and of what kind. What the user's table says of it wins over the header."""
    case, header = entry.case, entry.header
    given = {f"given_{name}" if is_own_column(name) and name != "date" else name: v for name, v in case.extras.items()}
    age = "" if header.age is None else f"{header.age:.3g}"
    from_header = {"device": header.device, "date": header.date, "age": age, "sex": header.sex}
    gradable, suits = (entry.region.gradable, entry.region.suits) if isinstance(entry, RawOutput) else (0, entry.suits)
    return {
        "patient": case.patient,
        "study": case.study,
        **given,
        **{name: given.get(name) or value for name, value in from_header.items()},
        "side_assumed": int(isinstance(entry, RawOutput) and entry.region.side_assumed),
        "gradable": int(gradable),
        "suits": int(suits),
    }

"""A predictor's raw outputs as each image's answers, boxes and measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from demur.anatomy.regions import Framing
from demur.anatomy.suitability import parts_named
from demur.imaging.geometry import Box, carry, overlaps
from demur.inference.predictor import RawOutput, Refusal
from demur.results.record import Answer, FoundBox, ImageResult, RegionResult, answers_of
from demur.results.table import is_own_column
from demur.targets import Target
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED, decide

LEAST_SCORE = 0.05
_SAME_FINDING = 0.3  # IoU
BRANCHES = ("medial", "lateral")
"""What two maps of attention are."""


def image_results(
    entries: Sequence[RawOutput | Refusal], calibration: Calibration, framing: Framing
) -> list[ImageResult]:
    """A result for each file, whose entries follow each other."""
    read = _regions([entry for entry in entries if isinstance(entry, RawOutput)], calibration, framing)
    has_boxes = any(target.boxes == "own" for target in calibration.questions)
    images = []
    for (name, patient, study), group in groupby(entries, lambda e: (e.case.image, e.case.patient, e.case.study)):
        own = list(group)
        regions = tuple(next(read) if isinstance(each, RawOutput) else _refused(each, calibration) for each in own)
        locates = has_boxes and isinstance(own[0], RawOutput) and own[0].network.candidates is not None
        header = own[0].header
        by_header = study == header.study and (study or patient == header.patient)
        images.append(ImageResult(name, regions, patient, study, locates, tuple(header.identity) if by_header else ()))
    return images


def stacked(
    outputs: Sequence[RawOutput], targets: Sequence[Target], mirrored: bool
) -> tuple[list[np.ndarray], np.ndarray | None, np.ndarray | None]:
    """The raw outputs of each target, the features and the descriptors, as `Sample` and `decide` take them.

    If `mirrored`, each is the mean of the frame's and its mirror image's. A row that lacks one is NaN.
    """

    def stack(name: str) -> np.ndarray | None:
        views = [(each.network, each.mirror) if mirrored else (each.network,) for each in outputs]
        arrays = [[getattr(view, name) for view in own] for own in views]
        if (example := next((own[0] for own in arrays if own[0] is not None), None)) is None:
            return None
        return np.array(
            [np.full(example.shape, np.nan) if own[0] is None else sum(own) / len(own) for own in arrays], float
        )

    answers = stack("answer")
    assert answers is not None
    widths = [target.classes if outputs[0].network.head == "logits" else None for target in targets]  # less padding
    raw = [own[..., :width] for own, width in zip(answers.swapaxes(0, 1), widths, strict=True)]
    return raw, stack("features"), stack("descriptor")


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


def _regions(outputs: Sequence[RawOutput], calibration: Calibration, framing: Framing) -> Iterator[RegionResult]:
    if not outputs:
        return
    doubts = [output.region.doubt or _unproven_part(output, calibration) for output in outputs]
    decisions = decide(calibration, *stacked(outputs, calibration.questions, calibration.mirrored), doubts=doubts)
    by_row = zip(*map(answers_of, decisions), strict=True)
    for row, (output, answers) in enumerate(zip(outputs, by_row, strict=True)):
        region, distances = output.region, decisions[0].distance
        part = _on_file(region.label, region.score, region.box, output) if region.label else None
        yield RegionResult(
            output.instance,
            output.case.side,
            tuple(_completed(answer, position, output, framing) for position, answer in enumerate(answers)),
            side_assumed=region.side_assumed,
            suits=region.suits,
            gradable=region.gradable,
            in_distribution=bool(decisions[0].in_distribution[row]),
            distance=None if region.empty or distances is None else float(distances[row]),
            part=part,
            evidence=output.evidence,
            figures={} if region.empty else _attention_figures(output.network.attention),
            facts=_facts(output),
            view=Box(*map(float, region.box)),
            attention=output.network.attention,
        )


def _unproven_part(output: RawOutput, calibration: Calibration) -> str:
    """Why the body part that the header or the table names cannot be accepted, or ""."""
    if calibration.body_parts is None:
        return ""
    return calibration.body_parts.objection({*parts_named(output.header), output.case.extras.get("body_part", "")})


def _completed(answer: Answer, position: int, output: RawOutput, framing: Framing) -> Answer:
    """With its label and its boxes; or, where there is nothing to grade, with nothing but the reason."""
    target, candidates = answer.target, output.network.candidates
    label = output.case.labels.get(target.name)
    if output.region.empty:
        return Answer(target, answer.status, answer.reason, label=label)
    if not target.boxes or candidates is None or position >= len(candidates):
        return replace(answer, label=label)
    found, picture = suppress(candidates[position].astype(float)), Box(0, 0, *output.image.size[::-1])
    corners = carry(found[:, :4], Box(0, 0, framing.columns, framing.rows), framing.window(output.region.box))
    inside = [Box(*box).intersection(picture) for box in corners]
    boxes = [
        _on_file(target.name, round(float(score), 4), box, output)
        for score, box in zip(found[:, 4], inside, strict=True)
        if min(box.width, box.height) >= 1  # else it is on the padding
    ]
    return replace(answer, label=label, boxes=tuple(boxes))


def _on_file(label: str, score: float, box: Box, output: RawOutput) -> FoundBox:
    return FoundBox(label, float(score), *np.round(np.array(output.image.placement.to_stored(box), float), 1).tolist())


def _refused(refusal: Refusal, calibration: Calibration) -> RegionResult:
    case = refusal.case
    answers = [Answer(t, REFUSED, refusal.reason, label=case.labels.get(t.name)) for t in calibration.questions]
    return RegionResult(0, case.side, tuple(answers), suits=refusal.suits, gradable=False, facts=_facts(refusal))


def _facts(entry: RawOutput | Refusal) -> dict[str, str]:
    """What kind of image it is. What the user's table says of it wins over the header."""
    header, extras = entry.header, entry.case.extras
    given = {f"given_{name}" if is_own_column(name) and name != "date" else name: v for name, v in extras.items()}
    age = "" if header.age is None else f"{header.age:.3g}"
    from_header = {"device": header.device, "date": header.date, "age": age, "sex": header.sex}
    return given | {name: given.get(name) or value for name, value in from_header.items()}


def _attention_figures(maps: np.ndarray | None) -> dict[str, float]:
    """For each of two branches: how sharp it is, and how much of it lies on the picture's left."""
    if maps is None or len(maps) != len(BRANCHES):
        return {}
    on_left = (maps.shape[-1] / 2 - np.arange(maps.shape[-1])).clip(0, 1)
    branches = list(zip(BRANCHES, maps, strict=True))
    peaks = {f"attention_{name}_peak": float(weights.max()) for name, weights in branches}
    return peaks | {f"attention_{name}_on_left": float((weights * on_left).sum()) for name, weights in branches}

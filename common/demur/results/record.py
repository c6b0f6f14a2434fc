"""The one record of a study: its images, regions and answers, its outcome, and how far the promises cover it.

Every table, page, overlay and DICOM object is written from a `StudyResult`, so that they cannot disagree.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import numpy as np

from demur.anatomy.evidence import Evidence
from demur.imaging.geometry import Box
from demur.results import wording
from demur.results.wording import ELSEWHERE, HERE, VOID
from demur.targets import Target
from demur.uncertainty.calibration import Calibration, asks_one_question, study_score
from demur.uncertainty.decision import ACCEPTED, NOT_SURE, REFERRED, REFUSED, Decisions
from demur.uncertainty.out_of_distribution import FEWEST_FOR_SHIFT
from demur.uncertainty.sample import StoredArray, one_per_patient

Outcome = Literal["clear", "finding", "unsure", "ungradable"]

NO_PROMISE = "the stated error rates do not apply to these images"
TWO_PEOPLE = "the study's images name different patients, by number, issuer, name or birth date"
STRAY_FILE = "a file in its folder could not be read, and may be one of its images"
ANOTHER_SITE = (
    "These images differ from those that the model was calibrated on, as another site's do. The stated error rates "
    "do not apply to them. Next step: `demur calibrate --adapt` on a few hundred labelled cases from here."
)
NEW_DEVICE = (
    "The calibration never saw the device that took some of these images, so the stated error rates do not apply to "
    "them. Next step: `demur calibrate` on labelled cases that include it."
)


@dataclass(frozen=True)
class FoundBox:
    """In the file's own pixels."""

    label: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True)
class Answer:
    """One target's answer for one region. Where there is nothing to grade, it has only a status and a reason.

    Args:
        status: what the answer's own threshold says. People are shown the study's outcome instead.
        set: the classes that cannot be ruled out.
        scores: every uncertainty score by name, of which `uncertainty` is the one that referral uses.
        label: the true class, where the input had it.
        boxes: where the target's finding may be, the surest first.
    """

    target: Target
    status: str
    reason: str = ""
    prediction: int | None = None
    probabilities: tuple[float, ...] = ()
    set: tuple[int, ...] = ()
    uncertainty: float | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    severity: float | None = None
    label: int | None = None
    boxes: tuple[FoundBox, ...] = ()

    @property
    def p_ill(self) -> float:
        """The probability of disease. For unordered classes, that of the prediction."""
        if self.target.ill_from is None:
            return self.probabilities[self.prediction or 0]
        return sum(self.probabilities[self.target.ill_from :])

    @property
    def is_urgent(self) -> bool:
        return self.target.urgent_from is not None and (self.prediction or 0) >= self.target.urgent_from

    @property
    def priority(self) -> float:
        """The probability of disease; plus one for each grade above the mildest, where grades differ in urgency."""
        graded_by_urgency = self.target.urgent_from is not None and self.is_finding
        return self.p_ill + ((self.prediction or 0) - (self.target.ill_from or 0) if graded_by_urgency else 0)

    @property
    def is_finding(self) -> bool:
        """Unordered classes have no healthy one, so each of their accepted answers counts as a finding."""
        if self.prediction is None:
            return False
        return self.status == ACCEPTED if self.target.ill_from is None else self.prediction >= self.target.ill_from


@dataclass(frozen=True)
class RegionResult:
    """One knee, retina or limb. A file that was refused has one too, whose answers say why.

    Args:
        suits: false for an image of something else, such as a lateral view of a knee.
        gradable: whether it suits, and is good enough to read.
        in_distribution: false if no promise covers it, whatever its answers.
        distance: of its features from the training images'.
        part: what the locator found there, such as a knee, and where.
        evidence: its measurements and outlines.
        figures: numbers for researchers, each of which is a column of the results table.
        facts: what the header and the user's table say of it, such as its "device" and its "date".
        view, attention: for drawing it: its box on the upright picture, and the network's maps over that.
    """

    instance: int
    side: str
    answers: tuple[Answer, ...]
    side_assumed: bool = False
    suits: bool = True
    gradable: bool = True
    in_distribution: bool = True
    distance: float | None = None
    part: FoundBox | None = None
    evidence: Evidence = field(default_factory=Evidence)
    figures: Mapping[str, float] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)
    view: Box | None = None
    attention: StoredArray | None = None

    @property
    def reason(self) -> str:
        """Why it is not gradable, or not in distribution."""
        return self.answers[0].reason


@dataclass(frozen=True)
class ImageResult:
    """All that one file gave. Nothing in it depends on another file.

    Args:
        locates: whether findings get boxes.
        identity: its header's, unless a table has put it in a study of the table's own.
    """

    name: str
    regions: tuple[RegionResult, ...]
    patient: str = ""
    study: str = ""
    locates: bool = False
    identity: tuple[str, ...] = field(default=(), repr=False)

    @property
    def refusal(self) -> str:
        """Why the file could not be read; "" if it could."""
        first = self.regions[0].answers[0]
        return first.reason if first.status == REFUSED else ""

    @property
    def person(self) -> str:
        return self.patient or self.study or self.name

    @property
    def study_key(self) -> tuple[str, str, str]:
        """By study, else by patient, else by image. A table may number each patient's studies from 1."""
        return self.patient, self.study, "" if self.patient or self.study else self.name

    def without_maps(self) -> "ImageResult":
        """For keeping many, whose overlays will not be drawn."""
        return replace(self, regions=tuple(replace(region, attention=None) for region in self.regions))


class StudyDecision(NamedTuple):
    outcome: Outcome
    status: str
    reason: str = ""

    def referred(self, reason: str) -> "StudyDecision":
        """Neither clear nor accepted, as a void study never is."""
        if self.status != ACCEPTED:
            return self
        return StudyDecision("unsure" if self.outcome == "clear" else self.outcome, REFERRED, reason)


@dataclass(frozen=True)
class Validity:
    """Whether the promises were made `here`, `elsewhere`, or are `void` for a study, and what to warn of."""

    validated: str
    warnings: Sequence[str] = ()


ValidityRule = Callable[[Sequence[Sequence[ImageResult]]], Sequence[Validity]]
"""From the images of each of some studies, in their order, to the validity of each."""


@dataclass(frozen=True)
class StudyResult:
    """One examination of one patient, which is what people act on.

    Args:
        by_thresholds: what the thresholds alone decide. It differs from `decision` only for a study that is void or
            may lack an image, and is what an evaluation and an audit put to the test.
    """

    images: tuple[ImageResult, ...]
    calibration: Calibration
    validity: Validity
    decision: StudyDecision
    by_thresholds: StudyDecision

    @classmethod
    def of(cls, images: Sequence[ImageResult], calibration: Calibration, validity: Validity) -> "StudyResult":
        decided = decide_study(images, calibration)
        return cls(tuple(images), calibration, validity, decided, decided).under(validity)

    def under(self, validity: Validity) -> "StudyResult":
        decision = self.by_thresholds.referred(NO_PROMISE) if validity.validated == VOID else self.by_thresholds
        return replace(self, validity=validity, decision=decision)

    def referred(self, reason: str) -> "StudyResult":
        return replace(self, decision=self.decision.referred(reason))

    @property
    def patient(self) -> str:
        return self.images[0].patient

    @property
    def study(self) -> str:
        return self.images[0].study

    @property
    def outcome(self) -> Outcome:
        return self.decision.outcome

    @property
    def accepted(self) -> bool:
        return self.decision.status == ACCEPTED

    @property
    def validated(self) -> str:
        return self.validity.validated

    @property
    def needs_reader(self) -> bool:
        return not self.accepted or self.validated != HERE

    @property
    def priority(self) -> float | None:
        """That of its most pressing answer, to sort a worklist by."""
        return max((answer.priority for _, answer in read_answers(self.images)), default=None)

    @cached_property
    def words(self) -> wording.StudyWords:
        return wording.study_words(self, list(read_answers(self.images)))

    def cards(self, image: ImageResult) -> list[wording.Card]:
        """The answers for one of its images, as people are shown them. A refused file has none."""
        return [] if image.refusal else wording.cards(self, image)


def answers_of(decisions: Decisions) -> list[Answer]:
    """One target's arrays as an answer for each row."""
    predictions = decisions.predictions
    return [
        Answer(
            predictions.target,
            str(decisions.status[row]),
            str(decisions.reason[row]),
            int(decisions.prediction[row]),
            tuple(decisions.probabilities[row].tolist()),
            tuple(np.flatnonzero(decisions.sets[row]).tolist()),
            float(decisions.uncertainty[row]),
            {name: float(scores[row]) for name, scores in predictions.scores.items()},
            float(predictions.severity[row]),
        )
        for row in range(len(decisions.status))
    ]


def read_answers(images: Iterable[ImageResult]) -> Iterator[tuple[RegionResult, Answer]]:
    """The answers that count: those for the gradable regions."""
    for region in (region for image in images for region in image.regions if region.gradable):
        yield from ((region, answer) for answer in region.answers if answer.prediction is not None)


def grouped(images: Iterable[ImageResult]) -> list[list[ImageResult]]:
    """The images of each study, in the order in which the studies first appear."""
    studies: dict[tuple[str, str, str], list[ImageResult]] = {}
    for image in images:
        studies.setdefault(image.study_key, []).append(image)
    return list(studies.values())


def unanswered_if_mixed(images: Sequence[ImageResult]) -> list[ImageResult]:
    """The images, with no answers in a study that names two people: nothing tells which of them it is of.

    An issuer, a name or a birth date that is left empty contradicts nothing.
    """
    named: dict[object, set[tuple[str, ...]]] = {}
    for image in (image for image in images if image.identity):
        named.setdefault(image.study or image.study_key, set()).add(image.identity)

    def is_mixed(identities: set[tuple[str, ...]]) -> bool:
        numbers, *others = map(set, zip(*identities, strict=True))
        return len(numbers) > 1 or any(len(values - {""}) > 1 for values in others)

    def unanswered(region: RegionResult) -> RegionResult:
        answers = tuple(Answer(each.target, REFERRED, TWO_PEOPLE, label=each.label) for each in region.answers)
        without = replace(region, answers=answers, gradable=False, in_distribution=False, distance=None)
        return replace(without, evidence=Evidence(), figures={}, attention=None) if region.suits else region

    mixed = {key for key, identities in named.items() if is_mixed(identities)}
    return [
        replace(image, regions=tuple(map(unanswered, image.regions)))
        if (image.study or image.study_key) in mixed and not image.refusal
        else image
        for image in images
    ]


def studies_of(images: Iterable[ImageResult], calibration: Calibration, rule: ValidityRule) -> list[StudyResult]:
    studies = grouped(images)
    strays = _strays_beside(studies)
    decided = [StudyResult.of(own, calibration, validity) for own, validity in zip(studies, rule(studies), strict=True)]
    return [study.referred(STRAY_FILE) if position in strays else study for position, study in enumerate(decided)]


def _strays_beside(studies: Sequence[Sequence[ImageResult]]) -> set[int]:
    """The positions of the studies that have a folder to themselves, in which a file is too damaged to name a study."""
    images = [(position, image) for position, own in enumerate(studies) for image in own]
    strays = [
        image for _, image in images if image.refusal and image.regions[0].suits and not (image.patient or image.study)
    ]
    within: dict[PurePosixPath, set[int]] = {}
    for position, image in images:
        for folder in PurePosixPath(image.name).parents if strays and image.study else ():
            within.setdefault(folder, set()).add(position)
    nearest = [[within[each] for each in PurePosixPath(stray.name).parents if each in within][:1] for stray in strays]
    return {position for own in nearest for positions in own if len(positions) == 1 for position in positions}


def decide_study(images: Sequence[ImageResult], calibration: Calibration) -> StudyDecision:
    """What the thresholds make of a study. It is never clear while one of its images has not been read."""
    regions, rule = [region for image in images for region in image.regions], calibration.clear
    read = [answer for _, answer in read_answers(images)]
    if not read:
        return StudyDecision("ungradable", REFERRED, next((each for each in regions if each.suits), regions[0]).reason)
    doubt = _doubt_about(regions, rule.covers)
    covered = [answer for answer in read if answer.target.name in rule.covers]

    if any(answer.is_finding for answer in read):
        reason = doubt or _first_reason([each for each in read if each.is_finding or each.target.name in rule.covers])
        return StudyDecision("finding", REFERRED if reason else ACCEPTED, reason)

    if doubt:
        reason = doubt
    elif rule.by_answers or (len(covered) == 1 and asks_one_question(calibration.questions)):
        reason = _first_reason(covered)
    elif rule.threshold is None:
        reason = "no error rate could be certified for clearing a study"
    else:
        p_ill = np.array([[_p_of_any(region)] for region in regions if region.gradable])
        reason = "" if study_score(p_ill, rule.usual_regions) <= rule.threshold else NOT_SURE
    return StudyDecision("unsure", REFERRED, reason) if reason else StudyDecision("clear", ACCEPTED)


def _doubt_about(regions: Sequence[RegionResult], covers: Sequence[str]) -> str:
    """Why a person must see a study whatever its answers, or "".

    A view that does not suit is left out, unless it is all that the study has of one side. A region of unknown side
    may be of either, but not of both.
    """
    read = [region for region in regions if region.gradable]
    unread_sides = {region.side for region in regions} - {"", *(region.side for region in read)}
    lacks_a_side = len(unread_sides) > sum(region.side == "" for region in read)
    for region in regions:
        only_view_of_its_side = lacks_a_side and region.side in unread_sides
        if not region.gradable and (region.suits or only_view_of_its_side):
            return f"one of its images could not be read: {region.reason}"
    for region in read:
        answered = {answer.target.name for answer in region.answers if answer.prediction is not None}
        if not region.in_distribution:
            return region.reason
        if lacking := [name for name in covers if name not in answered]:  # as another model's table may
            return f"one of its images has no answer for {lacking[0]}"
    return ""


def _first_reason(answers: Sequence[Answer]) -> str:
    return next((answer.reason or NOT_SURE for answer in answers if answer.status != ACCEPTED), "")


def _p_of_any(region: RegionResult) -> float:
    """The probability that a region shows any of the targets that count towards a clear study."""
    counted = [answer for answer in region.answers if answer.target.in_clear and answer.prediction is not None]
    return float(1 - np.prod([1 - answer.p_ill for answer in counted]))


def devices_of(images: Sequence[ImageResult]) -> list[str]:
    """Those that took a study's gradable images; if there is none, its first image."""
    regions = [region for image in images for region in image.regions]
    return [region.facts.get("device", "") for region in [each for each in regions if each.gradable] or regions[:1]]


def batch_validity(calibration: Calibration, local: bool) -> ValidityRule:
    """The rule for studies that are read together. `local`: whether the thresholds were set on the user's patients."""

    def rule(studies: Sequence[Sequence[ImageResult]]) -> list[Validity]:
        warnings = _warnings_by_device([image for own in studies for image in own], calibration)
        found = [list(dict.fromkeys(warnings[name] for name in devices_of(own) if name in warnings)) for own in studies]
        return [Validity(VOID, own) if own else Validity(HERE if local else ELSEWHERE) for own in found]

    return rule


def _warnings_by_device(images: Sequence[ImageResult], calibration: Calibration) -> dict[str, str]:
    """Each device is tested by itself, so that one new machine does not void the others.

    Those with too few patients for that are tested together, and share the fate of any that is found to differ.
    """
    regions = [(region.facts.get("device", ""), image.person, region) for image in images for region in image.regions]
    devices = {device for device, _, _ in regions}
    new = {device for device in devices if device and calibration.devices and device not in calibration.devices}
    warnings = dict.fromkeys(new, NEW_DEVICE)
    if (detector := calibration.detector) is None:
        return warnings

    def distances(names: set[str]) -> np.ndarray:
        """One for each patient. A few poor pictures are no sign of another site, so only the gradable count."""
        own = [(who, each.distance) for name, who, each in regions if name in names and each.gradable and each.distance]
        return np.array([distance for _, distance in own])[one_per_patient(np.array([who for who, _ in own]))]

    few = {device for device in devices - new if len(distances({device})) < FEWEST_FOR_SHIFT}
    shifted = {device for device in devices - new - few if detector.is_shifted(distances({device}), [device])}
    if shifted or detector.is_shifted(distances(few), few):
        shifted |= few
    return warnings | dict.fromkeys(shifted, ANOTHER_SITE)

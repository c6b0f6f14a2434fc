"""The words that a clinician reads, for a study and for each of its answers. All follow from the study's outcome.

An answer's own threshold may accept it while its study is referred, and the other way round. People see one decision,
the study's. To a screener, "referred" means "send to the clinic", so these words never use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from demur.targets import Target, grade_behind
from demur.uncertainty.calibration import HEALTHY, Calibration
from demur.uncertainty.decision import ACCEPTED
from demur.uncertainty.statement import conditions_cleared, listed, percent

if TYPE_CHECKING:
    from demur.anatomy.evidence import Measurement
    from demur.results.record import Answer, FoundBox, ImageResult, RegionResult, StudyResult

HERE, ELSEWHERE, VOID = "here", "elsewhere", "void"
VALIDATION = {
    HERE: "Validated here: the thresholds were set on your own cases.",
    ELSEWHERE: "Not validated here: the thresholds were set on other cases, and may not hold at this site.",
    VOID: "Not valid here: the stated error rates do not apply to these images.",
}

Tone = Literal["finding", "clear", "quiet", "unsure", "ungradable"]
"""Only "clear" may be shown in green. "quiet" is for what finds nothing, and that nobody may rely on."""

VERDICTS: dict[Tone, str] = {
    "finding": "Finding",
    "clear": "Nothing found",
    "quiet": "Nothing found, not validated here",
    "unsure": "Needs a reader",
    "ungradable": "Could not be read",
}
_SIDES = {"L": "left", "R": "right"}
_UNLIKELY = 0.1
_MOST_EARLIER = 3
_MEASUREMENTS = {
    "jsw_medial": ("Medial joint space", "medial"),
    "jsw_lateral": ("Lateral joint space", "lateral"),
    "cdr_vertical": ("Vertical cup-to-disc ratio", "cup/disc"),
}
"""Each one's title, and its label on a picture."""


@dataclass(frozen=True)
class StudyWords:
    """A study for a person.

    Args:
        verdict: a few words for a badge.
        findings: such as "right knee KL 3; left knee KL 1".
        impression: the whole result in one sentence.
        decision: whether a person should read it, and why.
        next_step: what to do about it.
    """

    tone: Tone
    verdict: str
    findings: str
    impression: str
    decision: str
    next_step: str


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
class Card:
    """An answer as the pages and programs get it: a row of the results table, its words, and the boxes to show.

    `dashed` boxes are no finding, but the places for a reader to look at first.
    """

    instance: int
    side: str
    side_assumed: bool
    target: str
    status: str
    reason: str
    prediction: int | None
    probabilities: list[float]
    set: list[int]
    uncertainty: float | None
    boxes: list["FoundBox"]
    dashed: bool
    words: Words
    tone: Tone
    gradable: bool
    validated: str
    calibration: str
    outcome: str
    needs_reader: bool


def tone_of(outcome: str, validated: str) -> Tone:
    tones: dict[str, Tone] = {"finding": "finding", "unsure": "unsure", "ungradable": "ungradable"}
    return tones.get(outcome, "clear" if validated == HERE else "quiet")


def study_words(study: "StudyResult", read: Sequence[tuple["RegionResult", "Answer"]]) -> StudyWords:
    """`read` has the study's answers that count."""
    tone, findings = tone_of(study.outcome, study.validated), _findings(study, read)
    verdict, impression = VERDICTS[tone], _impression(study, read, findings)
    if any(answer.is_urgent for _, answer in read):
        verdict, impression = "Urgent finding", f"Urgent: {impression[0].lower()}{impression[1:]}"
    return StudyWords(tone, verdict, findings, impression, _study_decision(study), _next_step(study, read))


def cards(study: "StudyResult", image: "ImageResult") -> list[Card]:
    return [
        _card(study, region, answer, len(image.regions) > 1) for region in image.regions for answer in region.answers
    ]


def _findings(study: "StudyResult", read: Sequence[tuple["RegionResult", "Answer"]]) -> str:
    """What was found, the likeliest first.

    A healthy grade is given too, with a mark if it is in doubt, but only if the study's outcome speaks of it.
    """
    phrases = []
    for region, answer in sorted(read, key=lambda pair: -pair[1].priority):
        follows = grade_behind(answer.target, study.calibration.questions) is not None  # which says it better
        is_told = answer.is_finding or (answer.target.graded and not _is_aside(study, answer))
        if answer.prediction is not None and is_told and not follows:
            place = place_name(region.side, region.part.label if region.part else "")
            phrase = _short_finding(answer.target, answer.prediction, place)
            phrases.append(phrase if answer.is_finding or study.accepted else f"{phrase} (not certain)")
    assumed = phrases and any(region.side_assumed for region, _ in read)
    return "; ".join(dict.fromkeys(phrases)) + (" (sides assumed from their place on the film)" if assumed else "")


def _impression(study: "StudyResult", read: Sequence[tuple["RegionResult", "Answer"]], findings: str) -> str:
    conditions, found = conditions_cleared(study.calibration), [pair for pair in read if pair[1].is_finding]
    if study.outcome == "ungradable":
        return f"The study could not be read: {study.decision.reason}."
    if any(answer.target.ill_from is None for _, answer in read):
        result = sentence_case(findings) if found else "There is no sure answer"
    elif found:
        targets = [answer.target for _, answer in found]
        named = [each.disease for each in targets if grade_behind(each, targets) is None]  # a grade says it better
        diseases = listed(list(dict.fromkeys(named)), "and")
        says_more = any(region.side or answer.target.graded for region, answer in found)
        result = f"{'Signs' if study.accepted else 'Probable signs'} of {diseases}" + f": {findings}" * says_more
    elif study.outcome == "clear":
        result = f"No sign of {conditions}"
    else:
        result = f"{sentence_case(conditions) or 'Disease'} is not ruled out"
    if not study.accepted:
        return f"{result}; a person should read this study."
    return f"{result}." if study.validated == HERE else f"{result}, by a model that was not validated here."


def _study_decision(study: "StudyResult") -> str:
    calibration = study.calibration
    if not study.accepted:
        return _for_a_reader(study.decision.reason)
    if study.validated != HERE:
        return f"The model is sure enough, but a person should still read this. {VALIDATION[study.validated]}"
    if study.outcome == "finding":
        return "The model is sure enough of what it found."
    words = f"No sign of {conditions_cleared(calibration)}. It needs no reader."
    covered = [calibration[name] for name in calibration.clear.covers]
    if calibration.clear.threshold is None and not all(fitted.certifies(HEALTHY) for fitted in covered):
        return words
    missed = percent(calibration.promises.max_missed)
    return f"{words} At most {missed} of ill patients get this answer{_hedge(calibration)}."


def _next_step(study: "StudyResult", read: Sequence[tuple["RegionResult", "Answer"]]) -> str:
    found = sorted((answer for _, answer in read if answer.is_finding), key=lambda answer: -answer.priority)
    if study.outcome == "ungradable":
        return "Read the images yourself. If they are not adequate, have them taken again."
    if not found:
        if study.needs_reader:
            return "Read the study in full, as you would without this result."
        return f"Go on with the usual care. Nothing but {conditions_cleared(study.calibration)} was looked for."
    first = "Read the study today." if any(answer.is_urgent for answer in found) else "Check the finding on the images."
    advice = list(dict.fromkeys(answer.target.advice for answer in found if answer.target.advice))
    return " ".join([first, *(["If you agree:", *advice] if advice else [])])


def _card(study: "StudyResult", region: "RegionResult", answer: "Answer", several: bool) -> Card:
    target, calibration = answer.target, study.calibration
    tone, verdict, result = _reading(study, region, answer)
    # An answer that finds nothing shows no box. A finding always shows its best one, however unsure that is.
    boxes = [
        box for n, box in enumerate(answer.boxes) if box.score >= target.shown_score or (n == 0 and tone == "finding")
    ]
    boxes = boxes if tone in ("finding", "unsure") else []
    if tone == "unsure" and boxes:
        result = f"Possible signs of {target.disease}"
    elif study.outcome == "unsure" and answer.boxes and answer.boxes[0] is _likeliest_place(study):
        boxes = [answer.boxes[0]]
    if target.graded and tone != "ungradable":
        name = class_names(target)[answer.prediction or 0].lower()
        result += f" (estimated {name}{'' if target.names else f' of {target.classes - 1}'})"

    place = place_name(region.side) or (f"number {region.instance + 1} from the picture's left" if several else "")
    place += " (side assumed)" * region.side_assumed
    words = Words(
        title=target_title(target) + (f", {place}" if place else ""),
        result=result,
        classes=class_names(target),
        set=_plausible(study, region, answer, tone),
        decision=_answer_decision(study, region, answer),
        verdict=verdict,
        note=_note(answer) if region.gradable else "",
    )
    return Card(
        instance=region.instance,
        side=region.side,
        side_assumed=region.side_assumed,
        target=target.name,
        status=answer.status,
        reason=answer.reason,
        prediction=answer.prediction,
        probabilities=list(answer.probabilities),
        set=list(answer.set),
        uncertainty=answer.uncertainty,
        boxes=boxes,
        dashed=tone != "finding",
        words=words,
        tone=tone,
        gradable=region.gradable,
        validated=study.validated,
        calibration=calibration.identifier,
        outcome=study.outcome,
        needs_reader=study.needs_reader,
    )


def _likeliest_place(study: "StudyResult") -> "FoundBox | None":
    """The best box on any of its gradable images, of a disease that its outcome speaks of."""
    answers = [each for image in study.images for region in image.regions if region.gradable for each in region.answers]
    boxes = [answer.boxes[0] for answer in answers if answer.boxes and not _is_aside(study, answer)]
    return max(boxes, key=lambda box: box.score, default=None)


def _reading(study: "StudyResult", region: "RegionResult", answer: "Answer") -> tuple[Tone, str, str]:
    """An answer's tone, verdict and result. It is worded as a fact only if its study is accepted."""
    target, disease = answer.target, answer.target.disease
    if answer.prediction is None or not region.gradable:
        return "ungradable", "Left out" if study.accepted else VERDICTS["ungradable"], "No answer"
    tone: Tone = "finding" if answer.is_finding else "unsure"
    if target.ill_from is None:
        name = class_names(target)[answer.prediction]
        return tone, VERDICTS[tone], name if study.accepted else f"Possibly {name.lower()}"
    if answer.is_finding:
        return tone, VERDICTS[tone], f"{'Signs' if study.accepted else 'Probable signs'} of {disease}"

    chance = "below 1%" if answer.p_ill < 0.01 else f"{answer.p_ill:.0%}"
    unlikely = f"{sentence_case(disease)} is unlikely ({chance})"
    if _is_aside(study, answer):
        return (
            "quiet",
            "Estimate only",
            unlikely if answer.p_ill < _UNLIKELY else f"The chance of {disease} is {chance}",
        )
    if study.accepted:
        tone = tone_of("clear", study.validated)
        return tone, VERDICTS[tone] if study.outcome == "clear" else "Not the finding", f"No sign of {disease}"
    is_beside_a_finding = study.outcome == "finding" and study.validated != VOID and region.in_distribution
    if is_beside_a_finding and answer.p_ill < _UNLIKELY:
        return tone, VERDICTS[tone], unlikely
    return tone, VERDICTS[tone], f"{sentence_case(disease)} is not ruled out"


def _is_aside(study: "StudyResult", answer: "Answer") -> bool:
    """Whether it finds nothing, of a target that the study's outcome does not speak of, such as an implant."""
    covers = study.calibration.clear.covers
    return not answer.is_finding and (answer.target.name not in covers if covers else not answer.target.in_clear)


def _answer_decision(study: "StudyResult", region: "RegionResult", answer: "Answer") -> str:
    if not region.gradable:
        return (
            f"This image is left out of the outcome: {answer.reason}."
            if study.accepted
            else _for_a_reader(answer.reason)
        )
    if _is_aside(study, answer):
        return f"The study's outcome does not speak of {answer.target.disease}."
    if study.needs_reader:
        return study.words.decision
    if answer.status != ACCEPTED:
        return "The model is sure enough of the study as a whole."
    promises = study.calibration.promises
    return (
        f"The model is sure enough. For patients like those that it was calibrated on, at most "
        f"{percent(promises.max_error)} of accepted answers are {promises.wrong_means(answer.target)}"
        f"{_hedge(study.calibration)}."
    )


def _plausible(study: "StudyResult", region: "RegionResult", answer: "Answer", tone: Tone) -> str:
    """The prediction set. It has no part in the decision, so it is not read out against one that found nothing."""
    target, members = answer.target, answer.set
    if tone == "ungradable" or (tone in ("clear", "quiet") and max(members, default=0) >= (target.ill_from or 0)):
        return ""
    if len(members) in (0, target.classes):
        return "" if study.accepted else "No answer can be ruled out."
    plausible = f"Plausible: {listed([class_names(target)[number].lower() for number in members])}."
    if study.validated != HERE or not region.in_distribution:
        return plausible
    coverage = percent(1 - study.calibration.promises.alpha)
    return f"{plausible} Such a list holds the truth {coverage} of the time or more."


def _note(answer: "Answer") -> str:
    if answer.prediction is None or answer.prediction == np.argmax(answer.probabilities):
        return ""
    return (
        f"The estimate weighs all the grades, so it need not be the likeliest single one. Those that count as "
        f"{answer.target.disease} add up to {answer.p_ill:.0%}."
    )


def _for_a_reader(reason: str) -> str:
    return f"A person should read this: {reason}."


def _hedge(calibration: Calibration) -> str:
    roughly = "" if calibration.plan.is_exact and calibration.unit == "patient" else "about "
    return f" (with {roughly}{percent(1 - calibration.promises.delta)} confidence)"


def target_title(target: Target) -> str:
    """For instance "KL grade", "Fracture" or "AMD"."""
    if target.title:
        return target.title
    if target.graded:
        return f"{sentence_case(_scale_name(target))} grade"
    return sentence_case(_without_article(target.disease) if target.binary else target.name)


def class_names(target: Target) -> list[str]:
    if target.names:
        return [sentence_case(name) for name in target.names]
    if target.binary:
        return ["Absent", "Present"]
    return [f"{'Grade' if target.graded else 'Class'} {number}" for number in range(target.classes)]


def result_names(target: Target) -> list[str]:
    """The classes in a results table. Its own names stay as they are spelt, so that they match a label table's."""
    return list(target.names) or class_names(target)


def place_name(side: str, part: str = "") -> str:
    """For instance "right knee", "right", "knee" or ""."""
    return f"{_SIDES.get(side, '')} {part}".strip()


def region_name(region: "RegionResult") -> str:
    """The same for a region, with a mark if its side is assumed."""
    return place_name(region.side, region.part.label if region.part else "") + " (side assumed)" * region.side_assumed


def finding_lines(study: "StudyResult") -> list[str]:
    """A line for each region, or for a file that could not be read."""
    lines = []
    for image in study.images:
        cards = study.cards(image)
        for region in image.regions:
            said = [f"{card.words.result}." + _grades_left(card) for card in _cards_to_tell(cards, region)]
            lines.append(_about(study, image, region, " ".join(said) or _not_read(region)))
    return lines


def answer_lines(study: "StudyResult", image: "ImageResult") -> list[str]:
    """A line for each of an image's answers, or for a region that could not be read."""
    lines, cards = [], study.cards(image)
    for region in image.regions:
        said = [f"{card.words.title}: {card.words.result}" for card in _cards_to_tell(cards, region)]
        lines += said or [_about(study, image, region, _not_read(region), named=False)]
    return lines


def measurement_lines(study: "StudyResult", only: "ImageResult | None" = None) -> list[str]:
    """A line for each region that was measured, in all of a study's images or in one; and what the units are of."""
    lines, notes = [], []
    for image in [only] if only else study.images:
        for region in image.regions:
            evidence = region.evidence
            said = [f"{measurement_text(each)}." for each in evidence.measurements]
            said += [f"{measurement_title(name)} not measured: {why}." for name, why in evidence.left_out.items()]
            lines += [_about(study, image, region, " ".join(said), named=only is None)] if said else []
            notes += [f"Widths are {each.note}." for each in evidence.measurements if each.note]
    return [*lines, *dict.fromkeys(notes)]


def earlier_lines(study: "StudyResult", earlier: Sequence["StudyResult"]) -> list[str]:
    """The grades and measurements of each side in the patient's last few studies, which come the latest first.

    A difference in grade is called a change only if no grade is plausible for both.
    """
    now, lines = _grades_by_side(study), []
    for before in earlier[:_MOST_EARLIER]:
        for key, (region, answer) in _grades_by_side(before).items():
            grade = class_names(answer.target)[answer.prediction or 0].lower()
            said = [f"estimated {grade}", *(measurement_text(each).lower() for each in region.evidence.measurements)]
            change = ""
            if key in now and VOID not in (study.validated, before.validated):
                current = now[key][1].set
                change = " No definite change since." if set(current) & set(answer.set) else ""
                change = change or (" Worse now." if min(current) > max(answer.set) else " Better now.")
            lines.append(f"{region.facts.get('date') or 'Undated'}, {region_name(region)}: {'; '.join(said)}.{change}")
    return lines


def measurement_title(name: str) -> str:
    return _MEASUREMENTS.get(name, (sentence_case(name.replace("_", " ")), name))[0]


def measurement_text(measurement: "Measurement") -> str:
    """For instance "Medial joint space 3.2 mm"."""
    return f"{measurement_title(measurement.name)} {_amount(measurement)}"


def measurement_label(measurement: "Measurement") -> str:
    """The same in short, for a picture."""
    return f"{_MEASUREMENTS.get(measurement.name, ('', measurement.name))[1]} {_amount(measurement)}"


def _amount(measurement: "Measurement") -> str:
    return f"{measurement.value:.2f}" if measurement.unit == "ratio" else f"{measurement.value:.1f} {measurement.unit}"


def _cards_to_tell(cards: Sequence[Card], region: "RegionResult") -> list[Card]:
    """Those of a gradable region, without any that only repeats that a grade shows disease."""
    targets = [answer.target for answer in region.answers]
    grades = {(target.name, target.ill_from) for target in targets}
    repeats = {target.name for target in targets if (target.grade_column, target.from_grade) in grades}
    own = [card for card in cards if card.instance == region.instance and region.gradable]
    return [card for card in own if card.target not in repeats]


def _not_read(region: "RegionResult") -> str:
    return f"Not read, since {region.reason}."


def _grades_left(card: Card) -> str:
    return (
        f" {card.words.set.partition('.')[0]}."
        if len(card.probabilities) > 2 and len(card.set) > 1 and card.words.set
        else ""
    )


def _about(study: "StudyResult", image: "ImageResult", region: "RegionResult", text: str, named: bool = True) -> str:
    """`text`, after as much of its place as tells it from the study's other regions."""
    alike = [each for own in study.images for each in own.regions if region_name(each) == region_name(region)]
    place = ", ".join(filter(None, [sentence_case(region_name(region)), image.name * (named and len(alike) > 1)]))
    return f"{place}: {text}" if place else text


def _grades_by_side(study: "StudyResult") -> dict[tuple[str, str], tuple["RegionResult", "Answer"]]:
    """The highest answer for each grade and each side. A region with no known side cannot be compared with another."""
    regions = [each for image in study.images for each in image.regions if each.gradable and each.in_distribution]
    graded = [
        (each, answer)
        for each in regions
        if each.side
        for answer in each.answers
        if answer.target.graded and answer.set
    ]
    graded.sort(key=lambda pair: pair[1].prediction or 0)
    return {(region.side, answer.target.name): (region, answer) for region, answer in graded}


def _short_finding(target: Target, prediction: int, place: str) -> str:
    """For instance "right knee KL 3", or "glaucoma (left)"."""
    if target.graded and not (target.names and target.title):  # with both, its names can stand alone
        return f"{place} {_scale_name(target)} {target.names[prediction] if target.names else prediction}".strip()
    name = _without_article(target.disease) if target.binary else class_names(target)[prediction].lower()
    return f"{name} ({place})" if place else name


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def _scale_name(target: Target) -> str:
    return target.name.upper() if len(target.name) <= 3 else target.name


def _without_article(name: str) -> str:
    return name.removeprefix("a ").removeprefix("an ")

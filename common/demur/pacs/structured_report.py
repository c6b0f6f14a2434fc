"""The answers of an image, or of a study, as the content of a measurement report (DICOM PS3.16, TID 1500)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur import __version__
from demur.anatomy.evidence import Measurement
from demur.pacs import content_items as items
from demur.pacs.content_items import CONTEXT, INFERRED_FROM, MODIFIER, SOURCE, Item, derived_uid
from demur.pacs.sources import SIDES
from demur.results.record import FoundBox, ImageResult, StudyResult
from demur.results.wording import VALIDATION, Card, measurement_title, place_name
from demur.system.console import NOTICE
from demur.targets import Target

SCHEME = "99DEMUR"
"""The private coding scheme, for what no standard one has a code for. `docs/dicom.md` lists it."""

_DEVICE_UID = "2.25.168104817277382754208266125973077514182"
_ENGLISH = Code("en-US", "RFC5646", "English (United States)")
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_SIDE = Code("side", SCHEME, "Side")
_ASSUMED_SIDE = Code("assumed_side", SCHEME, "Side, assumed from its place on the film")
_UNITS = {"mm": codes.UCUM.Millimeter, "px": Code("{pixels}", "UCUM", "pixels"), "ratio": codes.UCUM.Ratio}
_QUANTITIES = {"mm": codes.SCT.Width, "px": codes.SCT.Width, "ratio": codes.SCT.Ratio}
_PLACES = {"jsw_medial": codes.SCT.Medial, "jsw_lateral": codes.SCT.Lateral}
# By tone, so that only a model that was validated here calls anything normal or absent.
_CONCLUSIONS = {"finding": codes.SCT.Abnormal, "clear": codes.SCT.Normal}
_PRESENCE = {"finding": codes.SCT.Present, "clear": codes.SCT.Absent}


@dataclass(frozen=True)
class Source:
    """An image that answers refer to, and the part of the body that it shows."""

    header: Dataset
    part: Code


@dataclass(frozen=True)
class Provenance:
    """Whose answers these are, and how far they can be trusted. Every object carries it."""

    model: str
    version: str
    weights: str
    calibration: str
    validated: str
    warnings: Sequence[str]


def image_content(
    study: StudyResult, image: ImageResult, source: Source, provenance: Provenance, uid: str
) -> dict[int, bytes]:
    """The study's outcome in words, a group for each answer and one for each box.

    `uid` is the report's, which those inside it derive from.
    """
    groups = _Groups(provenance, uid, {}, study.accepted)
    content = [*groups.of_image(image, study.cards(image), source)] or [groups.refusal(image.refusal, [source])]
    return _report(provenance, [_summary(study)], [source], content)


def study_content(
    study: StudyResult, sources: Mapping[str, Source], provenance: Provenance, uid: str
) -> dict[int, bytes]:
    """The outcome, and then the same groups for every image, with standard codes beside the private ones."""
    groups = _Groups(provenance, uid, {target.name: target for target in study.calibration.questions}, study.accepted)
    content: list[Item] = []
    refused: dict[str, list[Source]] = {}
    for image in study.images:
        own = [sources[image.name]] if image.name in sources else []
        if image.refusal:
            refused.setdefault(image.refusal, []).extend(own)
        elif own:
            content += groups.of_image(image, study.cards(image), own[0])
    content += [groups.refusal(reason, own) for reason, own in refused.items()]
    summary = [
        _word("outcome", "Outcome", study.outcome),
        _word("study_status", "Study status", study.decision.status),
        items.coded(codes.DCM.Conclusion, _CONCLUSIONS.get(study.words.tone, codes.SCT.Indeterminate)),
        _summary(study),
        _text("impression", "Impression", study.words.impression),
    ]
    if study.words.findings:
        summary.append(_text("findings", "Findings", study.words.findings))
    return _report(provenance, summary, list(sources.values()), content)


def _summary(study: StudyResult) -> Item:
    return _text("summary", "Summary", f"{study.words.verdict}. {study.words.decision}")


def _report(
    provenance: Provenance, summary: Sequence[Item], sources: Sequence[Source], groups: Sequence[Item]
) -> dict[int, bytes]:
    """The notes stand before the measurements, so that a viewer shows the notice first."""
    notes = [
        _text("notice", "Notice", NOTICE),
        *summary,
        _word("validated", "Validated", provenance.validated),
        _text("validation", "Validation", VALIDATION[provenance.validated]),
        _text("calibration", "Calibration", provenance.calibration),
        *(_text("warning", "Warning", warning) for warning in provenance.warnings),
    ]
    library = items.container(codes.DCM.ImageLibraryGroup, [items.image(SOURCE, each.header) for each in sources])
    content = [
        items.coded(codes.DCM.LanguageOfContentItemAndDescendants, _ENGLISH, MODIFIER),
        items.coded(codes.DCM.ObserverType, codes.DCM.Device, CONTEXT),
        items.uid_reference(codes.DCM.DeviceObserverUID, _DEVICE_UID),
        items.text(codes.DCM.DeviceObserverName, "Demur", CONTEXT),
        items.coded(codes.DCM.ProcedureReported, _PROCEDURE, MODIFIER),
        items.container(_EVALUATIONS, notes),
        *([items.container(codes.DCM.ImageLibrary, [library])] if sources else []),
        items.container(codes.DCM.ImagingMeasurements, groups),
    ]
    return items.container_elements(codes.DCM.ImagingMeasurementReport, content, template="1500")


class _Groups:
    """Makes one report's measurement groups.

    Answers of the `targets` also get the standard codes for disease, which is undetermined unless their study is
    `accepted`.
    """

    def __init__(self, provenance: Provenance, uid: str, targets: Mapping[str, Target], accepted: bool) -> None:
        self.uid, self.targets, self.accepted, self.made = uid, targets, accepted, 0
        self.model = [
            items.text(codes.DCM.AlgorithmName, provenance.model, MODIFIER),
            items.text(codes.DCM.AlgorithmVersion, provenance.version, MODIFIER),
            items.text(codes.DCM.AlgorithmParameters, f"weights SHA-256 {provenance.weights}", MODIFIER),
            items.text(codes.DCM.AlgorithmParameters, f"Demur {__version__}", MODIFIER),
        ]

    def of_image(self, image: ImageResult, cards: Sequence[Card], source: Source) -> Iterator[Item]:
        yield from (self._answer(answer, source) for answer in cards)
        yield from (self._box(box, answer, source) for answer in cards for box in answer.boxes)
        for region in image.regions:
            card = next((each for each in cards if each.instance == region.instance), None)
            yield from (self._measured(each, card, source) for each in region.evidence.measurements if card)

    def refusal(self, reason: str, sources: Sequence[Source]) -> Item:
        content = [
            *self.model,
            _word("status", "Status", "refused"),
            *(items.image(codes.DCM.SourceOfMeasurement, source.header) for source in sources),
            _text("decision", "Decision", f"The image could not be read. {reason}"),
        ]
        return self._group("Not read", content, "1501")

    def _answer(self, answer: Card, source: Source) -> Item:
        """Where the image cannot be graded, the group has no class and no probability, only the reason."""
        words = answer.words
        measurements, evaluations = self._graded(answer, source) if answer.gradable else ([], [])
        content = [
            *self._about(_code(answer.target, words.title.partition(",")[0]), answer, source),
            *(
                [items.coded(_ASSUMED_SIDE if answer.side_assumed else _SIDE, SIDES[answer.side])]
                if answer.side
                else []
            ),
            _text("result", "Result", f"{words.result}. {words.set}".strip()),
            _text("decision", "Decision", words.decision),
            *measurements,
            _word("status", "Status", answer.status),
            *evaluations,
            items.image(codes.DCM.SourceOfMeasurement, source.header),
        ]
        return self._group(words.title, content, "1501")

    def _graded(self, answer: Card, source: Source) -> tuple[list[Item], list[Item]]:
        """The answer's measurements, and its qualitative evaluations."""
        if answer.prediction is None:
            return [], []
        classes = [_code(f"class{number}", name) for number, name in enumerate(answer.words.classes)]
        origin = items.image(SOURCE, source.header, INFERRED_FROM)
        measurements = [
            items.number(_code(f"p{number}", f"Probability: {classes[number].meaning.lower()}"), probability, origin)
            for number, probability in enumerate(answer.probabilities)
        ]
        evaluations = [
            items.coded(_code("prediction", "Prediction"), classes[answer.prediction]),
            *(items.coded(_code("set", "In the conformal set"), classes[number]) for number in answer.set),
        ]
        if (target := self.targets.get(answer.target)) and target.ill_from is not None:
            measurements.append(
                items.number(codes.DCM.Probability, sum(answer.probabilities[target.ill_from :]), origin)
            )
            presence = _PRESENCE.get(answer.tone) if self.accepted else None
            evaluations.append(items.coded(_code("disease", "Disease"), presence or codes.SCT.Undetermined))
        return measurements, evaluations

    def _box(self, box: FoundBox, answer: Card, source: Source) -> Item:
        corners = [(box.x1, box.y1), (box.x2, box.y1), (box.x2, box.y2), (box.x1, box.y2), (box.x1, box.y1)]
        # A dashed box is only where a reader should look first, and a program must not take it for a finding.
        about = (
            _code("likeliest_place", f"Likeliest place, no finding: {box.label}")
            if answer.dashed
            else _code(box.label, box.label)
        )
        content = [
            *self._about(about, answer, source),
            items.number(
                _code("score", "Score of the box"), box.score, items.image(SOURCE, source.header, INFERRED_FROM)
            ),
            items.outline(codes.DCM.ImageRegion, corners, source.header),
        ]
        return self._group(f"{'Likeliest place' if answer.dashed else 'Box'}: {box.label}", content, "1410")

    def _measured(self, measurement: Measurement, answer: Card, source: Source) -> Item:
        """With the lines that it was taken from, the first of which is also the group's region."""
        header, name = source.header, _code(measurement.name, measurement_title(measurement.name))
        lines = [
            items.outline(codes.DCM.SourceOfMeasurement, line, header, INFERRED_FROM) for line in measurement.lines
        ]
        origins, unit = (
            lines or [items.image(SOURCE, header, INFERRED_FROM)],
            _UNITS.get(measurement.unit, items.NO_UNITS),
        )
        content = [
            *self._about(name, answer, source, _PLACES.get(measurement.name)),
            items.number(_QUANTITIES.get(measurement.unit, name), measurement.value, *origins, unit=unit),
            *([_text("note", "Note", measurement.note)] if measurement.note else []),
            *(items.outline(codes.DCM.ImageRegion, line, header) for line in measurement.lines[:1]),
        ]
        title = ", ".join(
            filter(None, [name.meaning, place_name(answer.side) + " (side assumed)" * answer.side_assumed])
        )
        return self._group(title, content, "1410" if lines else "1501")

    def _about(self, finding: Code, answer: Card, source: Source, place: Code | None = None) -> list[Item]:
        """A side that is only assumed gets no standard code, since a program would take that for a fact."""
        known = answer.side and not answer.side_assumed
        side = [items.coded(codes.SCT.Laterality, SIDES[answer.side], MODIFIER)] if known else []
        within = [items.coded(codes.SCT.TopographicalModifier, place, MODIFIER)] if place else []
        site = items.coded(codes.SCT.FindingSite, source.part, MODIFIER, [*side, *within])
        return [items.coded(codes.DCM.Finding, finding), *self.model, site]

    def _group(self, name: str, content: Sequence[Item], template: str) -> Item:
        self.made += 1
        tracking = [
            items.text(codes.DCM.TrackingIdentifier, name, CONTEXT),
            items.uid_reference(codes.DCM.TrackingUniqueIdentifier, derived_uid(self.uid, self.made)),
        ]
        return items.container(codes.DCM.MeasurementGroup, [*tracking, *content], template)


def _code(value: str, meaning: str) -> Code:
    return Code(value, SCHEME, meaning)


def _word(code: str, meaning: str, word: str) -> Item:
    """An item whose value is a private code, which is the word that the tables have."""
    return items.coded(_code(code, meaning), _code(word, word.capitalize()))


def _text(code: str, meaning: str, text: str) -> Item:
    return items.text(_code(code, meaning), text)

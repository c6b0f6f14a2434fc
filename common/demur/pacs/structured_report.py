"""The answers of an image, or of a study, as the content of a measurement report (DICOM PS3.16, TID 1500)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur import __version__
from demur.console import NOTICE
from demur.pacs.anatomy import SIDES
from demur.pacs.uids import derived_uid
from demur.results.wording import VALIDATION, Answer, FoundBox, ImageAnswers, StudyAnswers
from demur.targets import Target

SCHEME = "99DEMUR"
"""The private coding scheme, for what no standard one has a code for. `docs/dicom.md` lists it."""

_DEVICE_UID = "2.25.168104817277382754208266125973077514182"
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_CONTAINS = hd.sr.RelationshipTypeValues.CONTAINS
# Only a finding, or a clear study of a model that was validated here, is given a conclusion.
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


def image_content(image: ImageAnswers, source: Source, provenance: Provenance, uid: str) -> hd.sr.MeasurementReport:
    """A group for each answer and one for each box. `uid` is the report's, which those inside it derive from."""
    groups = _Groups(provenance, uid)
    content = [*groups.of_image(image, source)] or [groups.refusal(image.refusal, [source])]
    return _report(content, _notes(provenance))


def study_content(
    study: StudyAnswers, sources: Mapping[str, Source], targets: Sequence[Target], provenance: Provenance, uid: str
) -> hd.sr.MeasurementReport:
    """The outcome, and then the same groups for every image, with standard codes beside the private ones."""
    groups = _Groups(provenance, uid, {target.name: target for target in targets})
    content = [
        group for image in study.images if image.answers for group in groups.of_image(image, sources[image.image])
    ]
    for reason in dict.fromkeys(image.refusal for image in study.images if image.refusal):
        refused = [sources[image.image] for image in study.images if image.refusal == reason and image.image in sources]
        content.append(groups.refusal(reason, refused))
    summary = [
        _coded(_code("outcome", "Outcome"), _code(study.outcome, study.outcome.capitalize())),
        _coded(_code("study_status", "Study status"), _code(study.status, study.status.capitalize())),
        _coded(codes.DCM.Conclusion, _CONCLUSIONS.get(study.tone, codes.SCT.Indeterminate)),
        _text("summary", "Summary", f"{study.verdict}. {study.decision}"),
    ]
    if study.findings:
        summary.append(_text("findings", "Findings", study.findings))
    notice, *notes = _notes(provenance)
    return _report(content, [notice, *summary, *notes])


def _notes(provenance: Provenance) -> list[hd.sr.ContentItem]:
    return [
        _text("notice", "Notice", NOTICE),
        _coded(_code("validated", "Validated"), _code(provenance.validated, provenance.validated.capitalize())),
        _text("validation", "Validation", VALIDATION[provenance.validated]),
        _text("calibration", "Calibration", provenance.calibration),
        *(_text("warning", "Warning", warning) for warning in provenance.warnings),
    ]


def _report(groups: list[hd.sr.ContentSequence], notes: list[hd.sr.ContentItem]) -> hd.sr.MeasurementReport:
    observer = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, "Demur"))
    report = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(observer_device_context=observer),
        procedure_reported=_PROCEDURE,
        imaging_measurements=groups,
    )
    box = hd.sr.ContainerContentItem(Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type=_CONTAINS)
    box.ContentSequence = hd.sr.ContentSequence(notes)
    content = report[0].ContentSequence
    content.insert(len(content) - 1, box)  # before the measurements, so that a viewer shows the notice first
    return report


class _Groups:
    """Makes one report's measurement groups. Answers of the `targets` also get the standard codes for disease."""

    def __init__(self, provenance: Provenance, uid: str, targets: Mapping[str, Target] | None = None) -> None:
        parameters = [f"weights SHA-256 {provenance.weights}", f"Demur {__version__}"]
        self.model = hd.sr.AlgorithmIdentification(provenance.model, provenance.version, parameters)
        self.uid, self.targets, self.made = uid, targets or {}, 0

    def of_image(self, image: ImageAnswers, source: Source) -> Iterator[hd.sr.ContentSequence]:
        yield from (self._answer(answer, source) for answer in image.answers)
        yield from (self._box(box, answer, source) for answer in image.answers for box in answer.boxes)

    def refusal(self, reason: str, sources: Sequence[Source]) -> hd.sr.ContentSequence:
        group = hd.sr.MeasurementsAndQualitativeEvaluations(
            tracking_identifier=self._tracking("Not read"),
            algorithm_id=self.model,
            qualitative_evaluations=[_status("refused")],
            source_images=[_measured_on(source) for source in sources] or None,
        )
        group[0].ContentSequence.append(_text("decision", "Decision", f"The image could not be read. {reason}"))
        return group

    def _answer(self, answer: Answer, source: Source) -> hd.sr.ContentSequence:
        """Where the image cannot be graded, the group has no class and no probability, only the reason."""
        words, evaluations, measurements = answer.words, [_status(answer.status)], []
        if answer.gradable and answer.prediction is not None:
            classes = [_code(f"class{number}", name) for number, name in enumerate(words.classes)]
            evaluations.append(
                hd.sr.QualitativeEvaluation(_code("prediction", "Prediction"), classes[answer.prediction])
            )
            evaluations += [
                hd.sr.QualitativeEvaluation(_code("set", "In the conformal set"), classes[k]) for k in answer.set
            ]
            measurements += [
                _number(_code(f"p{number}", f"Probability: {name.lower()}"), probability)
                for number, (name, probability) in enumerate(zip(words.classes, answer.probabilities, strict=True))
            ]
            if (target := self.targets.get(answer.target)) and target.ill_from is not None:
                measurements.append(_number(codes.DCM.Probability, sum(answer.probabilities[target.ill_from :])))
                presence = _PRESENCE.get(answer.tone) if answer.status == "accepted" else None
                evaluations.append(
                    hd.sr.QualitativeEvaluation(_code("disease", "Disease"), presence or codes.SCT.Undetermined)
                )
        if answer.side:
            evaluations.append(hd.sr.QualitativeEvaluation(_code("side", "Side"), SIDES[answer.side]))
        group = hd.sr.MeasurementsAndQualitativeEvaluations(
            tracking_identifier=self._tracking(words.title),
            finding_type=_code(answer.target, answer.target),
            algorithm_id=self.model,
            finding_sites=[_site(answer, source)],
            measurements=measurements,
            qualitative_evaluations=evaluations,
            source_images=[_measured_on(source)],
        )
        result = f"{words.result}. {words.set}".strip()
        group[0].ContentSequence.extend(
            [_text("result", "Result", result), _text("decision", "Decision", words.decision)]
        )
        return group

    def _box(self, box: FoundBox, answer: Answer, source: Source) -> hd.sr.ContentSequence:
        outline = np.array([(box.x1, box.y1), (box.x2, box.y1), (box.x2, box.y2), (box.x1, box.y2), (box.x1, box.y1)])
        image = hd.sr.SourceImageForRegion(source.header.SOPClassUID, source.header.SOPInstanceUID)
        return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
            tracking_identifier=self._tracking(f"Box: {box.label}"),
            referenced_region=hd.sr.ImageRegion(hd.sr.GraphicTypeValues.POLYLINE, outline, image),
            finding_type=_code(box.label, box.label),
            algorithm_id=self.model,
            finding_sites=[_site(answer, source)],
            measurements=[_number(_code("score", "Score of the box"), box.score)],
        )

    def _tracking(self, name: str) -> hd.sr.TrackingIdentifier:
        self.made += 1
        return hd.sr.TrackingIdentifier(derived_uid(self.uid, self.made), name)


def _site(answer: Answer, source: Source) -> hd.sr.FindingSite:
    return hd.sr.FindingSite(source.part, laterality=SIDES.get(answer.side))


def _measured_on(source: Source) -> hd.sr.SourceImageForMeasurementGroup:
    return hd.sr.SourceImageForMeasurementGroup(source.header.SOPClassUID, source.header.SOPInstanceUID)


def _status(status: str) -> hd.sr.QualitativeEvaluation:
    return hd.sr.QualitativeEvaluation(_code("status", "Status"), _code(status, status.capitalize()))


def _code(value: str, meaning: str) -> Code:
    return Code(value, SCHEME, meaning)


def _coded(name: Code, value: Code) -> hd.sr.CodeContentItem:
    return hd.sr.CodeContentItem(name, value, _CONTAINS)


def _number(name: Code, value: float) -> hd.sr.Measurement:
    return hd.sr.Measurement(name, value, codes.UCUM.NoUnits)


def _text(code: str, meaning: str, text: str) -> hd.sr.TextContentItem:
    return hd.sr.TextContentItem(_code(code, meaning), text, _CONTAINS)

"""An image's answers as the content of a measurement report (DICOM PS3.16, TID 1500)."""

from collections.abc import Sequence

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur import __version__
from demur.bundle import Bundle
from demur.console import NOTICE
from demur.results.wording import Answer, FoundBox, ImageAnswers

SCHEME = "99DEMUR"
"""The private coding scheme, for what no standard one has a code for. `docs/dicom.md` lists it."""

_DEVICE_UID = "2.25.168104817277382754208266125973077514182"
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_SIDES = {"L": codes.SCT.Left, "R": codes.SCT.Right}
_CONTAINS = hd.sr.RelationshipTypeValues.CONTAINS


def report_content(
    image: ImageAnswers, source: Dataset, bundle: Bundle, weights: str, warnings: Sequence[str]
) -> hd.sr.MeasurementReport:
    """A group for each answer and one for each box, under the research-use notice and any warning."""
    model = hd.sr.AlgorithmIdentification(
        bundle.name, bundle.metadata["version"], [f"weights SHA-256 {weights}", f"Demur {__version__}"]
    )
    groups: list[hd.sr.ContentSequence] = [_answer_group(answer, source, model) for answer in image.answers]
    groups += [_box_group(box, source, model) for answer in image.answers for box in answer.boxes]
    observer = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, "Demur"))
    report = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(observer_device_context=observer),
        procedure_reported=_PROCEDURE,
        imaging_measurements=groups or [_refusal_group(image.refusal, source, model)],
    )
    notes = hd.sr.ContainerContentItem(Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type=_CONTAINS)
    notes.ContentSequence = hd.sr.ContentSequence(
        [_text("notice", "Notice", NOTICE), *(_text("warning", "Warning", warning) for warning in warnings)]
    )
    content = report[0].ContentSequence
    content.insert(len(content) - 1, notes)  # before the measurements, so that a viewer shows the notice first
    return report


def _answer_group(answer: Answer, source: Dataset, model: hd.sr.AlgorithmIdentification) -> hd.sr.ContentSequence:
    words = answer.words
    classes = [_code(f"class{number}", name) for number, name in enumerate(words.classes)]
    evaluations = [
        hd.sr.QualitativeEvaluation(_code("status", "Status"), _code(answer.status, answer.status.capitalize())),
        hd.sr.QualitativeEvaluation(_code("prediction", "Prediction"), classes[answer.prediction]),
        *(hd.sr.QualitativeEvaluation(_code("set", "In the conformal set"), classes[number]) for number in answer.set),
    ]
    if answer.side:
        evaluations.append(hd.sr.QualitativeEvaluation(_code("side", "Side"), _SIDES[answer.side]))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=_tracking(words.title),
        finding_type=_code(answer.target, answer.target),
        algorithm_id=model,
        measurements=[
            _number(f"p{number}", f"Probability: {name.lower()}", probability)
            for number, (name, probability) in enumerate(zip(words.classes, answer.probabilities, strict=True))
        ],
        qualitative_evaluations=evaluations,
        source_images=[hd.sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID)],
    )
    group[0].ContentSequence.extend(
        [_text("result", "Result", f"{words.result}. {words.set}"), _text("decision", "Decision", words.decision)]
    )
    return group


def _refusal_group(reason: str, source: Dataset, model: hd.sr.AlgorithmIdentification) -> hd.sr.ContentSequence:
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=_tracking("Not read"),
        algorithm_id=model,
        qualitative_evaluations=[hd.sr.QualitativeEvaluation(_code("status", "Status"), _code("refused", "Refused"))],
        source_images=[hd.sr.SourceImageForMeasurementGroup(source.SOPClassUID, source.SOPInstanceUID)],
    )
    group[0].ContentSequence.append(_text("decision", "Decision", f"The image could not be read. {reason}"))
    return group


def _box_group(box: FoundBox, source: Dataset, model: hd.sr.AlgorithmIdentification) -> hd.sr.ContentSequence:
    outline = np.array([(box.x1, box.y1), (box.x2, box.y1), (box.x2, box.y2), (box.x1, box.y2), (box.x1, box.y1)])
    image = hd.sr.SourceImageForRegion(source.SOPClassUID, source.SOPInstanceUID)
    return hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=_tracking(f"Box: {box.label}"),
        referenced_region=hd.sr.ImageRegion(hd.sr.GraphicTypeValues.POLYLINE, outline, image),
        finding_type=_code(box.label, box.label),
        algorithm_id=model,
        measurements=[_number("score", "Score of the box", box.score)],
    )


def _tracking(name: str) -> hd.sr.TrackingIdentifier:
    return hd.sr.TrackingIdentifier(uid.generate_uid(None), name)


def _code(value: str, meaning: str) -> Code:
    return Code(value, SCHEME, meaning)


def _number(code: str, meaning: str, value: float) -> hd.sr.Measurement:
    return hd.sr.Measurement(_code(code, meaning), value, codes.UCUM.NoUnits)


def _text(code: str, meaning: str, text: str) -> hd.sr.TextContentItem:
    return hd.sr.TextContentItem(_code(code, meaning), text, _CONTAINS)

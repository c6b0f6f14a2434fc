"""Demur's three DICOM objects: a study's report, an image's report, and an image's overlay.

Each object's UID derives from its sources, its calibration and what it says. So a repeat is the same object, which a
PACS keeps once, and an object that says something else never takes another's UID.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset, uid

from demur import __version__
from demur.imaging.dicom_header import discreetly
from demur.imaging.picture import MANUFACTURER
from demur.inference.reader import Reader
from demur.pacs.content_items import dataset, derived_uid, reference
from demur.pacs.sources import file_under
from demur.pacs.structured_report import SCHEME, Provenance, Source, image_content, study_content
from demur.results.record import ImageResult, StudyResult
from demur.results.wording import ELSEWHERE, VALIDATION, VOID

_SERIES_NUMBERS = {"study": 9000, "report": 9001, "overlay": 9002}  # after whatever the scanner made
_MARKS = {ELSEWHERE: ", not validated", VOID: ", void"}


@dataclass(frozen=True)
class DicomObject:
    """A DICOM file's bytes, and its UIDs."""

    uid: str
    series_uid: str
    content: bytes


class ResultObjects:
    """Makes the objects of one study."""

    def __init__(self, reader: Reader, study: StudyResult) -> None:
        bundle, self.study = reader.bundle, study
        identity = bundle.name, bundle.version, reader.predictor.weights_sha256, reader.calibration.identifier
        self.provenance = Provenance(*identity, study.validated, [*reader.notices, *study.validity.warnings])

    def study_report(
        self,
        header: Dataset,
        sources: Mapping[str, Source],
        replaces: tuple[str, str] | None = None,
    ) -> DicomObject:
        """The one report of a study, in a series of its own whose description gives the outcome.

        Args:
            header: gives the patient and the study.
            sources: by image. A file that is no image has none.
            replaces: the series and instance UIDs of an earlier report of the study.
        """
        study = self.study
        images = {image.name: image for image in study.images}
        said = sorted(_what_is_said(images[name], source) for name, source in sources.items())
        own = self._uid("study", header, said, study.decision[:2], replaces)
        mark = _MARKS.get(study.validated, "")
        description = f"Demur {self.provenance.model[:20]}: {study.outcome}{mark} (research)"
        with discreetly():
            content = study_content(study, sources, self.provenance, own)
            identity = self._identity("study", own, derived_uid(own, "series"), 1, description)
            report = _document(content, header, list(sources.values()), identity)
            if replaces:
                earlier = [(replaces[0], uid.ComprehensiveSRStorage, replaces[1])]
                report.PredecessorDocumentsSequence = [_references(header, earlier)]
            return _filed(report, header)

    def image_report(self, image: ImageResult, source: Source, number: int) -> DicomObject:
        """`number` is its place in the study's series of such reports."""
        identity = self._in_series("report", image, source, number)
        with discreetly():
            content = image_content(self.study, image, source, self.provenance, identity["sop_instance_uid"])
            return _filed(_document(content, source.header, [source], identity), source.header)

    def capture(self, image: ImageResult, source: Source, number: int, png: bytes) -> DicomObject:
        header, provenance = source.header, self.provenance
        with discreetly():
            capture = hd.sc.SCImage(
                pixel_array=np.asarray(Image.open(io.BytesIO(png)).convert("RGB")),
                photometric_interpretation="RGB",
                bits_allocated=8,
                coordinate_system="PATIENT",
                patient_orientation=("L", "F"),
                study_instance_uid=header.StudyInstanceUID,
                **self._in_series("overlay", image, source, number),
            )
            # highdicom insists on an orientation, but a page of panels and captions has none, nor the series one side.
            capture.PatientOrientation = capture.Laterality = None
            capture.ImageComments = "\r\n".join(provenance.warnings)
            facts = f"validated={provenance.validated} calibration={provenance.calibration}"
            capture.DerivationDescription = f"{facts} {VALIDATION[provenance.validated]}"
            if header.get("BurnedInAnnotation"):  # the overlay shows whatever the source does
                capture.BurnedInAnnotation = header.BurnedInAnnotation
            capture.SourceImageSequence = [reference(header.SOPClassUID, header.SOPInstanceUID)]
            return _filed(capture, header)

    def _in_series(self, kind: str, image: ImageResult, source: Source, number: int) -> dict[str, Any]:
        own = self._uid(kind, source.header, _what_is_said(image, source), self.study.decision[:2])
        series = self._uid(f"series of {kind}", source.header)
        return self._identity(kind, own, series, number, f"Demur {self.provenance.model[:30]} {kind} (research only)")

    def _uid(self, kind: str, header: Dataset, *facts: object) -> str:
        filed_under = [str(header.get(keyword) or "") for keyword in ("StudyInstanceUID", "PatientID")]
        return derived_uid(kind, __version__, astuple(self.provenance), filed_under, *facts)

    def _identity(self, kind: str, own: str, series: str, number: int, description: str) -> dict[str, Any]:
        """A description has room for 64 characters."""
        name = self.provenance.model[:30]
        return {
            "series_instance_uid": series,
            "series_number": _SERIES_NUMBERS[kind],
            "series_description": description,
            "sop_instance_uid": own,
            "instance_number": number,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": name,
            "software_versions": [f"Demur {__version__}", f"{name} {self.provenance.version}"],
            "content_qualification": "RESEARCH",
        }


def _document(content: Dataset, header: Dataset, sources: Sequence[Source], identity: Mapping[str, Any]) -> Dataset:
    """A Comprehensive SR around `content`. It is complete, but no person has verified it."""
    report = hd.SOPClass(
        study_instance_uid=header.StudyInstanceUID,
        sop_class_uid=uid.ComprehensiveSRStorage,
        modality="SR",
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(SCHEME, name="Demur")],
        **identity,
    )
    report.update(content)
    report.CompletionFlag, report.VerificationFlag, report.PreliminaryFlag = "COMPLETE", "UNVERIFIED", "PRELIMINARY"
    report.PerformedProcedureCodeSequence, report.ReferencedPerformedProcedureStepSequence = [], []
    if sources:
        images = [
            (each.header.SeriesInstanceUID, each.header.SOPClassUID, each.header.SOPInstanceUID) for each in sources
        ]
        report.CurrentRequestedProcedureEvidenceSequence = [_references(header, images)]
    return report


def _references(header: Dataset, objects: Sequence[tuple[str, str, str]]) -> Dataset:
    """To objects of the header's study, each given by its series, its class and its own UID."""
    by_series: dict[str, list[Dataset]] = {}
    for series, sop_class, instance in dict.fromkeys(objects):
        by_series.setdefault(series, []).append(reference(sop_class, instance))
    listed = [dataset(SeriesInstanceUID=series, ReferencedSOPSequence=own) for series, own in by_series.items()]
    return dataset(StudyInstanceUID=header.StudyInstanceUID, ReferencedSeriesSequence=listed)


def _what_is_said(image: ImageResult, source: Source) -> str:
    """Without the probabilities, whose last digits differ from one machine to the next."""
    answers = [
        (region.instance, region.side, answer.target.name, answer.status, answer.prediction)
        for region in image.regions
        for answer in region.answers
    ]
    return f"{source.header.SOPInstanceUID} {answers}"


def _filed(result: Dataset, header: Dataset) -> DicomObject:
    file_under(header, result)
    buffer = io.BytesIO()
    result.save_as(buffer, enforce_file_format=True)
    return DicomObject(str(result.SOPInstanceUID), str(result.SeriesInstanceUID), buffer.getvalue())

"""Demur's DICOM objects: a study's report and its page, an image's report and its overlay, and a rejection note.

Each object's UID derives from its sources, its calibration and what it says. So a repeat is the same object, which a
PACS keeps once, and an object that says something else never takes another's UID.
"""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import datetime
from typing import Any

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from demur import __version__
from demur.bundle.folder import Bundle
from demur.imaging.dicom_header import discreetly, items, text
from demur.imaging.picture import MANUFACTURER
from demur.pacs import KINDS
from demur.pacs.content_items import (
    Item,
    code_item,
    container_elements,
    derived_uid,
    elements,
    item,
    joined,
    reference,
    selected,
)
from demur.pacs.sources import copied, file_under, filing_elements, identity_of
from demur.pacs.structured_report import SCHEME, Provenance, Source, image_content, study_content
from demur.results.record import ImageResult, StudyResult
from demur.results.wording import ELSEWHERE, VALIDATION, VOID
from demur.system.console import SYNTHETIC_NOTICE

IMPLEMENTATION_UID = derived_uid("implementation")
IMPLEMENTATION_NAME = f"DEMUR_{__version__}"[:16]
SERIES_NUMBERS = {
    "study": 9000,
    "report": 9001,
    "overlay": 9002,
    "page": 9003,
    "rejection": 9004,
}  # after whatever the scanner made
_FOR_SAFETY = Code("113037", "DCM", "Rejected for Patient Safety Reasons")
_PAGE_TITLE = Code("18748-4", "LN", "Diagnostic Imaging Report")
_MARKS = {ELSEWHERE: ", not validated", VOID: ", void"}
_OF_A_REQUEST = (
    *("ReferencedStudySequence", "AccessionNumber", "PlacerOrderNumberImagingServiceRequest"),
    *("FillerOrderNumberImagingServiceRequest", "RequestedProcedureID", "RequestedProcedureDescription"),
    "RequestedProcedureCodeSequence",
)


@dataclass(frozen=True)
class DicomObject:
    """A DICOM file's bytes, and its UIDs. `kind` is one of `KINDS`."""

    kind: str
    uid: str
    series_uid: str
    content: bytes


@dataclass(frozen=True)
class Author:
    """The model that answered, and the warnings that go with every one of its results."""

    name: str
    version: str
    notices: tuple[str, ...] = ()

    @classmethod
    def of(cls, bundle: Bundle) -> "Author":
        return cls(bundle.name, bundle.version, (SYNTHETIC_NOTICE,) * bundle.synthetic)


@dataclass(frozen=True)
class Succession:
    """A report's place among those of its study. All lie in one series, since a viewer picks the newest only there.

    Args:
        number: its Instance Number.
        replaces: the UIDs of the reports that it replaces, the latest first.
    """

    series_uid: str
    number: int = 1
    replaces: Sequence[str] = ()


class ResultObjects:
    """Makes the objects of one study."""

    def __init__(self, author: Author, study: StudyResult) -> None:
        self.study, calibration = study, study.calibration
        identity = author.name, author.version, str(calibration.weights), calibration.identifier
        self.provenance = Provenance(*identity, study.validated, [*author.notices, *study.validity.warnings])

    def study_report(
        self, header: Dataset, sources: Mapping[str, Source], place: Succession | None = None, headline: str = ""
    ) -> DicomObject:
        """The one report of a study. The description of its series gives the outcome.

        Args:
            header: gives the patient and the study.
            sources: by image. A file that is no image has none.
            place: by default it is the first report, in a series of its own.
            headline: stands in the description in place of the outcome.
        """
        study = self.study
        images = {image.name: image for image in study.images}
        said = sorted(_what_is_said(images[name], source) for name, source in sources.items())
        own = self._uid("study", header, said, study.decision[:2], place.replaces if place else ())
        place = place or Succession(derived_uid(own, "series"))
        headline = headline or study.outcome + _MARKS.get(study.validated, "")
        description = f"Demur {self.provenance.model[:20]}: {headline} (research)"
        earlier = [(place.series_uid, KINDS["report"], each) for each in place.replaces]
        with discreetly():
            content = study_content(study, sources, self.provenance, own)
            content |= elements(PredecessorDocumentsSequence=_references(header, earlier))
            identity = self._identity("study", own, place.series_uid, place.number, description)
            return _document(content, header, list(sources.values()), identity)

    def page(self, header: Dataset, report: DicomObject, place: Succession, pdf: bytes) -> DicomObject:
        """The study's one page, as an Encapsulated PDF. It is numbered like the `report` that it goes with."""
        own, series = derived_uid(report.uid, "page"), derived_uid(place.series_uid, "page")
        identity = self._identity(
            "page", own, series, place.number, f"Demur {self.provenance.model[:30]} page (research only)"
        )
        document = elements(
            Modality="DOC",
            ConversionType="WSD",
            AcquisitionDateTime="",
            BurnedInAnnotation="YES",
            DocumentTitle=self.study.words.verdict,
            ConceptNameCodeSequence=[code_item(_PAGE_TITLE)],
            VerificationFlag="UNVERIFIED",
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=pdf + bytes(len(pdf) % 2),
            EncapsulatedDocumentLength=[len(pdf)],
        )
        with discreetly():
            return _file("pdf", document, header, identity)

    def rejection(self, header: Dataset, objects: Sequence[tuple[str, str, str]]) -> DicomObject:
        """A note that takes back some of Demur's own objects (IHE IOCM), each given by its series, kind and UID."""
        own, listed = derived_uid("rejection", objects), [(series, KINDS[kind], each) for series, kind, each in objects]
        identity = self._identity("rejection", own, derived_uid(own, "series"), 1, "Demur: rejection note")
        content = [
            selected(KINDS[kind], each, "IMAGE" if kind == "overlay" else "COMPOSITE") for _, kind, each in objects
        ]
        with discreetly():
            note = container_elements(_FOR_SAFETY, content, "2010") | elements(
                Modality="KO",
                ReferencedPerformedProcedureStepSequence=[],
                CurrentRequestedProcedureEvidenceSequence=_references(header, listed),
            )
            return _file("rejection", note, header, identity)

    def image_report(self, image: ImageResult, source: Source, number: int) -> DicomObject:
        """`number` is its place in the study's series of such reports."""
        identity = self._in_series("report", image, source, number)
        with discreetly():
            content = image_content(self.study, image, source, self.provenance, identity["SOPInstanceUID"])
            return _document(content, source.header, [source], identity)

    def capture(self, image: ImageResult, source: Source, number: int, png: bytes) -> DicomObject:
        import highdicom as hd  # slow to load, and a site that sends only reports does not need it

        header, provenance, identity = source.header, self.provenance, self._in_series("overlay", image, source, number)
        with discreetly():
            capture = hd.sc.SCImage(
                pixel_array=np.asarray(Image.open(io.BytesIO(png)).convert("RGB")),
                photometric_interpretation="RGB",
                bits_allocated=8,
                coordinate_system="PATIENT",
                patient_orientation=("L", "F"),
                study_instance_uid=header.StudyInstanceUID,
                series_instance_uid=identity["SeriesInstanceUID"],
                series_number=identity["SeriesNumber"],
                sop_instance_uid=identity["SOPInstanceUID"],
                instance_number=number,
                manufacturer=MANUFACTURER,
            )
            capture.update(identity | _made_now(header))
            # highdicom insists on an orientation, but a page of panels and captions has none, nor the series one side.
            capture.PatientOrientation = capture.Laterality = None
            capture.ImageComments = "\r\n".join(provenance.warnings)
            facts = f"validated={provenance.validated} calibration={provenance.calibration}"
            capture.DerivationDescription = f"{facts} {VALIDATION[provenance.validated]}"
            if header.get("BurnedInAnnotation"):  # the overlay shows whatever the source does
                capture.BurnedInAnnotation = header.BurnedInAnnotation
            shown = Dataset()
            shown.ReferencedSOPClassUID, shown.ReferencedSOPInstanceUID = header.SOPClassUID, header.SOPInstanceUID
            capture.SourceImageSequence = [shown]
            file_under(header, capture)
            capture.save_as(buffer := io.BytesIO(), enforce_file_format=True)
        return DicomObject("overlay", identity["SOPInstanceUID"], identity["SeriesInstanceUID"], buffer.getvalue())

    def _in_series(self, kind: str, image: ImageResult, source: Source, number: int) -> dict[str, Any]:
        own = self._uid(kind, source.header, _what_is_said(image, source), self.study.decision[:2])
        series = self._uid(f"series of {kind}", source.header)
        return self._identity(kind, own, series, number, f"Demur {self.provenance.model[:30]} {kind} (research only)")

    def _uid(self, kind: str, header: Dataset, *facts: object) -> str:
        filed_under = [text(header, "StudyInstanceUID"), *identity_of(header)]
        return derived_uid(kind, __version__, astuple(self.provenance), filed_under, *facts)

    def _identity(self, kind: str, own: str, series: str, number: int, description: str) -> dict[str, Any]:
        """A description has room for 64 characters."""
        name = self.provenance.model[:30]
        return {
            "SeriesInstanceUID": series,
            "SeriesNumber": SERIES_NUMBERS[kind],
            "SeriesDescription": description,
            "SOPInstanceUID": own,
            "InstanceNumber": number,
            "Manufacturer": MANUFACTURER,
            "ManufacturerModelName": name,
            "SoftwareVersions": f"Demur {__version__}\\{name} {self.provenance.version}",
            "ContentQualification": "RESEARCH",
        }


def _document(
    content: dict[int, bytes], header: Dataset, sources: Sequence[Source], identity: Mapping[str, Any]
) -> DicomObject:
    """A Comprehensive SR around `content`. It is complete, but no person has verified it."""
    images = [(each.header.SeriesInstanceUID, each.header.SOPClassUID, each.header.SOPInstanceUID) for each in sources]
    document = elements(
        Modality="SR",
        CodingSchemeIdentificationSequence=[item(CodingSchemeDesignator=SCHEME, CodingSchemeName="Demur")],
        CompletionFlag="COMPLETE",
        VerificationFlag="UNVERIFIED",
        PreliminaryFlag="PRELIMINARY",
        PerformedProcedureCodeSequence=[],
        ReferencedPerformedProcedureStepSequence=[],
        ReferencedRequestSequence=_requests(header) or None,
        CurrentRequestedProcedureEvidenceSequence=_references(header, images),
    )
    return _file("report", document | content, header, identity)


def _file(kind: str, content: dict[int, bytes], header: Dataset, identity: Mapping[str, Any]) -> DicomObject:
    """`content` as a DICOM file of the header's patient and study."""
    about_the_file = item(
        FileMetaInformationVersion=b"\0\1",
        MediaStorageSOPClassUID=KINDS[kind],
        MediaStorageSOPInstanceUID=identity["SOPInstanceUID"],
        TransferSyntaxUID=uid.ExplicitVRLittleEndian,
        ImplementationClassUID=IMPLEMENTATION_UID,
        ImplementationVersionName=IMPLEMENTATION_NAME,
    )
    start = bytes(128) + b"DICM" + item(FileMetaInformationGroupLength=[len(about_the_file)]) + about_the_file
    own = elements(**identity, **_made_now(header), SOPClassUID=KINDS[kind])
    whole = start + joined(filing_elements(header) | own | content)
    return DicomObject(kind, identity["SOPInstanceUID"], identity["SeriesInstanceUID"], whole)


def _made_now(header: Dataset) -> dict[str, str]:
    """An object has one time zone for all its times, and that is copied from its source with the study's."""
    now = datetime.now()
    with suppress(ValueError):
        now = datetime.now(datetime.strptime(text(header, "TimezoneOffsetFromUTC"), "%z").tzinfo)
    day, time = f"{now:%Y%m%d}", f"{now:%H%M%S.%f}"
    return {"ContentDate": day, "ContentTime": time, "InstanceCreationDate": day, "InstanceCreationTime": time}


def _requests(header: Dataset) -> list[Item]:
    """The orders that the study answers (PS3.3, C.17.2), by which a RIS finds the report."""
    requests = items(header, "RequestAttributesSequence") or ([Dataset()] if text(header, "AccessionNumber") else [])
    required = elements(**dict.fromkeys(_OF_A_REQUEST, ""), StudyInstanceUID=header.StudyInstanceUID)
    keywords = (*_OF_A_REQUEST, "IssuerOfAccessionNumberSequence")
    return [joined(required | copied(header, keywords) | copied(request, keywords)) for request in requests]


def _references(header: Dataset, objects: Sequence[tuple[str, str, str]]) -> list[Item] | None:
    """To objects of the header's study, each given by its series, its class and its own UID. None if there are none."""
    by_series: dict[str, list[Item]] = {}
    for series, sop_class, instance in dict.fromkeys(objects):
        by_series.setdefault(series, []).append(reference(sop_class, instance))
    listed = [item(SeriesInstanceUID=series, ReferencedSOPSequence=own) for series, own in by_series.items()]
    return [item(StudyInstanceUID=header.StudyInstanceUID, ReferencedSeriesSequence=listed)] if listed else None


def _what_is_said(image: ImageResult, source: Source) -> str:
    """Without the probabilities, whose last digits differ from one machine to the next."""
    answers = [
        (region.instance, region.side, answer.target.name, answer.status, answer.prediction)
        for region in image.regions
        for answer in region.answers
    ]
    return f"{source.header.SOPInstanceUID} {answers}"

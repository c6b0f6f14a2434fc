"""The images that a PACS sends: their headers, which of them suit a bundle, and what a result takes from them."""

import filecmp
import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import DataElement, Dataset, dcmread
from pydicom.filebase import DicomBytesIO
from pydicom.filereader import read_dataset
from pydicom.filewriter import write_data_element
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur.anatomy.suitability import BODY_PARTS, Suitability
from demur.data.cases import Case, with_header
from demur.imaging.dicom_header import discreetly, header_of, issuer_of, items, text, words
from demur.imaging.rejections import left_out_by_notes
from demur.inference.predictor import Refusal
from demur.pacs.content_items import elements, joined
from demur.system.console import printable

_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
ALWAYS_COPIED = (  # type 2 in the Patient and General Study modules: present, though perhaps empty
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
COPIED_IF_PRESENT = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "TypeOfPatientID", "OtherPatientIDsSequence"),
    *("IssuerOfAccessionNumberSequence", "StudyDescription", "PatientAge", "TimezoneOffsetFromUTC"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
_OF_THE_ORDER = (
    *("RequestAttributesSequence", "PlacerOrderNumberImagingServiceRequest", "FillerOrderNumberImagingServiceRequest"),
    *("RequestedProcedureID", "RequestedProcedureDescription", "RequestedProcedureCodeSequence"),
    "ReferencedStudySequence",
)
_DESCRIBING = ("Rows", "BurnedInAnnotation")
_UTF_8 = "ISO_IR 192"


class NotAnImage(Exception):
    """A file that no object can be filed beside. The message says why."""


def read_header(path: Path) -> Dataset:
    """The header of a DICOM image that belongs to a study. What this package reads of it is parsed."""
    try:
        with discreetly():
            header = dcmread(path, force=True, stop_before_pixels=True)
            for keyword in (*_UIDS, *ALWAYS_COPIED, *COPIED_IF_PRESENT, *_OF_THE_ORDER, *_DESCRIBING):
                if keyword in header:
                    _decoded(header[keyword])  # an element is parsed when it is first used
    except Exception as error:  # a parser raises every kind of error on a damaged file
        raise NotAnImage("it is damaged, or not a DICOM file") from error
    missing = [keyword for keyword in _UIDS if not (header.get(keyword) and header[keyword].VM == 1)]
    if len(missing) == len(_UIDS) and not header.file_meta:
        raise NotAnImage("it is not a DICOM file")
    if not header.get("Rows"):
        raise NotAnImage("it is a DICOM file with no image")
    if missing:
        raise NotAnImage(f"it has no {missing[0]}, so nothing can be filed beside it")
    return header


def file_under(header: Dataset, result: Dataset) -> None:
    """Give `result` the source's patient and study exactly as they are, since a PACS matches on them."""
    result.SpecificCharacterSet = _UTF_8
    for keyword in (*ALWAYS_COPIED, *COPIED_IF_PRESENT):
        if keyword in header:
            result[keyword] = _decoded(header[keyword])


def filing_elements(header: Dataset) -> dict[int, bytes]:
    """The same as `file_under` gives, encoded."""
    required = elements(
        **dict.fromkeys(ALWAYS_COPIED, ""), SpecificCharacterSet=_UTF_8, StudyInstanceUID=header.StudyInstanceUID
    )
    return required | copied(header, (*ALWAYS_COPIED, *COPIED_IF_PRESENT))


def copied(header: Dataset, keywords: Iterable[str]) -> dict[int, bytes]:
    """Those of these attributes that the header has, encoded as `content_items.elements` are."""
    found = {}
    for element in (_decoded(header[keyword]) for keyword in keywords if keyword in header):
        buffer = DicomBytesIO()
        buffer.is_little_endian, buffer.is_implicit_VR = True, False
        write_data_element(buffer, element, _UTF_8)
        found[int(element.tag)] = buffer.getvalue()
    return found


def pack_filing(header: Dataset) -> bytes:
    """As much of a header as it takes to file a report when the image is gone. It names the patient."""
    with discreetly():
        return joined(filing_elements(header) | copied(header, _OF_THE_ORDER))


def unpack_filing(packed: bytes) -> Dataset:
    with discreetly():
        return read_dataset(io.BytesIO(packed), is_implicit_VR=False, is_little_endian=True)


def identity_of(header: Dataset) -> list[str]:
    """What a PACS may correct, and what a report must then be sent again for."""
    keywords = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber")
    with discreetly():
        return [*(text(header, keyword) for keyword in keywords), issuer_of(header)]


def has_other_number(one: Dataset, other: Dataset) -> bool:
    """Whether two headers have different Patient IDs or issuers. What one leaves empty contradicts nothing."""
    with discreetly():
        return _differ(*([text(each, "PatientID"), issuer_of(each)] for each in (one, other)))


def names_another_person(one: Dataset, other: Dataset) -> bool:
    """The same, or different names or birth dates."""
    with discreetly():
        facts = [[words(text(each, "PatientName")), text(each, "PatientBirthDate")] for each in (one, other)]
    return has_other_number(one, other) or _differ(*facts)


def _differ(one: list[str], other: list[str]) -> bool:
    return any(first and second and first != second for first, second in zip(one, other, strict=True))


def _decoded(element: DataElement) -> DataElement:
    """The element as text. A name, and whatever lies in a sequence, would otherwise keep the bytes that were read."""
    if element.VR == "PN":
        names = element.value if element.VM > 1 else [element.value or ""]
        return DataElement(element.tag, "PN", "\\".join(map(str, names)))
    if element.VR != "SQ":
        return element
    items = [
        Dataset({inner.tag: _decoded(inner) for inner in item if inner.keyword != "SpecificCharacterSet"})
        for item in element.value
    ]
    return DataElement(element.tag, "SQ", items)


SIDES = {"L": codes.SCT.Left, "R": codes.SCT.Right}
_PARTS = {
    **{term: term.capitalize() for term in ("KNEE", "HIP", "SHOULDER", "HAND", "FINGER", "FOREARM", "HUMERUS")},
    **{term: term.capitalize() for term in ("FEMUR", "THIGH", "FOOT", "TOE", "CLAVICLE", "PELVIS", "CHEST", "EYE")},
    **{term: term.capitalize() for term in ("CALCANEUS", "PATELLA", "FIBULA", "TIBIA", "RADIUS", "ULNA", "SCAPULA")},
    **{term: term.capitalize() for term in ("THUMB", "SPINE", "ABDOMEN", "BREAST", "SKULL", "HEAD", "NECK", "RIB")},
    **{term: term.capitalize() for term in ("MANDIBLE", "SACRUM", "COCCYX", "STERNUM", "SKIN", "CORNEA", "BRAIN")},
    **{"ARM": "UpperLimb", "TIBIAFIBULA": "LowerLeg", "RADIUSULNA": "Forearm"},
    **{term: f"{term.capitalize()}Joint" for term in ("WRIST", "ELBOW", "ANKLE")},
    **{"LEG": "LowerLeg", "LOWERLEG": "LowerLeg", "UPPERARM": "UpperArm", "EXTREMITY": "Extremity"},
    **{"UPPERLIMB": "UpperLimb", "LOWERLIMB": "LowerLimb"},
}


def body_part(header: Dataset, found: str = "") -> Code:
    """That which the model `found` on the image, such as "knee", or else that which the header names."""
    regions = [text(item, "CodeMeaning") for item in header.get("AnatomicRegionSequence") or ()]
    described = [text(header, keyword) for keyword in ("SeriesDescription", "ProtocolName", "StudyDescription")]
    photographed = "EYE" if text(header, "Modality") == "OP" else ""
    for name in (found, text(header, "BodyPartExamined"), *regions, photographed, *described):
        if known := [term for term in BODY_PARTS.terms_in(name) if term in _PARTS]:
            return getattr(codes.SCT, _PARTS[known[0]])
    for region in items(header, "AnatomicRegionSequence"):
        if all(parts := [text(region, keyword) for keyword in ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")]):
            return Code(*parts)
    return codes.SCT.AnatomicalStructure


def unsuitable_entry(case: Case, dataset: Dataset, suitability: Suitability) -> Refusal | None:
    """None if the image suits. Otherwise its study still needs to know of it: it may be the only view of one side."""
    with discreetly():
        header = header_of(dataset, also=suitability.values)
        objection = suitability.objection(header)
    if not objection:
        return None
    return Refusal(replace(with_header(case, header), side=header.side), objection, header, suits=False)


@dataclass(frozen=True)
class Selection:
    """The images to read, and for each other file the reason why not. Both go by their path in the study's folder."""

    cases: list[Case] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)


def select(folder: Path, suitability: Suitability) -> Selection:
    """Every file under `folder` is either selected or passed over. Each image is judged alone, whatever its series.

    A file under a UID that is in use is read too, unless it is a copy: it may be the one with the finding.
    """
    selection = Selection()
    first: dict[str, Path] = {}
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    left_out = left_out_by_notes(files)
    for path in files:
        name = printable(path.relative_to(folder).as_posix())
        if path in left_out:
            selection.passed_over[name] = left_out[path]
            continue
        try:
            header = read_header(path)
        except NotAnImage as error:
            selection.passed_over[name] = str(error)
            continue
        with discreetly():
            objection = suitability.objection(header_of(header, also=suitability.values))
        if objection:
            selection.passed_over[name] = objection
        elif (original := first.setdefault(header.SOPInstanceUID, path)) != path and filecmp.cmp(
            original, path, shallow=False
        ):
            selection.passed_over[name] = (
                f"it has the same SOP Instance UID as {printable(original.relative_to(folder).as_posix())}"
            )
        else:
            selection.cases.append(Case(name, path))
    return selection

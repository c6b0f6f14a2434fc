"""The header of a source image, and what a new object takes from it."""

from pathlib import Path

from pydicom import DataElement, Dataset, dcmread

from demur.imaging.dicom_header import discreetly

_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_ALWAYS = (  # type 2 in the Patient and General Study modules: present, though perhaps empty
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_IF_PRESENT = (
    *("IssuerOfPatientID", "StudyDescription", "PatientAge"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
_DESCRIBING = ("Rows", "BurnedInAnnotation")


class NotAnImage(Exception):
    """A file that no object can be filed beside. The message says why."""


def read_header(path: Path) -> Dataset:
    """The header of a DICOM image that belongs to a study. What this package reads of it is parsed."""
    try:
        with discreetly():
            header = dcmread(path, force=True, stop_before_pixels=True)
            for keyword in (*_UIDS, *_ALWAYS, *_IF_PRESENT, *_DESCRIBING):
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
    result.SpecificCharacterSet = "ISO_IR 192"
    for keyword in (*_ALWAYS, *_IF_PRESENT):
        if keyword in header:
            result[keyword] = _decoded(header[keyword])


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

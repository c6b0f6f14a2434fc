"""Rejection notes (IHE IOCM), with which a PACS takes back an image, such as one of the wrong patient."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import KeyObjectSelectionDocumentStorage

from demur.imaging.dicom_header import discreetly, header_of, items, text
from demur.imaging.reading import read_header

REJECTIONS = {
    "113001": "Rejected for Quality Reasons",
    "113037": "Rejected for Patient Safety Reasons",
    "113038": "Incorrect Modality Worklist Entry",
    "113039": "Data Retention Policy Expired",
}
"""The titles, in DICOM's own scheme, that make a key object selection a rejection note."""

A_NOTE, REJECTED = "it is a rejection note", "a rejection note takes it back"
_BYTES_TO_THE_CLASS = 4096


def rejected_by(note: Dataset) -> list[tuple[str, str]]:
    """If it is a rejection note, the UIDs of the study and of each object that it takes back."""
    if text(note, "SOPClassUID") != KeyObjectSelectionDocumentStorage:
        return []
    if not any(text(title, "CodeValue") in REJECTIONS for title in items(note, "ConceptNameCodeSequence")):
        return []
    studies = {
        text(each, "ReferencedSOPInstanceUID"): text(study, "StudyInstanceUID")
        for study in items(note, "CurrentRequestedProcedureEvidenceSequence")
        for series in items(study, "ReferencedSeriesSequence")
        for each in items(series, "ReferencedSOPSequence")
    }
    listed = [each for item in items(note, "ContentSequence") for each in items(item, "ReferencedSOPSequence")]
    uids = dict.fromkeys([*studies, *(text(each, "ReferencedSOPInstanceUID") for each in listed)])
    return [(studies.get(uid) or text(note, "StudyInstanceUID"), uid) for uid in uids if uid]


def left_out_by_notes(files: Sequence[Path], beside: Iterable[Path] = ()) -> dict[Path, str]:
    """The rejection notes among `files` and `beside` them, and the `files` that they take back; each with the reason.

    As at a site, an image stays if it has been corrected to another patient under its old UIDs.
    """
    reasons: dict[Path, str] = {}
    patients: dict[tuple[str, str], set[str]] = {}
    for path in {*files, *beside}:
        with suppress(Exception), discreetly():  # a damaged file is refused when it is read
            note = dcmread(path, force=True, stop_before_pixels=True) if _is_key_object(path) else Dataset()
            for uids in rejected_by(note):
                reasons[path] = A_NOTE
                patients.setdefault(uids, set()).add(header_of(note).patient)
    for path in files if patients else ():
        header = read_header(path)
        named = patients.get((header.study, header.attributes.get("SOPInstanceUID", "")), set())
        if named and (not header.patient or named & {header.patient, ""}):
            reasons[path] = REJECTED
    return reasons


def _is_key_object(path: Path) -> bool:
    """From its first bytes, since parsing every header of a large folder is slow."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return KeyObjectSelectionDocumentStorage.encode() in file.read(_BYTES_TO_THE_CLASS)

"""Rejection notes (IHE IOCM), with which a PACS takes back an image, such as one of the wrong patient."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import KeyObjectSelectionDocumentStorage

from demur.imaging.dicom_header import discreetly, header_of, items, text
from demur.imaging.picture import Header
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


class RejectionNotes:
    """The notes that have come so far, before or after the images that they take back."""

    def __init__(self) -> None:
        self._patients: dict[tuple[str, str], set[str]] = {}

    def add(self, path: Path) -> bool:
        """Take the file in if it is a rejection note, and say whether it is."""
        rejected = []
        with suppress(Exception), discreetly():  # a damaged file is refused when it is read
            note = dcmread(path, force=True, stop_before_pixels=True) if _is_key_object(path) else Dataset()
            for uids in (rejected := rejected_by(note)):
                self._patients.setdefault(uids, set()).add(header_of(note).patient)
        return bool(rejected)

    def take_back(self, header: Header) -> bool:
        """As at a site, an image stays if it has been corrected to another patient under its old UIDs."""
        named = self._patients.get((header.study, header.attributes.get("SOPInstanceUID", "")), set())
        return bool(named and (not header.patient or named & {header.patient, ""}))


def left_out_by_notes(files: Sequence[Path], beside: Iterable[Path] = ()) -> dict[Path, str]:
    """The notes among `files` and `beside` them, and the `files` that they take back; each with the reason."""
    notes = RejectionNotes()
    reasons = {path: A_NOTE for path in {*files, *beside} if notes.add(path)}
    return reasons | {path: REJECTED for path in files if reasons and notes.take_back(read_header(path))}


def _is_key_object(path: Path) -> bool:
    """From its first bytes, since parsing every header of a large folder is slow."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return KeyObjectSelectionDocumentStorage.encode() in file.read(_BYTES_TO_THE_CLASS)

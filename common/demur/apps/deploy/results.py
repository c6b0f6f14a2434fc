"""What the Deploy app's operators do: read the selected images, and write the DICOM objects and `results.json`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydicom.uid import UID

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case, with_header
from demur.imaging.reading import may_be_dicom_image
from demur.imaging.reading import read_header as what_is_left_of_header
from demur.imaging.rejections import REJECTED
from demur.inference.overlay import Overlays
from demur.inference.predictor import Refusal
from demur.inference.reader import Reader, Results
from demur.pacs.sources import NotAnImage, Selection, read_header, unsuitable_entry
from demur.pacs.writing import write_objects
from demur.results.record import StudyResult
from demur.results.table import image_entry, outcome_row
from demur.results.wording import VOID
from demur.system.console import NOTICE, count, say, warn
from demur.system.files import write_json

FORMAT_VERSION = 1
RESULTS = "results.json"
_OF_A_STUDY = ("outcome", "status", "reason", "findings", "priority", "validated", "calibration", "impression")


@dataclass(frozen=True)
class FolderResults:
    """A folder's results. Images that do not suit count in their studies, but were not decoded."""

    selection: Selection
    results: Results


def read_selection(reader: Reader, folder: Path, selection: Selection) -> FolderResults:
    standing = [name for name, reason in selection.passed_over.items() if reason != REJECTED]
    entries = [_unread(Case(name, folder / name), reader.predictor.suitability) for name in standing]
    unread = [entry for entry in entries if entry and not entry.header.is_own_result]
    return FolderResults(selection, reader.run([*selection.cases, *unread]))


def _unread(case: Case, suitability: Suitability) -> Refusal | None:
    """What its study must know of a file that was passed over. An image with a damaged header keeps it from clear."""
    try:
        return unsuitable_entry(case, read_header(case.path), suitability)
    except NotAnImage as error:
        header = what_is_left_of_header(case.path)
        was_an_image = "Image Storage" in UID(header.text("SOPClassUID"), validation_mode=0).name
        if not (was_an_image or (not header.study and may_be_dicom_image(case.path))):
            return None
        case = replace(with_header(case, header), side=header.side)
        return Refusal(case, str(error), header, suits=not suitability.objection(header))


def write_folder_results(reader: Reader, reading: FolderResults, folder: Path) -> None:
    """The DICOM objects, and last of all `results.json`, so that its presence means that the folder is complete."""
    selection, results = reading.selection, reading.results
    written = write_objects(reader, results, Overlays(reader.predictor, results), folder, selection.passed_over)
    images = [image_entry(*results.find(case.image)) | asdict(written.images[case.image]) for case in selection.cases]
    studies = [_study_entry(*each) for each in written.studies]
    warnings = results.context.warnings if images else ["No image of this study suits the bundle."]
    model = {"name": reader.bundle.name, "version": reader.bundle.version}
    content = {
        "format_version": FORMAT_VERSION,
        "notice": NOTICE,
        "model": model | {"weights_sha256": reader.predictor.weights_sha256},
        "validated": VOID if any(study["validated"] == VOID for study in studies) else reader.validated,
        "calibration": reader.calibration.identifier,
        "warnings": warnings,
        "studies": studies,
        "images": images,
        "passed_over": [{"image": name, "reason": reason} for name, reason in selection.passed_over.items()],
    }
    write_json(folder / RESULTS, content)
    for warning in warnings:
        warn(warning)
    refused = sum(bool(image["refusal"]) for image in images)
    say(
        f"Read {count(len(images) - refused, 'image')}, refused {refused:,} and passed over "
        f"{count(len(selection.passed_over), 'file')}; see {folder / RESULTS}\n{NOTICE}"
    )


def _study_entry(uid: str, study: StudyResult, report: str) -> dict[str, Any]:
    row, words = outcome_row(study), {"verdict": study.words.verdict, "decision": study.words.decision}
    facts = {name: row[name] for name in _OF_A_STUDY} | {"needs_reader": study.needs_reader}
    return {"study_instance_uid": uid, **facts, "words": words, "report": report}

"""What the Deploy app's operators do: read the selected images, and write the DICOM objects and `results.json`."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from demur.data.cases import Case
from demur.inference.overlay import Overlays
from demur.inference.reader import Reader, Results
from demur.pacs.sources import NotAnImage, Selection, read_header, unsuitable_entry
from demur.pacs.writing import DicomWriter
from demur.results.wording import StudyAnswers
from demur.system.console import NOTICE, count, say, warn
from demur.system.files import write_json
from demur.uncertainty.decision import ELSEWHERE, HERE, VOID

FORMAT_VERSION = 1
RESULTS = "results.json"
_OF_A_STUDY = ("outcome", "status", "reason", "findings", "priority", "validated", "calibration", "needs_reader")


@dataclass(frozen=True)
class FolderResults:
    """A folder's results; None if it has no image. The `unsuitable` images have rows, but were not decoded."""

    selection: Selection
    unsuitable: list[Case]
    results: Results | None


def read_selection(reader: Reader, folder: Path, selection: Selection) -> FolderResults:
    unsuitable = []
    for name in selection.passed_over:
        with suppress(NotAnImage):
            entry = unsuitable_entry(
                Case(name, folder / name), read_header(folder / name), reader.predictor.suitability
            )
            if entry and not entry.header.is_own_result:
                unsuitable.append(entry)
    entries = [*reader.predictor.run(selection.cases), *unsuitable]
    return FolderResults(selection, [entry.case for entry in unsuitable], reader.results(entries) if entries else None)


def write_folder_results(reader: Reader, reading: FolderResults, folder: Path) -> None:
    """The DICOM objects, and last of all `results.json`, so that its presence means that the folder is complete."""
    selection, results = reading.selection, reading.results
    images, studies, warnings = [], [], ["No image of this study suits the bundle."]
    if results is not None:
        writer = DicomWriter(reader, selection.cases, results, Overlays(reader, results), reading.unsuitable)
        filed = writer.save(folder)
        images = [asdict(writer.images[case.image]) | asdict(filed[case.image]) for case in selection.cases]
        studies = [_study_entry(study, report) for study, report in writer.studies]
        warnings = results.context.warnings if images else warnings
    usual = HERE if reader.bundle.calibrated_here else ELSEWHERE
    model = {"name": reader.bundle.name, "version": reader.bundle.version}
    content = {
        "format_version": FORMAT_VERSION,
        "notice": NOTICE,
        "model": model | {"weights_sha256": reader.predictor.weights_sha256},
        "validated": VOID if any(study["validated"] == VOID for study in studies) else usual,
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


def _study_entry(study: StudyAnswers, report: str) -> dict[str, Any]:
    facts = {name: getattr(study, name) for name in _OF_A_STUDY}
    words = {"verdict": study.verdict, "decision": study.decision}
    return {"study_instance_uid": study.study, **facts, "words": words, "report": report}

"""A batch's results as DICOM files: a report for each study, and a report and an overlay for each image."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import Dataset

from demur.imaging.dicom_header import text
from demur.inference.reader import Reader, Results
from demur.pacs.objects import Author, DicomObject, ResultObjects
from demur.pacs.sources import NotAnImage, body_part, read_header
from demur.pacs.structured_report import Source
from demur.results.record import ImageResult, StudyResult
from demur.system.console import track
from demur.system.files import write_bytes

_LEAST_REASSURING_FIRST = ("finding", "unsure", "ungradable", "clear")


@dataclass(frozen=True)
class Filed:
    """The UIDs of a source image, and the names of the files written for it. A refused image has no overlay."""

    study_instance_uid: str
    sop_instance_uid: str
    report: str
    overlay: str | None


@dataclass(frozen=True)
class Written:
    """Each study's UID, its record and the name of its report's file; and what was filed for each image."""

    studies: list[tuple[str, StudyResult, str]] = field(default_factory=list)
    images: dict[str, Filed] = field(default_factory=dict)


def write_objects(
    reader: Reader, results: Results, overlays: Callable[[str], bytes], folder: Path, passed_over: Collection[str] = ()
) -> Written:
    """Write the objects of each image that is DICOM and belongs to a study. The others are left out.

    Where one study UID has two Patient IDs, each gets a report of its own.

    Args:
        overlays: gives an image's overlay as a PNG.
        passed_over: images that have a place in their study's report, but no object of their own.
    """
    by_study: dict[tuple[str, str], dict[str, Dataset]] = {}
    for name, path in {case.image: case.path for case in results.cases}.items():
        with suppress(NotAnImage):
            header = read_header(path)
            by_study.setdefault((str(header.StudyInstanceUID), text(header, "PatientID")), {})[name] = header

    written, author = Written(), Author.of(reader.bundle)
    for (uid, _), headers in track(list(by_study.items()), "Writing DICOM"):
        study = _filed_together([results.find(name)[0] for name in headers])
        sources = sources_of(study.images, headers)
        report = ResultObjects(author, study).study_report(next(iter(headers.values())), sources)
        written.studies.append((uid, study, _save(report, "STUDY", folder)))
        for number, name in enumerate((name for name in headers if name not in passed_over), start=1):
            own_study, image = results.find(name)
            objects, source = ResultObjects(author, own_study), sources[name]
            own = _save(objects.image_report(image, source, number), "SR", folder)
            overlay = (
                None if image.refusal else _save(objects.capture(image, source, number, overlays(name)), "SC", folder)
            )
            written.images[name] = Filed(uid, source.header.SOPInstanceUID, own, overlay)
    return written


def sources_of(images: Iterable[ImageResult], headers: Mapping[str, Dataset]) -> dict[str, Source]:
    """By name, for the images that have a header."""
    parts = {image.name: next((each.part.label for each in image.regions if each.part), "") for image in images}
    return {name: Source(header, body_part(header, parts[name])) for name, header in headers.items()}


def _filed_together(studies: Sequence[StudyResult]) -> StudyResult:
    """A label table may divide one DICOM study into several. Its one report has the least reassuring outcome."""
    worst = min(studies, key=lambda study: (_LEAST_REASSURING_FIRST.index(study.outcome), study.accepted))
    images = {image.name: image for study in studies for image in study.images}
    return replace(worst, images=tuple(images.values()))


def _save(result: DicomObject, kind: str, folder: Path) -> str:
    name = f"{kind}.{result.uid}.dcm"
    write_bytes(folder / name, result.content)
    return name

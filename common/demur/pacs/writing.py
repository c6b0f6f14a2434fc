"""A batch's results as DICOM files: a report for each study, and a report and an overlay for each image."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from pydicom import Dataset

from demur.data.cases import Case
from demur.inference.reader import Reader, Results
from demur.pacs.objects import DicomObject, ResultObjects
from demur.pacs.sources import NotAnImage, body_part, read_header
from demur.pacs.structured_report import Source
from demur.results.wording import ImageAnswers, StudyAnswers, by_image, by_study
from demur.system.console import track
from demur.system.files import write_bytes


@dataclass(frozen=True)
class Filed:
    """The UIDs of a source image, and the names of the files written for it. A refused image has no overlay."""

    study_instance_uid: str
    sop_instance_uid: str
    report: str
    overlay: str | None


class DicomWriter:
    """Writes the objects of each case that is a DICOM image and belongs to a study; the others are left out.

    Args:
        overlays: gives an image's overlay as a PNG.
        passed_over: images that have rows in the results and a place in their study's report, but no object of
            their own.
    """

    def __init__(
        self,
        reader: Reader,
        cases: Iterable[Case],
        results: Results,
        overlays: Callable[[str], bytes],
        passed_over: Sequence[Case] = (),
    ) -> None:
        self.reader, self.results, self.overlays = reader, results, overlays
        self.paths = {case.image: case.path for case in (*cases, *passed_over)}
        self.passed_over = {case.image for case in passed_over}
        self.images = {image.image: image for image in by_image(results.table, results.boxes, reader.calibration)}
        self.studies: list[tuple[StudyAnswers, str]] = []
        """Once saved, each DICOM study's outcome, and the name of its report."""

    def save(self, folder: Path) -> dict[str, Filed]:
        headers = {}
        for image in self.images:
            with suppress(NotAnImage):
                headers[image] = read_header(self.paths[image])
        sources = sources_of(headers, self.results.boxes, self.reader)
        # A label table may group images in its own way, but a report is filed in one DICOM study.
        table = self.results.table[self.results.table.image.isin(sources)]
        table = table.assign(patient="", study=[str(headers[image].StudyInstanceUID) for image in table.image])
        if table.empty:
            return {}
        filed = {}
        studies = by_study(table, self.results.boxes, self.reader.calibration)
        for study, (_, rows) in zip(track(studies, "Writing DICOM"), table.groupby("study", sort=False), strict=True):
            own = {image.image: sources[image.image] for image in study.images}
            objects = ResultObjects(self.reader, study.validated, self._warnings(rows))
            report = objects.study_report(study, headers[study.images[0].image], own)
            self.studies.append((study, _save(report, "STUDY", folder)))
            for number, name in enumerate((name for name in own if name not in self.passed_over), start=1):
                filed[name] = self._save_image(self.images[name], own[name], rows[rows.image == name], number, folder)
        return filed

    def _save_image(self, image: ImageAnswers, source: Source, rows: pd.DataFrame, number: int, folder: Path) -> Filed:
        objects = ResultObjects(self.reader, rows.validated.iloc[0], self._warnings(rows))
        report, overlay = _save(objects.image_report(image, source, number), "SR", folder), None
        if not image.refusal:
            overlay = _save(objects.capture(image, source, number, self.overlays(image.image)), "SC", folder)
        return Filed(source.header.StudyInstanceUID, source.header.SOPInstanceUID, report, overlay)

    def _warnings(self, rows: pd.DataFrame) -> list[str]:
        """The batch's, but for those that concern only other rows."""
        of_others = set(self.results.table.get("warning", ())) - set(rows.get("warning", ()))
        return [warning for warning in self.results.context.warnings if warning not in of_others]


def sources_of(headers: Mapping[str, Dataset], boxes: pd.DataFrame, reader: Reader) -> dict[str, Source]:
    """By image. A box that is no target's finding is a part of the body that the model found, such as a knee."""
    targets = {target.name for target in reader.targets}
    found = {image: label for image, label in zip(boxes.image, boxes.label, strict=True) if label not in targets}
    return {image: Source(header, body_part(header, found.get(image, ""))) for image, header in headers.items()}


def _save(result: DicomObject, kind: str, folder: Path) -> str:
    name = f"{kind}.{result.uid}.dcm"
    write_bytes(folder / name, result.content)
    return name

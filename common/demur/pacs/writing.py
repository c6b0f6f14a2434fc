"""A structured report and a secondary capture for each image, filed in its study."""

import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset, uid

from demur import __version__
from demur.console import track
from demur.data.cases import Case
from demur.files import write_bytes
from demur.imaging.discretion import discreetly
from demur.inference.reader import Reader, Results
from demur.pacs.headers import NotAnImage, file_under, read_header, reference_to
from demur.pacs.selection import MANUFACTURER
from demur.pacs.structured_report import SCHEME, report_content
from demur.results.wording import ImageAnswers, by_image

_SERIES_NUMBERS = {"report": 9001, "overlay": 9002}  # after whatever the scanner made


@dataclass(frozen=True)
class Filed:
    """The UIDs of a source image, and the names of the files written for it. A refused image has no overlay."""

    study_instance_uid: str
    sop_instance_uid: str
    report: str
    overlay: str | None


@dataclass
class _Series:
    uid: str = field(default_factory=lambda: uid.generate_uid(None))
    length: int = 0


class DicomWriter:
    """Each study gets one new series of reports, and one of overlays. `overlays` gives an image's as a PNG."""

    def __init__(
        self, reader: Reader, cases: Iterable[Case], results: Results, overlays: Callable[[str], bytes]
    ) -> None:
        self.reader = reader
        self.warnings = results.context.warnings
        self.paths = {case.image: case.path for case in cases}
        self.images = by_image(results.table, results.boxes, reader.calibration)
        self.overlays = overlays
        self._series: dict[tuple[str, str], _Series] = {}

    def save(self, folder: Path) -> dict[str, Filed]:
        """Write the objects of each image that is DICOM and belongs to a study; the others are left out."""
        filed = {}
        for image in track(self.images, "Writing DICOM"):
            try:
                header = read_header(self.paths[image.image])
            except NotAnImage:
                continue
            with discreetly():
                report = _save(self._report(image, header), header, folder)
                overlay = None if image.refusal else _save(self._capture(image, header), header, folder)
            filed[image.image] = Filed(header.StudyInstanceUID, header.SOPInstanceUID, report, overlay)
        return filed

    def _report(self, image: ImageAnswers, header: Dataset) -> Dataset:
        source, weights = reference_to(header), self.reader.predictor.weights_sha256
        return hd.sr.ComprehensiveSR(
            evidence=[source],
            content=report_content(image, source, self.reader.bundle, weights, self.warnings),
            is_complete=True,
            coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(SCHEME, name="Demur")],
            **self._next_in_series(header, "report"),
        )

    def _capture(self, image: ImageAnswers, header: Dataset) -> Dataset:
        capture = hd.sc.SCImage(
            pixel_array=np.asarray(Image.open(io.BytesIO(self.overlays(image.image))).convert("RGB")),
            photometric_interpretation="RGB",
            bits_allocated=8,
            coordinate_system="PATIENT",
            patient_orientation=("L", "F"),
            study_instance_uid=header.StudyInstanceUID,
            **self._next_in_series(header, "overlay"),
        )
        # highdicom insists on an orientation, but a page of panels and captions has none, and the series no one side.
        capture.PatientOrientation = capture.Laterality = None
        capture.ImageComments = "\r\n".join(self.warnings)
        if header.get("BurnedInAnnotation"):  # the overlay shows whatever the source does
            capture.BurnedInAnnotation = header.BurnedInAnnotation
        source = Dataset()
        source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID = header.SOPClassUID, header.SOPInstanceUID
        capture.SourceImageSequence = [source]
        return capture

    def _next_in_series(self, header: Dataset, kind: str) -> dict[str, Any]:
        series = self._series.setdefault((header.StudyInstanceUID, kind), _Series())
        series.length += 1
        name = self.reader.bundle.name[:30]  # a series' description has room for 64 characters
        return {
            "series_instance_uid": series.uid,
            "series_number": _SERIES_NUMBERS[kind],
            "series_description": f"Demur {name} {kind} (research only)",
            "sop_instance_uid": uid.generate_uid(None),
            "instance_number": series.length,
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": name,
            "software_versions": [f"Demur {__version__}", f"{name} {self.reader.bundle.metadata['version']}"],
            "content_qualification": "RESEARCH",
        }


def _save(result: Dataset, header: Dataset, folder: Path) -> str:
    file_under(header, result)
    name = f"{'SR' if result.Modality == 'SR' else 'SC'}.{result.SOPInstanceUID}.dcm"
    buffer = io.BytesIO()
    result.save_as(buffer, enforce_file_format=True)
    write_bytes(folder / name, buffer.getbuffer())
    return name

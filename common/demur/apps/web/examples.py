"""A few synthetic studies as DICOM files, to try the page with."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pydicom import Dataset, uid

from demur.synthetic.bones import draw_bone
from demur.synthetic.knees import draw_knee
from demur.synthetic.retinas import draw_retina

_PIXELS = 512


class _Image(NamedTuple):
    patient: int
    pixels: np.ndarray
    attributes: dict[str, str]


def _knees(rng: np.random.Generator) -> Iterator[_Image]:
    """Standing films of both knees, on which the patient's right is on the left."""
    for patient, grades in enumerate([(0, 0), (1, 4), (2, 1), (3.5, 3)], start=1):
        knees = [draw_knee(grade, side, rng, _PIXELS * 3 // 4) for grade, side in zip(grades, "RL", strict=True)]
        legs = [np.pad(np.pad(knee, ((200, 200), (0, 0)), mode="edge"), ((0, 0), (50, 50))) for knee in knees]
        yield _Image(patient, np.hstack(legs), {"BodyPartExamined": "KNEE", "ViewPosition": "AP"})


def _retinas(rng: np.random.Generator) -> Iterator[_Image]:
    camera = {"SOPClassUID": uid.OphthalmicPhotography8BitImageStorage, "Modality": "OP"}
    for patient, disease in enumerate(["", "dr", "glaucoma"], start=1):
        for side in "RL":
            yield _Image(patient, draw_retina({disease: 1.0}, side, rng, _PIXELS), camera | {"ImageLaterality": side})


def _limbs(rng: np.random.Generator) -> Iterator[_Image]:
    for patient, findings in enumerate([[], ["fracture"], ["fracture", "implant"], ["arthritis"]], start=1):
        yield _Image(patient, draw_bone(findings, rng, pixels=_PIXELS)[0], {"BodyPartExamined": "HAND"})


EXAMPLES: dict[str, Callable[[np.random.Generator], Iterator[_Image]]] = {
    "knees": _knees,
    "retinas": _retinas,
    "limbs": _limbs,
}


def example_files(kind: str) -> dict[str, bytes]:
    """The content of each file, by its name. They are the same every time."""
    files = {}
    for patient, pixels, attributes in EXAMPLES[kind](np.random.default_rng(0)):
        name = f"synthetic-{kind}-{patient}{attributes.get('ImageLaterality', '')}.dcm"
        dataset = Dataset()
        dataset.SOPClassUID, dataset.Modality = uid.ComputedRadiographyImageStorage, "CR"
        for keyword, value in attributes.items():
            setattr(dataset, keyword, value)
        dataset.PatientID = f"SYNTHETIC-{kind[0].upper()}{patient}"
        dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=[dataset.PatientID])
        dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[name, "series"])
        dataset.set_pixel_data(pixels, "RGB" if pixels.ndim == 3 else "MONOCHROME2", 8)
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[name])
        content = io.BytesIO()
        dataset.save_as(content, enforce_file_format=True)
        files[name] = content.getvalue()
    return files

"""Reading files that came over the network."""

from collections.abc import Sequence
from pathlib import Path

from demur.data.cases import Case
from demur.inference.predictor import Predictor, Reading

_MAY_NAME_OTHER_FILES = (b"NRRD", b"ObjectType", b"NDims")


def read_uploads(predictor: Predictor, cases: Sequence[Case]) -> list[Reading]:
    """As `Predictor.readings`. But a NRRD or MetaImage header can show any file of the server as its pixels."""
    order = {case.image: position for position, case in enumerate(cases)}
    unsafe = [case for case in cases if _start(case.path).startswith(_MAY_NAME_OTHER_FILES)]
    why = "NRRD and MetaImage files cannot be uploaded; export a DICOM or a PNG, or use `demur predict`"
    readings = [Reading(case, refusal=f"{case.path.name}: {why}") for case in unsafe]
    readings += predictor.readings([case for case in cases if case not in unsafe])
    return sorted(readings, key=lambda reading: order[reading.case.image])


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)

"""What a file's header says of its picture. One record travels from the file to its row of the results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Header:
    """Each field is empty where the file does not say. Names and birth dates are never read.

    Args:
        patient, study: their identifiers.
        side: the patient's "L" or "R".
        view: DICOM's view position, such as "AP" or "LL".
        device: the manufacturer and model of the machine that took the picture.
        date: of the study, as YYYY-MM-DD.
        age: in years.
        sex: "F", "M" or "O".
    """

    patient: str = ""
    study: str = ""
    side: str = ""
    view: str = ""
    device: str = ""
    date: str = ""
    age: float | None = None
    sex: str = ""

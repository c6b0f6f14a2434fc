"""What a file's header says of its picture. One record travels from the file to its row of the results."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MANUFACTURER = "Demur"
"""What Demur's own DICOM objects give as their manufacturer."""


@dataclass(frozen=True)
class Header:
    """Each field is empty where the file does not say. Names and birth dates are never kept.

    Args:
        patient, study: their identifiers.
        side: the patient's "L" or "R".
        view: DICOM's view position, such as "AP" or "LL".
        device: the manufacturer and model of the machine that took the picture.
        date: of the study, as YYYY-MM-DD.
        age: in years.
        sex: "F", "M" or "O".
        oriented: whether the file says on which side of the picture the patient's left is.
        doubt: why the picture cannot be relied on, where the file's form leaves that open.
        attributes: the DICOM attributes that describe the image, as text by keyword. Several values are joined by a
            backslash, and a code sequence gives the meanings of its codes.
    """

    patient: str = ""
    study: str = ""
    side: str = ""
    view: str = ""
    device: str = ""
    date: str = ""
    age: float | None = None
    sex: str = ""
    oriented: bool = False
    doubt: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)

    def text(self, keyword: str) -> str:
        """A DICOM attribute in capitals."""
        return self.attributes.get(keyword, "").upper()

    @property
    def is_own_result(self) -> bool:
        return self.text("Manufacturer") == MANUFACTURER.upper()

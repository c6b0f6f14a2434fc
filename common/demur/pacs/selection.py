"""Which files of a study suit a bundle."""

from dataclasses import dataclass, field
from pathlib import Path

from demur.anatomy.suitability import Suitability
from demur.data.cases import Case
from demur.imaging.dicom_header import discreetly, header_of
from demur.pacs.headers import NotAnImage, read_header
from demur.system.console import printable


@dataclass(frozen=True)
class Selection:
    """The images to read, and for each other file the reason why not. Both go by their path in the study's folder."""

    cases: list[Case] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)


def select(folder: Path, suitability: Suitability) -> Selection:
    """Every file under `folder` is either selected or passed over. Each image is judged alone, whatever its series."""
    selection = Selection()
    first: dict[str, str] = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        name = printable(path.relative_to(folder).as_posix())
        try:
            header = read_header(path)
        except NotAnImage as error:
            selection.passed_over[name] = str(error)
            continue
        with discreetly():
            objection = suitability.objection(header_of(header, also=suitability.values))
        if objection:
            selection.passed_over[name] = objection
        elif (original := first.setdefault(header.SOPInstanceUID, name)) != name:
            selection.passed_over[name] = f"it has the same SOP Instance UID as {original}"
        else:
            selection.cases.append(Case(name, path))
    return selection

"""One row of a label table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from demur.imaging.geometry import Box, LabelledBox
from demur.imaging.memory import InMemory
from demur.imaging.picture import Header
from demur.imaging.reading import read_header
from demur.synthetic import SYNTHETIC_MARK
from demur.system.console import printable
from demur.targets import Target

SPLITS = ("train", "val", "calibration", "test")


@dataclass(frozen=True)
class Case:
    """An image, or one side of it, with what is known about it.

    Args:
        image: the name under which results list it.
        labels: the class number of each target that is known.
        extras: raters and subgroups, by column.
        row: its row in the table, if it came from one.
        uploaded: whether it came over the network, and so may not name other files of this machine as its pixels.
        possible_patient: where the table names no patients, the title of a column that may do so, and a number for
            this row's value in it.
        in_memory: the image itself, if a program gave that. `path` is then only its name, and is never opened.
    """

    image: str
    path: Path
    labels: Mapping[str, int] = field(default_factory=dict)
    patient: str = ""
    study: str = ""
    side: str = ""
    split: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)
    row: int | None = None
    boxes: tuple[LabelledBox, ...] = ()
    uploaded: bool = False
    possible_patient: tuple[str, int] | None = None
    in_memory: InMemory | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "image", printable(self.image))

    def boxes_of(self, target: Target) -> list[Box]:
        return [mark.box for mark in self.boxes if target.is_shown_by(mark.label)]

    @property
    def source(self) -> Path | InMemory:
        """What to read its picture from."""
        return self.in_memory or self.path

    @property
    def place(self) -> str:
        """Where to look for it, in a message."""
        return f"row {self.row} ({self.image})" if self.row else self.image

    @property
    def person(self) -> str:
        """Who it is of: the patient, or else the study, or else someone of whom there is only this image."""
        return self.patient or self.study or self.image


def with_header(case: Case, header: Header) -> Case:
    """The case, with its file's header saying who it is of where the table does not."""
    return replace(case, patient=case.patient or header.patient, study=case.study or header.study)


def person_of(case: Case) -> str:
    """`Case.person`, with a look at the file's header if the table names no patient."""
    return (case if case.patient else with_header(case, read_header(case.path))).person


def any_synthetic(cases: Iterable[Case]) -> bool:
    return any((folder / SYNTHETIC_MARK).is_file() for folder in {case.path.parent for case in cases})


def by_file(cases: Sequence[Case]) -> list[list[Case]]:
    """The rows of each file, in the order in which the files first appear."""
    files: dict[Path | InMemory, list[Case]] = {}
    for case in cases:
        files.setdefault(case.source, []).append(case)
    return list(files.values())

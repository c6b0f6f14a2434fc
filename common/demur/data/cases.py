"""One row of a label table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from demur.console import printable
from demur.imaging.geometry import Box
from demur.imaging.reading import identify
from demur.targets import Target

SPLITS = ("train", "val", "calibration", "test")
DRAWN_MARK = "DRAWN.txt"
"""A file of this name lies beside images that a program drew."""


class Mark(NamedTuple):
    """A box that somebody drew."""

    label: str
    box: Box


@dataclass(frozen=True)
class Case:
    """An image, or one side of it, with what is known about it.

    Args:
        image: the name under which results list it.
        labels: the class number of each target that is known.
        extras: raters and subgroups, by column.
        row: its row in the table, if it came from one.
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
    boxes: tuple[Mark, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "image", printable(self.image))

    def boxes_of(self, target: Target) -> list[Box]:
        return [mark.box for mark in self.boxes if target.is_shown_by(mark.label)]

    @property
    def place(self) -> str:
        """Where to look for it, in a message."""
        return f"row {self.row} ({self.image})" if self.row else self.image

    @property
    def person(self) -> str:
        """Who it is of: the patient, or else the study, or else someone of whom there is only this image."""
        return self.patient or self.study or self.image


def with_header(case: Case, patient: str, study: str) -> Case:
    """The case, with its file's header saying who it is of where the table does not."""
    return replace(case, patient=case.patient or patient, study=case.study or study)


def person_of(case: Case) -> str:
    """`Case.person`, with a look at the file's header if the table names no patient."""
    return (case if case.patient else with_header(case, *identify(case.path))).person


def any_drawn(cases: Iterable[Case]) -> bool:
    return any((folder / DRAWN_MARK).is_file() for folder in {case.path.parent for case in cases})

"""One row of a label table, and which region of its picture it speaks of."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from demur.anatomy.regions import Region
from demur.imaging.geometry import Box, LabelledBox
from demur.imaging.memory import InMemory
from demur.imaging.picture import Header
from demur.imaging.reading import read_header
from demur.synthetic import SYNTHETIC_MARK
from demur.system.console import printable, warn
from demur.targets import Target

SPLITS = ("train", "val", "calibration", "test")
SWAPPED = "sides_swapped"
"""A column that is 1 for a film of two joints whose sides are the other way round than their places suggest."""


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
        both_sides: whether the table says that its labels hold for the left and the right alike.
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
    both_sides: bool = False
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


def unpadded(person: str) -> str:
    """A patient's number as a spreadsheet leaves it, without its leading zeros. The two may well be one person."""
    return re.sub(r"(^|/)0+(?=\d+$)", r"\1", person)


def any_synthetic(cases: Iterable[Case]) -> bool:
    return any((folder / SYNTHETIC_MARK).is_file() for folder in {case.path.parent for case in cases})


def by_file(cases: Sequence[Case]) -> list[list[Case]]:
    """The rows of each file, in the order in which the files first appear."""
    files: dict[Path | InMemory, list[Case]] = {}
    for case in cases:
        files.setdefault(case.source, []).append(case)
    return list(files.values())


def match_cases(cases: Sequence[Case], regions: Sequence[Region], header_side: str = "") -> list[tuple[Case, Region]]:
    """For each region of one picture, the table row that speaks of it, with the side filled in.

    A row with a side belongs to that side's region. One with none labels several regions only if it says that it
    is for both, since a film's one grade is usually its worse knee's. A region that no row speaks of gets no labels,
    rather than its neighbour's. Where sides cannot be matched, each row is doubted, so that it is referred and still
    counted.
    """
    if any(case.extras.get(SWAPPED) == "1" for case in cases):
        other = {"L": "R", "R": "L"}
        regions = [replace(r, side=other[r.side], side_assumed=False) if r.side_assumed else r for r in regions]
    by_side = {case.side: case for case in cases}
    sideless, unclaimed = by_side.get(""), [r for r in regions if not r.side or r.side not in by_side]
    if sideless and sideless.labels and not sideless.both_sides and len(unclaimed) > 1:
        warn(
            f"{sideless.place} has one label but shows {len(regions)} joints, so the label is not used; give a row for "
            'each side, or the side "both"'
        )
        by_side[""] = _unlabelled(sideless)
    if any(region.side for region in regions):
        unlisted = _unlabelled(cases[0])
        return [(replace(by_side.get(r.side, by_side.get("", unlisted)), side=r.side), r) for r in regions]
    if len(by_side) == len(regions) == 1:
        return [(replace(cases[0], side=cases[0].side or header_side), regions[0])]
    if set(by_side) == {""}:
        return [(by_side[""], region) for region in regions]
    doubt = regions[0].doubt or "the table lists both sides, but only one was found"
    return [(case, replace(regions[0], doubt=doubt)) for case in by_side.values()]


def _unlabelled(case: Case) -> Case:
    return replace(case, labels={}, extras={name: cell for name, cell in case.extras.items() if "_rater" not in name})

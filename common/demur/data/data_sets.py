"""One data set or several as the data of one run. With several, each is a site."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np

from demur.data.audit import Audit, audit, summarise_image
from demur.data.cases import Case, with_header
from demur.data.sources import load_labelled
from demur.data.splits import draw_splits
from demur.imaging.picture import ImageSummary
from demur.imaging.reading import read_header
from demur.system.console import count, warn
from demur.system.errors import DemurError
from demur.targets import Target

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class DataSets:
    """The labelled cases of each data set, by its path. No two sets share a patient, a study or an image's name."""

    sets: Mapping[str, Sequence[Case]]

    @classmethod
    def load(cls, source: Source, targets: Sequence[Target]) -> "DataSets":
        """A target that a set has no labels for is unknown in it."""
        paths = [Path(source)] if isinstance(source, str | os.PathLike) else [Path(path) for path in source]
        if len(paths) == 1:
            return cls({str(paths[0]): load_labelled(paths[0], targets)})
        loaded = {path: load_labelled(path, targets) for path in paths}
        names = set_names(paths)
        _warn_of_shared_patients(loaded)
        return cls({str(path): [_of_set(case, names[path]) for case in cases] for path, cases in loaded.items()})

    def __str__(self) -> str:
        return " with ".join(self.sets)

    @property
    def cases(self) -> list[Case]:
        return [case for cases in self.sets.values() for case in cases]

    def has_two_classes(self, target: Target) -> bool:
        return len({case.labels[target.name] for case in self.cases if target.name in case.labels}) > 1

    def only(self, targets: Sequence[Target]) -> "DataSets":
        """The cases as they would have been loaded for these of their targets."""
        names, boxed = {target.name for target in targets}, any(target.boxes for target in targets)

        def narrowed(case: Case) -> Case:
            labels = {name: label for name, label in case.labels.items() if name in names}
            return replace(case, labels=labels, boxes=case.boxes if boxed else ())

        return DataSets({path: [narrowed(case) for case in cases] for path, cases in self.sets.items()})

    def split_each(
        self, cases: Sequence[Case], groups: np.ndarray, shares: Mapping[str, float], seed: int
    ) -> list[Case]:
        """Draw the splits that each set lacks from that set, so that every site is in every split.

        Args:
            cases: those of the sets that passed the audit.
            groups: a number for each of them, shared by those that must not be parted.
        """
        drawn = list(cases)
        for members in self.sets.values():
            images = {case.image for case in members}
            if rows := [row for row, case in enumerate(cases) if case.image in images]:
                for row, case in zip(
                    rows, draw_splits([cases[r] for r in rows], groups[rows], shares, seed), strict=True
                ):
                    drawn[row] = case
        # A picture that two sets have was drawn twice. A split that a table gave it counts, and else the first drawn.
        splits = {group: case.split for group, case in zip(groups[::-1], drawn[::-1], strict=True)}
        splits |= {
            group: case.split for group, case in zip(groups, cases, strict=True) if case.split not in ("", "train")
        }
        return [replace(case, split=splits[group]) for group, case in zip(groups, drawn, strict=True)]


def audit_and_split(
    data: DataSets,
    targets: Sequence[Target],
    shares: Mapping[str, float],
    seed: int,
    summarise: Callable[[Path], ImageSummary] = summarise_image,
) -> Audit:
    """The `audit` of all the sets together, since they may share pictures, with the splits drawn within each."""
    if len(data.sets) == 1:
        return audit(data.cases, targets, shares, seed, summarise)
    summarise = functools.cache(summarise)
    as_given = audit(data.cases, targets, None, seed, summarise)
    as_split = audit(data.split_each(as_given.cases, as_given.groups, shares, seed), targets, None, seed, summarise)
    return replace(as_split, faults=[*(fault for fault in as_given.faults if fault.cases), *as_split.faults])


def set_names(paths: Sequence[Path]) -> dict[Path, str]:
    """The name of each set's folder or table, with as many folders above it as it takes to tell the sets apart."""
    places = [path.resolve() for path in paths]
    places = [
        place if place.is_dir() else place.parent if place.stem.lower() == "labels" else place.with_suffix("")
        for place in places
    ]
    for (first, one), (second, other) in combinations(zip(paths, places, strict=True), 2):
        if one == other:
            raise DemurError(f"{first} and {second} name one data set; give each once, or rename one of them")
    depth = 1
    while len({place.parts[-depth:] for place in places}) < len(places):
        depth += 1
    return {path: "/".join(place.parts[-depth:]) for path, place in zip(paths, places, strict=True)}


def _of_set(case: Case, name: str) -> Case:
    """Every hospital has a patient 1, in its tables and in its headers, so each identifier gets the set's name."""
    case = case if case.patient else with_header(case, read_header(case.path))
    return replace(
        case,
        image=f"{name}/{case.image}",
        patient=case.patient and f"{name}/{case.patient}",
        study=case.study and f"{name}/{case.study}",
        extras={**case.extras, "site": case.extras.get("site") or name},
    )


def _warn_of_shared_patients(loaded: Mapping[Path, Sequence[Case]]) -> None:
    patients = {
        path: {(case.extras["site"], case.patient) for case in cases if case.patient and case.extras.get("site")}
        for path, cases in loaded.items()
    }
    for one, other in combinations(patients, 2):
        if shared := patients[one] & patients[other]:
            warn(
                f"{one} and {other} share {count(len(shared), 'patient number')} at one site, but those of different "
                "data sets count as different people; if they are the same people, join the two tables"
            )

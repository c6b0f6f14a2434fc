"""Check a data set before anything is trained on it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.data.cases import SPLITS, Case, unpadded, with_header
from demur.data.seen import Pairs, find_mirrored_copies, find_unmirrored_copies
from demur.data.splits import draw_splits, group_cases
from demur.imaging import UnreadableImage, read_image
from demur.imaging.picture import ImageSummary
from demur.system.console import count, track, warn
from demur.system.errors import DemurError
from demur.system.machine import prefetch
from demur.targets import Target


@dataclass(frozen=True)
class Fault:
    """Something wrong with a data set.

    Args:
        cases: the rows to leave out to be rid of it. A fault with none does not stop training.
    """

    message: str
    cases: tuple[Case, ...] = ()


@dataclass(frozen=True)
class Audit:
    """The faults, and the cases that they leave usable: with their splits, and what their headers add.

    Args:
        groups: for each case, a number that it shares with its patient's other cases and with its near-duplicates.
    """

    cases: list[Case]
    groups: np.ndarray
    faults: list[Fault]

    @property
    def sizes(self) -> str:
        return "Usable images: " + ", ".join(f"{sum(c.split == name for c in self.cases):,} {name}" for name in SPLITS)


def summarise_image(path: Path) -> ImageSummary:
    return ImageSummary.of(read_image(path))


def summarise_images(
    paths: Sequence[Path], summarise: Callable[[Path], ImageSummary]
) -> dict[Path, ImageSummary | str]:
    """For each file, in threads, a summary or why it cannot be read."""

    def attempt(path: Path) -> ImageSummary | str:
        try:
            return summarise(path)
        except UnreadableImage as error:
            return str(error)

    files = list(dict.fromkeys(paths))
    random.Random().shuffle(files)  # processes that fill one cache then find much of each other's work done
    return dict(zip(files, track(prefetch(attempt, files), "Checking images", len(files)), strict=True))


def audit(
    cases: Sequence[Case],
    targets: Sequence[Target],
    shares: Mapping[str, float] | None,
    seed: int,
    summarise: Callable[[Path], ImageSummary] = summarise_image,
) -> Audit:
    """Read every image, draw the missing splits if there are `shares` for them, and list all that is wrong."""
    faults, readable, signatures = [], [], []
    summaries = summarise_images([case.path for case in cases], summarise)
    for case in cases:
        if isinstance(seen := summaries[case.path], str):
            faults.append(Fault(f"{case.place}: {seen.removeprefix(f'{case.path.name}: ')}", (case,)))
            continue
        signatures.append(seen.signature)
        readable.append(with_header(case, seen.header))
        faults += _box_faults(readable[-1], seen.stored_size, targets)
    if not readable:
        return Audit([], np.empty(0, int), faults)

    copies, mirrored = find_unmirrored_copies(np.stack(signatures)), find_mirrored_copies(np.stack(signatures))
    if 0 < len(nameless := [case for case in readable if not case.patient]) < len(readable):
        first = nameless[0].place
        faults.append(Fault(f"{count(len(nameless), 'row')} with no patient may leak between splits, first {first}"))
    faults += _patient_leaks([case for case in readable if not case.possible_patient])
    faults += _presumed_patient_faults([case for case in readable if case.possible_patient])
    faults += _near_duplicate_faults(readable, copies)
    faults += _mirrored_copy_faults(readable, mirrored, copies)
    faulty = {id(case) for fault in faults for case in fault.cases}
    groups = group_cases(readable, [*copies, *mirrored])
    drawn = readable
    if shares is not None:
        # Any change of the groups changes the whole draw, so mirrored copies change it only if it would part them.
        drawn = draw_splits(readable, group_cases(readable, copies), shares, seed)
        if any(drawn[one].split != drawn[other].split for one, other in mirrored):
            drawn = draw_splits(readable, groups, shares, seed)
    sound = [index for index, case in enumerate(readable) if id(case) not in faulty]
    usable = [drawn[index] for index in sound]
    return Audit(usable, groups[sound], [*faults, *_absent_classes(usable, targets)])


def require_sound(result: Audit, source: object, skip_faulty: bool) -> None:
    """Show the faults, and stop if any of them would spoil training, unless its rows are to be left out."""
    for fault in result.faults:
        warn(fault.message)
    if (blocking := sum(bool(fault.cases) for fault in result.faults)) and not skip_faulty:
        raise DemurError(
            f"{source} has {count(blocking, 'fault')}, listed above; mend the table, or set skip_faulty to true to "
            "leave those rows out"
        )


def _box_faults(case: Case, size: Sequence[int], targets: Sequence[Target]) -> Iterator[Fault]:
    slack = 1 + max(size) / 100  # a hand that draws up to the edge goes a little beyond it
    for label, box in case.boxes:
        if min(box.x1, box.y1) < -slack or box.x2 > size[1] + slack or box.y2 > size[0] + slack:
            corners = ", ".join(f"{edge:g}" for edge in box)
            yield Fault(
                f"{case.place}: the {label} box ({corners}) lies outside the image of {size[1]} x {size[0]}; give "
                "boxes in the file's own pixels",
                (case,),
            )
    for target in targets:
        if case.labels.get(target.name) == 0 and case.boxes_of(target):
            yield Fault(f"{case.place}: {target.name} is 0, but it has a box of that; mend one of them", (case,))


def _patient_leaks(cases: Sequence[Case]) -> Iterator[Fault]:
    for same in _in_two_splits(cases):
        if len({case.person for case in same}) == 1:
            yield Fault(f"one patient is in two splits: {_splits_of(same)}; give them one split", tuple(same))
        else:
            yield Fault(
                f"patient numbers that differ only by leading zeros, which spreadsheets drop, are in two splits: "
                f"{_splits_of(same)}; give them one split, or if they are different people, different numbers",
                tuple(same),
            )


def _presumed_patient_faults(cases: Sequence[Case]) -> Iterator[Fault]:
    """For cases whose table has no patient column, but one that may be."""
    columns = " or ".join(sorted({case.possible_patient[0] for case in cases if case.possible_patient}))
    finding = f"there is no patient column, but {columns} may be one"
    way_out = 'call it "patient" if it is the patient, and remove it if not'
    if leaks := _in_two_splits(cases):
        patients = count(len({case.person for case in cases}), "patient")
        yield Fault(
            f"{finding}, and by it {len(leaks):,} of {patients} are in two splits, first {_splits_of(leaks[0])}; "
            f"{way_out}",
            tuple(case for same in leaks for case in same),
        )
    elif cases:
        yield Fault(f"{finding}, so rows that share its value are kept in one split; {way_out}")


def _in_two_splits(cases: Sequence[Case]) -> list[list[Case]]:
    """The rows of each patient who is in more than one split."""
    by_person = defaultdict(list)
    for case in cases:
        if case.split:
            by_person[unpadded(case.person)].append(case)
    return [same for same in by_person.values() if len({case.split for case in same}) > 1]


def _splits_of(cases: Sequence[Case]) -> str:
    return ", ".join(f"{case.place} in {case.split}" for case in cases)


def _near_duplicate_faults(cases: Sequence[Case], near_duplicates: Pairs) -> Iterator[Fault]:
    copies = defaultdict(list)
    for earlier, later in near_duplicates:
        copies[earlier].append(cases[later])
    for earlier, later_cases in copies.items():
        same = [cases[earlier], *later_cases]
        places = " and ".join(case.place for case in same)
        splits = list(dict.fromkeys(case.split for case in same if case.split))
        if len(splits) > 1 and len({case.person for case in same}) > 1:
            yield Fault(f"{places} are the same picture, in {' and '.join(splits)}; keep one", tuple(same))
        # The two knees on one film may well differ.
        labels = defaultdict(set)
        for case in same:
            for name, label in case.labels.items():
                labels[name, case.side].add(label)
        if any(len(values) > 1 for values in labels.values()):
            yield Fault(f"{places} are the same picture, with different labels; keep one", tuple(same))


def _mirrored_copy_faults(cases: Sequence[Case], mirrored: Pairs, copies: Pairs) -> Iterator[Fault]:
    rows_of = defaultdict(list)
    for case in cases:
        rows_of[case.path].append(case)
    reported = {(cases[earlier].path, cases[later].path) for earlier, later in copies}
    for earlier, later in mirrored:
        one, other = cases[earlier], cases[later]
        if one.path == other.path or (one.path, other.path) in reported:  # a symmetrical picture is its own mirror
            continue
        reported.add((one.path, other.path))
        pair = f"{one.place} and {other.place} are the same picture, mirrored"
        if one.split and other.split and one.split != other.split and one.person != other.person:
            rows = (*rows_of[one.path], *rows_of[other.path])
            yield Fault(f"{pair}, in {one.split} and {other.split}; keep one", rows)
        # Mirroring exchanges the sides, so the labels are compared without them.
        first, second = ({label for row in rows_of[case.path] for label in row.labels.items()} for case in (one, other))
        shared = {name for name, _ in first} & {name for name, _ in second}
        if shared - {name for name, _ in first & second}:
            yield Fault(f"{pair}, with different labels; keep one")


def _absent_classes(cases: Sequence[Case], targets: Sequence[Target]) -> Iterator[Fault]:
    for target in targets:
        if not any(target.name in case.labels for case in cases):
            continue
        for split in SPLITS:
            labels = [case.labels.get(target.name) for case in cases if case.split == split]
            if labels and (absent := [str(k) for k in range(target.classes) if k not in labels]):
                yield Fault(
                    f"the {split} split ({count(len(labels), 'row')}) has no {target.name} {' or '.join(absent)}; "
                    "add such cases, or expect nothing to be learnt or measured about them there"
                )

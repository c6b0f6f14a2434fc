"""Splits and folds by patient, stratified and seeded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from demur.data.cases import SPLITS, Case, unpadded
from demur.data.formats.boxes import box_table
from demur.system.errors import DemurError
from demur.system.files import write_table
from demur.targets import UNKNOWN


def group_cases(cases: Sequence[Case], near_duplicates: Iterable[tuple[int, int]] = ()) -> np.ndarray:
    """A number for each case, shared by those that must not be parted: one patient, one file, or twin pictures."""
    links = list(near_duplicates)
    first: dict[object, int] = {}
    for index, case in enumerate(cases):
        links += [(index, first.setdefault(key, index)) for key in (unpadded(case.person), case.path)]
    graph = scipy.sparse.coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(len(cases), len(cases)))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def deal(strata: Mapping[int, object], shares: Mapping[str, float], seed: int) -> dict[int, str]:
    """Give each group to a part, so that every stratum is divided as nearly by `shares` as whole numbers allow."""
    groups = np.random.default_rng(seed).permutation(sorted(strata)).tolist()
    groups.sort(key=lambda group: str(strata[group]))
    owed = dict.fromkeys(shares, 0.0)
    parts = {}
    for group in groups:
        for part, share in shares.items():
            owed[part] += share / sum(shares.values())
        parts[group] = max(owed, key=owed.__getitem__)
        owed[parts[group]] -= 1
    return parts


def worst_labels(cases: Sequence[Case], groups: np.ndarray) -> dict[int, object]:
    """The stratum of each group: its highest label for each target."""
    names = sorted({name for case in cases for name in case.labels})
    worst: dict[int, list[int]] = defaultdict(lambda: [UNKNOWN] * len(names))
    for case, group in zip(cases, groups.tolist(), strict=True):
        worst[group] = [max(old, case.labels.get(name, UNKNOWN)) for old, name in zip(worst[group], names, strict=True)]
    return dict(worst)


def draw_splits(cases: Sequence[Case], groups: np.ndarray, shares: Mapping[str, float], seed: int) -> list[Case]:
    """Fill in what the table leaves open. A split that it lacks is drawn from its training patients.

    A test split is drawn only for a table that has no splits at all. A row with no split follows its patient's
    other rows, or else trains.
    """
    if set(shares) != set(SPLITS[1:]) or min(shares.values()) < 0 or sum(shares.values()) >= 1:
        raise DemurError(f"split_shares is {shares}, but needs val, calibration and test, adding up to less than 1")
    given = {group: case.split for case, group in zip(cases, groups.tolist(), strict=True) if case.split}
    present = set(given.values())
    wanted = {name: share for name, share in shares.items() if name not in present and not (present and name == "test")}
    held_out = {group for case, group in zip(cases, groups.tolist(), strict=True) if case.split not in ("", "train")}
    pool = {group: labels for group, labels in worst_labels(cases, groups).items() if group not in held_out}
    parts = given | deal(pool, {"train": 1 - sum(wanted.values()), **wanted}, seed)
    return [
        replace(case, split=parts[group]) if group in pool or not case.split else case
        for case, group in zip(cases, groups.tolist(), strict=True)
    ]


def calibration_from_test(cases: Sequence[Case], groups: np.ndarray, share: float, seed: int) -> list[Case]:
    """Move a stratified `share` of the test patients to the calibration split, where they enter no metric."""
    if not 0 < share < 1:
        raise DemurError(f"calibrate_on_test is {share}, but must be from 0 to below 1")
    tested = {group for case, group in zip(cases, groups.tolist(), strict=True) if case.split == "test"}
    strata = {group: labels for group, labels in worst_labels(cases, groups).items() if group in tested}
    parts = deal(strata, {"test": 1 - share, "calibration": share}, seed)
    return [replace(c, split=parts.get(group, c.split)) for c, group in zip(cases, groups.tolist(), strict=True)]


def write_label_table(cases: Sequence[Case], path: Path) -> None:
    """Write cases as a label table that can be given as DATA from anywhere."""
    cases = [replace(case, image=case.path.resolve().as_posix()) for case in cases]
    boxes = path.with_suffix(".boxes.csv")
    if any(case.boxes for case in cases):
        write_table(boxes, box_table(cases))
    else:
        boxes.unlink(missing_ok=True)
    rows = [
        {"image": case.image, **{name: str(label) for name, label in case.labels.items()}}
        | {"patient": case.patient, "study": case.study}
        | {"side": case.side or "both" * case.both_sides, "split": case.split}
        | {name: value for name, value in case.extras.items() if name not in case.labels}
        for case in cases
    ]
    write_table(path, pd.DataFrame(rows))

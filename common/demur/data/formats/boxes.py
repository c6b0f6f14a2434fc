"""Boxes as labels: `boxes.csv`, and what boxes say about their image."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.cases import Case, LabelledBox
from demur.data.formats.columns import IMAGE_NAMES, find_columns
from demur.data.formats.image_names import ImageNames
from demur.data.formats.label_table import FaultyRows
from demur.data.formats.spreadsheet import read_sheet, tidy_name
from demur.imaging.geometry import Box
from demur.system.console import count, say
from demur.targets import Target

COLUMNS = ["image", "label", "x1", "y1", "x2", "y2"]


def boxes_file(table: Path) -> Path:
    """`boxes.csv` beside a label table; but `NAME.boxes.csv` if there is one, so that tables can share a folder."""
    own = table.with_suffix(".boxes.csv")
    return own if own.is_file() else table.with_name("boxes.csv")


def box_around(label: str, xs: Iterable[float], ys: Iterable[float]) -> LabelledBox:
    """The box around some points, which may come in any order. Raises ValueError if they enclose nothing."""
    across, down = np.array(list(xs), float), np.array(list(ys), float)
    box = Box(float(across.min()), float(down.min()), float(across.max()), float(down.max()))
    if not (np.isfinite(box).all() and box.area > 0 and tidy_name(label)):
        raise ValueError("a box needs a label, a width and a height")
    return LabelledBox(tidy_name(label), box)


def with_boxes(cases: Sequence[Case], path: Path, targets: Sequence[Target]) -> list[Case]:
    """The cases, with the boxes that the table at `path` gives them. It may list other images too."""
    wanted = set(COLUMNS[1:])
    sheet = read_sheet(path, lambda names: wanted <= set(names) and bool(IMAGE_NAMES & set(names)), ", ".join(COLUMNS))
    if {"instance", "score"} <= set(sheet.header):
        say(f"Left out {path}: its boxes have scores, so they are a model's results and not labels")
        return list(cases)
    columns = find_columns(sheet, path, dict.fromkeys(COLUMNS[1:], ()))
    boxes, faults = defaultdict(list), []
    listed, files = {case.path for case in cases}, ImageNames(path.parent)
    for number, row in sheet.rows.items():
        name, label, *corners = (row[columns[column]] for column in COLUMNS)
        image = files.path_of(name)
        try:
            x1, y1, x2, y2 = (float(cell.replace(",", ".")) for cell in corners)
            boxes[image].append(box_around(label, (x1, x2), (y1, y2)))
        except ValueError:
            faults.append(f"row {number}: it needs a label, and four numbers that enclose some pixels")
        if image not in listed and not image.is_file():
            faults.append(f"row {number}: {name} is not in the label table; name each image as that does")
    boxed = [replace(case, boxes=tuple(boxes.get(case.path, ()))) for case in cases]
    if faults:
        raise FaultyRows(path, faults, boxed)
    return labelled_by_boxes(boxed, targets)


def labelled_by_boxes(cases: Sequence[Case], targets: Sequence[Target], known: Collection[str] = ()) -> list[Case]:
    """For a target that no case has a label of, an image is 1 if it has a box of it and 0 if it has none.

    That holds only for findings that some box names, or that are `known` to have been looked for.
    """
    names = {*known, *(box.label for case in cases for box in case.boxes)}
    if unlearnt := sorted(name for name in names if not any(target.is_shown_by(name) for target in targets)):
        say(f"Left out {count(len(unlearnt), 'kind')} of box that this bundle does not learn: {', '.join(unlearnt)}")
    derived = [
        target
        for target in targets
        if any(map(target.is_shown_by, names)) and not any(target.name in case.labels for case in cases)
    ]
    return [
        replace(case, labels={**case.labels, **{t.name: int(bool(case.boxes_of(t))) for t in derived}})
        for case in cases
    ]


def box_table(cases: Iterable[Case]) -> pd.DataFrame:
    rows = {(case.image, box.label, *box.box): None for case in cases for box in case.boxes}
    return pd.DataFrame(list(rows), columns=COLUMNS)

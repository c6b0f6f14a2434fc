"""Saved labels as Demur's label table."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from demur.apps.label.labels import LabelStore
from demur.apps.label.studies import Studies
from demur.data.cases import Case, LabelledBox
from demur.data.splits import write_label_table
from demur.imaging.geometry import Box
from demur.system.files import write_table

TABLES = ("labels.csv", "labels.boxes.csv", "ungradable.csv")


def labelled_cases(studies: Studies, store: LabelStore) -> list[Case]:
    """A case for each side that has an answer.

    A patient who was only ever labelled blind is held out: every third for `val`, the others for `calibration`.
    Everyone else may have been picked for being doubtful, or labelled under the model's influence, and trains.
    """
    entries = [entry for image in studies.images if (entry := store.entries.get(image))]
    influenced = {studies.lot(entry.image) for entry in entries if entry.suggested_by is not None}
    splits: dict[float, str] = dict.fromkeys(influenced, "train")
    cases = []
    for entry in entries:
        assert entry.label is not None
        rows, lot = studies.rows(entry.image), studies.lot(entry.image)
        boxes = tuple(LabelledBox(box.label, Box(box.x1, box.y1, box.x2, box.y2)) for box in entry.label.boxes)
        for part in entry.label.sides:
            if part.labels:
                split = splits.setdefault(lot, "val" if (len(splits) - len(influenced)) % 3 == 1 else "calibration")
                row = next((row for row in rows if row.side == part.side), rows[0])
                extras = {**row.extras, "annotator": entry.label.annotator}
                cases.append(replace(row, labels=part.labels, side=part.side, split=split, boxes=boxes, extras=extras))
    return cases


def write_tables(studies: Studies, store: LabelStore, folder: Path) -> None:
    """Bring the `TABLES` in `folder` up to date. One with no rows does not exist."""
    cases = labelled_cases(studies, store)
    ungradable = [
        {"image": image, "side": part.side, "annotator": entry.label.annotator}
        for image, entry in store.entries.items()
        if entry.label
        for part in entry.label.sides
        if part.ungradable
    ]
    if cases:
        write_label_table(cases, folder / TABLES[0])
    if ungradable:
        write_table(folder / TABLES[2], pd.DataFrame(ungradable))
    for name, rows in zip(TABLES, (cases, cases, ungradable), strict=True):
        if not rows:
            (folder / name).unlink(missing_ok=True)

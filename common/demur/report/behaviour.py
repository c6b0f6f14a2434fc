"""Where the model fails, and how it bears worse pictures."""

import io
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from PIL import Image

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import mean_of, rates
from demur.report.parts import Photo, Section, Table, whiskers

Overlay = Callable[[str], bytes | None]
"""From an image's name to a PNG of it with the model's attention."""
Robustness = Mapping[str, Mapping[float, pd.DataFrame]]
"""A results table for each kind and strength of change."""

_WORST_CASES = 8


def worst_cases(labelled: LabelledRows, overlay: Overlay | None) -> Section | None:
    truth = labelled.probabilities[np.arange(len(labelled)), labelled.labels]
    alone = labelled.wrong & (True if labelled.accepted is None else labelled.accepted)
    order = np.lexsort((truth, ~alone))
    worst = order[(labelled.prediction != labelled.labels)[order]][:_WORST_CASES]
    if not len(worst):
        return None
    section = Section("Worst cases", "Errors that no reader would have seen come first. Some may be wrong labels.")
    rows = []
    for index in worst:
        row = labelled.rows.iloc[index]
        cells = (labelled.labels[index], labelled.prediction[index], f"{truth[index]:.3f}", row.get("status", ""))
        rows.append((row.image, *map(str, cells)))
        if overlay and (png := overlay(row.image)):
            caption = f"{row.image}: labelled {labelled.labels[index]}, predicted {labelled.prediction[index]}"
            section.photos.append(Photo(png, Image.open(io.BytesIO(png)).width, caption))
    section.tables.append(Table(("Image", "Label", "Prediction", "Probability of the label", "Status"), rows))
    return section


def robustness(labelled: LabelledRows, study: Robustness) -> Section:
    section = Section("Rotation, noise and blur")
    caption = (
        "Up to 200 of the cases, read again after each change, which grows to the right. Where accuracy falls, "
        "uncertainty should rise and fewer should be accepted, so that the error among the accepted stays low."
    )
    with section.figure("robustness", caption, (9.5, 5)) as figure:
        panels = figure.subplots(2, len(study), sharey="row", sharex="col", squeeze=False)
        for (top, bottom), (change, tables) in zip(panels.T, study.items(), strict=True):
            parts = [LabelledRows.of(table, labelled.target, labelled.promises) for table in tables.values()]
            measured = [rates(part) for part in parts]
            for key, label in (
                ("accuracy", "accuracy"),
                ("accepted_share", "accepted"),
                ("accepted_error", "wrong among the accepted"),
            ):
                whiskers(top, list(tables), [metrics[key] for metrics in measured], label)
            whiskers(bottom, list(tables), [mean_of(part, part.uncertainty) for part in parts])
            bottom.set(xlabel=change)
        panels[0, 0].set(ylabel="Share", ylim=(-0.03, 1.03))
        panels[1, 0].set(ylabel="Mean uncertainty", ylim=(0, None))
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return section

"""Where the model fails, how it bears worse pictures, and where its attention lies."""

import io
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from PIL import Image

from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import mean_of, rates
from demur.report.page import GREY, ORANGE, SKY, Photo, Section, Table, whiskers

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
    text = "Errors that no reader would have seen come first. Some may be wrong labels."
    section = Section("Worst cases", text, personal=True)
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


_COLOURS = {"medial": ORANGE, "lateral": SKY}  # as on the overlays


def branches(labelled: LabelledRows) -> Section | None:
    if labelled.column("attention_medial_peak") is None:
        return None
    section = Section("Attention")
    grades = np.unique(labelled.labels)

    def by_grade(part: LabelledRows, values: np.ndarray) -> list[Estimate]:
        return [mean_of(part.where(part.labels == grade), values[part.labels == grade]) for grade in grades]

    caption = (
        "How sharply each branch attends: the largest weight of a map that sums to 1. Higher means that it looks at "
        "a smaller area. The colours are those of the pictures under Worst cases."
    )
    with section.axes("attention_peak", caption, "Labelled grade", "Peak attention", xticks=grades) as axes:
        for name, colour in _COLOURS.items():
            peaks = by_grade(labelled, labelled.rows[f"attention_{name}_peak"].to_numpy())
            whiskers(axes, grades, peaks, f"{name} branch", color=colour)
        axes.set_ylim(bottom=0)

    sided = labelled.where(labelled.rows.side.isin(["L", "R"]).to_numpy()) if "side" in labelled.rows else None
    if sided is None or not len(sided):
        section.text = "No sides are known here, so these cases cannot show that the branches deserve their names."
        return section
    left_knee = (sided.rows.side == "L").to_numpy()  # whose medial half is the picture's left
    on_left = {name: sided.rows[f"attention_{name}_on_left"].to_numpy() for name in ("medial", "lateral")}
    on_medial = {name: np.where(left_knee, mass, 1 - mass) for name, mass in on_left.items()}
    section.text = (
        f"The medial branch has {mean_of(sided, on_medial['medial']):.1%} of its weight on the knee's medial half, and "
        f"the lateral branch {mean_of(sided, 1 - on_medial['lateral']):.1%} on the lateral half. The names mean "
        "nothing unless both are well above 50%."
    )
    caption = (
        "Where each branch's weight lies, by the side in the table or the header. The medial branch should be above "
        "the dotted line, and the lateral branch below it."
    )
    with section.axes("attention_side", caption, "Labelled grade", "Weight on the medial half", xticks=grades) as axes:
        for name, mass in on_medial.items():
            whiskers(axes, grades, by_grade(sided, mass), f"{name} branch", color=_COLOURS[name])
        axes.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
        axes.set_ylim(-0.03, 1.03)
    return section

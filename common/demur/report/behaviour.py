"""Where the model looks, where it fails, and how it bears worse pictures."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from demur.evaluation.bootstrap import Estimate, bootstrap
from demur.evaluation.metrics import rates
from demur.evaluation.outcomes import Outcomes
from demur.report.parts import GREY, Section, Table, whiskers

Overlay = Callable[[str], bytes | None]
"""From an image's name to a PNG of it with the model's attention."""
Robustness = Mapping[str, Mapping[float, pd.DataFrame]]
"""A results table for each kind and strength of change."""

_WORST_CASES = 8


def attention(outcomes: Outcomes) -> Section | None:
    if outcomes.column("attention_medial_peak") is None:
        return None
    section = Section("Attention")
    grades = np.unique(outcomes.labels)

    def by_grade(part: Outcomes, values: np.ndarray) -> list[Estimate]:
        return [_mean(part.where(part.labels == grade), values[part.labels == grade]) for grade in grades]

    caption = "How sharply each branch attends: the largest weight of a map that sums to 1."
    with section.axes("attention_peak", caption, "Labelled grade", "Peak attention", xticks=grades) as axes:
        for name in ("medial", "lateral"):
            whiskers(axes, grades, by_grade(outcomes, outcomes.rows[f"attention_{name}_peak"].to_numpy()), name)
        axes.set_ylim(bottom=0)

    sided = outcomes.where(outcomes.rows.side.isin(["L", "R"]).to_numpy()) if "side" in outcomes.rows else None
    if sided is None or not len(sided):
        section.text = "No sides are known here, so these cases cannot show that the branches deserve their names."
        return section
    left_knee = (sided.rows.side == "L").to_numpy()  # whose medial half is the picture's left
    on_left = {name: sided.rows[f"attention_{name}_on_left"].to_numpy() for name in ("medial", "lateral")}
    on_medial = {name: np.where(left_knee, mass, 1 - mass) for name, mass in on_left.items()}
    section.text = (
        f"The medial branch has {_mean(sided, on_medial['medial']):.1%} of its weight on the knee's medial half, and "
        f"the lateral branch {_mean(sided, 1 - on_medial['lateral']):.1%} on the lateral half. The names mean nothing "
        "unless both are well above 50%."
    )
    caption = "Where each branch's weight lies, by the side in the table or the header."
    with section.axes("attention_side", caption, "Labelled grade", "Weight on the medial half", xticks=grades) as axes:
        for name, mass in on_medial.items():
            whiskers(axes, grades, by_grade(sided, mass), f"{name} branch")
        axes.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
        axes.set_ylim(-0.03, 1.03)
    return section


def worst_cases(outcomes: Outcomes, overlay: Overlay | None) -> Section | None:
    truth = outcomes.probabilities[np.arange(len(outcomes)), outcomes.labels]
    alone = outcomes.wrong & (True if outcomes.accepted is None else outcomes.accepted)
    order = np.lexsort((truth, ~alone))
    worst = order[(outcomes.prediction != outcomes.labels)[order]][:_WORST_CASES]
    if not len(worst):
        return None
    section = Section("Worst cases", "Errors that no reader would have seen come first. Some may be wrong labels.")
    rows = []
    for index in worst:
        row = outcomes.rows.iloc[index]
        cells = (outcomes.labels[index], outcomes.prediction[index], f"{truth[index]:.3f}", row.get("status", ""))
        rows.append((row.image, *map(str, cells)))
        if overlay and (png := overlay(row.image)):
            section.photos.append((png, f"{row.image}: labelled {outcomes.labels[index]}"))
    section.tables.append(Table(("Image", "Label", "Prediction", "Probability of the label", "Status"), rows))
    return section


def robustness(outcomes: Outcomes, study: Robustness) -> Section:
    section = Section("Rotation, noise and blur")
    caption = "Up to 200 of the cases, read again after each change. Uncertainty should rise as accuracy falls."
    with section.figure("robustness", caption, (9.5, 5)) as figure:
        panels = figure.subplots(2, len(study), sharey="row", sharex="col", squeeze=False)
        for (top, bottom), (change, tables) in zip(panels.T, study.items(), strict=True):
            parts = [Outcomes.of(table, outcomes.target, outcomes.promises) for table in tables.values()]
            measured = [rates(part) for part in parts]
            for key, label in (
                ("accuracy", "accuracy"),
                ("accepted_share", "accepted"),
                ("accepted_error", "wrong among the accepted"),
            ):
                whiskers(top, list(tables), [metrics[key] for metrics in measured], label)
            whiskers(bottom, list(tables), [_mean(part, part.uncertainty) for part in parts])
            bottom.set(xlabel=change)
        panels[0, 0].set(ylabel="Share", ylim=(-0.03, 1.03))
        panels[1, 0].set(ylabel="Mean uncertainty", ylim=(0, None))
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return section


def _mean(outcomes: Outcomes, values: np.ndarray) -> Estimate:
    if not len(outcomes):
        return Estimate(np.nan, np.nan, np.nan)
    return bootstrap(lambda weights: {"mean": weights @ values / weights.sum()}, outcomes.patients, draws=200)["mean"]

"""The plots of the fundus benchmark. Each has a column for each disease."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import Ranking, reliability
from demur.evaluation.referral import by_rater_agreement, coverage_sweep, risk_sweep
from demur.report.page import STYLE, diagonal, p_text, violins, whiskers
from demur.uncertainty.calibration import TargetCalibration
from demur.uncertainty.risk import RiskCoverage, risk_at

Entry = tuple[LabelledRows, TargetCalibration]
Panel = Callable[[Axes, Mapping[str, Entry]], None]
"""Draws one disease's entries, by their label."""
_GRID = np.linspace(0.01, 1, 100)


def save_grid(path: Path, rows: Sequence[tuple[str, Panel, Mapping[str, Mapping[str, Entry]]]]) -> None:
    """Each row has a heading, a way to draw, and its entries by column."""
    across = max(len(columns) for _, _, columns in rows)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.3 * across, 2.7 * len(rows)), layout="constrained")
        for panels, (heading, draw, columns) in zip(
            figure.subplots(len(rows), across, squeeze=False), rows, strict=True
        ):
            for axes, (column, entries) in zip(panels, columns.items(), strict=True):
                draw(axes, entries)
                axes.set_title(", ".join(filter(None, (column, heading))), fontsize=9)
            if panels[0].get_legend_handles_labels()[0]:
                panels[0].legend()
        figure.savefig(path, dpi=90)


def roc(axes: Axes, entries: Mapping[str, Entry]) -> None:
    for label, (labelled, _) in entries.items():
        axes.plot(_GRID, _curves(labelled)["roc"], label=label)
    diagonal(axes)
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity")


def precision_recall(axes: Axes, entries: Mapping[str, Entry]) -> None:
    for label, (labelled, _) in entries.items():
        axes.plot(_GRID, _curves(labelled)["precision"], label=label)
    axes.set(xlabel="Recall", ylabel="Precision", ylim=(0, 1.03))


def reliable(axes: Axes, entries: Mapping[str, Entry]) -> None:
    for label, (labelled, _) in entries.items():
        cases, stated, happened = reliability(labelled).totals(np.ones(len(labelled)))
        enough = cases >= 8
        axes.plot(stated[enough] / cases[enough], happened[enough] / cases[enough], marker=".", label=label)
    diagonal(axes)
    axes.set(xlabel="Stated probability (bins of 8 or more)", ylabel="Observed frequency")


def risk_coverage(axes: Axes, entries: Mapping[str, Entry]) -> None:
    for label, (labelled, _) in entries.items():
        axes.plot(_GRID, risk_at(*RiskCoverage(labelled.uncertainty, labelled.wrong)(), _GRID), label=label)
    axes.set(xlabel="Share kept, the surest first", ylabel="Error among those kept")


def coverage(axes: Axes, entries: Mapping[str, Entry]) -> None:
    for label, (labelled, fitted) in entries.items():
        colour = None
        for kind, levels in reversed(coverage_sweep(labelled, fitted).items()):
            style = {"linestyle": ":" if colour else "-", "color": colour, "label": f"{label}, {kind}"}
            colour = axes.plot(list(levels), [level.value for level in levels.values()], **style)[0].get_color()
    diagonal(axes, 0.5)
    axes.set(xlabel="Nominal coverage", ylabel="Observed coverage")


def target_risk(axes: Axes, entries: Mapping[str, Entry]) -> None:
    ((labelled, fitted),) = entries.values()
    for shift, name in ((-0.001, "certified"), (0.001, "plain threshold")):
        own = [policy for policy in risk_sweep(labelled, fitted) if policy.name == name]
        whiskers(axes, [policy.risk + shift for policy in own], [policy.error for policy in own], name)
    diagonal(axes, 0, 0.2)
    axes.set(xlabel="Target error", ylabel="Error among the accepted")


def distributions(axes: Axes, entries: Mapping[str, Entry]) -> None:
    ((labelled, _),) = entries.values()
    score = labelled.uncertainty.clip(max=np.quantile(labelled.uncertainty, 0.99))
    violins(axes, {"right": score[~labelled.wrong], "wrong": score[labelled.wrong]})
    axes.set(ylabel="Score")


def raters(axes: Axes, entries: Mapping[str, Entry]) -> None:
    ((labelled, _),) = entries.values()
    agreed, disputed, p_value = by_rater_agreement(labelled)
    violins(axes, {"raters agree": agreed, "raters differ": disputed})
    axes.set(ylabel="Score", xlabel=f"Welch's t-test: p {p_text(p_value)}")


def _curves(labelled: LabelledRows) -> dict[str, np.ndarray]:
    return Ranking(labelled.p_ill, labelled.ill).curves(np.ones(len(labelled)), _GRID)

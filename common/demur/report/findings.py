"""Where the findings are, which is likeliest, and what whole studies come to."""

from collections.abc import Mapping

import numpy as np

from demur.evaluation.bootstrap import Estimate, bootstrap
from demur.evaluation.detection import MATCHING_IOU, Matches
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import quality_statistic, rates
from demur.report.names import metric_name, metric_text
from demur.report.parts import Section, Table, band
from demur.report.tables import by_subgroup

_FALSE_BOXES = np.geomspace(1 / 64, 4, 65)
_OF_STUDIES = ("accuracy", "kappa", "auroc", "accepted_share", "accepted_error")


def boxes(matches: Matches, patients: np.ndarray) -> tuple[Section, dict[str, Estimate]]:
    metrics = bootstrap(matches.metrics, patients)
    text = (
        f"{matches.truths.sum():,} true boxes on {np.count_nonzero(matches.truths):,} of {len(patients):,} images. A "
        f"box is right if it overlaps a true one by an IoU of {MATCHING_IOU}. Precision, recall and IoU are of the "
        f"boxes with a score of {matches.shown} or more. No promise covers the boxes."
    )
    section = Section("Boxes", text, tables=[_table(metrics)])
    curve = bootstrap(lambda weights: {"froc": matches.froc(weights, _FALSE_BOXES)}, patients)["froc"]
    caption = (
        "FROC curve, with the normal images included. Choose how many false boxes a reader will bear, and read off "
        "the share of true ones that is found. Higher is better."
    )
    labels = "False boxes for each image", "Share of true boxes found"
    with section.axes("froc", caption, *labels, xscale="log", ylim=(0, 1.03)) as axes:
        band(axes, _FALSE_BOXES, curve)
        ticks = [0.02, 0.05, 0.1, 0.25, 0.5, 1, 2, 4]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    return section, metrics


def likeliest(metrics: dict[str, Estimate]) -> tuple[Section, dict[str, Estimate]]:
    text = (
        "Every labelled image has exactly one finding, so here each gets only its likeliest. The accuracy is over all "
        "the findings, and the other figures are this one's. No promise covers that choice."
    )
    return Section("One finding an image", text, tables=[_table(metrics)]), metrics


def studies(labelled: LabelledRows) -> tuple[Section, dict[str, Estimate]]:
    """`labelled` has a row for each study."""
    measured = bootstrap(quality_statistic(labelled), labelled.patients) | rates(labelled)
    metrics = {f"study_{key}": measured[key] for key in _OF_STUDIES if key in measured}
    text = (
        f"{len(labelled):,} studies, each with the mean probability of its views. One is accepted if all its views "
        "are, with the same answer. No promise covers these answers."
    )
    parts = by_subgroup(labelled)
    return Section("Views taken together", text, tables=[_table(metrics), *(parts.tables if parts else [])]), metrics


def _table(metrics: Mapping[str, Estimate]) -> Table:
    rows = [(metric_name(key), metric_text(key, estimate)) for key, estimate in metrics.items()]
    return Table(("Metric", "Value (95% interval)"), rows)

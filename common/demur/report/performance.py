"""How good the answers and the boxes are, and what they are worth."""

from collections.abc import Mapping

import numpy as np

from demur.evaluation.detection import MATCHING_IOU, Matches
from demur.evaluation.intervals import Estimate, bootstrap, share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import CALIBRATION_BINS, Ranking, confusion_matrix, quality_statistic, rates, reliability
from demur.evaluation.referral import Costs, cost_curve, decision_curve
from demur.report.names import metric_name, metric_text
from demur.report.page import BLUE, GREY, VERMILION, Section, Table, band, diagonal, whiskers
from demur.report.tables import by_subgroup

_GRID = np.linspace(0, 1, 201)
_THRESHOLDS = np.linspace(0.01, 0.95, 95)


def agreement(labelled: LabelledRows, metrics: Mapping[str, Estimate]) -> Section:
    kappa = "qwk" if labelled.target.graded else "kappa"
    text = f"Accuracy {metrics['accuracy']:.1%}. {metric_name(kappa)} {metrics[kappa]}. Referred answers count too."
    section = Section("Agreement with the labels", text)
    counts, classes = confusion_matrix(labelled), range(labelled.target.classes)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    caption = "Each row is one true class, and shows where its cases went. Right answers lie on the diagonal."
    with section.axes("confusion", caption, "Predicted", "Label", xticks=classes, yticks=classes) as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        if names := labelled.target.names:
            axes.set(xticklabels=names, yticklabels=names)
        for (row, column), value in np.ndenumerate(shares):
            text = f"{value:.0%}\n{counts[row, column]:,}" if counts[row].any() else ""
            axes.text(
                column, row, text, ha="center", va="center", fontsize=8, color="white" if value > 0.55 else "black"
            )
    if labelled.target.graded:
        top, errors = labelled.target.classes - 1, labelled.prediction - labelled.labels
        steps = range(-top, top + 1)
        caption = "By how many grades the predictions miss. Bars right of 0 are graded too high, and bars left too low."
        with section.axes("grade_errors", caption, "Predicted less labelled grade", "Cases", xticks=steps) as axes:
            axes.bar_label(axes.bar(steps, np.bincount(errors + top, minlength=len(steps)), color=BLUE), fontsize=8)
    return section


def probabilities(
    labelled: LabelledRows, metrics: Mapping[str, Estimate], sites: Mapping[str, LabelledRows]
) -> Section:
    target = labelled.target
    section = Section("Probabilities" if target.ill_from is None else f"Finding {target.condition}")
    if target.graded:
        section.text = f"A grade of {target.ill_from} or more counts as {target.condition}."
    if "auroc" in metrics and np.isfinite(metrics["auroc"].value):
        ranking = Ranking(labelled.p_ill, labelled.ill)
        curves = bootstrap(lambda weights: ranking.curves(weights, _GRID), labelled.patients)
        _roc(section, curves["roc"], metrics, sites)
        caption = (
            f"Precision-recall curve, with area {metrics['auprc']}. For each share of the ill that is found, it shows "
            "how many of those flagged are ill. Higher is better, and the dotted line is chance."
        )
        with section.axes("precision_recall", caption, "Recall", "Precision", ylim=(0, 1.03)) as axes:
            band(axes, _GRID, curves["precision"])
            axes.axhline(labelled.ill.mean(), color=GREY, linestyle=":", linewidth=1)

    bins = reliability(labelled)
    line = ""
    if "calibration_slope" in metrics:
        line = f", slope {metrics['calibration_slope']} and intercept {metrics['calibration_intercept']}"
    filled = [bins.bins == index for index in np.unique(bins.bins)]
    caption = (
        f"Reliability, with calibration error {metrics['ece']}{line}. On the dotted line a stated probability is true; "
        "below it, the model overstates. Grey bars are each bin's share of the cases."
    )
    with section.axes("reliability", caption, "Stated probability", "Observed frequency") as axes:
        axes.hist(
            bins.stated,
            CALIBRATION_BINS,
            range=(0, 1),
            weights=np.full(len(labelled), 1 / len(labelled)),
            color="#dddddd",
        )
        observed = [share(bins.happened, rows, labelled.patients) for rows in filled]
        whiskers(axes, [bins.stated[rows].mean() for rows in filled], observed, color=BLUE, elinewidth=0.8)
        diagonal(axes)
    return section


def _roc(
    section: Section, pooled: Estimate, metrics: Mapping[str, Estimate], sites: Mapping[str, LabelledRows]
) -> None:
    how = "Nearer the top left corner is better, and the dotted line is chance."
    labels = "1 - specificity", "Sensitivity"
    if sites:
        with section.axes("roc", f"ROC curve within each site. {how}", *labels) as axes:
            for site, part in sites.items():
                if part.ill.any() and not part.ill.all():
                    curve = Ranking(part.p_ill, part.ill).curves(np.ones(len(part)), _GRID)["roc"]
                    axes.plot(_GRID, curve, label=site)
            diagonal(axes)
        return
    with section.axes("roc", f"ROC curve, with area {metrics['auroc']}. {how}", *labels) as axes:
        band(axes, _GRID, pooled)
        diagonal(axes)
        if "operating_sensitivity" in metrics:
            point = 1 - metrics["operating_specificity"].value, metrics["operating_sensitivity"].value
            axes.plot(*point, marker="o", linestyle="", color=VERMILION, label="operating point")


def clinical_use(labelled: LabelledRows, costs: Costs) -> Section | None:
    if labelled.target.ill_from is None or not labelled.ill.any():
        return None
    section = Section("Clinical use", "All three figures take the prevalence of these cases.")
    ranking, prevalence = Ranking(labelled.p_ill, labelled.ill), labelled.ill.mean()
    curves = bootstrap(lambda weights: decision_curve(ranking, weights, _THRESHOLDS), labelled.patients)

    caption = (
        "Decision curve. Choose the probability of disease at which you would act: the model is of use there if it "
        "lies above both other policies."
    )
    limits = (-0.15 * prevalence, 1.15 * prevalence)
    with section.axes("decision_curve", caption, "Threshold probability", "Net benefit", ylim=limits) as axes:
        band(axes, _THRESHOLDS, curves["net_benefit"], "model")
        axes.plot(_THRESHOLDS, curves["treat_all"].value, label="treat all")
        axes.axhline(0, color=GREY, linestyle=":", label="treat none")
    caption = (
        "Clinical impact: how many are flagged at each threshold, and how many of those are truly ill. The gap "
        "between the curves is the false alarms."
    )
    with section.axes("clinical_impact", caption, "Threshold probability", "Per 1,000", ylim=(0, 1000)) as axes:
        for name, label in (("flagged", "flagged"), ("flagged_ill", "flagged and ill")):
            band(axes, _THRESHOLDS, Estimate(*(1000 * part for part in vars(curves[name]).values())), label)

    referred, cost = cost_curve(labelled, costs)
    best = cost.argmin()
    caption = (
        f"Cost if an image costs {costs.model:g} to run and {costs.review:g} to review, a false alarm "
        f"{costs.false_alarm:g} and a miss {costs.miss:g}, and a reader is always right. The lowest point is the "
        "cheapest share to refer. Set your own prices with `--cost`."
    )
    with section.axes("cost", caption, "Share referred, the most uncertain first", "Cost per patient") as axes:
        axes.plot(referred, cost)
        label = f"least: {cost[best]:.1f} at {referred[best]:.0%}"
        axes.plot(referred[best], cost[best], marker="o", linestyle="", color=VERMILION, label=label)
        if labelled.accepted is not None:
            axes.axvline(1 - labelled.accepted.mean(), color=GREY, linestyle=":", label="share now referred")
        axes.set_ylim(bottom=0)
    return section


_FALSE_BOXES = np.geomspace(1 / 64, 4, 65)
_OF_STUDIES = ("accuracy", "kappa", "auroc")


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
        f"{len(labelled):,} studies, each with the mean probability of its views, as papers on such data "
        "report them. Nothing is decided in this way."
    )
    parts = by_subgroup(labelled)
    shown = [_table(metrics), *(parts.tables if parts else [])]
    return Section("Views taken together", text, tables=shown, personal=parts is not None), metrics


def _table(metrics: Mapping[str, Estimate]) -> Table:
    rows = [(metric_name(key), metric_text(key, estimate)) for key, estimate in metrics.items()]
    return Table(("Metric", "Value (95% interval)"), rows)

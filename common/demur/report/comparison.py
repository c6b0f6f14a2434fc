"""Several models side by side, on the same cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.evaluation.comparison import Difference, mcnemar, paired_differences, saving_statistic
from demur.evaluation.intervals import Estimate, bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics
from demur.evaluation.subgroups import group_metrics, site_levels
from demur.report.names import VALIDATED, metric_name, metric_text
from demur.report.page import Section, Table, p_text, write_page
from demur.system.console import count
from demur.system.files import write_json
from demur.uncertainty.statement import percent

_SAVED = "reading_saved"
_SHOWN = (
    *(_SAVED, "accuracy", "qwk", "macro_f1", "macro_recall", "mse", "auroc", "auprc", "sensitivity", "specificity"),
    *("ece", "nll", "brier", "aurc", "set_coverage", "set_size", "accepted_share", "accepted_error"),
    *("operating_sensitivity", "operating_specificity"),
)
_WITHIN_SITES = ("accuracy", "qwk", "auroc", "accepted_share", "accepted_error")
_ON_RADAR = {
    "accuracy": "Accuracy",
    "qwk": "QWK",
    "macro_f1": "Macro F1",
    "macro_recall": "Macro recall",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}


@dataclass(frozen=True)
class Origin:
    """Which model and thresholds gave a table. `calibration` and `validated` are empty where it does not say.

    Args:
        settings: those in which it differs from some other model of the comparison.
    """

    model: str
    calibration: str
    validated: str
    settings: Mapping[str, str]


def write_comparison(
    by_target: Mapping[str, Mapping[str, LabelledRows]],
    origins: Mapping[str, Origin],
    warnings: Sequence[str],
    out: Path,
) -> list[str]:
    """Write `comparison.html` and `comparison.json`, and return the ranking in lines for the terminal.

    Each model is tested against the first, whose rows all must share.
    """
    lines: list[str] = []
    chapters: dict[str, list[Section]] = {}
    content: dict[str, dict[str, dict[str, object]]] = {}
    for target, models in by_target.items():
        (first, reference), *others = models.items()
        metrics = {
            name: all_metrics(labelled) | bootstrap(saving_statistic(labelled, reference.patients), reference.patients)
            for name, labelled in models.items()
        }
        paired = {name: paired_differences(labelled, reference) for name, labelled in others}
        ranks = _ranks(metrics)
        ranking = _ranking(reference, metrics, paired, ranks)
        lines += [f"{reference.target.disease}: {ranking.text}", *_aligned(ranking.tables[0])]
        keys = [key for key in _SHOWN if sum(key in measured for measured in metrics.values()) > 1]
        rows = [
            (metric_name(key), *(metric_text(key, each[key]) if key in each else "" for each in metrics.values()))
            for key in keys
        ]
        text = f"{count(len(reference), 'case')} that every model answered."
        side_by_side = Section("Side by side", text, tables=[Table(("Metric", *models), rows)])
        _radar(side_by_side, metrics)

        chapters[target] = [ranking, *_within_sites(models), side_by_side]
        content[target] = {
            name: {
                "model": origins[name].model,
                "settings": origins[name].settings,
                "rank": ranks.get(name),
                "calibration": origins[name].calibration or None,
                "validated": origins[name].validated or None,
                "metrics": {key: estimate.to_json() for key, estimate in metrics[name].items()},
            }
            for name in models
        }
        for name, labelled in others:
            differences = {key: d for key, d in paired[name].items() if key in keys}
            rows = [(metric_name(key), f"{d.estimate:+.3f}", p_text(d.p_value)) for key, d in differences.items()]
            caption = (
                "Both models are scored on the same resamples of patients. No p-value is corrected for the others."
            )
            p_value = p_text(mcnemar(labelled, reference))
            text = f"McNemar's exact test of accuracy, on one image for each patient: p {p_value}."
            table = Table(("Metric", "Difference (95% interval)", "p"), rows, caption)
            chapters[target].append(Section(f"{name} less {first}", text, tables=[table]))
            content[target][name]["difference"] = {
                key: d.estimate.to_json() | {"p": None if np.isnan(d.p_value) else d.p_value}
                for key, d in differences.items()
            }
    lead = "Ranges are 95% intervals, which allow for a patient's rows being alike."
    write_page(out / "comparison.html", "Comparison of models", lead, warnings, chapters, overview=[_models(origins)])
    write_json(out / "comparison.json", content)
    return [*(f"{name} is {origin.model}" for name, origin in origins.items() if origin.calibration), *lines]


def _ranks(metrics: Mapping[str, Mapping[str, Estimate]]) -> dict[str, int]:
    """From 1, and shared by equals. A model with no score has no threshold to move, and so no rank."""
    saved = {name: measured[_SAVED].value for name, measured in metrics.items() if _SAVED in measured}
    return {name: 1 + sum(int(other > own) for other in saved.values()) for name, own in saved.items()}


def _ranking(
    reference: LabelledRows,
    metrics: Mapping[str, Mapping[str, Estimate]],
    paired: Mapping[str, Mapping[str, Difference]],
    ranks: Mapping[str, int],
) -> Section:
    first, promises = next(iter(metrics)), reference.promises
    rows = []
    for name in sorted(metrics, key=lambda name: ranks.get(name, len(metrics) + 1)):
        difference = paired.get(name, {}).get(_SAVED)
        saved = f"{metrics[name][_SAVED]:.1%}" if name in ranks else "not ranked: it gives no score"
        rows.append((str(ranks.get(name, "")), name, saved, f"{difference.estimate:+.1%}" if difference else ""))
    text = f"The reading that each model saves with at most {percent(promises.max_error)} of its accepted answers wrong"
    if reference.target.ill_from is not None:
        text += f", and at most {percent(promises.max_missed)} of the ill missed"
    caption = (
        "Each model is given the best thresholds for these very cases, whatever its own are. That is fair between "
        "them, and more than certified thresholds will save. Where a paired interval holds 0, the order may be chance."
    )
    header = ("Rank", "Results", "Reading saved", f"Less that of {first}, paired")
    return Section("Ranking", f"{text}.", tables=[Table(header, rows, caption)])


def _aligned(table: Table) -> list[str]:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _models(origins: Mapping[str, Origin]) -> Section:
    rows = [
        (name, origin.model, origin.calibration or "none", VALIDATED.get(origin.validated, "not recorded"))
        for name, origin in origins.items()
    ]
    caption = "This page ranks the models. Whether one keeps its promises is on the first page of its own report."
    tables = [Table(("Results", "Model", "Calibration", "Validity"), rows, caption)]
    if keys := list(dict.fromkeys(key for origin in origins.values() for key in origin.settings)):
        differing = [(key, *(origin.settings.get(key, "") for origin in origins.values())) for key in keys]
        tables.append(Table(("What differs", *origins), differing))
    return Section("Models", tables=tables)


def _within_sites(models: Mapping[str, LabelledRows]) -> list[Section]:
    """Nothing unless the first model's rows name several sites."""
    if (sites := site_levels(next(iter(models.values())).rows)) is None:
        return []
    rows = []
    for site in sorted(sites.unique()):
        metrics = [group_metrics(labelled.where((sites == site).to_numpy())) for labelled in models.values()]
        keys = [key for key in _WITHIN_SITES if all(key in each for each in metrics)]
        rows += [(f"{site}: {metric_name(key)}", *(metric_text(key, each[key]) for each in metrics)) for key in keys]
    text = "Go by these figures. Those below pool the sites, where a model can score by recognising the site."
    return [Section("Within each site", text, tables=[Table(("Metric", *models), rows)])]


def _radar(section: Section, metrics: Mapping[str, Mapping[str, Estimate]]) -> None:
    keys = [key for key in _ON_RADAR if all(key in each and np.isfinite(each[key].value) for each in metrics.values())]
    if len(keys) < 3:
        return
    angles = np.linspace(0, 2 * np.pi, len(keys) + 1)
    lowest = min(measured[key].value for measured in metrics.values() for key in keys)
    centre = np.floor(10 * lowest - 0.5) / 10
    with section.figure(
        "radar", f"Farther out is better. The centre is {centre:.1f}, and the rim 1.", (9, 4)
    ) as figure:
        axes = figure.add_subplot(projection="polar")
        for name, measured in metrics.items():
            axes.plot(angles, [measured[key].value for key in (*keys, keys[0])], marker="o", markersize=3, label=name)
        axes.set_xticks(angles[:-1], [_ON_RADAR[key] for key in keys])
        axes.tick_params("x", pad=22)
        axes.set_yticks(np.arange(1, centre, -0.1 if centre > 0.3 else -0.25))
        axes.set_ylim(centre, 1)
        figure.legend(loc="outside right center")

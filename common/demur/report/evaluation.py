"""`metrics.json` and `report.html` for one results table."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from demur.console import count, track
from demur.errors import DemurError
from demur.evaluation.bootstrap import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.located import Located
from demur.evaluation.metrics import all_metrics, likeliest_finding
from demur.evaluation.utility import Costs
from demur.files import write_json
from demur.report import attention, behaviour, findings, performance, referral, summary
from demur.report.page import write_page
from demur.report.parts import Section
from demur.results.context import Context
from demur.results.studies import by_study
from demur.results.table import answered, people
from demur.targets import Target
from demur.uncertainty import Promises

Metrics = dict[str, dict[str, Estimate]]
"""By target, then by name."""


def write_report(
    table: pd.DataFrame,
    targets: Sequence[Target],
    context: Context,
    out: Path,
    costs: Costs | None = None,
    overlay: behaviour.Overlay | None = None,
    robustness: behaviour.Robustness | None = None,
    located: Located | None = None,
) -> Metrics:
    calibration = context.calibration
    promises = calibration.promises if calibration else Promises()
    by_target = [LabelledRows.of(table, target, promises) for target in targets] if "label" in table else []
    by_target = [labelled for labelled in by_target if len(labelled)]
    if not by_target:
        raise DemurError("no row has both a label and an answer, so there is nothing to report")

    studies, likeliest = by_study(table), likeliest_finding(by_target)
    metrics: Metrics = {}
    chapters: dict[str, list[Section]] = {}
    for labelled in track(by_target, "Reporting"):
        name = labelled.target.name
        fitted = next((each for each in calibration.targets if each.target.name == name), None) if calibration else None
        measured = all_metrics(labelled)
        extra = [findings.likeliest(likeliest[name])] if likeliest else []
        if located and (matched := located.matches(labelled)):
            extra.append(findings.boxes(*matched))
        if studies is not None and len(
            whole := LabelledRows.of(studies.assign(image=studies.study), labelled.target, promises)
        ):
            extra.append(findings.studies(whole))
        for _, more in extra:
            measured |= more
        sections = [
            summary.at_a_glance(labelled, measured, promised=fitted is not None),
            performance.agreement(labelled),
            performance.probabilities(labelled, measured),
            *(section for section, _ in extra),
            performance.clinical_use(labelled, costs or Costs()),
            referral.scores(labelled, fitted),
            referral.thresholds(labelled, fitted),
            behaviour.robustness(labelled, robustness) if robustness else None,
            attention.branches(labelled),
            summary.by_subgroup(labelled),
            behaviour.worst_cases(labelled, overlay),
            summary.all_numbers(measured),
        ]
        chapters[name] = [section for section in sections if section is not None]
        rows = table[table.target == name]
        sizes = {
            "rows": len(labelled),
            "patients": labelled.patients.max() + 1,
            "refused": len(rows) - len(answered(rows)),
        }
        metrics[name] = measured | {key: Estimate(size, size, size) for key, size in sizes.items()}

    write_page(out / "report.html", f"Report on {context.model}", _lead(table), context.warnings, chapters)
    content = {target: {key: value.to_json() for key, value in values.items()} for target, values in metrics.items()}
    write_json(out / "metrics.json", content)
    return metrics


def _lead(table: pd.DataFrame) -> str:
    read = answered(table)
    scored = read[read.label.notna()]
    lead = f"{count(len(scored), 'answer')} for {count(len(set(people(scored))), 'patient')}."
    if "patient" not in table:
        lead += " The table names no patients, so each image or study counts as one."
    if len(read) < len(table):
        lead += f" Not counted: {count(len(table) - len(read), 'row')} for files that could not be read."
    if len(scored) < len(read):
        lead += f" Not counted: {count(len(read) - len(scored), 'answer')} with no label."
    return f"{lead} Ranges and bands are 95% intervals, from resampling whole patients."

"""`report.html`, `metrics.json`, `summary.json` and `paper/` for one results table."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from demur.evaluation.assessment import Assessment, assess
from demur.evaluation.detection import Located
from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics, likeliest_finding, views_together
from demur.evaluation.referral import Costs
from demur.report import behaviour, performance, referral, tables
from demur.report.first_page import by_group, first_page
from demur.report.names import site_key
from demur.report.page import Section, write_page
from demur.report.paper import Origins, write_paper
from demur.report.summary import write_summary
from demur.results.context import Context
from demur.results.table import answered, people
from demur.system.console import count, track
from demur.system.files import write_json
from demur.targets import Target

Metrics = dict[str, dict[str, Estimate]]
"""By target, then by name."""
REPORT_TO_SHARE = "report_to_share.html"
"""The report without what could show or name a patient: worst cases, subgroups, paths and days of examination."""
_NOT_RANKED = (
    "The model gives only its answer, and no score. So its cases cannot be ranked, and there is no ROC curve, no "
    "calibration and no other threshold to try."
)


def write_report(
    table: pd.DataFrame,
    targets: Sequence[Target],
    context: Context,
    out: Path,
    costs: Costs | None = None,
    overlay: behaviour.Overlay | None = None,
    robustness: behaviour.Robustness | None = None,
    located: Located | None = None,
    origins: Origins | None = None,
    paper: Path | None = None,
) -> Metrics:
    """`paper` is where that folder goes, if not into `out`."""
    assessment = assess(table, targets, context)
    by_target, outcomes = _pooled(assessment, targets), assessment.outcomes.get("")
    likeliest = likeliest_finding(by_target)
    metrics: Metrics = {}
    chapters: dict[str, list[Section]] = {}
    for labelled in track(by_target, "Reporting"):
        name = labelled.target.name
        evidence = [each for each in assessment.evidence if each.labelled.target.name == name]
        sites, fitted = {each.site: each.labelled for each in evidence if each.site}, evidence[0].fitted
        measured = all_metrics(labelled) if sites else dict(evidence[0].metrics)
        measured |= outcomes.metrics(name) if outcomes else {}
        extra = [performance.likeliest(likeliest[name])] if likeliest else []
        if located and (matched := located.matches(labelled)):
            extra.append(performance.boxes(*matched))
        if (studies := views_together(labelled)) is not None:
            extra.append(performance.studies(studies))
        for _, more in extra:
            measured |= more
        sections = [tables.by_site(evidence), performance.agreement(labelled, measured)]
        if labelled.ranked:
            sections += [
                performance.probabilities(labelled, measured, sites),
                *(section for section, _ in extra),
                performance.clinical_use(labelled, costs or Costs()),
                referral.scores(labelled, fitted),
                referral.thresholds(labelled, fitted),
            ]
        else:
            sections.append(Section("Probabilities", _NOT_RANKED))
        sections += [
            behaviour.robustness(labelled, robustness) if robustness else None,
            behaviour.branches(labelled),
            tables.by_subgroup(labelled),
            behaviour.worst_cases(labelled, overlay),
            tables.all_numbers(measured),
        ]
        chapters[name] = [section for section in sections if section is not None]
        metrics[name] = measured | _sizes(labelled, table) | _within_sites(assessment, name)

    overview = [
        tables.every_promise(assessment),
        tables.outcomes(assessment),
        by_group(by_target) if assessment.sites else None,  # pooled, and so not on the first page
    ]
    opening = f"Report on {context.model}", _what_was_counted(table), context.warnings
    write_page(out / "report.html", *opening, chapters, first_page(assessment), [each for each in overview if each])
    write_page(
        out / REPORT_TO_SHARE,
        *opening,
        {name: [each for each in sections if not each.personal] for name, sections in chapters.items()},
        first_page(assessment, to_share=True),
        [each for each in overview if each and not each.personal],
        figures=False,
    )
    write_paper(assessment, metrics, origins or Origins(), paper or out / "paper")
    content = {target: {key: value.to_json() for key, value in values.items()} for target, values in metrics.items()}
    write_json(out / "metrics.json", content)
    write_summary(assessment, out)
    return metrics


def _pooled(assessment: Assessment, targets: Sequence[Target]) -> list[LabelledRows]:
    """Each labelled target's rows, over all sites."""
    if not assessment.sites:
        return [each.labelled for each in assessment.evidence]
    promises = assessment.evidence[0].labelled.promises
    return [labelled for target in targets if len(labelled := LabelledRows.of(assessment.table, target, promises))]


def _sizes(labelled: LabelledRows, table: pd.DataFrame) -> dict[str, Estimate]:
    rows = table[table.target == labelled.target.name]
    sizes = {
        "rows": len(labelled.with_ungradable),
        "patients": labelled.patients_with_ungradable.max() + 1,
        "refused": (rows.status == "refused").sum() if "status" in rows else 0,
    }
    return {key: Estimate(size, size, size) for key, size in sizes.items()}


def _within_sites(assessment: Assessment, target: str) -> dict[str, Estimate]:
    metrics: dict[str, Estimate] = {}
    for each in assessment.evidence:
        if each.site and each.labelled.target.name == target:
            outcomes = assessment.outcomes[each.site].metrics(target) if each.site in assessment.outcomes else {}
            metrics |= {site_key(each.site, key): estimate for key, estimate in (each.metrics | outcomes).items()}
    return metrics


def _what_was_counted(table: pd.DataFrame) -> str:
    read = table[table.status != "refused"] if "status" in table else table
    labelled = read[read.label.notna()]
    scored = answered(labelled)
    text = f"{count(len(scored), 'answer')} for {count(len(set(people(scored))), 'patient')}."
    if "patient" not in table:
        text += " The table names no patients, so each image or study counts as one."
    if len(scored) < len(labelled):
        text += f" Counted as referred, with no answer: {count(len(labelled) - len(scored), 'ungradable row')}."
    if len(read) < len(table):
        text += f" Counted only in outcomes: {count(len(table) - len(read), 'row')} for files that could not be read."
    if len(labelled) < len(read):
        text += f" Not counted: {count(len(read) - len(labelled), 'answer')} with no label."
    return f"{text} Ranges and bands are 95% intervals, which allow for a patient's rows being alike."

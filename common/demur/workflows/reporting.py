"""The report of a table of predictions, from Demur or from any other model, without torch."""

from collections.abc import Mapping
from pathlib import Path

from demur.evaluation import Costs
from demur.evaluation.detection import Located
from demur.evaluation.intervals import Estimate
from demur.report.evaluation import write_report
from demur.report.names import metric_name, metric_text, without_site
from demur.report.summary import SUMMARY_FILE
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.folder import REPORT_FILES, Out, OutputFolder
from demur.system import processes
from demur.system.console import NOTICE, say
from demur.system.files import read_json
from demur.tracking.runs import Tracker

Metrics = Mapping[str, Mapping[str, Estimate]]
HEADLINE = (
    *("accuracy", "qwk", "auroc", "ap", "ece", "operating_sensitivity", "operating_specificity"),
    *("set_coverage", "accepted_share", "accepted_error"),
)
_LOGGED_FILES = ("metrics.json", "report.html", SUMMARY_FILE)
_TAGS = ("decision", "validated", "calibration")


def headline_keys(measured: Mapping[str, Estimate]) -> list[str]:
    """One target's main metrics. Where there are several sites, they are each site's, and never the pooled ones."""
    within_sites = [key for key in measured if without_site(key) != key and without_site(key) in HEADLINE]
    return within_sites or [key for key in HEADLINE if key in measured]


def headline(metrics: Metrics) -> list[str]:
    rows = [
        (target, metric_name(key), metric_text(key, measured[key]))
        for target, measured in metrics.items()
        for key in headline_keys(measured)
    ]
    target_width, name_width = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [f"{target:<{target_width}}  {name:<{name_width}}  {value}" for target, name, value in rows]


def closing_lines(metrics: Metrics, folder: Path) -> list[str]:
    """What a command that wrote a report into `folder` ends with. The decision comes last, where the eye is."""
    if processes.rank():  # only the first process has the files
        return []
    summary = read_json(folder / SUMMARY_FILE)
    return [
        *headline(metrics),
        f"The report is {folder / 'report.html'}",
        NOTICE,
        "",
        summary["sentence"],
        summary["why"],
        f"Next: {summary['next_step']}",
        f"  {summary['command']}",
    ]


def log_report(tracker: Tracker, metrics: Metrics, folder: Path, prefix: str = "") -> None:
    """The metrics, the decision and the page. The results table stays out of MLflow, since it lists patients."""
    if processes.rank():
        return
    summary = read_json(folder / SUMMARY_FILE)
    tracker.log_settings({}, {key: summary[key] for key in _TAGS if summary[key]})
    tracker.log_metrics(
        {f"{prefix}{target}/{key}": float(e.value) for target, each in metrics.items() for key, e in each.items()}
    )
    for name in _LOGGED_FILES:
        tracker.log_file(folder / name, "report")


def log_evaluation(metrics: Metrics, folder: Path, experiment: str, settings: Mapping[str, object]) -> None:
    """The same, as an MLflow run of its own."""
    tracker = Tracker(experiment, folder.resolve().name)
    tracker.log_settings(settings, {})
    log_report(tracker, metrics, folder)
    tracker.end()


def report(
    path: Path, out: Out, costs: Costs, ill_from: int | None = None, unordered: bool = False, overwrite: bool = False
) -> None:
    with OutputFolder(out, "report", REPORT_FILES, overwrite, [path]) as folder:
        table, context = read_results(path), Context.beside(path)
        targets = context.targets_of(table, ill_from, unordered)
        metrics = write_report(table, targets, context, folder.path, costs, located=Located.beside(path))
    log_evaluation(metrics, folder.path, "reports", {"model": context.model})
    say("\n".join(closing_lines(metrics, folder.path)))

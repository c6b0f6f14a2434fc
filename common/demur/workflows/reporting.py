"""The report of a table of predictions, from Demur or from any other model, without torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from demur.bundle.folder import Bundle
from demur.evaluation import Costs
from demur.evaluation.detection import Located
from demur.evaluation.intervals import Estimate
from demur.report.evaluation import REPORT_TO_SHARE, write_report
from demur.report.first_page import WITH_THRESHOLDS, WITHOUT_THRESHOLDS
from demur.report.names import metric_name, metric_text, without_site
from demur.report.paper import SIZES, Origins
from demur.report.summary import SUMMARY_FILE
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.folder import REPORT_FILES, Out, OutputFolder
from demur.system import processes
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256
from demur.tracking.runs import Tracker
from demur.uncertainty.calibration import load_calibration

Metrics = Mapping[str, Mapping[str, Estimate]]
_ALSO_PRINTED = ("accuracy", "qwk", "ap", "ece")
_TAGS = ("decision", "validated", "calibration")


def headline_keys(measured: Mapping[str, Estimate]) -> list[str]:
    """One target's main metrics. Where there are several sites, they are each site's, and never the pooled ones."""
    on_first_page = WITH_THRESHOLDS if "accepted_share" in measured else WITHOUT_THRESHOLDS
    wanted = dict.fromkeys((*_ALSO_PRINTED, *on_first_page))
    within_sites = [key for key in measured if without_site(key) != key and without_site(key) in wanted]
    return within_sites or [key for key in wanted if key in measured]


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
        summary["recommendation"],
        *(f"- {use['disease']}: {use['answer']}. {use['why']}" for use in summary["uses"] if len(summary["uses"]) > 1),
        *[summary["cleared"]] * (summary["cleared"][1:] not in summary["sentence"]),
        summary["sentence"],
        summary["why"],
        f"Next: {summary['next_step']}",
        f"  {summary['command']}",
    ]


def log_report(tracker: Tracker, metrics: Metrics, folder: Path, prefix: str = "") -> None:
    """The metrics with their intervals, the decision and the page, without anything that names or shows a patient."""
    if processes.rank():
        return
    summary = read_json(folder / SUMMARY_FILE) | {"data": None, "command": ""}  # a path may have a name in it
    tracker.log_settings({}, {key: summary[key] for key in _TAGS if summary[key]})
    tracker.log_metrics(
        {
            f"{prefix}{target}/{key}{ending}": float(number)
            for target, measured in metrics.items()
            for key, estimate in measured.items()
            for ending, number in (("", estimate.value), ("_low", estimate.low), ("_high", estimate.high))
            if not (ending and key in SIZES)
        }
    )
    texts = {
        "report.html": (folder / REPORT_TO_SHARE).read_text(encoding="utf-8"),
        "metrics.json": (folder / "metrics.json").read_text(encoding="utf-8"),
        SUMMARY_FILE: json.dumps(summary, indent=2),
    }
    tracker.log_texts(lambda: texts, "report")


def log_evaluation(
    metrics: Metrics, folder: Path, experiment: str, settings: Mapping[str, object], fingerprint: str = ""
) -> None:
    """The same, as an MLflow run of its own. `fingerprint` is a hash of the data; by default, of its results."""
    if processes.rank():
        return
    tracker, summary = Tracker(experiment, folder.resolve().name), read_json(folder / SUMMARY_FILE)
    tracker.log_settings(settings, {})
    sizes = {name: summary[name] for name in ("images", "patients")}
    tracker.log_data_set("evaluation", fingerprint or sha256(folder / "predictions.csv"), sizes)
    log_report(tracker, metrics, folder)
    tracker.end()


def bundle_behind(context: Context) -> Bundle | None:
    """The bundle that gave some results, if it is still where it was, with the calibration that it had."""
    with suppress(DemurError):
        if context.bundle and context.calibration:
            bundle = Bundle.find(context.bundle)
            return bundle if load_calibration(bundle.calibration).identifier == context.calibration.identifier else None
    return None


def report(
    path: Path,
    out: Out,
    costs: Costs,
    ill_from: int | None = None,
    unordered: bool = False,
    overwrite: bool = False,
    target: str = "",
) -> None:
    with OutputFolder(out, "report", REPORT_FILES, overwrite, [path]) as folder:
        table, context = read_results(path, target=target), Context.beside(path)
        targets, origins = context.targets_of(table, ill_from, unordered), Origins(bundle=bundle_behind(context))
        metrics = write_report(
            table, targets, context, folder.path, costs, located=Located.beside(path), origins=origins
        )
    log_evaluation(metrics, folder.path, "reports", {"model": context.model}, sha256(path))
    say("\n".join(closing_lines(metrics, folder.path)))

"""The top of the report, for a clinical lead, and the tables of numbers at its end."""

from collections.abc import Mapping

from demur.evaluation.bootstrap import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.subgroups import subgroups
from demur.evaluation.verdicts import verdicts
from demur.report.names import metric_name, metric_text
from demur.report.parts import Section, Table

_BY_SUBGROUP = ("accuracy", "qwk", "kappa", "auroc", "accepted_share", "accepted_error", "set_coverage")


def at_a_glance(labelled: LabelledRows, metrics: Mapping[str, Estimate], promised: bool) -> Section:
    target = labelled.target
    labels = {
        "qwk": "Agreement with the labels (QWK)",
        "accuracy": "Exactly the right grade" if target.graded else "Accuracy",
        "auroc": f"Finding {target.condition} (AUROC)",
        "accepted_share": "Images handled alone",
        "accepted_error": f"Of those, {labelled.promises.wrong_means(target)}",
        "accepted_patient_share": "Patients who need no reader",
    }
    section = Section("At a glance")
    for key, label in labels.items():
        if key in metrics:
            value, _, interval = metric_text(key, metrics[key]).partition(" ")
            section.tiles.append((label, value, interval.strip("()")))
    if promised:
        rows = [(v.promise, f"{v.observed:.1%}", v.outcome) for v in verdicts(labelled, metrics)]
        caption = (
            "A promise is broken when the whole 95% interval lies on its wrong side. Referring everything would keep "
            "every promise about errors, so read them beside the share that is handled alone."
        )
        section.tables.append(Table(("Promise", "Observed", "Outcome"), rows, caption))
    else:
        section.text = "This table comes with no promises to check; `demur calibrate` sets certified thresholds for it."
    return section


def by_subgroup(labelled: LabelledRows) -> Section | None:
    groups = list(subgroups(labelled))
    if not groups:
        return None
    keys = [key for key in _BY_SUBGROUP if all(key in group.metrics for group in groups)]
    keys = [key for key in keys if key != "kappa" or "qwk" not in keys]
    rows = [
        (f"{group.column}: {group.level}", f"{group.size:,}", *(metric_text(key, group.metrics[key]) for key in keys))
        for group in groups
    ]
    header = ("Subgroup", "Rows", *("QWK" if key == "qwk" else metric_name(key) for key in keys))
    text = "The promises are made for all patients together, and may not hold within a subgroup."
    return Section("Subgroups", text, tables=[Table(header, rows)])


def all_numbers(metrics: Mapping[str, Estimate]) -> Section:
    rows = [(metric_name(key), key, metric_text(key, estimate)) for key, estimate in metrics.items()]
    text = "Referred rows count too, unless a metric's name says otherwise."
    return Section("All metrics", text, tables=[Table(("Metric", "In metrics.json", "Value (95% interval)"), rows)])

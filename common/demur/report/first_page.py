"""One sheet for the person who must decide. It has no figure, and names no patient."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from demur.evaluation.assessment import SUPPORTED, Assessment, calibration_of
from demur.evaluation.intervals import Estimate, Share
from demur.evaluation.labelled import BY_PATIENT, LabelledRows, Triage
from demur.evaluation.subgroups import FROM_HEADERS, to_levels
from demur.evaluation.verdicts import BROKEN, MET, worst
from demur.report.conclusion import caveats, cleared_sentence, conclude, recommendation, uses
from demur.report.names import VALIDATED
from demur.report.page import FirstPage, Section, Table, write_page
from demur.report.tables import promise_table, share_text
from demur.results.table import people
from demur.results.wording import HERE, class_names, sentence_case
from demur.system.console import count

# The columns of the operating point, by their metric. The terminal prints the same ones.
WITH_THRESHOLDS = {
    "operating_sensitivity": "Sensitivity",
    "operating_specificity": "Specificity",
    "accepted_share" + BY_PATIENT: "Accepted",
    "accepted_error" + BY_PATIENT: "Of those, wrong",
    "auroc": "AUROC",
}
WITHOUT_THRESHOLDS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
    "auroc": "AUROC",
}

# What one sheet holds. The rest is in the sections that follow it.
_MOST_PROMISES = 6
_MOST_OPERATING_POINTS = 12
_MOST_TARGETS = 4
_MOST_GROUPS = 16
_MOST_LEVELS = 4


def write_first_page(path: Path, assessment: Assessment) -> None:
    """The sheet alone, as one self-contained file."""
    context = assessment.context
    write_page(path, f"Report on {context.model}", "", context.warnings, {}, first_page(assessment))


def first_page(assessment: Assessment, to_share: bool = False) -> FirstPage:
    """One that is `to_share` has no path, no day of an examination, and no group that may be a single patient."""
    conclusion = conclude(assessment)
    sections = [_uses(assessment), _promises(assessment), _operating_points(assessment), _outcomes(assessment)]
    if not assessment.sites and not to_share:
        sections.append(by_group([each.labelled for each in assessment.evidence]))
    trusted = assessment.decision == SUPPORTED and assessment.validated == HERE
    return FirstPage(
        recommendation(assessment),
        conclusion.sentence,
        "trusted" if trusted else assessment.decision.replace(" ", "-"),
        conclusion.why,
        conclusion.next_step,
        "" if to_share else conclusion.command,
        _facts(assessment, to_share),
        caveats(assessment),
        [section for section in sections if section],
    )


def by_group(targets: Sequence[LabelledRows]) -> Section | None:
    """Acceptance and error by the true class, and by what the headers say. Several targets get a column each."""
    if targets[0].accepted is None:
        return None
    shown = targets[:_MOST_TARGETS]
    groups = _acceptance_by_group(shown)
    caption = "The promises are made for all patients together, and may fail within a group."
    if len(targets) == 1:
        header = ["Cases", "Accepted", "Of those, wrong", "As a share"]
        rows = [[name, *_in_full(*by_target[0])] for name, by_target in groups.items()]
    else:
        header = [labelled.target.name for labelled in shown]
        rows = [
            [name, *(_in_brief(*by_target[k]) if k in by_target else "" for k in range(len(shown)))]
            for name, by_target in groups.items()
        ]
        caption = f"The share that is accepted, and how many of those are wrong. {caption}"
    if unknown := [column for column in FROM_HEADERS if not any(_is_known(each.rows, column) for each in shown)]:
        caption += f" Not known for these images: {', '.join(unknown)}."
    if len(rows) > _MOST_GROUPS or len(targets) > len(shown):
        caption += " There is more under Subgroups."
    table = Table(["", *header], rows[:_MOST_GROUPS], caption)
    return Section("Who is accepted, and who gets a wrong answer", tables=[table], personal=True)


def _acceptance_by_group(targets: Sequence[LabelledRows]) -> dict[str, dict[int, tuple[Share, Share]]]:
    """By the group's name and the target's position. All targets share their levels, such as the bands of age."""
    everyone = pd.concat([labelled.with_ungradable for labelled in targets], ignore_index=True)
    owner = np.repeat(range(len(targets)), [len(labelled.with_ungradable) for labelled in targets])
    truth = np.concatenate(
        [np.take(class_names(each.target), each.with_ungradable.label.to_numpy(int)) for each in targets]
    )
    masks = {f"Truth: {name.lower()}": truth == name for each in targets for name in class_names(each.target)}
    for column in FROM_HEADERS:
        if _is_known(everyone, column):
            levels = _levels(everyone[column])
            masks |= {f"{column.capitalize()}: {level}": np.asarray(levels == level) for level in levels.categories}
    triages = [Triage.of(labelled) for labelled in targets]
    return {
        name: {k: triage.acceptance(mask[owner == k]) for k, triage in enumerate(triages) if mask[owner == k].any()}
        for name, mask in masks.items()
        if mask.any()
    }


def _in_full(accepted: Share, error: Share) -> list[str]:
    return [f"{accepted.cases:,}", share_text(accepted), f"{error.hits:,} of {error.cases:,}", share_text(error)]


def _in_brief(accepted: Share, error: Share) -> str:
    return f"{accepted.value:.0%}; {error.hits:,} of {error.cases:,}"


def _is_known(rows: pd.DataFrame, column: str) -> bool:
    return column in rows and bool((rows[column].fillna("").astype(str) != "").any())


def _levels(values: pd.Series) -> pd.Categorical:
    """Numbers in quartiles. Of many words, the commonest, and one level for the others."""
    levels = to_levels(values)
    if len(levels.categories) <= _MOST_LEVELS + 1:
        return levels
    words = pd.Series(levels).astype(str)
    commonest = list(words.value_counts().index[: _MOST_LEVELS - 1])
    return pd.Categorical(words.where(words.isin(commonest), "all others"), [*commonest, "all others"])


def _facts(assessment: Assessment, to_share: bool) -> list[tuple[str, str]]:
    table, context = assessment.table, assessment.context
    labelled = table[table.label.notna()]
    patients = len(set(people(labelled)))
    size = count(labelled.image.nunique(), "labelled image")
    size += f" of {count(patients, 'patient')}" if "patient" in table else "; no patient is named"
    taken = sorted(date for date in table.date.unique() if date) if "date" in table else []
    date = f"read on {context.date}" if context.date else "the day of reading is not recorded"
    if taken and not to_share:
        date += f"; taken from {taken[0]} to {taken[-1]}" if taken[0] != taken[-1] else f"; taken on {taken[0]}"
    calibration = calibration_of(table, context) or "none"
    if assessment.validated:
        calibration += f"; {VALIDATED[assessment.validated]}"
        if 0 < (void := int((table.validated == "void").sum())) < len(table):
            calibration += f" ({void:,} of {len(table):,} rows)"
    data = f"{context.data}: {size}" if context.data and not to_share else size
    return [("Model", context.model), ("Data", data), ("Date", date), ("Calibration", calibration)]


def _uses(assessment: Assessment) -> Section:
    rows = [(sentence_case(use.disease), use.answer, use.why) for use in uses(assessment)]
    table = Table(("Disease", "Use it?", "Why"), rows, prose=True)
    return Section("For which disease", sentence_case(cleared_sentence(assessment)), tables=[table])


def _promises(assessment: Assessment) -> Section | None:
    """Those about errors. One about the lists of plausible answers is here only if it stands in the way."""
    decisive = all(check.verdict == MET for check in assessment.error_checks)
    checks = [
        check
        for check in assessment.checks
        if check.band is None or check.verdict == BROKEN or (decisive and check.verdict != MET)
    ]
    if not checks:
        return None
    caption = (
        "Met or broken: the whole 95% interval, in brackets, is on one side of the limit. Met also allows for checking "
        "again as cases are added. Every patient weighs the same."
    )
    if graded := [each.labelled for each in assessment.evidence if each.labelled.target.graded]:
        caption = f"A grade is wrong if it is {graded[0].promises.wrong_means(graded[0].target)}. {caption}"
    if len(checks) > _MOST_PROMISES:
        checks = sorted(checks, key=lambda check: check.concern, reverse=True)
        rest = [check.verdict for check in checks[_MOST_PROMISES:]]
        tally = ", ".join(f"{rest.count(verdict)} {verdict}" for verdict in dict.fromkeys(rest))
        caption += f" The other promises ({tally}) are under Every promise."
    several = len({check.target for check in assessment.checks if check.target}) > 1
    return Section("Promises", tables=[promise_table(checks[:_MOST_PROMISES], several, caption)])


def _operating_points(assessment: Assessment) -> Section:
    """For a table with no thresholds, the operating point is the prediction itself."""
    evidence = assessment.evidence
    if "status" in assessment.table:
        columns = dict(WITH_THRESHOLDS)
        caption = (
            "Sensitivity is the share of the ill who are not accepted as healthy. Specificity is the share of the "
            "healthy who are."
        )
    else:
        columns = dict(WITHOUT_THRESHOLDS)
        caption = "These are of the predicted class."
    columns = {key: name for key, name in columns.items() if any(key in each.metrics for each in evidence)}
    judged = len(evidence) > 1 and bool(assessment.checks)
    rows = [
        [
            ", ".join(filter(None, (each.site, each.labelled.target.name))),
            *(_cell(each.metrics, key) for key in columns),
            *[worst(check.verdict for check in each.checks)] * judged,
        ]
        for each in evidence[:_MOST_OPERATING_POINTS]
    ]
    if len(evidence) > _MOST_OPERATING_POINTS:
        caption += f" The other {len(evidence) - _MOST_OPERATING_POINTS} rows are in the sections that follow."
    title = "At the operating point" + ", within each site" * bool(assessment.sites)
    return Section(title, tables=[Table(["", *columns.values(), *["Promises"] * judged], rows, caption)])


def _cell(metrics: dict[str, Estimate], key: str) -> str:
    if key not in metrics:
        return ""
    return format(metrics[key], ".3f") if key == "auroc" else share_text(metrics[key])


def _outcomes(assessment: Assessment) -> Section | None:
    if not (rates := assessment.outcomes_within_sites.get("")):
        return None
    if assessment.cleared and assessment.cleared.unchecked:  # then nobody is known to be healthy
        return None
    shares = {"Healthy patients who are clear": rates.healthy_clear, "Ill patients who are clear": rates.ill_clear}
    if assessment.validated == HERE and all(check.verdict != BROKEN for check in assessment.checks):
        shares["Patients who need no reader"] = rates.accepted
    section = Section("Whole studies")
    for label, rate in shares.items():
        if rate.cases:
            section.tiles.append((label, f"{rate.value:.1%}", f"{rate.low:.1%} to {rate.high:.1%}"))
    return section if section.tiles else None

"""The report's tables of promises, outcomes and metrics."""

from collections.abc import Mapping, Sequence

import numpy as np

from demur.evaluation.assessment import Assessment, TargetEvidence
from demur.evaluation.intervals import Estimate, Share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.subgroups import Subgroup, subgroups
from demur.evaluation.verdicts import UNDECIDED, Check, judge_error
from demur.report.names import metric_name, metric_text
from demur.report.page import Section, Table
from demur.system.console import count
from demur.uncertainty.statement import percent

_BY_SUBGROUP = ("accuracy", "qwk", "kappa", "auroc", "accepted_share", "accepted_error", "set_coverage")


def share_text(share: Estimate) -> str:
    """For instance "23.8% (8.2 to 47.2)", which is short enough for a crowded table."""
    if np.isnan(share.value):
        return "no case"
    return f"{share.value:.1%} ({100 * share.low:.1f} to {100 * share.high:.1f})"


def promise_table(checks: Sequence[Check], name_targets: bool, caption: str) -> Table:
    rows = []
    for check in checks:
        place = ", ".join(filter(None, (check.site, check.target * name_targets)))
        promise = f"{place}: {check.promise}" if place else check.promise
        rows.append((promise, _count(check.observed), share_text(check.observed), check.verdict, _remark(check)))
    return Table(("Promise", "Count", "Observed", "Verdict", ""), rows, caption)


def every_promise(assessment: Assessment) -> Section | None:
    if not assessment.checks:
        return None
    text = (
        "A promise is about one image of a patient picked at random, so each patient's rows weigh one together. "
        "Referring everything would keep every promise about errors: read them beside the share that is accepted."
    )
    caption = (
        "A promise about errors is met when the whole 95% interval is within the limit, and broken when it is wholly "
        "beyond. To be met it also needs evidence that stays valid when cases are added and it is checked again. The "
        "lists of plausible answers are the conformal sets. Their promise is of the average over calibrations, "
        "so it is broken only below the range in which "
        "a correct calibration of that size lies 95% of the time. The images that would decide a promise assume that "
        "its rate stays as it is."
    )
    several = len({check.target for check in assessment.checks if check.target}) > 1
    return Section("Every promise", text, tables=[promise_table(assessment.checks, several, caption)])


def outcomes(assessment: Assessment) -> Section | None:
    calibration = assessment.context.calibration
    if not assessment.outcomes or calibration is None:
        return None
    limit, rows = calibration.promises.max_missed, []
    promised = calibration.clear.threshold is not None
    unchecked = assessment.cleared.unchecked if assessment.cleared else []
    diseases = {fitted.target.name: fitted.target.disease for fitted in calibration.targets}
    for site, rates in assessment.outcomes_within_sites.items():
        missed = {"Ill patients who are clear": rates.ill_clear}
        if len(rates.by_target) > 1:
            missed |= {f"Those with {diseases[name]} who are clear": rate for name, rate in rates.by_target.items()}
        unjudged = {"Healthy patients who are clear": rates.healthy_clear, "Ungradable": rates.ungradable}
        for name, rate in (missed | unjudged).items():
            verdict = judge_error(rate, limit).verdict if promised and name in missed else ""
            rows.append((f"{site}: {name}" if site else name, _count(rate), share_text(rate), verdict))
    covered = ", ".join(calibration.clear.covers)
    text = (
        f"Each study has one outcome, as in `outcomes.csv`. Here `clear` covers {covered}, and the ill are those "
        "labelled with any of that. A patient whose images are ungradable counts, as neither cleared nor missed."
    )
    if unchecked:
        text += (
            f" It also covers {', '.join(unchecked)}, for which there are no labels, so some of the healthy may be ill."
        )
    if promised:
        caption = "The promise is for all the ill together. Each disease is held to the same limit, for information."
    else:
        caption = "This calibration makes no promise about whole studies, so there is no verdict on them."
    header = ("", "Studies", "Share of patients", f"Against {percent(limit)}" if promised else "")
    return Section("Outcomes", text, tables=[Table(header, rows, caption)])


def by_site(evidence: Sequence[TargetEvidence]) -> Section | None:
    """`evidence` has one target at each of its sites."""
    if not evidence[0].site:
        return None
    groups = [Subgroup("site", each.site, len(each.labelled.with_ungradable), each.metrics) for each in evidence]
    text = (
        "Go by these figures. The sections after this one pool the sites, where a model can score by recognising the "
        "site, since disease is commoner at some."
    )
    return Section("Within each site", text, tables=[_group_table(groups)])


def by_subgroup(labelled: LabelledRows) -> Section | None:
    groups = list(subgroups(labelled))
    text = "The promises are made for all patients together, and may not hold within a subgroup."
    return Section("Subgroups", text, tables=[_group_table(groups)], personal=True) if groups else None


def all_numbers(metrics: Mapping[str, Estimate]) -> Section:
    rows = [(metric_name(key), key, metric_text(key, estimate)) for key, estimate in metrics.items()]
    text = "Referred rows count too, unless a metric's name says otherwise."
    return Section("All metrics", text, tables=[Table(("Metric", "In metrics.json", "Value (95% interval)"), rows)])


def _group_table(groups: Sequence[Subgroup]) -> Table:
    keys = [key for key in _BY_SUBGROUP if any(key in group.metrics for group in groups)]
    keys = [key for key in keys if key != "kappa" or "qwk" not in keys]
    rows = [
        (
            f"{group.column}: {group.level}",
            f"{group.size:,}",
            *(metric_text(key, group.metrics[key]) if key in group.metrics else "undefined" for key in keys),
        )
        for group in groups
    ]
    return Table(("Subgroup", "Rows", *("QWK" if key == "qwk" else metric_name(key) for key in keys)), rows)


def _count(share: Share) -> str:
    return f"{share.hits:,} of {share.cases:,}"


def _remark(check: Check) -> str:
    if check.more_images:
        return f"needs about {count(check.more_images, 'more image')}"
    if check.band and check.observed.cases:
        return f"expected: {check.band[0]:.0%} to {check.band[1]:.0%}"
    return "too near the limit" if check.verdict == UNDECIDED and check.observed.effective_size > 1 else ""

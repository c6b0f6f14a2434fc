"""`summary.json`: the first page, for programs. `docs/results.md` describes its keys."""

from pathlib import Path
from typing import Any

from demur.evaluation.assessment import Assessment, calibration_of
from demur.evaluation.labelled import BY_PATIENT
from demur.evaluation.verdicts import Check
from demur.report.conclusion import caveats, cleared_sentence, conclude, recommendation, uses
from demur.results.table import people
from demur.results.wording import sentence_case
from demur.system.files import write_json

FORMAT_VERSION = 1
SUMMARY_FILE = "summary.json"

_OPERATING_POINT = {
    "sensitivity": "operating_sensitivity",
    "specificity": "operating_specificity",
    "accepted": "accepted_share" + BY_PATIENT,
    "wrong": "accepted_error" + BY_PATIENT,
}


def write_summary(assessment: Assessment, folder: Path) -> None:
    table, context = assessment.table, assessment.context
    labelled = table[table.label.notna()]
    operating_points = [
        {"site": each.site or None, "target": each.labelled.target.name}
        | {name: each.metrics[key].to_json() for name, key in _OPERATING_POINT.items() if key in each.metrics}
        for each in assessment.evidence
    ]
    outcomes = [
        {
            "site": site or None,
            "covers": rates.covers,
            "healthy_clear": rates.healthy_clear.to_json(),
            "ill_clear": rates.ill_clear.to_json(),
            "clear_by_target": {name: rate.to_json() for name, rate in rates.by_target.items()},
        }
        for site, rates in assessment.outcomes_within_sites.items()
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "decision": assessment.decision,
        "recommendation": recommendation(assessment),
        "uses": [vars(use) for use in uses(assessment)],
        "cleared": sentence_case(cleared_sentence(assessment)),
        **vars(conclude(assessment)),
        "model": context.model,
        "calibration": calibration_of(table, context) or None,
        "validated": assessment.validated or None,
        "data": context.data or None,
        "date": context.date or None,
        "images": labelled.image.nunique(),
        "patients": len(set(people(labelled))),
        "warnings": [*context.warnings, *caveats(assessment)],
        "promises": [_promise(check) for check in assessment.checks],
        "operating_points": operating_points,
        "outcomes": outcomes,
    }
    write_json(folder / SUMMARY_FILE, content)


def _promise(check: Check) -> dict[str, Any]:
    return {
        "site": check.site or None,
        "target": check.target or None,
        "metric": check.metric,
        "promise": check.promise,
        "limit": check.limit,
        "count": check.observed.hits,
        "of": check.observed.cases,
        **check.observed.to_json(),
        "band": check.band if check.observed.cases else None,
        "verdict": check.verdict,
        "more_images": check.more_images,
    }

"""Every figure of the `fundus_screening` model card:  python scripts/models/measure_fundus.py DATA

DATA holds the public sets. It prints Markdown, and nothing that it measures is used to choose anything.
"""

import argparse
from pathlib import Path

import demur
from demur.data.sources import load_labelled
from demur.evaluation.assessment import Assessment, assess
from demur.evaluation.subgroups import subgroups
from demur.inference import Reader
from demur.report.names import metric_name, metric_text, side_by_side, table
from kept_outputs import results_of
from training_tables import FUNDUS_SITES

NEVER_TRAINED_ON = ("mexico", "drishti")
AT_HOME = (
    "auroc",
    "auprc",
    "ece",
    "accepted_share",
    "operating_sensitivity",
    "operating_specificity",
    "set_coverage_1",
)
ELSEWHERE = ("auroc", "operating_sensitivity", "operating_specificity")


def assessed(reader: Reader, data: Path, site: str) -> Assessment:
    cases = load_labelled(data / f"fundus_{site}", reader.targets)
    results = results_of(reader, [case for case in cases if site in NEVER_TRAINED_ON or case.split == "test"])
    return assess(results.table, reader.targets, results.context)


def at_home(odir: Assessment) -> None:
    side_by_side({each.labelled.target.name: each.metrics for each in odir.evidence}, AT_HOME)
    rows = [(check.target, check.promise, f"{check.observed:.1%}", check.verdict) for check in odir.checks]
    table(("target", "promise", "observed", "verdict"), rows)
    outcomes = odir.outcomes[""]
    shares = {"healthy": outcomes.healthy_clear, f"with any of {', '.join(outcomes.covers)}": outcomes.ill_clear}
    shares |= {f"with {name}": each for name, each in outcomes.by_target.items()}
    table(("patients", "number", "clear"), [(name, each.cases, f"{each:.1%}") for name, each in shares.items()])
    print(f"Ungradable patients: {outcomes.ungradable:.1%}.\n")

    by_group: dict[str, list[object]] = {}
    for each in odir.evidence:
        for group in (group for group in subgroups(each.labelled) if group.column in ("sex", "age")):
            by_group.setdefault(f"{group.column} {group.level}", []).append(group.metrics["auroc"])
    names = [each.labelled.target.name for each in odir.evidence]
    table(("AUROC", *names), [(group, *areas) for group, areas in by_group.items()])


def elsewhere(sites: dict[str, Assessment]) -> None:
    rows = [
        (
            site,
            each.labelled.target.name,
            f"{len(each.labelled)} ({each.labelled.ill.sum()})",
            *(metric_text(key, each.metrics[key]) for key in ELSEWHERE),
            assessment.validated,
        )
        for site, assessment in sites.items()
        for each in assessment.evidence
    ]
    table(("site", "target", "photos (ill)", *map(metric_name, ELSEWHERE), "validated"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, reader = parser.parse_args().data, demur.load("fundus_screening")
    sites = {site: assessed(reader, data, site) for site in (*FUNDUS_SITES, *NEVER_TRAINED_ON)}
    at_home(sites.pop("odir"))
    elsewhere(sites)


if __name__ == "__main__":
    main()

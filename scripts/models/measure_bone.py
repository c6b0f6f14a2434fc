"""Every figure of the two bone model cards:  python scripts/models/measure_bone.py BUNDLE DATA

DATA holds the public sets. It prints Markdown, and nothing that it measures is used to choose anything.
"""

import argparse
from pathlib import Path

import numpy as np

import demur
from demur.data.sources import load_labelled
from demur.evaluation.assessment import assess
from demur.evaluation.detection import Located
from demur.evaluation.intervals import Estimate, bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.subgroups import subgroups
from demur.inference import Reader
from demur.inference.reader import Results
from demur.report.names import metric_name, metric_text, side_by_side, table
from kept_outputs import results_of
from strangers import report_strangers, some_images

SHOWN = (
    *("auroc", "auprc", "accuracy", "kappa", "sensitivity", "specificity", "ece", "accepted_share", "accepted_error"),
    *("missed_share", "set_coverage_1", "ap", "ap_ill_only", "froc", "box_precision", "box_recall"),
)
BY_PART = ("auroc", "accepted_share", "missed_share")
SPECIFICITY = 0.9


def box_metrics(results: Results, labelled: LabelledRows) -> dict[str, Estimate]:
    matched = Located(results.boxes, results.true_boxes).matches(labelled)
    return bootstrap(matched[0].metrics, matched[1], draws=400) if matched else {}


def at_home(reader: Reader, data: Path) -> LabelledRows:
    """Print the figures on FracAtlas's test rows, and return those of the first target."""
    cases = [case for case in load_labelled(data / "bone_fracatlas", reader.targets) if case.split == "test"]
    results = results_of(reader, cases)
    assessment = assess(results.table, reader.targets, results.context)
    columns = {e.labelled.target.name: e.metrics | box_metrics(results, e.labelled) for e in assessment.evidence}
    side_by_side(columns, SHOWN)
    rows = [(check.target, check.promise, f"{check.observed:.1%}", check.verdict) for check in assessment.checks]
    table(("target", "promise", "observed", "verdict"), rows)
    outcomes = assessment.outcomes[""]
    print(f"Clear: {outcomes.healthy_clear:.1%} of the healthy, and {outcomes.ill_clear:.1%} of the ill.\n")

    first = assessment.evidence[0].labelled
    parts = [group for group in subgroups(first) if group.column == "body_part"]
    ill = first.with_ungradable.groupby("body_part").label.sum()
    by_part = [
        (g.level, f"{g.size} ({ill[g.level]:.0f})", *(metric_text(key, g.metrics[key]) for key in BY_PART))
        for g in parts
    ]
    table(("body part", "images (ill)", *map(metric_name, BY_PART)), by_part)
    return first


def on_the_web(reader: Reader, data: Path, home: LabelledRows) -> None:
    """`bone_web` has no normal images, so FracAtlas's set the specificity. The interval resamples both sets."""
    results = results_of(reader, load_labelled(data / "bone_web", reader.targets))
    web = LabelledRows.of(results.table, home.target, home.promises)
    normal = home.where(~home.ill)

    def found(weights: np.ndarray) -> dict[str, float]:
        of_normal, of_web = np.split(weights, [len(normal)])
        threshold = np.quantile(normal.p_ill, SPECIFICITY, weights=of_normal, method="inverted_cdf")
        return {"found": np.average(web.p_ill > threshold, weights=of_web)}

    patients = np.concatenate([normal.patients, web.patients + normal.patients.max() + 1])
    (evidence, *_) = assess(results.table, reader.targets, results.context).evidence
    rows = [
        (f"found, at {SPECIFICITY:.0%} specificity on FracAtlas", f"{bootstrap(found, patients)['found']:.1%}"),
        *((metric_name(key), metric_text(key, evidence.metrics[key])) for key in ("accepted_share", "missed_share")),
        *((metric_name(key), value) for key, value in box_metrics(results, web).items() if key == "ap"),
        ("validated", ", ".join(web.rows.validated.unique())),
    ]
    table((f"bone_web: {len(web)} of {len(web.with_ungradable)} images were read", ""), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=["bone_abnormality", "bone_findings"])
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    reader = demur.load(arguments.bundle)
    on_the_web(reader, arguments.data, at_home(reader, arguments.data))
    report_strangers(reader, {"fundus photographs": some_images(arguments.data / "fundus_odir")})


if __name__ == "__main__":
    main()

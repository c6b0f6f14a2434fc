"""The tables of the two bone model cards."""

from pathlib import Path

import numpy as np

from demur.evaluation.assessment import assess
from demur.evaluation.detection import Located
from demur.evaluation.intervals import Estimate, bootstrap, share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics
from demur.evaluation.subgroups import subgroups
from demur.inference import Reader
from demur.inference.reader import Results
from demur.report.names import metric_name, metric_text
from kept_outputs import results_of
from results import ACCURACY, SAVED, Table, side_by_side, ungradable
from training_tables import held_out_for_test, web_radiographs

SHOWN = (
    *("auroc", "auprc", "accuracy", "kappa", "sensitivity", "specificity", "ece", "accepted_share", "accepted_error"),
    *("missed_share", "ap", "ap_ill_only", "froc"),
)
BY_PART = ("auroc", "accepted_share", "missed_share")
SPECIFICITY = 0.9


def tables(reader: Reader, data: Path) -> dict[str, Table]:
    home = results_of(reader, held_out_for_test(data / "bone_fracatlas", reader.targets))
    web = results_of(reader, [c for c in web_radiographs(data) if c.split == "test"])
    assessment = assess(home.table, reader.targets, home.context)
    columns = {e.labelled.target.name: e.metrics | box_metrics(home, e.labelled) for e in assessment.evidence}
    first, outcomes = assessment.evidence[0].labelled, assessment.outcomes[""]
    ours = columns[first.target.name]
    what, result = (
        ("fracture boxes", f"AP {ours['ap']}") if "ap" in ours else ("bone abnormality", f"AUROC {ours['auroc']}")
    )
    headline = (what, f"FracAtlas, {len(first):,}", result, "not measured")
    cleared = f"{outcomes.healthy_clear:.1%} of healthy studies `clear`", f"{outcomes.ill_clear:.1%} of the ill `clear`"
    return {
        "accuracy": [ACCURACY, headline],
        "saved": [SAVED, (f"`{reader.bundle.name}`", *cleared)],
        "home": side_by_side(columns, SHOWN),
        "promises": [
            ("target", "promise", "observed", "verdict"),
            *(
                (check.target or "whole studies", check.promise, f"{check.observed:.1%}", check.verdict)
                for check in assessment.checks
            ),
        ],
        "gate": ungradable({"FracAtlas": home, "`bone_web`": web}),
        "parts": by_body_part(first),
        "web": on_the_web(reader, home, web),
        "boxes": [("box", "FracAtlas", "`bone_web`"), *zip(KINDS, right_boxes(home), right_boxes(web), strict=True)],
    }


def on_the_web(reader: Reader, home: Results, web: Results) -> Table:
    here, there = (LabelledRows.of(each.table, reader.targets[0], reader.calibration.promises) for each in (home, web))
    return [
        (f"`bone_web`, {len(web.images)} images", ""),
        (f"Found, at {SPECIFICITY:.0%} specificity on FracAtlas", f"{found_on_the_web(here, there):.1%}"),
        *side_by_side({"": all_metrics(there) | box_metrics(web, there)}, ("accepted_share", "missed_share", "ap"))[1:],
    ]


def box_metrics(results: Results, labelled: LabelledRows) -> dict[str, Estimate]:
    matched = Located(results.boxes, results.true_boxes).matches(labelled)
    return bootstrap(matched[0].metrics, matched[1], draws=400) if matched else {}


def by_body_part(rows: LabelledRows) -> Table:
    ill = rows.with_ungradable.groupby("body_part").label.sum()
    parts = [
        (each.level, f"{each.size} ({ill[each.level]:.0f})", *(metric_text(key, each.metrics[key]) for key in BY_PART))
        for each in subgroups(rows)
        if each.column == "body_part"
    ]
    return [("body part", "images (ill)", *map(metric_name, BY_PART)), *parts]


def found_on_the_web(home: LabelledRows, web: LabelledRows) -> Estimate:
    """`bone_web` has no normal images, so FracAtlas's set the specificity. The interval resamples both sets."""
    normal = home.where(~home.ill)

    def found(weights: np.ndarray) -> dict[str, float]:
        of_normal, of_web = np.split(weights, [len(normal)])
        threshold = np.quantile(normal.p_ill, SPECIFICITY, weights=of_normal, method="inverted_cdf")
        return {"found": np.average(web.p_ill > threshold, weights=of_web)}

    return bootstrap(found, np.concatenate([normal.patients, web.patients + normal.patients.max() + 1]))["found"]


KINDS = ("solid", "dashed", "dashed, on an image that has a finding")


def right_boxes(results: Results) -> list[str]:
    """For each of `KINDS`, the share of the shown boxes whose centre lies in a true box."""
    boxes = []
    for number, case in enumerate(results.cases):
        study, image = results.find(case.image)
        for answer, card in zip(image.regions[0].answers, study.cards(image), strict=False):
            true = case.boxes_of(answer.target)
            for box in card.boxes:
                x, y = (box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2
                is_right = any(each.x1 <= x <= each.x2 and each.y1 <= y <= each.y2 for each in true)
                boxes.append((number, is_right, card.dashed, bool(true)))
    images, right, dashed, ill = np.array(boxes).T
    shares = [share(right > 0, among > 0, images) for among in (1 - dashed, dashed, dashed & ill)]
    return [f"{each:.0%}, of {each.cases}" for each in shares]

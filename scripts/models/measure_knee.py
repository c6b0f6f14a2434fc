"""The tables of the `knee_kl` model card."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import outline_tables
from demur.anatomy.knee.joint_space import NAMES, Joint
from demur.data.cases import Case
from demur.data.formats.outlines import OutlinedImage, read_outline_table
from demur.data.seen import among, find_near_duplicates, keys_of
from demur.data.sources import load_inputs, load_labelled
from demur.data.splits import group_cases
from demur.evaluation.intervals import bootstrap, share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics, rates
from demur.evaluation.referral import risk_sweep
from demur.evaluation.subgroups import subgroups
from demur.evaluation.verdicts import check_promises
from demur.imaging import Picture, read_image
from demur.inference import Reader
from demur.inference.predictor import RawOutput
from demur.inference.reader import Results
from demur.report.names import of
from kept_outputs import results_of, run_once
from results import ACCURACY, SAVED, Table, side_by_side, ungradable
from training_tables import held_out_for_test

SHOWN = (
    *("qwk", "accuracy", "macro_f1", "auroc", "sensitivity", "specificity", "ece", "set_coverage", "set_size"),
    *("accepted_share", "accepted_error", "missed_share", "unfamiliar_share"),
)
PIXELS = 224  # the width of OAI's crops, to which other knees' widths are scaled
_MIRRORED = 200


def tables(reader: Reader, data: Path) -> dict[str, Table]:
    tested = held_out_for_test(data / "knee_oai", reader.targets)
    results = {
        "OAI test": results_of(reader, tested),
        "India, held out": results_of(reader, unseen_indian(reader, data)),
    }
    sites = {
        name: LabelledRows.of(own.table, reader.targets[0], reader.calibration.promises)
        for name, own in results.items()
    }
    metrics = {f"{name} ({len(rows.with_ungradable):,} knees)": all_metrics(rows) for name, rows in sites.items()}
    (oai, india), (at_oai, in_india), fitted = sites.values(), metrics.values(), reader.calibration.targets[0]
    checks = [(name, check) for name, rows in sites.items() for check in check_promises(rows, fitted)]
    certified = [policy for policy in risk_sweep(oai, fitted) if policy.name == "certified"]
    in_set = rates(oai)
    return {
        "accuracy": [
            ACCURACY,
            ("knee grade", f"OAI, {len(oai):,}", f"kappa {at_oai['qwk']}", "not measured"),
            ("", f"India, {len(india):,}", f"kappa {in_india['qwk']}", ""),
        ],
        "saved": [
            SAVED,
            (
                "`knee_kl`",
                f"{at_oai['accepted_share']:.1%} of OAI's knees accepted",
                f"{at_oai['accepted_error']:.1%} of those",
            ),
        ],
        "sites": side_by_side(metrics, SHOWN),
        "promises": [
            ("site", "promise", "observed", "verdict"),
            *((name, check.promise, f"{check.observed:.1%}", check.verdict) for name, check in checks),
        ],
        "limits": [
            ("certified for an error of", "accepted", "wrong"),
            *((f"{each.risk:.0%}", f"{each.accepted:.1%}", f"{each.error:.1%}") for each in certified[:3]),
        ],
        "grades": [
            ("grade", "graded exactly", "in its set"),
            *(
                (
                    k,
                    f"{share(oai.prediction == k, oai.labels == k, oai.patients):.0%}",
                    f"{in_set[f'set_coverage_{k}']:.0%}",
                )
                for k in range(5)
            ),
        ],
        "sides": [("side", "kappa"), *((group.level, group.metrics["qwk"]) for group in subgroups(oai))],
        "gate": ungradable(results),
        "finder": finder(reader, data),
        "widths": against_outlines(reader, data) + with_the_mirror_image(reader, tested[:_MIRRORED]),
        "widths_by_grade": widths_by_grade(results),
    }


def unseen_indian(reader: Reader, data: Path) -> list[Case]:
    """The knees of which the bundle has seen no copy, mirrored or not. A group of copies counts as one patient."""
    entries = run_once(reader.predictor, load_labelled(data / "knee_india", reader.targets))
    outputs = [entry for entry in entries if isinstance(entry, RawOutput) and entry.instance == 0]
    cases = [output.case for output in outputs]
    groups = group_cases(cases, find_near_duplicates(np.stack([output.image.signature for output in outputs])))
    seen = {key for keys in reader.calibration.seen.values() for key in keys}
    seen_groups = {group for case, group in zip(cases, groups, strict=True) if any(among(keys_of([case]), seen))}
    pairs = zip(cases, groups, strict=True)
    return [replace(case, patient=str(group)) for case, group in pairs if group not in seen_groups]


def finder(reader: Reader, data: Path) -> Table:
    rows = [("films", "with the right number of knees")]
    for kind, path in (("whole films", "knee_whole/knees.csv"), ("strips with both knees", "knee_india/bilateral.csv")):
        films = pd.read_csv(data / path)
        boxes = results_of(reader, load_inputs([data / path], reader.targets)).boxes
        found = boxes.image.value_counts().reindex(films.image, fill_value=0).to_numpy()
        rows.append((kind, of((found == films.get("knees", 2)).sum(), len(films))))
    return rows


def widths(results: Results) -> pd.DataFrame:
    """A row for each knee and compartment, with its grade. The width is at OAI's scale, and NaN if it was left out."""
    rows = []
    for image in results.images:
        for region in (region for region in image.regions if region.view and region.gradable):
            found = {each.name: each.value * PIXELS / region.view.width for each in region.evidence.measurements}
            rows += [(image.name, image.person, region.answers[0].label, name, found.get(name)) for name in NAMES]
    return pd.DataFrame(rows, columns=["image", "person", "grade", "name", "width"]).astype({"width": float})


def true_widths(row: OutlinedImage) -> list[tuple[str, str, float]]:
    masks = row.masks_on(read_image(row.path))
    joint = Joint.of(masks["femur"], masks["tibia"])
    lines = [joint.narrowest(joint.compartment(on_left)) for on_left in (row.side == "L", row.side != "L")]
    return [(str(row.path), name, float(np.ptp(line[:, 1]))) for name, line in zip(NAMES, lines, strict=True)]


def against_outlines(reader: Reader, data: Path, split: str = "test") -> list[tuple[object, ...]]:
    with tempfile.TemporaryDirectory() as folder:
        outline_tables.knees(data, Path(folder)).to_csv(table := Path(folder, "knees.csv"), index=False)
        rows = [row for row in read_outline_table(table, ("femur", "tibia")) if row.split == split]
        truth = pd.DataFrame([each for row in rows for each in true_widths(row)], columns=["image", "name", "true"])
    results = results_of(reader, [Case(str(row.path), row.path, side=row.side) for row in rows])
    found = results.measurements.rename(columns={"value": "width"})
    both = truth.merge(found, "left", ["image", "name"])
    header = ("compared with", "measured", "median difference, px", "rank correlation")
    return [header, *(_agreement(f"held-out outlines, {name[4:]}", both[both.name == name]) for name in NAMES)]


def with_the_mirror_image(reader: Reader, cases: list[Case]) -> list[tuple[object, ...]]:
    """Neither is told its side, so this also tests that the anatomy tells medial from lateral."""

    def mirrored(picture: Picture) -> Picture:
        return replace(picture, pixels=picture.pixels[:, ::-1].copy())

    sideless = [replace(case, side="") for case in cases]
    both = widths(results_of(reader, cases)).rename(columns={"width": "true"})
    both = both.merge(widths(reader.run(sideless, "Mirrored", mirrored)), on=["image", "name"])
    return [_agreement(f"the mirror image, {name[4:]}", both[both.name == name]) for name in NAMES]


def _agreement(title: str, rows: pd.DataFrame) -> tuple[object, ...]:
    pairs = rows[["true", "width"]].dropna().to_numpy()

    def figures(weights: np.ndarray) -> dict[str, float]:
        true, found = np.repeat(pairs, weights.astype(int), 0).T
        return {"error": np.median(np.abs(true - found)), "rank": stats.spearmanr(true, found).statistic}

    estimates = bootstrap(figures, np.arange(len(pairs)))
    return title, f"{len(pairs)} of {len(rows)}", f"{estimates['error']:.2f}", f"{estimates['rank']:.2f}"


def widths_by_grade(results: dict[str, Results]) -> Table:
    rows = [("median width, px", "measured", *(f"grade {grade}" for grade in range(5)))]
    for site, own in results.items():
        for name, knees in widths(own).groupby("name", sort=False):
            measured = knees.dropna(subset="width")
            medians = [_median(measured[measured.grade == grade]) for grade in range(5)]
            rows.append((f"{site}, {name[4:]}", f"{len(measured):,} of {len(knees):,}", *medians))
    return rows


def _median(rows: pd.DataFrame) -> str:
    def median(weights: np.ndarray) -> dict[str, float]:
        return {"median": np.median(np.repeat(rows.width.to_numpy(), weights.astype(int)))}

    return f"{bootstrap(median, pd.factorize(rows.person)[0])['median']:.1f}" if len(rows) >= 5 else "too few"

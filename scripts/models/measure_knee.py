"""Every figure of the `knee_kl` model card:  python scripts/models/measure_knee.py DATA [PART ...]

DATA holds knee_oai, knee_india, knee_whole, bone_fracatlas and fundus_odir. It prints Markdown, and nothing that it
measures is used to choose anything.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

import demur
from demur.data import whole_picture
from demur.data.cases import Case
from demur.data.duplicates import find_near_duplicates
from demur.data.sources import load_inputs, load_labelled
from demur.data.splits import group_cases
from demur.evaluation.agreement import quadratic_kappa
from demur.evaluation.bootstrap import Estimate, share
from demur.evaluation.comparison import paired_differences
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics, confusion_matrix, rates
from demur.evaluation.scores import compare_scores
from demur.evaluation.verdicts import risk_sweep, verdicts
from demur.imaging.picture import stretch
from demur.inference import Reader
from demur.inference.predictor import RawOutput
from demur.report.behaviour import attention
from demur.report.markdown import of, table
from demur.report.names import metric_name, metric_text, score_name
from demur.report.summary import by_subgroup
from demur.uncertainty.statement import ANOTHER_SITE
from demur.workflows.recalibration import calibrate_locally

SHOWN = (
    *("qwk", "accuracy", "macro_f1", "mse", "auroc", "sensitivity", "specificity", "ece", "nll", "brier"),
    *("set_coverage", "set_size", "accepted_share", "accepted_error", "accepted_patient_share", "unfamiliar_share"),
)
HALVINGS = 200


def labelled(reader: Reader, readings: Sequence[RawOutput]) -> LabelledRows:
    return LabelledRows.of(reader.results(readings).table, reader.targets[0], reader.calibration.promises)


def with_and_without_finder(reader: Reader, cases: Sequence[Case]) -> tuple[list[RawOutput], LabelledRows]:
    readings = reader.predictor.run(cases)
    plain = copy.copy(reader.predictor)
    plain.locator = whole_picture
    # Where the finder saw several knees, the first stands for the picture, so that the rows pair up.
    found = labelled(reader, [reading for reading in readings if reading.instance == 0])
    whole = labelled(reader, plain.run(cases))
    metrics = all_metrics(found)
    table(("metric", "value"), [(metric_name(key), metric_text(key, metrics[key])) for key in SHOWN])
    print(f"Without the finder: QWK {all_metrics(whole)['qwk']}, accuracy {rates(whole)['accuracy']:.1%}.")
    print(f"What the finder adds to QWK: {paired_differences(found, whole)['qwk'].estimate:+.3f}.")
    print(f"Warning of another site: {ANOTHER_SITE in reader.results(readings).context.warnings}.\n")
    return readings, found


def oai(reader: Reader, data: Path) -> None:
    cases = [case for case in load_labelled(data / "knee_oai", reader.targets) if case.split == "test"]
    found = with_and_without_finder(reader, cases)[1]
    policies = risk_sweep(found, reader.calibration.targets[0])
    table(
        ("policy", "target", "accepted", "wrong"),
        [(p.name, p.risk, f"{p.accepted:.1%}", f"{p.error:.1%}") for p in policies],
    )
    for name, wrong in (("the OA line", found.wrong), ("the exact grade", found.prediction != found.labels)):
        rows = [(score_name(key), q.aurc, f"{q.against_msp:+.3f}") for key, q in compare_scores(found, wrong).items()]
        table(("score", f"AURC for {name}", "against maximum probability"), rows)
    recalls = [share(found.prediction == grade, found.labels == grade, found.patients) for grade in range(5)]
    coverages = rates(found)
    table(
        ("grade", "recall", "in its set"),
        [(k, f"{recalls[k]:.0%}", f"{coverages[f'set_coverage_{k}']:.0%}") for k in range(5)],
    )
    sides = by_subgroup(found).tables[0]
    table(sides.header, sides.rows)
    print(attention(found).text, "\n")


def india(reader: Reader, data: Path) -> None:
    readings = with_and_without_finder(reader, load_labelled(data / "knee_india", reader.targets))[0]
    # The set repeats some pictures; copies stay in one half, and count as one patient.
    groups = group_cases(
        [r.case for r in readings], find_near_duplicates(np.stack([r.image.signature for r in readings]))
    )
    readings = [replace(r, case=replace(r.case, patient=str(g))) for r, g in zip(readings, groups, strict=True)]
    print(f"{len(set(groups))} different pictures.\n")
    draws = []
    for seed in range(HALVINGS):
        first = np.isin(groups, np.random.default_rng(seed).permutation(groups.max() + 1)[::2])
        halves = [[r for r, own in zip(readings, first, strict=True) if own == wanted] for wanted in (True, False)]
        local = copy.copy(reader)
        local.calibration = calibrate_locally(reader.predictor, halves[0], reader.calibration.promises, [])
        local.familiarity = local.calibration.familiarity
        rest = labelled(local, halves[1])
        measured = rates(rest)
        draws.append(
            {"qwk": quadratic_kappa(confusion_matrix(rest))}
            | {
                key: measured[key].value
                for key in ("accepted_share", "accepted_error", "set_coverage", "unfamiliar_share")
            }
            | {f"Broken: {verdict.promise}": verdict.outcome == "broken" for verdict in verdicts(rest, measured)}
            | {"Under 30% accepted": measured["accepted_share"].value < 0.3}
            | {"Observed error above 10%": measured["accepted_error"].value > 0.1}
            | {"Still warned of another site": ANOTHER_SITE in local.results(halves[1]).context.warnings}
        )
    rows = [
        (key, of(values.sum(), HALVINGS))
        if values.dtype == bool
        else (metric_name(key), metric_text(key, Estimate(values.mean(), *values.quantile([0.025, 0.975]))))
        for key, values in pd.DataFrame(draws).items()
    ]
    table(("on the other half", f"over {HALVINGS} halvings"), rows)


def finder(reader: Reader, data: Path) -> None:
    rows = []
    for path in (data / "knee_whole" / "knees.csv", data / "knee_india" / "bilateral.csv"):
        films = pd.read_csv(path)
        results = reader.results(reader.predictor.run(load_inputs([path], reader.targets)))
        found = results.boxes.image.value_counts().reindex(films.image, fill_value=0).to_numpy()
        rows.append((path.parent.name, of((found == films.get("knees", 2)).sum(), len(films))))
    table(("films", "with the right number of knees"), rows)


def strangers(reader: Reader, data: Path) -> None:
    bones = pd.read_csv(data / "bone_fracatlas" / "labels.csv").query("split == 'test' and body_part == 'hand'")
    photos = pd.read_csv(data / "fundus_odir" / "labels.csv").query("split == 'test'").sample(150, random_state=0)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        made = [Path(folder, f"{n}.png") for n in range(100)]
        for n, path in enumerate(made):
            shape = rng.integers(150, 400, 2)
            noise = stretch(ndimage.gaussian_filter(rng.random(shape), n % 8))
            Image.fromarray((np.full(shape, 13 * n) if n < 20 else 255 * noise).astype(np.uint8)).save(path)
        kinds = {
            "hand and arm radiographs": [data / "bone_fracatlas" / name for name in bones.image],
            "fundus photographs": [data / "fundus_odir" / name for name in photos.image],
            "blanks and noise": made,
        }
        accepted = {
            kind: reader.read(*paths).query("status == 'accepted'").image.nunique() for kind, paths in kinds.items()
        }
    table(("input", "accepted"), [(kind, of(accepted[kind], len(paths))) for kind, paths in kinds.items()])


PARTS: dict[str, Callable[[Reader, Path], None]] = {
    "oai": oai,
    "india": india,
    "finder": finder,
    "strangers": strangers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    arguments = parser.parse_args()
    reader = demur.load("knee_kl")
    for name in arguments.parts or PARTS:
        print(f"## {name}\n")
        PARTS[name](reader, arguments.data)


if __name__ == "__main__":
    main()

"""Every figure of the `knee_kl` model card:  python scripts/models/measure_knee.py DATA RUN [PART ...]

DATA holds the public sets, and RUN is the folder that ship.py trained in. It prints Markdown, and nothing that it
measures is used to choose anything.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import demur
from demur.data.cases import Case
from demur.data.seen import among, find_near_duplicates, keys_of
from demur.data.sources import load_inputs, load_labelled
from demur.data.splits import group_cases
from demur.evaluation.intervals import share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics, rates
from demur.evaluation.referral import compare_scores, risk_sweep
from demur.evaluation.subgroups import subgroups
from demur.evaluation.verdicts import check_promises
from demur.inference import Reader
from demur.inference.predictor import RawOutput
from demur.report.behaviour import branches
from demur.report.names import of, score_name, side_by_side, table
from kept_outputs import results_of, run_once
from strangers import report_strangers, some_images

SHOWN = (
    *("qwk", "accuracy", "macro_f1", "auroc", "sensitivity", "specificity", "ece", "set_coverage", "set_size"),
    *("accepted_share", "accepted_error", "missed_share", "unfamiliar_share"),
)


def labelled(reader: Reader, cases: list[Case]) -> LabelledRows:
    return LabelledRows.of(results_of(reader, cases).table, reader.targets[0], reader.calibration.promises)


def oai_test(reader: Reader, data: Path) -> LabelledRows:
    return labelled(reader, [case for case in load_labelled(data / "knee_oai", reader.targets) if case.split == "test"])


def unseen_indian(reader: Reader, data: Path) -> LabelledRows:
    """The knees of which the bundle has seen no copy, mirrored or not. A group of copies counts as one patient."""
    entries = run_once(reader.predictor, load_labelled(data / "knee_india", reader.targets))
    outputs = [entry for entry in entries if isinstance(entry, RawOutput) and entry.instance == 0]
    cases = [output.case for output in outputs]
    groups = group_cases(cases, find_near_duplicates(np.stack([output.image.signature for output in outputs])))
    seen = {key for keys in reader.calibration.seen.values() for key in keys}
    seen_groups = {group for case, group in zip(cases, groups, strict=True) if any(among(keys_of([case]), seen))}
    pairs = zip(cases, groups, strict=True)
    return labelled(reader, [replace(case, patient=str(group)) for case, group in pairs if group not in seen_groups])


def sites(reader: Reader, data: Path, run: Path) -> None:
    columns = {
        "OAI test": oai_test(reader, data),
        "India, held out": unseen_indian(reader, data),
        "India, trained on OAI alone": unseen_indian(demur.load(run / "oai_only"), data),
    }
    side_by_side(
        {f"{name} ({len(rows.with_ungradable):,} knees)": all_metrics(rows) for name, rows in columns.items()}, SHOWN
    )
    table(("", "validated"), [(name, ", ".join(rows.rows.validated.unique())) for name, rows in columns.items()])


def oai(reader: Reader, data: Path, run: Path) -> None:
    found, fitted = oai_test(reader, data), reader.calibration.targets[0]
    checks = check_promises(found, fitted)
    table(("promise", "observed", "verdict"), [(c.promise, f"{c.observed:.1%}", c.verdict) for c in checks])
    certified = [policy for policy in risk_sweep(found, fitted) if policy.name == "certified"]
    table(("limit", "accepted", "wrong"), [(f"{p.risk:.0%}", f"{p.accepted:.1%}", f"{p.error:.1%}") for p in certified])
    scores = compare_scores(found, found.wrong)
    table(("score", "AURC"), [(score_name(key), quality.aurc) for key, quality in scores.items()])
    recalls = [share(found.prediction == grade, found.labels == grade, found.patients) for grade in range(5)]
    measured = rates(found)
    rows = [(k, f"{recalls[k]:.0%}", f"{measured[f'set_coverage_{k}']:.0%}") for k in range(5)]
    table(("grade", "graded exactly", "in its set"), rows)
    table(("side", "QWK"), [(group.level, group.metrics["qwk"]) for group in subgroups(found)])
    print(f"Patients with every knee accepted: {measured['accepted_patient_share']:.1%}.\n")
    if section := branches(found):
        print(section.text, "\n")


def finder(reader: Reader, data: Path, run: Path) -> None:
    rows = []
    for path in (data / "knee_whole" / "knees.csv", data / "knee_india" / "bilateral.csv"):
        films = pd.read_csv(path)
        boxes = results_of(reader, load_inputs([path], reader.targets)).boxes
        found = boxes.image.value_counts().reindex(films.image, fill_value=0).to_numpy()
        rows.append((path.parent.name, of((found == films.get("knees", 2)).sum(), len(films))))
    table(("films", "with the right number of knees"), rows)


def strangers(reader: Reader, data: Path, run: Path) -> None:
    kinds = {
        "hand and arm radiographs": some_images(data / "bone_fracatlas", "split == 'test' and body_part == 'hand'"),
        "fundus photographs": some_images(data / "fundus_odir"),
    }
    report_strangers(reader, kinds)


PARTS: dict[str, Callable[[Reader, Path, Path], None]] = {
    "sites": sites,
    "oai": oai,
    "finder": finder,
    "strangers": strangers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    arguments = parser.parse_args()
    reader = demur.load("knee_kl")
    for name in arguments.parts or PARTS:
        print(f"## {name}\n")
        PARTS[name](reader, arguments.data, arguments.run)


if __name__ == "__main__":
    main()

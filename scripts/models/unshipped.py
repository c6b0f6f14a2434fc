"""The tables of benchmarks/unshipped.md:  python scripts/models/unshipped.py DATA RUN [TABLE ...]

Some of these models leave a site out, and some are the papers' networks. They are trained as by ship.py, whose RUN
they can share. Repeat the command to resume.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import demur
import measure_bone
import measure_fundus
import measure_knee
import ship
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics
from demur.inference import Reader
from demur.report.names import table
from kept_outputs import results_of
from results import Table, side_by_side
from training_tables import held_out_for_test

Train = Callable[..., Reader]
"""Runs some `demur` commands, unless they have been run, and loads the bundle that the last one wrote."""

ONLY_OAI = {
    "`compact`": ship.train("knee_kl", "oai.csv", "compact_on_oai", "--preset compact"),
    "`gpu`": ship.train("knee_kl", "oai.csv", "convnext_on_oai", "--preset gpu", mirror="false"),
}
WITHOUT_ORIGA = (
    "train-measurer fundus_screening optic_disc --data outlined_discs.csv --steps 500 --out outlined_disc",
    "train-measurer outlined_disc optic_disc --data discs_without_origa.csv --out disc_without_origa",
    "calibrate disc_without_origa --data fundus.csv --out calibrated_without_origa",
)
CLINNET = ship.train(
    *("knee_kl", "knees.csv", "clinnet", "--preset compact --epochs 10"),
    backbone="convnext_tiny.fb_in22k_ft_in1k",
    stage=-1,
    drop_path=0.1,
    memory="true",
    evidential="true",
    learning_rate=0.001,
    backbone_rate_factor=0.25,
    weight_average=0.99,
)
DENSENET = ship.train("bone_abnormality", "fracatlas.csv", "densenet", "--preset paper")


def new_knees(data: Path, train: Train) -> Table:
    readers = {name: train(command) for name, command in ONLY_OAI.items()}
    cases = measure_knee.unseen_indian(readers["`compact`"], data)
    return _scored(readers, cases, "qwk", "accuracy", "auroc", "accepted_share", "accepted_error", "missed_share")


def new_discs(data: Path, train: Train) -> Table:
    reader = train(*WITHOUT_ORIGA)
    cases = held_out_for_test(data / "fundus_origa", reader.targets)
    return measure_fundus.ratios(data, {"origa": results_of(reader, cases)})


def new_bones(data: Path, train: Train) -> Table:
    reader = train(ship.COMMANDS["bone_findings"][0])
    home = results_of(reader, held_out_for_test(data / "bone_fracatlas", reader.targets))
    return measure_bone.on_the_web(reader, home, results_of(reader, load_labelled(data / "bone_web", reader.targets)))


def knee_paper(data: Path, train: Train) -> Table:
    shipped = demur.load("knee_kl")
    readers = {"ClinNet": train(CLINNET), "`gpu`": train(ship.COMMANDS["knee_kl"][0]), "shipped": shipped}
    cases = held_out_for_test(data / "knee_oai", shipped.targets)
    return _scored(readers, cases, "qwk", "accuracy", "macro_f1", "auroc")


def bone_paper(data: Path, train: Train) -> Table:
    shipped = demur.load("bone_abnormality")
    cases = held_out_for_test(data / "bone_fracatlas", shipped.targets)
    return _scored({"`paper`": train(DENSENET), "shipped": shipped}, cases, "auroc", "auprc", "accuracy", "kappa")


def _scored(readers: dict[str, Reader], cases: list[Case], *keys: str) -> Table:
    def metrics(reader: Reader) -> dict[str, Estimate]:
        results = results_of(reader, cases)
        return all_metrics(LabelledRows.of(results.table, reader.targets[0], reader.calibration.promises))

    header, *rows = side_by_side({name: metrics(reader) for name, reader in readers.items()}, keys)
    return [[f"{len(cases):,} images", *header[1:]], *rows]


TABLES = {each.__name__: each for each in (new_knees, new_discs, new_bones, knee_paper, bone_paper)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"by default, all: {', '.join(TABLES)}")
    arguments = parser.parse_args()
    data, run = arguments.data.resolve(), arguments.run.resolve()

    def train(*commands: str) -> Reader:
        *_, last = (ship.demur(command, data, run) for command in commands)
        return demur.load(last)

    for name in arguments.tables:
        header, *rows = TABLES[name](data, train)
        table(header, rows)


if __name__ == "__main__":
    main()

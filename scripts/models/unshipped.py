"""The tables of benchmarks/unshipped.md:  python scripts/models/unshipped.py DATA RUN [TABLE ...]

The shipped models have learnt from nearly every site that could test them. These are trained as ship.py would train
them, but with one site left out, and are scored there. Repeat the command to resume.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import demur
import measure_bone
import ship
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.inference import Reader
from demur.report.names import table
from kept_outputs import results_of
from results import Table

Train = Callable[[str], Reader]
"""Runs a `demur` command, unless it has been run, and loads the bundle that it wrote."""


def new_bones(data: Path, train: Train) -> Table:
    reader = train(ship.COMMANDS["bone_findings"][0])
    home = results_of(reader, _tested(reader, data / "bone_fracatlas"))
    return measure_bone.on_the_web(reader, home, results_of(reader, load_labelled(data / "bone_web", reader.targets)))


def _tested(reader: Reader, folder: Path) -> list[Case]:
    return [case for case in load_labelled(folder, reader.targets) if case.split == "test"]


TABLES = {each.__name__: each for each in (new_bones,)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=f"by default, all: {', '.join(TABLES)}")
    arguments = parser.parse_args()
    data, run = arguments.data.resolve(), arguments.run.resolve()
    for name in arguments.tables:
        header, *rows = TABLES[name](data, lambda command: demur.load(ship.demur(command, data, run)))
        table(header, rows)


if __name__ == "__main__":
    main()

"""The table of benchmarks/unshipped.md:  python scripts/models/unshipped.py DATA RUN

The shipped bone_findings has learnt from both bone sets. This trains its first stage as ship.py would, which sees only
FracAtlas, and scores that on `bone_web`. Repeat the command to resume.
"""

import argparse
from pathlib import Path

import demur
import measure_bone
import ship
from demur.data.sources import load_labelled
from demur.report.names import table
from kept_outputs import results_of
from training_tables import held_out_for_test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    data, run = arguments.data.resolve(), arguments.run.resolve()
    reader = demur.load(ship.demur(ship.COMMANDS["bone_findings"][0], data, run))
    home = results_of(reader, held_out_for_test(data / "bone_fracatlas", reader.targets))
    web = results_of(reader, load_labelled(data / "bone_web", reader.targets))
    header, *rows = measure_bone.on_the_web(reader, home, web)
    table(header, rows)


if __name__ == "__main__":
    main()

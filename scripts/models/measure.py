"""Make every figure of the shipped bundles again:  python scripts/models/measure.py DATA [BUNDLE...]

DATA holds the public sets, as docs/public_data.md lays them out. The figures go to benchmarks/results.json, and from
there into the model cards and the README. Nothing that is measured here is used to choose anything.
"""

import argparse
from pathlib import Path

import demur
import measure_bone
import measure_faults
import measure_fundus
import measure_knee
from results import record

TABLES = {
    "knee_kl": measure_knee.tables,
    "fundus_screening": measure_fundus.tables,
    "bone_abnormality": measure_bone.tables,
    "bone_findings": measure_bone.tables,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundles", nargs="*", default=list(TABLES), help="by default, all four")
    arguments = parser.parse_args()
    for name in arguments.bundles:
        reader = demur.load(name)
        tables = TABLES[name](reader, arguments.data) | measure_faults.tables(reader, arguments.data)
        record(name, reader.calibration.identifier, tables)


if __name__ == "__main__":
    main()

"""Make a shipped bundle's model files again:  python scripts/models/ship.py BUNDLE DATA RUN [--calibrate-only]

DATA holds the public sets, as docs/public_data.md lays them out. The script writes their tables into RUN, runs the
`demur` commands below on them, and copies the result into the bundle. It scores no test row; measure.py does that.
Repeat the command to resume.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import outline_tables
import training_tables
from demur.bundle.folder import Bundle
from demur.data.splits import write_label_table
from demur.inference.graphs import write_manifest

LABELS = {
    "knee_kl": training_tables.knees,
    "fundus_screening": training_tables.fundus_photos,
    "bone_findings": training_tables.bone_radiographs,
    "bone_abnormality": training_tables.bone_radiographs,
}
OUTLINES = {
    "knee_kl": [outline_tables.knees],
    "fundus_screening": [outline_tables.outlined_discs, outline_tables.all_discs, outline_tables.lesions],
}

# Some training images are copies of held-out ones, and are left out.
_TRAIN = "--data labels.csv --out trained --set float16=true --set skip_faulty=true --set score_test=false"
COMMANDS = {
    "knee_kl": [
        f"train knee_kl --preset compact {_TRAIN}",
        "train-measurer trained joint_space --data knees.csv --out measured",
    ],
    "fundus_screening": [
        f"train fundus_screening --preset end_to_end {_TRAIN}",
        "train-measurer trained optic_disc --data outlined_discs.csv --steps 500 --out first_disc",
        "train-measurer first_disc optic_disc --data all_discs.csv --out disc",
        "train-measurer disc lesions --data lesions.csv --out measured",
    ],
    "bone_findings": [f"train bone_findings --preset compact {_TRAIN}"],
    # The backbone has learnt all that the same boxes can teach, so this starts from the shipped bone_findings.
    "bone_abnormality": [
        f"train bone_abnormality --preset compact --finetune-from bone_findings --epochs 1 {_TRAIN} "
        "--set freeze_through=all --set crop_epochs=0 --set steps=400"
    ],
}


def demur(command: str, folder: Path) -> Path:
    """Run a command in `folder`, unless it has been run, and return what it wrote. Training goes on where it was."""
    words = shlex.split(command)
    out = folder / words[words.index("--out") + 1]
    resumes = words[0] == "train" and (out / "training" / "checkpoint.pt").is_file()
    if words[0] == "train" or not (out / "models").is_dir():
        print(f"$ demur {command}", flush=True)
        subprocess.run([sys.executable, "-m", "demur", *words, *["--resume"] * resumes], cwd=folder, check=True)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=COMMANDS)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--calibrate-only", action="store_true", help="keep the shipped weights")
    arguments = parser.parse_args()
    name, data, run = arguments.bundle, arguments.data.resolve(), arguments.run.resolve()
    bundle = Bundle.find(name)

    run.mkdir(parents=True, exist_ok=True)
    write_label_table(LABELS[name](data), run / "labels.csv")
    latest = bundle.root
    if not arguments.calibrate_only:
        for table in OUTLINES.get(name, []):
            table(data, run / "masks").to_csv(run / f"{table.__name__}.csv", index=False)
        for command in COMMANDS[name]:
            latest = demur(command, run)
    # Every recipe keeps its last epoch, so the val rows chose no weights, and may set the thresholds too.
    limits = "--alpha 0.1 --max-error 0.1 --max-missed 0.1"
    calibrated = demur(f"calibrate {shlex.quote(str(latest))} --data labels.csv --pool {limits} --out calibrated", run)
    shutil.copytree(calibrated / "models", bundle.models, dirs_exist_ok=True)
    write_manifest(bundle)


if __name__ == "__main__":
    main()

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
    "knees.csv": training_tables.knees,
    "oai.csv": training_tables.oai_knees,
    "fundus.csv": training_tables.fundus_photos,
    "fracatlas.csv": training_tables.bone_radiographs,
    "bones.csv": training_tables.bone_radiographs_with_web,
}
OUTLINES = {
    "joints.csv": outline_tables.knees,
    "outlined_discs.csv": outline_tables.outlined_discs,
    "all_discs.csv": outline_tables.all_discs,
    "discs_without_origa.csv": outline_tables.discs_without_origa,
    "lesions.csv": outline_tables.lesions,
}
CALIBRATED_ON = {
    "knee_kl": "knees.csv",
    "fundus_screening": "fundus.csv",
    "bone_findings": "fracatlas.csv",
    "bone_abnormality": "fracatlas.csv",
}


def train(bundle: str, table: str, out: str, options: str = "", **settings: object) -> str:
    """Some training images are copies of held-out ones, and are left out."""
    settings |= {"float16": "true", "skip_faulty": "true", "score_test": "false"}
    words = (f"--set {shlex.quote(f'{key}={value}')}" for key, value in settings.items())
    return " ".join(filter(None, (f"train {bundle} --data {table} --out {out}", options, *words)))


def knee_teacher(out: str, options: str = "", **settings: object) -> str:
    return train("knee_kl", "knees.csv", out, f"--preset gpu {options}".strip(), mirror="false", **settings)


COMMANDS = {
    # Three large networks teach a small one. Each of the four takes minutes on a GPU, and hours on a CPU.
    "knee_kl": [
        knee_teacher("convnext"),
        knee_teacher("efficientnet_v2", backbone="tf_efficientnetv2_s.in21k_ft_in1k", backbone_rate_factor=1),
        knee_teacher(
            *("efficientnet_b3", "--epochs 18"),
            backbone="tf_efficientnet_b3.ns_jft_in1k",
            backbone_rate_factor=1,
            image_size=[224, 448],
            learning_rate=0.0015,
        ),
        train(
            *("knee_kl", "knees.csv", "grader", "--preset compact --epochs 100"),
            distil_from='["convnext", "efficientnet_v2", "efficientnet_b3"]',
            distil_weight=12,
            batch_size=128,
            learning_rate=0.004,
            weight_average=0.995,
            mirror="false",
        ),
        # Beside so strong a lesson, the two attention maps hardly learn which of them is medial. This teaches that.
        train(
            *("knee_kl", "knees.csv", "sided", "--preset compact --finetune-from grader --epochs 3"),
            distil_from="grader",
            distil_weight=50,
            batch_size=128,
            learning_rate=0.001,
            backbone_rate_factor=0.1,
            **{"loss::side_weight": 12},
        ),
        "train-measurer sided joint_space --data joints.csv --out joint_space",
    ],
    "fundus_screening": [
        train("fundus_screening", "fundus.csv", "screener", "--preset end_to_end"),
        "train-measurer screener optic_disc --data outlined_discs.csv --steps 500 --out first_disc",
        "train-measurer first_disc optic_disc --data all_discs.csv --out disc",
        "train-measurer disc lesions --data lesions.csv --out lesions",
    ],
    "bone_findings": [
        train("bone_findings", "fracatlas.csv", "fracatlas", "--preset compact"),
        train(
            *("bone_findings", "bones.csv", "with_web"),
            "--preset compact --finetune-from fracatlas --epochs 12",
            crop_epochs=8,
            steps=600,
            learning_rate=0.0006,
        ),
    ],
    # The backbone has learnt all that the same boxes can teach, so this starts from the shipped bone_findings.
    "bone_abnormality": [
        train(
            *("bone_abnormality", "bones.csv", "abnormal"),
            "--preset compact --finetune-from bone_findings --epochs 1",
            freeze_through="all",
            crop_epochs=0,
            steps=400,
        )
    ],
}


def demur(command: str, data: Path, folder: Path) -> Path:
    """Run a command in `folder`, unless it has been run, and return what it wrote. Training goes on where it was."""
    words = shlex.split(command)
    table, out = (folder / words[words.index(option) + 1] for option in ("--data", "--out"))
    if (out / "models" / "calibration.json").is_file():
        return out
    folder.mkdir(parents=True, exist_ok=True)
    if table.name in LABELS:
        write_label_table(LABELS[table.name](data), table)
    else:
        OUTLINES[table.name](data, folder / "masks").to_csv(table, index=False)
    print(f"$ demur {command}", flush=True)
    resumes = words[0] == "train" and (out / "training" / "checkpoint.pt").is_file()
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

    latest = bundle.root
    for command in [] if arguments.calibrate_only else COMMANDS[name]:
        latest = demur(command, data, run)
    # Every recipe keeps its last epoch, so the val rows chose no weights, and may set the thresholds too.
    options = f"--data {CALIBRATED_ON[name]} --pool --alpha 0.1 --max-error 0.1 --max-missed 0.1"
    out = f"calibrated_{name}"  # a folder of the bundle's own name would stand in for it in later commands
    shutil.rmtree(run / out, ignore_errors=True)
    calibrated = demur(f"calibrate {shlex.quote(str(latest))} {options} --out {out}", data, run)
    shutil.copytree(calibrated / "models", bundle.models, dirs_exist_ok=True)
    write_manifest(bundle)


if __name__ == "__main__":
    main()

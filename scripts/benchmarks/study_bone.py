"""The bone paper's two studies:  python scripts/benchmarks/study_bone.py {positions,blind} DATA OUT [--preset P]

positions  trains both bundles with and without positional encoding, and compares the two box heads.
blind      trains bone_abnormality on one body part and tests it on another; --parts gives the pairs.

DATA needs a test split, and for the blind test a body_part column; MURA's layout has both. Without --preset, each
run is cut down to a few minutes on one core. Repeat the command to resume. It prints Markdown.
"""

import argparse
from pathlib import Path
from typing import Any

from demur.bundle.folder import Bundle, RunFolder
from demur.data.sources import load_labelled
from demur.data.splits import write_label_table
from demur.evaluation.comparison import paired_differences
from demur.evaluation.intervals import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import all_metrics
from demur.report.names import metric_text, table
from demur.results.any_model import read_results
from demur.system.files import read_json
from demur.uncertainty import Promises
from demur.workflows.training import train_or_resume

SMALL = {
    "preset": "compact",
    "image_size": [160, 160],
    "normalisation": "local",
    "freeze_through": "layer2",
    "box_head": "none",
    "crop_epochs": 0,
    "epochs": 1,
    "steps": 150,
    "batch_size": 16,
    "rate_factors": {"transformer": 0.3},
    "box_weight": 0.35,
    "augment": {"erase": 0.0},
}


def train(name: str, data: Path, folder: Path, settings: dict[str, Any]) -> RunFolder:
    return train_or_resume(Bundle.find(name), data, folder, settings | {"skip_faulty": True})


def outcomes_of(run: RunFolder) -> LabelledRows:
    return LabelledRows.of(read_results(run.test / "predictions.csv"), run.targets[0], Promises())


def positions(data: Path, out: Path, settings: dict[str, Any]) -> None:
    cases, rows = load_labelled(data, Bundle.find("bone_abnormality").targets), []
    for name, heads in (("bone_abnormality", ["none"]), ("bone_findings", ["slots", "dense"])):
        if heads != ["none"] and not any(case.boxes for case in cases):  # as in MURA
            continue
        for head in heads:
            runs = {}
            for encoded in [False] if head == "dense" else [False, True]:  # its boxes do not pass the transformer
                own = settings | {"box_head": head, "positional_encoding": encoded}
                run = runs[encoded] = train(name, data, out / f"{name}-{head}-{encoded}", own)
                gain = paired_differences(outcomes_of(run), outcomes_of(runs[False]))["auroc"] if encoded else None
                for target, measured in read_json(run.test / "metrics.json").items():
                    cells = [
                        Estimate(**measured[key]) if measured.get(key, {}).get("value") is not None else ""
                        for key in ("auroc", "ap", "ap_ill_only")
                    ]
                    change = f"{gain.estimate:+.3f}" if gain and target == run.targets[0].name else ""
                    rows.append([target, head, "learnt" if encoded else "none", cells[0], change, *cells[1:]])
    table(["target", "box head", "encoding", "AUROC", "gain, paired", "AP", "AP on ill images alone"], rows)


def blind(data: Path, out: Path, settings: dict[str, Any], pairs: list[str]) -> None:
    """Both parts are scored on the table's test rows, so the part that was seen is a fair yardstick."""
    cases, rows = load_labelled(data, Bundle.find("bone_abnormality").targets), []
    for pair in pairs:
        seen, unseen = (side.split("+") for side in pair.split(":"))
        kept = [
            case
            for case in cases
            if case.extras.get("body_part") in seen or (case.extras.get("body_part") in unseen and case.split == "test")
        ]
        name = pair.replace(":", "-to-")
        write_label_table(kept, out / f"{name}.csv")
        labelled = outcomes_of(train("bone_abnormality", out / f"{name}.csv", out / name, settings))
        for parts in (seen, unseen):
            part = labelled.where(labelled.rows.body_part.isin(parts).to_numpy())
            measured = all_metrics(part)
            cells = [metric_text(key, measured[key]) for key in ("auroc", "accuracy", "kappa", "unfamiliar_share")]
            rows.append([" and ".join(seen), " and ".join(parts), f"{len(part)} ({part.ill.sum()})", *cells])
    table(["trained on", "tested on", "images (abnormal)", "AUROC", "accuracy", "kappa", "unfamiliar"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["positions", "blind"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--preset", choices=["paper", "compact"])
    parser.add_argument("--parts", nargs="+", default=["hand:leg", "leg:hand"], metavar="SEEN+SEEN:UNSEEN")
    arguments = parser.parse_args()
    settings = {"preset": arguments.preset} if arguments.preset else SMALL
    if arguments.study == "positions":
        positions(arguments.data, arguments.out, settings)
    else:
        blind(arguments.data, arguments.out, settings, arguments.parts)


if __name__ == "__main__":
    main()

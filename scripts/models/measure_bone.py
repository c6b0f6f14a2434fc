"""Every figure of the two bone model cards:  python scripts/models/measure_bone.py BUNDLE DATA OUT

DATA holds bone_fracatlas and fundus_odir. OUT gets the results and the report. It prints Markdown, and
nothing that it measures is used to choose anything.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import demur
from demur.data.sources import load_inputs, load_labelled
from demur.evaluation.bootstrap import bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.located import Located
from demur.evaluation.subgroups import subgroups
from demur.evaluation.verdicts import verdicts
from demur.inference import Reader
from demur.report.markdown import of, side_by_side, table
from demur.report.names import metric_text
from demur.workflows.evaluation import score

SHOWN = (
    *("auroc", "auprc", "accuracy", "kappa", "sensitivity", "specificity", "ppv", "f1", "ece", "nll", "brier"),
    *("accepted_share", "accepted_error", "unfamiliar_share"),
    *("ap", "ap_ill_only", "froc", "box_precision", "box_recall", "box_iou", "box_auroc"),
)
BY_PART = ("auroc", "accuracy", "kappa", "accepted_share")
STRANGERS = 100


def on_test_rows(reader: Reader, data: Path, out: Path) -> None:
    cases = [case for case in load_labelled(data / "bone_fracatlas", reader.targets) if case.split == "test"]
    results, metrics = score(reader, cases, out)
    side_by_side(metrics, SHOWN)
    located = Located.beside(out / "predictions.csv")
    for target in reader.targets:
        labelled = LabelledRows.of(results, target, reader.calibration.promises)
        held = verdicts(labelled, metrics[target.name])
        table([target.name, "observed", "outcome"], [(v.promise, f"{v.observed:.1%}", v.outcome) for v in held])
        rows = []
        for group in (group for group in subgroups(labelled) if group.column == "body_part"):
            part = labelled.where((labelled.rows[group.column] == group.level).to_numpy())
            matched = located and located.matches(part)
            precision = [bootstrap(matched[0].metrics, matched[1])["ap"]] if matched else [""]
            cells = [metric_text(key, group.metrics[key]) for key in BY_PART]
            rows.append([group.level, f"{group.size} ({part.ill.sum()})", *cells, *precision])
        table([target.name, "images (ill)", *BY_PART, "ap"], rows)


def on_strangers(reader: Reader, data: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        blanks = Path(folder) / "blanks"
        blanks.mkdir()
        for number in range(20):
            pixels = rng.integers(0, 256, (400, 400)) if number % 2 else np.full((400, 400), 12 * number)
            Image.fromarray(pixels.astype(np.uint8)).save(blanks / f"{number}.png")
        negatives = Path(folder) / "negatives"
        negatives.mkdir()
        ill = [c for c in load_labelled(data / "bone_fracatlas", reader.targets) if c.split == "test" and c.boxes]
        for case in ill[:30]:
            ImageOps.invert(Image.open(case.path).convert("L")).save(negatives / case.path.name)
        kinds = {
            "fundus photos": data / "fundus_odir/images",
            "blanks and noise": blanks,
            "negatives of fractures": negatives,
        }
        for kind, place in kinds.items():
            cases = load_inputs([place], reader.targets)
            some = [cases[index] for index in rng.permutation(len(cases))[:STRANGERS]]
            results = reader.run(some).table
            rows.append([kind, of(results[results.status == "accepted"].image.nunique(), len(some))])
    table(["", "accepted"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=["bone_abnormality", "bone_findings"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    reader = demur.load(arguments.bundle)
    on_test_rows(reader, arguments.data, arguments.out)
    on_strangers(reader, arguments.data)


if __name__ == "__main__":
    main()

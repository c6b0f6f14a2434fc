"""The commands for scoring a model on local cases, and calibrating it to them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import demur
from demur.bundle.folder import MODEL_ENDINGS, Bundle
from demur.cli.options import (
    DATA_HELP,
    BundleName,
    Data,
    Device,
    IllFrom,
    Out,
    Overwrite,
    Prices,
    TargetName,
    Unordered,
    costs_from,
    exit_if_refused,
    exit_with,
    given,
)
from demur.system import processes
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError


def evaluate(
    bundle: BundleName,
    data: Data,
    out: Out = None,
    split: Annotated[str | None, Option(help="A split, or all. By default test, or else every unseen image.")] = None,
    robustness: Annotated[bool, Option("--robustness", help="Add the rotation, noise and blur study.")] = False,
    cost: Prices = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Score a bundle on labelled images: predictions.csv, metrics.json, report.html and paper/."""
    found, costs = Bundle.find(bundle), costs_from(cost)
    from demur.workflows import evaluation

    processes.join(found, data, out, split)
    exit_if_refused(evaluation.evaluate(demur.load(found.root, device), data, out, split, robustness, costs, overwrite))


def calibrate(
    source: Annotated[str, Argument(metavar="BUNDLE|PREDICTIONS.csv", help="A bundle, or another model's table.")],
    out: Annotated[Path, Option(help="The folder for the new bundle, or for the table's thresholds.")],
    data: Annotated[Path | None, Option(help=f"For a bundle. {DATA_HELP}")] = None,
    alpha: Annotated[float | None, Option(help="The share of sets that may miss the truth.")] = None,
    max_error: Annotated[float | None, Option(help="The share of accepted answers that may be wrong.")] = None,
    max_missed: Annotated[float | None, Option(help="The share of the ill that may be accepted as healthy.")] = None,
    delta: Annotated[float | None, Option(help="The chance that an unlucky sample breaks a bound.")] = None,
    wrong: Annotated[str | None, Option(help="For grades, what is wrong: side, grade or far.")] = None,
    score: Annotated[str | None, Option(help="What referral uses: a u_ column without the u_, or auto.")] = None,
    seed: Annotated[int, Option(min=0, help="For dividing the patients.")] = 0,
    ill_from: IllFrom = None,
    unordered: Unordered = False,
    target: TargetName = "",
    adapt: Annotated[bool, Option("--adapt", help="Also refit the model's last layer to this site.")] = False,
    pool: Annotated[
        bool, Option("--pool", help="Let the tuning rows set the thresholds too. The promises are then approximate.")
    ] = False,
    device: Device = "auto",
) -> None:
    """Set thresholds on your own labelled cases, without retraining. Rates default to the bundle's, or to 0.1."""
    from demur.uncertainty import Plan
    from demur.uncertainty.statement import statement

    changes = given(alpha=alpha, max_error=max_error, max_missed=max_missed, delta=delta, wrong=wrong, score=score)
    plan, refused = Plan.of_options(seed, adapt, pool), 0
    if Path(source).is_file() and Path(source).suffix.lower() not in MODEL_ENDINGS:
        if data is not None:
            raise DemurError(f"{source} is a table of predictions, which brings its own labels; leave --data out")
        if adapt:
            raise DemurError(f"{source} is a table, which has no features to adapt with; adapt a bundle instead")
        from demur.workflows.calibration import calibrate_table

        calibration = calibrate_table(Path(source), out, changes, plan, ill_from, unordered, target)
        next_step = f"Apply the thresholds with: demur predict {out} NEW_PREDICTIONS.csv"
    else:
        found = Bundle.find(source)
        if data is None or ill_from is not None or unordered or target:
            raise DemurError("a bundle is calibrated on labelled images (--data), and knows its own classes")
        from demur.workflows.calibration import recalibrate

        processes.join(found, data, out, changes)
        calibration, refused = recalibrate(found, data, out, changes, plan, device)
        next_step = f"Check the new bundle on later cases with: demur evaluate {out} --data LATER"
    if processes.rank() == 0:
        print("\n".join(statement(calibration)))
    say(f"{next_step}\n{NOTICE}")
    exit_with(refused > 0)


def report(
    predictions: Annotated[Path, Argument(help="Any model's table: label, and score, prediction or p0, p1, ...")],
    out: Out = None,
    cost: Prices = None,
    ill_from: IllFrom = None,
    unordered: Unordered = False,
    target: TargetName = "",
    overwrite: Overwrite = False,
) -> None:
    """Write report.html, metrics.json, summary.json and paper/ for a table of predictions."""
    from demur.workflows import reporting

    reporting.report(predictions, out, costs_from(cost), ill_from, unordered, overwrite, target)


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, folders of results, or tables. The first is the reference.")],
    out: Out = None,
    target: TargetName = "",
    overwrite: Overwrite = False,
) -> None:
    """Rank models by the reading that they save on the same cases, with paired tests."""
    from demur.workflows import comparison

    comparison.compare(runs, out, overwrite, target)


COMMANDS = (
    evaluate,
    calibrate,
    report,
    compare,
)

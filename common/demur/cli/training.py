"""The commands for training, and checking data for it."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from demur.bundle.folder import Bundle
from demur.cli.options import DATA_HELP, BundleName, Device, Epochs, Out, Preset, Seed, Settings, given, pairs
from demur.system import processes
from demur.system.console import NOTICE, count, say

_DATA_HELP = f"{DATA_HELP} Repeat it for several sites."


def train(
    bundle: BundleName,
    data: Annotated[list[Path] | None, Option(help=f"{_DATA_HELP} With none, the program draws images.")] = None,
    out: Out = None,
    preset: Preset = None,
    epochs: Epochs = None,
    seed: Seed = None,
    finetune_from: Annotated[str | None, Option(metavar="BUNDLE", help="Start from this trained bundle.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, or with the latest.")] = False,
    settings: Settings = None,
) -> None:
    """Train, calibrate and score a bundle. The run's folder is itself a bundle."""
    found = Bundle.find(bundle).trainable()
    named = {"dataset_dir": _texts(data), "output_dir": out, "preset": preset, "epochs": epochs, "seed": seed}
    overrides = pairs(settings) | given(**named, finetune_from=finetune_from, resume=resume or None)
    from demur.workflows.configs import run_config

    run_config(found, "train", overrides)


def check(bundle: BundleName, data: Annotated[Path, Argument(help=DATA_HELP)]) -> None:
    """Audit a data set before training."""
    from demur.workflows import checking

    result = checking.check(Bundle.find(bundle), data)
    for fault in result.faults:
        print(fault.message)
    print(f"{count(len(result.faults), 'fault')}. {result.sizes}")
    raise typer.Exit(int(bool(result.faults)))


def crossval(
    bundle: BundleName,
    data: Annotated[list[Path], Option(help=_DATA_HELP)],
    out: Out = None,
    folds: Annotated[int, Option(help="How many folds of patients.")] = 5,
    leave_out: Annotated[str | None, Option(metavar="COLUMN", help="Instead, hold out each subgroup in turn.")] = None,
    preset: Preset = None,
    epochs: Epochs = None,
    seed: Seed = None,
    settings: Settings = None,
) -> None:
    """Train and score on each fold. Repeat the command with the same --out to resume."""
    found = Bundle.find(bundle).trainable()
    overrides = pairs(settings) | given(preset=preset, epochs=epochs, seed=seed)
    from demur.workflows.crossvalidation import cross_validate

    processes.join(found, data, out, overrides)
    cross_validate(found, data, out, overrides, folds, leave_out)


def ensemble(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Trained runs, or the folder of a cross-validation.")],
    out: Annotated[Path, Option(help="The folder for the new bundle.")],
    data: Annotated[Path | None, Option(help=f"To calibrate on; by default, the runs' own. {DATA_HELP}")] = None,
    device: Device = "auto",
) -> None:
    """Make one calibrated bundle that averages several runs of the same network."""
    from demur.uncertainty.statement import statement
    from demur.workflows.ensembles import write_ensemble

    print("\n".join(statement(write_ensemble(runs, out, data, device))))
    say(f"Use the ensemble with: demur predict {out} IMAGES\n{NOTICE}")


def train_measurer(
    bundle: BundleName,
    name: Annotated[str, Argument(metavar="NAME", help="The bundle's measurer: joint_space, optic_disc or lesions.")],
    data: Annotated[Path, Option(help="A table of images, with a column of masks for each structure.")],
    out: Annotated[Path, Option(help="The folder for the new bundle.")],
    steps: Annotated[int | None, Option(min=1, help="Batches to train on. By default, as the shipped one was.")] = None,
    seed: Annotated[int, Option(min=0, help="For the first weights and the order of images.")] = 0,
    device: Device = "auto",
) -> None:
    """Train the network behind a bundle's measurements or marks, on your own outlines."""
    found = Bundle.find(bundle)
    from demur.workflows import measuring

    say(f"The new bundle is {measuring.train_measurer(found, name, data, out, steps, seed, device)}\n{NOTICE}")


def _texts(paths: list[Path] | None) -> list[str] | None:
    return [str(path) for path in paths] if paths else None


COMMANDS = (
    train,
    check,
    crossval,
    ensemble,
    train_measurer,
)

"""The options that several commands share, and their exit status."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from demur.system import processes
from demur.system.errors import DemurError

if TYPE_CHECKING:
    import pandas as pd

    from demur.evaluation import Costs

DATA_HELP = "A label table, a folder with labels.csv in it, or a folder in a known layout."
_BUNDLE_HELP = "A shipped name, such as knee_kl; a bundle's folder; or MLflow's runs:/ID or models:/NAME/VERSION."

BundleName = Annotated[str, Argument(metavar="BUNDLE", help=_BUNDLE_HELP)]
Out = Annotated[Path | None, Option(help="The folder to write. By default, a new one under runs/.")]
Device = Annotated[str, Option(help="auto, cpu or cuda:N.")]
Port = Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 takes any that is free.")]
Data = Annotated[Path, Option(help=DATA_HELP)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results that are in the folder.")]
Preset = Annotated[str | None, Option(help="paper, compact, demo or auto.")]
Epochs = Annotated[int | None, Option(help="By default, the preset's.")]
Seed = Annotated[int | None, Option(min=0, help="For the splits, the first weights and the order of images.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any key of train.json; repeatable.")]
Prices = Annotated[list[str] | None, Option("--cost", metavar="NAME=COST", help="model, review, false_alarm or miss.")]
IllFrom = Annotated[
    int | None, Option(help="For a table of grades: the first that is disease. By default, the middle.")
]
TargetName = Annotated[
    str, Option(metavar="NAME", help="For a table with no target column: the disease that it is about.")
]
Unordered = Annotated[bool, Option("--unordered", help="For a table: its classes are kinds, not grades.")]


def given(**options: Any) -> dict[str, Any]:
    return {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items() if value is not None
    }


def pairs(texts: list[str] | None) -> dict[str, Any]:
    """Each value as JSON if it is that, and else as text."""
    pairs = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise DemurError(f'"{text}" must have the form name=value')
        try:
            pairs[key] = json.loads(value)
        except ValueError:
            pairs[key] = value
    return pairs


def costs_from(texts: list[str] | None) -> "Costs":
    from demur.evaluation import Costs

    try:
        return Costs(**pairs(texts))
    except TypeError as error:
        raise DemurError("--cost takes model, review, false_alarm or miss and a number, as in miss=500") from error


def exit_if_refused(table: "pd.DataFrame") -> None:
    exit_with((table.status == "refused").any())


def exit_with(refused: bool) -> None:
    """Only the first process exits with 1, or torchrun would stop it before it has finished writing."""
    raise typer.Exit(int(refused and processes.rank() == 0))

"""What a results table cannot say of itself. It is kept beside the table, as `context.json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter

from demur.results.any_model import guess_targets
from demur.results.table import answered
from demur.system.errors import DemurError
from demur.system.files import read_json, write_json
from demur.targets import Target
from demur.uncertainty.calibration import Calibration, from_json, to_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Context:
    """The model's name, the promises that its answers were made under, and the warnings that go with them.

    Args:
        bundle, data: as the user typed them.
        date: on which the images were read, as YYYY-MM-DD.
        seen: how many of the images the model was trained or calibrated on.
        pictures: after an evaluation, the key of each image by its name, by which `demur compare` knows it again.
    """

    model: str
    calibration: Calibration | None = None
    warnings: list[str] = field(default_factory=list)
    bundle: str = field(default="", compare=False)
    data: str = field(default="", compare=False)
    date: str = field(default="", compare=False)
    seen: int = field(default=0, compare=False)
    pictures: dict[str, str] = field(default_factory=dict, compare=False)

    def targets_of(self, table: pd.DataFrame, ill_from: int | None = None, unordered: bool = False) -> list[Target]:
        """Those that the table has labels for: as they were calibrated, or else as its columns suggest."""
        if self.calibration and ill_from is None and not unordered:
            targets = self.calibration.questions
        else:
            targets = guess_targets(table, ill_from, unordered)
        labelled = set(answered(table).dropna(subset="label").target)
        return [target for target in targets if target.name in labelled]

    def save(self, path: Path) -> None:
        """What only a prediction needs of the calibration is left out."""
        calibration = self.calibration and to_json(replace(self.calibration, detector=None, seen={}, adaptation=None))
        write_json(path, {"format_version": FORMAT_VERSION, **vars(self), "calibration": calibration})

    @classmethod
    def beside(cls, table: Path) -> "Context":
        """The context of a table that Demur wrote; for any other, just its name."""
        path = table.with_name("context.json")
        if table.name != "predictions.csv" or not path.is_file():
            return cls(table.name)
        content = read_json(path)
        try:
            if content["format_version"] != FORMAT_VERSION:
                raise ValueError
            context = TypeAdapter(cls).validate_python(content | {"calibration": None})
            return replace(context, calibration=content["calibration"] and from_json(content["calibration"], path))
        except (KeyError, TypeError, ValueError) as error:
            raise DemurError(
                f"{path} is not in a format that this Demur reads; upgrade Demur, or move the file away"
            ) from error

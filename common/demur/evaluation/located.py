"""The boxes that go with a results table: `boxes.csv`, and `true_boxes.csv` where they can be scored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from demur.evaluation.detection import Matches
from demur.evaluation.labelled import LabelledRows
from demur.system.errors import DemurError
from demur.system.files import restore_text, write_table

_CORNERS = ["x1", "y1", "x2", "y2"]


@dataclass(frozen=True)
class Located:
    """`true` is None where boxes cannot be scored: there are no labels, or the model does not locate findings."""

    predicted: pd.DataFrame
    true: pd.DataFrame | None

    def save(self, folder: Path) -> None:
        write_table(folder / "boxes.csv", self.predicted)
        if self.true is not None:
            write_table(folder / "true_boxes.csv", self.true)
        else:
            (folder / "true_boxes.csv").unlink(missing_ok=True)

    @classmethod
    def beside(cls, table: Path) -> "Located | None":
        paths = [table.with_name(name) for name in ("boxes.csv", "true_boxes.csv")]
        if not all(path.is_file() for path in paths):
            return None
        return cls(_read(paths[0], [*_CORNERS, "score"]), _read(paths[1], _CORNERS))

    def matches(self, labelled: LabelledRows) -> tuple[Matches, np.ndarray] | None:
        """With each image's patient. An ill image with no true box is left out: nobody knows where its finding is."""
        if self.true is None:
            return None
        name = labelled.target.name
        predicted, true = (
            {image: rows[columns].to_numpy(float) for image, rows in table[table.label == name].groupby("image")}
            for table, columns in ((self.predicted, [*_CORNERS, "score"]), (self.true, _CORNERS))
        )
        boxed = labelled.rows.image.isin(true).to_numpy()
        if not boxed.any():
            return None
        known = labelled.where(boxed | ~labelled.ill)
        found = [predicted.get(image, np.empty((0, 5))) for image in known.rows.image]
        truths = [true.get(image, np.empty((0, 4))) for image in known.rows.image]
        return Matches.of(found, truths, labelled.target.shown_score), known.patients


def _read(path: Path, numbers: list[str]) -> pd.DataFrame:
    types = {"image": str, "label": str} | dict.fromkeys(numbers, float)
    try:
        table = pd.read_csv(path, usecols=list(types), dtype=types, keep_default_na=False)
    except ValueError as error:
        raise DemurError(f"{path} needs the columns {', '.join(types)}, with numbers for the box ({error})") from error
    return table.assign(image=table.image.map(restore_text))

"""How well predicted boxes find the true ones, and the two tables that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import Ranking, ratio
from demur.imaging.geometry import overlaps
from demur.system.errors import DemurError
from demur.system.files import restore_text, write_table

MATCHING_IOU = 0.5
FALSE_BOXES = (0.125, 0.25, 0.5, 1.0, 2.0)  # for each image, at which the FROC curve is read
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Matches:
    """Every predicted box of one finding, the surest first. Each method takes a weight for each image.

    Args:
        image: the number of the image that a box is on.
        hit: whether it is the surest to overlap some true box by `MATCHING_IOU`, as COCO matches them.
        truths: how many true boxes each image has.
        best: for each image, the sum over its true boxes of their best IoU with a box that counts as shown.
    """

    score: np.ndarray
    image: np.ndarray
    hit: np.ndarray
    truths: np.ndarray
    best: np.ndarray
    shown: float

    @classmethod
    def of(cls, predicted: Sequence[np.ndarray], true: Sequence[np.ndarray], shown: float = 0.0) -> "Matches":
        """For each image, boxes with their scores (N, 5) and true boxes (M, 4). `shown` is the working threshold."""
        rows, best = [], np.zeros(len(true))
        for image, (boxes, truths) in enumerate(zip(predicted, true, strict=True)):
            boxes = boxes[np.argsort(-boxes[:, 4], kind="stable")]
            ious = overlaps(boxes[:, :4], truths)
            best[image] = ious[boxes[:, 4] >= shown].max(0, initial=0).sum()
            for box, iou in zip(boxes, ious, strict=True):
                if hit := iou.max(initial=0) >= MATCHING_IOU:
                    ious[:, iou.argmax()] = 0
                rows.append((box[4], image, hit))
        score, images, hits = np.array(sorted(rows, key=lambda row: -row[0]), float).reshape(-1, 3).T
        return cls(score, images.astype(int), hits.astype(bool), np.array([len(t) for t in true]), best, shown)

    def average_precision(self, weights: np.ndarray) -> float:
        """COCO's: the mean, over 101 recalls, of the best precision at that recall or a higher one."""
        if not (truths := weights @ self.truths):
            return float("nan")
        found, false = self._counts(weights)
        precision = np.maximum.accumulate((found / np.maximum(found + false, 1e-12))[::-1])[::-1]
        return float(np.append(precision, 0)[np.searchsorted(found / truths, _RECALLS)].mean())

    def froc(self, weights: np.ndarray, false_boxes: np.ndarray) -> np.ndarray:
        """The share of true boxes that are found, at each number of false boxes for each image."""
        found, false = self._counts(weights)
        reached = np.append(0, found)[np.searchsorted(false, false_boxes * weights.sum(), side="right")]
        return reached / (weights @ self.truths or np.nan)

    def metrics(self, weights: np.ndarray) -> dict[str, float]:
        own, truths = weights[self.image], weights @ self.truths
        shown = own * (self.score >= self.shown)
        return {
            "ap": self.average_precision(weights),
            "ap_ill_only": self.average_precision(weights * (self.truths > 0)),
            "froc": float(self.froc(weights, np.array(FALSE_BOXES)).mean()),
            "box_iou": ratio(weights @ self.best, truths),
            "box_precision": ratio(shown @ self.hit, shown.sum()),
            "box_recall": ratio(shown @ self.hit, truths),
            "box_auroc": Ranking(self.score, self.hit).areas(own)["auroc"] if len(own) else float("nan"),
        }

    def _counts(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.cumsum(weights[self.image] * self.hit), np.cumsum(weights[self.image] * ~self.hit)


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

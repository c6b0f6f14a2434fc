"""The score that chooses a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from ignite.metrics import Metric, MetricsLambda
from torch import Tensor

from demur.evaluation.detection import Matches
from demur.evaluation.metrics import Ranking, quadratic_kappa
from demur.inference.answers import suppress
from demur.network_outputs import NetworkOutputs
from demur.system import processes
from demur.targets import UNKNOWN, Target

Truth = Mapping[str, Tensor]


class _Row(NamedTuple):
    """What was predicted for one image, its truth, and the number of its site."""

    predicted: np.ndarray
    true: np.ndarray
    site: int = 0


def grading_metrics(classes: int) -> dict[str, Metric]:
    """QWK, which comes first and so is the key metric, and accuracy: of the rounded gamma or the likeliest grade."""

    def grades(outputs: NetworkOutputs[Tensor], truth: Truth) -> list[_Row]:
        if outputs.head == "nig":
            return _rows(outputs.answer[..., 0].nan_to_num().round().clamp(0, classes - 1).long(), truth)
        return _rows(_probabilities(outputs).argmax(-1), truth)

    def mean_of(measure: Callable[[np.ndarray], Any]) -> Metric:
        def over_targets(predicted: np.ndarray, labels: np.ndarray) -> float:
            cells = [(y * classes + p)[y != UNKNOWN] for p, y in zip(predicted, labels, strict=True)]
            counts = [np.bincount(each, minlength=classes**2).reshape(classes, classes) for each in cells if len(each)]
            return _mean([measure(each) for each in counts])

        return _EpochMetric(grades, lambda rows: _within_sites(rows, over_targets))

    return {"qwk": mean_of(quadratic_kappa), "accuracy": mean_of(lambda counts: np.trace(counts) / counts.sum())}


def screening_metrics(targets: Sequence[Target]) -> dict[str, Metric]:
    """The mean AUROC of the targets; and if they have boxes of their own, first the mean of that and the boxes' AP.

    A target of unordered kinds counts with the mean AUROC of each kind against the others.
    """
    auroc = _EpochMetric(
        lambda outputs, truth: _rows(_probabilities(outputs), truth),
        lambda rows: _within_sites(rows, partial(_mean_auroc, targets)),
    )
    if not any(target.boxes == "own" for target in targets):
        return {"auroc": auroc}
    precision = _EpochMetric(_found_and_true, _pooled_precision)
    both = MetricsLambda(lambda area, ap: area if np.isnan(ap) else (area + ap) / 2, auroc, precision)
    return {"auroc_and_ap": both, "auroc": auroc, "ap": precision}


class _EpochMetric(Metric):
    """A `measure` of all the rows that `collect` has taken from the batches of every process."""

    def __init__(
        self, collect: Callable[[NetworkOutputs[Tensor], Truth], list[_Row]], measure: Callable[[Sequence[_Row]], float]
    ) -> None:
        self.collect, self.measure = collect, measure
        super().__init__(lambda output: (output["pred"], output["label"]))

    def reset(self) -> None:
        self.rows: list[_Row] = []

    def update(self, output: tuple[Mapping[str, Tensor], Truth]) -> None:
        self.rows += self.collect(NetworkOutputs.of(output[0]), output[1])

    def compute(self) -> float:
        return self.measure([row for rows in processes.gather(self.rows) for row in rows])


def _rows(predicted: Tensor, truth: Truth) -> list[_Row]:
    sites = truth["site"].tolist() if "site" in truth else [0] * len(predicted)
    return [_Row(*row) for row in zip(predicted.cpu().numpy(), truth["label"].cpu().numpy(), sites, strict=True)]


def _within_sites(rows: Sequence[_Row], measure: Callable[[np.ndarray, np.ndarray], float]) -> float:
    """The mean of each site's own figure, weighted by its rows. A pooled one would reward recognising the site.

    `measure` takes the predictions and the labels, each with the targets on its first axis.
    """
    predicted, labels, sites = (np.array(part) for part in zip(*rows, strict=True))
    masks = [sites == site for site in np.unique(sites)]
    figures = [measure(predicted[mask].swapaxes(0, 1), labels[mask].T) for mask in masks]
    return _mean(np.repeat(figures, [mask.sum() for mask in masks]).tolist())


def _mean(values: Sequence[float]) -> float:
    defined = [value for value in values if not np.isnan(value)]
    return float(np.mean(defined)) if defined else float("nan")


def _probabilities(outputs: NetworkOutputs[Tensor]) -> Tensor:
    """(B, T, K), as a mean over any samples."""
    probabilities = outputs.answer.float().softmax(-1).nan_to_num()
    return probabilities.mean(2) if probabilities.ndim == 4 else probabilities


def _mean_auroc(targets: Sequence[Target], probabilities: np.ndarray, labels: np.ndarray) -> float:
    areas = []
    for target, p, y in zip(targets, probabilities, labels, strict=True):
        classes = list(range(target.classes))
        sides = [classes[target.ill_from :]] if target.ill_from else [[k] for k in classes]
        each = [Ranking(p[:, side].sum(1), np.isin(y, side)).areas(1.0 * (y != UNKNOWN))["auroc"] for side in sides]
        areas.append(_mean(each))
    return _mean(areas)


def _found_and_true(outputs: NetworkOutputs[Tensor], truth: Truth) -> list[_Row]:
    if outputs.candidates is None:
        return []
    candidates, boxes = outputs.candidates.float().cpu().numpy(), truth["boxes"].cpu().numpy()
    return [
        _Row(suppress(candidates[image, target]), boxes[image][boxes[image, :, 4] == target, :4])
        for image, target in torch.nonzero(truth["located"]).tolist()
    ]


def _pooled_precision(rows: Sequence[_Row]) -> float:
    """All findings ranked together, so that the few boxes of a rare one cannot choose the epoch."""
    return Matches.of([row.predicted for row in rows], [row.true for row in rows]).average_precision(np.ones(len(rows)))

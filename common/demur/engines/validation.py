"""The score that chooses a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ignite.metrics import ConfusionMatrix, Metric, MetricsLambda
from torch import Tensor
from torch.nn import functional

from demur.evaluation.agreement import quadratic_kappa
from demur.evaluation.detection import Matches
from demur.evaluation.ranking import Ranking
from demur.inference.findings import suppress
from demur.targets import UNKNOWN, Target

Pair = tuple[Mapping[str, Tensor], Mapping[str, Tensor]]


def grading_metrics(classes: int) -> dict[str, Metric]:
    """QWK, which comes first and so is the key metric, and accuracy: of the rounded gamma or the likeliest grade."""

    def grades(output: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        outputs = output["pred"]
        if "nig" in outputs:
            predicted = outputs["nig"][:, 0, 0].nan_to_num().round().clamp(0, classes - 1).long()
        else:
            predicted = outputs["logits"][:, 0].argmax(1)
        return functional.one_hot(predicted, classes), output["label"]["label"][:, 0]

    confusion = ConfusionMatrix(classes, output_transform=grades)
    return {
        "qwk": MetricsLambda(lambda counts: quadratic_kappa(counts.cpu().numpy()), confusion),
        "accuracy": MetricsLambda(lambda counts: (torch.trace(counts) / counts.sum()).item(), confusion),
    }


def screening_metrics(targets: Sequence[Target]) -> dict[str, Metric]:
    """The mean AUROC of the targets; and if they have boxes of their own, first the mean of that and the boxes' AP."""
    auroc = _MeanAuroc([target.ill_from or 1 for target in targets])
    if not any(target.boxes == "own" for target in targets):
        return {"auroc": auroc}
    precision = _PooledPrecision(_pair)
    both = MetricsLambda(lambda area, ap: area if np.isnan(ap) else (area + ap) / 2, auroc, precision)
    return {"auroc_and_ap": both, "auroc": auroc, "ap": precision}


def _pair(output: Mapping[str, Any]) -> Pair:
    return output["pred"], output["label"]


class _MeanAuroc(Metric):
    def __init__(self, ill_from: Sequence[int]) -> None:
        self.ill_from = ill_from
        super().__init__(_pair)

    def reset(self) -> None:
        self.batches: list[tuple[Tensor, Tensor]] = []

    def update(self, output: Pair) -> None:
        outputs, truth = output
        probabilities = outputs["logits"].float().softmax(-1).nan_to_num().cpu()
        mean = probabilities.mean(2) if probabilities.ndim == 4 else probabilities
        self.batches.append((mean, truth["label"].cpu()))

    def compute(self) -> float:
        probabilities, labels = (torch.cat(part).numpy() for part in zip(*self.batches, strict=True))
        areas = [
            Ranking(probabilities[:, t, ill:].sum(1), labels[:, t] >= ill).areas(1.0 * (labels[:, t] != UNKNOWN))[
                "auroc"
            ]
            for t, ill in enumerate(self.ill_from)
        ]
        defined = [area for area in areas if not np.isnan(area)]
        return float(np.mean(defined)) if defined else float("nan")


class _PooledPrecision(Metric):
    """All findings ranked together, so that the few boxes of a rare one cannot choose the epoch."""

    def reset(self) -> None:
        self.predicted: list[np.ndarray] = []
        self.true: list[np.ndarray] = []

    def update(self, output: Pair) -> None:
        outputs, truth = output
        if "candidates" not in outputs:
            return
        candidates, boxes = outputs["candidates"].cpu().numpy(), truth["boxes"].cpu().numpy()
        for image, target in truth["located"].nonzero().tolist():
            self.predicted.append(suppress(candidates[image, target]))
            self.true.append(boxes[image][boxes[image, :, 4] == target, :4])

    def compute(self) -> float:
        return Matches.of(self.predicted, self.true).average_precision(np.ones(len(self.true)))

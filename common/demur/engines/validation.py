"""The score that chooses a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from ignite.metrics import ConfusionMatrix, Metric, MetricsLambda
from torch import Tensor
from torch.nn import functional

from demur.evaluation.agreement import quadratic_kappa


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

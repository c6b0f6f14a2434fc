"""Split conformal sets (Vovk and others, Algorithmic Learning in a Random World)."""

import math

import numpy as np


def class_scores(probabilities: np.ndarray, prediction: np.ndarray, graded: bool) -> np.ndarray:
    """How badly each class fits, (N, K) in [0, 1]: ``1 - p``, and 0 for the prediction, so no set is empty.

    A grade scores no worse than any grade beyond it, seen from the prediction, so its sets have no holes.
    """
    scores = 1 - probabilities
    if graded:
        upwards = np.minimum.accumulate(scores, axis=1)
        downwards = np.minimum.accumulate(scores[:, ::-1], axis=1)[:, ::-1]
        scores = np.where(np.arange(scores.shape[1]) < prediction[:, None], upwards, downwards)
    scores[np.arange(len(scores)), prediction] = 0
    return scores


def conformal_threshold(scores: np.ndarray, alpha: float) -> float:
    """The ``ceil((n + 1)(1 - alpha))``-th smallest of n scores; 1, which admits every class, if there are fewer."""
    rank = math.ceil(round((len(scores) + 1) * (1 - alpha), 9))
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else 1.0

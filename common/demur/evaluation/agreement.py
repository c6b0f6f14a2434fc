"""Metrics of a confusion matrix (K, K), whose rows are the true classes. NaN stands for undefined."""

import numpy as np


def ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else float("nan")


def quadratic_kappa(confusion: np.ndarray) -> float:
    """``1 - sum(w O) / sum(w E)`` with ``w = (i - j)^2``, and E the counts expected by chance (Cohen, 1968)."""
    grades = np.arange(len(confusion))
    return _kappa(confusion, (grades[:, None] - grades) ** 2)


def kappa(confusion: np.ndarray) -> float:
    return _kappa(confusion, 1 - np.eye(len(confusion)))


def macro_f1(confusion: np.ndarray) -> float:
    """The mean F1 of the classes that occur, as truth or as prediction."""
    sizes = confusion.sum(0) + confusion.sum(1)
    return ratio((2 * np.diag(confusion)[sizes > 0] / sizes[sizes > 0]).sum(), (sizes > 0).sum())


def macro_recall(confusion: np.ndarray) -> float:
    """The mean recall of the classes that truly occur."""
    sizes = confusion.sum(1)
    return ratio((np.diag(confusion)[sizes > 0] / sizes[sizes > 0]).sum(), (sizes > 0).sum())


def _kappa(confusion: np.ndarray, weights: np.ndarray) -> float:
    by_chance = np.outer(confusion.sum(1), confusion.sum(0))
    return 1 - ratio((weights * confusion).sum() * confusion.sum(), (weights * by_chance).sum())

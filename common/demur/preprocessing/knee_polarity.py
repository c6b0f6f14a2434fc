"""Whether a picture of a knee is a negative."""

import numpy as np


def is_negative(band: np.ndarray) -> bool:
    """Whether bone is dark: the middle of a framed knee is bone, and its left and right edges are soft tissue.

    The test is antisymmetric, so a picture and its negative always end up the same.
    """
    columns = band.mean(axis=0)
    edge, quarter = len(columns) // 16, len(columns) // 4
    return bool(columns[quarter:-quarter].mean() < (columns[:edge].mean() + columns[-edge:].mean()) / 2)

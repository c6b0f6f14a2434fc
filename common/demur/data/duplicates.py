"""Find pictures that are copies of each other, even after scaling, recompression, inversion or mirroring."""

from math import isqrt

import numpy as np

_LEAST_CORRELATION = 0.97  # a patient's two eyes, of which one is mirrored, reach 0.94, and two knees 0.80
_BLOCK = 1024

Pairs = list[tuple[int, int]]


def find_near_duplicates(signatures: np.ndarray) -> Pairs:
    """Pairs of rows of `signatures` (N, D) that show the same picture, mirrored or not, as (earlier, later)."""
    return [*find_unmirrored_copies(signatures), *find_mirrored_copies(signatures)]


def find_unmirrored_copies(signatures: np.ndarray) -> Pairs:
    """Each row that repeats an earlier one, with the first that it repeats."""
    vectors = signatures.astype(np.float32)
    return _matches(vectors, vectors)


def find_mirrored_copies(signatures: np.ndarray) -> Pairs:
    """The same for rows that repeat an earlier one with left and right, or top and bottom, exchanged."""
    vectors = signatures.astype(np.float32)
    side = isqrt(vectors.shape[1])
    thumbnails = vectors.reshape(len(vectors), side, side)
    mirrored = (np.flip(thumbnails, axis).reshape(vectors.shape) for axis in (2, 1))
    return list(dict.fromkeys(pair for flipped in mirrored for pair in _matches(vectors, flipped)))


def _matches(earlier: np.ndarray, later: np.ndarray) -> Pairs:
    pairs = []
    for start in range(0, len(later), _BLOCK):
        correlation = later[start : start + _BLOCK] @ earlier[: start + _BLOCK].T
        alike = np.tril(np.abs(correlation) > _LEAST_CORRELATION, start - 1)
        pairs += [(int(alike[row].argmax()), start + int(row)) for row in np.flatnonzero(alike.any(1))]
    return pairs

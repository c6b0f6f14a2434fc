"""Find pictures that are copies of each other, even after scaling, recompression or inversion."""

import numpy as np

_LEAST_CORRELATION = 0.97
_BLOCK = 1024


def find_near_duplicates(signatures: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows of `signatures` (N, D) that show the same picture, as (earlier, later), one for each later row."""
    vectors = signatures.astype(np.float32)
    pairs = []
    for start in range(0, len(vectors), _BLOCK):
        block = vectors[start : start + _BLOCK]
        alike = np.tril(np.abs(block @ vectors[: start + _BLOCK].T) > _LEAST_CORRELATION, start - 1)
        pairs += [(int(alike[row].argmax()), start + int(row)) for row in np.flatnonzero(alike.any(1))]
    return pairs

"""Find pictures that are copies of each other, even after scaling, recompression or inversion."""

import numpy as np
from scipy import ndimage

from demur.imaging.geometry import resize

SIGNATURE_PIXELS = 40
_TWIN_CORRELATION = 0.97
_BLOCK = 1024


def signature(grey: np.ndarray) -> np.ndarray:
    """A unit vector of a thumbnail's fine detail. Coarse shape is left out, since all aligned crops share it."""
    thumbnail = resize(grey, (SIGNATURE_PIXELS, SIGNATURE_PIXELS))
    detail = thumbnail - ndimage.gaussian_filter(thumbnail, 1.0)
    # Without this, one strong edge, such as the film's border, would decide the likeness.
    detail /= np.sqrt(ndimage.gaussian_filter(detail**2, 2.0)) + 0.002
    return (detail.ravel() / max(np.linalg.norm(detail), 1e-2)).astype(np.float16)


def find_twins(signatures: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows of `signatures` (N, D) that show the same picture, as (earlier, later), one for each later row."""
    vectors = signatures.astype(np.float32)
    pairs = []
    for start in range(0, len(vectors), _BLOCK):
        block = vectors[start : start + _BLOCK]
        alike = np.tril(np.abs(block @ vectors[: start + _BLOCK].T) > _TWIN_CORRELATION, start - 1)
        pairs += [(int(alike[row].argmax()), start + int(row)) for row in np.flatnonzero(alike.any(1))]
    return pairs

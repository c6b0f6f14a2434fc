from copy import copy
from types import SimpleNamespace

import numpy as np
import pytest

from demur.imaging import Picture
from demur.workflows.evaluation import robustness_study
from samples import knee

PICTURE = Picture(knee().astype(np.float32) / 255)


def study(picture):
    """With a reader whose table is the altered picture itself."""
    reader = SimpleNamespace(run=lambda _, __, alter: SimpleNamespace(table=(alter or copy)(picture).pixels))
    return robustness_study(reader, ["case"])


def test_each_change_grows_with_its_strength_from_none():
    changes = study(PICTURE)
    assert [name.split()[0] for name in changes] == ["Rotation", "Noise", "Blur"]
    for pictures in changes.values():
        distances = [np.abs(pixels - PICTURE.pixels).mean() for _, pixels in sorted(pictures.items())]
        assert distances[0] == 0 and (np.diff(distances) > 0).all()


def test_noise_has_the_stated_share_of_the_grey_range_as_its_deviation():
    noisy = study(Picture(np.full((100, 100), 0.5, np.float32)))["Noise (% of grey range)"]
    assert [100 * pixels.std() for pixels in noisy.values()] == pytest.approx(list(noisy), rel=0.03)

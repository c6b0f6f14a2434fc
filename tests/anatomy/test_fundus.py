import re

import numpy as np
import pandas as pd
import pytest

from demur.data import PaddedFraming, find_retina
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box, carry
from demur.synthetic.retinas import draw_retina
from samples import knee

RETINA = draw_retina({"dr": 1}, "R", np.random.default_rng(0), 200).astype(np.float32) / 255
FRAMING = PaddedFraming([64, 64], colour=True)
NOISE = np.random.default_rng(0).random((200, 200, 3), np.float32)


def framed(pixels):
    (region,) = find_retina(Picture(pixels))
    assert not region.doubt
    return FRAMING(Picture(pixels), region.box)


def test_wide_borders_and_burnt_in_text_do_not_change_the_crop():
    bordered = np.pad(RETINA, ((30, 70), (250, 120), (0, 0)))
    bordered[5:15, 5:60] = 1
    np.testing.assert_allclose(framed(bordered), framed(RETINA), atol=1e-6)


def test_a_photo_cut_off_above_and_below_keeps_its_scale_and_is_padded_with_zeros():
    whole, cut = framed(RETINA), framed(RETINA[26:-26])
    assert not cut[:, :8].any() and not cut[:, -8:].any()
    assert np.abs(cut - whole)[:, 10:-10].mean() < 0.005


@pytest.mark.parametrize(
    "pixels",
    [
        np.zeros_like(RETINA),
        np.ones_like(RETINA) * np.float32([0.7, 0.3, 0.1]),
        NOISE,
        NOISE * np.float32([1, 0.5, 0.2]),
        RETINA[..., ::-1],
        RETINA[90:110],
        knee().astype(np.float32) / 255,
    ],
    ids=["black", "flat red", "noise", "red noise", "blue", "a strip", "a knee"],
)
def test_a_picture_without_a_retina_gets_a_reason(pixels):
    assert find_retina(Picture(pixels))[0].doubt.startswith("no retina was found: ")


@pytest.mark.parametrize("shape", [(300, 91), (91, 300), (20, 20)])
def test_a_box_carried_through_the_window_lands_on_its_pixels(shape):
    pixels = np.zeros(shape, np.float32)
    spot = np.array([[shape[1] // 5, shape[0] // 2, shape[1] // 2, shape[0] * 4 // 5]])
    pixels[spot[0, 1] : spot[0, 3], spot[0, 0] : spot[0, 2]] = 1
    framing = PaddedFraming([64, 48])
    rows, columns = np.nonzero(framing(Picture(pixels), Box.whole(pixels))[0] > 0.5)
    expected = carry(spot, framing.window(Box.whole(pixels)), Box(0, 0, 48, 64))[0]
    np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], expected, atol=0.6)


@pytest.mark.parametrize(("gap", "axis", "step"), [(0, 1, 1), (30, 1, 1), (10, 0, 1), (10, 1, 3)])
def test_two_photographs_in_one_picture_are_never_read_as_one(gap, axis, step):
    second = np.zeros_like(RETINA)
    small = RETINA[::step, ::step]
    second[: len(small), : len(small)] = small
    between = np.zeros((gap, 200, 3), np.float32).swapaxes(0, axis)
    (region,) = find_retina(Picture(np.concatenate([RETINA, between, second], axis)))
    assert not region.gradable


def blob(x, y, width):
    down, across = np.mgrid[:200, :200] / 200
    return np.exp(-((across - x) ** 2 + (down - y) ** 2) / (2 * width**2)).astype(np.float32)[..., None]


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (RETINA * (1 - (1.5 * blob(0.45, 0.5, 0.15)).clip(max=0.75)), "shadow|unevenly lit"),
        (RETINA + (0.94 - RETINA) * (RETINA[..., :1] > 0.1) * (1.5 * blob(0.5, 1, 0.3)).clip(max=1), "glare"),
    ],
)
def test_a_shadow_on_the_macula_and_flare_from_the_rim_are_not_gradable(pixels, cause):
    (region,) = find_retina(Picture(pixels))
    assert not region.gradable and re.search(cause, region.doubt)


@pytest.mark.slow
def test_the_gate_turns_away_most_of_what_graders_reject_and_little_of_what_they_call_good(data_folder):
    rated = pd.read_csv(data_folder / "fundus_quality/quality.csv")
    lost = rated.image.map(lambda name: not find_retina(read_image(data_folder / "fundus_quality" / name))[0].gradable)
    assert lost[rated.quality == "reject"].mean() >= 0.75 and lost[rated.quality == "good"].mean() <= 0.05

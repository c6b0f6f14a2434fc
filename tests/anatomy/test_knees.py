from pathlib import Path

import numpy as np
import pytest

from demur.anatomy.regions import Region
from demur.data import FrameCache, KneeFraming, whole_picture
from demur.data.cases import Case, match_cases
from demur.imaging import Header, Picture
from demur.imaging.geometry import Box
from samples import PROSTHESIS_NETWORK, film, knee, save_png

WHOLE = Box(0, 0, 160, 160)


@pytest.fixture(scope="module")
def find(shipped):
    return lambda pixels, **header: shipped.predictor.locator(Picture(pixels / np.float32(255), Header(**header)))


def test_a_crop_is_taken_whole(find):
    assert [(region.box, region.side, region.doubt) for region in find(knee())] == [(WHOLE, "", "")]


def test_one_knee_on_a_wide_film_is_found_and_not_halved(find):
    (region,) = find(film([knee()], (700, 900), [(400, 370)]))
    np.testing.assert_allclose(region.box.centre, (450, 480), atol=12)
    assert region.side == "" and 130 < region.box.width < 190


def test_the_knee_on_the_pictures_left_is_the_patients_right(find):
    regions = find(film([knee(side="R"), knee(4, "L")], (500, 600), [(150, 60), (170, 380)]))
    assert [region.side for region in regions] == ["R", "L"]
    np.testing.assert_allclose([region.box.centre for region in regions], [(140, 230), (460, 250)], atol=12)


@pytest.mark.parametrize("pixels", [np.zeros((200, 200)), np.ones((1, 1)), np.eye(3, 4000), np.eye(900, 2)])
def test_a_picture_with_no_knee_is_doubted(find, pixels):
    (region,) = find(255 * pixels.astype(np.float32))
    assert "no knee" in region.doubt


def test_a_thumbnail_is_doubted(find):
    assert "too coarse" in find(knee(pixels=64))[0].doubt


def test_a_header_that_says_lateral_is_believed(find):
    assert "lateral" in find(knee(), view="LL")[0].doubt


def test_a_negative_and_a_dim_copy_give_the_same_frame():
    frame, pixels = KneeFraming([40, 80], PROSTHESIS_NETWORK, 0.555), knee() / np.float32(255)
    for other in (1 - pixels, 0.2 + 0.1 * pixels):
        np.testing.assert_allclose(frame(Picture(other), WHOLE), frame(Picture(pixels), WHOLE), atol=1e-4)


def test_a_margin_changes_nothing_inside_it():
    frame, picture = KneeFraming([40, 80], PROSTHESIS_NETWORK, 0.555), Picture(knee() / np.float32(255))
    np.testing.assert_allclose(frame(picture, WHOLE, 8)[:, 8:-8, 8:-8], frame(picture, WHOLE), atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "found", "expected"),
    [
        ({"L": 1, "R": 3}, "RL", [("R", 3), ("L", 1)]),
        ({"": 2}, "RL", [("R", None), ("L", None)]),
        ({"": 2, "L": 1}, "RL", [("R", 2), ("L", 1)]),
        ({"L": 1}, "RL", [("R", None), ("L", 1)]),
        ({"L": 1}, [""], [("L", 1)]),
        ({"L": 1, "R": 3}, [""], [("L", 1), ("R", 3)]),
    ],
)
def test_a_label_goes_only_to_the_knee_that_it_is_about(rows, found, expected):
    cases = [Case("film", Path("film"), {"kl": grade}, side=side) for side, grade in rows.items()]
    pairs = match_cases(cases, [Region(WHOLE, "knee", side=side) for side in found])
    assert [(case.side, case.labels.get("kl")) for case, _ in pairs] == expected
    assert all(bool(region.doubt) == (len(rows) > len(found)) for _, region in pairs)


def test_a_headers_side_counts_only_for_a_single_knee():
    cases = [Case("film", Path("film"), {"kl": 2}, both_sides=True)]
    assert [case.side for case, _ in match_cases(cases, [Region(WHOLE)], "R")] == ["R"]
    both = match_cases(cases, [Region(WHOLE, side=side) for side in "RL"], "R")
    assert [(case.side, case.labels) for case, _ in both] == [("R", {"kl": 2}), ("L", {"kl": 2})]


def test_one_knee_beside_a_leg_with_no_joint_is_doubted_but_not_beside_air(find):
    alone, beside = (
        film([knee(), np.full((160, 160), grey, np.uint8)], (400, 600), [(120, 60), (120, 380)]) for grey in (0, 220)
    )
    assert [region.doubt for region in find(alone)] == [""]
    assert "two legs" in find(beside)[0].doubt


def test_the_cache_frames_a_file_once_and_again_if_it_or_its_entry_changes(tmp_path):
    calls = []

    def locator(picture):
        calls.append(picture)
        return whole_picture(picture)

    cache, path = (
        FrameCache(tmp_path / "cache", locator, KneeFraming([16, 32], PROSTHESIS_NETWORK)),
        save_png(tmp_path / "a.png", knee()),
    )
    cache.summarise(path), cache.summarise(path)
    assert len(calls) == 1
    next(cache.folder.iterdir()).write_bytes(b"PK")
    cache.summarise(path)
    before = cache.frame(path, 0)
    cache.summarise(save_png(path, knee(4)))
    assert len(calls) == 3 and not np.array_equal(cache.frame(path, 0), before)

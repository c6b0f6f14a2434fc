import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from demur.anatomy.bone import whole_radiograph
from demur.anatomy.fundus.locator import find_retina
from demur.anatomy.knee.finder import KneeFinder
from demur.anatomy.knee.framing import KneeFraming
from demur.anatomy.measures import blockiness, measure_detail
from demur.anatomy.regions import Region, find_regions, whole_picture
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box
from demur.imaging.picture import to_unit_range
from demur.synthetic import degradations as by
from demur.synthetic.bones import FINDINGS, draw_bone
from demur.synthetic.degradations import degrade
from demur.synthetic.retinas import DISEASES, draw_retina
from samples import PROSTHESIS_NETWORK, film, knee


def picture(pixels):
    return Picture(to_unit_range(pixels))


def as_knee_crop(picture):
    return find_regions(picture, whole_picture, KneeFraming([48, 96], PROSTHESIS_NETWORK))


def with_prosthesis(pixels):
    """A femoral component, a tibial tray and its stem, on a knee of 160 pixels."""
    y, x = np.mgrid[:160, :160]
    femoral = ((x - 80) / 58) ** 4 + ((y - 55) / 32) ** 4 < 1
    notch = np.hypot(x - 80, y - 88) < 13
    tibial = ((abs(x - 80) < 58) & (abs(y - 101) < 5)) | ((abs(x - 80) < 10) & (abs(y - 122) < 24))
    return np.where(femoral & ~notch | tibial, 255, 0.7 * pixels).astype(np.uint8)


RETINA = picture(draw_retina({"dr": 1}, "R", np.random.default_rng(0), 224))
LIMB = picture(draw_bone(["fracture"], np.random.default_rng(0), pixels=256)[0])
KNEE = picture(knee())
GATES = {"fundus": (find_retina, RETINA), "limb": (whole_radiograph, LIMB), "knee": (as_knee_crop, KNEE)}
EVERYWHERE = np.ones((128, 128), bool)


@pytest.fixture(scope="module")
def find(shipped):
    return lambda pixels: shipped.predictor.locator(picture(pixels))


def test_the_sharpness_of_a_wave_is_the_inverse_of_a_gaussians_response_to_it():
    y, x = np.mgrid[:128, :128]
    frequency = 2 * np.pi / 8
    wave = np.cos(frequency * x) + np.cos(frequency * y)
    inside = np.pad(np.ones((112, 112), bool), 8)
    assert measure_detail(wave, inside).sharpness == pytest.approx(0.25 * np.exp(frequency**2 / 2), rel=0.01)


def test_the_noise_estimate_is_the_standard_deviation_that_was_added():
    detail = measure_detail(np.random.default_rng(0).normal(0.5, 0.03, (128, 128)), EVERYWHERE)
    assert detail.noise * detail.contrast == pytest.approx(0.03, rel=0.05)


def test_jpeg_blocks_are_found_wherever_their_grid_starts():
    texture = 0.5 + ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 4)
    assert blockiness(texture) < 1.2 and blockiness(by.compress(texture, 10)[3:, 5:]) > 2


@pytest.mark.parametrize(
    ("anatomy", "degradation", "strength", "cause"),
    [
        ("fundus", by.blur, 1, "too blurred"),
        ("fundus", by.motion_blur, 6, "too blurred"),
        ("fundus", by.expose, 0.12, "too dark"),
        ("fundus", by.expose, 4, "overexposed"),
        ("fundus", by.haze, 95, "too hazy"),
        ("fundus", by.add_noise, 8, "too noisy"),
        ("fundus", by.black_out, 25, "part of the field"),
        ("fundus", by.black_out, 50, "part of the field"),
        ("fundus", by.cut_away, 40, "part of the field"),
        ("fundus", by.downscale, 64, "too small"),
        ("fundus", by.compress, 8, "too heavily compressed"),
        ("limb", by.blur, 1, "too blurred"),
        ("limb", by.motion_blur, 6, "too blurred"),
        ("limb", by.expose, 4, "the bone is solid white"),
        ("limb", by.expose, 0.1, "too dark"),
        ("limb", by.clip_shadows, 80, "too dark"),
        ("limb", by.add_noise, 8, "too noisy"),
        ("limb", by.downscale, 64, "too small"),
        ("limb", by.compress, 8, "too heavily compressed"),
        ("knee", by.blur, 2, "too blurred"),
        ("knee", by.expose, 2, "the bone is solid white"),
        ("knee", by.expose, 0.1, "too dark"),
        ("knee", by.black_out, 45, "part of the joint is black"),
        ("knee", by.add_noise, 15, "too noisy"),
        ("knee", by.compress, 5, "too heavily compressed"),
    ],
)
def test_a_poor_image_is_ungradable_with_its_cause_and_what_to_do(anatomy, degradation, strength, cause):
    locate, sharp = GATES[anatomy]
    (region,) = locate(degrade(sharp, degradation, strength))
    assert region.doubt.startswith(cause) and ": " in region.doubt
    assert not region.gradable and region.suits and not region.empty


@pytest.mark.parametrize("anatomy", GATES)
@pytest.mark.parametrize(("degradation", "strength"), [(by.expose, 0.6), (by.compress, 85), (by.add_noise, 0.5)])
def test_a_slight_fault_costs_nothing(anatomy, degradation, strength):
    locate, sharp = GATES[anatomy]
    assert [region.doubt for region in locate(degrade(sharp, degradation, strength))] == [""]


def test_a_black_patch_inside_the_field_is_a_missing_part():
    pixels = RETINA.pixels.copy()
    pixels[75:150, 75:150] = 0
    assert find_retina(Picture(pixels))[0].doubt.startswith("part of the field")


def test_the_images_of_the_demos_pass_their_gates():
    rng = np.random.default_rng(0)
    for seed in range(25):
        retina = draw_retina({name: rng.random() for name in DISEASES}, "L", rng)
        limb, _ = draw_bone(FINDINGS[: seed % 4], rng, rng.uniform(0.09, 0.17))
        regions = find_retina(picture(retina)) + whole_radiograph(picture(limb))
        regions += as_knee_crop(picture(knee(seed / 6, seed=seed)))
        assert [region.doubt for region in regions] == [""] * 3


@pytest.mark.parametrize("locate", [find_retina, whole_radiograph, whole_picture, as_knee_crop])
@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 3), (2, 900), (200, 200), (200, 200, 3)])
def test_a_blank_or_tiny_picture_has_nothing_to_grade(locate, shape):
    (region,) = locate(Picture(np.full(shape, 0.5, np.float32)))
    assert region.empty and region.doubt and not region.gradable


@pytest.mark.parametrize("locate", [find_retina, whole_radiograph, as_knee_crop])
@pytest.mark.parametrize("shape", [(16, 16), (16, 3000), (3000, 17), (40, 40, 3), (120, 100, 3), (200, 200)])
def test_noise_of_any_shape_is_ungradable(locate, shape):
    assert not locate(Picture(np.random.default_rng(0).random(shape, np.float32)))[0].gradable


@pytest.mark.parametrize("locate", [whole_radiograph, as_knee_crop])
def test_a_fundus_photograph_gets_no_answer_as_a_radiograph(locate):
    (region,) = locate(RETINA)
    assert region.empty and not region.suits


def test_a_negative_limb_is_called_a_negative_and_not_too_bright():
    assert "negative" in whole_radiograph(Picture(1 - LIMB.pixels))[0].doubt


@pytest.mark.parametrize("form", [lambda pixels: pixels, lambda pixels: 255 - pixels], ids=["film", "negative"])
def test_a_prosthesis_is_named_and_gets_no_grade_with_the_finder_or_without(find, form):
    pixels = form(with_prosthesis(knee()))
    for (region,) in (find(pixels), as_knee_crop(picture(pixels))):
        assert "prosthesis" in region.doubt and region.empty and region.suits


def test_a_prosthesis_is_named_where_no_joint_is_found(find):
    (region,) = find(np.rot90(with_prosthesis(knee())).copy())
    assert region.doubt.startswith("no knee joint") and "prosthesis" in region.doubt


def test_the_knee_beside_a_prosthesis_keeps_its_grade_and_its_side(find):
    right, left = find(film([with_prosthesis(knee(side="R")), knee()], (300, 500), [(70, 40), (70, 300)]))
    assert (right.side, right.empty, left.side, left.doubt) == ("R", True, "L", "")


def test_only_the_blurred_one_of_two_knees_is_ungradable(find):
    blurred = ndimage.gaussian_filter(knee(side="R"), 2)
    right, left = find(film([blurred, knee()], (300, 500), [(70, 40), (70, 300)]))
    assert right.doubt.startswith("too blurred") and left.gradable


@pytest.mark.parametrize(("score", "graded"), [(0.95, False), (0.999, True)])
def test_a_joint_that_only_just_passes_for_a_knee_gets_no_grade(monkeypatch, score, graded):
    finder = KneeFinder(np.zeros_like, PROSTHESIS_NETWORK)
    monkeypatch.setattr(finder, "search", lambda grey: [Region(Box.whole(grey), "knee", score)])
    assert [region.empty for region in finder(KNEE)] == [not graded]


def test_a_film_too_poor_for_its_joint_to_be_found_stays_in_its_study(find):
    (region,) = find(ndimage.gaussian_filter(knee(), 14))
    assert region.box == Box(0, 0, 160, 160) and region.empty and region.suits and "blurred" in region.doubt


def test_real_photographs_pass_when_sharp_at_224_pixels_and_fail_when_blurred(data_folder):
    names = pd.read_csv(data_folder / "fundus_idrid/labels.csv").image[:20]
    photographs = [read_image(data_folder / "fundus_idrid" / name) for name in names]
    small, blurred = (
        sum(find_retina(degrade(photograph, *change))[0].gradable for photograph in photographs)
        for change in ((by.downscale, 224), (by.blur, 0.5))
    )
    assert small >= 18 and blurred <= 2


def test_real_prostheses_get_no_grade(data_folder, shipped):
    kinds = pd.read_csv(data_folder / "knee_ungradable/kinds.csv")
    frontal = kinds.image[kinds.kind == "prosthesis, frontal"]
    table = shipped.read(*(data_folder / "knee_ungradable" / name for name in frontal))
    assert table.prediction.isna().mean() >= 0.9 and "accepted" not in set(table.status)

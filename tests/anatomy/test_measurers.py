"""The geometry of each measurer. Its network is replaced by one that knows what was drawn."""

import numpy as np
import pytest
from scipy import special

from demur.anatomy.fundus.disc import NO_DISC, TOO_WIDE, OpticDisc
from demur.anatomy.fundus.lesions import Lesions
from demur.anatomy.knee.joint_space import JointSpace
from demur.anatomy.regions import Region
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box
from samples import save_dicom

FEMUR, TIBIA, METAL = 0.45, 0.6, 1.0


def joint(left=6, right=10, scale=1):
    """Two slabs with a gap of so many pixels on each side, narrower at the very edge, where it is not measured."""
    pixels = np.full((224, 224), 0.1, np.float32)
    pixels[:118, 12:212], pixels[118 + left :, 12:112], pixels[118 + right :, 112:212] = FEMUR, TIBIA, TIBIA
    pixels[120:, 12:24] = TIBIA
    pixels[223, 223] = METAL  # a marker, so that the grey levels are the same with a screw as without
    pixels[190:200, 100:110] = METAL
    return np.kron(pixels, np.ones((scale, scale), np.float32))


def knowing_bones(like_a_left_knee=0.99):
    def network(frames):
        grey = 0.1 + 0.9 * frames[0, 0]
        lower = np.arange(len(grey))[:, None] > 60
        femur, tibia = ((grey - 0.1) / (level - 0.1) for level in (FEMUR, TIBIA))
        medial = np.where(np.arange(224) < 112, like_a_left_knee, 1 - like_a_left_knee) * np.ones_like(grey)
        return special.logit(np.clip([femur * ~lower, tibia * lower, medial], 1e-4, 1 - 1e-4))[None]

    return JointSpace(network)


def widths(picture, side="", measurer=None):
    evidence = (measurer or knowing_bones())(picture, Region(Box.whole(picture.pixels), side=side))
    return {each.name: (each.value, each.unit) for each in evidence.measurements}, evidence


@pytest.mark.parametrize("scale", [1, 3])
def test_a_width_is_the_least_gap_of_its_compartment_in_the_files_pixels(scale):
    found, evidence = widths(Picture(joint(scale=scale)))
    assert found["jsw_medial"] == (pytest.approx(6 * scale, abs=0.25 * scale), "px")
    assert found["jsw_lateral"] == (pytest.approx(10 * scale, abs=0.25 * scale), "px")
    ((top, bottom),) = evidence.measurements[0].lines
    assert 12 + 0.15 * 200 <= top[0] / scale <= 12 + 0.35 * 200
    assert (top[1] / scale, bottom[1] / scale) == pytest.approx((118, 124), abs=0.2)


@pytest.mark.parametrize(
    ("tags", "medial", "note"),
    [
        ({"ImagerPixelSpacing": [0.4, 0.4]}, (2.4, "mm"), "at the detector"),
        ({"ImagerPixelSpacing": [0.4, 0.4], "PixelSpacing": [0.4, 0.4]}, (2.4, "mm"), "at the detector"),
        (
            {"ImagerPixelSpacing": [0.4, 0.4], "PixelSpacing": [0.35, 0.35]},
            (2.1, "mm"),
            "as the header states",
        ),
        ({"PixelSpacing": [0.4, 0.4]}, (2.4, "mm"), "does not say"),
        ({"PixelSpacing": [1, 1]}, (6, "px"), "cannot be that of a knee"),
        ({}, (6, "px"), "gives no scale"),
    ],
)
def test_millimetres_come_only_from_a_header_that_can_be_right(tags, medial, note, tmp_path):
    picture = read_image(save_dicom(tmp_path / "a.dcm", (joint() * 250).astype(np.uint8), **tags))
    found, evidence = widths(picture)
    assert found["jsw_medial"] == (pytest.approx(medial[0], abs=0.11), medial[1])
    assert note in evidence.measurements[0].note


def test_a_line_lies_on_the_stored_pixels_of_a_mirrored_film(tmp_path):
    stored = (joint()[:, ::-1] * 250).astype(np.uint8)
    _, evidence = widths(read_image(save_dicom(tmp_path / "a.dcm", stored, PatientOrientation=["R", "F"])))
    (x, top), (_, bottom) = evidence.measurements[0].lines[0]
    assert x > 112 and (stored[round(top) : round(bottom), int(x)] == 25).all() and round(bottom - top) == 6


@pytest.mark.parametrize(
    ("side", "like_a_left_knee", "medial"),
    [("", 0.99, 6), ("", 0.01, 10), ("R", 0.5, 10), ("L", 0.5, 6), ("", 0.6, None), ("R", 0.99, None)],
)
def test_medial_is_told_by_the_side_or_the_anatomy_and_never_guessed(side, like_a_left_knee, medial):
    found, evidence = widths(Picture(joint()), side, knowing_bones(like_a_left_knee))
    if medial is None:
        assert not found and set(evidence.left_out) == {"jsw_medial", "jsw_lateral"}
    else:
        assert found["jsw_medial"][0] == pytest.approx(medial, abs=0.2)


def test_a_compartment_with_metal_or_a_broken_outline_is_left_out_with_its_reason():
    screwed, broken = joint(), joint()
    screwed[100:140, 55:65], broken[100:118, 150:160] = METAL, 0.1
    for pixels, name, reason in ((screwed, "jsw_medial", "metal"), (broken, "jsw_lateral", "broken")):
        found, evidence = widths(Picture(pixels))
        assert list(evidence.left_out) == [name] and reason in evidence.left_out[name] and len(found) == 1


def retina(disc_at=(300, 200), cup=0.6):
    down, across = np.indices((400, 400)) + 0.5
    from_disc = np.hypot(across - disc_at[0], down - disc_at[1])
    field = np.hypot(across - 200, down - 200) < 200
    return Picture(
        np.dstack([0.6 * field, (from_disc < 32) * field, (from_disc < 32 * cup) * field]).astype(np.float32)
    )


def by_colour(frames):
    return special.logit(frames[:, 1:].clip(1e-4, 1 - 1e-4))


@pytest.mark.parametrize("cup", [0.3, 0.8])
def test_the_ratio_is_the_cups_height_over_the_discs(cup):
    evidence = OpticDisc(by_colour)(retina(cup=cup), Region(Box(0, 0, 400, 400)))
    assert evidence.measurements[0].value == pytest.approx(cup, abs=0.03) and not evidence.doubt
    for outline, radius in zip(evidence.outlines, (32, 32 * cup), strict=True):
        assert np.hypot(*(np.array(outline.points) - (300, 200)).T) == pytest.approx(radius, abs=1.2)


def test_a_photograph_without_a_whole_disc_gets_no_ratio_and_is_doubted():
    absent, cut_off = (OpticDisc(by_colour)(retina(at), Region(Box(0, 0, 400, 400))) for at in ((900, 0), (392, 200)))
    assert absent.doubt == NO_DISC and not absent.measurements
    assert cut_off.doubt == NO_DISC and not cut_off.measurements


def test_a_photograph_of_a_field_twice_as_wide_is_doubted():
    wide = np.pad(retina().pixels, ((200, 200), (200, 200), (0, 0)))
    evidence = OpticDisc(by_colour)(Picture(wide), Region(Box.whole(wide)))
    assert evidence.doubt == TOO_WIDE and not evidence.measurements


def test_each_sure_lesion_gets_a_ring_around_it_and_a_faint_one_none():
    pixels = np.zeros((1024, 1024, 3), np.float32)
    pixels[60:, 60:, 0], pixels[:20, :20, 1] = 0.5, 1  # the field of view, and a speck outside it
    pixels[300:320, 500:540, 1], pixels[700:716, 200:216, 2], pixels[100:116, 100:116, 1] = 1, 0.98, 0.6
    outlines = Lesions(by_colour)(Picture(pixels), Region(Box.whole(pixels))).outlines
    assert [each.label for each in outlines] == ["haemorrhage", "exudate"]
    ring = np.array(outlines[0].points)
    assert ring.mean(0) == pytest.approx((520, 310), abs=2) and (np.ptp(ring, axis=0) > (40, 20)).all()

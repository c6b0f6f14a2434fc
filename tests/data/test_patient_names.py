"""Patients that only the files' names give."""

from pathlib import PurePath

import numpy as np
import pytest

from demur.data.patient_names import patients_in
from demur.data.sources import load_inputs
from samples import save_dicom, save_png


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        ("786_left.jpg 786_right.jpg 787_left.jpg", ["786", "786", "787"]),
        ("1222_OD_1.jpg 1222_OS_2.jpg", ["1222", "1222"]),
        ("p1/left.jpg p1/right.jpg p2/L.png", ["p1", "p1", "p2"]),
        ("may/1_left.jpg june/1_left.jpg", ["may/1", "june/1"]),
        ("knee_left_1.png knee_left_2.png normal.png tumor.png photos.png", [""] * 5),
        (" ".join(f"study2_left_{number}.png" for number in range(9)), [""] * 9),
    ],
)
def test_a_patient_is_what_stands_before_the_side(names, patients):
    assert patients_in([PurePath("top", name) for name in names.split()], PurePath("top")) == patients


def test_a_header_wins_over_a_name(tmp_path):
    pixels = np.zeros((8, 8), np.uint8)
    save_png(tmp_path / "7_left.png", pixels)
    save_dicom(tmp_path / "7_right.dcm", pixels, "MONOCHROME2", PatientID="P9")
    named, with_header = load_inputs([tmp_path], [])
    assert (named.patient, named.side) == ("7", "L") and with_header.patient != "7"

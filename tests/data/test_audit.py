import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

from demur.data.audit import audit
from demur.data.cases import Case
from demur.data.seen import among, find_near_duplicates, image_keys
from demur.data.sources import load_labelled
from demur.data.splits import draw_splits
from demur.imaging import read_image
from demur.imaging.picture import signature, stretch
from samples import KL, run_cli, save_dicom, save_png

SHARES = {"val": 0.2, "calibration": 0.2, "test": 0.2}


def picture(seed):
    return (255 * stretch(ndimage.gaussian_filter(np.random.default_rng(seed).random((120, 120)), 2))).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate("abcd"):
        save_png(tmp_path / f"{name}.png", picture(seed))
    Image.fromarray(255 - picture(0)).resize((90, 90)).save(tmp_path / "copy_of_a.jpg", quality=85)
    Image.fromarray(picture(0)[:, ::-1]).resize((90, 90)).save(tmp_path / "mirror.jpg", quality=85)
    save_png(tmp_path / "flip.png", picture(1)[::-1])
    (tmp_path / "empty.png").touch()
    return tmp_path


def faults(folder, rows, patient="patient"):
    (folder / "labels.csv").write_text(f"image,kl,{patient},split\n" + rows.replace(" ", "\n"))
    return [fault.message for fault in audit(load_labelled(folder, [KL]), [KL], None, 0).faults if fault.cases]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a.png,0,1,train b.png,1,2,test", []),
        ("a.png,0,1,train gone.png,0,2,train empty.png,0,3,val", ["row 3 (gone.png): there is no such", "is empty"]),
        ("a.png,0,1,train b.png,1,1,test", ["one patient is in two splits: row 2 (a.png) in train, row 3"]),
        ("a.png,0,1,train b.png,0,3,val copy_of_a.jpg,0,2,test", ["are the same picture, in train and test"]),
        ("a.png,0,1,train copy_of_a.jpg,3,2,train", ["are the same picture, with different labels"]),
        ("a.png,0,1,train b.png,0,3,val mirror.jpg,0,2,test", ["are the same picture, mirrored, in train and test"]),
        ("b.png,0,1,train flip.png,0,2,val", ["are the same picture, mirrored, in train and val"]),
        ("a.png,0,1,train mirror.jpg,0,2,train", []),
    ],
)
def test_the_audit_finds_each_fault_and_no_other(folder, rows, expected):
    found = faults(folder, rows)
    assert len(found) == len(expected)
    assert all(part in message for part, message in zip(expected, found, strict=True))


def test_a_patient_known_only_from_dicom_headers_cannot_be_in_two_splits(folder):
    for seed in (0, 1):
        save_dicom(folder / f"{seed}.dcm", picture(seed), PatientID="SECRET")
    (message,) = faults(folder, "0.dcm,0,,train 1.dcm,0,,test")
    assert "two splits" in message and "SECRET" not in message


def test_check_lists_bad_labels_absent_classes_and_too_few_patients_together(folder, capsys):
    (folder / "labels.csv").write_text(
        "image,kl,split\na.png,7,train\nb.png,1,train\nc.png,1,calibration\ngone,1,val\n"
    )
    assert run_cli("check", "knee_kl", folder) == 1
    printed = capsys.readouterr().out
    for part in ('row 2: kl is "7"', "row 5 (gone)", "train split (1 row) has no kl 0 or 2 or 3 or 4", "needs 22"):
        assert part in printed


@pytest.mark.parametrize(
    ("title", "message"), [("MRN", "one patient is in two"), ("ID", '"ID" may be one, and by it 1 of 2')]
)
def test_a_patient_in_two_splits_is_found_whatever_the_column_is_called(folder, title, message):
    (found,) = faults(folder, "a.png,0,4711,train b.png,1,4711,test c.png,0,4712,test", title)
    assert message in found and "row 2 (a.png) in train, row 3 (b.png) in test" in found and "4711" not in found


def test_drawn_splits_keep_together_the_rows_of_a_column_that_may_be_the_patient(folder):
    (folder / "labels.csv").write_text("image,kl,Name\na.png,0,J Doe\nb.png,0,J Roe\nc.png,0,J Doe\nd.png,0,J Roe\n")
    result = audit(load_labelled(folder, [KL]), [KL], SHARES, 0)
    first, second, third, fourth = (case.split for case in result.cases)
    assert first == third != second == fourth and "Doe" not in str(result.cases)
    assert '"Name" may be one' in result.faults[0].message and not result.faults[0].cases


def test_headers_that_name_the_patients_leave_no_column_suspected(folder):
    for seed in (0, 1):
        save_dicom(folder / f"{seed}.dcm", picture(seed), PatientID=f"P{seed}")
    assert faults(folder, "0.dcm,0,5,train 1.dcm,0,5,test", "ID") == []


def test_mirrored_copies_are_drawn_together_and_change_no_draw_that_already_had_them_so(folder):
    (folder / "labels.csv").write_text("image,kl\na.png,0\nb.png,0\nc.png,0\nd.png,0\nmirror.jpg,0\n")
    cases, unchanged = load_labelled(folder, [KL]), 0
    for seed in range(20):
        splits = [case.split for case in audit(cases, [KL], SHARES, seed).cases]
        unaware = [case.split for case in draw_splits(cases, np.arange(5), SHARES, seed)]
        assert splits[0] == splits[4]
        if unaware[0] == unaware[4]:
            assert splits == unaware
            unchanged += 1
    assert 0 < unchanged < 20


def test_a_mirrored_copy_with_another_label_is_a_finding_unless_the_sides_were_exchanged(folder):
    def findings(rows):
        (folder / "labels.csv").write_text("image,side,kl\n" + rows.replace(" ", "\n"))
        return [fault.message for fault in audit(load_labelled(folder, [KL]), [KL], None, 0).faults]

    assert findings("a.png,L,0 a.png,R,3 mirror.jpg,L,3 mirror.jpg,R,0") == []
    (message,) = findings("a.png,L,0 mirror.jpg,R,3")
    assert "mirrored, with different labels" in message


@pytest.mark.parametrize("name", ["knee_oai", "fundus_odir"])
def test_two_knees_or_eyes_of_a_real_patient_are_no_copies_but_a_mirrored_one_is(data_folder, name):
    images = pd.read_csv(data_folder / name / "labels.csv").image[:100]
    greys = [read_image(data_folder / name / image).grey for image in images]
    signatures = np.stack([signature(grey) for grey in [*greys, greys[7][:, ::-1]]])
    assert find_near_duplicates(signatures) == [(7, 100)]


def test_a_patient_whose_number_lost_its_zeros_is_found_in_two_splits(folder):
    (fault,) = faults(folder, "a.png,1,0004711,train b.png,2,4711,test c.png,2,47110,test")
    assert "leading zeros" in fault and "c.png" not in fault


def test_a_seen_image_is_known_by_its_picture_or_with_a_short_key_by_its_file(folder):
    Image.open(folder / "b.png").save(folder / "b.bmp")
    names = ["a.png", "b.png", "copy_of_a.jpg", "mirror.jpg", "flip.png", "b.bmp", "c.png", "empty.png", "gone.png"]
    keys = image_keys(Case(name, folder / name) for name in names)
    assert among(keys, keys[:2]) == [True] * 6 + [False] * 3
    assert among(keys, [keys[0][:12]]) == [True] + [False] * 8

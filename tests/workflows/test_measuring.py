"""`demur train-measurer`, with a tiny network on drawn shapes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import demur
from demur.anatomy.knee.joint_space import JointSpace
from demur.bundle.folder import Bundle
from demur.data.formats.outlines import read_outline_table
from demur.imaging import read_image
from demur.system.files import read_json, write_json
from samples import STORED, knee, run_cli, save_dicom, save_png

TINY = {"backbone": "test_resnet", "depth": 2, "channels": 1, "normalisation": "standard"}
MEASURER = {
    "_target_": "demur.anatomy.knee.joint_space.JointSpace",
    "network": {"_target_": "demur.inference.GraphNetwork", "graph": "$@bundle_root + '/models/joint_space.onnx'"},
}


@pytest.mark.slow
def test_the_new_network_learns_and_lives_in_a_copy_of_the_bundle_under_its_hashes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(JointSpace, "recipe", replace(JointSpace.recipe, network=TINY))
    monkeypatch.setattr("demur.workflows.measuring._BATCH", 2)
    bundle = Bundle(STORED / "knee_exported_manifest_1").copy_to(tmp_path / "bundle")
    write_json(bundle.config("inference"), read_json(bundle.config("inference")) | {"measurers": [MEASURER]})
    rows = []
    for number in range(4):
        pixels = knee(seed=number)
        image, bone = save_png(tmp_path / f"{number}.png", pixels), 255 * (pixels > pixels.mean()).astype(np.uint8)
        rows.append((image.name, save_png(tmp_path / f"{number}.bone.png", bone).name, "val" if number == 3 else ""))
    pd.DataFrame(rows, columns=["image", "femur", "split"]).to_csv(tmp_path / "outlines.csv", index=False)

    command = ("train-measurer", bundle.root, "joint_space", "--data", tmp_path / "outlines.csv", "--steps", 40)
    assert run_cli(*command, "--out", tmp_path / "new") == 0
    assert float(capsys.readouterr().err.partition("femur: Dice ")[2][:5]) > 0.8
    assert len(demur.load(tmp_path / "new").read(tmp_path / "0.png")) == 1
    (tmp_path / "new/models/joint_space.onnx").write_bytes(b"")
    with pytest.raises(demur.DemurError, match=r"joint_space\.onnx is damaged"):
        demur.load(tmp_path / "new")


def test_a_mask_is_turned_with_its_image_and_every_faulty_row_is_named(tmp_path):
    stored = np.zeros((20, 30), np.uint8)
    stored[2:8, 3:9] = 200
    save_dicom(tmp_path / "a.dcm", stored, PatientOrientation=["R", "H"]), save_png(tmp_path / "a.png", stored // 200)
    (table := tmp_path / "outlines.csv").write_text("Image,Disc,Cup,cdr\na.dcm,a.png,None,0.4\n")
    (row,) = read_outline_table(table, ("disc", "cup"), "cdr")
    masks = row.masks_on(picture := read_image(row.path))
    assert (masks["disc"] == picture.pixels).all() and picture.pixels[-3, -4] and not masks["cup"].any()

    table.write_text("image,disc,cdr\na.dcm,b.png,\na.dcm,,40\n")
    with pytest.raises(demur.DemurError, match=r'(?s)row 2: .*b\.png is not a file.*row 3: cdr is "40"'):
        read_outline_table(table, ("disc", "cup"), "cdr")

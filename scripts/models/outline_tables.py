"""The tables of outlines that the shipped measurers are trained on, from the public sets' own forms.

Each function takes the folder that holds the public sets, as docs/public_data.md lays them out, and a folder for the
masks that it writes. Its rows are those of `demur train-measurer`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from demur.data.formats.outlines import ABSENT

_FINE = 8  # polygons are drawn this many times larger, so that a mask keeps their edges to a fraction of a pixel
_LESION_BITS = {"haemorrhage": 0b00010, "exudate": 0b01100, "disc": 0b10000}
_SMALL_COPY = 392  # pixels, as ODIR's photographs have


def knees(data: Path, masks: Path) -> pd.DataFrame:
    """The outlined knees, of whose training rows three in ten are held out; and others, which teach only the side."""
    labels = _table(data / "knee_oai")
    outlines = json.loads((data / "knee_oai" / "outlines.json").read_text())
    outlined = labels[labels.name.isin(outlines)].copy()
    for bone in ("femur", "tibia"):
        outlined[bone] = [_save(_filled(outlines[name][bone]), masks, bone, name) for name in outlined.name]
    drawn = outlined.patient.map(_tenth).map(lambda tenth: {0: "val", 1: "test", 2: "test"}.get(tenth, "train"))
    outlined["split"] = outlined.split.where(outlined.split != "train", drawn)
    others = labels[(labels.split == "train") & ~labels.patient.isin(outlined.patient)].sample(1200, random_state=0)
    return pd.concat([outlined, others])[["image", "femur", "tibia", "side", "split"]]


def outlined_discs(data: Path, masks: Path) -> pd.DataFrame:
    """Drishti's discs and cups, with its four experts' mean ratio, and IDRiD's discs."""
    drishti = _table(data / "fundus_drishti", "cdr.csv")
    for name, least in (("disc", 1), ("cup", 2)):
        files = drishti["mask"]
        drishti[name] = [_save(_read(data / "fundus_drishti" / file) >= least, masks, name, file) for file in files]
    drishti["cdr_vertical"] = drishti.filter(like="cdr_rater").astype(float).mean(axis=1)
    drishti["split"] = drishti.name.map(_tenth).map(lambda n: {0: "val", 1: "test", 2: "test"}.get(n, "train"))
    both = pd.concat([drishti, _idrid(data, masks, ["disc"])])
    return both[["image", "disc", "cup", "cdr_vertical", "split"]]


def all_discs(data: Path, masks: Path) -> pd.DataFrame:
    """Those, ORIGA's ratios, and other cameras' unlabelled photographs, on which the first network draws the disc."""
    origa = _table(data / "fundus_origa").merge(
        pd.read_csv(data / "fundus_origa" / "cdr.csv"), left_on="name", right_on="image", suffixes=("", "_")
    )
    origa = _with_val(origa.rename(columns={"cdr": "cdr_vertical"}))
    others = [_table(data / f"fundus_{site}").query("split == 'train'") for site in ("odir", "hygd")]
    unlabelled = [rows.sample(count, random_state=0) for rows, count in zip(others, (700, 100), strict=True)]
    columns = ["image", "disc", "cup", "cdr_vertical", "split"]
    return pd.concat([outlined_discs(data, masks), origa, *unlabelled])[columns]


def discs_without_origa(data: Path, masks: Path) -> pd.DataFrame:
    """For a network to which ORIGA is a new site."""
    rows = all_discs(data, masks)
    return rows[~rows.image.str.startswith(str((data / "fundus_origa").resolve()))]


def lesions(data: Path, masks: Path) -> pd.DataFrame:
    """IDRiD's outlined photographs, and eyes with no retinopathy.

    The outlined ones are far sharper than the others, which must be no sign of a lesion. So each also comes as a small
    JPEG copy.
    """
    kinds = ["haemorrhage", "exudate"]
    outlined = _idrid(data, masks, kinds)
    copies = outlined.query("split == 'train'").copy()
    for column in ("image", *kinds):
        copies[column] = [_small_copy(Path(path), masks, column) for path in copies[column]]
    healthy = [_table(data / f"fundus_{site}").query("split == 'train' and dr == '0'") for site in ("idrid", "odir")]
    absent = pd.concat([healthy[0], healthy[1].sample(500, random_state=0)]).assign(**dict.fromkeys(kinds, ABSENT))
    return pd.concat([outlined, copies, absent])[["image", *kinds, "split"]]


def _idrid(data: Path, masks: Path, structures: list[str]) -> pd.DataFrame:
    rows = _table(data / "fundus_lesions", "masks.csv")
    for name in structures:
        bits = [(_read(data / "fundus_lesions" / file) & _LESION_BITS[name], file) for file in rows["mask"]]
        rows[name] = [_save(mask > 0, masks, name, file) for mask, file in bits]
    return _with_val(rows)


def _table(folder: Path, name: str = "labels.csv") -> pd.DataFrame:
    rows = pd.read_csv(folder / name, dtype=str)
    return rows.assign(name=rows.image, image=[str(folder.resolve() / image) for image in rows.image])


def _with_val(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(split=rows.split.mask((rows.split == "train") & (rows.name.map(_tenth) == 0), "val"))


def _tenth(name: str) -> int:
    return zlib.crc32(name.encode()) % 10


def _filled(polygon: list[float], size: int = 224) -> np.ndarray:
    fine = Image.new("L", (size * _FINE, size * _FINE))
    ImageDraw.Draw(fine).polygon([value * _FINE for value in polygon], fill=255)
    return np.asarray(fine.reduce(_FINE)) / 255


def _read(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path))


def _save(mask: np.ndarray, folder: Path, structure: str, name: str) -> str:
    path = folder.resolve() / f"{Path(name).stem}.{structure}.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * mask).round().astype(np.uint8)).save(path)
    return str(path)


def _small_copy(path: Path, folder: Path, kind: str) -> str:
    copy = folder.resolve() / f"{path.stem}.small{'.jpg' if kind == 'image' else '.png'}"
    with Image.open(path) as image:
        scale = _SMALL_COPY / max(image.size)
        image.resize([round(side * scale) for side in image.size], Image.Resampling.BILINEAR).save(copy, quality=85)
    return str(copy)

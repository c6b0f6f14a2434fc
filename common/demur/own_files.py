"""Tell the files that Demur wrote from the user's, which may have the same names.

They are known by their content, since results are copied and moved, and release 0.1.0 marked none.
"""

import re
from pathlib import Path

import numpy as np
from PIL import Image

_PAGE = rb"(?s)\s*<!doctype html>.*Research software, not a medical device"
_BEGINNINGS = {
    "predictions.csv": rb"image,instance,.*\bstatus\b",
    "boxes.csv": rb"image,instance,label,score,x1,y1,x2,y2",
    "true_boxes.csv": rb"image,label,x1,y1,x2,y2",
    "studies.csv": rb".*\btarget,views\b",
    "outcomes.csv": rb"(?=.*\boutcome\b).*\bpriority\b",
    "context.json": rb'\{\s*"format_version": \d+,\s*"model":',
    "metrics.json": rb"\{",
    "summary.json": rb'(?s)\{.*"decision":',
    "comparison.json": rb"\{",
    "monitor.json": rb'(?s)\{.*"alarm_row":',
    "report.html": _PAGE,
    "comparison.html": _PAGE,
    "monitor.html": _PAGE,
}
# These could begin in the same way if they were the user's, so the file that is written before them must be there.
_COMPANIONS = {
    "predictions.csv": "context.json",
    "true_boxes.csv": "context.json",
    "metrics.json": "report.html",
    "comparison.json": "comparison.html",
}
_BYTES_READ = 100_000
_DICOM_RESULT = re.compile(r"(SR|SC|STUDY)\.2\.25\.\d+\.dcm")
_NOTICE_ROWS, _MARGIN_ROWS, _NOTICE_GREY = 24, 4, 192

PICTURE_FOLDERS = ("overlays", "figures", "dicom")


def is_own_file(path: Path) -> bool:
    """Whether `path` is a table, page or JSON file of results that Demur wrote."""
    if path.name not in _BEGINNINGS or not path.is_file():
        return False
    if path.name in _COMPANIONS and not is_own_file(path.with_name(_COMPANIONS[path.name])):
        return False
    with path.open("rb") as file:
        return re.match(_BEGINNINGS[path.name], file.read(_BYTES_READ)) is not None


def is_own_picture(path: Path) -> bool:
    """Whether `path` is an overlay, a report's figure or a DICOM result, and so no patient's image."""
    folder = path.absolute().parent
    if folder.name == "dicom" and _DICOM_RESULT.fullmatch(path.name):
        return True
    if folder.name == "figures" and all(path.with_suffix(ending).is_file() for ending in (".png", ".pdf")):
        pages = (folder.with_name(name) for name, beginning in _BEGINNINGS.items() if beginning is _PAGE)
        return path.suffix in (".png", ".pdf") and any(map(is_own_file, pages))
    named_after_an_image = Path(path.stem).suffix[1:].isalpha()  # as in knee.dcm.png
    return path.suffix == ".png" and (folder.name == "overlays" or named_after_an_image) and _is_overlay(path)


def _is_overlay(path: Path) -> bool:
    """An overlay has Demur's mark. One of release 0.1.0 has none, but ends with the notice in light grey on black."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.info.get("Software") == "Demur overlay":
                return True
            if image.mode != "RGB" or max(image.size) > 4000:
                return False
            foot = np.asarray(image)[-_NOTICE_ROWS:]
    except Exception:  # whoever reads it as an image says what is wrong with it
        return False
    on_black = not foot[-_MARGIN_ROWS:].any() and np.median(foot) == 0
    return bool(on_black and foot.max() == _NOTICE_GREY and (foot == foot[..., :1]).all())

"""Tell the files that Demur wrote from the user's, which may have the same names.

They are known by their content, since results are copied and moved, and release 0.1.0 marked none.
"""

import re
from pathlib import Path

from demur.imaging.reading import is_own_image

_PAGE = rb"(?s)\s*<!doctype html>.*Research software, not a medical device"
_BEGINNINGS = {
    "predictions.csv": rb"image,instance,.*\bstatus\b",
    "boxes.csv": rb"image,instance,label,score,x1,y1,x2,y2",
    "true_boxes.csv": rb"image,label,x1,y1,x2,y2",
    "measurements.csv": rb"image,side,name,value,unit,instance,note",
    "studies.csv": rb".*\btarget,views\b",
    "outcomes.csv": rb"(?=.*\boutcome\b).*\bpriority\b",
    "context.json": rb'\{\s*"format_version": \d+,\s*"model":',
    "metrics.json": rb"\{",
    "summary.json": rb'(?s)\{.*"decision":',
    "comparison.json": rb"\{",
    "monitor.json": rb'(?s)\{.*"alarm_row":',
    "flow.svg": rb'<svg [^>]*id="demur-flow"',
    "table1.csv": rb"characteristic,.*,all\nPatients,",
    "metrics.csv": rb"target,metric,value,low,high,site,name,count,of",
    "methods.md": rb"# Methods\s+<!-- Written by Demur",
    "checklist.md": rb"# Reporting checklists\s+<!-- Written by Demur",
    "state.json": rb'\{\s*"data": "\w+",\s*"drawn":',
    "splits.csv": rb"image,",
    "splits.boxes.csv": rb"image,label,x1,y1,x2,y2",
    "report.html": _PAGE,
    "report_to_share.html": _PAGE,
    "comparison.html": _PAGE,
    "monitor.html": _PAGE,
}
# These could begin in the same way if they were the user's, so the file that is written before them must be there.
_COMPANIONS = {
    "predictions.csv": "context.json",
    "true_boxes.csv": "context.json",
    "metrics.json": "report.html",
    "comparison.json": "comparison.html",
    "splits.csv": "training/state.json",
    "splits.boxes.csv": "training/state.json",
}
_BYTES_READ = 100_000

PICTURE_FOLDERS = ("overlays", "figures", "dicom", "pages")
PAGE_CREATOR = "Demur: one page for a study"


def is_own_file(path: Path) -> bool:
    """Whether `path` is a table, page or JSON file of results that Demur wrote."""
    if path.name not in _BEGINNINGS or not path.is_file():
        return False
    if path.name in _COMPANIONS and not is_own_file(path.parent / _COMPANIONS[path.name]):
        return False
    with path.open("rb") as file:
        return re.match(_BEGINNINGS[path.name], file.read(_BYTES_READ)) is not None


def is_own_figure(path: Path) -> bool:
    """Whether `path` is a figure of a report. Each is saved as PNG and PDF, in `figures/` beside its page."""
    folder, formats = path.absolute().parent, (".png", ".pdf")
    if folder.name != "figures" or path.suffix not in formats:
        return False
    pages = [name for name, beginning in _BEGINNINGS.items() if beginning is _PAGE]
    beside = (folder.with_name(name) for name in (*pages, "context.json"))  # a kill may come before the page
    return all(path.with_suffix(ending).is_file() for ending in formats) and any(map(is_own_file, beside))


def is_own_page(path: Path) -> bool:
    """Whether `path` is a study's page. A PDF that was signed, or saved again, is the user's."""
    content = path.read_bytes() if path.suffix == ".pdf" and path.is_file() else b""
    return f"/Creator ({PAGE_CREATOR})".encode() in content and content.count(b"%%EOF") == 1


def is_own_picture(path: Path) -> bool:
    """Whether `path` is an overlay, a figure, a study's page or a DICOM result, and so no patient's image."""
    return is_own_figure(path) or is_own_page(path) or is_own_image(path)

"""YOLO: a list of classes, and a text file for each image, with boxes as shares of its width and height."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from demur.data.cases import LabelledBox
from demur.data.formats.annotated import Annotated, parsing
from demur.data.formats.boxes import box_around
from demur.data.formats.image_names import images_by_stem, nearest_images
from demur.system.errors import DemurError

SHARES = (1.0, 1.0)
"""The size that YOLO's boxes refer to."""
_CLASS_LISTS = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")


def read_yolo(folder: Path, images: Sequence[Path]) -> tuple[list[Annotated], list[str]]:
    """All of `images` with their boxes, and the names of the classes; no images if `folder` has no YOLO files."""
    listing = next((path for name in _CLASS_LISTS for path in sorted(folder.rglob(name))), None)
    if listing is None:
        return [], []
    names, texts = _class_names(listing), _text_files(folder, images)
    if not texts:
        return [], []
    return [Annotated(image, _boxes(texts[image], names) if image in texts else [], SHARES) for image in images], names


def _class_names(path: Path) -> list[str]:
    with parsing(path, "the list of classes", "YOLO"):
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".yaml":
            return [line.strip() for line in text.strip().splitlines()]
        names = yaml.safe_load(text)["names"]
        return [str(names[number]) for number in range(len(names))]


def _text_files(folder: Path, images: Sequence[Path]) -> dict[Path, Path]:
    """Each image's text file. One that has boxes and is left over is an error."""
    by_stem = images_by_stem(images)
    found: dict[Path, Path] = {}
    for text in sorted(folder.rglob("[!.]*.txt")):
        nearest = nearest_images(text, by_stem)
        if len(nearest) == 1 and nearest[0] not in found:
            found[nearest[0]] = text
        elif re.match(rb"\s*\d+( +[\d.e-]+){4}", text.read_bytes()):
            raise DemurError(f"{text} has YOLO boxes, but not for exactly one image; put it beside its image")
    return found


def _boxes(path: Path, names: Sequence[str]) -> list[LabelledBox]:
    boxes = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        if not line.strip():
            continue
        with parsing(path, f"line {number}", "YOLO"):
            kind, *values = map(float, line.split())
            if len(values) == 4:  # centre and size; more are a polygon's points
                x, y, width, height = values
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            elif len(values) < 6 or len(values) % 2:
                raise ValueError("it needs a class and four numbers")
            if kind not in range(len(names)):
                raise ValueError(f"its class is {kind:g}, but {len(names)} are named")
            boxes.append(box_around(names[int(kind)], values[::2], values[1::2]))
    return boxes

"""Folders whose labels are LabelMe, COCO or YOLO annotations. In each, an image with no box is a normal image."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from demur.data.cases import Case, LabelledBox
from demur.data.formats.boxes import labelled_by_boxes, mark
from demur.data.formats.columns import SPLIT_WORDS
from demur.data.formats.spreadsheet import tidy_name
from demur.errors import DemurError
from demur.files import read_json
from demur.imaging import UnreadableImage, read_image
from demur.targets import Target

_YOLO_NAMES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")


def annotated_cases(data: Path, folder: Path, images: Sequence[Path], targets: Sequence[Target]) -> list[Case] | None:
    """The cases of `data`, a COCO file or a folder, whose `images` are under `folder`; None without annotations."""
    files = {path: read_json(path) for path in (sorted(data.rglob("[!.]*.json")) if data.is_dir() else [data])}
    files = {path: content for path, content in files.items() if isinstance(content, dict)}
    if coco := {path: content for path, content in files.items() if {"images", "categories"} <= content.keys()}:
        marks, splits, names = _coco(coco, images)
    elif labelme := {path: content for path, content in files.items() if "shapes" in content}:
        marks, splits, names = _labelme(labelme, images), {}, []
    elif data.is_dir() and (listing := next((p for name in _YOLO_NAMES for p in sorted(data.rglob(name))), None)):
        names, splits = _yolo_names(listing), {}
        texts = _yolo_files(data, images)
        if not texts:
            return None
        marks = {image: _yolo_marks(image, texts.get(image), names) for image in images}
    else:
        return None
    cases = []
    for path, boxes in marks.items():
        inside = path.is_relative_to(folder)
        name = path.relative_to(folder) if inside else path
        split = splits.get(path) or (_split_named_in(name.parent.as_posix()) if inside else "")
        cases.append(Case(name.as_posix(), path, split=split, boxes=tuple(boxes)))
    return labelled_by_boxes(cases, targets, [tidy_name(name) for name in names])


@contextmanager
def _reading(path: Path, place: str, form: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise DemurError(f"{path}: {place} is not valid {form} ({error}); mend it, or export it again") from error


def _split_named_in(text: str) -> str:
    return next((SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", text.lower()) if word in SPLIT_WORDS), "")


def _labelme(files: dict[Path, Any], images: Sequence[Path]) -> dict[Path, list[LabelledBox]]:
    marks: dict[Path, list[LabelledBox]] = {image: [] for image in images}
    by_stem = {image.with_suffix(""): image for image in images}
    by_place = {image.resolve(): image for image in images}
    for path, content in files.items():
        with _reading(path, "a shape", "LabelMe"):
            named = path.parent / (content.get("imagePath") or "").replace("\\", "/")
            image = by_place.get(named.resolve()) or by_stem.get(path.with_suffix("")) or named
            marks[image] = [_labelme_mark(shape) for shape in content["shapes"]]
    return marks


def _labelme_mark(shape: dict[str, Any]) -> LabelledBox:
    xs, ys = zip(*shape["points"], strict=True)
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        radius = abs(complex(xs[1] - xs[0], ys[1] - ys[0]))
        xs, ys = (xs[0] - radius, xs[0] + radius), (ys[0] - radius, ys[0] + radius)
    return mark(shape["label"], xs, ys)


def _coco(
    files: dict[Path, Any], images: Sequence[Path]
) -> tuple[dict[Path, list[LabelledBox]], dict[Path, str], list[str]]:
    by_name = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    marks: dict[Path, list[LabelledBox]] = {}
    splits: dict[Path, str] = {}
    names: list[str] = []
    for path, content in files.items():
        with _reading(path, "its list of images or categories", "COCO"):
            categories = {entry["id"]: entry["name"] for entry in content["categories"]}
            split = _split_named_in(path.stem)
            where = {entry["id"]: _coco_image(path, entry["file_name"], split, by_name) for entry in content["images"]}
        names += categories.values()
        marks |= {image: marks.get(image, []) for image in where.values()}
        splits |= dict.fromkeys(where.values(), split)
        for number, entry in enumerate(content.get("annotations") or [], start=1):
            with _reading(path, f"annotation {number}", "COCO"):
                x, y, width, height = entry["bbox"]
                box = mark(categories[entry["category_id"]], (x, x + width), (y, y + height))
                marks[where[entry["image_id"]]].append(box)
    return marks, splits, names


def _coco_image(file: Path, name: str, split: str, by_name: dict[str, list[Path]]) -> Path:
    """COCO does not say which folder its names start from."""
    relative = Path(name.replace("\\", "/"))
    found = [image for image in by_name[relative.name] if image.parts[-len(relative.parts) :] == relative.parts]
    if len(found) > 1 and file.parent / relative not in found:
        found = [image for image in found if split and _split_named_in(image.parent.name) == split]
        if len(found) != 1:
            raise DemurError(f"{file}: several images are called {name}; give each file_name its folder")
    return found[0] if len(found) == 1 else file.parent / relative


def _yolo_names(path: Path) -> list[str]:
    with _reading(path, "the list of classes", "YOLO"):
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".yaml":
            return [line.strip() for line in text.strip().splitlines()]
        names = yaml.safe_load(text)["names"]
        return [str(names[number]) for number in range(len(names))]


def _yolo_files(folder: Path, images: Sequence[Path]) -> dict[Path, Path]:
    """Each image's text file: that of its name whose folders are most like the image's. One left over is an error."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    found: dict[Path, Path] = {}
    for text in sorted(folder.rglob("[!.]*.txt")):
        likeness = {image: len(set(image.parent.parts) & set(text.parent.parts)) for image in by_stem[text.stem]}
        best = [image for image, shared in likeness.items() if shared == max(likeness.values())]
        if len(best) == 1 and best[0] not in found:
            found[best[0]] = text
        elif re.match(rb"\s*\d+( +[\d.e-]+){4}", text.read_bytes()):
            raise DemurError(f"{text} has YOLO boxes, but not for exactly one image; put it beside its image")
    return found


def _yolo_marks(image: Path, path: Path | None, names: Sequence[str]) -> list[LabelledBox]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path else []
    if path is None or not any(map(str.strip, lines)):
        return []
    try:
        rows, columns = read_image(image).pixels.shape[:2]
    except UnreadableImage:  # the audit reports it
        return []
    marks = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        with _reading(path, f"line {number}", "YOLO"):
            kind, *values = map(float, line.split())
            if len(values) == 4:  # centre and size; more are a polygon's points
                x, y, width, height = values
                values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
            elif len(values) < 6 or len(values) % 2:
                raise ValueError("it needs a class and four numbers")
            if kind not in range(len(names)):
                raise ValueError(f"its class is {kind:g}, but {len(names)} are named")
            marks.append(mark(names[int(kind)], (x * columns for x in values[::2]), (y * rows for y in values[1::2])))
    return marks

"""Folders whose labels are COCO, LabelMe, YOLO or Pascal VOC files. In each, an image with no box is a normal image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.cases import Case, LabelledBox
from demur.data.formats.annotated import Annotated, Size
from demur.data.formats.boxes import labelled_by_boxes
from demur.data.formats.coco import read_coco
from demur.data.formats.image_names import split_named_in
from demur.data.formats.labelme import read_labelme
from demur.data.formats.pascal_voc import read_pascal_voc
from demur.data.formats.spreadsheet import tidy_name
from demur.data.formats.yolo import SHARES, read_yolo
from demur.imaging import UnreadableImage, read_image
from demur.imaging.geometry import Box
from demur.system.console import count, say, track, warn
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.system.machine import prefetch
from demur.targets import Target


def annotated_cases(data: Path, folder: Path, images: Sequence[Path], targets: Sequence[Target]) -> list[Case]:
    """The cases of `data`, a COCO file or a folder, whose `images` are under `folder`; none without annotations."""
    annotated, names = _read(data, images)
    cases: dict[Path, Case] = {}
    for each in _in_pixels(annotated, data):
        inside = each.path.is_relative_to(folder)
        name = each.path.relative_to(folder) if inside else each.path
        split = each.split or (split_named_in(name.parent.as_posix()) if inside else "")
        earlier = cases[each.path].boxes if each.path in cases else ()  # several COCO files may list one image
        cases[each.path] = Case(name.as_posix(), each.path, split=split, boxes=(*earlier, *each.boxes))
    return labelled_by_boxes(list(cases.values()), targets, [tidy_name(name) for name in names])


def _read(data: Path, images: Sequence[Path]) -> tuple[list[Annotated], list[str]]:
    """The images in the first format that `data` has files of, and the findings that it lists as looked for."""
    paths = sorted(data.rglob("[!.]*.json")) if data.is_dir() else [data]
    contents = {path: read_json(path, "mend it, or export it again") for path in paths}
    files = {path: content for path, content in contents.items() if isinstance(content, dict)}
    if coco := {path: content for path, content in files.items() if {"images", "categories"} <= content.keys()}:
        return read_coco(coco, images)
    if labelme := {path: content for path, content in files.items() if "shapes" in content}:
        return read_labelme(labelme, images), []
    annotated, names = read_yolo(data, images) if data.is_dir() else ([], [])
    if not annotated and data.is_dir():
        annotated = read_pascal_voc(data, images)
    if not annotated and (tasks := [path for path, content in contents.items() if _are_label_studio_tasks(content)]):
        raise DemurError(f"{tasks[0]} is in Label Studio's own format; export the project as COCO instead")
    return annotated, names


def _are_label_studio_tasks(content: object) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and {"data", "annotations"} <= first.keys()


def _in_pixels(annotated: Sequence[Annotated], data: Path) -> list[Annotated]:
    """Boxes in the pixels of each file, which may have been resized since it was annotated."""
    paths = list(dict.fromkeys(each.path for each in annotated if each.boxes and each.size))
    sizes = dict(zip(paths, track(prefetch(_file_size, paths), "Measuring images", len(paths)), strict=True))
    result, resized, turned = [], [], []
    for each in annotated:
        stated, actual = each.size, sizes.get(each.path)
        if stated is None or actual is None:
            result.append(each)
            continue
        if _is_turned(stated, actual):
            stated = stated[1], stated[0]
            turned.append(each.path)
        if stated not in (actual, SHARES):
            resized.append(each.path)
        across, down = actual[0] / stated[0], actual[1] / stated[1]
        boxes = [
            LabelledBox(label, Box(box.x1 * across, box.y1 * down, box.x2 * across, box.y2 * down))
            for label, box in each.boxes
        ]
        result.append(replace(each, boxes=boxes))
    if resized:
        say(f"Rescaled the boxes of {count(len(resized), 'image')} to the size of the file; the first is {resized[0]}")
    if turned:
        warn(
            f"{data} states the width as the height for {count(len(turned), 'image')}, as some programs do for an EXIF "
            f"rotation. Their boxes are taken to refer to the upright picture; check that on {turned[0]}"
        )
    return result


def _file_size(path: Path) -> Size | None:
    try:
        rows, columns = read_image(path).stored_size
    except UnreadableImage:  # the audit reports it
        return None
    return columns, rows


def _is_turned(stated: Size, actual: Size) -> bool:
    """Whether the stated shape is the file's on its side. Nobody stretches a picture by just that much."""
    stated_shape, shape = stated[0] / stated[1], actual[0] / actual[1]
    return abs(stated_shape * shape - 1) < 0.01 and abs(stated_shape - 1) > 0.02

"""Folders whose labels are COCO, LabelMe, YOLO or Pascal VOC files.

An image that is annotated with no box is normal. One that nobody annotated is unknown, and is left out.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import ParseError

import yaml

from demur.data.cases import Case, LabelledBox
from demur.data.formats.boxes import box_around, labelled_by_boxes
from demur.data.formats.columns import SPLIT_WORDS
from demur.data.formats.image_names import ImageIndex, images_by_stem, nearest_images, split_named_in
from demur.data.formats.spreadsheet import tidy_name
from demur.imaging import UnreadableImage, read_image
from demur.imaging.geometry import Box
from demur.system.console import count, say, track, warn
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.system.machine import prefetch
from demur.targets import Target

Size = tuple[float, float]
SHARES = (1.0, 1.0)
"""The size that YOLO's boxes refer to."""
_CLASS_LISTS = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_LISTS = "its list of images or categories"


@dataclass(frozen=True)
class Annotated:
    """An image with its boxes.

    Args:
        size: the width and height that the boxes refer to, if the annotation states them.
    """

    path: Path
    boxes: list[LabelledBox] = field(default_factory=list)
    size: Size | None = None
    split: str = ""


def stated_size(width: Any, height: Any) -> Size | None:
    """Some programs write nothing, or 0, where they do not know the size."""
    size = float(width or 0), float(height or 0)
    return size if min(size) > 0 else None


@contextmanager
def parsing(path: Path, place: str, form: str) -> Iterator[None]:
    """Turn whatever goes wrong at `place` in a file of the format `form` into an error for the user."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError, ParseError) as error:
        raise DemurError(f"{path}: {place} is not valid {form} ({error}); mend it, or export it again") from error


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
    if cases and data.is_dir() and (unknown := [image for image in images if image not in cases]):
        warn(
            f"Left out {count(len(unknown), 'image')} that nobody annotated; the first is {unknown[0]}. To train on "
            "an image as normal, save an annotation of it with no box"
        )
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


def read_coco(files: Mapping[Path, Any], images: Sequence[Path]) -> tuple[list[Annotated], list[str]]:
    """Each image as each of `files` lists it, and the names of all categories."""
    entries = []
    for path, content in files.items():
        with parsing(path, _LISTS, "COCO"):
            for entry in content["images"]:
                size = stated_size(entry.get("width"), entry.get("height"))
                entries.append((path, str(entry["id"]), entry["file_name"].strip(), size))
    found = ImageIndex(images).find_all([(path, name) for path, _, name, _ in entries])
    annotated = {
        (path, identifier): Annotated(image, [], size, split_named_in(path.stem))
        for (path, identifier, _, size), image in zip(entries, found, strict=True)
    }

    names: list[str] = []
    for path, content in files.items():
        with parsing(path, _LISTS, "COCO"):
            categories = {entry["id"]: entry["name"] for entry in content["categories"]}
        names += categories.values()
        for number, entry in enumerate(content.get("annotations") or [], start=1):
            with parsing(path, f"annotation {number}", "COCO"):
                x, y, width, height = map(float, entry["bbox"])
                box = box_around(categories[entry["category_id"]], (x, x + width), (y, y + height))
                annotated[path, str(entry["image_id"])].boxes.append(box)
    return list(annotated.values()), names


def read_labelme(files: Mapping[Path, Any], images: Sequence[Path]) -> list[Annotated]:
    """The images that `files` annotate. LabelMe writes a JSON file of shapes for each; they are given parsed."""
    annotated: dict[Path, Annotated] = {}
    by_stem = {image.with_suffix(""): image for image in images}
    by_place = {image.resolve(): image for image in images}
    for path, content in files.items():
        with parsing(path, "a shape", "LabelMe"):
            named = path.parent / (content.get("imagePath") or "").replace("\\", "/")
            image = by_place.get(named.resolve()) or by_stem.get(path.with_suffix("")) or named
            size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            annotated[image] = Annotated(image, [_labelme_box(shape) for shape in content["shapes"]], size)
    return [annotated[image] for image in sorted(annotated)]


def _labelme_box(shape: dict[str, Any]) -> LabelledBox:
    xs, ys = zip(*shape["points"], strict=True)
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        radius = abs(complex(xs[1] - xs[0], ys[1] - ys[0]))
        xs, ys = (xs[0] - radius, xs[0] + radius), (ys[0] - radius, ys[0] + radius)
    return box_around(shape["label"], xs, ys)


def read_pascal_voc(folder: Path, images: Sequence[Path]) -> list[Annotated]:
    """The images that the XML files under `folder` annotate, as LabelImg also writes them."""
    files = [path for path in sorted(folder.rglob("[!.]*.[xX][mM][lL]")) if _is_annotation(path)]
    if not files:
        return []
    by_stem, index = images_by_stem(images), ImageIndex(images)
    annotated: dict[Path, Annotated] = {}
    sources: dict[Path, Path] = {}
    for path in files:
        with parsing(path, "its XML", "Pascal VOC"):
            root = ElementTree.parse(path).getroot()
            size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
        # The file's own name comes first, since the name inside it stays behind when both files are renamed.
        namesakes = nearest_images(path, by_stem)
        named = (root.findtext("filename") or path.stem).strip()
        image = namesakes[0] if len(namesakes) == 1 else index.find_all([(path, named)])[0]
        if sources.setdefault(image, path) != path:
            raise DemurError(f"{sources[image]} and {path} both annotate {image}; keep one")
        boxes = []
        for number, element in enumerate(root.findall("object"), start=1):
            with parsing(path, f"object {number}", "Pascal VOC"):
                boxes.append(_voc_box(element))
        annotated[image] = Annotated(image, boxes, size)

    splits = _listed_splits(folder)
    return [replace(each, split=splits.get(image.stem, "")) for image, each in sorted(annotated.items())]


def _is_annotation(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb"<annotation[\s>]", file.read(1000).replace(b"\0", b"")))


def _voc_box(element: ElementTree.Element) -> LabelledBox:
    x1, y1, x2, y2 = (float(element.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax"))
    return box_around(element.findtext("name", ""), (x1, x2), (y1, y2))


def _listed_splits(folder: Path) -> dict[str, str]:
    """The split of each image that `ImageSets/Main/train.txt` or its like lists, by the image's name."""
    splits: dict[str, str] = {}
    for path in sorted(folder.rglob("ImageSets/Main/*.txt")):
        if split := SPLIT_WORDS.get(path.stem.lower()):
            for name in filter(None, map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())):
                if splits.setdefault(name, split) != split:
                    raise DemurError(f"{path.parent} lists {name} in {splits[name]} and in {split}; keep one")
    return splits


def read_yolo(folder: Path, images: Sequence[Path]) -> tuple[list[Annotated], list[str]]:
    """The images that have a text file of boxes, as shares of their width and height, and the classes' names."""
    listing = next((path for name in _CLASS_LISTS for path in sorted(folder.rglob(name))), None)
    if listing is None:
        return [], []
    names, texts = _class_names(listing), _text_files(folder, images)
    return [Annotated(image, _yolo_boxes(text, names), SHARES) for image, text in sorted(texts.items())], names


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


def _yolo_boxes(path: Path, names: Sequence[str]) -> list[LabelledBox]:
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

"""Pascal VOC, as LabelImg also writes it: an XML file of objects for each image."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from demur.data.cases import LabelledBox
from demur.data.formats.annotated import Annotated, parsing, stated_size
from demur.data.formats.boxes import box_around
from demur.data.formats.columns import SPLIT_WORDS
from demur.data.formats.image_names import ImageIndex, images_by_stem, nearest_images
from demur.system.errors import DemurError


def read_pascal_voc(folder: Path, images: Sequence[Path]) -> list[Annotated]:
    """All of `images`, with the boxes of the XML files under `folder`; none if it has no such files."""
    files = [path for path in sorted(folder.rglob("[!.]*.[xX][mM][lL]")) if _is_annotation(path)]
    if not files:
        return []
    by_stem, index = images_by_stem(images), ImageIndex(images)
    annotated = {image: Annotated(image) for image in images}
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
                boxes.append(_box(element))
        annotated[image] = Annotated(image, boxes, size)

    splits = _listed_splits(folder)
    return [replace(each, split=splits.get(each.path.stem, "")) for each in annotated.values()]


def _is_annotation(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb"<annotation[\s>]", file.read(1000).replace(b"\0", b"")))


def _box(element: ElementTree.Element) -> LabelledBox:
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

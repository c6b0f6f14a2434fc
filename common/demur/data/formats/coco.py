"""COCO: a JSON file that lists images, categories and annotations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from demur.data.formats.annotated import Annotated, parsing, stated_size
from demur.data.formats.boxes import box_around
from demur.data.formats.image_names import ImageIndex, split_named_in

_LISTS = "its list of images or categories"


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

"""LabelMe: a JSON file of shapes for each image."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from demur.data.cases import LabelledBox
from demur.data.formats.annotated import Annotated, parsing, stated_size
from demur.data.formats.boxes import box_around


def read_labelme(files: Mapping[Path, Any], images: Sequence[Path]) -> list[Annotated]:
    """All of `images`, with the boxes of `files`, which are given with their content."""
    annotated = {image: Annotated(image) for image in images}
    by_stem = {image.with_suffix(""): image for image in images}
    by_place = {image.resolve(): image for image in images}
    for path, content in files.items():
        with parsing(path, "a shape", "LabelMe"):
            named = path.parent / (content.get("imagePath") or "").replace("\\", "/")
            image = by_place.get(named.resolve()) or by_stem.get(path.with_suffix("")) or named
            size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            annotated[image] = Annotated(image, [_box(shape) for shape in content["shapes"]], size)
    return list(annotated.values())


def _box(shape: dict[str, Any]) -> LabelledBox:
    xs, ys = zip(*shape["points"], strict=True)
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        radius = abs(complex(xs[1] - xs[0], ys[1] - ys[0]))
        xs, ys = (xs[0] - radius, xs[0] + radius), (ys[0] - radius, ys[0] + radius)
    return box_around(shape["label"], xs, ys)

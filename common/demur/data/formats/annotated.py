"""What an annotation file says of an image, in whichever format."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import yaml

from demur.data.cases import LabelledBox
from demur.system.errors import DemurError

Size = tuple[float, float]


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

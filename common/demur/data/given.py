"""What a program gives to `Reader.read`: paths and images in memory, alone or in lists."""

import os
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.imaging.memory import InMemory, in_memory
from demur.system.errors import DemurError


def given_inputs(arguments: Iterable[object]) -> list[Path | InMemory]:
    """An image that knows no file name is called by its place among them all: "image 0", "image 1" and so on."""
    inputs = [
        Path(item) if isinstance(item, str | os.PathLike) else in_memory(item, f"image {place}")
        for place, item in enumerate(_flattened(arguments))
    ]
    if not inputs:
        raise DemurError("give at least one image, folder or table to read")
    return inputs


def _flattened(items: Iterable[Any]) -> Iterator[object]:
    for item in items:
        if _is_list(item):
            yield from _flattened(item)
        else:
            yield item


def _is_list(item: object) -> bool:
    """Text, bytes, open files and arrays of numbers can be iterated too, but each is one input."""
    if isinstance(item, np.ndarray):
        return item.ndim == 1 and item.dtype.kind in "OU"
    if isinstance(item, str | bytes | bytearray) or hasattr(item, "read"):
        return False
    return isinstance(item, Sequence | Set | Iterator | ValuesView | pd.Series | pd.api.extensions.ExtensionArray)

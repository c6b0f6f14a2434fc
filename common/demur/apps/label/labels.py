"""What an annotator says of an image, and the files in which it is kept."""

import threading
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_serializer

from demur.system.errors import DemurError
from demur.system.files import write_text
from demur.targets import Target, contradiction

# It goes into a table, so it must not start as a spreadsheet's formula does.
Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=64, pattern=r"^[^=+@\p{Cc}-]\P{Cc}*$")]


class Superseded(DemurError):
    """A save or a withdrawal that would replace a label which its sender has not seen."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class SideLabel(_Strict):
    """One knee of a pair, or the whole image. A target that `labels` lacks is unknown."""

    side: Literal["", "L", "R"] = ""
    labels: dict[str, int] = Field(default_factory=dict)
    ungradable: bool = False


class BoxLabel(_Strict):
    """In pixels of the image as displayed."""

    label: str
    x1: float
    y1: float
    x2: float
    y2: float


class Label(_Strict):
    """What a client sends. `swapped`: the sides of a pair are the other way round than their places suggest."""

    annotator: Name
    sides: list[SideLabel] = Field(min_length=1)
    boxes: list[BoxLabel] = Field(default_factory=list)
    swapped: bool = False

    @model_serializer(mode="wrap")
    def _without_the_usual(self, serialise: Any) -> dict[str, Any]:
        return {key: value for key, value in serialise(self).items() if key != "swapped" or value}

    @classmethod
    def parse(cls, content: bytes) -> "Label":
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise DemurError(f"the label is not valid ({_first_fault(error)}); docs/pages.md has its form") from error

    def check(self, targets: Sequence[Target], sides: Sequence[str], width: int, height: int) -> None:
        """Refuse whatever training would stumble over later, while the annotator still has the image in view."""
        if sorted(part.side for part in self.sides) != sorted(sides):
            raise DemurError(f"this image needs one entry for each of the sides {list(sides)}")
        classes = {target.name: target.classes for target in targets}
        for part in self.sides:
            if part.ungradable == bool(part.labels):
                raise DemurError("give an answer, or mark it as ungradable; one of the two")
            for name, number in part.labels.items():
                if name not in classes:
                    raise DemurError(f"there is no target {name}; this bundle has {', '.join(classes)}")
                if not 0 <= number < classes[name]:
                    raise DemurError(f"{name} is {number}, but must be from 0 to {classes[name] - 1}")
            if fault := contradiction(part.labels, targets):
                raise DemurError(fault)
        for box in self.boxes:
            if box.label not in [target.name for target in targets if target.boxes == "own"]:
                raise DemurError(f"this bundle has no boxes of {box.label}")
            if not (0 <= box.x1 < box.x2 <= width and 0 <= box.y1 < box.y2 <= height):
                raise DemurError(f"a {box.label} box is empty, or not inside the image of {width} x {height} pixels")
            if not any(part.labels.get(box.label) == 1 for part in self.sides):
                raise DemurError(f"there is a {box.label} box, but {box.label} is not marked as present")


class Entry(_Strict):
    """One file of the store.

    Args:
        label: None where the image's label was withdrawn.
        suggested_by: the model whose suggestion was on offer; None for a label given blind.
    """

    format_version: Literal[1] = 1
    image: str
    saved_at: datetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    label: Label | None
    suggested_by: str | None = None


class LabelStore:
    """Every save is a new numbered file, written whole and synced; none is changed or deleted. The latest counts.

    An image's revision is the number of its latest file, a withdrawal included, or 0 if it has none.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.files: dict[str, Path] = {}
        self._revisions: dict[str, int] = {}
        self._last = 0
        self.lock = threading.RLock()
        for number, path in sorted((int(p.stem), p) for p in folder.glob("*.json") if p.stem.isdecimal()):
            try:
                self._take(Entry.model_validate_json(path.read_bytes()), number, path)
            except ValidationError as error:
                raise DemurError(
                    f"{path} is not a label that this Demur reads ({_first_fault(error)}); upgrade Demur, restore the "
                    "file, or move it away"
                ) from error

    def revision(self, image: str) -> int:
        return self._revisions.get(image, 0)

    def add(self, entry: Entry, replaces: int | None = None) -> None:
        """Store `entry`, unless `replaces` is given and is no longer the image's revision.

        One that is sent again, because the reply was lost, finds itself there, and has succeeded.
        """
        with self.lock:
            if replaces not in (None, self.revision(entry.image)):
                newer = self.entries.get(entry.image)
                if entry.label == (newer and newer.label):
                    return
                change = (
                    f"{newer.label.annotator} has saved a label" if newer and newer.label else "the label was withdrawn"
                )
                raise Superseded(f"{change} for {entry.image} since it was opened here, so nothing was changed")
            path = self.folder / f"{self._last + 1:06}.json"
            write_text(path, entry.model_dump_json(indent=2) + "\n")
            self._take(entry, self._last + 1, path)

    def _take(self, entry: Entry, number: int, path: Path) -> None:
        self._last = self._revisions[entry.image] = number
        if entry.label is None:
            self.entries.pop(entry.image, None)
            self.files.pop(entry.image, None)
        else:
            self.entries[entry.image], self.files[entry.image] = entry, path


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    if fault["loc"][-1:] == ("annotator",):
        return "annotator must be a name of up to 64 characters, which does not start with =, +, - or @"
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))

"""MURA's layout: {train,valid}/XR_<PART>/patient00001/study1_{positive,negative}/image1.png."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from demur.data.cases import Case
from demur.imaging import find_images
from demur.targets import Target

_PLACE = re.compile(
    r"(?:^|/)(?P<inside>(?P<split>train|valid)/XR_(?P<part>[A-Z]+)/(?P<patient>patient\d+)/"
    r"(?P<study>study\d+)_(?P<label>positive|negative)(?:/[^/]*)?)$"
)


def mura_cases(folder: Path, images: Sequence[Path], targets: Sequence[Target]) -> list[Case]:
    """The images that lie as MURA's do. Its `valid` is the test split, since its own is not public."""
    cases = []
    for path in images:
        if match := _PLACE.search(path.absolute().as_posix()):
            cases.append(
                Case(
                    path.relative_to(folder).as_posix(),
                    path,
                    {target.name: int(match["label"] == "positive") for target in targets if target.name == "abnormal"},
                    patient=match["patient"],
                    study="/".join(match.group("patient", "part", "study")),
                    split="train" if match["split"] == "train" else "test",
                    extras={"body_part": match["part"].lower()},
                )
            )
    return cases


def mura_list(table: Path, targets: Sequence[Target]) -> list[Case]:
    """The cases of one of MURA's CSV files, of images or of studies, which have no header; none for any other file."""
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        if file.read(5) != "MURA-":
            return []
        file.seek(0)
        matches = [_PLACE.search(row[0]) for row in csv.reader(file) if row]
    # The paths start with the name of the folder that the file is in, which may have been renamed.
    top = next((inner for inner in table.parent.glob("MURA-*") if inner.is_dir()), table.parent)
    places = [top / match["inside"] for match in matches if match]
    images = [image for place in places for image in (find_images(place)[0] if place.is_dir() else [place])]
    return mura_cases(top, images, targets)

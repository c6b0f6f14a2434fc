"""What a DATA or PATH argument can be: a table, a folder with one, a folder in a known layout, or just images."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set, ValuesView
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.data.cases import SPLITS, Case
from demur.data.formats.annotations import annotated_cases
from demur.data.formats.boxes import boxes_file, with_boxes
from demur.data.formats.image_names import ImageIndex, is_label_studio_path
from demur.data.formats.label_table import FaultyRows, parse_label, read_label_table
from demur.data.formats.spreadsheet import TABLE_ENDINGS
from demur.data.patient_names import with_named_patients
from demur.imaging import find_images
from demur.imaging.memory import InMemory, in_memory
from demur.imaging.own_files import is_own_figure, is_own_file, is_own_picture
from demur.imaging.reading import read_header
from demur.imaging.rejections import REJECTED, left_out_by_notes
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.targets import Target

# Fewer words than a table may use. One more would change the splits of runs that have begun.
_SPLIT_FOLDERS = {"valid": "val", "validation": "val"} | {name: name for name in SPLITS}
_CLASS_FOLDER = re.compile(r"(\d)(?:[ _-]?[^\W\d]\w*)?")
_OAI_NAME = re.compile(r"(\d{7})([LR])")
_MURA_PLACE = re.compile(
    r"(?:^|/)(?P<inside>(?P<split>train|valid)/XR_(?P<part>[A-Z]+)/(?P<patient>patient\d+)/"
    r"(?P<study>study\d+)_(?P<label>positive|negative)(?:/[^/]*)?)$"
)


def load_labelled(data: str | os.PathLike[str], targets: Sequence[Target]) -> list[Case]:
    """The cases of a label table, a folder that holds one, or a layout that needs none."""
    data = _existing(data)
    table = _table_at(data)
    cases = _not_rejected(_labelled_table(table, targets) if table else _laid_out(data, targets), [data])
    if not any(case.labels for case in cases):
        names = " or ".join(f'"{target.name}"' for target in targets)
        needs = f"a column {names} with at least one value" if table else f"labels or boxes of {names}"
        raise DemurError(f"{table or data} has no labels; it needs {needs}")
    return with_named_patients(cases, [table.parent] if table else None)


def load_inputs(inputs: Sequence[str | os.PathLike[str] | InMemory], targets: Sequence[Target]) -> list[Case]:
    """The cases to predict. A path that does not exist is a case too, and is refused when it is read."""
    sources = list(dict.fromkeys(each if isinstance(each, InMemory) else Path(each) for each in inputs))
    paths = [source for source in sources if isinstance(source, Path)]
    if paths == sources and not any(path.exists() for path in paths):
        _existing(paths[0])
    own_results = _own_results(paths)
    cases: list[Case] = []
    for source in sources:
        if isinstance(source, InMemory):
            cases.append(replace(named_case(Path(source.name), source.name), in_memory=source))
        elif source not in own_results:
            cases += _cases_at(source, targets)
    if not (cases := _not_rejected(cases, paths)):
        raise DemurError(f"there are no images in {', '.join(map(str, paths))}")
    return with_named_patients(_named_apart(cases), [path if path.is_dir() else path.parent for path in paths])


def _not_rejected(cases: list[Case], given: Sequence[Path]) -> list[Case]:
    """Without rejection notes, and the images that they take back. A folder's label table need not list its notes."""
    folders = [path.parent if path.stem.lower() == "labels" and path.is_file() else path for path in given]
    beside = (path for folder in folders if folder.is_dir() for path in folder.rglob("*"))
    left_out = left_out_by_notes([case.path for case in cases if not case.in_memory], beside)
    if rejected := [path for path, reason in left_out.items() if reason == REJECTED]:
        warn(f"left out {count(len(rejected), 'image')} that a rejection note takes back; the first is {min(rejected)}")
    return [case for case in cases if case.in_memory or case.path not in left_out]


def _cases_at(path: Path, targets: Sequence[Target]) -> list[Case]:
    table = _table_at(path)
    if not path.is_dir():
        return _listed(table, targets) if table else [named_case(path, path.as_posix())]
    if table:
        listed = _listed(table, targets)
        if unlisted := set(_patient_images(path)[0]) - {case.path for case in listed}:
            say(f"{table} is the list of images; {count(len(unlisted), 'other image')} in the folder left unread")
        return listed
    images, skipped = _patient_images(path)
    _say_skipped(skipped, path)
    studies = {case.path: case for case in mura_cases(path, images, targets)}
    return [
        replace(studies[image], image=image.as_posix()) if image in studies else named_case(image, image.as_posix())
        for image in images
    ]


def _named_apart(cases: list[Case]) -> list[Case]:
    """Two tables may use one name for different files, and so may two images in memory."""
    files_per_name = Counter(name for name, _ in {(case.image, case.path) for case in cases})
    cases = [replace(case, image=case.path.as_posix()) if files_per_name[case.image] > 1 else case for case in cases]
    taken = {case.image for case in cases if not case.in_memory}
    for index, case in enumerate(cases):
        if case.in_memory:
            name, copy = case.image, 1
            while name in taken:
                copy += 1
                name = f"{case.image} ({copy})"
            taken.add(name)
            cases[index] = replace(case, image=name)
    return cases


def _labelled_table(table: Path, targets: Sequence[Target]) -> list[Case]:
    try:
        return _with_presumed_patients(_listed(table, targets), table)
    except FaultyRows as error:  # the audit goes on with the other rows
        error.cases = _with_presumed_patients(_found_on_disk(error.cases, table), table)
        raise


def _listed(table: Path, targets: Sequence[Target]) -> list[Case]:
    cases = (table.is_file() and mura_list(table, targets)) or read_label_table(table, targets)
    located = any(target.boxes for target in targets) and boxes_file(table).is_file()
    return _found_on_disk(with_boxes(cases, boxes_file(table), targets) if located else cases, table)


def _found_on_disk(cases: list[Case], table: Path) -> list[Case]:
    """Label Studio exports the paths of its server. Those images are looked for under the table's folder."""
    lost = list(dict.fromkeys(c.image for c in cases if is_label_studio_path(c.image) and not c.path.is_file()))
    if not lost:
        return cases
    index = ImageIndex(_patient_images(table.parent)[0])
    found = dict(zip(lost, index.find_all([(table, name) for name in lost]), strict=True))
    return [replace(case, path=found.get(case.image, case.path)) for case in cases]


def _with_presumed_patients(cases: list[Case], table: Path) -> list[Case]:
    """A column that may be the patient is taken as such, which can leak nobody, unless a file's header knows better."""
    result = []
    first_image: dict[tuple[str, int], str] = {}
    for case in cases:
        if case.possible_patient and not read_header(case.path).patient:
            image = first_image.setdefault(case.possible_patient, case.image)
            result.append(replace(case, patient=f"patient of {image}"))
        else:
            result.append(replace(case, possible_patient=None))
    if column := next((case.possible_patient[0] for case in result if case.possible_patient), None):
        warn(f"{table} has no patient column, so rows with the same {column} count as one patient")
    return result


def _patient_images(folder: Path) -> tuple[list[Path], int]:
    """`find_images`, which also skips the figures of Demur's reports."""
    found, skipped = find_images(folder)
    images = [image for image in found if not is_own_figure(image)]
    return images, skipped + len(found) - len(images)


def _own_results(paths: list[Path]) -> set[Path]:
    """A wildcard takes in earlier results. A path that is given by itself is meant, and is read or refused."""
    own = {path for path in paths if len(paths) > 1 and (is_own_file(path) or is_own_picture(path))}
    if own:
        say(f"Skipped {count(len(own), 'file')} that Demur itself made; the first is {min(own)}")
    return own


def _laid_out(data: Path, targets: Sequence[Target]) -> list[Case]:
    located = any(target.boxes for target in targets)
    if data.is_file() and not (located and data.suffix.lower() == ".json"):
        raise DemurError(f"{data} is not a label table; give a CSV, TSV or xlsx file, or a folder")
    # COCO files often lie in a folder of their own, beside that of the images.
    top = data if data.is_dir() else data.parent.parent if data.parent.name == "annotations" else data.parent
    images, skipped = _patient_images(top)
    if cases := mura_cases(top, images, targets) or (located and annotated_cases(data, top, images, targets)):
        return cases
    if data.is_file():
        raise DemurError(f"{data} is not a COCO file with images in it; give one, a label table or a folder")
    _say_skipped(skipped, data)
    return _class_folders(data, images, targets)


def _existing(path: str | os.PathLike[str]) -> Path:
    if not Path(path).exists():
        raise DemurError(f"{path} does not exist; check the path")
    return Path(path)


def _table_at(path: Path) -> Path | None:
    if not path.is_dir():
        return path if path.suffix.lower() in TABLE_ENDINGS else None
    names = [f"labels{ending}" for ending in TABLE_ENDINGS]
    tables = sorted(file for file in path.iterdir() if file.name.lower() in names)
    if len(tables) > 1:
        raise DemurError(f"{path} holds {' and '.join(table.name for table in tables)}; give the one to use")
    return tables[0] if tables else None


def _say_skipped(skipped: int, folder: Path) -> None:
    if skipped:
        say(f"Skipped {count(skipped, 'file')} in {folder}: not images, or Demur's own results")


def named_case(path: Path, name: str) -> Case:
    """The case of a file with no table: its patient and side are those in its name, if that is as the OAI's."""
    match = _OAI_NAME.fullmatch(path.stem)
    return Case(name, path, patient=match[1], side=match[2]) if match else Case(name, path)


def _class_folders(folder: Path, images: Sequence[Path], targets: Sequence[Target]) -> list[Case]:
    target, *more = targets
    if more:
        raise DemurError(f"{folder} has no labels.csv; add one, since folders cannot label several targets")
    cases, unlabelled = [], Counter[str]()
    for path in images:
        relative = path.relative_to(folder)
        parts = relative.parts[:-1]
        split = _SPLIT_FOLDERS.get(parts[0].lower(), "") if parts else ""
        below = parts[1:] if split else parts
        if (label := _class_of(below[0], target) if below else None) is None:
            unlabelled["/".join(parts[: 2 if split else 1]) or "."] += 1
        elif label >= target.classes:
            raise DemurError(f"{path.parent} is a folder of class {label}, but the last is {target.classes - 1}")
        else:
            cases.append(replace(named_case(path, relative.as_posix()), labels={target.name: label}, split=split))
    if not cases:
        names = ", ".join(target.names) or f"0 to {target.classes - 1}"
        raise DemurError(
            f"{folder} has no labels.csv, and no folders of images named by class ({names}); add one of the two"
        )
    for name, number in unlabelled.items():
        say(f"Left out {count(number, 'image')} in {folder / name}, which is not a class folder")
    return cases


def _class_of(folder: str, target: Target) -> int | None:
    match = _CLASS_FOLDER.fullmatch(folder)
    if match and target.class_called(folder) is None:
        return int(match[1])
    spelt_out = re.search(r"[^\W\d]{4}", folder) or folder.lower().startswith(target.name.lower())  # unlike "v" or "n"
    return parse_label(folder, target) if spelt_out else target.class_called(folder)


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


def mura_cases(folder: Path, images: Sequence[Path], targets: Sequence[Target]) -> list[Case]:
    """The images that lie as MURA's do: {train,valid}/XR_<PART>/patient00001/study1_{positive,negative}/image1.png.

    Its `valid` is the test split, since its own is not public.
    """
    cases = []
    for path in images:
        if match := _MURA_PLACE.search(path.absolute().as_posix()):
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
        matches = [_MURA_PLACE.search(row[0]) for row in csv.reader(file) if row]
    # The paths start with the name of the folder that the file is in, which may have been renamed.
    top = next((inner for inner in table.parent.glob("MURA-*") if inner.is_dir()), table.parent)
    places = [top / match["inside"] for match in matches if match]
    images = [image for place in places for image in (find_images(place)[0] if place.is_dir() else [place])]
    return mura_cases(top, images, targets)

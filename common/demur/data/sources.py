"""What a DATA or PATH argument can be: a table, a folder with one, a folder per class, or just images."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.console import count, say
from demur.data.cases import Case
from demur.data.label_table import read_label_table
from demur.data.spreadsheet import TABLE_ENDINGS
from demur.errors import DemurError
from demur.imaging import find_images
from demur.targets import Target

_SPLIT_FOLDERS = {"train": "train", "test": "test", "calibration": "calibration"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_CLASS_FOLDER = re.compile(r"(\d)(?:[ _-]?[^\W\d]\w*)?")
_OAI_NAME = re.compile(r"(\d{7})([LR])")


def load_labelled(data: str | os.PathLike[str], targets: Sequence[Target]) -> list[Case]:
    """The cases of a label table, a folder that holds one, or a folder per class."""
    data = _existing(data)
    table = _table_at(data)
    if table is None and data.is_file():
        raise DemurError(f"{data} is not a label table; give a CSV, TSV or xlsx file, or a folder")
    cases = read_label_table(table, targets) if table else _class_folders(data, targets)
    if not any(case.labels for case in cases):
        names = " or ".join(f'"{target.name}"' for target in targets)
        raise DemurError(f"{table} has no labels; it needs a column {names} with at least one value")
    return cases


def load_inputs(paths: Sequence[str | os.PathLike[str]], targets: Sequence[Target]) -> list[Case]:
    """The cases to predict. A path that does not exist is a case too, and is refused when it is read."""
    if not any(Path(path).exists() for path in paths):
        _existing(paths[0])
    cases: list[Case] = []
    for path in dict.fromkeys(map(Path, paths)):
        table = _table_at(path)
        found = read_label_table(table, targets) if table else []
        if path.is_dir():
            images = _images_in(path, quiet=table is not None)
            if table is None:
                found = [_named_case(image, image.as_posix()) for image in images]
            elif unlisted := set(images) - {case.path for case in found}:
                say(f"{table} is the list of images; {count(len(unlisted), 'other image')} in the folder left unread")
        elif table is None:
            found = [_named_case(path, path.as_posix())]
        cases += found
    if not cases:
        raise DemurError(f"there are no images in {', '.join(map(str, paths))}")

    # Two tables may use one name for different files.
    files_per_name = Counter(name for name, _ in {(case.image, case.path) for case in cases})
    return [replace(case, image=case.path.as_posix()) if files_per_name[case.image] > 1 else case for case in cases]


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


def _images_in(folder: Path, quiet: bool = False) -> list[Path]:
    images, skipped = find_images(folder)
    if skipped and not quiet:
        say(f"Skipped {count(skipped, 'file')} in {folder} that {'is' if skipped == 1 else 'are'} not images")
    return images


def _named_case(path: Path, name: str) -> Case:
    match = _OAI_NAME.fullmatch(path.stem)
    return Case(name, path, patient=match[1], side=match[2]) if match else Case(name, path)


def _class_folders(folder: Path, targets: Sequence[Target]) -> list[Case]:
    target = targets[0]
    cases, strays = [], Counter[str]()
    for path in _images_in(folder):
        relative = path.relative_to(folder)
        parts = relative.parts[:-1]
        split = _SPLIT_FOLDERS.get(parts[0].lower(), "") if parts else ""
        below = parts[1:] if split else parts
        match = _CLASS_FOLDER.fullmatch(below[0]) if below and len(targets) == 1 else None
        if match is None:
            strays["/".join(parts[: 2 if split else 1]) or "."] += 1
        elif int(match[1]) >= target.classes:
            raise DemurError(f"{path.parent} is a folder of class {match[1]}, but the last is {target.classes - 1}")
        else:
            case = _named_case(path, relative.as_posix())
            cases.append(replace(case, labels={target.name: int(match[1])}, split=split))
    if not cases:
        raise DemurError(
            f"{folder} has no labels.csv, and no folders of images named by class (0 to {target.classes - 1}); "
            "add one of the two"
        )
    for name, number in strays.items():
        say(f"Left out {count(number, 'image')} in {folder / name}, which is not a class folder")
    return cases

"""Whose eye or knee a file shows, where only its name says so: `786_left.jpg`, `1222_OD_1.jpg`, `p17/right.jpg`."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from demur.data.cases import Case
from demur.data.formats.columns import SIDE_WORDS
from demur.imaging.reading import read_header
from demur.system.console import count, say

_NAME = re.compile(r"(?:(?P<who>.+?)[_ .-])??(?P<side>left|right|od|os|l|r)(?P<view>[_ .-]?\d)?", re.IGNORECASE)
_MOST_OF_A_PATIENT = 8  # files. More of one name are a series of several people


def side_in(name: PurePath) -> str:
    """ "L", "R" or ""."""
    match = _NAME.fullmatch(name.stem)
    return SIDE_WORDS[match["side"].lower()] if match else ""


def patients_in(paths: Sequence[PurePath], top: PurePath | None) -> list[str]:
    """For each file, its patient, or "". That is its name up to the side, after its folders below `top`.

    Two folders may each have a patient 1, so they are kept apart. With no `top`, a number holds across all folders.
    """
    patients = []
    for path in paths:
        match = _NAME.fullmatch(path.stem)
        who = match["who"] or "" if match else ""
        is_numbered = bool(re.search(r"\d", who))
        if match is None or (who and match["view"] and not is_numbered):  # knee_left_1 and knee_left_2 are two people
            patients.append("")
        elif top is None:
            patients.append(who * is_numbered)
        else:
            patients.append("/".join(filter(None, [*path.parent.relative_to(top).parts, who])) or top.name)
    files = Counter(patient for patient, _ in set(zip(patients, paths, strict=True)))
    return [patient if files[patient] <= _MOST_OF_A_PATIENT else "" for patient in patients]


def common_folder(folders: Sequence[PurePath]) -> PurePath:
    return PurePath(os.path.commonpath(folders))


def rule_in_words(patients: Sequence[str], names: Sequence[str]) -> str:
    """What `patients_in` did to files of these names; "" if nothing."""
    named = [(patient, name) for patient, name in zip(patients, names, strict=True) if patient]
    if not named:
        return ""
    return (
        f"{count(len({name for _, name in named}), 'file')} count as {count(len(dict(named)), 'patient')}, by what "
        f"their names have before the side: {named[0][1]} is of patient {named[0][0]}."
    )


def with_named_patients(cases: Sequence[Case], folders: Sequence[Path] | None) -> list[Case]:
    """The cases, with the patient and the side in its name for each file whose table and header give no patient.

    Args:
        folders: those that the user gave. With None, as for a folder for each class, a patient's files may lie apart.
    """
    rows = [
        row
        for row, case in enumerate(cases)
        if not (case.patient or case.study) and side_in(case.path) and not read_header(case.source).patient
    ]
    if not rows:
        return list(cases)
    paths = [PurePath(os.path.normpath(cases[row].path.absolute())) for row in rows]
    given = [PurePath(os.path.normpath(folder.absolute())) for folder in folders or ()]
    patients = patients_in(
        paths, None if folders is None else common_folder([*given, *(path.parent for path in paths)])
    )
    if rule := rule_in_words(patients, [cases[row].image for row in rows]):
        say(rule)
    named = list(cases)
    for row, patient in zip(rows, patients, strict=True):
        case = cases[row]
        side = case.side or ("" if case.both_sides else read_header(case.source).side or side_in(case.path))
        named[row] = replace(case, patient=patient, side=side)
    return named

"""From a DICOM data set to a `Header`. An attribute that is empty or malformed counts as absent."""

import hashlib
import logging
import math
import re
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import cache
from typing import Any

from pydicom import Dataset, Sequence
from pydicom.datadict import dictionary_VR, keyword_for_tag
from pydicom.multival import MultiValue

from demur.imaging.picture import Header

# Codes, numbers and short texts are kept; names, dates, long texts and binary data are not.
_KEPT_VRS = {"AS", "CS", "DS", "FD", "FL", "IS", "LO", "SH", "SL", "SS", "UI", "UL", "US"}
_PATIENT_GROUP, _KEPT_PATIENT_VRS = 0x0010, {"AS", "CS"}
_CONTEXT_GROUPS = {  # of DICOM PS3.16, which list the standard codes of each sequence
    "AnatomicRegionSequence": ("CID4009", "CID4209"),
    "ViewCodeSequence": ("CID4010",),
}
_SIDES = {  # in English, French, Spanish, German and Italian. "R/O" is "rule out"
    "L": r"L(?! SPINE)|LT|LEFT|LT?KNEE|KNEELT?|GAUCHE|(?<=GENOU )G|IZQ\w*|IZDA|LINK(S|E[MNRS]?)|LI|SINISTR[OA]",
    "R": r"R(?! O\b)|RT|RIGHT|RT?KNEE|KNEERT?|DROITE?|DTE?|(?<=GENOU )D|DERECH[OA]|(?<=RODILLA )DER|DCH[OA]|"
    r"RECHT(S|E[MNRS]?)|(?<=KNIE )RE|DESTR[OA]",
    "": r"BOTH|BI ?LAT\w*|DEUX|AMB[OA]S|BDS|BEIDE\w*|GENOUX|RODILLAS|KNEES|OU",
}
_EYES = {"OS": "L", "OI": "L", "OG": "L", "OD": "R"}
_SIDE_CODES = {"7771000": "L", "G-A101": "L", "24028007": "R", "G-A100": "R", "51440002": "", "G-A102": ""}
_UNITS_IN_A_YEAR = {"Y": 1, "": 1, "M": 12, "W": 52, "D": 365}
_OLDEST = 115  # years: an older patient was born on an anonymiser's date, such as 1 January 1900


def header_of(dataset: Dataset, also: Iterable[str] = ()) -> Header:
    """What a data set says of its image. `also` names attributes to keep whatever they hold."""
    patient = text(dataset, "PatientID")
    # An anonymiser's placeholder would make everyone one patient.
    patient = "" if re.fullmatch(r"anon(ymous|ymi[sz]ed)?|unknown|none|removed|0+", patient.lower()) else patient
    sex = text(dataset, "PatientSex").upper()[:1]
    taken = _date(dataset, "StudyDate") or _date(dataset, "AcquisitionDate") or _date(dataset, "ContentDate")
    return Header(
        patient=patient,
        study=text(dataset, "StudyInstanceUID"),
        side=_side(dataset),
        view=text(dataset, "ViewPosition").upper(),
        device=f"{text(dataset, 'Manufacturer')} {text(dataset, 'ManufacturerModelName')}".strip(),
        date=taken.isoformat() if taken else "",
        age=_stated_age(dataset) or _age_on(taken, dataset),
        sex=sex if sex in ("F", "M", "O") else "",
        identity=(patient, issuer_of(dataset), *_hashed_name_and_birth(dataset)),
        attributes=_attributes(dataset, also),
    )


def issuer_of(dataset: Dataset) -> str:
    """Who gave out the Patient ID. Two hospitals may have given one number to two people."""
    qualifiers = items(dataset, "IssuerOfPatientIDQualifiersSequence")
    return text(dataset, "IssuerOfPatientID") or "".join(text(each, "UniversalEntityID") for each in qualifiers)


def _hashed_name_and_birth(dataset: Dataset) -> list[str]:
    """Each is "" if it is not given. The date is hashed with the name, since alone it could be found by trying all."""
    name, born = words(text(dataset, "PatientName")), _date(dataset, "PatientBirthDate")
    study = text(dataset, "StudyInstanceUID")
    return [
        hashlib.sha256(ascii((study, *facts)).encode()).hexdigest()[:12] if all(facts) else ""
        for facts in ([name], [name, born])
    ]


def value(dataset: Dataset, keyword: str) -> Any:
    """An attribute's value, or None if it is absent or cannot be parsed."""
    with suppress(Exception):  # a parser raises every kind of error on a damaged value
        return dataset.get(keyword)
    return None


def text(dataset: Dataset, keyword: str) -> str:
    """An attribute as DICOM writes it, with a backslash between its values."""
    found = value(dataset, keyword)
    parts = found if isinstance(found, MultiValue | list) else [found]
    return "\\".join("" if part is None else str(part).strip(" \0") for part in parts).strip("\\")


def words(text: str) -> str:
    """In capitals without accents, and with one space for whatever lies between two words."""
    letters = "".join(sign for sign in unicodedata.normalize("NFKD", text) if not unicodedata.combining(sign))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", letters.upper()))


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """An attribute's values; none unless every one of them is a finite number."""
    with suppress(ValueError):
        found = [float(part) for part in text(dataset, keyword).split("\\")]
        return found if all(map(math.isfinite, found)) else []
    return []


def items(dataset: Dataset, keyword: str) -> list[Dataset]:
    """The items of a sequence."""
    sequence = value(dataset, keyword)
    return list(sequence) if isinstance(sequence, Sequence) else []


def _side(dataset: Dataset) -> str:
    """From the first attribute that speaks of sides, the coded ones before free text; "" if it speaks of both."""
    stated = (text(dataset, "ImageLaterality") or text(dataset, "Laterality")).upper()
    if stated not in ("", "U"):  # "unpaired" is also what some machines write when nobody chose
        return {"L": "L", "LEFT": "L", "R": "R", "RIGHT": "R"}.get(stated, "")
    modifiers = [
        text(modifier, "CodeValue")
        for part in ("AnatomicRegion", "PrimaryAnatomicStructure")
        for region in items(dataset, f"{part}Sequence")
        for modifier in items(region, f"{part}ModifierSequence")
    ]
    sides = {_SIDE_CODES[code] for code in modifiers if code in _SIDE_CODES}
    of_an_eye = text(dataset, "Modality").upper() in ("OP", "XC")
    for keyword in ("BodyPartExamined", "SeriesDescription", "ProtocolName", "StudyDescription"):
        if sides:
            break
        said = words(text(dataset, keyword))
        sides = {side for side, spellings in _SIDES.items() if re.search(rf"\b({spellings})\b", said)}
        sides |= {_EYES[word] for word in said.split() if word in _EYES and of_an_eye}
    return sides.pop() if len(sides) == 1 else ""


def _attributes(dataset: Dataset, also: Iterable[str]) -> dict[str, str]:
    keywords = [
        keyword
        for tag in dataset.keys()  # noqa: SIM118, since iterating a data set would parse every element
        if (keyword := keyword_for_tag(tag))
        and dictionary_VR(tag) in (_KEPT_PATIENT_VRS if tag.group == _PATIENT_GROUP else _KEPT_VRS)
    ]
    attributes = {keyword: text(dataset, keyword) for keyword in (*keywords, *also)}
    for keyword, groups in _CONTEXT_GROUPS.items():
        attributes[keyword] = "\\".join(filter(None, (_meaning(item, groups) for item in items(dataset, keyword))))
    sources = items(dataset, "SourceImageSequence")
    attributes["SourceImageSequence"] = "\\".join(text(source, "ReferencedSOPInstanceUID") for source in sources)
    return {keyword: found for keyword, found in attributes.items() if found}


def _meaning(item: Dataset, groups: tuple[str, ...]) -> str:
    """The standard's English words for a code, since the file's own may be in any language, or missing."""
    return _standard_meanings(groups).get(text(item, "CodeValue")) or text(item, "CodeMeaning")


@cache
def _standard_meanings(groups: tuple[str, ...]) -> dict[str, str]:
    """By SNOMED CT's code, and by the older SNOMED RT code that most machines still write."""
    from pydicom.sr.codedict import codes  # which takes a moment, and most files have no codes
    from pydicom.sr.coding import snomed_mapping

    meanings = {code.value: code.meaning for group in groups for code in getattr(codes, group).concepts.values()}
    older = snomed_mapping["SCT"]
    return meanings | {older[code]: meaning for code, meaning in meanings.items() if code in older}


def _date(dataset: Dataset, keyword: str) -> date | None:
    digits = text(dataset, keyword).replace(".", "").replace("-", "")
    with suppress(ValueError):
        return date.fromisoformat(f"{digits[:4]}-{digits[4:6]}-{digits[6:]}")
    return None


def _stated_age(dataset: Dataset) -> float | None:
    """Anonymisers write an age of 000Y, which is none."""
    stated = re.fullmatch(r"(\d{1,3}) ?([YMWD]?)", text(dataset, "PatientAge").upper())
    years = round(int(stated[1]) / _UNITS_IN_A_YEAR[stated[2]], 3) if stated else 0
    return years if 0 < years <= _OLDEST else None


def _age_on(day: date | None, dataset: Dataset) -> float | None:
    """In whole years, so that the birth date cannot be worked out from it."""
    born = _date(dataset, "PatientBirthDate")
    if day is None or born is None or born >= day or born == date(1900, 1, 1):
        return None
    years = day.year - born.year - ((day.month, day.day) < (born.month, born.day))
    return float(years) if years <= _OLDEST else None


_thread = threading.local()
_changing_filters = threading.Lock()


def _is_discreet() -> bool:
    return getattr(_thread, "discreet", False)


class _WhileDiscreet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_discreet()


class _AnyWhileDiscreet(Warning, metaclass=_WhileDiscreet):
    """Matches every warning of a discreet thread, and no other's. `catch_warnings` is not safe across threads."""


logging.getLogger("pydicom").addFilter(lambda record: not _is_discreet())


@contextmanager
def discreetly() -> Iterator[None]:
    """Drop this thread's warnings and pydicom's log, which quote any odd header value. That may be a name."""
    with _changing_filters:
        if not warnings.filters or warnings.filters[0][2] is not _AnyWhileDiscreet:
            warnings.simplefilter("ignore", _AnyWhileDiscreet)
    before, _thread.discreet = _is_discreet(), True
    try:
        yield
    finally:
        _thread.discreet = before

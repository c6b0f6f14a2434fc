"""The items of a structured report's tree (DICOM PS3.3, C.17.3), as bytes in Explicit VR Little Endian and UTF-8.

A report has some two thousand elements. As pydicom's data sets they take as long to write as the network takes to read
the image, and as highdicom's several times that. The tests read every report with both, and with dcmtk.
"""

import json
import struct
import uuid
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.sr.coding import Code

CONTAINS, MODIFIER, CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"
SELECTED_FROM, INFERRED_FROM = "SELECTED FROM", "INFERRED FROM"
NO_UNITS = Code("1", "UCUM", "no units")
FROM_0_TO_1 = Code("{0:1}", "UCUM", "range: 0:1")  # a viewer prints "no units" as a 1 after the number
SOURCE = Code("260753009", "SCT", "Source")

Item = bytes
"""The elements of a data set, in the order of their tags."""

_LONGEST_CODE_VALUE, _LONGEST_MEANING = 16, 64
_NUMBER_FORMATS = {"FD": "d", "FL": "f", "UL": "L"}
_VRS_OF_LONG_LENGTH = {"OB", "SQ", "UC", "UT"}


def elements(**attributes: Any) -> dict[int, bytes]:
    """By tag. A value is text, or a list of numbers or of `Item`s. An attribute whose value is None is left out."""
    return dict(_element(keyword, value) for keyword, value in attributes.items() if value is not None)


def joined(by_tag: Mapping[int, bytes]) -> Item:
    return b"".join(by_tag[tag] for tag in sorted(by_tag))


def item(**attributes: Any) -> Item:
    return joined(elements(**attributes))


def container(name: Code, items: Sequence[Item], template: str = "", relation: str = CONTAINS) -> Item:
    return joined(container_elements(name, items, template, relation))


def container_elements(name: Code, items: Sequence[Item], template: str = "", relation: str = "") -> dict[int, bytes]:
    """The root has no `relation`. Were the items `CONTINUOUS`, a viewer would run them together without their names."""
    templates = [item(MappingResource="DCMR", TemplateIdentifier=template)] if template else None
    content = elements(ContinuityOfContent="SEPARATE", ContentTemplateSequence=templates, ContentSequence=items)
    return _heading("CONTAINER", *name[:3], relation) | content


def coded(name: Code, value: Code, relation: str = CONTAINS, modifiers: Sequence[Item] = ()) -> Item:
    return _item("CODE", name, relation, ConceptCodeSequence=[_code(*value[:3])], ContentSequence=modifiers or None)


def text(name: Code, value: str, relation: str = CONTAINS) -> Item:
    return _item("TEXT", name, relation, TextValue=value)


def uid_reference(name: Code, uid: str) -> Item:
    return _item("UIDREF", name, CONTEXT, UID=uid)


def number(name: Code, value: float, *sources: Item, unit: Code = FROM_0_TO_1) -> Item:
    """`sources` are the image or the lines that it was `INFERRED_FROM`, without which OHIF shows no report at all."""
    measured = item(
        MeasurementUnitsCodeSequence=[_code(*unit[:3])], FloatingPointValue=[value], NumericValue=f"{value:.6g}"
    )
    return _item("NUM", name, CONTAINS, MeasuredValueSequence=[measured], ContentSequence=sources)


def image(name: Code, header: Dataset, relation: str = CONTAINS) -> Item:
    return _item("IMAGE", name, relation, ReferencedSOPSequence=[reference(header.SOPClassUID, header.SOPInstanceUID)])


def outline(name: Code, points: Sequence[tuple[float, float]], header: Dataset, relation: str = CONTAINS) -> Item:
    """A line through `points`, in the pixels of the image that has this `header`."""
    coordinates, source = [value for point in points for value in point], image(SOURCE, header, SELECTED_FROM)
    return _item("SCOORD", name, relation, GraphicType="POLYLINE", GraphicData=coordinates, ContentSequence=[source])


def reference(sop_class: str, uid: str) -> Item:
    return item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)


def selected(sop_class: str, uid: str, kind: str) -> Item:
    """One of the objects that a key object selection lists. `kind` is "IMAGE" or "COMPOSITE"."""
    return item(RelationshipType=CONTAINS, ValueType=kind, ReferencedSOPSequence=[reference(sop_class, uid)])


def code_item(code: Code) -> Item:
    return _code(*code[:3])


def _item(kind: str, name: Code, relation: str, **attributes: Any) -> Item:
    return joined(_heading(kind, *name[:3], relation) | elements(**attributes))


@lru_cache(maxsize=1024)
def _heading(kind: str, value: str, scheme: str, meaning: str, relation: str) -> dict[int, bytes]:
    names = [_code(value, scheme, meaning)]
    return elements(ValueType=kind, ConceptNameCodeSequence=names, RelationshipType=relation or None)


@lru_cache(maxsize=1024)
def _code(value: str, scheme: str, meaning: str) -> Item:
    keyword = "CodeValue" if len(value) <= _LONGEST_CODE_VALUE else "LongCodeValue"
    return item(**{keyword: value}, CodingSchemeDesignator=scheme, CodeMeaning=meaning[:_LONGEST_MEANING])


def _element(keyword: str, value: Any) -> tuple[int, bytes]:
    """As in PS3.5, 7.1.2. Every sequence and item states its length."""
    tag, vr, start = _entry(keyword)
    if vr == "SQ":
        content = b"".join(struct.pack("<HHL", 0xFFFE, 0xE000, len(each)) + each for each in value)
    elif vr in _NUMBER_FORMATS:
        content = struct.pack(f"<{len(value)}{_NUMBER_FORMATS[vr]}", *value)
    else:
        content = value if isinstance(value, bytes) else str(value).encode(errors="replace")
        content += (b"\0" if vr == "UI" else b" ") * (len(content) % 2)
    return tag, start + struct.pack("<2xL" if vr in _VRS_OF_LONG_LENGTH else "<H", len(content)) + content


@cache
def _entry(keyword: str) -> tuple[int, str, bytes]:
    """An attribute's tag, its value representation, and the bytes of both."""
    tag = tag_for_keyword(keyword)
    assert tag is not None, keyword
    vr = dictionary_VR(tag)
    return tag, vr, struct.pack("<HH", *divmod(tag, 0x10000)) + vr.encode()


_NAMESPACE = uuid.UUID("7e77d6e5-3c0b-4c5e-9a57-0f6f2f0c1d52")


def derived_uid(*facts: object) -> str:
    """A name-based UUID in DICOM's form (PS3.5, B.2). The facts must be JSON."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, json.dumps(facts)).int}"

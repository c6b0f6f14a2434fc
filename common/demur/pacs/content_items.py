"""The items of a structured report's tree (DICOM PS3.3, C.17.3), as plain data sets.

highdicom has classes for these, and the tests read every report with it. But it copies and searches the whole tree
several times for each report, which takes about as long as the network does.
"""

import json
import uuid
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydicom import DataElement, Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import DSfloat

CONTAINS, MODIFIER, CONTEXT, SELECTED_FROM = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT", "SELECTED FROM"
_LONGEST_CODE_VALUE, _LONGEST_MEANING = 16, 64


def dataset(**attributes: Any) -> Dataset:
    return _filled(Dataset(), attributes)


def container(name: Code, items: Sequence[Dataset], template: str = "", relation: str = CONTAINS) -> Dataset:
    """The root has no `relation`."""
    item = _item("CONTAINER", name, relation, ContinuityOfContent="CONTINUOUS", ContentSequence=list(items))
    if template:
        item.ContentTemplateSequence = [dataset(MappingResource="DCMR", TemplateIdentifier=template)]
    return item


def coded(name: Code, value: Code, relation: str = CONTAINS, modifiers: Sequence[Dataset] = ()) -> Dataset:
    item = _item("CODE", name, relation, ConceptCodeSequence=[_code_item(*value[:3])])
    if modifiers:
        item.ContentSequence = list(modifiers)
    return item


def text(name: Code, value: str, relation: str = CONTAINS) -> Dataset:
    return _item("TEXT", name, relation, TextValue=value)


def uid_reference(name: Code, uid: str) -> Dataset:
    return _item("UIDREF", name, CONTEXT, UID=uid)


def number(name: Code, value: float) -> Dataset:
    """One without a unit, such as a probability."""
    unit = _code_item(*codes.UCUM.NoUnits[:3])
    digits = DSfloat(float(value), auto_format=True)
    measured = dataset(MeasurementUnitsCodeSequence=[unit], FloatingPointValue=float(value), NumericValue=digits)
    return _item("NUM", name, CONTAINS, MeasuredValueSequence=[measured])


def image(name: Code, header: Dataset, relation: str = CONTAINS) -> Dataset:
    return _item("IMAGE", name, relation, ReferencedSOPSequence=[reference(header.SOPClassUID, header.SOPInstanceUID)])


def outline(name: Code, points: Sequence[tuple[float, float]], source: Dataset) -> Dataset:
    """A line through `points`, in the pixels of the image item `source`."""
    coordinates = [float(value) for point in points for value in point]
    return _item("SCOORD", name, CONTAINS, GraphicType="POLYLINE", GraphicData=coordinates, ContentSequence=[source])


def reference(sop_class: str, uid: str) -> Dataset:
    return dataset(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=uid)


def _item(kind: str, name: Code, relation: str, **attributes: Any) -> Dataset:
    return _filled(Dataset({element.tag: element for element in _heading(kind, *name[:3], relation)}), attributes)


def _filled(item: Dataset, attributes: dict[str, Any]) -> Dataset:
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


@lru_cache(maxsize=1024)
def _heading(kind: str, value: str, scheme: str, meaning: str, relation: str) -> list[DataElement]:
    """Reports share these elements, and never change them."""
    heading = dataset(ValueType=kind, ConceptNameCodeSequence=[_code_item(value, scheme, meaning)])
    if relation:
        heading.RelationshipType = relation
    return list(heading)


@lru_cache(maxsize=1024)
def _code_item(value: str, scheme: str, meaning: str) -> Dataset:
    keyword = "CodeValue" if len(value) <= _LONGEST_CODE_VALUE else "LongCodeValue"
    return dataset(**{keyword: value}, CodingSchemeDesignator=scheme, CodeMeaning=meaning[:_LONGEST_MEANING])


_NAMESPACE = uuid.UUID("7e77d6e5-3c0b-4c5e-9a57-0f6f2f0c1d52")


def derived_uid(*facts: object) -> str:
    """A name-based UUID in DICOM's form (PS3.5, B.2). The facts must be JSON."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, json.dumps(facts)).int}"

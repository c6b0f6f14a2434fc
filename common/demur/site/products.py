"""A product that Demur does not run: its answers out of its structured reports, and what they say of each image."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydicom import Dataset
from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.anatomy.regions import Region
from demur.data.cases import Case, unpadded
from demur.imaging.dicom_header import items, numbers, text
from demur.imaging.geometry import Box
from demur.imaging.picture import Header, ImageSummary
from demur.inference.predictor import RawOutput
from demur.network_outputs import NetworkOutputs
from demur.site.schema import ProductAnswer, Study
from demur.site.settings import Product, ProductTarget

NO_RESULT = "the product has sent no result for it"
_OTHER_VERSION = "the result is from another version of the product than the one in the site's settings"
_UNPLACED = "the product has also answered for an image or a side that this study does not have"
_SHARED_UID = "two of its images have one UID, so it is not known which of them the product was given"
_FINDING = "DCM:121071"
_LATERALITY = ("SCT:272741003", "SRT:G-C171")
_SIDES = {"SCT:7771000": "L", "SRT:G-A101": "L", "SCT:24028007": "R", "SRT:G-A100": "R"}
_LEAST_PROBABILITY = 1e-7


def probabilities_of(target: ProductTarget, score: float | None = None, label: int | None = None) -> list[float]:
    """From a score or a class. Empty if that is out of range, which leaves the question without an answer."""
    if score is not None and 0 <= score <= target.highest_score:
        return [1 - score / target.highest_score, score / target.highest_score]
    return [float(each == label) for each in range(target.classes)] if label in range(target.classes) else []


def now_as_made() -> str:
    return time.strftime("%Y%m%d%H%M%S")


def answers_in_report(products: Sequence[Product], report: Dataset) -> list[ProductAnswer]:
    """None unless it is a structured report of one of the products, with a code that the settings map."""
    maker = text(report, "Manufacturer").casefold()
    own = [each for each in products if each.manufacturer and each.manufacturer.casefold() == maker]
    if not own or "ContentSequence" not in report:
        return []
    made = re.sub(r"\D", "", text(report, "ContentDate") + text(report, "ContentTime")).ljust(14, "0")[:14]
    facts: dict[str, Any] = {"source": text(report, "SOPInstanceUID"), "version": text(report, "SoftwareVersions")}
    facts["made"] = made if int(made) else now_as_made()
    facts["evidence"] = [
        text(each, "ReferencedSOPInstanceUID")
        for keyword in ("CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence")
        for study in items(report, keyword)
        for series in items(study, "ReferencedSeriesSequence")
        for each in items(series, "ReferencedSOPSequence")
    ]
    return [
        ProductAnswer(product=product.name, target=target.name, probabilities=probabilities, **facts, **_place(group))
        for product in own
        for target in product.targets
        for group, item in _items_in_groups(report)
        if _code(item, "ConceptNameCodeSequence") == (target.score or target.answer) and _is_about(group, target)
        for probabilities in [_value(item, target)]
    ]


def _items_in_groups(group: Dataset) -> Iterator[tuple[Dataset, Dataset]]:
    """Each content item, after the innermost container that it lies in."""
    for item in _members(group):
        if text(item, "ValueType") == "CONTAINER":
            yield from _items_in_groups(item)
        else:
            yield group, item


def _members(parent: Dataset) -> Iterator[Dataset]:
    """The items under it, but none of those inside a further container."""
    for item in items(parent, "ContentSequence"):
        yield item
        if text(item, "ValueType") != "CONTAINER":
            yield from _members(item)


def _code(item: Dataset, sequence: str = "ConceptCodeSequence") -> str:
    for code in items(item, sequence):
        return f"{text(code, 'CodingSchemeDesignator')}:{text(code, 'CodeValue') or text(code, 'LongCodeValue')}"
    return ""


def _values_of(group: Dataset, *names: str) -> set[str]:
    return {_code(item) for item in _members(group) if _code(item, "ConceptNameCodeSequence") in names}


def _is_about(group: Dataset, target: ProductTarget) -> bool:
    return not target.finding or target.finding in _values_of(group, _FINDING)


def _place(group: Dataset) -> dict[str, str]:
    """The one side and the one image that a group speaks of; "" where it names none, or several."""
    sides = {_SIDES.get(code, "") for code in _values_of(group, *_LATERALITY)}
    images = {
        text(each, "ReferencedSOPInstanceUID")
        for item in _members(group)
        for each in items(item, "ReferencedSOPSequence")
    }
    return {"side": sides.pop() if len(sides) == 1 else "", "image": images.pop() if len(images) == 1 else ""}


def _value(item: Dataset, target: ProductTarget) -> list[float]:
    measured = [value for each in items(item, "MeasuredValueSequence") for value in numbers(each, "NumericValue")]
    if target.score:
        return probabilities_of(target, score=measured[0]) if measured else []
    grade = int(measured[0]) if measured and measured[0].is_integer() else None
    return probabilities_of(target, label=target.values.get(_code(item), grade))


def standing_answers(session: Session, product: Product, study: Study) -> list[ProductAnswer]:
    """The study's answers that the PACS has not withdrawn. A table's must not name another patient."""
    by_study = ProductAnswer.study_id == study.id
    by_accession = (ProductAnswer.accession == study.accession) & (ProductAnswer.accession != "")
    own = select(ProductAnswer).where(ProductAnswer.product == product.name, by_study | by_accession)
    withdrawn = {instance.uid for instance in study.instances if instance.withdrawn}
    images = [instance.uid for instance in study.instances if instance.is_image]

    def stands(answer: ProductAnswer) -> bool:
        """One that does not say which images it is from may be from any."""
        made_from = [answer.image] if answer.image else answer.evidence or images
        is_of_the_patient = not (answer.patient and study.patient) or unpadded(answer.patient) == unpadded(
            study.patient
        )
        return is_of_the_patient and not withdrawn & {answer.source, *made_from}

    return list(filter(stands, session.scalars(own.order_by(ProductAnswer.id))))


@dataclass(frozen=True)
class Shown:
    """An image that suits the product."""

    case: Case
    uid: str
    header: Header


def outputs_of(product: Product, images: Sequence[Shown], answers: Sequence[ProductAnswer]) -> list[RawOutput]:
    """The answers as if a network had given them: an output for each image, or for each side of one that shows both.

    An answer speaks of the image that it names, or else of every image of its side, or else of the whole study.
    """
    regions: list[tuple[Shown, int, str]] = []
    stated_sides = {image.header.side for image in images}
    for image in images:
        own = [
            each for each in answers if each.image == image.uid or (not each.image and each.side not in stated_sides)
        ]
        sides = [image.header.side] if image.header.side else sorted({each.side for each in own} - {""}, reverse=True)
        regions += [(image, instance, side) for instance, side in enumerate(sides or [""])]

    fitting = [[each for each in answers if _speaks_of(each, image.uid, side)] for image, _, side in regions]
    is_all_placed = all(any(answer in own for own in fitting) for answer in answers)
    outputs = []
    for (image, instance, side), own in zip(regions, fitting, strict=True):
        chosen = [_latest([each for each in own if each.target == target.name], target) for target in product.targets]
        logits = np.zeros((len(chosen), product.targets[0].classes))
        has_namesake = sum(each.uid == image.uid for each in images) > 1
        region = Region(Box(0, 0, 0, 0), doubt=_SHARED_UID if has_namesake else "" if is_all_placed else _UNPLACED)
        for row, answer in zip(logits, chosen, strict=True):
            if answer is None or len(answer.probabilities) != len(row):
                region = region.with_nothing_to_grade(NO_RESULT)
                break
            row[:] = [math.log(max(each, _LEAST_PROBABILITY)) for each in answer.probabilities]
            if answer.version and product.version not in (
                *re.split(r"[\\\s]+", answer.version),
                *answer.version.split("\\"),
            ):
                region = replace(region, doubt=_OTHER_VERSION)
        summary, case = ImageSummary(image.header, signature=np.zeros(1)), replace(image.case, side=side)
        outputs.append(RawOutput(case, instance, region, summary, NetworkOutputs("logits", logits)))
    return outputs


def _speaks_of(answer: ProductAnswer, image: str, side: str) -> bool:
    """Never of an image that the product was not given, such as a late one."""
    was_given = answer.image == image if answer.image else image in (answer.evidence or [image])
    return was_given and answer.side in ("", side)


def _latest(answers: Sequence[ProductAnswer], target: ProductTarget) -> ProductAnswer | None:
    """Of the latest report or table, the worst answer: a report may have one for each lesion."""
    if not answers:
        return None
    last = max(answers, key=lambda answer: (answer.made, answer.id))
    own = [each for each in answers if (each.source, each.made) == (last.source, last.made)] if last.source else [last]
    # One that could not be understood counts as the worst, so that it is not overruled by a healthy one beside it.
    return max(
        own,
        key=lambda each: np.dot(each.probabilities, range(len(each.probabilities))) if each.probabilities else math.inf,
    )

"""A study's record as the ledger keeps it: what its rows lack, the way back from them, and its one page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import TypeAdapter
from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.anatomy.evidence import Evidence
from demur.imaging import read_image
from demur.imaging.geometry import Box
from demur.pacs.objects import Author
from demur.results.record import FoundBox, ImageResult, Outcome, RegionResult, StudyDecision, StudyResult, Validity
from demur.results.table import images_of
from demur.site.folder import Site, calibration_of
from demur.site.schema import BLIND, Answer, Report, Study
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import ACCEPTED

_MOST_EARLIER = 10


@dataclass(frozen=True)
class _Drawn:
    """What is drawn on a region, and is in neither the results table nor `boxes.csv`."""

    image: str
    instance: int
    evidence: Evidence
    view: tuple[float, float, float, float] | None
    boxes: dict[str, tuple[FoundBox, ...]]


_DRAWN = TypeAdapter(list[_Drawn])


def drawn_on(images: Iterable[ImageResult]) -> list[dict[str, Any]]:
    """The "regions" of a report's details."""
    drawn = [
        _Drawn(image.name, each.instance, each.evidence, each.view, _unlisted_boxes(each))
        for image in images
        for each in image.regions
    ]
    return _DRAWN.dump_python(drawn, mode="json", warnings=False)


def _unlisted_boxes(region: RegionResult) -> dict[str, tuple[FoundBox, ...]]:
    return {each.target.name: each.boxes for each in region.answers if each.boxes and each.target.boxes != "own"}


def images_in(report: Report, answers: Iterable[Answer], calibration: Calibration) -> list[ImageResult]:
    """Those that some of a report's `answers` are of."""
    drawn = {(each.image, each.instance): each for each in _DRAWN.validate_python(report.details.get("regions", []))}

    def whole(image: ImageResult, region: RegionResult) -> RegionResult:
        if (own := drawn.get((image.name, region.instance))) is None:
            return region
        with_boxes = tuple(replace(each, boxes=own.boxes.get(each.target.name, each.boxes)) for each in region.answers)
        return replace(region, answers=with_boxes, evidence=own.evidence, view=own.view and Box(*own.view))

    images = images_of((answer.row for answer in answers), calibration, report.details["boxes"])
    return [replace(image, regions=tuple(whole(image, region) for region in image.regions)) for image in images]


def study_of(report: Report, calibration: Calibration) -> StudyResult:
    """The record that a report was written from."""
    reported = StudyDecision(cast(Outcome, report.outcome), report.status, report.reason)
    reason = "" if report.threshold_status == ACCEPTED else report.reason
    by_thresholds = StudyDecision(cast(Outcome, report.threshold_outcome), report.threshold_status, reason)
    validity = Validity(report.validated, report.details["warnings"])
    return StudyResult(
        tuple(images_in(report, report.answers, calibration)), calibration, validity, reported, by_thresholds
    )


def page_of(session: Session, site: Site, bundle: str, author: Author, row: Study, study: StudyResult) -> bytes | None:
    """The study as one page of PDF, with the patient's earlier ones. None if one of its images has been deleted."""
    from demur.results.study_page import study_page  # which a site that sends no PDF need not load

    if not all((site.root / image.name).is_file() for image in study.images if not image.refusal):
        return None
    paths = {f"Image {number}": site.root / image.name for number, image in enumerate(study.images, start=1)}
    named = replace(
        study, images=tuple(replace(each, name=name) for name, each in zip(paths, study.images, strict=True))
    )
    named = replace(
        named, validity=Validity(study.validated, [w for w in study.validity.warnings if w not in author.notices])
    )
    identity = [" ".join(row.patient_name.replace("^", " ").split()), row.accession and f"Accession {row.accession}"]
    return study_page(
        named,
        lambda name: read_image(paths[name], uploaded=True),
        f"{author.name} {author.version}",
        _earlier_studies(session, site, bundle, row, study.images[0].regions[0].facts.get("date", "")),
        author.notices,
        list(filter(None, identity)),
    )


def _earlier_studies(session: Session, site: Site, bundle: str, row: Study, date: str) -> Sequence[StudyResult]:
    """The latest first. One that awaits its blind read is left out, since this page would give its answer away."""
    if not row.patient or not date:
        return []
    same = (
        select(Report).join(Study).where(Study.patient == row.patient, Study.issuer == row.issuer, Study.id != row.id)
    )
    before = same.where(Report.bundle == bundle, Report.current, Report.shown_as != BLIND, Report.date < date)
    reports = session.scalars(before.order_by(Report.date.desc(), Report.id.desc()).limit(_MOST_EARLIER))
    return [study_of(report, calibration_of(site.root, report.change)) for report in reports]

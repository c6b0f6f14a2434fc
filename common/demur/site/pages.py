"""The routes of the site's pages, and a report as they show it. Until its blind read, nothing of its answer is sent."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.types import ASGIApp

from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.imaging import UnreadableImage, read_image
from demur.pacs.objects import Author
from demur.pages.display import heat_maps, pixels_response, questions, shown_studies
from demur.pages.server import Guard, bad_request
from demur.results.record import Validity
from demur.results.wording import HERE, VERDICTS, VOID, place_name, tone_of
from demur.site import worklist
from demur.site.access import Access
from demur.site.accounts import checked_name
from demur.site.audits import site_monitoring
from demur.site.commissioning import RECORD
from demur.site.folder import Site, calibration_of, day_and_time, latest_change
from demur.site.records import page_of, study_of
from demur.site.schema import Answer, Report
from demur.site.service import Service
from demur.site.status import status_of
from demur.site.worklist import BLIND, Question, asked, question_of, readers_verdict, reads_of
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.decision import ACCEPTED
from demur.workflows.monitoring import write_monitoring

RECALLED = "A suspension put this study back on the worklist: it was accepted while the promise may have been broken."


def entry(site: Site, report: Report, is_read: bool) -> dict[str, Any]:
    """For the list. Once a person has read the study, their verdict leads."""
    study = report.study
    name = " ".join(study.patient_name.replace("^", " ").split())
    facts = {
        "number": report.id,
        "title": name or study.patient or f"Study {study.id}",
        "detail": " · ".join(filter(None, [study.patient if name else "", study.accession, report.date])),
        "bundle": report.bundle,
        "to_read": report.to_read,
        "blind": report.shown_as == BLIND,
    }
    if facts["blind"]:
        return facts
    targets, is_void = calibration_of(site.root, report.change).questions, report.validated == VOID or report.recalled
    tone = tone_of("unsure" if is_void and report.outcome == "clear" else report.outcome, report.validated)
    verdict = "Urgent finding" if tone == "finding" and _is_urgent(report, targets) else VERDICTS[tone]
    facts |= {"tone": tone, "verdict": verdict, "findings": report.findings, "recalled": report.recalled}
    if not is_read or report.to_read or not asked(report):
        return facts | {"accepted": report.status == ACCEPTED}
    tone, words = readers_verdict(report, targets)
    model = report.findings or VERDICTS[tone_of(report.outcome, HERE)].lower()
    return facts | {"tone": tone, "verdict": f"Read: {words}", "findings": f"Model: {model}", "accepted": True}


def _is_urgent(report: Report, targets: Sequence[Target]) -> bool:
    """Its priority has only the answers that count, and one more for each grade above the mildest."""
    return any(
        (answer.prediction or 0) >= target.urgent_from
        and (report.priority or 0) > target.urgent_from - (target.ill_from or 0)
        for target in targets
        for answer in report.answers
        if answer.target == target.name and target.urgent_from is not None
    )


def image_names(report: Report) -> dict[str, str]:
    """What the page calls each of the study's files."""
    paths = dict.fromkeys(answer.image for answer in report.answers)
    return {path: f"Image {number}" for number, path in enumerate(paths, start=1)}


def _image_titles(site: Site, report: Report) -> list[str]:
    """Such as "Left eye". Two of the same side are numbered."""
    modalities = Bundle(site.root / report.change.folder).metadata.get("dicom_images", {}).get("Modality", [])
    part, titles = "eye" * ("OP" in modalities), []
    for path in image_names(report):
        sides = {answer.side for answer in report.answers if answer.image == path} - {""}
        titles.append(
            "Both sides" if len(sides) > 1 else place_name(min(sides), part).capitalize() if sides else "Image"
        )
    return [
        f"{title} {titles[: index + 1].count(title)}" if titles.count(title) > 1 else title
        for index, title in enumerate(titles)
    ]


def opened_study(session: Session, site: Site, report: Report) -> dict[str, Any]:
    """Its entry, what study_view.js shows of it, the form for each image, and the reads so far."""
    calibration, names = calibration_of(site.root, report.change), image_names(report)
    reads = reads_of(session, report.study_id, report.bundle)
    view: dict[str, Any] = {"images": [{"image": name} for name in names.values()]}
    warnings = []
    if report.shown_as != BLIND:
        study = study_of(report, calibration)
        study = replace(study, images=tuple(replace(image, name=names[image.name]) for image in study.images))
        warnings = [RECALLED] * report.recalled + report.details["warnings"]
        [view] = shown_studies([study.under(Validity(VOID if report.recalled else report.validated))])
    titles = dict(zip(names.values(), _image_titles(site, report), strict=True))
    images = [image | {"title": titles[image["image"]]} for image in view["images"]]
    return entry(site, report, bool(reads)) | {
        "description": report.study.description,
        "view": view | {"key": str(report.id), "images": images},
        "warnings": warnings,
        "targets": [target | {"boxes": False} for target in questions(calibration.questions)],
        "forms": _forms(report, names, calibration.questions, worklist.standing_labels(report, reads)),
        "reads": [
            {"reader": read.reader, "at": day_and_time(read.at), "blind": read.blind, "source": read.source}
            for read in reads
        ],
    }


def _forms(
    report: Report, names: dict[str, str], targets: Sequence[Target], labels: Mapping[Question, int | None]
) -> dict[str, list[dict[str, Any]]]:
    """By image, each instance to ask about: its side, its place if the image has several, and its labels so far."""
    places = {
        (box["image"], box["instance"]): [box[edge] for edge in ("x1", "y1", "x2", "y2")]
        for box in report.details["boxes"]
        if box["label"] not in {target.name for target in targets}
    }
    instances: dict[str, dict[int, list[Answer]]] = {}
    for answer in asked(report):
        instances.setdefault(answer.image, {}).setdefault(answer.instance, []).append(answer)

    def form(answers: Sequence[Answer], is_alone: bool) -> dict[str, Any]:
        first = answers[0]
        given = {each.target: labels[question_of(each)] for each in answers if question_of(each) in labels}
        is_ungradable = len(given) == len(answers) and all(label is None for label in given.values())
        return {
            "instance": first.instance,
            "side": first.side or ("" if is_alone else f"#{first.instance}"),
            "assumed": bool(first.row.get("side_assumed")),
            "box": None if is_alone else places.get((first.image, first.instance)),
            "labels": {} if is_ungradable else given,
            "ungradable": is_ungradable,
        }

    return {names[image]: [form(each, len(own) == 1) for each in own.values()] for image, own in instances.items()}


_OWN_FILES = Path(__file__).with_name("static")
_SHARED_FILES = Path(__file__).parents[1] / "pages" / "static"
_LARGEST_REQUEST_MEGABYTES = 1
_SECONDS_HELD = 300
_SELF_CONTAINED = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
}


class Visit(BaseModel):
    """`reader` counts only on a site without accounts."""

    reader: str = ""


class Label(BaseModel):
    image: str
    instance: int
    target: str
    label: int | None


class GivenRead(Visit):
    labels: list[Label]
    reads_seen: Annotated[int, Field(ge=0)]
    second_opinion: bool = False


def site_app(service: Service, token: str) -> ASGIApp:
    """Without accounts, it answers only to those who have the `token`."""
    site, page = service.site, service.site.settings.page
    access = Access(site)
    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
    app.add_api_route("/", lambda: FileResponse(_OWN_FILES / "worklist.html"))
    app.add_api_route("/status", lambda: FileResponse(_OWN_FILES / "status.html"))
    app.mount("/static", StaticFiles(directory=_SHARED_FILES))
    app.mount("/site", StaticFiles(directory=_OWN_FILES))
    app.include_router(access.routes)
    for routes in (_worklist_routes(service, access), _oversight_routes(service)):
        app.include_router(routes, dependencies=[Depends(access.account)])
    for error in (DemurError, UnreadableImage, RequestValidationError):
        app.add_exception_handler(error, bad_request)
    app.add_exception_handler(worklist.Conflict, _conflict)
    return Guard(app, _LARGEST_REQUEST_MEGABYTES, page.address, token, lambda path: access.needs_accounts())


def _worklist_routes(service: Service, access: Access) -> APIRouter:
    site, routes = service.site, APIRouter()
    held: dict[str, tuple[int, float]] = {}  # by reader, the study that they have open, so that others can skip it
    handing_out = threading.Lock()

    def holders() -> dict[int, str]:
        return {number: reader for reader, (number, until) in list(held.items()) if until > time.monotonic()}

    @routes.get("/studies")
    def studies(
        filters: Annotated[worklist.Filters, Depends()], start: Annotated[int, Query(ge=0, le=10**9)] = 0
    ) -> Any:
        with site.ledger.reading() as session:
            reports, desks = worklist.listed(session, filters, start), holders()
            numbers = [report.id for report in reports]
            read = set(session.scalars(select(Report.id).where(Report.id.in_(numbers), worklist.was_read())))
            return {
                "entries": [
                    entry(site, report, report.id in read) | {"held_by": desks.get(report.id, "")} for report in reports
                ],
                "total": worklist.how_many(session, filters),
                "waiting": worklist.how_many(session, worklist.Filters()),
                "held_by": list(
                    map(desks.get, session.scalars(select(Report.id).where(Report.id.in_(desks), Report.to_read)))
                ),
                "page_size": worklist.PAGE_SIZE,
                "states": {bundle: latest_change(session, bundle).state for bundle in site.bundles},
            }

    def hand_out(request: Request, reader: str, choose: Callable[[Session], Report | None]) -> Any:
        with handing_out, site.ledger.reading() as session:
            held.pop(reader, None)
            if (report := choose(session)) is None:
                return None
            held[reader] = report.id, time.monotonic() + _SECONDS_HELD
            shown = opened_study(session, site, report)
        access.note_opening(request, reader, report)
        return shown

    @routes.post("/studies/next")
    def open_next(
        request: Request,
        filters: Annotated[worklist.Filters, Depends()],
        visit: Visit,
        account: Annotated[str, Depends(access.account)],
    ) -> Any:
        """The most pressing study that matches, and that nobody else has open; or null."""
        reader = account or checked_name(visit.reader)
        return hand_out(request, reader, lambda session: worklist.most_pressing(session, filters, list(holders())))

    @routes.post("/studies/{number}/open")
    def open_study(
        request: Request, number: int, visit: Visit, account: Annotated[str, Depends(access.account)]
    ) -> Any:
        reader = account or checked_name(visit.reader)
        return hand_out(request, reader, lambda session: worklist.opened(session, number))

    @routes.post("/studies/{number}/read")
    def save(number: int, read: GivenRead, account: Annotated[str, Depends(access.account)]) -> Any:
        with site.ledger.reading() as session:
            worklist.opened(session, number)
            paths = {name: path for path, name in image_names(session.get_one(Report, number)).items()}
        labels = {(paths.get(each.image, ""), each.instance, each.target): each.label for each in read.labels}
        worklist.save_read(
            site, number, labels, account or checked_name(read.reader), read.reads_seen, read.second_opinion
        )
        service.wake()
        return {}

    def case_of(request: Request, number: int, image: str) -> tuple[Report, Case]:
        with site.ledger.reading() as session:
            current = worklist.opened(session, number)
            paths = {name: path for path, name in image_names(session.get_one(Report, number)).items()}
        access.note_opening(request, access.account(request), current)
        if image not in paths:
            raise DemurError("this study has no such image")
        if not (path := site.root / paths[image]).is_file():
            raise DemurError("this image was deleted when its time was up; open the study in the PACS")
        return current, Case(image, path, uploaded=True)

    @routes.get("/studies/{number}/pixels")
    def pixels(request: Request, number: int, image: str) -> Response:
        return pixels_response(read_image(case_of(request, number, image)[1].path, uploaded=True))

    @routes.get("/studies/{number}/maps")
    def maps(request: Request, number: int, image: str) -> Any:
        report, case = case_of(request, number, image)
        if report.shown_as == BLIND or report.bundle not in site.bundles:
            raise HTTPException(403, "the model's maps are not shown for this study")
        reader = service.reporter.reader(report.bundle)
        return heat_maps(reader, case) if reader else []

    @routes.get("/studies/{number}/page")
    def page(request: Request, number: int, account: Annotated[str, Depends(access.account)]) -> Response:
        with site.ledger.reading() as session:
            if (report := worklist.opened(session, number)).shown_as == BLIND:
                raise HTTPException(403, "this study awaits its blind read, so its page is not shown")
            study, author = (
                study_of(report, calibration_of(site.root, report.change)),
                Author.of(Bundle(site.root / report.change.folder)),
            )
            study = study.under(Validity(VOID, [report.to_void])) if report.to_void else study
            pdf = page_of(session, site, report.bundle, author, report.study, study)
        if pdf is None:
            raise DemurError("its images were deleted when their time was up; open the study in the PACS")
        access.note_opening(request, account, report)
        return Response(pdf, media_type="application/pdf")

    return routes


def _oversight_routes(service: Service) -> APIRouter:
    site, routes = service.site, APIRouter()
    drawing = threading.Lock()  # Matplotlib's style is global

    @routes.get("/status.json")
    def status() -> Any:
        return asdict(status_of(site))

    @routes.get("/monitor/{bundle}")
    def monitor(bundle: str) -> Response:
        folder = site.root / "monitor" / site.chosen(bundle)
        with drawing:
            if (monitoring := site_monitoring(site, bundle)) is None:
                return Response("No study has come under this calibration yet.", media_type="text/plain")
            write_monitoring(monitoring, folder, bundle)
            return Response((folder / "monitor.html").read_bytes(), headers=_SELF_CONTAINED, media_type="text/html")

    @routes.get("/record/{bundle}")
    def record(bundle: str) -> Response:
        with site.ledger.reading() as session:
            path = site.root / latest_change(session, site.chosen(bundle)).folder / RECORD
        if not path.is_file():
            raise DemurError(f"{bundle} has not been commissioned")
        return FileResponse(path, headers=_SELF_CONTAINED)

    return routes


def _conflict(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)

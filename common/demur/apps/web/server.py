"""The routes of `demur serve`: one for scripts, and those with which the page builds up a batch."""

import base64
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from anyio import from_thread
from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse

from demur.apps.web.examples import EXAMPLES, example_files
from demur.apps.web.tasks import Batch, Batches, Suggestion, Tasks, UnknownBatch
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.formats.spreadsheet import TABLE_ENDINGS
from demur.data.sources import named_case
from demur.imaging import UnreadableImage, find_images, read_image
from demur.imaging.reading import read_header
from demur.inference import Reader
from demur.inference.overlay import Overlays
from demur.pages.display import heat_maps, pixels_response, png_url, shown_studies
from demur.pages.server import MEGABYTE, Guard, app_with_page, launch_token
from demur.results.table import image_entry
from demur.system.console import NOTICE, printable
from demur.system.errors import DemurError
from demur.system.files import csv_text


@contextmanager
def as_cases(files: Sequence[UploadFile]) -> Iterator[list[Case]]:
    """Each upload in a private folder of its own, under a harmless form of its name. Two of one name are told apart."""
    cases: dict[str, Case] = {}
    with tempfile.TemporaryDirectory(prefix="demur-upload-") as folder:
        for number, upload in enumerate(files, start=1):
            given = printable(re.split(r"[/\\]", upload.filename or "")[-1]) or "unnamed"
            path = Path(folder, str(number), re.sub(r"[^\w .()-]", "_", given)[-60:].strip(". ") or "unnamed")
            path.parent.mkdir()
            with path.open("wb") as file:
                shutil.copyfileobj(upload.file, file)
            while given in cases:
                given = f"{given} ({number})"
            cases[given] = replace(named_case(path, given), uploaded=True)
        yield list(cases.values())


MOST_FILES = 500
MOST_OVERLAYS = 8
"""An overlay can cost more than the answer, so a script gets them for the first images of an upload only."""

_MOST_LOOKED_AT = 3  # files from which the task is suggested


def web_app(bundles: Mapping[str, Bundle], megabytes: int, device: str = "auto") -> Guard:
    app, tasks = app_with_page("read.html"), Tasks(bundles, device)
    app.add_exception_handler(UnknownBatch, lambda _, error: JSONResponse({"detail": str(error)}, 404))
    app.include_router(_batch_routes(tasks))

    @app.get("/info")
    def info() -> dict[str, Any]:
        offered = [{"name": name, "task": bundle.metadata["task"]} for name, bundle in bundles.items()]
        limits = {"most_bytes": megabytes * MEGABYTE, "most_files": MOST_FILES}
        return {"notice": NOTICE, "bundles": offered, "examples": list(EXAMPLES), **limits}

    @app.post("/read/{name}")
    def read(name: str, files: list[UploadFile]) -> dict[str, Any]:
        if len(files) > MOST_FILES:
            raise DemurError(f"{len(files):,} files are above the limit of {MOST_FILES}; use `demur predict` for more")
        with as_cases(files) as cases:
            return _answer(tasks.reader(name), cases)

    @app.post("/suggest")
    def suggest(files: list[UploadFile]) -> Suggestion:
        pictures = []
        with as_cases(files[:_MOST_LOOKED_AT]) as cases:
            for case in cases:
                with suppress(UnreadableImage):
                    pictures.append(read_image(case.path, uploaded=True))
        return tasks.suggest(pictures)

    @app.post("/pixels")
    def pixels(file: UploadFile) -> Response:
        with as_cases([file]) as [case]:
            return pixels_response(read_image(case.path, uploaded=True))

    @app.post("/maps/{name}")
    def maps(name: str, file: UploadFile) -> list[dict[str, Any]]:
        with as_cases([file]) as [case]:
            return heat_maps(tasks.reader(name), case)

    @app.get("/examples/{kind}")
    def examples(kind: str) -> dict[str, str]:
        if kind not in EXAMPLES:
            raise DemurError(f"there are no examples of {kind}; choose one of {', '.join(EXAMPLES)}")
        return {name: base64.b64encode(content).decode() for name, content in example_files(kind).items()}

    # A script's reply holds nothing but the answers for the files that it sent itself.
    return Guard(app, megabytes, token=launch_token(), is_open=lambda path: path.startswith("/read/"))


def _batch_routes(tasks: Tasks) -> APIRouter:
    """The page sends one file at a time, so a batch that is abandoned leaves the server with one file's work."""
    routes, batches = APIRouter(prefix="/batches"), Batches()

    @routes.post("")
    def start(task: str) -> dict[str, str]:
        return {"batch": batches.open(tasks.reader(task))}

    @routes.post("/{key}")
    def add(
        key: str, request: Request, file: UploadFile, name: Annotated[str, Form()], in_folder: Annotated[bool, Form()]
    ) -> dict[str, str]:
        """As in `demur predict`, a folder's other files are left out, and one that was chosen itself is refused."""
        batch, path = batches[key], Path(name.lower())
        with as_cases([file]) as [case]:
            case = replace(case, image=name)
            if path.suffix in TABLE_ENDINGS and (path.stem == "labels" or not in_folder):
                try:
                    batch.add_table(case)
                except DemurError as error:
                    return {"state": "failed", "fault": str(error).replace(str(case.path), "the table")}
                return {"state": "table"}
            if batch.notes.add(case.path):
                return {"state": "read"}
            if in_folder and not find_images(case.path.parent)[0]:
                return {"state": "not an image"}
            image, header = batch.reader.answer(batch.cases_of(case))[0], read_header(case.path)
        if not from_thread.run(request.is_disconnected):  # else it was cancelled meanwhile
            batch.add(image, header)
        return {"state": "read"}

    @routes.get("/{key}")
    def studies(key: str, unread: int = 0) -> Response:
        if not len(batch := batches[key]):
            return JSONResponse({"model": "", "warnings": [], "grouping": "", "studies": []})
        results, grouping = batch.results(unread=unread)
        about = {"model": results.context.model, "warnings": results.context.warnings, "grouping": grouping}
        return JSONResponse(about | {"studies": shown_studies(results.studies)})

    @routes.get("/{key}/{name}.csv")
    def table(key: str, name: Literal["outcomes", "predictions", "measurements", "boxes"], unread: int = 0) -> Response:
        results = batches[key].results(unread=unread)[0]
        return Response(csv_text(getattr(results, "table" if name == "predictions" else name)), media_type="text/csv")

    @routes.post("/{key}/page.pdf")
    def page(key: str, files: list[UploadFile], names: Annotated[list[str], Form()], unread: int = 0) -> Response:
        """Of the study whose files these are, by their `names` in the batch."""
        with as_cases(files) as cases:
            results = batches[key].results(
                [replace(case, image=name) for case, name in zip(cases, names, strict=False)], unread
            )[0]
            sent = {case.image for case in results.cases}
            study = next((each for each in results.studies if {image.name for image in each.images} == sent), None)
            if study is None:
                raise DemurError("the study has changed meanwhile; try again")
            return Response(results.page(study), media_type="application/pdf")

    @routes.delete("/{key}")
    def drop(key: str) -> None:
        batches.drop(key)

    return routes


def _answer(reader: Reader, cases: Sequence[Case]) -> dict[str, Any]:
    batch = Batch(reader)
    cases = [case for case in cases if not batch.notes.add(case.path)]
    headers = {case.image: read_header(case.path) for case in cases}
    for image in reader.answer([row for case in cases for row in batch.cases_of(case)]):
        batch.add(image, headers[image.name])
    results = batch.results(cases)[0]
    images, draw = results.images, Overlays(reader.predictor, results)
    drawn = [image.name for image in images if not image.refusal][:MOST_OVERLAYS]
    overlays = {name: png_url(draw(name)) for name in drawn}
    return {
        "notice": NOTICE,
        "model": results.context.model,
        "warnings": results.context.warnings,
        "images": [image_entry(*results.find(image.name)) | {"overlay": overlays.get(image.name)} for image in images],
        "table": csv_text(results.table),
        "outcomes": csv_text(results.outcomes),
        "boxes": csv_text(results.boxes),
    }

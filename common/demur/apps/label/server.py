"""MONAI Label's server with the annotators' page in front, and with its open defaults closed."""

import io
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from filelock import FileLock, Timeout
from monailabel.config import settings
from monailabel.interfaces.exception import MONAILabelException
from monailabel.interfaces.utils.app import app_instance, clear_cache
from monailabel.utils.async_tasks.task import AsyncTask
from pydantic import BaseModel, Field
from starlette.types import ASGIApp, Receive, Scope, Send

from demur.apps.label.labels import Entry, Superseded
from demur.apps.label.studies import UnknownImage
from demur.apps.label.suggestions import Withheld
from demur.bundle.folder import Bundle
from demur.imaging import read_image
from demur.pages.display import folded, pixels_response
from demur.pages.server import Guard, app_with_page, bad_request, launch_token
from demur.results.folder import OutputFolder
from demur.results.wording import class_names, target_title
from demur.system.console import count, say
from demur.system.errors import DemurError
from demur.targets import Target, grade_behind

if TYPE_CHECKING:
    from demur.apps.label.app import DemurLabelApp

_MOST_LISTED = 200
_SIDES = {"L": "left: ", "R": "right: ", "": ""}


class Presence(BaseModel):
    """What a page says of itself every few seconds. `active` is whether its annotator has done anything meanwhile."""

    client_id: str = Field(max_length=64)
    annotator: str = Field("", max_length=64)
    image: str | None = None
    active: bool = False


def page_routes(label: "DemurLabelApp") -> APIRouter:
    routes = APIRouter()
    studies, store, holds = label.suggester.studies, label.store, label.worklist.holds

    @routes.get("/pixels")
    def pixels(image: str) -> Response:
        return pixels_response(read_image(studies.path(image)))

    @routes.get("/labels")
    def labels(search: str = "") -> dict[str, Any]:
        """The labelled images whose name, annotator or answers hold every word of `search`, the newest first."""
        targets = label.bundle.trainable_targets
        with store.lock:
            entries = sorted(store.entries.values(), key=lambda entry: -store.revision(entry.image))
        listed = [_listed(entry, targets) for entry in entries if entry.image in studies]
        rest, phrases = " ".join(folded(search).split()), []
        for phrase in {folded(name) for target in targets for name in class_names(target) if " " in name}:
            rest, occurs = re.subn(
                rf"\b{re.escape(phrase)}\b", "", rest
            )  # the 2 of "Grade 2" is no part of a file's name
            phrases += [phrase] * bool(occurs)
        found = [
            row
            for row in listed
            if all(phrase in folded(row["answers"]) for phrase in phrases)
            and all(word in folded(" ".join(row.values())) for word in rest.split())
        ]
        return {"found": len(found), "labels": found[:_MOST_LISTED]}

    @routes.delete("/labels")
    def withdraw(image: str, replaces: int) -> None:
        label.datastore().remove_label(image, "final", replaces)

    @routes.post("/presence")
    def presence(page: Presence) -> dict[str, Any]:
        """Renew the page's hold, and tell it what the others hold and whether its image has a newer label."""
        if page.image is not None and page.active:
            holds.take(page.client_id, page.annotator, studies.rows(page.image)[0].image)
        held = [
            {
                "image": h.image,
                "annotator": h.annotator,
                "minutes": h.minutes_left,
                "labelled": h.image in store.entries,
            }
            for h in holds.of_others(page.client_id)
        ]
        return {"held": held, "revision": store.revision(page.image or "")}

    @routes.put("/model")
    def choose_model(round: int) -> None:
        """Let this round make the suggestions, or with 0 the bundle that the server was started with."""
        label.rounds.choose(round)
        label.suggester.reader()  # so that the page waits here, and not at its next case

    return routes


def _listed(entry: Entry, targets: list[Target]) -> dict[str, str]:
    assert entry.label is not None
    sides = [
        _SIDES[part.side] + ("ungradable" if part.ungradable else _in_words(part.labels, targets))
        for part in entry.label.sides
    ]
    return {"image": entry.image, "annotator": entry.label.annotator, "answers": "; ".join(sides)}


def _in_words(labels: dict[str, int], targets: list[Target]) -> str:
    """For instance "Grade 2" or "Fracture, Implant (cannot tell)". What is absent is left out, for searching."""
    words = [
        target_title(target) if target.binary else class_names(target)[labels[target.name]]
        for target in targets
        if target.name in labels and (labels[target.name] or not target.binary)
    ]
    unknown = [
        f"{target_title(target)} (cannot tell)"
        for target in targets
        if target.name not in labels and grade_behind(target, targets) is None
    ]
    return ", ".join(words + unknown) or "No finding"


_OPEN_ROUTES = re.compile(r"/(info|infer|activelearning|train)(/[^/]*)?|/datastore(/.*)?")
"""The others proxy to other hosts, show logs, load code from other sites or, like /infer/wsi/, take server paths."""
_UPLOAD_MEGABYTES = 200
_STATUS_CODES = {Withheld: 403, UnknownImage: 404, Superseded: 409}


@contextmanager
def label_app(bundle: Bundle, studies: Path, out: Path | None, device: str = "auto") -> Iterator[Guard]:
    """The server's ASGI app. MONAI Label keeps its settings in globals, so a process has one at a time."""
    token = launch_token()
    if not studies.is_dir():
        raise DemurError(f"{studies} is not a folder; give the folder of the images to label as --studies")
    with OutputFolder(out or studies / ".demur" / bundle.name, "label") as checked:  # its rounds lock their own
        folder = checked.path.resolve()
    with ExitStack() as stack:
        uploads = stack.enter_context(_private_temporary_folder())
        conf = {"bundle": str(bundle.root), "out": str(folder), "uploads": str(uploads), "device": device}
        stack.enter_context(_configured(studies.resolve(), conf))
        stack.enter_context(_locked(folder))
        stack.callback(clear_cache)
        label = app_instance()
        label.server_mode(True)
        model, _ = label.suggester.reader()
        label.datastore().refresh()
        status = label.datastore().status()
        say(f"{status['completed']:,} of {count(status['total'], 'image')} labelled, with {model.name} suggesting.")
        say(f"Labels are kept in {folder}")

        app = app_with_page("label.html")
        app.add_exception_handler(DemurError, _refusal)
        app.include_router(page_routes(label))
        app.mount("/", _restricted(_monai_label(), uploads))
        label.ranking.start()
        stack.callback(label.ranking.stop)
        stack.callback(AsyncTask.stop, "train")
        yield Guard(app, _UPLOAD_MEGABYTES, token=token)


def _monai_label() -> FastAPI:
    with redirect_stdout(io.StringIO()):  # it announces that any origin is allowed, which `Guard` sees to
        from monailabel.app import app

    app.add_exception_handler(RequestValidationError, bad_request)
    for kind in (DemurError, MONAILabelException, json.JSONDecodeError):  # each would be a bare 500
        app.add_exception_handler(kind, _refusal)
    return app


def _restricted(app: ASGIApp, uploads: Path) -> ASGIApp:
    under_way = 0

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal under_way
        if not _OPEN_ROUTES.fullmatch(scope["path"]):
            raise HTTPException(404, "this server has no such route; docs/pages.md lists those that it has")
        query = Request(scope).query_params
        if query.get("output") in ("image", "dicom_seg") or query.get("session_id"):
            raise DemurError("this app has no segmentations and no sessions; ask for an image with output=json")
        under_way += 1
        try:
            await app(scope, receive, send)
        finally:
            under_way -= 1
            if not under_way:  # MONAI Label leaves an upload behind after an error
                for path in filter(Path.is_file, uploads.iterdir()):
                    path.unlink(missing_ok=True)

    return serve


def _refusal(request: Request, error: Exception) -> JSONResponse:
    status = next((code for kind, code in _STATUS_CODES.items() if isinstance(error, kind)), 400)
    if isinstance(error, json.JSONDecodeError):
        return JSONResponse({"detail": f"the parameters are not valid JSON ({error})"}, status)
    return JSONResponse({"detail": getattr(error, "msg", str(error))}, status)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "server.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise DemurError(f"another server is already using {folder}; annotators can share that one") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _private_temporary_folder() -> Iterator[Path]:
    """MONAI Label hands an upload over as a path, as it does a client's own words. Its folder tells the two apart."""
    with tempfile.TemporaryDirectory(prefix="demur-upload-") as folder:
        usual, tempfile.tempdir = tempfile.tempdir, folder
        try:
            yield Path(folder)
        finally:
            tempfile.tempdir = usual


@contextmanager
def _configured(studies: Path, conf: Mapping[str, str]) -> Iterator[None]:
    """Give MONAI Label its settings: here directly, and in the training process through the environment."""
    values: dict[str, Any] = {
        "MONAI_LABEL_APP_DIR": str(Path(__file__).parent),
        "MONAI_LABEL_STUDIES": str(studies),
        "MONAI_LABEL_APP_CONF": dict(conf),
        "MONAI_LABEL_SESSIONS": False,
    }
    before = dict(os.environ)
    os.environ.setdefault("PYTHONPATH", "")  # MONAI Label fails without one
    for name, value in values.items():
        setattr(settings, name, value)
        os.environ[name] = value if isinstance(value, str) else json.dumps(value)
    try:
        yield
    finally:
        for name in (*values, "PYTHONPATH"):
            del os.environ[name]
        os.environ.update(before)

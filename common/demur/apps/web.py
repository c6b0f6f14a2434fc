"""The server of `demur serve`: images in, answers out, nothing kept."""

import base64
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import UploadFile
from starlette.types import ASGIApp

import demur
from demur.apps.guard import MEGABYTE, Guard
from demur.apps.serving import app_with_page
from demur.bundle import SHIPPED, Bundle
from demur.console import NOTICE, printable
from demur.errors import DemurError

if TYPE_CHECKING:
    from demur.data.cases import Case
    from demur.inference import Reader

MOST_FILES = 500
MOST_OVERLAYS = 8
"""An overlay can cost more than the answer, so the page asks for the rest of a batch's one at a time."""


def offered_bundles(names: Sequence[str]) -> dict[str, Bundle]:
    """By the name of each one's folder. With no `names`, the shipped bundles."""
    shipped = sorted(path.parents[1] for path in SHIPPED.glob("*/models/calibration.json"))
    offered: dict[str, Bundle] = {}
    for bundle in map(Bundle.find, [*names] or shipped):
        if offered.setdefault(bundle.root.name, bundle) != bundle:
            raise DemurError(f"two bundles are in folders called {bundle.root.name}; rename one, or offer only one")
        if not bundle.calibration.is_file():
            raise DemurError(f"{bundle.calibration} is missing; if its training was stopped, finish it with --resume")
    return offered


def web_app(bundles: Mapping[str, Bundle], megabytes: int, device: str = "auto") -> ASGIApp:
    """Each bundle is loaded when it is first used, so that one that needs a download does not hold up the rest."""
    app = app_with_page("read.html")
    readers: dict[str, Reader] = {}

    @app.get("/info")
    def info() -> dict[str, Any]:
        offered = [{"name": name, "task": bundle.metadata["task"]} for name, bundle in bundles.items()]
        return {"notice": NOTICE, "bundles": offered, "most_bytes": megabytes * MEGABYTE, "most_files": MOST_FILES}

    @app.post("/read/{name}")
    def read(name: str, files: list[UploadFile]) -> dict[str, Any]:
        if name not in bundles:
            raise DemurError(f"there is no model {name} here; choose one of {', '.join(bundles)}")
        if len(files) > MOST_FILES:
            raise DemurError(f"{len(files):,} files are above the limit of {MOST_FILES}; use `demur predict` for more")
        with tempfile.TemporaryDirectory(prefix="demur-upload-") as folder:
            if name not in readers:
                readers[name] = demur.load(bundles[name].root, device)
            return _answer(readers[name], _store(files, Path(folder)))

    return Guard(app, megabytes)


def _store(files: Sequence[UploadFile], folder: Path) -> list["Case"]:
    """Each upload in a folder of its own, under a harmless form of its name. Two of one name are told apart."""
    from demur.data.cases import Case

    cases: dict[str, Case] = {}
    for number, upload in enumerate(files, start=1):
        given = printable(re.split(r"[/\\]", upload.filename or "")[-1]) or "unnamed"
        path = folder / str(number) / (re.sub(r"[^\w .()-]", "_", given)[-60:].strip(". ") or "unnamed")
        path.parent.mkdir()
        with path.open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        while given in cases:
            given = f"{given} ({number})"
        cases[given] = Case(given, path, uploaded=True)
    return list(cases.values())


def _answer(reader: "Reader", cases: Sequence["Case"]) -> dict[str, Any]:
    from demur.inference.overlay import Overlays
    from demur.results.table import to_csv
    from demur.results.wording import by_image

    results = reader.run(cases)
    images, draw = by_image(results.table, results.boxes, reader.calibration), Overlays(reader, results)
    drawn = [image.image for image in images if not image.refusal][:MOST_OVERLAYS]
    overlays = {name: f"data:image/png;base64,{base64.b64encode(draw(name)).decode()}" for name in drawn}
    return {
        "notice": NOTICE,
        "model": results.context.model,
        "warnings": results.context.warnings,
        "images": [asdict(image) | {"overlay": overlays.get(image.image)} for image in images],
        "table": to_csv(results.table),
    }

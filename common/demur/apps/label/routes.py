"""The routes that the annotators' page needs beside MONAI Label's."""

from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from demur.apps.display import pixels_response
from demur.apps.label.labels import Entry
from demur.imaging import read_image
from demur.results.naming import class_names, target_title
from demur.targets import Target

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
        words = search.casefold().split()
        found = [row for row in listed if all(word in " ".join(row.values()).casefold() for word in words)]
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
    unknown = [f"{target_title(target)} (cannot tell)" for target in targets if target.name not in labels]
    return ", ".join(words + unknown) or "No finding"

"""What the current model says of an image."""

from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import demur
from demur.apps.label.rounds import Model, Rounds
from demur.apps.label.studies import Studies
from demur.data.cases import Case, match_cases
from demur.imaging import UnreadableImage, read_image
from demur.imaging.geometry import Box
from demur.inference import Reader
from demur.pages.display import questions
from demur.results.wording import Card
from demur.system.console import NOTICE
from demur.system.errors import DemurError


class Withheld(DemurError):
    """A suggestion for an image of the blind share."""


@dataclass(frozen=True)
class Layout:
    """What there is to label on an image. It gives no answer away, so the blind share has it too.

    Args:
        sides: each side that needs a label, with its box if there are several.
        fault: why the image cannot be shown.
        assumed: whether the sides come from nothing but their places on the film.
    """

    width: int
    height: int
    sides: dict[str, Box | None]
    fault: str = ""
    assumed: bool = False


class Suggester:
    """Shares one Reader between threads, and changes it when another model is chosen."""

    def __init__(self, studies: Studies, rounds: Rounds, device: str) -> None:
        self.studies, self.rounds = studies, rounds
        self._readers = lru_cache(1)(lambda model: demur.load(model.bundle.root, device))
        self._layouts = lru_cache(32)(self._layout)

    def reader(self) -> tuple[Model, Reader]:
        model = self.rounds.current()
        return model, self._readers(model)

    def layout(self, image: str) -> Layout:
        """Opening a case and saving it ask several times, so the last few are remembered."""
        path = self.studies.path(image)
        return self._layouts(image, path.stat().st_mtime_ns if path.is_file() else 0)

    def _layout(self, image: str, changed: int) -> Layout:
        try:
            picture = read_image(self.studies.path(image))
        except UnreadableImage as error:
            return Layout(0, 0, {"": None}, str(error))
        regions = self.reader()[1].predictor.locator(picture)
        sides = {
            case.side: picture.placement.to_stored(region.box)
            for case, region in match_cases(self.studies.rows(image), regions, picture.header.side)
        }
        height, width = picture.stored_size
        assumed = len(sides) > 1 and any(region.side_assumed for region in regions)
        return Layout(width, height, {**sides} if len(sides) > 1 else dict.fromkeys(sides), assumed=assumed)

    def for_image(self, image: str) -> dict[str, Any]:
        if self.studies.is_blind(image):
            raise Withheld(f"{image} is of the blind share, which is labelled without a suggestion")
        self.studies.path(image)
        return _suggestion(*self.reader(), self.studies.rows(image))

    def for_upload(self, path: Path) -> dict[str, Any]:
        return _suggestion(*self.reader(), [Case("upload", path, uploaded=True)])


def _suggestion(model: Model, reader: Reader, cases: list[Case]) -> dict[str, Any]:
    results = reader.run(cases)
    study, image = results.find(cases[0].image)
    if image.refusal:
        raise DemurError(image.refusal)
    about = {"notice": NOTICE, "model": model.name, "warnings": [*model.warnings, *results.context.warnings]}
    cards = study.cards(image)
    return about | {
        "answers": [asdict(card) for card in cards],
        "label": _prefilled(cards, {each["name"] for each in questions(reader.targets)}),
    }


def _prefilled(cards: list[Card], asked: set[str]) -> dict[str, Any]:
    """A label that lacks only its annotator."""
    sides: dict[str, dict[str, int]] = {}
    boxes = []
    for answer in cards:
        labels = sides.setdefault(answer.side, {})
        if answer.prediction is None or not answer.gradable or answer.target not in asked:
            continue
        if labels.setdefault(answer.target, answer.prediction) == answer.prediction == 1:
            boxes += [{key: value for key, value in asdict(box).items() if key != "score"} for box in answer.boxes]
    return {"sides": [{"side": side, "labels": labels} for side, labels in sides.items()], "boxes": boxes}

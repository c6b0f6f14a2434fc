"""A picture with what the network looked at, what it found, and its answers."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demur.anatomy.regions import Region
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box, resize
from demur.imaging.reading import overlay_mark
from demur.inference.answers import BRANCHES
from demur.inference.predictor import Predictor
from demur.results.record import ImageResult, RegionResult, StudyResult
from demur.results.wording import VALIDATION
from demur.system.console import NOTICE

if TYPE_CHECKING:
    from demur.inference.reader import Results

_NO_MAP = "Grad-CAM and other maps need the original bundle"

_ORANGE, _SKY, _YELLOW = (230, 159, 0), (86, 180, 233), (240, 228, 66)  # Okabe and Ito's
_LINE = 19
_LETTER = 6.8  # the mean width of one, in pixels
_WIDTH = 640  # of a single panel; several are smaller


def overlay_names(images: Iterable[str]) -> dict[str, str]:
    """A file name for each image's overlay, which no other has in any letter case."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for image in dict.fromkeys(images):
        name = re.sub(r"[^\w.-]+", "_", image).strip("._")[-100:]
        name = name.encode()[-200:].decode(errors="ignore")  # a file name has 255 bytes
        while name.lower() in taken:
            name = f"{name}_{len(taken)}"
        taken.add(name.lower())
        names[image] = f"{name}.png"
    return names


def maps_of(predictor: Predictor, picture: Picture, region: RegionResult) -> dict[str, np.ndarray]:
    """By title, maps (layers, h, w) over the region's window: the network's own, or else its attention.

    A branch is only trained to keep to its side, and on some knees it does not. So pictures do not name them.
    """
    assert region.view is not None
    maps = {title: weights[None] for title, weights in predictor.explain(picture, Region(region.view)).items()}
    if not maps and (attention := region.attention) is not None:
        two = len(attention) == len(BRANCHES)
        maps = {"Attention of the two branches, orange and blue" if two else "Strong features": attention}
    has_answer = region.answers[0].prediction is not None
    return {title: weights * has_answer for title, weights in maps.items()}


def captions(study: StudyResult, image: ImageResult) -> list[str]:
    """The study's verdict, the image's answers, and whether a person should read it."""
    others = f" (a study of {len(study.images)} images)" if len(study.images) > 1 else ""
    lines = [f"{study.words.verdict}{others}"]
    for card in study.cards(image):
        lines.append(f"{card.words.title}: {card.words.result}" + ("" if card.gradable else f", since {card.reason}"))
    decision, validation = study.words.decision, VALIDATION[study.validated]
    return [*lines, decision, *([] if validation in decision else [validation])]


def map_colours(picture: Picture) -> list[tuple[int, int, int]]:
    """For each layer of a map. Orange would not show on a retina."""
    return [_SKY] if picture.pixels.ndim == 3 else [_ORANGE, _SKY]


class Overlays:
    """The overlay of any image that was read, as a PNG: a panel for each of the network's maps, and captions."""

    def __init__(self, predictor: Predictor, results: "Results") -> None:
        self.predictor, self.results = predictor, results
        self.sources = {case.image: case.source for case in results.cases}
        self.font = ImageFont.load_default(14)

    def __call__(self, name: str) -> bytes:
        study, image = self.results.find(name)
        picture, predictor, regions = read_image(self.sources[name]), self.predictor, image.regions
        no_map = {"" if predictor.runtime.has_maps else _NO_MAP: np.zeros((0, 1, 1))}
        maps = [maps_of(predictor, picture, region) or no_map for region in regions]
        windows = [predictor.framing.window(region.view) for region in regions if region.view]
        scale = (_WIDTH if len(maps[0]) == 1 else 448) / max(picture.pixels.shape[:2])
        boxes = [found for card in study.cards(image) for found in card.boxes]
        panels = []
        for title in maps[0]:
            panel = _scaled(picture, scale)
            for own, window in zip(maps, windows, strict=True):
                _tint(panel, own[title], window, scale, map_colours(picture))
            for region, window in zip(regions, windows, strict=True):
                if region.part:
                    mark = (region.side or str(region.instance)) if len(regions) > 1 else ""
                    self._outline(panel, window, scale, mark, (255, 255, 255), inside=True)
            for found in boxes:
                box = picture.placement.to_picture(Box(found.x1, found.y1, found.x2, found.y2))
                self._outline(panel, box, scale, f"{found.label} {found.score:.2f}", _YELLOW)
            panels.append((title, panel))
        origin = [f"{self.results.context.model}, calibration {study.calibration.identifier}"]
        origin += ["This model was trained on drawn images."] * self.results.synthetic
        return self._page(panels, [*captions(study, image), *origin])

    def _outline(
        self, panel: Image.Image, box: Box, scale: float, text: str, colour: tuple[int, ...], inside: bool = False
    ) -> None:
        pen, (left, top, right, bottom) = ImageDraw.Draw(panel), (edge * scale for edge in box)
        pen.rectangle((left, top, right, bottom), outline=colour, width=1 if inside else 2)
        x = min(max(left, 0) + 4 * inside, panel.width - self.font.getlength(text) - 2)
        pen.text((x, max(top + (2 if inside else -_LINE), 0)), text, colour, self.font, stroke_width=2, stroke_fill=0)

    def _page(self, panels: Sequence[tuple[str, Image.Image]], captions: Sequence[str]) -> bytes:
        step = max(panels[0][1].width, *(int(self.font.getlength(title)) + 6 for title, _ in panels)) + 6
        letters = int(max(step * len(panels), _WIDTH) / _LETTER)
        lines = [*(line for caption in captions for line in textwrap.wrap(caption, letters)), NOTICE]
        height = panels[0][1].height + _LINE + 5
        width = max(step * len(panels), *(int(self.font.getlength(line)) + 12 for line in lines))
        page = Image.new("RGB", (width, height + _LINE * len(lines) + 10))
        pen = ImageDraw.Draw(page)
        for number, (title, panel) in enumerate(panels):
            middle = width // 2 + (2 * number + 1 - len(panels)) * step // 2
            page.paste(panel, (middle - panel.width // 2, _LINE + 5))
            pen.text((middle, 4), title, "silver", self.font, anchor="ma")
        for number, line in enumerate(lines):
            pen.text((6, height + 5 + _LINE * number), line, "silver" if line == NOTICE else "white", self.font)
        buffer = io.BytesIO()
        page.save(buffer, "PNG", pnginfo=overlay_mark())
        return buffer.getvalue()


def _scaled(picture: Picture, scale: float) -> Image.Image:
    rows, columns = (max(1, round(pixels * scale)) for pixels in picture.pixels.shape[:2])
    planes = [resize(plane, (rows, columns)) for plane in np.atleast_3d(picture.pixels).transpose(2, 0, 1)]
    return Image.fromarray((255 * np.dstack(planes * (3 // len(planes)))).astype(np.uint8))


def _tint(panel: Image.Image, maps: np.ndarray, window: Box, scale: float, colours: Sequence[tuple[int, ...]]) -> None:
    left, top, right, bottom = (round(edge * scale) for edge in window)
    size = (max(1, right - left), max(1, bottom - top))
    for weights, colour in zip(maps, colours, strict=False):
        opacity = Image.fromarray((170 * (weights - weights.min()) / max(np.ptp(weights), 1e-12)).astype(np.uint8))
        panel.paste(Image.new("RGB", size, colour), (left, top), opacity.resize(size, Image.Resampling.BICUBIC))

"""An image with its marks and its answers; and for researchers, with the maps of where the network looked."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demur.anatomy.regions import Region
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box
from demur.imaging.reading import overlay_mark
from demur.inference.answers import BRANCHES
from demur.inference.predictor import Predictor
from demur.results.marks import key_to, marked_picture, marks_of, plain_picture
from demur.results.record import ImageResult, RegionResult, StudyResult
from demur.results.wording import VALIDATION, answer_lines, measurement_lines
from demur.system.console import NOTICE

if TYPE_CHECKING:
    from demur.inference.reader import Results

_NO_MAP = "Grad-CAM and other maps need the original bundle"

_ORANGE, _SKY = (230, 159, 0), (86, 180, 233)  # Okabe and Ito's
_LINE = 19
_LETTER = 6.8  # the mean width of one, in pixels
_WIDTH, _NARROWER = 640, 448  # of a single panel, and of each of several


def file_names(images: Iterable[str], ending: str) -> dict[str, str]:
    """For each of these names, that of a file about it, which no other has in any letter case."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for image in dict.fromkeys(images):
        name = re.sub(r"[^\w.-]+", "_", image).strip("._")[-100:]
        name = name.encode()[-200:].decode(errors="ignore")  # a file name has 255 bytes
        while name.lower() in taken:
            name = f"{name}_{len(taken)}"
        taken.add(name.lower())
        names[image] = name + ending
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
    lines = [f"{study.words.verdict}{others}", *answer_lines(study, image), *measurement_lines(study, image)]
    decision, validation = study.words.decision, VALIDATION[study.validated]
    return [*lines, decision, *([] if validation in decision else [validation])]


def map_colours(picture: Picture) -> list[tuple[int, int, int]]:
    """For each layer of a map. Orange would not show on a retina."""
    return [_SKY] if picture.pixels.ndim == 3 else [_ORANGE, _SKY]


class Overlays:
    """The overlay of any image that was read, as a PNG: the image with its marks, and captions.

    Args:
        maps: add a panel for each of the network's own maps. They are no evidence of disease.
    """

    def __init__(self, predictor: Predictor, results: "Results", maps: bool = False) -> None:
        self.predictor, self.results, self.maps = predictor, results, maps
        self.sources = {case.image: case.source for case in results.cases}
        self.font = ImageFont.load_default(14)

    def __call__(self, name: str) -> bytes:
        study, image = self.results.find(name)
        picture, marks = read_image(self.sources[name]), marks_of(study, image)
        marked = marked_picture(picture, marks, Box.whole(picture.pixels), _NARROWER if self.maps else _WIDTH)
        self._name_sides(marked, picture, image.regions)
        panels = [("", marked), *(self._map_panels(picture, image.regions) if self.maps else [])]
        origin = [f"{self.results.context.model}, calibration {study.calibration.identifier}"]
        origin += ["This model was trained on drawn images."] * self.results.synthetic
        return self._page(panels, [*captions(study, image), key_to(marks), *origin])

    def _name_sides(self, panel: Image.Image, picture: Picture, regions: Sequence[RegionResult]) -> None:
        """Where a picture has several regions, each gets its side or its number at its top."""
        pen, scale = ImageDraw.Draw(panel), panel.width / picture.pixels.shape[1]
        for region in regions if len(regions) > 1 else ():
            if region.view is not None:
                place = scale * region.view.centre[0], max(scale * region.view.y1, 0) + 2
                text = region.side or str(region.instance + 1)
                pen.text(place, text, "white", self.font, "ma", stroke_width=2, stroke_fill="black")

    def _map_panels(self, picture: Picture, regions: Sequence[RegionResult]) -> list[tuple[str, Image.Image]]:
        no_map = {} if self.predictor.runtime.has_maps else {_NO_MAP: np.zeros((0, 1, 1))}
        maps = [maps_of(self.predictor, picture, region) or no_map for region in regions]
        windows = [self.predictor.framing.window(region.view) for region in regions if region.view]
        panels = []
        for title in maps[0]:
            panel = plain_picture(picture, Box.whole(picture.pixels), _NARROWER)
            for own, window in zip(maps, windows, strict=True):
                _tint(panel, own[title], window, _NARROWER / max(picture.pixels.shape[:2]), map_colours(picture))
            panels.append((title, panel))
        return panels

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


def _tint(panel: Image.Image, maps: np.ndarray, window: Box, scale: float, colours: Sequence[tuple[int, ...]]) -> None:
    left, top, right, bottom = (round(edge * scale) for edge in window)
    size = (max(1, right - left), max(1, bottom - top))
    for weights, colour in zip(maps, colours, strict=False):
        opacity = Image.fromarray((170 * (weights - weights.min()) / max(np.ptp(weights), 1e-12)).astype(np.uint8))
        panel.paste(Image.new("RGB", size, colour), (left, top), opacity.resize(size, Image.Resampling.BICUBIC))

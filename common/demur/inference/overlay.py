"""A picture with what the network looked at, what it found, and its answers."""

import io
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box, resize
from demur.imaging.reading import overlay_mark
from demur.inference.attention import attention_maps
from demur.inference.predictor import Predictor, RawOutput
from demur.results.wording import VALIDATION, Answer, ImageAnswers, by_image
from demur.system.console import NOTICE
from demur.uncertainty.decision import ACCEPTED

if TYPE_CHECKING:
    from demur.inference.reader import Reader, Results

_NO_MAP = "Grad-CAM and other maps need the original bundle"

_ORANGE, _SKY, _YELLOW = (230, 159, 0), (86, 180, 233), (240, 228, 66)  # Okabe and Ito's
_LINE = 19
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


def maps_of(predictor: Predictor, picture: Picture, output: RawOutput) -> dict[str, np.ndarray]:
    """By title, maps (layers, h, w) over the region's window: the network's own, or else its attention."""
    own = predictor.explain(picture, output.region)
    maps = {title: weights[None] for title, weights in own.items()} or attention_maps(output.network.attention)
    return {title: weights * (not output.region.empty) for title, weights in maps.items()}


def map_colours(picture: Picture) -> list[tuple[int, int, int]]:
    """For each layer of a map. Orange would not show on a retina."""
    return [_SKY] if picture.pixels.ndim == 3 else [_ORANGE, _SKY]


class Overlays:
    """The overlay of any image that was read, as a PNG: a panel for each of the network's maps, and captions."""

    def __init__(self, reader: "Reader", results: "Results") -> None:
        self.reader = reader
        self.results = results
        self.font = ImageFont.load_default(14)
        self.outputs: dict[str, list[RawOutput]] = {}
        for output in results.outputs:
            self.outputs.setdefault(output.case.image, []).append(output)

    @cached_property
    def _images(self) -> dict[str, ImageAnswers]:
        return {each.image: each for each in by_image(self.results.table, self.results.boxes, self.reader.calibration)}

    def __call__(self, image: str) -> bytes:
        outputs, answers = self.outputs[image], self._images[image].answers
        picture, predictor = read_image(outputs[0].case.source), self.reader.predictor
        no_map = {"" if predictor.runtime.has_maps else _NO_MAP: np.zeros((0, 1, 1))}
        maps = [maps_of(predictor, picture, output) or no_map for output in outputs]
        windows = [predictor.framing.window(output.region.box) for output in outputs]
        scale = (_WIDTH if len(maps[0]) == 1 else 448) / max(picture.pixels.shape[:2])
        panels = []
        for title in maps[0]:
            panel = _scaled(picture, scale)
            for own, window in zip(maps, windows, strict=True):
                _tint(panel, own[title], window, scale, map_colours(picture))
            for output, window in zip(outputs, windows, strict=True):
                if output.region.label:
                    name = (output.case.side or str(output.instance)) if len(outputs) > 1 else ""
                    self._outline(panel, window, scale, name, (255, 255, 255), inside=True)
            for found in (found for answer in answers for found in answer.boxes):
                box = picture.placement.to_picture(Box(found.x1, found.y1, found.x2, found.y2))
                self._outline(panel, box, scale, f"{found.label} {found.score:.2f}", _YELLOW)
            panels.append((title, panel))
        captions = [
            line for answer in answers for line in (f"{answer.words.title}: {answer.words.result}", _verdict(answer))
        ]
        captions += [
            VALIDATION[answers[0].validated],
            f"{self.results.context.model}, calibration {answers[0].calibration}",
        ]
        return self._page(panels, captions + ["This model was trained on drawn images."] * self.reader.synthetic)

    def _outline(
        self, panel: Image.Image, box: Box, scale: float, text: str, colour: tuple[int, ...], inside: bool = False
    ) -> None:
        pen, (left, top, right, bottom) = ImageDraw.Draw(panel), (edge * scale for edge in box)
        pen.rectangle((left, top, right, bottom), outline=colour, width=1 if inside else 2)
        x = min(max(left, 0) + 4 * inside, panel.width - self.font.getlength(text) - 2)
        pen.text((x, max(top + (2 if inside else -_LINE), 0)), text, colour, self.font, stroke_width=2, stroke_fill=0)

    def _page(self, panels: Sequence[tuple[str, Image.Image]], captions: Sequence[str]) -> bytes:
        step = max(panels[0][1].width, *(int(self.font.getlength(title)) + 6 for title, _ in panels)) + 6
        lines, height = [*captions, NOTICE], panels[0][1].height + _LINE + 5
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


def _verdict(answer: Answer) -> str:
    if answer.status == ACCEPTED or answer.tone in ("clear", "quiet"):
        return f"    {answer.words.verdict}."
    return f"    {answer.words.decision}"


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

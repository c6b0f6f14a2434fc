"""What is drawn on an image for a clinician: outlines, measured distances and boxes.

Every picture and page takes them from here. Only marks that were shown to point at their subject are among
them. The networks' attention is not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demur.imaging import Picture
from demur.imaging.geometry import Box, Point, cut, cut_colour
from demur.results.record import ImageResult, StudyResult
from demur.results.wording import measurement_label

_YELLOW, _SKY, _GREEN, _WHITE = "#f0e442", "#56b4e9", "#3ddc97", "#ffffff"
_COLOURS = {"femur": _SKY, "tibia": _SKY, "disc": _GREEN, "cup": _SKY, "haemorrhage": _WHITE, "exudate": _SKY}
_KEYS = {
    "femur": "blue lines: the joint surfaces",
    "disc": "green: the optic disc; blue within it: the cup",
    "haemorrhage": "white rings: probable haemorrhages",
    "exudate": "blue rings: probable exudates",
    "finding": "solid box: the finding",
    "likeliest": "dashed box: the likeliest place, which is often wrong",
}
_FINE = 2  # marks are drawn this many times larger, and scaled down, to smooth them
_DASH = 7


@dataclass(frozen=True)
class Mark:
    """A line through `points`, which are in the file's own pixels.

    Args:
        kind: an outline's label, "distance", or for a box "finding" or "likeliest".
        text: its label on the picture, if it has one.
    """

    instance: int
    kind: str
    points: tuple[Point, ...]
    closed: bool
    dashed: bool
    colour: str
    text: str = ""


def marks_of(study: StudyResult, image: ImageResult) -> list[Mark]:
    marks = []
    for region in image.regions:
        for outline in region.evidence.outlines:
            colour = _COLOURS.get(outline.label, _SKY)
            marks.append(Mark(region.instance, outline.label, outline.points, outline.closed, False, colour))
        for measurement in region.evidence.measurements:
            for number, line in enumerate(measurement.lines):
                text = "" if number else measurement_label(measurement)
                marks.append(Mark(region.instance, "distance", line, False, False, _YELLOW, text))
    for card in study.cards(image):
        for box in card.boxes:
            corners = ((box.x1, box.y1), (box.x2, box.y1), (box.x2, box.y2), (box.x1, box.y2))
            kind, text = ("likeliest", f"{box.label}?") if card.dashed else ("finding", box.label)
            marks.append(Mark(card.instance, kind, corners, True, card.dashed, _YELLOW, text))
    return marks


def key_to(marks: Sequence[Mark]) -> str:
    """A sentence that says what these marks are, or ""."""
    kinds = {mark.kind for mark in marks}
    text = "; ".join(words for kind, words in _KEYS.items() if kind in kinds)
    return f"{text[0].upper()}{text[1:]}." if text else ""


def plain_picture(picture: Picture, area: Box, longest: int) -> Image.Image:
    """That `area` of the picture in RGB, scaled so that its longer side has so many pixels."""
    scale = longest / max(area.width, area.height)
    size = max(round(area.height * scale), 1), max(round(area.width * scale), 1)
    planes = (
        cut_colour(picture.pixels, area, size) if picture.pixels.ndim == 3 else [cut(picture.pixels, area, size)] * 3
    )
    return Image.fromarray((255 * np.dstack(list(planes)).clip(0, 1)).astype(np.uint8))


def marked_picture(picture: Picture, marks: Sequence[Mark], area: Box, longest: int, letters: int = 14) -> Image.Image:
    """The same with the marks on it. Their labels are `letters` pixels high, and cover neither each other nor them."""
    panel = plain_picture(picture, area, longest)
    layer = Image.new("RGBA", (_FINE * panel.width, _FINE * panel.height))
    pen, font = ImageDraw.Draw(layer), ImageFont.load_default(_FINE * letters)
    scale, width = layer.width / area.width, _FINE * max(round(longest / 480), 1) + 1
    lines = [(picture.placement.points_to_picture(np.array(mark.points)) - area[:2]) * scale for mark in marks]
    for mark, line in zip(marks, lines, strict=True):
        for start, end in _strokes(mark, line, tick=3 * width):
            pen.line([*start, *end], mark.colour, width)

    taken = [Box(*line.min(0), *line.max(0)) for mark, line in zip(marks, lines, strict=True) if mark.text]
    for mark, around in zip([mark for mark in marks if mark.text], list(taken), strict=True):
        _, _, across, down = pen.textbbox((0, 0), mark.text, font, stroke_width=_FINE)
        place = _free_place(around, across + _FINE, down + _FINE, taken, Box(0, 0, *layer.size))
        pen.text(place[:2], mark.text, mark.colour, font, stroke_width=2 * _FINE, stroke_fill="black")
        taken.append(place)
    smooth = layer.reduce(_FINE)
    panel.paste(smooth, mask=smooth)
    return panel


def _strokes(mark: Mark, line: np.ndarray, tick: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A distance has a tick at each end, which also shows one of no length."""
    for start, end in pairwise([*line, *line[:1]] if mark.closed else line):
        if not mark.dashed:
            yield start, end
            continue
        stops = np.linspace(start, end, 2 * max(round(np.hypot(*(end - start)) / (2 * _FINE * _DASH)), 2))
        yield from zip(stops[::2], stops[1::2], strict=True)
    if mark.kind == "distance":
        across = np.array([tick, 0])
        yield from ((end - across, end + across) for end in line)


def _free_place(around: Box, width: float, height: float, taken: Sequence[Box], whole: Box) -> Box:
    """The nearest place above or below a mark, on the picture, that overlaps the least of what is `taken`."""
    left = min(max(around.centre[0] - width / 2, 0), whole.x2 - width)
    gaps = height * (0.5 + np.arange(6))
    tops = [top for gap in gaps for top in (around.y1 - gap - height, around.y2 + gap)]
    places = [Box(left, top, left + width, top + height) for top in np.clip(tops, 0, max(whole.y2 - height, 0))]
    return min(places, key=lambda place: sum(place.intersection(other).area for other in taken))

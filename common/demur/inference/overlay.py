"""A picture with what the network looked at."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from demur.console import NOTICE
from demur.data.regions import Framing
from demur.imaging import read_image
from demur.imaging.geometry import Box, resize
from demur.inference.predictor import Reading

_COLOURS = {"medial": (230, 159, 0), "lateral": (86, 180, 233)}  # Okabe and Ito's orange and sky blue
_LINE = 19


def draw_overlay(readings: Sequence[Reading], framing: Framing, captions: Sequence[str], width: int = 640) -> bytes:
    """A PNG of one file's picture, with each instance's window and attention, and the captions beneath."""
    grey = read_image(readings[0].case.path).grey
    scale = width / max(grey.shape)
    base = resize(grey, (max(1, round(grey.shape[0] * scale)), max(1, round(grey.shape[1] * scale))))
    picture = Image.fromarray((255 * base).astype(np.uint8)).convert("RGB")
    font = ImageFont.load_default(14)
    for reading in readings:
        if reading.region is None:
            continue
        window = Box(*(round(edge * scale) for edge in framing.window(reading.region.box)))
        size = (max(1, int(window.width)), max(1, int(window.height)))
        for weights, colour in zip(reading.outputs["attention"], _COLOURS.values(), strict=False):
            opacity = Image.fromarray((170 * weights / max(weights.max(), 1e-9)).astype(np.uint8))
            mask = opacity.resize(size, Image.Resampling.BICUBIC)
            picture.paste(Image.new("RGB", size, colour), (int(window.x1), int(window.y1)), mask)
        pen = ImageDraw.Draw(picture)
        pen.rectangle(window, outline="white")
        if len(readings) > 1:
            corner = (max(window.x1, 0) + 4, max(window.y1, 0) + 2)
            pen.text(corner, reading.case.side or str(reading.instance), "white", font, stroke_width=2, stroke_fill=0)

    branches = len(readings[0].outputs["attention"]) == 2
    lines = [*captions, "Attention: orange medial, blue lateral." if branches else "Orange: strong features.", NOTICE]
    widest = max(width, *(int(font.getlength(line)) + 12 for line in lines))
    page = Image.new("RGB", (widest, picture.height + _LINE * len(lines) + 10))
    page.paste(picture, ((widest - picture.width) // 2, 0))
    for number, line in enumerate(lines):
        colour_name = "white" if number < len(captions) else "silver"
        ImageDraw.Draw(page).text((6, picture.height + 5 + _LINE * number), line, colour_name, font)
    buffer = io.BytesIO()
    page.save(buffer, "PNG")
    return buffer.getvalue()

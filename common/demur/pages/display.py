"""What the viewer and the answer panel in `static/` are given: studies, pictures, heat maps and questions."""

import base64
import io
import json
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from starlette.responses import Response

from demur.data.cases import Case
from demur.imaging import Picture, read_image
from demur.imaging.geometry import resize
from demur.inference.overlay import map_colours, maps_of
from demur.results.record import ImageResult, StudyResult, read_answers
from demur.results.table import image_entry, outcome_row
from demur.results.wording import VALIDATION, Tone, class_names, place_name, region_name, target_title
from demur.targets import Target, grade_behind

if TYPE_CHECKING:
    from demur.inference import Reader

URGENCY: tuple[Tone, ...] = ("finding", "unsure", "ungradable", "quiet", "clear")
"""The order in which a reader should get to the outcomes."""

_MOST_PIXELS = 36_000_000  # the largest films have half as many, and a browser's canvas has its limits
_STRONGEST_TINT = 170  # of 255


def shown_studies(studies: Iterable[StudyResult]) -> list[dict[str, Any]]:
    """As study_view.js takes them: findings first, and the likeliest of those first."""
    ordered = sorted(studies, key=lambda study: (URGENCY.index(study.words.tone), -(study.priority or 0)))
    return [
        {
            **outcome_row(study),
            **vars(study.words),
            "needs_reader": study.needs_reader,
            "accepted": study.accepted,
            "likeliest": _likeliest(study),
            "key": json.dumps(study.images[0].study_key),
            "title": f"Patient {study.patient}" if study.patient else study.images[0].name,
            "date": study.images[0].regions[0].facts.get("date", ""),
            "validation": VALIDATION[study.validated],
            "images": [_shown_image(study, image) for image in study.images],
        }
        for study in ordered
    ]


def _likeliest(study: StudyResult) -> str:
    """What to look for first in a study that has no finding, and yet is not clear."""
    covers = study.calibration.clear.covers
    answers = [pair for pair in read_answers(study.images) if pair[1].target.ill_from is not None]
    if study.outcome != "unsure" or not answers:
        return ""
    region, answer = max(answers, key=lambda pair: (pair[1].target.name in covers, pair[1].p_ill))
    place, chance = place_name(region.side), "below 1%" if answer.p_ill < 0.01 else f"{answer.p_ill:.0%}"
    details = ", ".join(filter(None, [place, chance if region.in_distribution else "the image is unfamiliar"]))
    return f"Not ruled out: {answer.target.disease} ({details})"


def _shown_image(study: StudyResult, image: ImageResult) -> dict[str, Any]:
    entry = image_entry(study, image)
    regions = [
        {
            "instance": each.instance,
            "name": region_name(each),
            "box": [part.x1, part.y1, part.x2, part.y2],
        }
        for each in image.regions
        if (part := each.part)
    ]
    # An estimate beside the outcome, such as that for an implant, must not take the green from a clear study.
    tones = [answer["tone"] for answer in entry["answers"]]
    tone = (
        study.words.tone
        if study.outcome == "clear" and "clear" in tones
        else min(tones, key=URGENCY.index, default="ungradable")
    )
    return entry | {"tone": tone, "regions": regions}


def pixels_response(picture: Picture) -> Response:
    """The upright picture as 16-bit little-endian numbers, since windowing needs more levels than a PNG shows.

    The header `Shape` has their rows, columns and channels. `Stored` has the size of the file's own pixels, in which
    boxes are measured, and where those lie on the picture.
    """
    values = np.atleast_3d(picture.pixels)
    rows, columns = values.shape[:2]
    if (scale := (_MOST_PIXELS / (rows * columns)) ** 0.5) < 1:
        size = max(1, round(rows * scale)), max(1, round(columns * scale))
        values = np.dstack([resize(plane, size) for plane in values.transpose(2, 0, 1)])
    height, width = picture.stored_size
    stored = {"width": width, "height": height, "placement": asdict(picture.placement)}
    return Response(
        np.rint(values.clip(0, 1) * 65535).astype("<u2").tobytes(),
        headers={"Shape": json.dumps(values.shape), "Stored": json.dumps(stored)},
        media_type="application/octet-stream",
    )


def heat_maps(reader: "Reader", case: Case) -> list[dict[str, Any]]:
    """What the network looked at on one image, as viewer.js takes it: for each title, the tints to lay over boxes."""
    picture, predictor = read_image(case.path, case.uploaded), reader.predictor
    tints: dict[str, list[dict[str, Any]]] = {}
    for region in reader.answer([case])[0].regions:
        if region.view is None or region.answers[0].prediction is None:
            continue
        window = picture.placement.to_stored(predictor.framing.window(region.view))
        for title, layers in maps_of(predictor, picture, region).items():
            tints.setdefault(title, []).extend(
                {"box": [float(edge) for edge in window], "image": _tint(weights, colour)}
                for weights, colour in zip(layers, map_colours(picture), strict=False)
            )
    return [{"title": title, "tints": own} for title, own in tints.items() if own]


def _tint(weights: np.ndarray, colour: tuple[int, ...]) -> str:
    """A PNG of one colour, which is the more opaque the higher the weight, as a data URL."""
    opacity = _STRONGEST_TINT * (weights - weights.min()) / max(np.ptp(weights), 1e-12)
    tint = Image.new("RGB", weights.shape[::-1], colour)
    tint.putalpha(Image.fromarray(opacity.astype(np.uint8)))
    buffer = io.BytesIO()
    tint.save(buffer, "PNG")
    return png_url(buffer.getvalue())


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def questions(targets: Sequence[Target]) -> list[dict[str, Any]]:
    """The targets as questions.js takes them. One that follows a grade is not asked, since the grade answers it."""
    asked = [target for target in targets if grade_behind(target, targets) is None]
    return [
        {
            "name": target.name,
            "title": target_title(target),
            "classes": class_names(target),
            "boxes": target.boxes == "own",
            "followers": [each.name for each in targets if each.grade_column == target.name],
            "implies": [
                each.name
                for each in asked
                if target.grade_column and each.grade_column == target.grade_column
                if each.from_grade < target.from_grade
            ],
        }
        for target in asked
    ]


def folded(text: str) -> str:
    """For searching: without capitals or accents."""
    return "".join(
        letter for letter in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(letter)
    )

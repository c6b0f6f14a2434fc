"""One page for a study, as PDF: its images with their marks, the findings, the measurements, and what to do next."""

import io
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from xml.sax.saxutils import escape

import matplotlib
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.pdfbase import pdfmetrics, ttfonts
from reportlab.platypus import Flowable, Image, KeepInFrame, Paragraph, SimpleDocTemplate, Spacer, Table

from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.imaging.own_files import PAGE_CREATOR
from demur.results import wording
from demur.results.marks import key_to, marked_picture, marks_of
from demur.results.record import ImageResult, RegionResult, StudyResult
from demur.system.console import NOTICE, count

_MARGIN = 16 * mm
_WIDTH = A4[0] - 2 * _MARGIN - 12  # less the padding of reportlab's frame
_TALLEST_PICTURE = 125 * mm
_MOST_PICTURES = 4
_PIXELS = 900
_LABEL_POINTS = 8
_BANNERS = {"finding": "#fbe0dc", "clear": "#d9f2e3", "unsure": "#fdf0cd"}
_STYLES = {  # size in points, space before, and colour
    "title": (15, 0, "black"),
    "banner": (11.5, 8, "black"),
    "heading": (10.5, 8, "#1f3a5f"),
    "text": (9.5, 2, "black"),
    "small": (7.5, 2, "#444444"),
}


def study_page(
    study: StudyResult,
    pictures: Callable[[str], Picture],
    model: str,
    earlier: Sequence[StudyResult] = (),
    notes: Sequence[str] = (),
    identity: Sequence[str] = (),
) -> bytes:
    """The same study always gives the same bytes. What does not fit on the page is scaled down until it does.

    Args:
        pictures: opens an image by its name.
        model: its name and version.
        earlier: the patient's earlier studies, the latest first.
        notes: warnings beside the study's own.
        identity: further words that say whose study it is, such as an accession number.
    """
    words = study.words
    banner = _style("banner", backColor=_BANNERS.get(words.tone, "#e9e9e9"), borderPadding=5, spaceAfter=10)
    content = [
        _text("Result of automated reading", "title", bold=True),
        _text("  ·  ".join([*_whose(study), *identity])),
        Spacer(0, 4),
        Paragraph(f"<b>{escape(words.verdict)}.</b> {escape(words.decision)}", banner),
        *_pictures(study, pictures),
        *_section("Findings", wording.finding_lines(study)),
        *_section("Measurements", wording.measurement_lines(study)),
        *_section("Earlier studies", wording.earlier_lines(study, earlier)),
        *_section("Impression", [words.impression]),
        *_section("What to do next", [words.next_step]),
        Spacer(0, 22),
        _text("Read by  " + "_" * 30 + "     Date  " + "_" * 14 + "     Signature  " + "_" * 20),
        Spacer(0, 8),
        *(_text(note, "small") for note in (wording.VALIDATION[study.validated], *study.validity.warnings, *notes)),
        _text(f"Demur, {model}, calibration {study.calibration.identifier}. {NOTICE}", "small"),
    ]
    file, margins = io.BytesIO(), dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), _MARGIN)
    document = SimpleDocTemplate(file, pagesize=A4, title=words.verdict, creator=PAGE_CREATOR, invariant=1, **margins)
    document.build([KeepInFrame(0, 0, content, mode="shrink")])
    return file.getvalue()


def _whose(study: StudyResult) -> list[str]:
    facts = study.images[0].regions[0].facts
    named = {"Patient": study.patient, "Age": facts.get("age"), "Sex": facts.get("sex"), "Date": facts.get("date")}
    known = [f"{title} {value}" for title, value in named.items() if value]
    known += [f"Study {study.study}"] if study.study else []
    return known if study.patient or study.study else [study.images[0].name, *known]


def _pictures(study: StudyResult, pictures: Callable[[str], Picture]) -> list[Flowable]:
    """A picture of each region, from the viewer's left. If there are too many, those that most need a look."""
    regions = [(image, region) for image in study.images if not image.refusal for region in image.regions]
    by_need = sorted(regions, key=lambda pair: (not pair[1].gradable, -_likeliest_finding(pair[1])))
    shown = sorted(by_need[:_MOST_PICTURES], key=lambda pair: pair[1].side != "R")
    if not shown:
        return []
    opened, width = cache(pictures), _WIDTH / len(shown)
    marks = [[mark for mark in marks_of(study, image) if mark.instance == region.instance] for image, region in shown]
    row = []
    for (image, region), own in zip(shown, marks, strict=True):
        picture, file = opened(image.name), io.BytesIO()
        whole = Box.whole(picture.pixels)
        area = (region.view or whole).intersection(whole)
        scale = min((width - 6) / area.width, _TALLEST_PICTURE / area.height)
        letters = round(_LABEL_POINTS * _PIXELS / (scale * max(area.width, area.height)))
        marked_picture(picture, own, area, _PIXELS, letters).save(file, "JPEG", quality=92, subsampling=0)
        row.append(Image(file, scale * area.width, scale * area.height))
    captions = [_text(_caption(image, region), "small", alignment=1) for image, region in shown]
    padding = [(side, (0, 0), (-1, -1), 2) for side in ("LEFTPADDING", "RIGHTPADDING", "TOPPADDING", "BOTTOMPADDING")]
    table = Table([row, captions], [width] * len(shown), style=[("ALIGN", (0, 0), (-1, -1), "CENTER"), *padding])
    others = f" Not shown: {count(len(regions) - len(shown), 'more picture')}." * (len(regions) > len(shown))
    return [table, _text(key_to([mark for own in marks for mark in own]) + others, "small")]


def _likeliest_finding(region: RegionResult) -> float:
    return max((answer.p_ill for answer in region.answers if answer.prediction is not None), default=0.0)


def _caption(image: ImageResult, region: RegionResult) -> str:
    return ": ".join(filter(None, [wording.sentence_case(wording.region_name(region)), Path(image.name).name]))


def _section(heading: str, lines: Sequence[str]) -> list[Flowable]:
    return [_text(heading, "heading", bold=True), *map(_text, lines)] if lines else []


def _text(text: str, style: str = "text", bold: bool = False, alignment: int = 0) -> Paragraph:
    plain = escape(text).replace("  ", "&nbsp; ")
    return Paragraph(f"<b>{plain}</b>" if bold else plain, _style(style, alignment=alignment))


def _style(name: str, **more: object) -> ParagraphStyle:
    size, before, colour = _STYLES[name]
    return ParagraphStyle(
        name, fontName=_font(), fontSize=size, leading=1.3 * size, spaceBefore=before, textColor=colour, **more
    )


@cache
def _font() -> str:
    """PDF's own fonts have only Western letters. Matplotlib brings one that has Greek and Cyrillic too."""
    for name in ("DejaVuSans", "DejaVuSans-Bold"):
        pdfmetrics.registerFont(ttfonts.TTFont(name, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")))
    pdfmetrics.registerFontFamily("DejaVuSans", bold="DejaVuSans-Bold")
    return "DejaVuSans"

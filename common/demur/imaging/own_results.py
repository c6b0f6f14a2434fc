"""Demur's own overlays, which look enough like a patient's image to be given a grade."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from demur.console import NOTICE

_KEY, _MARK = "Software", "Demur overlay"
_NOTICE_LEFT, _NOTICE_ABOVE_BOTTOM, _NOTICE_SIZE = 6, 24, 14  # in pixels, as overlays are laid out
_LEAST_CORRELATION = 0.7


def overlay_mark() -> PngInfo:
    """To be saved with every overlay, as `pnginfo`."""
    info = PngInfo()
    info.add_text(_KEY, _MARK)
    return info


def has_overlay_mark(head: bytes) -> bool:
    """From the first bytes of a file."""
    return head.startswith(b"\x89PNG") and f"tEXt{_KEY}\0{_MARK}".encode() in head


def shows_notice(pixels: np.ndarray) -> bool:
    """Whether a picture's last line is the research-use notice, as in an overlay that has no mark or has lost it."""
    notice = _drawn_notice()
    line = np.atleast_3d(pixels[-_NOTICE_ABOVE_BOTTOM:, : notice.shape[1]]).mean(axis=2)
    if line.shape != notice.shape or np.ptp(line) == 0:
        return False
    return bool(np.corrcoef(line.ravel(), notice.ravel())[0, 1] > _LEAST_CORRELATION)


@cache
def _drawn_notice() -> np.ndarray:
    font = ImageFont.load_default(_NOTICE_SIZE)
    line = Image.new("L", (_NOTICE_LEFT + int(font.getlength(NOTICE)), _NOTICE_ABOVE_BOTTOM))
    ImageDraw.Draw(line).text((_NOTICE_LEFT, 0), NOTICE, 255, font)
    return np.asarray(line)

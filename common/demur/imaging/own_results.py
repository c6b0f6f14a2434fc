"""Demur's own overlays, which look enough like a patient's image to be given a grade."""

from PIL.PngImagePlugin import PngInfo

_KEY, _MARK = "Software", "Demur overlay"


def overlay_mark() -> PngInfo:
    """To be saved with every overlay, as `pnginfo`."""
    info = PngInfo()
    info.add_text(_KEY, _MARK)
    return info

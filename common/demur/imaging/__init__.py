"""A file becomes pixels as a clinician sees them, or a reason why not."""

from demur.imaging.picture import Header, Picture, UnreadableImage
from demur.imaging.reading import find_images, read_image

__all__ = ["Header", "Picture", "UnreadableImage", "find_images", "read_image"]

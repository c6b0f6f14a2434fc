"""Synthetic images, to prove an installation. They are no evidence of accuracy on real ones."""

SYNTHETIC_MARK = "DRAWN.txt"
"""A file of this name lies beside synthetic images."""

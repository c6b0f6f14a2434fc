"""Figures and HTML pages. Nothing here imports torch."""

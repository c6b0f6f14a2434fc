"""MONAI's configs as data: their entries, their typed settings, and the one that is running."""

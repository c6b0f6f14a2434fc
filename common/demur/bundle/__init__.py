"""A bundle's folder, and what is in it."""

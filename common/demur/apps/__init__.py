"""Thin shells around the workflows."""

"""Whole jobs, as the configs and the command line run them."""

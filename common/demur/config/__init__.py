"""From a config file and what the user asked for to the settings of a job. Only `shim` touches MONAI or torch."""

from demur.config.entries import Config, needed_by, plain_settings, references, with_overrides
from demur.config.training import Parent, Resolved, resolve, resolve_resumed, upgraded, with_max_epochs

__all__ = [
    "Config",
    "Parent",
    "Resolved",
    "needed_by",
    "plain_settings",
    "references",
    "resolve",
    "resolve_resumed",
    "upgraded",
    "with_max_epochs",
    "with_overrides",
]

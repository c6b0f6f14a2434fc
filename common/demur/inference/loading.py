"""Build a bundle's objects from its own inference.json."""

import os
from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigParser

from demur.bundle import Bundle
from demur.errors import DemurError, explain
from demur.files import read_json
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader


def load_reader(bundle: str | os.PathLike[str], device: str = "auto") -> Reader:
    return _build(Bundle.find(bundle), "reader", {"device": device})


def load_predictor(bundle: Bundle, device: str = "auto") -> Predictor:
    """The bundle without its calibration, which may not exist yet."""
    return _build(bundle, "predictor", {"device": device})


def _build(bundle: Bundle, name: str, settings: Mapping[str, Any]) -> Any:
    parser = ConfigParser(read_json(bundle.config("inference")) | {"bundle_root": str(bundle.root), **settings})
    try:
        return parser.get_parsed_content(name)
    except RuntimeError as error:
        if (message := explain(error)) is None:
            raise
        raise DemurError(message) from None

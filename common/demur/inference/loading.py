"""Build a bundle's objects from its own inference.json."""

import os
from collections.abc import Callable
from typing import Any

from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.inference.graphs import on_graphs
from demur.inference.light_parser import LightParser
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader
from demur.system.errors import DemurError, explain
from demur.system.files import read_json


def load_reader(bundle: str | os.PathLike[str], device: str = "auto") -> Reader:
    return builder(Bundle.find(bundle), device)("reader")


def load_predictor(bundle: Bundle, device: str = "auto", on_torch: bool = False) -> Predictor:
    """The bundle without its calibration, which may not exist yet."""
    predictor = builder(bundle, device, on_torch)("predictor")
    predictor.suitability = Suitability.of(bundle)
    return predictor


def builder(bundle: Bundle, device: str, on_torch: bool = False) -> Callable[[str], Any]:
    """From the id of an entry to its object, each of which is built once. `on_torch` passes over the graphs."""
    config = read_json(bundle.config("inference")) | {"bundle_root": str(bundle.root), "device": device}
    if bundle.exported:
        return LightParser(config).get_parsed_content
    if not on_torch and (fast := on_graphs(config, bundle)):
        return LightParser(fast).get_parsed_content
    from monai.bundle import ConfigParser

    parser = ConfigParser(config)

    def build(name: str) -> Any:
        try:
            return parser.get_parsed_content(name)
        except RuntimeError as error:
            if (message := explain(error)) is None:
                raise
            raise DemurError(message) from None

    return build

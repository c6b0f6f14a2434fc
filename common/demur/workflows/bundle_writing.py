"""The configs and metadata of the bundle that a run becomes."""

from collections.abc import Mapping
from typing import Any

import monai
import numpy as np
import torch

from demur.bundle import Bundle
from demur.files import read_json, write_bytes, write_json
from demur.inference import Predictor
from demur.network_outputs import NetworkOutputs
from demur.workflows.configs import Config, references
from demur.workflows.run_folder import RunFolder
from demur.workflows.settings import OF_ONE_CALL, OF_ONE_CONFIG


def write_configs(config: Config, source: Bundle, run: RunFolder) -> None:
    """Copy `source` without what is about to be trained, with every setting and override of `config` written in."""
    stock = read_json(source.config("train"))
    train = {key: value for key, value in config.items() if key != "_meta_"}
    train |= {key: stock[key] for key in OF_ONE_CALL if key in stock}

    # What the two configs share is taken from training, with whatever it refers to, so they cannot disagree.
    inference = read_json(source.config("inference"))
    wanted = (inference.keys() & train.keys()) - set(OF_ONE_CONFIG)
    while wanted:
        inference |= {key: train[key] for key in wanted}
        inference["network_def"] = _without_origin(inference["network_def"])
        wanted = (references(inference.values()) & train.keys()) - inference.keys()
    inference["imports"] = train["imports"]

    replaced = (source.weights, source.calibration, source.config("train"), source.config("inference"))
    for path in source.contents():
        copy = run.root / path.relative_to(source.root)
        if path not in replaced and not path.is_relative_to(source.card.parent) and not copy.exists():
            write_bytes(copy, path.read_bytes())
    write_json(run.config("inference"), inference)
    run.work.mkdir(exist_ok=True)
    write_json(run.config("train"), train)  # last: from here on the folder is a run that can be resumed


def _without_origin(component: Any) -> Any:
    """Where the first weights came from is of no use to a bundle that has its own."""
    if not isinstance(component, dict):
        return component
    return {key: _without_origin(value) for key, value in component.items() if key not in ("pretrained", "file")}


def write_metadata(bundle: Bundle, predictor: Predictor, drawn: bool, training: Mapping[str, Any]) -> None:
    metadata = {key: value for key, value in bundle.metadata.items() if key != "recalibrated"}
    formats = metadata["network_data_format"]
    image = formats["inputs"]["image"]
    image["num_channels"], *image["spatial_shape"] = predictor.frame
    outputs = predictor.runtime(np.zeros((1, *predictor.frame), np.float32))
    outputs["pred"] = NetworkOutputs.of(outputs).answer  # the name that MONAI's export commands look for
    formats["outputs"] = {name: _tensor_format(output) for name, output in outputs.items()}
    metadata |= {
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.partition("+")[0],
        "numpy_version": np.__version__,
        "data_source": "images drawn by a program" if drawn else "the images of whoever trained this bundle",
        "trained_on_drawn_images": drawn,
        "training": training,
    }
    write_json(bundle.config("metadata"), metadata)


def _tensor_format(batch: np.ndarray) -> dict[str, Any]:
    channels, *rest = batch.shape[1:]
    shape = {"num_channels": channels, "spatial_shape": rest}
    return {"type": "tuples", "format": "regression", **shape, "dtype": "float32", "value_range": []}

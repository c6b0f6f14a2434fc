"""The configs and metadata of the bundle that a run becomes."""

from collections.abc import Mapping
from typing import Any

import monai
import numpy as np
import torch

from demur.bundle import Bundle
from demur.config import Config
from demur.config.stored import stored_inference, stored_training
from demur.files import read_json, write_bytes, write_json
from demur.inference import Predictor
from demur.network_outputs import NetworkOutputs
from demur.workflows.run_folder import RunFolder


def write_configs(config: Config, source: Bundle, run: RunFolder) -> None:
    """Copy `source` without what is about to be trained, with every setting and override of `config` written in."""
    train = stored_training(config, read_json(source.config("train")))
    inference = stored_inference(train, read_json(source.config("inference")))
    replaced = (source.weights, source.calibration, source.config("train"), source.config("inference"))
    for path in source.contents():
        copy = run.root / path.relative_to(source.root)
        if path not in replaced and not path.is_relative_to(source.card.parent) and not copy.exists():
            write_bytes(copy, path.read_bytes())
    write_json(run.config("inference"), inference)
    run.work.mkdir(exist_ok=True)
    write_json(run.config("train"), train)  # last: from here on the folder is a run that can be resumed


def write_metadata(bundle: Bundle, predictor: Predictor, synthetic: bool, training: Mapping[str, Any]) -> None:
    metadata = {key: value for key, value in bundle.metadata.items() if key not in ("recalibrated", "ensemble")}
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
        "data_source": "images drawn by a program" if synthetic else "the images of whoever trained this bundle",
        "trained_on_drawn_images": synthetic,
        "training": training,
    }
    write_json(bundle.config("metadata"), metadata)


def _tensor_format(batch: np.ndarray) -> dict[str, Any]:
    channels, *rest = batch.shape[1:]
    shape = {"num_channels": channels, "spatial_shape": rest}
    return {"type": "tuples", "format": "regression", **shape, "dtype": "float32", "value_range": []}

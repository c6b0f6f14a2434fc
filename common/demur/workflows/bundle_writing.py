"""The configs, metadata and data terms of the bundle that a run becomes."""

from collections.abc import Mapping, Sequence
from typing import Any

import monai
import numpy as np
import torch

from demur.bundle.folder import Bundle
from demur.config import Config
from demur.config.stored import stored_inference, stored_training
from demur.system.files import read_json, write_bytes, write_json, write_text
from demur.workflows.network_format import network_data_format
from demur.workflows.run_folder import RunFolder

_OWN_DATA = (
    "This bundle was trained on the images of whoever trained it.\n"
    "Write their source and their terms here before you share it.\n"
)
_DRAWN_DATA = "This bundle was trained on images drawn by a program, which have no terms.\n"
_INHERITED = "It also holds, started from or learnt from the weights of another bundle, whose data has these terms:\n\n"


def write_configs(config: Config, source: Bundle, run: RunFolder) -> None:
    """Copy `source` without what is about to be trained, with every setting and override of `config` written in."""
    train = stored_training(config, read_json(source.config("train")))
    inference = stored_inference(train, read_json(source.config("inference")))
    replaced = (source.weights, source.calibration, source.config("train"), source.config("inference"))
    for path in source.contents():
        copy = run.root / path.relative_to(source.root)
        if path not in replaced and not path.is_relative_to(source.card.parent) and not copy.exists():
            write_bytes(copy, path.read_bytes())
    _write_data_license(config, source, run)
    write_json(run.config("inference"), inference)
    run.work.mkdir(exist_ok=True)
    write_json(run.config("train"), train)  # last: from here on the folder is a run that can be resumed


def _write_data_license(config: Config, source: Bundle, run: RunFolder) -> None:
    """A place for the terms of the run's data, above those of every bundle that the run takes weights from."""
    if run.data_license.exists():  # the user may have filled it in
        return
    origins = [Bundle.find(name) for name in (config["finetune_from"], config.get("distil_from")) if name]
    if any(path != source.weights for path in source.models.glob("*.pt")):  # such as the knee finder, which is copied
        origins.append(source)
    own = _OWN_DATA if config["dataset_dir"] else _DRAWN_DATA
    inherited = [_INHERITED + text for text in data_licenses(origins)]
    write_text(run.data_license, "\n".join([own, *inherited]))


def data_licenses(bundles: Sequence[Bundle]) -> list[str]:
    """The different texts that these bundles have. One of release 0.1 has none."""
    paths = [bundle.data_license for bundle in bundles if bundle.data_license.is_file()]
    return list(dict.fromkeys(path.read_text(encoding="utf-8") for path in paths))


def write_metadata(bundle: Bundle, synthetic: bool, training: Mapping[str, Any]) -> None:
    metadata = {key: value for key, value in bundle.metadata.items() if key not in ("recalibrated", "ensemble")}
    data = "images drawn by a program" if synthetic else "the images of whoever trained this bundle"
    metadata |= {
        "changelog": {metadata["version"]: f"Trained with the {training['preset']} preset on {data}"},
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.partition("+")[0],
        "numpy_version": np.__version__,
        "data_source": data,
        "trained_on_drawn_images": synthetic,
        "training": training,
        "network_data_format": network_data_format(bundle),
    }
    write_json(bundle.config("metadata"), metadata)

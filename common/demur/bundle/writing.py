"""The configs, metadata, data terms and card of a bundle that a user trains, recalibrates or exports."""

import inspect
import json
import pydoc
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle.folder import Bundle, RunFolder
from demur.config.entries import BUNDLE_PATH, PER_CALL, PER_FILE, Config, model_keys, references
from demur.config.settings import listed
from demur.network_outputs import NetworkOutputs
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.system.errors import DemurError
from demur.system.files import write_json, write_text
from demur.targets import Target

_NO_FIRST_WEIGHTS = {"pretrained": False, "backbone_file": None, "resume": False}
"""Where the first weights came from is of no use to a bundle that has its own."""

_OWN_DATA = (
    "This bundle was trained on the images of whoever trained it.\n"
    "Write their source and their terms here before you share it.\n"
)
_DRAWN_DATA = "This bundle was trained on images drawn by a program, which have no terms.\n"
_INHERITED = "It also holds, started from or learnt from the weights of another bundle, whose data has these terms:\n\n"
_ORIGINAL = "\n## The card of the original bundle\n\n"
_EXPORTED = "This copy is exported to ONNX, and only predicts. Grad-CAM and fine-tuning need the original.\n"

_MEANINGS = {
    "logits": ("logits", "For each target, the logits of its classes, before calibration"),
    "nig": ("regression", "For each target, the Normal-Inverse-Gamma over its grade: gamma, nu, alpha and beta"),
    "features": ("latent", "The backbone's pooled features, for telling out-of-distribution input"),
    "descriptor": ("latent", "What the network's head sees of the image, for adapting to a site"),
    "similarity": ("similarity", "The cosine similarity of the descriptor to each grade's prototype"),
    "attention": ("attention", "Maps over the frame that each sum to 1; two are medial and lateral"),
    "candidates": ("boxes", "For each target, boxes before suppression: x1, y1, x2, y2 in the frame, and a score"),
}
"""The `format` and the description of each output that Demur knows."""
_UNKNOWN = ("raw", "An output of the bundle's own network, which Demur does not use")
_RANGES = {"attention": [0, 1], "similarity": [-1, 1]}


def stored_training(config: Mapping[str, Any], file: Mapping[str, Any]) -> Config:
    """A run's `config`, with the settings of one call put back to those of the `file` that it came from.

    Its preset records the values that fine-tuning replaces, so that `resolve` can tell them from a user's later edit.
    """
    left_out = ("_meta_", *(key for key in PER_CALL if key not in file))
    stored = {key: file[key] if key in PER_CALL else value for key, value in config.items() if key not in left_out}
    stored["presets"] = {
        name: preset | {"trained_with": {key: config.get(key) for key in preset.get("finetuning", {})}}
        for name, preset in config["presets"].items()
    }
    return stored


def stored_inference(training: Mapping[str, Any], file: Mapping[str, Any]) -> Config:
    """What the two configs share is taken from `training`, with whatever it refers to, so they cannot disagree.

    Each expression among the model's entries is replaced by its value, so that prediction never has to run one.
    """
    from monai.bundle import ConfigParser

    inference = dict(file)
    wanted = (inference.keys() & training.keys()) - set(PER_FILE)
    while wanted:
        inference |= {key: _NO_FIRST_WEIGHTS.get(key, _without_first_weights(training[key])) for key in sorted(wanted)}
        wanted = (references(inference.values()) & training.keys()) - inference.keys()
    parser = ConfigParser(inference | {key: training.get(key, []) for key in ("imports", "bundle_root")})
    return inference | {key: _without_expressions(inference[key], key, parser) for key in model_keys(inference)}


def _without_first_weights(entry: Any) -> Any:
    """Only of Demur's own networks is it known that `pretrained` and `file` do nothing but fetch the first weights."""
    if isinstance(entry, list):
        return [_without_first_weights(item) for item in entry]
    if not isinstance(entry, dict):
        return entry
    needless = ("pretrained", "file") if str(entry.get("_target_")).startswith("demur.networks.") else ()
    return {key: _without_first_weights(value) for key, value in entry.items() if key not in needless}


def _without_expressions(entry: Any, place: str, parser: Any) -> Any:
    if isinstance(entry, list):
        return [_without_expressions(item, f"{place}::{index}", parser) for index, item in enumerate(entry)]
    if isinstance(entry, dict):
        return {key: _without_expressions(value, f"{place}::{key}", parser) for key, value in entry.items()}
    if not isinstance(entry, str) or not entry.startswith("$") or BUNDLE_PATH.fullmatch(entry):
        return entry
    value = parser.get_parsed_content(place)
    if isinstance(value, str | Path) and Path(value).is_relative_to(parser["bundle_root"]):
        return f"$@bundle_root + '/{Path(value).relative_to(parser['bundle_root']).as_posix()}'"
    if inspect.isfunction(value) or inspect.isclass(value):
        imported = re.findall(r"\$from (\S+) import (\w+)", json.dumps(parser["imports"]))
        names = [*(f"{module}.{name}" for module, name in imported), f"{value.__module__}.{value.__qualname__}"]
        if name := next((name for name in names if pydoc.locate(name) is value), None):
            return {"_target_": name, "_mode_": "callable"}
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        if key := next((key for key in references([entry]) if parser.get_parsed_content(key) is value), None):
            return f"@{key}"
    raise DemurError(
        f'{place} is "{entry}", but a trained bundle runs no Python from its config; write it as an entry with a '
        "_target_ and its arguments"
    )


def write_configs(config: Config, inference: Config, source: Bundle, run: RunFolder) -> None:
    """Copy `source` without what is about to be trained, with every setting and override of `config` written in."""
    trained = [*source.models.glob("model.*"), source.calibration, source.config("train"), source.config("inference")]
    cards = [path for path in source.contents() if path.is_relative_to(source.card.parent)]
    present = [source.root / path.relative_to(run.root) for path in run.contents()]
    run.work.mkdir(exist_ok=True)
    source.copy_to(run.root, without={*trained, *cards, *present})
    _write_data_license(config, source, run)
    write_json(run.config("inference"), inference)
    # Last: from here on the folder is a run that can be resumed.
    write_json(run.config("train"), stored_training(config, source.read_config("train")))


def _write_data_license(config: Config, source: Bundle, run: RunFolder) -> None:
    """A place for the terms of the run's data, above those of every bundle that the run takes weights from."""
    if run.data_license.exists():  # the user may have filled it in
        return
    origins = [Bundle.find(name) for name in (config["finetune_from"], *listed(config["distil_from"])) if name]
    if any(path != source.weights for path in source.models.glob("*.pt")):  # such as the knee finder, which is copied
        origins.append(source)
    own = _OWN_DATA if config["dataset_dir"] else _DRAWN_DATA
    inherited = [_INHERITED + text for text in data_licenses(origins)]
    write_text(run.data_license, "\n".join([own, *inherited]))


def data_licenses(bundles: Sequence[Bundle]) -> list[str]:
    """The different texts that these bundles have."""
    paths = [bundle.data_license for bundle in bundles if bundle.data_license.is_file()]
    return list(dict.fromkeys(path.read_text(encoding="utf-8") for path in paths))


def write_metadata(bundle: Bundle, synthetic: bool, training: Mapping[str, Any], data_format: Config) -> None:
    import monai
    import torch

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
        "network_data_format": data_format,
    }
    write_json(bundle.config("metadata"), metadata)


def network_data_format(
    bundle: Bundle, frame: Sequence[int], network: Callable[[np.ndarray], Mapping[str, np.ndarray]]
) -> Config:
    """That entry of the bundle's metadata, with the shapes that `network` really gives for a frame of this shape."""
    outputs, targets = network(np.zeros((1, *frame), np.float32)), bundle.targets
    described = {name: _tensor_format(name, batch, targets) for name, batch in outputs.items()}
    head = NetworkOutputs.of(outputs).head
    described["pred"] = described[head] | {"description": f"MONAI's name for the answer, which is the output {head}"}

    stated = bundle.metadata["network_data_format"]
    image = stated["inputs"]["image"] | {"num_channels": frame[0], "spatial_shape": list(frame[1:])}
    return stated | {"inputs": {"image": image}, "outputs": described}


def _tensor_format(name: str, batch: np.ndarray, targets: Sequence[Target]) -> dict[str, Any]:
    kind, description = _MEANINGS.get(name, _UNKNOWN)
    if name == "logits" and batch.ndim == 4:
        description = "For each target and each sample, the logits of its classes, before calibration"
    channels, *rest = batch.shape[1:] or (1,)
    described = {
        "description": description,
        "type": "image" if name == "attention" else "tuples",
        "format": kind,
        "num_channels": channels,
        "spatial_shape": rest,
        "dtype": str(batch.dtype),
        "value_range": _RANGES.get(name, []),
        "is_patch_data": False,
    }
    if name in ("logits", "nig", "candidates"):
        described["channel_def"] = {str(number): target.name for number, target in enumerate(targets)}
    return described


def write_trained_card(
    bundle: Bundle, promises: Sequence[str], settings: Mapping[str, Any], test: Sequence[tuple[str, str, str]]
) -> None:
    """`test` has a target, a metric and its value for each row of the results."""
    training = bundle.metadata["training"]
    results = [f"| {' | '.join(row)} |" for row in test]
    lines = [
        *_opening(bundle),
        "## Data\n",
        "Images: " + ", ".join(f"{number:,} {split}" for split, number in training["images"].items()) + ".",
        f"Their fingerprint is `{training['data_fingerprint']}`. Add their source before you share this bundle.",
        "\n## Promises\n",
        *promises,
        "\n## Results on the test split\n",
        *(["| target | metric | value (95% interval) |", "|---|---|---|", *results] if test else ["Not scored."]),
        "\n## Training\n",
        f"The weights are those of epoch {training['best_epoch']} of {training['epochs']}.",
        f"Training took {training['cpu_hours']:g} CPU hours.",
        f"The card of the shipped `{bundle.name}` describes the method, and where it departs from its paper.\n",
        "| setting | value |\n|---|---|",
        *(f"| `{key}` | {value} |" for key, value in settings.items()),
    ]
    write_text(bundle.card, "\n".join(lines) + "\n")


def write_recalibrated_card(bundle: Bundle, promises: Sequence[str]) -> None:
    """The new promises, above the card that the bundle came with."""
    done = "adapted and recalibrated" if bundle.metadata["recalibrated"]["adapted"] else "recalibrated"
    original = bundle.card.read_text(encoding="utf-8").rpartition(_ORIGINAL)[2] if bundle.card.is_file() else ""
    lines = [
        *_opening(bundle),
        f"It was {done} on {bundle.metadata['recalibrated']['images']:,} local images, with the same weights;",
        "these promises replace those of the original card, whose figures were not measured on these images.\n",
        *promises,
    ]
    write_text(bundle.card, "\n".join(lines) + "\n" + _ORIGINAL + original)


def write_exported_card(bundle: Bundle) -> None:
    """A note under the title of the card that the bundle came with."""
    card = bundle.card.read_text(encoding="utf-8") if bundle.card.is_file() else f"# {bundle.name}\n"
    title, _, rest = card.partition("\n")
    write_text(bundle.card, f"{title}\n\n{_EXPORTED}{rest}")


def _opening(bundle: Bundle) -> list[str]:
    metadata = bundle.metadata
    drawn = [f"**{SYNTHETIC_NOTICE}**\n"] if bundle.synthetic else []
    exported = [_EXPORTED] if bundle.exported and not bundle.wrapped else []
    return [f"# {bundle.name}\n", *exported, f"{metadata['description']}\n", f"**{NOTICE}**\n", *drawn]

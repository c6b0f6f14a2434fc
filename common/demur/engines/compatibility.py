"""Whether the parts of a train.json fit together, found out before any image is read.

Only Demur's own losses, metrics and augmentation are judged: nothing is known of what another's would need.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser
from torch import nn

from demur.anatomy.regions import blank_frame
from demur.config.entries import Config, needed_by, references
from demur.engines.augmentation import Augmentation
from demur.losses import ClassLoss, ClinNetLoss, HybridLoss
from demur.network_outputs import NetworkOutputs
from demur.networks import FrozenEncoder, Screener
from demur.networks.backbone import Backbone
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.predictions import SCALINGS, SET_SIZE, Predictions

Outputs = NetworkOutputs[np.ndarray]
_METRIC = "evaluator::key_val_metric"


def require_compatible_parts(config: Config) -> None:
    """Build a spare, untrained copy of each part that needs no data, and stop at the first that does not fit."""
    spare = ConfigParser(deepcopy(config) | {"pretrained": False, "finetune_from": None, "device": "cpu"})
    spare["loss"] = _without_data(config.get("loss"), config)
    targets: Sequence[Target] = spare.get_parsed_content("targets")
    network, frame = spare.get_parsed_content("network_def").eval(), blank_frame(spare.get_parsed_content("framing"))
    outputs = _outputs_for(network, frame)

    _check_network(outputs, targets)
    _check_loss(_build(spare, "loss"), network, outputs, targets)
    _check_metric(spare, outputs, targets)
    for key in ("augmentation", "training_augmentation"):
        _check_augmentation(_build(spare, key), targets)
    _check_score(_build(spare, "promises"), outputs, targets[0])
    if config.get("mirror") is True and any(isinstance(part, FrozenEncoder) for part in network.modules()):
        raise DemurError("mirror needs images, but a frozen backbone trains on cached features; set it to false")
    if config.get("later_frozen") and config.get("train_backbone"):
        for backbone in (part for part in network.modules() if isinstance(part, Backbone)):
            backbone.freeze(config["later_frozen"], setting="later_frozen")


def _outputs_for(network: nn.Module, frame: np.ndarray) -> Outputs:
    name = type(network).__name__
    try:
        with torch.no_grad():
            outputs = network(torch.tensor(frame[None]))
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise DemurError(
            f"{name} cannot take the framing's frames, whose channels, rows and columns are {frame.shape} ({cause}); "
            "change the framing's colour or image_size, or choose another network"
        ) from error
    if not isinstance(outputs, dict):
        raise DemurError(f'{name} returns a {type(outputs).__name__}, but must return a dictionary with "logits" in it')
    return NetworkOutputs.of({key: output.detach().numpy() for key, output in outputs.items()})


def _needs_data(entry: Any, config: Config) -> bool:
    return "data" in needed_by(config, *references([entry]))


def _without_data(entry: Any, config: Config) -> Any:
    """One of Demur's losses, with the defaults in place of what comes from the data, such as class weights."""
    if not isinstance(entry, dict) or not str(entry.get("_target_")).startswith("demur.losses."):
        return deepcopy(entry)
    arguments = {name: _without_data(value, config) for name, value in entry.items()}
    return {name: value for name, value in arguments.items() if not _needs_data(value, config)}


def _build(spare: ConfigParser, entry: str) -> Any:
    """The object of an entry, or None if the config has none or cannot build it without the data."""
    if entry not in spare or _needs_data(spare[entry], spare.get()):
        return None
    return spare.get_parsed_content(entry)


def _check_network(outputs: Outputs, targets: Sequence[Target]) -> None:
    values = outputs.answer.shape[-1]
    if outputs.answer.ndim < 3 or outputs.answer.shape[1] != len(targets):
        raise DemurError(
            f"the network's answer has the shape {outputs.answer.shape[1:]} for an image, but needs a row for each of "
            f"the targets ({', '.join(target.name for target in targets)}). ClinNet learns one graded target; use "
            "HybridNet or Screener for several, or a bundle for each"
        )
    widest = max(targets, key=lambda target: target.classes)
    if outputs.head == "logits" and values != widest.classes:
        raise DemurError(
            f"the network gives {values} logits, but {widest.name} has {widest.classes} classes; let network_def "
            "take them from the targets"
        )
    for target in targets:
        if outputs.head == "nig" and target.ill_from is None:
            raise DemurError(
                f"the evidential head needs ordered grades, but {target.name} has no ill_from to say that it has "
                "them; give it one, or set evidential to false"
            )
    if outputs.features is None:
        raise DemurError('the network gives no "features", which tell unfamiliar input; add them to its outputs')


def _check_loss(loss: object, network: object, outputs: Outputs, targets: Sequence[Target]) -> None:
    name = type(loss).__name__
    if isinstance(loss, ClassLoss | HybridLoss) and outputs.head == "nig":
        raise DemurError(
            f"{name} needs logits, but the head is evidential; use ClinNetLoss, or set evidential to false"
        )
    if isinstance(loss, ClinNetLoss) and (len(targets) > 1 or isinstance(network, Screener)):
        raise DemurError("ClinNetLoss needs one answer for one target, as ClinNet gives; use ClassLoss")
    shows_boxes = outputs.candidates is not None and any(target.boxes == "own" for target in targets)
    if isinstance(loss, ClassLoss | ClinNetLoss) and shows_boxes:
        raise DemurError(f"{name} would leave the box head untrained; use HybridLoss, or set box_head to none")


def _check_metric(spare: ConfigParser, outputs: Outputs, targets: Sequence[Target]) -> None:
    metric = spare.get(f"{_METRIC}::_target_")
    if metric == "demur.engines.screening_metrics" and outputs.head == "nig":
        raise DemurError(
            f"screening_metrics needs logits, but the head is evidential; use grading_metrics as {_METRIC}"
        )
    if metric == "demur.engines.grading_metrics":
        classes = _build(spare, f"{_METRIC}::classes")
        if other := next((target for target in targets if classes not in (None, target.classes)), None):
            raise DemurError(
                f"grading_metrics is set to {classes} classes, but {other.name} has {other.classes}; change "
                f"{_METRIC}::classes"
            )


def _check_augmentation(augmentation: object, targets: Sequence[Target]) -> None:
    mixes = isinstance(augmentation, Augmentation) and (augmentation.mixup or augmentation.cutmix)
    if mixes and not all(target.binary for target in targets):
        raise DemurError("mixup and cutmix blend labels from 0 to 1, but a target has more classes; set both to 0")


def _check_score(promises: object, outputs: Outputs, target: Target) -> None:
    if not isinstance(promises, Promises):
        return
    scaling = SCALINGS[outputs.head].unchanged(target.classes)
    answer = outputs.answer[:, 0, ..., : target.classes if outputs.head == "logits" else None]
    known = [*Predictions.of(answer, scaling, target, promises).scores, SET_SIZE]
    if promises.score not in (*known, "auto"):
        raise DemurError(
            f'score is "{promises.score}", but this model and method have only {", ".join(known)} and auto'
        )

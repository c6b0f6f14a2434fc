"""One bundle from several trained runs, which answers with their average."""

import os
from collections.abc import Sequence
from pathlib import Path

from demur.bundle.folder import Bundle, RunFolder
from demur.bundle.writing import data_licenses, network_data_format
from demur.config.entries import Config, model_keys
from demur.data.cases import Case, any_synthetic
from demur.data.sources import load_labelled
from demur.inference.calibrating import calibrate, out_of_fold_outputs
from demur.inference.graphs import write_manifest
from demur.inference.loading import load_predictor
from demur.inference.predictor import Predictor
from demur.networks.averaging import ensemble_weights
from demur.networks.weights import load_tensors, save_tensors
from demur.results.folder import OutputFolder
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.system.errors import DemurError
from demur.system.files import write_json, write_text
from demur.uncertainty import Plan
from demur.uncertainty.calibration import Calibration, load_calibration, save_calibration
from demur.uncertainty.statement import statement
from demur.workflows.calibration import log_calibration
from demur.workflows.crossvalidation import finished_folds


def write_ensemble(
    runs: Sequence[str], out: str | os.PathLike[str], data: Path | None = None, device: str = "auto"
) -> Calibration:
    """Average `runs`, or the folds of the one cross-validation that they name, and calibrate the result.

    Args:
        data: labelled images, of which those that no member was trained on calibrate. By default they are those of
            the first run; folds are calibrated on each one's held-out patients instead.
    """
    folds = finished_folds(Path(runs[0])) if len(runs) == 1 else []
    members = folds or [RunFolder(Bundle.find(run).trainable().root) for run in runs]
    _require_alike(members)
    first, theirs = members[0], [load_calibration(member.calibration) for member in members]
    if data is None and not first.splits.is_file():
        raise DemurError(f"{first.root} has no splits.csv to calibrate on; give labelled images as --data")
    trained = sorted({key for calibration in theirs for key in calibration.seen["trained"]})
    promises = theirs[0].promises

    with OutputFolder.empty(out, "ensemble", "the ensemble") as folder, folder.whole() as partial:
        ensemble = _write_networks(members, partial)
        predictor = load_predictor(ensemble, device)
        if folds and data is None:
            outputs = [
                output
                for fold, own in zip(folds, theirs, strict=True)
                for output in out_of_fold_outputs(load_predictor(fold, device), own, _test_cases(fold))
            ]
            cases, plan = [output.case for output in outputs], Plan(rows="cross_fitted")
            # The ensemble's features are its first member's, and so is its detector.
            calibration = calibrate(
                predictor, [], promises, plan, trained=trained, earlier=theirs[0], out_of_fold=outputs
            )
        else:
            cases = load_labelled(data or first.splits, predictor.targets)
            calibration = calibrate(predictor, cases, promises, Plan(), trained=trained)
        save_calibration(calibration, ensemble.calibration)
        _write_description(ensemble, predictor, members, calibration, any_synthetic(cases))
    images = len(calibration.seen["calibrated"])
    log_calibration(calibration, folder.path, first.name, {"members": len(members), "images": images})
    return calibration


def _test_cases(fold: RunFolder) -> list[Case]:
    return [case for case in load_labelled(fold.splits, fold.targets) if case.split == "test"]


def _require_alike(members: Sequence[Bundle]) -> None:
    """The members are copies of one network, each with weights of its own, and they all see the same frame."""
    first = members[0]
    if len({member.root for member in members}) < max(len(members), 2):
        raise DemurError("an ensemble needs two or more different runs, or the folder of a finished cross-validation")
    ours = _network_settings(first)
    for member in members:
        if "ensemble" in member.metadata:
            raise DemurError(f"{member.root} is an ensemble already; give the runs that it was made of")
        theirs = _network_settings(member)
        if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise DemurError(
                f"{first.root} and {member.root} differ in {differing[0]}, but an ensemble's runs need the same "
                "targets, framing and network; train them with the same settings and another seed"
            )


def _network_settings(bundle: Bundle) -> Config:
    inference = bundle.read_config("inference")
    return {key: inference[key] for key in model_keys(inference) if key != "batch_size"}


def _write_networks(members: Sequence[Bundle], folder: Path) -> Bundle:
    ensemble = members[0].copy_to(folder)
    save_tensors(ensemble_weights([load_tensors(member.weights) for member in members]), ensemble.weights)
    inference = ensemble.read_config("inference")
    together = {"_target_": "demur.networks.averaged", "network": inference["network_def"], "members": len(members)}
    write_json(ensemble.config("inference"), inference | {"network_def": together})
    write_manifest(ensemble)
    return ensemble


def _write_description(
    ensemble: Bundle, predictor: Predictor, members: Sequence[Bundle], calibration: Calibration, on_synthetic: bool
) -> None:
    """The metadata and the card, in place of the first member's. `on_synthetic`: was it calibrated on such images?"""
    synthetic = on_synthetic or any(member.synthetic for member in members)
    metadata = {key: value for key, value in ensemble.metadata.items() if key != "training"} | {
        "ensemble": {"members": [member.metadata.get("training", {}) for member in members]},
        "recalibrated": {"images": len(calibration.seen["calibrated"]), "calibration": calibration.identifier},
        "trained_on_drawn_images": synthetic,
        "network_data_format": network_data_format(ensemble, predictor.frame, predictor.runtime),
        "changelog": {ensemble.metadata["version"]: f"The average of {len(members)} trained networks"},
    }
    write_text(ensemble.data_license, "\n".join(data_licenses(members)))
    write_json(ensemble.config("metadata"), metadata)
    paragraphs = [
        f"# {ensemble.name}",
        ensemble.metadata["description"],
        f"**{NOTICE}**",
        *[f"**{SYNTHETIC_NOTICE}**"] * synthetic,
        f"This is an ensemble: it averages {len(members)} networks, and takes that many times as long as one. It has "
        "not been scored; `demur evaluate` does that. Add the source of its data before you share it.",
        "## Promises",
        "\n".join(statement(calibration)),
    ]
    write_text(ensemble.card, "\n\n".join(paragraphs) + "\n")

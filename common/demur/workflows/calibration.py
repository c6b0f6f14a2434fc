"""`demur calibrate`: a bundle for the user's own hospital without retraining, or thresholds for any model's table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from demur.bundle.folder import Bundle
from demur.bundle.writing import write_recalibrated_card
from demur.data.cases import Case, any_synthetic
from demur.data.sources import load_labelled
from demur.inference.calibrating import Predict, calibrate
from demur.inference.graphs import write_manifest
from demur.inference.loading import load_predictor
from demur.inference.predictor import RawOutput, Refusal
from demur.inference.reader import validated_of
from demur.pyfunc import log_model
from demur.results.any_model import is_yes_or_no, read_results, table_sample
from demur.results.context import Context
from demur.results.folder import Out, OutputFolder
from demur.results.table import answered
from demur.results.wording import HERE
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.system.files import new_folder, write_json
from demur.system.processes import first_only
from demur.tracking.runs import Tracker
from demur.uncertainty import Plan, Promises, Provenance, fit
from demur.uncertainty.calibration import Calibration, load_calibration, save_calibration
from demur.uncertainty.statement import statement
from demur.workflows.prediction import in_shares


def recalibrate(
    bundle: Bundle, data: str | os.PathLike[str], out: Out, changes: Mapping[str, Any], plan: Plan, device: str = "auto"
) -> tuple[Calibration, int]:
    """Write a copy of `bundle` calibrated on `data`; `changes` replace its promises. Also counts the refused files."""
    entries: list[RawOutput | Refusal] = []

    def read(predict: Predict, cases: Sequence[Case]) -> list[RawOutput | Refusal]:
        entries.extend(in_shares(predict, cases))
        return entries

    with OutputFolder.empty(out, "calibrate", "the new bundle") as folder:
        earlier = _earlier_calibration(bundle)
        promises = replace(earlier.promises if earlier else Promises(), **changes)
        predictor = load_predictor(bundle, device)
        if earlier and earlier.weights != predictor.weights_sha256:
            warn(
                f"{bundle.weights} is not the file that its calibration was fitted to. If it is damaged, restore it "
                "instead"
            )
        if earlier and earlier.adaptation and not plan.adapt:
            warn(
                f"{bundle.as_typed} was adapted to a site, and the new bundle will not be; add "
                "--adapt to adapt it again"
            )
        table, trained = load_labelled(data, predictor.targets), earlier.seen.get("trained", []) if earlier else []
        try:
            calibration = calibrate(predictor, table, promises, plan, trained=trained, earlier=earlier, read=read)
        except DemurError as error:
            raise DemurError(f"{data}: {error}") from error
        used = [entry.case for entry in entries if isinstance(entry, RawOutput) and entry.case.split != "train"]
        write_recalibrated(bundle, folder.path, calibration, len(used), any_synthetic(used))
    log_calibration(calibration, folder.path, bundle.name, {"images": len(used)})
    return calibration, sum(isinstance(entry, Refusal) for entry in entries)


@first_only
def write_recalibrated(
    bundle: Bundle, folder: Path, calibration: Calibration, images: int, synthetic: bool = False
) -> None:
    """Write `folder`, whole or not at all, as a copy of `bundle` with a calibration on that many local images."""
    facts = {"images": images, "seed": calibration.plan.seed, "adapted": bool(calibration.adaptation)}
    metadata = bundle.metadata | {"recalibrated": facts | {"calibration": calibration.identifier}}
    with new_folder(folder) as partial:
        copy = bundle.copy_to(partial)
        save_calibration(calibration, copy.calibration)
        write_json(copy.config("metadata"), metadata | ({"trained_on_drawn_images": True} if synthetic else {}))
        write_manifest(copy)
        write_recalibrated_card(copy, statement(calibration))


def log_calibration(calibration: Calibration, folder: Path, experiment: str, settings: Mapping[str, object]) -> None:
    """A calibration is an MLflow run of its own: what was promised, how much it accepts, and its files."""
    tracker = Tracker(experiment, folder.resolve().name)
    bundle = Bundle(folder) if Bundle(folder).config("metadata").is_file() else None  # thresholds alone are no model
    identity = {"calibration": calibration.identifier, "validated": validated_of(bundle) if bundle else HERE}
    tracker.log_settings(
        {
            **vars(calibration.promises),
            **vars(calibration.plan),
            "weights_sha256": calibration.weights,
            **settings,
            **identity,
        },
        identity,
    )
    for fitted in calibration.targets:
        name = fitted.target.name
        tracker.log_metrics({f"{name}/accepted_share": fitted.accepted_share, f"{name}/patients": fitted.patients})
    if calibration.clear.patients:
        tracker.log_metrics({"healthy_cleared_share": calibration.clear.cleared_share})
    tracker.log_file(next(folder.rglob("calibration.json")), "calibration")
    if bundle:
        log_model(tracker, bundle)
    tracker.end()


def _earlier_calibration(bundle: Bundle) -> Calibration | None:
    """The bundle's own. Calibrating is the way out for one that is missing or damaged, so that is no error here."""
    try:
        return load_calibration(bundle.calibration)
    except DemurError:
        warn(
            f"{bundle.calibration} cannot be used, so the default promises apply, and images that the model was "
            "trained on cannot be recognised; make sure that there are none among these"
        )
        return None


def calibrate_table(
    path: Path,
    out: Out,
    changes: Mapping[str, Any],
    plan: Plan,
    ill_from: int | None = None,
    unordered: bool = False,
    target: str = "",
) -> Calibration:
    """Write thresholds for the model that made this table."""
    with OutputFolder(out, "calibrate") as folder:
        if (folder.path / "calibration.json").exists():
            raise DemurError(f"{folder.path} already holds calibration.json; choose another folder")
        table = read_results(path, target=target)
        if is_yes_or_no(table):
            raise DemurError(
                f"{path} has only a yes or a no for each case, which cannot be ranked, so there is no threshold to "
                "set. Ask for the model's score, or check its answers as they are with `demur report`"
            )
        fair = table[~table.split.isin(["train", "test"])] if "split" in table else table
        if len(fair) < len(table):
            say(f"Left out {count(len(table) - len(fair), 'row')} of the train and test splits, with their patients")
        if "split" in fair and len(fair) and (fair.split == "val").all():
            warn(f"{path} has only val rows, so some set the thresholds; the promises are void if they chose the model")
        if "patient" not in table:
            warn(f"{path} names no patients, so each row counts as one; the promises are void if that is not so")
        if not (targets := Context.beside(path).targets_of(fair, ill_from, unordered)):
            raise DemurError(f"{path} has no rows to calibrate on; it needs cases that are neither train nor test")

        provenance = Provenance(devices=tuple(sorted(set(fair.get("device", ())) - {""})))
        try:
            calibration = fit(table_sample(answered(table), targets), targets, Promises(**changes), plan, provenance)
        except DemurError as error:
            raise DemurError(f"{path}: {error}") from error
        save_calibration(calibration, folder.path / "calibration.json")
    log_calibration(calibration, folder.path, "thresholds", {"rows": len(fair)})
    return calibration

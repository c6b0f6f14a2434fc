"""Audit a data set for a bundle, without loading its network."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from demur.bundle.folder import Bundle
from demur.config.settings import resolve
from demur.data.audit import Audit, Fault, audit
from demur.data.cases import Case
from demur.data.formats.label_table import FaultyRows
from demur.data.sources import load_labelled
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.risk import fewest_cases
from demur.uncertainty.statement import percent

_USUAL_ERRORS = 1


def check(bundle: Bundle, data: str | os.PathLike[str]) -> Audit:
    """All that training on `data` with the bundle's own settings would find, the table's faulty rows included."""
    targets = bundle.trainable_targets
    try:
        cases, rows = load_labelled(data, targets), []
    except FaultyRows as error:
        cases, rows = error.cases, error.faults
    if bundle.wrapped:  # which is only calibrated, on any rows
        result = audit(cases, targets, None, 0)
        held_out = [replace(case, split="calibration") for case in result.cases if case.split != "test"]
        return replace(result, faults=[*map(Fault, rows), *result.faults, *too_few(held_out, targets, Promises())])
    config = resolve(bundle.trainable().read_config("train"), {"dataset_dir": str(data)}).config
    result = audit(cases, targets, config["split_shares"], config["seed"])
    promises = Promises.from_settings(config)
    return replace(result, faults=[*map(Fault, rows), *result.faults, *too_few(result.cases, targets, promises)])


def too_few(cases: Sequence[Case], targets: Sequence[Target], promises: Promises) -> Iterator[Fault]:
    """Promises that not even a perfect model could be certified for, with so few calibration patients."""
    for target in targets:
        for who, patients, needed, promise in _needs(cases, target, promises, errors=0):
            if patients < needed:
                yield Fault(
                    f"the calibration split has {patients} {who} for {target.name}, and even a perfect model needs "
                    f"{needed} for {promise}; add patients, raise its share in split_shares, or set cross_fit"
                )


def advice_before_fine_tuning(
    cases: Sequence[Case], targets: Sequence[Target], promises: Promises, parent: str, data: str
) -> str:
    """What to do instead, if the split leaves too few patients to certify a model that errs now and then; or ""."""
    for target in targets:
        for who, patients, needed, _ in _needs(cases, target, promises, errors=_USUAL_ERRORS):
            if patients < needed:
                return (
                    f"fine-tuning leaves {patients} {who} to set the thresholds for {target.name}, where about "
                    f"{needed} are needed, so it will probably end with nothing accepted. With this few labels, use "
                    f"them all for both jobs instead: demur calibrate {parent} --data {data} --out NEW --adapt"
                )
    return ""


def _needs(
    cases: Sequence[Case], target: Target, promises: Promises, errors: int
) -> Iterator[tuple[str, int, int, str]]:
    """For each promise: whom it counts, how many the calibration split has, how many it needs, and its name."""
    if not (known := [case for case in cases if target.name in case.labels]):
        return
    calibration = [case for case in known if case.split == "calibration"]
    patients = len({case.person for case in calibration})
    yield "patients", patients, math.ceil(1 / promises.alpha) - 1, f"sets at alpha {promises.alpha}"
    for_errors = fewest_cases(promises.max_error, promises.delta, errors)
    yield "patients", patients, for_errors, f"an error of {percent(promises.max_error)}"
    if target.ill_from is not None:
        ill = len({case.person for case in calibration if case.labels[target.name] >= target.ill_from})
        yield "ill patients", ill, fewest_cases(promises.max_missed, promises.delta, errors), "the bound on misses"

"""Audit a data set for a bundle, without loading its network."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from demur.bundle import Bundle
from demur.config import resolve
from demur.data.audit import Audit, Fault, audit
from demur.data.cases import Case
from demur.data.formats.label_table import FaultyRows
from demur.data.sources import load_labelled
from demur.files import read_json
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.risk import fewest_cases
from demur.uncertainty.statement import percent


def check(bundle: Bundle, data: str | os.PathLike[str]) -> Audit:
    """All that training on `data` with the bundle's own settings would find, the table's faulty rows included."""
    config = resolve(read_json(bundle.config("train")), overrides={"dataset_dir": str(data)}).config
    targets = bundle.trainable_targets
    try:
        cases, rows = load_labelled(data, targets), []
    except FaultyRows as error:
        cases, rows = error.cases, error.faults
    result = audit(cases, targets, config["split_shares"], config["seed"])
    promises = Promises.from_settings(config)
    return replace(result, faults=[*map(Fault, rows), *result.faults, *too_few(result.cases, targets, promises)])


def too_few(cases: Sequence[Case], targets: Sequence[Target], promises: Promises) -> Iterator[Fault]:
    """Promises that not even a perfect model could be certified for, with so few calibration patients."""
    for target in targets:
        known = [case for case in cases if target.name in case.labels]
        calibration = [case for case in known if case.split == "calibration"]
        needs = [
            ("patients", calibration, math.ceil(1 / promises.alpha) - 1, f"sets at alpha {promises.alpha}"),
            (
                "patients",
                calibration,
                fewest_cases(promises.max_error, promises.delta),
                f"an error of {percent(promises.max_error)}",
            ),
        ]
        if target.ill_from is not None:
            ill = [case for case in calibration if case.labels[target.name] >= target.ill_from]
            needs.append(
                ("ill patients", ill, fewest_cases(promises.max_missed, promises.delta), "the bound on misses")
            )
        for who, rows, needed, promise in needs:
            if known and (patients := len({case.person for case in rows})) < needed:
                yield Fault(
                    f"the calibration split has {patients} {who} for {target.name}, and even a perfect model needs "
                    f"{needed} for {promise}; add patients, or raise its share in split_shares"
                )

"""A network's raw outputs, kept on disk, so that calibrating or measuring again costs no pass of it."""

import hashlib
import json
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.cases import Case
from demur.inference import Reader
from demur.inference.predictor import Predictor, RawOutput, Refusal
from demur.inference.reader import Results
from demur.system.files import write_bytes

FOLDER = Path("runs/cache/outputs")
"""Delete it after changing code that the outputs depend on. Other weights or settings get a file of their own."""

Entry = RawOutput | Refusal


def run_once(predictor: Predictor, cases: Sequence[Case], description: str = "Reading") -> list[Entry]:
    """`Predictor.run`, for cases that each have a file of their own."""
    key = json.dumps(
        [predictor.weights_sha256, predictor.settings, [each.network.settings for each in predictor.measurers]]
    )
    path = FOLDER / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.pickle"
    kept: dict[Path, list[Entry]] = pickle.loads(path.read_bytes()) if path.is_file() else {}
    if missing := [case for case in cases if case.path not in kept]:
        for entry in predictor.run(missing, description):
            kept.setdefault(entry.case.path, []).append(entry)
        write_bytes(path, pickle.dumps(kept))
    return [_for_case(entry, case) for case in cases for entry in kept[case.path]]


def results_of(reader: Reader, cases: Sequence[Case]) -> Results:
    return reader.conclude(reader.answers_from(run_once(reader.predictor, cases)), cases)


def _for_case(entry: Entry, case: Case) -> Entry:
    """The table may have changed since. Only the first region of an image has its labels."""
    labels = case.labels if entry.case.labels else {}
    return replace(entry, case=replace(case, labels=labels, side=entry.case.side))

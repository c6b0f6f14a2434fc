"""How often a site's promises fail, by simulation:  python scripts/site/simulate_promises.py

Each scene has a known truth, and goes through the site's own functions. Beside each is the simpler rule that it avoids.
"""

import argparse
import tempfile
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from sqlalchemy import insert

from demur.evaluation.intervals import exact_interval
from demur.evaluation.monitoring import WINDOW, first_alarm, watches_of
from demur.report.names import markdown
from demur.site.audits import is_every_promise_shown
from demur.site.commissioning import blind_reads, look_sizes
from demur.site.ledger import FileLedger
from demur.site.schema import Change, Report, Study
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Plan, Promises, Sample, fit
from demur.uncertainty.calibration import HEALTHY, ILL, Calibration
from demur.uncertainty.monitor import is_shown_within
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.sample import UNGRADABLE

DISEASE = Target("disease")
Generator = np.random.Generator
Failures = tuple[list[bool], list[bool]]
"""For each run, whether it failed: under the site's rule, and under the simpler one."""


def calibrated(said: np.ndarray, labels: np.ndarray, look: int = 1) -> Calibration:
    """Of a model that only says yes or no, so that no threshold can lower its error."""
    sample = Sample([4.0 * np.eye(2)[said]], labels[:, None], np.arange(len(said)))
    return fit(sample, [DISEASE], Promises(), Plan(look=look))


def with_false_findings(share: np.ndarray | float, patients: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    said = rng.integers(2, size=patients)
    return said, said * (rng.random(patients) >= share)


def audits(said: np.ndarray, labels: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"target": DISEASE.name, "status": "accepted", "prediction": said, "label": labels})


def looks(runs: int, rng: Generator, step: int = 100) -> Failures:
    """10.8% of a model's findings are false, and it is put into service. Simpler: try again every 100 reads."""

    def passes(said: np.ndarray, labels: np.ndarray, tests: Iterable[tuple[int, int]]) -> bool:
        return any(calibrated(said[:size], labels[:size], look).targets[0].certifies(ILL) for look, size in tests)

    drawn = [with_false_findings(0.108, 1200, rng) for _ in range(runs)]
    fixed = [passes(*each, enumerate(islice(look_sizes(300), 3), start=1)) for each in drawn]
    return fixed, [passes(*each, ((0, size) for size in range(300, 1201, step))) for each in drawn]


def sides(runs: int, rng: Generator) -> Failures:
    """Half of the accepted findings are false, and 1,000 audits raise no alarm. Simpler: one sum over all answers."""
    failures: Failures = [], []
    for _ in range(runs):
        said = (rng.random(1000) < 0.1).astype(int)
        watches = watches_of(audits(said, said * (rng.random(1000) < 0.5)), [DISEASE], Promises())
        failures[0].append(first_alarm(watches) is None)
        failures[1].append(first_alarm(watches[:1]) is None)
    return failures


def new_device(runs: int, rng: Generator) -> Failures:
    """A new device misses every ill patient, who are 3%, and is let in. Simpler: test the error of all its answers."""
    calibration = calibrated(*with_false_findings(0, 400, rng))
    failures: Failures = [], []
    for _ in range(runs):
        ill = (rng.random(500) < 0.03).astype(int)
        watches = watches_of(audits(0 * ill, ill), [DISEASE], Promises())
        failures[0].append(is_every_promise_shown(watches, calibration))
        failures[1].append(is_shown_within(0.1, ill, 0.1))
    return failures


def ungradable(runs: int, rng: Generator) -> Failures:
    """Readers cannot judge a fifth of the studies that it clears, and that is certified. Simpler: leave those out."""
    failures: Failures = [], []
    for _ in range(runs):
        said = rng.integers(2, size=300)
        is_poor = (said == 0) & (rng.random(300) < 0.2)
        for own, label in zip(failures, (UNGRADABLE, UNKNOWN), strict=True):
            own.append(calibrated(said, np.where(is_poor, label, said)).targets[0].certifies(HEALTHY))
    return failures


def shares(runs: int, rng: Generator) -> Failures:
    """11.6% of the findings are false, but 2% on a device with ten times the audits. Simpler: use all reads."""
    is_new, draws = rng.random(6000) < 0.2, rng.random(6000)
    chances = np.where(is_new, 1, 0.1)
    chosen = _blind_reads_among(draws, chances)[:300], np.flatnonzero(draws < chances)[:300]
    failures: Failures = [], []
    for _ in range(runs):
        said, labels = with_false_findings(np.where(is_new, 0.02, 0.14), len(draws), rng)
        for own, rows in zip(failures, chosen, strict=True):
            own.append(calibrated(said[rows], labels[rows]).targets[0].certifies(ILL))
    return failures


def _blind_reads_among(draws: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """The places of the studies that commissioning takes, in a ledger where every study that was drawn was read."""

    def rows(table: type, **columns: Iterable) -> list[dict]:
        required = [each for each in table.__table__.c if not (each.nullable or each.default or each.server_default)]
        blank = {each.name: {} if each.name == "details" else each.type.python_type() for each in required}
        return [blank | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    numbers, drawn = range(1, len(draws) + 1), (draws < chances).tolist()
    reports = {"id": numbers, "study_id": numbers, "change_id": [1] * len(draws), "audit_chance": chances.tolist()}
    with tempfile.TemporaryDirectory() as folder, closing(FileLedger(Path(folder, "ledger"))) as ledger:
        ledger.create()
        with ledger.writing() as session:
            session.execute(insert(Change), rows(Change, id=[1]))
            session.execute(insert(Study), rows(Study, id=numbers, uid=map(str, numbers), draw=draws.tolist()))
            session.execute(insert(Report), rows(Report, **reports, drawn=drawn, audited=drawn))
            return np.array(blind_reads(session, session.get_one(Change, 1)).reports) - 1


def minority(runs: int, rng: Generator) -> Failures:
    """A device that took a fifth of the reads, and has not changed, is void. Simpler: compare it with all the reads."""

    def features(is_minor: np.ndarray) -> np.ndarray:
        return rng.normal(size=(len(is_minor), 16)) * np.where(is_minor, 1.15, 1)[:, None]

    failures: Failures = [], []
    for _ in range(runs):
        is_minor = rng.random(300) < 0.2
        detector = OodDetector.fit(features(is_minor), features(is_minor), np.where(is_minor, "minor", "major"))
        window = detector.model.distance(features(np.full(WINDOW, True)))
        failures[0].append(detector.is_shifted(window, ["minor"]))
        failures[1].append(replace(detector, by_device={}).is_shifted(window, ["minor"]))
    return failures


SCENES = (looks, sides, new_device, ungradable, shares, minority)


def rate(failed: list[bool]) -> str:
    found = exact_interval(np.mean(failed), len(failed))
    return f"{found.value:.1%} ({found.low:.1%} to {found.high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs, rows = parser.parse_args().runs, []
    for scene in SCENES:
        failure, simpler = str(scene.__doc__).split(" Simpler: ")
        own, other = scene(runs, np.random.default_rng(0))
        rows.append([failure.rstrip("."), rate(own), simpler.rstrip("."), rate(other)])
    print(markdown(["the failure", "its share of runs", "the simpler rule", "its share under that"], rows))


if __name__ == "__main__":
    main()

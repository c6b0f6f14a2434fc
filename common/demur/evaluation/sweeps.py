"""What other limits or policies would have given, with the patient as the unit."""

from dataclasses import dataclass

import numpy as np

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.shares import Share, patient_weights, share
from demur.evaluation.verdicts import judge_error
from demur.uncertainty.acceptance import accepted_by
from demur.uncertainty.calibration import SWEPT_COVERAGES, TargetCalibration
from demur.uncertainty.conformal import class_scores


@dataclass(frozen=True)
class Policy:
    """What a rule for accepting answers gave. `risk` is the error rate that it aimed for, if it had one."""

    name: str
    risk: float | None
    accepted: Share
    error: Share
    ppv: Share
    npv: Share

    @property
    def verdict(self) -> str:
        """Of the error among all that it accepts; empty if it had no aim, or accepted nothing."""
        return judge_error(self.error, self.risk).verdict if self.risk is not None and self.error.cases else ""


def risk_sweep(labelled: LabelledRows, fitted: TargetCalibration | None) -> list[Policy]:
    """Each threshold was set on the calibration rows; this is what it gives on these."""
    familiar = labelled.column("familiar")
    eligible = np.full(len(labelled), True) if familiar is None else familiar == 1
    policies: list[tuple[str, float | None, np.ndarray]] = [
        (name, point.risk, eligible & accepted_by(rules, labelled.prediction, labelled.uncertainty))
        for point in (fitted.risk_sweep if fitted else [])
        for name, rules in (("certified", point.certified), ("plain threshold", point.plain))
    ]
    everyone, weights = np.full(len(labelled), True), patient_weights(labelled.patients)
    policies.append(("accept everything", None, everyone))
    if labelled.sets is not None:
        policies.append(("accept one-class sets", None, labelled.sets.sum(1) == 1))

    def policy(name: str, risk: float | None, accepted: np.ndarray) -> Policy:
        judged = accepted & (labelled.target.ill_from is not None)
        pairs = [(accepted, everyone), (labelled.wrong, accepted)]
        pairs += [(labelled.ill, judged & labelled.called_ill), (~labelled.ill, judged & ~labelled.called_ill)]
        return Policy(name, risk, *(share(hits, among, labelled.patients, weights) for hits, among in pairs))

    return [policy(*each) for each in policies]


def coverage_sweep(labelled: LabelledRows, fitted: TargetCalibration | None) -> dict[str, dict[float, Share]]:
    """Observed coverage by nominal: of the likeliest classes that add up to it ("raw"), and of conformal sets."""
    rows, probabilities = np.arange(len(labelled)), labelled.probabilities
    ahead = (probabilities * (probabilities > probabilities[rows, labelled.labels, None])).sum(1)
    covered = {"raw": {level: ahead < level for level in SWEPT_COVERAGES}}
    if fitted and fitted.coverage_sweep:
        scores = class_scores(probabilities, labelled.prediction, labelled.target.graded)[rows, labelled.labels]
        covered["conformal"] = {
            p.coverage: scores <= np.take(p.thresholds, labelled.labels) for p in fitted.coverage_sweep
        }
    weights = patient_weights(labelled.patients)
    return {
        name: {level: share(hits, rows >= 0, labelled.patients, weights) for level, hits in levels.items()}
        for name, levels in covered.items()
    }

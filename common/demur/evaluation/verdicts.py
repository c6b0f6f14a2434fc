"""Whether each promise held, and what other targets or policies would have given."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from demur.evaluation.bootstrap import Estimate, share
from demur.evaluation.labelled import LabelledRows
from demur.uncertainty.calibration import SWEPT_COVERAGES, TargetCalibration, accepted_by
from demur.uncertainty.conformal import class_scores
from demur.uncertainty.statement import percent


@dataclass(frozen=True)
class Verdict:
    """A promise is broken when the whole 95% interval of the observed rate lies on the wrong side of it."""

    promise: str
    observed: Estimate
    limit: float
    at_least: bool = False

    @property
    def outcome(self) -> str:
        if np.isnan(self.observed.value):
            return "not tested"
        broken = self.observed.high < self.limit if self.at_least else self.observed.low > self.limit
        return "broken" if broken else "held"


@dataclass(frozen=True)
class Policy:
    """What a rule for accepting answers gave. `risk` is the error rate that it aimed for, if it had one."""

    name: str
    risk: float | None
    accepted: Estimate
    error: Estimate
    ppv: Estimate
    npv: Estimate

    @property
    def outcome(self) -> str:
        if self.risk is None:
            return ""
        outcome = Verdict(self.name, self.error, self.risk).outcome
        return outcome if outcome != "held" else "met" if self.error.value <= self.risk else "missed"


def verdicts(labelled: LabelledRows, metrics: Mapping[str, Estimate]) -> list[Verdict]:
    target, promises = labelled.target, labelled.promises
    coverage, error = 1 - promises.alpha, percent(promises.max_error)
    sets = f"At least {percent(coverage)} of sets hold the true answer"
    wanted = {"set_coverage": (sets, coverage)}
    if promises.per_class and not target.graded:
        names = target.names or range(target.classes)
        wanted = {f"set_coverage_{k}": (f"{sets} when it is {name}", coverage) for k, name in enumerate(names)}
    if target.binary:
        wanted |= {
            "accepted_healthy_error": (f'At most {error} of accepted "healthy" answers are wrong', promises.max_error),
            "accepted_ill_error": (f'At most {error} of accepted "ill" answers are wrong', promises.max_error),
            "missed_share": (
                f"At most {percent(promises.max_missed)} of the ill are accepted as healthy",
                promises.max_missed,
            ),
        }
    else:
        promise = f"At most {error} of accepted answers are {promises.wrong_means(target)}"
        wanted["accepted_error"] = (promise, promises.max_error)
    return [
        Verdict(text, metrics[name], limit, at_least=name.startswith("set"))
        for name, (text, limit) in wanted.items()
        if name in metrics
    ]


def risk_sweep(labelled: LabelledRows, fitted: TargetCalibration | None) -> list[Policy]:
    """Each threshold was set on the calibration rows; this is what it gives on these."""
    familiar = labelled.column("familiar")
    eligible = np.full(len(labelled), True) if familiar is None else familiar == 1
    rules: list[tuple[str, float | None, np.ndarray]] = [
        (name, point.risk, eligible & accepted_by(gates, labelled.prediction, labelled.uncertainty))
        for point in (fitted.risk_sweep if fitted else [])
        for name, gates in (("certified", point.certified), ("plain threshold", point.plain))
    ]
    everyone = np.full(len(labelled), True)
    rules.append(("accept everything", None, everyone))
    if labelled.sets is not None:
        rules.append(("accept one-class sets", None, labelled.sets.sum(1) == 1))

    def policy(name: str, risk: float | None, accepted: np.ndarray) -> Policy:
        judged = accepted & (labelled.target.ill_from is not None)
        pairs = [(accepted, everyone), (labelled.wrong, accepted)]
        pairs += [(labelled.ill, judged & labelled.called_ill), (~labelled.ill, judged & ~labelled.called_ill)]
        return Policy(name, risk, *(share(hits, among, labelled.patients) for hits, among in pairs))

    return [policy(*rule) for rule in rules]


def coverage_sweep(labelled: LabelledRows, fitted: TargetCalibration | None) -> dict[str, dict[float, Estimate]]:
    """Observed coverage by nominal: of the likeliest classes that add up to it ("raw"), and of conformal sets."""
    rows, probabilities = np.arange(len(labelled)), labelled.probabilities
    ahead = (probabilities * (probabilities > probabilities[rows, labelled.labels, None])).sum(1)
    covered = {"raw": {level: ahead < level for level in SWEPT_COVERAGES}}
    if fitted and fitted.coverage_sweep:
        scores = class_scores(probabilities, labelled.prediction, labelled.target.graded)[rows, labelled.labels]
        covered["conformal"] = {
            p.coverage: scores <= np.take(p.thresholds, labelled.labels) for p in fitted.coverage_sweep
        }
    return {
        name: {level: share(hits, rows >= 0, labelled.patients) for level, hits in levels.items()}
        for name, levels in covered.items()
    }

"""What referring is worth: whether uncertainty finds the errors, what other limits would give, and what it costs."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from demur.data.formats.further_columns import as_numbers
from demur.evaluation.intervals import Estimate, Share, bootstrap, patient_weights, share
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import Ranking
from demur.evaluation.verdicts import judge_error
from demur.system.errors import DemurError
from demur.uncertainty.calibration import SWEPT_COVERAGES, TargetCalibration, accepted_by
from demur.uncertainty.predictions import class_scores
from demur.uncertainty.risk import RiskCoverage, area_under
from demur.uncertainty.sample import one_per_patient


@dataclass(frozen=True)
class ScoreQuality:
    """A score's AURC, its paired difference from that of the maximum probability, and a test of right against wrong."""

    aurc: Estimate
    against_msp: Estimate
    p_value: float


def compare_scores(labelled: LabelledRows, wrong: np.ndarray) -> dict[str, ScoreQuality]:
    curves = {name: RiskCoverage(score, wrong) for name, score in labelled.scores.items()}

    def statistic(weights: np.ndarray) -> dict[str, float]:
        areas = {name: area_under(*curve(weights)) for name, curve in curves.items()}
        return areas | {f"{name} - msp": area - areas["msp"] for name, area in areas.items()}

    estimates = bootstrap(statistic, labelled.patients)
    rows = one_per_patient(labelled.patients)

    def p_value(score: np.ndarray) -> float:
        groups = score[rows][wrong[rows]], score[rows][~wrong[rows]]
        return float(stats.mannwhitneyu(*groups).pvalue) if min(map(len, groups)) else np.nan

    return {
        name: ScoreQuality(estimates[name], estimates[f"{name} - msp"], p_value(score))
        for name, score in labelled.scores.items()
    }


def by_rater_agreement(labelled: LabelledRows) -> tuple[np.ndarray, np.ndarray, float] | None:
    """Uncertainty where raters agree, where they do not, and Welch's t-test, on one image for each patient."""
    columns = [
        as_numbers(labelled.rows[name]) for name in labelled.rows if name.startswith(f"{labelled.target.name}_rater")
    ]
    ratings = [column for column in columns if column is not None]
    if len(ratings) < 2:
        return None
    table = np.stack(ratings, 1).astype(float)
    rows = np.flatnonzero(np.isfinite(table).sum(1) >= 2)
    rows = rows[one_per_patient(labelled.patients[rows])]
    differ = np.nanmax(table[rows], 1) > np.nanmin(table[rows], 1)
    agreed, disputed = labelled.uncertainty[rows][~differ], labelled.uncertainty[rows][differ]
    if min(len(agreed), len(disputed)) < 2:
        return None
    return agreed, disputed, float(stats.ttest_ind(agreed, disputed, equal_var=False).pvalue)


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


@dataclass(frozen=True)
class Costs:
    """In any one unit: running the model on an image, a person's reading of it, a false alarm, and a missed case."""

    model: float = 1
    review: float = 30
    false_alarm: float = 200
    miss: float = 1000

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 0:
            raise DemurError(f"costs cannot be negative, but are {vars(self)}")


def decision_curve(ranking: Ranking, weights: np.ndarray, thresholds: np.ndarray) -> dict[str, np.ndarray]:
    """Net benefit, ``(TP - FP t / (1 - t)) / n`` (Vickers and Elkin, 2006), and the shares flagged and rightly so."""
    true, false = (counts / weights.sum() for counts in ranking.flagged(weights))
    at = np.searchsorted(-ranking.thresholds, -thresholds, side="right")
    odds = thresholds / (1 - thresholds)
    return {
        "net_benefit": true[at] - false[at] * odds,
        "treat_all": true[-1] - false[-1] * odds,
        "flagged": true[at] + false[at],
        "flagged_ill": true[at],
    }


def cost_curve(labelled: LabelledRows, costs: Costs) -> tuple[np.ndarray, np.ndarray]:
    """Referral rates from 0 to 1, the most uncertain first, and the cost per patient if a reader is always right."""
    levels = np.unique(-labelled.uncertainty, return_inverse=True)[1]
    harm = costs.miss * (labelled.ill & ~labelled.called_ill) + costs.false_alarm * (
        ~labelled.ill & labelled.called_ill
    )
    referred, averted = (np.cumsum(np.append(0, np.bincount(levels, values))) for values in (None, harm))
    total = costs.model * len(labelled) + costs.review * referred + harm.sum() - averted
    return referred / len(labelled), total / (labelled.patients.max() + 1)

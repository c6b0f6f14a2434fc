"""Do the scores of uncertainty know where the errors are?"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from demur.data.subgroups import as_numbers
from demur.evaluation.bootstrap import Estimate, bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.uncertainty.risk_coverage import RiskCoverage, area_under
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

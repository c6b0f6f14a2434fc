"""What using the model is worth to a clinic."""

from dataclasses import dataclass

import numpy as np

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.ranking import Ranking
from demur.system.errors import DemurError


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

"""A study's own threshold for "nothing to find", on one score that joins its images and targets.

Requiring every answer to be accepted by itself would multiply their caution, and clear almost nobody.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.targets import UNKNOWN, Target
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Bound, Cases, Shortfall, certify, fewest_cases, plan
from demur.uncertainty.sample import one_per_patient


@dataclass(frozen=True)
class ClearRule:
    """Clears studies whose `study_score` is at most `threshold`, and none if that is None.

    Args:
        covers: the targets that "clear" speaks of. Others had too few ill patients, or are not meant to count.
        usual_regions: the median number of regions, such as eyes, in a calibration study.
        patients: how many set the threshold.
        cleared_share: of their healthy studies, an estimate of the work saved.
    """

    covers: list[str]
    usual_regions: int = 1
    threshold: float | None = None
    shortfall: Shortfall | None = None
    patients: int = 0
    cleared_share: float = 0.0


@dataclass(frozen=True)
class StudyRows:
    """N regions with T targets, all of which have a disease line.

    Args:
        p_ill, labels: (N, T).
        blocked: (N,), true for a region that keeps its study from being clear: it has a finding, or a doubt.
        studies, groups: (N,).
    """

    p_ill: np.ndarray
    labels: np.ndarray
    blocked: np.ndarray
    studies: np.ndarray
    groups: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "StudyRows":
        return StudyRows(*(values[rows] for values in vars(self).values()))


@dataclass(frozen=True)
class _Studies:
    """One entry for each study whose truth is known."""

    score: np.ndarray
    blocked: np.ndarray
    ill: np.ndarray
    groups: np.ndarray

    def cases(self, bad: np.ndarray) -> Cases:
        return Cases(np.where(self.blocked, np.inf, self.score), bad)


def study_score(p_ill: np.ndarray, usual_regions: int) -> float:
    """``1 - prod(1 - p)`` over a study's probabilities of disease (regions, targets).

    A study with fewer regions than usual is scored as if the missing ones were like those that it has. Otherwise one
    eye would be cleared more easily than two.

    >>> round(study_score(np.array([[0.1], [0.2]]), 2), 2), round(study_score(np.array([[0.1]]), 2), 2)
    (0.28, 0.19)
    """
    return float(1 - np.prod(1 - p_ill.clip(0, 1)) ** max(usual_regions / len(p_ill), 1))


def fit_clear_rule(
    targets: Sequence[Target],
    tuning: StudyRows,
    calibration: StudyRows,
    promises: Promises,
    seed: int,
    images: int,
    trust_in_labels: float,
) -> ClearRule:
    """At most `max_error` of the cleared studies are ill, and at most `max_missed` of the ill studies are cleared.

    The last two arguments are as for `plan` and `certify_rule`.
    """
    covered = _covered(targets, calibration, promises)
    sizes = np.unique(calibration.studies, return_counts=True)[1]
    names = [target.name for target, kept in zip(targets, covered, strict=True) if kept]
    rule = ClearRule(names, int(np.median(sizes)) if len(sizes) else 1)
    planned, tested = (_known_studies(rows, targets, covered, rule.usual_regions) for rows in (tuning, calibration))
    if not len(tested.ill):
        return rule

    patients = one_per_patient(tested.groups, seed)
    ill_patients = np.flatnonzero(tested.ill)[one_per_patient(tested.groups[tested.ill], seed)]

    def bounds(layout: Cases) -> list[Bound]:
        cases = tested.cases(tested.ill)
        missed = Bound(promises.max_missed, layout, cases[ill_patients], of_accepted=False)
        return [Bound(promises.max_error, layout, cases[patients]), missed]

    expected_ill = trust_in_labels * planned.ill + (1 - trust_in_labels) * planned.score
    threshold = certify(bounds(planned.cases(expected_ill)), promises.delta)
    rule = replace(rule, threshold=threshold, patients=len(patients))
    healthy = patients[~tested.ill[patients]]
    if threshold is None:
        evidence, true = -tested.score[patients], ~tested.ill[patients]
        smoothed = bounds(tested.cases(tested.score))
        return replace(rule, shortfall=plan(smoothed, promises.delta, evidence, true, len(healthy), images))
    return replace(rule, cleared_share=float(np.mean(tested.cases(tested.ill).score[healthy] <= threshold)))


def _covered(targets: Sequence[Target], rows: StudyRows, promises: Promises) -> np.ndarray:
    """A mask (T,) of the targets with enough ill patients to be spoken of; if none has, of all that are labelled."""
    wanted = np.array([target.in_clear for target in targets]) & (rows.labels != UNKNOWN).any(0)
    ill = rows.labels >= [target.ill_from for target in targets]
    ill_patients = np.array([len(np.unique(rows.groups[column])) for column in ill.T])
    enough = wanted & (ill_patients >= fewest_cases(promises.max_missed, promises.delta))
    return enough if enough.any() else wanted


def _known_studies(rows: StudyRows, targets: Sequence[Target], covered: np.ndarray, usual_regions: int) -> _Studies:
    """The studies that were examined for every covered target. One that lacks a label counts only if it is ill."""
    scored = [target.in_clear for target in targets]
    known, ill = rows.labels[:, covered] != UNKNOWN, (rows.labels >= [t.ill_from for t in targets])[:, covered]
    order = np.argsort(rows.studies, kind="stable")
    starts = np.unique(rows.studies[order], return_index=True)[1]
    examined = [own for own in np.split(order, starts[1:]) if known[own].size and known[own].any(0).all()]
    usable = [own for own in examined if known[own].all() or ill[own].any()]
    return _Studies(
        score=np.array([study_score(rows.p_ill[own][:, scored], usual_regions) for own in usable]),
        blocked=np.array([rows.blocked[own].any() for own in usable], bool),
        ill=np.array([ill[own].any() for own in usable], bool),
        groups=np.array([rows.groups[own[0]] for own in usable]),
    )

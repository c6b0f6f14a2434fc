"""A study's own threshold for "nothing to find", on one score that joins its images and targets.

Requiring every answer to be accepted by itself would multiply their caution, and clear almost nobody.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.targets import UNKNOWN, Target
from demur.uncertainty.calibration import ClearRule, study_score
from demur.uncertainty.predictions import LogitScaling
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Bound, Cases, certify, fewest_cases, plan
from demur.uncertainty.sample import UNGRADABLE, one_per_patient


@dataclass(frozen=True)
class StudyRows:
    """N regions with T targets, all of which have a disease line.

    Args:
        p_ill, labels: (N, T).
        blocked: (N,), true for a region that keeps its study from being clear: it has a finding, or a doubt.
        studies, groups, sites: (N,).
        alone: (N,), for a region that would be its study's one question: 1 if that answer is accepted, and 0 if not.
            NaN where there are several targets to clear.
    """

    p_ill: np.ndarray
    labels: np.ndarray
    blocked: np.ndarray
    studies: np.ndarray
    groups: np.ndarray
    sites: np.ndarray
    alone: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "StudyRows":
        return StudyRows(*(values[rows] for values in vars(self).values()))


@dataclass(frozen=True)
class _Studies:
    """One entry for each study whose truth is known. `alone` is NaN but for a study of one question."""

    score: np.ndarray
    blocked: np.ndarray
    alone: np.ndarray
    ill: np.ndarray
    ungradable: np.ndarray
    groups: np.ndarray
    sites: np.ndarray

    def p_ill(self) -> np.ndarray:
        """The score as a probability. It is far too high by itself, since a patient's eyes are often ill together."""
        logits = np.log(np.stack([1 - self.score, self.score], 1).clip(1e-9))
        return LogitScaling.fit(logits, self.ill.astype(int), 2)(logits)[:, 1] if len(logits) else self.score

    def by_score(self) -> np.ndarray:
        """The least threshold that would clear each."""
        return np.where(self.blocked, np.inf, self.score)

    def as_decided(self) -> np.ndarray:
        """The same, but a study of one question takes the decision on its answer, whatever the threshold."""
        return np.select([self.blocked | (self.alone == 0), self.alone == 1], [np.inf, 0.0], self.score)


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

    # The threshold must hold by the score, since later studies may have more regions than these. Where some of these
    # are decided by their one answer and others by the score, the promise must hold for that mixture too.
    is_alone = np.isfinite(tested.alone)
    ways = [_Studies.by_score, *([_Studies.as_decided] if is_alone.any() and not is_alone.all() else [])]

    def bounds(layout: _Studies, expected_ill: np.ndarray) -> list[Bound]:
        found = []
        for way in ways:
            expected = Cases(way(layout), expected_ill, layout.sites)
            missed = Cases(way(tested), tested.ill, tested.sites)
            wrong = replace(missed, bad=tested.ill | tested.ungradable)
            found.append(Bound(promises.max_error, expected, wrong[patients]))
            found.append(Bound(promises.max_missed, expected, missed[ill_patients], of_accepted=False))
        return found

    expected_ill = trust_in_labels * planned.ill + (1 - trust_in_labels) * planned.p_ill()
    threshold = certify(bounds(planned, expected_ill), promises.delta)
    rule = replace(rule, threshold=threshold, patients=len(patients))
    healthy = patients[~tested.ill[patients]]
    if threshold is None:
        evidence, true = -tested.score[patients], ~tested.ill[patients]
        smoothed = bounds(tested, tested.p_ill())
        return replace(rule, shortfall=plan(smoothed, promises.delta, evidence, true, len(healthy), images))
    return replace(rule, cleared_share=float(np.mean(tested.as_decided()[healthy] <= threshold)))


def _covered(targets: Sequence[Target], rows: StudyRows, promises: Promises) -> np.ndarray:
    """A mask (T,) of the targets with enough ill patients to be spoken of; if none has, of all that are labelled."""
    wanted = np.array([target.in_clear for target in targets]) & (rows.labels >= 0).any(0)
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
        alone=np.array([rows.alone[own[0]] if len(own) == 1 else np.nan for own in usable]),
        ill=np.array([ill[own].any() for own in usable], bool),
        ungradable=np.array([(rows.labels[own][:, covered] == UNGRADABLE).any() for own in usable], bool),
        groups=np.array([rows.groups[own[0]] for own in usable]),
        sites=np.array([rows.sites[own[0]] for own in usable]),
    )

"""Every number of `metrics.json`, with its interval. NaN stands for undefined.

A confusion matrix is (K, K), and its rows are the true classes.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from demur.evaluation.intervals import TAIL, Estimate, Share, Statistic, bootstrap, share
from demur.evaluation.labelled import LabelledRows, Triage, patient_rates
from demur.uncertainty.risk import RiskCoverage, area_under, risk_at


def ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator > 0 else float("nan")


def quadratic_kappa(confusion: np.ndarray) -> float:
    """``1 - sum(w O) / sum(w E)`` with ``w = (i - j)^2``, and E the counts expected by chance (Cohen, 1968)."""
    grades = np.arange(len(confusion))
    return _kappa(confusion, (grades[:, None] - grades) ** 2)


def kappa(confusion: np.ndarray) -> float:
    return _kappa(confusion, 1 - np.eye(len(confusion)))


def macro_f1(confusion: np.ndarray) -> float:
    """The mean F1 of the classes that occur, as truth or as prediction."""
    sizes = confusion.sum(0) + confusion.sum(1)
    return ratio((2 * np.diag(confusion)[sizes > 0] / sizes[sizes > 0]).sum(), (sizes > 0).sum())


def macro_recall(confusion: np.ndarray) -> float:
    """The mean recall of the classes that truly occur."""
    sizes = confusion.sum(1)
    return ratio((np.diag(confusion)[sizes > 0] / sizes[sizes > 0]).sum(), (sizes > 0).sum())


def _kappa(confusion: np.ndarray, weights: np.ndarray) -> float:
    by_chance = np.outer(confusion.sum(1), confusion.sum(0))
    return 1 - ratio((weights * confusion).sum() * confusion.sum(), (weights * by_chance).sum())


CALIBRATION_BINS = 15
_NEWTON_STEPS = 20


class Ranking:
    """ROC and precision-recall, for any weights of the rows. Equal scores form one step."""

    def __init__(self, score: np.ndarray, ill: np.ndarray) -> None:
        thresholds, self.levels = np.unique(-score, return_inverse=True)
        self.thresholds = -thresholds
        self.ill = ill

    def flagged(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ill and the healthy whose score is at least each threshold, from none at all to everyone."""
        ill, healthy = (np.bincount(self.levels, weights * group) for group in (self.ill, ~self.ill))
        return np.cumsum(np.append(0, ill)), np.cumsum(np.append(0, healthy))

    def areas(self, weights: np.ndarray) -> dict[str, float]:
        """AUROC by trapezoids, and AUPRC as average precision."""
        true, false = self.flagged(weights)
        precision = true[1:] / np.maximum(true[1:] + false[1:], 1e-12)
        return {
            "auroc": ratio(float(np.trapezoid(true, false)), true[-1] * false[-1]),
            "auprc": ratio(np.diff(true) @ precision, true[-1]),
        }

    def curves(self, weights: np.ndarray, grid: np.ndarray) -> dict[str, np.ndarray]:
        """Sensitivity at each false-positive rate of `grid`, and precision at each recall."""
        true, false = self.flagged(weights)
        if not (true[-1] and false[-1]):
            return dict.fromkeys(("roc", "precision"), np.full(len(grid), np.nan))
        reached = np.searchsorted(true, np.maximum(grid * true[-1], 1e-9))
        return {
            "roc": np.interp(grid, false / false[-1], true / true[-1]),
            "precision": true[reached] / (true + false)[reached],
        }


class Reliability:
    """Stated against observed frequency, in 15 bins of equal width."""

    def __init__(self, stated: np.ndarray, happened: np.ndarray) -> None:
        self.bins = np.minimum((stated * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        self.stated = stated
        self.happened = happened

    def totals(self, weights: np.ndarray) -> list[np.ndarray]:
        """For each bin: its cases, their summed probability, and how many happened."""
        return [
            np.bincount(self.bins, weights * values, CALIBRATION_BINS) for values in (1, self.stated, self.happened)
        ]

    def ece(self, weights: np.ndarray) -> float:
        """``sum over bins of (n_b / n) |observed_b - stated_b|`` (Naeini and others, 2015)."""
        cases, stated, happened = self.totals(weights)
        return ratio(np.abs(happened - stated).sum(), cases.sum())


def all_metrics(labelled: LabelledRows) -> dict[str, Estimate]:
    parts = [make(labelled) for make in (quality_statistic, calibration_statistic, selection_statistic)]

    def statistic(weights: np.ndarray) -> dict[str, float]:
        return {name: value for part in parts for name, value in part(weights).items()}

    return bootstrap(statistic, labelled.patients) | rates(labelled)


def calibration_statistic(labelled: LabelledRows) -> Statistic:
    """The slope of a logistic regression of disease on the logit of its probability, and the intercept at slope 1.

    True probabilities give 1 and 0. Both are undefined where the ill and the healthy do not overlap.
    """
    if labelled.target.ill_from is None or not labelled.ranked:
        return lambda _: {}
    logits = special.logit(labelled.p_ill.clip(1e-7, 1 - 1e-7))
    line = np.stack([np.ones(len(logits)), logits], 1)

    def fitted(weights: np.ndarray, start: np.ndarray) -> np.ndarray:
        intercept = _logistic_fit(line[:, :1], logits, labelled.ill, weights, start[:1])
        return np.append(intercept, _logistic_fit(line, 0, labelled.ill, weights, start[1:]))

    whole = np.nan_to_num(fitted(np.ones(len(logits)), np.zeros(3)))  # from which a resample needs few steps
    return lambda weights: dict(
        zip(("calibration_intercept", "calibration_slope"), fitted(weights, whole)[::2], strict=True)
    )


def _logistic_fit(
    inputs: np.ndarray, offset: np.ndarray | float, happened: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients of (N, k) by Newton's method, with steps of at most 1; NaN if they do not settle."""
    coefficients = start
    for _ in range(_NEWTON_STEPS):
        p = special.expit(inputs @ coefficients + offset)
        curvature = (inputs.T * (weights * p * (1 - p))) @ inputs
        if not np.linalg.det(curvature) > 1e-12:
            break
        step = np.linalg.solve(curvature, (weights * (happened - p)) @ inputs)
        coefficients = coefficients + step / max(1, largest := np.abs(step).max())
        if largest < 1e-3:  # the error is then about the square of that
            return coefficients
    return np.full(len(start), np.nan)


def likelihood_ratio(among_ill: Share, among_healthy: Share) -> Estimate:
    """The ratio of an answer's share among the ill to that among the healthy, with the usual interval of its log.

    The variance, ``sum of (1 - p) / (p n)``, is taken at each share's effective size.
    """
    value = ratio(among_ill.value, among_healthy.value)
    if not value > 0:
        return Estimate(value, value, ratio(among_ill.high, among_healthy.low) if value == 0 else value)
    variance = sum((1 - each.value) / (each.value * each.effective_size) for each in (among_ill, among_healthy))
    factor = np.exp(special.ndtri(1 - TAIL) * np.sqrt(variance))
    return Estimate(value, value / factor, value * factor)


def confusion_matrix(labelled: LabelledRows, weights: np.ndarray | None = None) -> np.ndarray:
    k = labelled.target.classes
    return np.bincount(labelled.labels * k + labelled.prediction, weights, k * k).reshape(k, k)


def reliability(labelled: LabelledRows) -> Reliability:
    """Of the probability of disease; for unordered classes, of the predicted class's."""
    if labelled.target.ill_from is not None:
        return Reliability(labelled.p_ill, labelled.ill)
    confidence = labelled.probabilities[np.arange(len(labelled)), labelled.prediction]
    return Reliability(confidence, labelled.prediction == labelled.labels)


def quality_statistic(labelled: LabelledRows) -> Statistic:
    """How good the predictions and probabilities are, referred rows included."""
    target, probabilities = labelled.target, labelled.probabilities
    truth = np.eye(target.classes)[labelled.labels]
    losses = {
        "nll": -np.log((probabilities * truth).sum(1).clip(np.finfo(float).eps)),
        "brier": ((probabilities - truth) ** 2).sum(1) / (2 if target.binary else 1),
    }
    if target.graded:
        severity = labelled.column("severity")
        severity = probabilities @ np.arange(target.classes) if severity is None else severity
        losses["mse"] = (severity - labelled.labels) ** 2
    calibration, ranked = reliability(labelled), labelled.ranked
    ranking = Ranking(labelled.p_ill, labelled.ill) if target.ill_from is not None and ranked else None

    def statistic(weights: np.ndarray) -> dict[str, float]:
        confusion = confusion_matrix(labelled, weights)
        return {
            "accuracy": ratio(np.trace(confusion), confusion.sum()),
            **({"qwk": quadratic_kappa(confusion)} if target.graded else {}),
            "kappa": kappa(confusion),
            **({"f1": ratio(2 * confusion[1, 1], confusion[1].sum() + confusion[:, 1].sum())} if target.binary else {}),
            "macro_f1": macro_f1(confusion),
            "macro_recall": macro_recall(confusion),
            **(ranking.areas(weights) if ranking else {}),
            **({"ece": calibration.ece(weights)} if ranked else {}),
            **{name: ratio(weights @ loss, weights.sum()) for name, loss in losses.items() if ranked},
        }

    return statistic


def selection_statistic(labelled: LabelledRows) -> Statistic:
    """How well the referral score puts the errors last, and how large the sets are."""
    if not labelled.ranked:
        return lambda _: {}
    curve = RiskCoverage(labelled.uncertainty, labelled.wrong)
    sizes = None if labelled.sets is None else labelled.sets.sum(1)

    def statistic(weights: np.ndarray) -> dict[str, float]:
        coverage, risk = curve(weights)
        return {
            "aurc": area_under(coverage, risk),
            "risk_at_90_coverage": float(risk_at(coverage, risk, 0.9)),
            "coverage_at_5_risk": coverage[risk <= 0.05].max(initial=0),
            **({} if sizes is None else {"set_size": ratio(weights @ sizes, weights.sum())}),
        }

    return statistic


def rates(labelled: LabelledRows) -> dict[str, Estimate]:
    """The metrics that are a share of some rows."""
    target, everyone = labelled.target, np.full(len(labelled), True)
    right = labelled.prediction == labelled.labels
    wanted = {"accuracy": (right, everyone)}
    ill, called_ill = labelled.ill, labelled.called_ill
    if target.ill_from is not None:
        wanted |= {"sensitivity": (called_ill, ill), "specificity": (~called_ill, ~ill)}
        wanted |= {"ppv": (ill, called_ill), "npv": (~ill, ~called_ill)}
    if labelled.sets is not None:
        covered = labelled.sets[np.arange(len(labelled)), labelled.labels]
        wanted["set_coverage"] = (covered, everyone)
        wanted |= {f"set_coverage_{k}": (covered, labelled.labels == k) for k in range(target.classes)}
    if labelled.accepted is not None:
        wanted["accepted_accuracy"] = (right, labelled.accepted)
    if (familiar := labelled.column("familiar")) is not None:
        wanted["unfamiliar_share"] = (familiar == 0, everyone)
    of_answers = {name: share(hits, among, labelled.patients) for name, (hits, among) in wanted.items()}
    ratios = {
        f"{name}_likelihood_ratio": likelihood_ratio(*(share(answer, who, labelled.patients) for who in (ill, ~ill)))
        for name, answer in (("positive", called_ill), ("negative", ~called_ill))
        if target.ill_from is not None
    }
    return {**of_answers, **ratios, **_triage_rates(labelled), **patient_rates(labelled)}


def _triage_rates(labelled: LabelledRows) -> dict[str, Share]:
    """By row, with the ungradable rows among the cases."""
    if labelled.accepted is None:
        return {}
    triage = Triage.of(labelled)
    numbers = np.arange(len(triage.patients))
    first_rows = np.isin(numbers, np.unique(triage.patients, return_index=True)[1])
    wanted = {
        "accepted_share": (triage.accepted, numbers >= 0),
        "accepted_error": (triage.wrong, triage.accepted),
        "accepted_patient_share": (labelled.with_ungradable.all_accepted.to_numpy(bool), first_rows),
        "ungradable_share": (numbers >= len(labelled), numbers >= 0),
    }
    if labelled.target.ill_from is not None:
        wanted |= {
            "accepted_healthy_error": (triage.ill, triage.as_healthy),
            "accepted_ill_error": (~triage.ill, triage.as_ill),
            "missed_share": (triage.as_healthy, triage.ill),
        }
    return {name: share(hits, among, triage.patients) for name, (hits, among) in wanted.items()}


def mean_of(labelled: LabelledRows, values: np.ndarray) -> Estimate:
    if not len(labelled):
        return Estimate(np.nan, np.nan, np.nan)
    return bootstrap(lambda weights: {"mean": weights @ values / weights.sum()}, labelled.patients, draws=200)["mean"]


def likeliest_finding(findings: Sequence[LabelledRows]) -> dict[str, dict[str, Estimate]]:
    """By target, with each image given only its likeliest finding; nothing unless each has exactly one in truth.

    The accuracy is of that choice among all the findings, and so the same for each.
    """
    if len(findings) < 2 or not all(each.target.binary for each in findings):
        return {}
    images = [pd.MultiIndex.from_frame(each.rows.filter(["image", "instance"])) for each in findings]
    if not all(own.is_unique and set(own) == set(images[0]) for own in images):
        return {}
    aligned = [(each, own.get_indexer(images[0])) for each, own in zip(findings, images, strict=True)]
    present = np.stack([each.ill[rows] for each, rows in aligned], 1)
    if (present.sum(1) != 1).any():
        return {}
    chosen, true = np.argmax([each.p_ill[rows] for each, rows in aligned], 0), present.argmax(1)
    right, patients = chosen == true, findings[0].patients
    accuracy = share(right, true >= 0, patients)

    def f1(k: int) -> Estimate:
        found, involved = right & (true == k), 1 * (true == k) + (chosen == k)
        return bootstrap(lambda weights: {"f1": ratio(2 * weights @ found, weights @ involved)}, patients)["f1"]

    return {
        each.target.name: {
            "finding_accuracy": accuracy,
            "finding_precision": share(right, chosen == k, patients),
            "finding_recall": share(right, true == k, patients),
            "finding_f1": f1(k),
        }
        for k, each in enumerate(findings)
    }


def views_together(labelled: LabelledRows) -> LabelledRows | None:
    """A row for each study, part and side, as MURA's authors score them; None unless some study has several views.

    The probabilities are the mean of the gradable views', and the label is the highest.
    """
    if "study" not in labelled.rows:
        return None
    rows = labelled.rows[labelled.rows.study != ""]
    rows = rows[rows.gradable.fillna(1) == 1] if "gradable" in rows else rows
    groups = rows.groupby([key for key in ("patient", "study", "body_part", "side") if key in rows], sort=False)
    if not (groups.image.nunique() > 1).any():
        return None
    means = {f"p{k}": "mean" for k in range(labelled.target.classes)}
    studies = groups.agg(means | {"label": "max", "image": "first"}).reset_index()
    return LabelledRows(labelled.target, labelled.promises, studies)

"""One target's labelled rows of a results table as arrays, with what was accepted and how often that went wrong."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from demur.evaluation.intervals import Share, patient_weights, share
from demur.results.table import answered, people, set_members
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.predictions import plain_scores


@dataclass(frozen=True)
class LabelledRows:
    """Whatever the table lacks is derived from the probabilities, or is None.

    Args:
        rows: those with an answer. The arrays have an entry for each.
        ungradable: those that were referred with no answer. They count only where a share is of all cases.
    """

    target: Target
    promises: Promises
    rows: pd.DataFrame
    ungradable: pd.DataFrame = field(default_factory=pd.DataFrame)

    @classmethod
    def of(cls, table: pd.DataFrame, target: Target, promises: Promises) -> "LabelledRows":
        if "status" in table:  # over all of a patient's images and targets, refused ones too
            table = table.assign(all_accepted=(table.status == "accepted").groupby(people(table)).transform("all"))
            table = table[table.status != "refused"]
        own = table[(table.target == target.name) & table.label.notna()].reset_index(drop=True)
        rows = answered(own)
        return cls(target, promises, rows, own.drop(rows.index))

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, mask: np.ndarray) -> "LabelledRows":
        """The answers in a mask over `rows`."""
        return LabelledRows(self.target, self.promises, self.rows[mask])

    def within(self, mask: np.ndarray) -> "LabelledRows":
        """The group of cases in a mask over `with_ungradable`."""
        of_rows, of_ungradable = np.split(mask, [len(self)])
        return LabelledRows(self.target, self.promises, self.rows[of_rows], self.ungradable.loc[of_ungradable])

    @cached_property
    def with_ungradable(self) -> pd.DataFrame:
        """The rows with an answer, and then the ungradable ones."""
        return pd.concat([self.rows, self.ungradable]) if len(self.ungradable) else self.rows

    @cached_property
    def patients_with_ungradable(self) -> np.ndarray:
        if not len(self.ungradable):
            return self.patients
        return np.unique(people(self.with_ungradable), return_inverse=True)[1]

    def column(self, name: str) -> np.ndarray | None:
        """A column of numbers, if every row has one."""
        complete = name in self.rows and self.rows[name].notna().all()
        return self.rows[name].to_numpy(float) if complete else None

    @cached_property
    def labels(self) -> np.ndarray:
        return self.rows.label.to_numpy(int)

    @cached_property
    def patients(self) -> np.ndarray:
        """Numbered from 0, whatever the order of the rows."""
        return np.unique(people(self.rows), return_inverse=True)[1]

    @cached_property
    def probabilities(self) -> np.ndarray:
        values = self.rows[[f"p{k}" for k in range(self.target.classes)]].to_numpy(float)
        return values / values.sum(1, keepdims=True)

    @cached_property
    def ranked(self) -> bool:
        """Whether there is a score to order the cases by. A model that says only yes or no has none."""
        return not np.isin(self.probabilities, (0, 1)).all()

    @cached_property
    def prediction(self) -> np.ndarray:
        given = self.column("prediction")
        return self.probabilities.argmax(1) if given is None else given.astype(int)

    @cached_property
    def wrong(self) -> np.ndarray:
        """In the sense that the promise has."""
        return self.promises.errors(self.target)[self.prediction, self.labels]

    @cached_property
    def ill(self) -> np.ndarray:
        return self.labels >= (self.target.ill_from or 0)

    @cached_property
    def called_ill(self) -> np.ndarray:
        return self.prediction >= (self.target.ill_from or 0)

    @cached_property
    def p_ill(self) -> np.ndarray:
        """The probability of disease, rounded so that sums which are equal on paper stay tied."""
        return self.probabilities[:, self.target.ill_from :].sum(1).round(12)

    @cached_property
    def scores(self) -> dict[str, np.ndarray]:
        given = {name[2:]: self.column(name) for name in self.rows if name.startswith("u_")}
        error = (self.probabilities * self.promises.errors(self.target)[self.prediction]).sum(1)
        derived = {
            name: score.round(12) for name, score in {"error": error, **plain_scores(self.probabilities)}.items()
        }
        return derived | {name: score for name, score in given.items() if score is not None}

    @cached_property
    def uncertainty(self) -> np.ndarray:
        given = self.column("uncertainty")
        return self.scores["error"] if given is None else given

    @cached_property
    def accepted(self) -> np.ndarray | None:
        return (self.rows.status == "accepted").to_numpy() if "status" in self.rows else None

    @cached_property
    def sets(self) -> np.ndarray | None:
        """A mask (N, K)."""
        if "set" not in self.rows or (self.rows["set"] == "").any():
            return None
        codes, texts = pd.factorize(self.rows["set"])
        classes = np.arange(self.target.classes)
        masks = np.array([np.isin(classes, set_members(text)) for text in texts], bool)
        return masks.reshape(-1, len(classes))[codes]


BY_PATIENT = "_by_patient"
"""Ends the name of a metric in which every patient weighs the same, as in the promises."""
MISSED = "missed_share" + BY_PATIENT


@dataclass(frozen=True)
class Triage:
    """An entry for each of `LabelledRows.with_ungradable`. An ungradable row is neither accepted nor missed."""

    patients: np.ndarray
    ill: np.ndarray
    accepted: np.ndarray
    as_healthy: np.ndarray
    as_ill: np.ndarray
    wrong: np.ndarray

    @classmethod
    def of(cls, labelled: LabelledRows) -> "Triage":
        def padded(of_answers: np.ndarray) -> np.ndarray:
            return np.append(of_answers, np.full(len(labelled.ungradable), False))

        rows = labelled.with_ungradable
        accepted = padded(np.full(len(labelled), False) if labelled.accepted is None else labelled.accepted)
        called_ill = padded(labelled.called_ill)
        return cls(
            patients=labelled.patients_with_ungradable,
            ill=rows.label.to_numpy(int) >= (labelled.target.ill_from or 0),
            accepted=accepted,
            as_healthy=accepted & ~called_ill,
            as_ill=accepted & called_ill,
            wrong=padded(labelled.wrong),
        )

    def acceptance(self, among: np.ndarray) -> tuple[Share, Share]:
        """Of the rows in a mask, by patient: the share that is accepted, and the share of those that is wrong."""
        weights = patient_weights(self.patients, among)
        return (
            share(self.accepted, among, self.patients, weights),
            share(self.wrong, among & self.accepted, self.patients, weights),
        )


def patient_rates(labelled: LabelledRows) -> dict[str, Share]:
    """The rates that promises are made of: for one image, picked at random, of a patient picked at random.

    For a rate among the ill, or within a class, the image is picked from the patient's images of that kind, as it is
    when the thresholds are set.
    """
    return _set_rates(labelled) | ({} if labelled.accepted is None else _acceptance_rates(labelled))


def _set_rates(labelled: LabelledRows) -> dict[str, Share]:
    if labelled.sets is None:
        return {}
    covered, patients = labelled.sets[np.arange(len(labelled)), labelled.labels], labelled.patients
    groups = {"set_coverage": np.full(len(labelled), True)}
    if not labelled.target.graded:
        groups |= {f"set_coverage_{k}": labelled.labels == k for k in range(labelled.target.classes)}
    return {
        name + BY_PATIENT: share(covered, among, patients, patient_weights(patients, among))
        for name, among in groups.items()
    }


def _acceptance_rates(labelled: LabelledRows) -> dict[str, Share]:
    triage = Triage.of(labelled)
    patients, ill = triage.patients, triage.ill
    accepted, error = triage.acceptance(np.full(len(patients), True))
    rates = {"accepted_share" + BY_PATIENT: accepted, "accepted_error" + BY_PATIENT: error}
    if labelled.target.ill_from is None:
        return rates
    of_all, of_ill, of_healthy = (patient_weights(patients, among) for among in (None, ill, ~ill))
    return rates | {
        "accepted_healthy_error" + BY_PATIENT: share(triage.wrong, triage.as_healthy, patients, of_all),
        "accepted_ill_error" + BY_PATIENT: share(triage.wrong, triage.as_ill, patients, of_all),
        MISSED: share(triage.as_healthy, ill, patients, of_ill),
        "operating_sensitivity": share(~triage.as_healthy, ill, patients, of_ill),
        "operating_specificity": share(triage.as_healthy, ~ill, patients, of_healthy),
    }

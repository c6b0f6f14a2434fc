"""What was accepted and what was referred, and how often that went wrong."""

from dataclasses import dataclass

import numpy as np

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.shares import Share, patient_weights, share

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

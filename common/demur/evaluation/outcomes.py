"""Score the outcomes of whole studies: who is cleared, among the healthy and among the ill."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.evaluation.intervals import Share, patient_weights, share
from demur.results.record import decide_study, grouped
from demur.results.table import found_ungradable, images_of, people, study_numbers
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import ACCEPTED


@dataclass(frozen=True)
class OutcomeRates:
    """Shares of the labelled studies, ungradable ones included, with each patient's studies weighing one together.

    Args:
        covers: the targets that `clear` speaks of, as far as they have labels. A study is ill if it has any of them.
        clear_error: the share of the cleared that are ill, or that their reader found ungradable.
        by_target: for each labelled target, covered or not, the share of those who have it that are cleared.
        images: how many were labelled.
    """

    covers: list[str]
    clear: Share
    healthy_clear: Share
    ill_clear: Share
    clear_error: Share
    accepted: Share
    ungradable: Share
    by_target: dict[str, Share]
    images: int

    def metrics(self, target: str) -> dict[str, Share]:
        """As `metrics.json` has them under a target."""
        return {
            "clear_share": self.clear,
            "healthy_clear_share": self.healthy_clear,
            "ill_clear_share": self.ill_clear,
            "clear_error": self.clear_error,
            "accepted_outcome_share": self.accepted,
            **({"target_clear_share": self.by_target[target]} if target in self.by_target else {}),
        }


@dataclass(frozen=True)
class Cleared:
    """What the thresholds call clear, whether or not there are labels to check that by.

    Args:
        unit: "patients", or "studies" if some patient has several.
        unchecked: the targets that `clear` speaks of, and that no case has a label for.
        by_target: for each labelled target, the share of those who have it that are cleared.
    """

    studies: Share
    unit: str
    unchecked: list[str]
    by_target: dict[str, Share]


def count_cleared(rows: pd.DataFrame, calibration: Calibration) -> Cleared:
    """Of all the rows of `with_outcomes`."""
    studies = rows.drop_duplicates("study_number")
    patients, clear = pd.factorize(studies.person)[0], (studies.outcome == "clear").to_numpy()
    labelled = rows[rows.label.notna()]
    by_target = {}
    for target in calibration.questions:
        if len(own := labelled[labelled.target == target.name]):
            has_it = studies.study_number.isin(own.study_number[own.label >= target.ill_from]).to_numpy()
            by_target[target.name] = share(clear, has_it, patients, patient_weights(patients, has_it))
    return Cleared(
        share(clear, patients >= 0, patients),
        "patients" if studies.person.is_unique else "studies",
        [name for name in calibration.clear.covers if name not in by_target],
        by_target,
    )


def with_outcomes(table: pd.DataFrame, calibration: Calibration) -> pd.DataFrame | None:
    """The rows' labels, each beside what the thresholds make of its study, also if that is void.

    It is None where the table and its calibration cannot give that:
    for unordered classes, for a part of the targets, and for the rows of several calibrations.
    """
    targets = calibration.questions
    if any(target.ill_from is None for target in targets) or not {"status", "prediction", "label"} <= set(table):
        return None
    if not {target.name for target in targets} <= set(table.target):
        return None
    if "calibration" in table and set(table.calibration) - {"", calibration.identifier}:
        return None
    numbers = study_numbers(table)
    studies = grouped(images_of(table.to_dict("records"), calibration))
    outcomes = pd.DataFrame([decide_study(images, calibration) for images in studies]).iloc[numbers]
    return table.filter(["image", "target", "label", "suits", "audit_ungradable"]).assign(
        study_number=numbers,
        person=people(table),
        outcome=outcomes.outcome.to_numpy(),
        outcome_status=outcomes.status.to_numpy(),
    )


def outcome_rates(rows: pd.DataFrame, calibration: Calibration) -> OutcomeRates | None:
    """Of some rows of `with_outcomes`. None if no covered target has a label.

    As when the threshold is set, a study counts if it has a label for each target, and one with a label missing
    on some image counts only if it is ill.
    """
    labelled_targets = set(rows.target[rows.label.notna()])
    covers = [name for name in calibration.clear.covers if name in labelled_targets]
    if not covers:
        return None
    study = np.unique(rows.study_number, return_inverse=True)[1]
    studies = rows.iloc[np.unique(study, return_index=True)[1]]
    patients = np.unique(studies.person, return_inverse=True)[1]

    def in_any_row(mask: pd.Series) -> np.ndarray:
        return np.bincount(study, mask.fillna(False).to_numpy(bool)) > 0

    def rate(hits: np.ndarray, among: np.ndarray, drawn_from: np.ndarray | None = None) -> Share:
        return share(hits, among, patients, patient_weights(patients, among if drawn_from is None else drawn_from))

    lines = {f.target.name: f.target.ill_from for f in calibration.targets if f.target.name in labelled_targets}
    has = {name: in_any_row((rows.target == name) & (rows.label >= line)) for name, line in lines.items()}
    examined = np.all([in_any_row((rows.target == name) & rows.label.notna()) for name in covers], axis=0)
    left_out = rows.suits.fillna(1) == 0 if "suits" in rows else pd.Series(False, rows.index)
    incomplete = in_any_row(rows.target.isin(covers) & rows.label.isna() & ~left_out)
    ill = examined & np.any([has[name] for name in covers], axis=0)
    healthy = examined & ~incomplete & ~ill
    unreadable = in_any_row(rows.target.isin(covers) & found_ungradable(rows) & ~left_out)
    known, clear = ill | healthy, (studies.outcome == "clear").to_numpy()
    return OutcomeRates(
        covers,
        clear=rate(clear, known),
        healthy_clear=rate(clear, healthy),
        ill_clear=rate(clear, ill),
        clear_error=rate(ill | unreadable, (known | unreadable) & clear, drawn_from=known | unreadable),
        accepted=rate((studies.outcome_status == ACCEPTED).to_numpy(), known),
        ungradable=rate((studies.outcome == "ungradable").to_numpy(), known),
        by_target={name: rate(clear, own) for name, own in has.items()},
        images=rows.image[rows.label.notna()].nunique(),
    )

"""How often a threshold breaks its target, over many calibration samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.data.cases import Case
from demur.evaluation.intervals import Estimate, patient_weights
from demur.evaluation.labelled import LabelledRows
from demur.report.names import markdown, of
from demur.uncertainty import Promises
from demur.uncertainty.calibration import AcceptanceRule, Calibration, accepted_by
from demur.uncertainty.predictions import Predictions
from demur.uncertainty.sample import TargetSample
from demur.uncertainty.target_fitting import Split, certify_rule, open_rules, plain_rule
from fundus_variants import Variant

DRAWS = 200


def repeated_draws(variant: Variant, calibration: Calibration, cases: Sequence[Case]) -> str:
    """The calibration and test patients are taken as the whole population, so that each draw's true rates are known."""
    rows = []
    outputs = {split: variant.read(cases, split) for split in ("val", "calibration", "test")}
    size = len({output.case.person for output in outputs["calibration"]})
    parts = [outputs["val"], outputs["calibration"] + outputs["test"]]
    tuning_rows, population = (variant.labelled(variant.answer(calibration, part)) for part in parts)
    for name, everyone in population.items():
        tuning, tallies = as_split(tuning_rows[name]), defaultdict(list)
        members = [np.flatnonzero(everyone.patients == patient) for patient in range(everyone.patients.max() + 1)]
        for seed in range(DRAWS):
            drawn = [members[patient] for patient in np.random.default_rng(seed).integers(len(members), size=size)]
            sample = as_split(everyone, np.concatenate(drawn), np.arange(size).repeat([*map(len, drawn)]))
            for risk in (0.02, 0.05, 0.1):
                limits = replace(variant.promises, max_error=risk)
                certified = [certify_rule(rule, tuning, sample, limits, seed) for rule in open_rules(everyone.target)]
                for kind, rules in (("the paper's", [plain_rule(sample, limits)]), ("certified", certified)):
                    tallies[risk, kind].append(true_rates(everyone, rules, limits))
        for (risk, kind), results in tallies.items():
            broken, missing, accepted = np.array(results).T
            share = Estimate(accepted.mean(), *np.percentile(accepted, [2.5, 97.5]))
            counts = [of(each.sum(), DRAWS).partition(", ")[2] for each in (broken, missing)]
            rows.append([name, f"{risk:.0%}", kind, *counts, f"{share:.0%}"])
    return markdown(
        ["", "target", "threshold", "draws above the target", "draws that miss over 10% of the ill", "accepted"], rows
    )


def true_rates(everyone: LabelledRows, rules: Sequence[AcceptanceRule], limits: Promises) -> tuple[bool, bool, float]:
    """In the population, by patient: is the limit on errors broken, is that on the missed, and what is accepted?"""
    weight, ill_weight = (patient_weights(everyone.patients, among) for among in (None, everyone.ill))
    taken = (everyone.column("familiar") == 1) & accepted_by(rules, everyone.prediction, everyone.scores["error"])
    sides = [taken & rule.covers(everyone.prediction) for rule in rules]
    broken = any(weight @ (side & everyone.wrong) > limits.max_error * (weight @ side) for side in sides)
    missed = np.average(taken & everyone.wrong, weights=ill_weight)
    return broken, missed > limits.max_missed, np.average(taken, weights=weight)


def as_split(
    labelled: LabelledRows, rows: np.ndarray | slice = slice(None), patients: np.ndarray | None = None
) -> Split:
    """Some of the rows, as those of these `patients`."""
    probabilities, eligible = labelled.probabilities[rows], (labelled.column("familiar") == 1)[rows]
    groups = labelled.patients[rows] if patients is None else patients
    scores = {"error": labelled.scores["error"][rows]}
    predictions = Predictions(labelled.target, probabilities, labelled.prediction[rows], scores, probabilities[:, 1])
    return Split(TargetSample("logits", probabilities, labelled.labels[rows], groups, eligible), predictions, "error")

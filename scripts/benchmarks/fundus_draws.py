"""How often a threshold breaks its target, over many calibration samples."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.data.cases import Case
from demur.evaluation.bootstrap import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.report.markdown import markdown, of
from demur.uncertainty.calibration import Calibration, accepted_by
from demur.uncertainty.referral import Gate, Scored, fit_gates, rows_for
from demur.uncertainty.risk import plain_threshold
from demur.uncertainty.sample import Sample
from fundus_variants import Variant

DRAWS = 200


def repeated_draws(variant: Variant, calibration: Calibration, cases: Sequence[Case]) -> str:
    """The calibration and test patients are taken as the whole population, so that each draw's true rates are known."""
    rows, promises = [], variant.promises
    readings = {split: variant.read(cases, split) for split in ("val", "calibration", "test")}
    size = len({reading.case.person for reading in readings["calibration"]})
    parts = [readings["val"], readings["calibration"] + readings["test"]]
    tables = [variant.labelled(variant.answer(calibration, part)[0]) for part in parts]
    for fitted in calibration.targets:
        target, errors = fitted.target, promises.errors(fitted.target)
        (plan, planned), (everyone, scored) = (as_sample(table[target.name]) for table in tables)
        members = [np.flatnonzero(everyone.patients == patient) for patient in range(everyone.patients.max() + 1)]
        weight, ill = 1 / np.bincount(everyone.patients)[everyone.patients], everyone.labels == 1
        ill_weight = ill / np.bincount(everyone.patients, ill)[everyone.patients].clip(1)
        wrong, tallies = errors[scored.prediction, everyone.labels], defaultdict(list)
        for seed in range(DRAWS):
            drawn = [members[patient] for patient in np.random.default_rng(seed).integers(len(members), size=size)]
            rows_drawn = np.concatenate(drawn)
            sample = replace(everyone[rows_drawn], patients=np.arange(size).repeat([*map(len, drawn)]))
            theirs = Scored(
                scored.probabilities[rows_drawn],
                scored.prediction[rows_drawn],
                {"error": scored.scores["error"][rows_drawn]},
            )
            for risk in (0.02, 0.05, 0.1):
                plain = plain_threshold(rows_for(Gate(None, None), sample, theirs, "error", errors), risk)
                certified = fit_gates(
                    (plan, planned), (sample, theirs), "error", target, replace(promises, max_error=risk), seed
                )
                for name, gates in (("the paper's", [Gate(None, plain)]), ("certified", certified)):
                    taken = everyone.eligible & accepted_by(gates, scored.prediction, scored.scores["error"])
                    sides = [taken & gate.covers(scored.prediction) for gate in gates]
                    broken = any(weight @ (side & wrong) > risk * (weight @ side) for side in sides)
                    missed = ill_weight @ (taken & wrong) / ill_weight.sum()
                    tallies[risk, name].append((broken, missed > promises.max_missed, weight @ taken / weight.sum()))
        for (risk, name), results in tallies.items():
            broken, missing, accepted = np.array(results).T
            share = Estimate(accepted.mean(), *np.percentile(accepted, [2.5, 97.5]))
            counts = [of(each.sum(), DRAWS).partition(", ")[2] for each in (broken, missing)]
            rows.append([target.name, f"{risk:.0%}", name, *counts, f"{share:.0%}"])
    return markdown(
        ["", "target", "threshold", "draws above the target", "draws that miss over 10% of the ill", "accepted"], rows
    )


def as_sample(labelled: LabelledRows) -> tuple[Sample, Scored]:
    sample = Sample(
        "logits", labelled.probabilities, labelled.labels, labelled.patients, labelled.column("familiar") == 1
    )
    return sample, Scored(labelled.probabilities, labelled.prediction, {"error": labelled.scores["error"]})

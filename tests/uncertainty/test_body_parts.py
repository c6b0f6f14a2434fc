from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.targets import Target
from demur.uncertainty import Provenance, Sample, fit
from demur.uncertainty.calibration import from_json, to_json
from demur.uncertainty.decision import decide


def limbs(seed, ill_hips):
    """Hands and hips that the features tell apart, and a model that is nearly always right."""
    rng = np.random.default_rng(seed)
    hip = np.arange(800) < 100
    ill = np.where(hip, np.arange(800) < ill_hips, rng.random(800) < 0.3)
    logits = np.stack([np.zeros(800), rng.normal(8 * ill - 4)], 1)
    features = rng.normal(size=(800, 6)) + 3.0 * hip[:, None]
    parts = np.where(hip, "hip", "hand")
    return Sample([logits], 1 * ill[:, None], np.arange(800), features=features, body_parts=parts)


def accepted_by_part(calibration):
    new = limbs(1, 0)
    (decisions,) = decide(from_json(to_json(calibration), Path()), new.raw, new.features)
    return [(decisions.status[new.body_parts == part] == "accepted").mean() for part in ("hip", "hand")], decisions


def test_a_body_part_with_four_ill_patients_is_referred_by_name_and_one_with_five_is_accepted():
    (hips, hands), decisions = accepted_by_part(fit(limbs(0, 4), [Target("fracture")]))
    assert hips == 0 and hands > 0.8 and '"hip"' in decisions.reason[0]
    assert accepted_by_part(fit(limbs(0, 5), [Target("fracture")]))[0][0] > 0.8


def test_a_recalibration_that_names_no_body_parts_keeps_the_check():
    earlier = fit(limbs(0, 0), [Target("fracture")])
    again = fit(replace(limbs(2, 0), body_parts=None), [Target("fracture")], provenance=Provenance(earlier=earlier))
    assert accepted_by_part(again)[0][0] == 0

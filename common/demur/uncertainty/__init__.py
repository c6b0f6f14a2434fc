"""From a model's raw outputs to probabilities, sets and a decision. Arrays only: nothing here imports torch.

`fit` calibrates any model on labelled rows, and `decide` accepts or refers its new answers:

>>> import numpy as np
>>> from demur.targets import Target
>>> rng = np.random.default_rng(0)
>>> labels = rng.integers(2, size=1000)
>>> logits = np.stack([np.zeros(1000), rng.normal(4 * labels - 2, 2)], axis=1)
>>> sample = Sample(raw=[logits], labels=labels[:, None], groups=np.arange(1000))
>>> calibration = fit(sample, [Target("fracture")], Promises(max_error=0.1, max_missed=0.1))
>>> (fracture,) = decide(calibration, [np.array([[0, -6.0], [0, 0.1], [0, 6.0]])])
>>> fracture.prediction.tolist()[::2], fracture.status.tolist()
([0, 1], ['accepted', 'referred', 'accepted'])
"""

from demur.uncertainty.decision import decide
from demur.uncertainty.fitting import Provenance, fit
from demur.uncertainty.promises import Plan, Promises
from demur.uncertainty.sample import Sample

__all__ = ["Plan", "Promises", "Provenance", "Sample", "decide", "fit"]

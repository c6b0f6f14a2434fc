"""Ways to say how uncertain an answer is. Higher is always more uncertain."""

import numpy as np
from scipy import special


def nig_variances(nig: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, 4): the aleatoric variance ``beta / (alpha - 1)``, and the epistemic one, which is that over nu."""
    _, nu, alpha, beta = nig.T
    return {"aleatoric": beta / (alpha - 1), "epistemic": beta / (nu * (alpha - 1))}


def plain_scores(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, K): one less the maximum probability ("msp"), and the entropy in nats."""
    return {"msp": 1 - probabilities.max(1), "entropy": special.entr(probabilities).sum(1)}


def spread_scores(samples: np.ndarray) -> dict[str, np.ndarray]:
    """Of sampled probabilities (N, samples, K). For two classes the first four are those of p alone.

    "variance" is theirs, and so is "epistemic", since each sample is one pass. "aleatoric" is ``mean p (1 - p)``,
    and "total" their sum. The entropy forms are ``mean H(p)`` and ``H(mean p) - mean H(p)``.
    """
    variance, aleatoric = samples.var(1).mean(1), (samples * (1 - samples)).mean((1, 2))
    expected = special.entr(samples).sum(2).mean(1)
    return {
        "variance": variance,
        "aleatoric": aleatoric,
        "epistemic": variance,
        "total": aleatoric + variance,
        "expected_entropy": expected,
        "mutual_information": (special.entr(samples.mean(1)).sum(1) - expected).clip(0),
    }

"""Ways to say how doubtful an answer is. Higher is always more doubtful."""

import numpy as np
from scipy import special


def nig_variances(nig: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, 4): the aleatoric variance ``beta / (alpha - 1)``, and the epistemic one, which is that over nu."""
    _, nu, alpha, beta = nig.T
    return {"aleatoric": beta / (alpha - 1), "epistemic": beta / (nu * (alpha - 1))}


def plain_scores(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, K): one less the maximum probability ("msp"), and the entropy in nats."""
    return {"msp": 1 - probabilities.max(1), "entropy": special.entr(probabilities).sum(1)}

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from demur.losses.clinnet import ClinNetLoss, evidence_penalty, nig_kl, nig_nll, side_loss

NIGS = [(1.2, 0.7, 1.5, 0.3), (3.0, 12.0, 6.0, 0.01), (-0.2, 0.05, 3.1, 4.0)]


@pytest.mark.parametrize("nig", NIGS)
def test_the_likelihood_is_scipys_student_t(nig):
    gamma, nu, alpha, beta = nig
    expected = -stats.t.logpdf(range(5), 2 * alpha, gamma, math.sqrt(beta * (1 + nu) / (nu * alpha)))
    np.testing.assert_allclose(nig_nll(torch.tensor([nig] * 5), torch.arange(5.0)), expected, rtol=1e-4)


@pytest.mark.parametrize("nig", NIGS)
def test_the_kl_divergence_matches_sampling(nig):
    def log_density(mean, variance, gamma, nu, alpha, beta):
        return stats.invgamma.logpdf(variance, alpha, scale=beta) + stats.norm.logpdf(
            mean, gamma, np.sqrt(variance / nu)
        )

    rng, prior = np.random.default_rng(0), (2.0, 0.1, 1.1, 2.0)
    variance = stats.invgamma.rvs(nig[2], scale=nig[3], size=200_000, random_state=rng)
    mean = rng.normal(nig[0], np.sqrt(variance / nig[1]))
    sampled = (log_density(mean, variance, *nig) - log_density(mean, variance, *prior)).mean()
    assert nig_kl(torch.tensor(nig), prior).item() == pytest.approx(sampled, rel=0.02)


def test_the_other_regulariser_charges_evidence_by_the_error():
    assert evidence_penalty(torch.tensor([1.5, 2.0, 3.0, 9.0]), torch.tensor(1.0)).item() == 3.5


def test_the_regulariser_is_added_at_its_weight():
    outputs = {"nig": torch.tensor([[[1.5, 2.0, 3.0, 9.0]]]), "attention": torch.ones(1, 1, 1, 1)}
    truth = {"label": torch.tensor([[1]]), "side": torch.zeros(1)}
    none, evidence = (ClinNetLoss(name, 0.1, label_jitter=0)(outputs, truth) for name in ("none", "evidence"))
    assert (evidence - none).item() == pytest.approx(0.35, abs=1e-5)


@pytest.mark.parametrize(("side", "expected"), [(1, -math.log(0.9)), (-1, -math.log(0.1)), (0, 0)])
def test_a_left_knees_medial_branch_belongs_on_the_pictures_left(side, expected):
    attention = torch.tensor([[[[0.9, 0.1]], [[0.1, 0.9]]]])
    assert side_loss(attention, torch.tensor([side])).item() == pytest.approx(expected, abs=1e-6)


def test_clinnets_loss_is_the_weighted_sum_of_its_five_terms():
    nig, similarity = [1.5, 2.0, 3.0, 9.0], np.array([0.1, 0.6, 0.3, -0.2, 0])
    outputs = {
        "nig": torch.tensor([[nig]]),
        "similarity": torch.tensor(similarity[None]),
        "attention": torch.tensor([[[[0.9, 0.1]], [[0.1, 0.9]]]]),
    }
    loss = ClinNetLoss("evidence", likelihood_weight=0.5, label_jitter=0)
    likelihood = -stats.t.logpdf(1, 6, 1.5, math.sqrt(9 * 3 / 6))
    expected = 0.5 * (likelihood + 0.01 * 3.5) + 0.5**2 - 0.5 * special.log_softmax(similarity / 0.2)[1]
    total = loss(outputs, {"label": torch.tensor([[1]]), "side": torch.ones(1)})
    assert total.item() == pytest.approx(expected - 0.1 * math.log(0.9), rel=1e-5)

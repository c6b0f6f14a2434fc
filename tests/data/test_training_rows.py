from types import SimpleNamespace

import numpy as np
import pytest
import torch

from demur.data.training_rows import TrainingRows, drawing_chances
from demur.losses import ClassLoss
from demur.losses.clinnet import shifted_by_prior
from demur.targets import UNKNOWN, Target

SITES = np.repeat([0, 1], 1000)
ILL = np.concatenate([np.arange(1000) < 50, np.arange(1000) < 700]).astype(int)[:, None]


def rows(labels=ILL, sites=SITES, **settings):
    dataset = SimpleNamespace(labels=labels, sites=sites, targets=[Target("a")], patients=[])
    return TrainingRows(dataset, **settings)


@pytest.mark.parametrize(("offset_sites", "learnt"), [(False, np.log(0.7 / 0.3 * 0.95 / 0.05)), (True, 0)])
def test_with_offsets_the_loss_does_not_reward_a_feature_that_only_tells_the_site(offset_sites, learnt):
    added = rows(offset_sites=offset_sites).added
    truth = {name: torch.tensor(values) for name, values in {"label": ILL, **added}.items()}
    by_site = torch.zeros(2, 1, 2, requires_grad=True)
    optimizer = torch.optim.LBFGS([by_site], max_iter=50, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := ClassLoss()({"logits": by_site[SITES]}, truth)).backward()
        return value

    optimizer.step(loss)
    first, second = by_site.detach().diff().flatten()
    assert second - first == pytest.approx(learnt, abs=0.05)


def test_one_site_gets_no_offset_nor_does_a_target_that_a_site_leaves_unlabelled():
    assert rows(sites=0 * SITES).added == {}
    unlabelled = rows(np.where(SITES[:, None] == 1, UNKNOWN, ILL)).added["site_offset"]
    np.testing.assert_allclose(unlabelled, 0, atol=1e-5)


def test_full_balance_draws_each_sites_ill_as_often_as_its_healthy():
    chances = drawing_chances(ILL, SITES, 1.0)
    np.testing.assert_allclose(np.bincount(2 * SITES + ILL[:, 0], chances), 500)
    torch.manual_seed(0)
    drawn = np.array(list(rows(balance=1.0).sampler()))
    assert ILL[drawn[drawn < 1000]].mean() == pytest.approx(0.5, abs=0.06)


def test_a_tilted_prior_moves_an_evidential_grade_by_the_tilt_times_its_variance():
    nig = torch.tensor([[4.0, 1.0, 3.0, 1.6]])  # a variance of 0.8
    shifted = shifted_by_prior(nig, 0.5 * torch.arange(9.0)[None])
    torch.testing.assert_close(shifted, torch.tensor([[4.4, 1.0, 3.0, 1.6]]), atol=1e-3, rtol=0)

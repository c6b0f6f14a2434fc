import numpy as np
import torch
from scipy import special

from demur.networks.clinnet import MemoryBank


def test_a_descriptor_gains_the_prototypes_that_it_attends_to_by_cosine_and_at_first_nothing():
    bank, h = MemoryBank(2, 2).requires_grad_(False), torch.tensor([[3.0, 4.0]])
    bank.prototypes.copy_(torch.tensor([[2.0, 0], [0, 0.5]]))
    torch.testing.assert_close(bank(h)[0], h)
    bank.read.weight.copy_(torch.eye(2))
    read, similarity = bank(h)
    np.testing.assert_allclose(similarity, [[0.6, 0.8]], rtol=1e-6)
    np.testing.assert_allclose(read - h, [special.softmax([0.6 / 0.2, 0.8 / 0.2])], rtol=1e-5)

"""The evidential head (Amini and others, Deep Evidential Regression, arXiv:1910.02600)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 1e-3


class EvidentialHead(nn.Module):
    """(B, C) to the four numbers of a Normal-Inverse-Gamma, (B, 4): gamma, nu > 0, alpha > 1 and beta > 0.

    Args:
        start: the untrained head's gamma.
    """

    def __init__(self, channels: int, start: float) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, 4)
        nn.init.normal_(self.linear.weight, std=1e-3)
        self.linear.bias.data = torch.tensor([start, 0.0, 0.0, 0.0])

    def forward(self, h: Tensor) -> Tensor:
        # In half precision alpha would round to 1, and gamma to a coarse grid.
        with torch.autocast(h.device.type, enabled=False):
            raw = self.linear(h.float())
            nu, alpha, beta = (functional.softplus(raw[:, 1:]) + _EPSILON).unbind(1)
            return torch.stack([raw[:, 0], nu, alpha + 1, beta], 1)

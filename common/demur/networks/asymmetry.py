"""ClinNet's asymmetry encoder."""

import torch
from torch import Tensor, nn


class AsymmetryEncoder(nn.Module):
    """Pool a medial and a lateral descriptor by attention, and compare them.

    ``h = MLP([z_m; z_l; |z_m - z_l|])``, where ``z = sum_xy softmax_xy(conv1x1(F)) F``.
    """

    def __init__(self, channels: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.attend = nn.Conv2d(channels, 2, 1)
        self.mlp = nn.Sequential(
            nn.Linear(3 * channels, channels),
            nn.LayerNorm(channels),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(channels, channels),
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """(B, C, H, W) to `h` (B, C) and the attention maps (B, 2, H, W), medial first, each summing to 1."""
        logits = self.attend(features)
        attention = logits.flatten(2).float().softmax(-1)
        medial, lateral = (attention.to(features.dtype) @ features.flatten(2).transpose(1, 2)).unbind(1)
        return self.mlp(torch.cat([medial, lateral, (medial - lateral).abs()], 1)), attention.reshape(logits.shape)

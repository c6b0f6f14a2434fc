"""ClinNet's memory bank. The paper gives no formula; this one is ours."""

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional


class MemoryBank(nn.Module):
    """One prototype per class: a moving average of the normalised descriptors of that class.

    A descriptor reads ``softmax(cos(h, P) / temperature) P`` and adds it to itself, through a learnt projection
    that starts at zero.
    """

    prototypes: Tensor

    def __init__(self, classes: int, channels: int, momentum: float = 0.95, temperature: float = 0.2) -> None:
        super().__init__()
        self.momentum = momentum
        self.temperature = temperature
        self.register_buffer("prototypes", torch.zeros(classes, channels))
        self.read = nn.Linear(channels, channels, bias=False)
        nn.init.zeros_(self.read.weight)

    def forward(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """(B, C) to the descriptor with what it read (B, C), and its cosine similarity to each prototype (B, K)."""
        prototypes = functional.normalize(self.prototypes, dim=1)
        similarity = functional.normalize(h, dim=1) @ prototypes.T
        return h + self.read((similarity / self.temperature).softmax(1) @ prototypes), similarity

    @torch.no_grad()
    def update(self, h: Tensor, labels: Tensor) -> None:
        """Move the prototypes of the classes in `labels` (B,), over the batches of all processes. Only in training."""
        if not self.training:
            return
        members = labels[:, None] == torch.arange(len(self.prototypes), device=labels.device)
        sums = members.float().T @ functional.normalize(h.float(), dim=1)
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(sums)
        moved = torch.lerp(functional.normalize(sums, dim=1), self.prototypes, self.momentum)
        self.prototypes.copy_(torch.where(sums.any(1, keepdim=True), moved, self.prototypes))

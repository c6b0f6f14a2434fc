"""ClinNet: X. Li and R. Zhou, Evidential Ordinal Regression with Bilateral Asymmetry and Prototype Memory for Knee
Osteoarthritis Grading."""

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from demur.networks.backbone import Backbone
from demur.networks.intensity import Normalise
from demur.networks.tracing import Traceable

_EPSILON = 1e-3


class ClinNet(Traceable):
    """Grade grey images in [0, 1], (B, 1, H, W). With all three parts off it is a plain softmax classifier.

    The outputs are:

    - "nig" (B, 1, 4) from the evidential head, or else "logits" (B, 1, classes); the middle axis counts targets;
    - "features" (B, D): the means of the backbone's last two feature maps, for telling unfamiliar input;
    - "attention" (B, 2, h, w), medial then lateral; without the encoder, one map of where the features are strong;
    - with the memory bank, "similarity" (B, classes) to each prototype, and the "descriptor" (B, C) compared.
    """

    def __init__(
        self,
        backbone: str,
        classes: int = 5,
        image_size: list[int] | None = None,
        stage: int | str = -1,
        normalisation: str = "imagenet",
        pretrained: bool = False,
        asymmetry: bool = True,
        memory: bool = True,
        evidential: bool = True,
        dropout: float = 0.1,
        own_statistics: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__((1, *(image_size or (224, 224))))
        self.normalise = Normalise(normalisation)
        self.backbone = Backbone(
            backbone, self.normalise.channels, image_size, stage, pretrained, own_statistics, drop_path
        )
        channels = self.backbone.channels[-1]
        self.encoder = AsymmetryEncoder(channels, dropout) if asymmetry else None
        self.memory = MemoryBank(classes, channels) if memory else None
        self.head = EvidentialHead(channels, (classes - 1) / 3) if evidential else nn.Linear(channels, classes)
        self.answer = "nig" if evidential else "logits"
        self.settings = {"normalisation": normalisation}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.backbone(self.normalise(images).contiguous(memory_format=torch.channels_last))
        outputs = {"features": torch.cat([feature.mean((2, 3)) for feature in maps], 1)}
        if self.encoder is not None:
            h, outputs["attention"] = self.encoder(maps[-1])
        else:
            h, strength = maps[-1].mean((2, 3)), maps[-1].detach().norm(dim=1, keepdim=True)
            outputs["attention"] = strength / strength.sum((2, 3), keepdim=True).clamp(min=1e-6)
        if self.memory is not None:
            outputs["descriptor"] = h
            h, outputs["similarity"] = self.memory(h)
        outputs[self.answer] = self.head(h)[:, None]
        return outputs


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


class MemoryBank(nn.Module):
    """One prototype per class: a moving average of the normalised descriptors of that class.

    A descriptor reads ``softmax(cos(h, P) / temperature) P`` and adds it to itself, through a learnt projection
    that starts at zero. The paper gives no formula; this one is ours.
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


class EvidentialHead(nn.Module):
    """(B, C) to the four numbers of a Normal-Inverse-Gamma, (B, 4): gamma, nu > 0, alpha > 1 and beta > 0.

    After Amini and others, Deep Evidential Regression (arXiv:1910.02600).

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

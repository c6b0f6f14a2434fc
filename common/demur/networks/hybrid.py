"""A convolutional backbone under a small vision transformer, for radiographs of bones."""

from collections.abc import Sequence
from typing import Any

import torch
from monai.visualize import GradCAM
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from demur.networks.backbone import Backbone
from demur.networks.heads import ClassLayers, DenseHead, SlotHead, against_class_zero
from demur.networks.intensity import Normalise
from demur.networks.tracing import Traceable
from demur.system.errors import DemurError
from demur.targets import Target


class PatchTransformer(nn.Module):
    """A feature map (B, C, h, w) to tokens (B, 1 + patches, width), the class token first.

    Args:
        grid: the patches down and across, for a learnt positional encoding; None for no encoding.
    """

    def __init__(self, channels: int, patch: int, grid: Sequence[int] | None, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(channels, width, 1), nn.Conv2d(width, width, patch, patch))
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.grid = grid and list(grid)
        self.positions = nn.Parameter(0.2 * torch.randn(1, 1 + grid[0] * grid[1], width)) if grid else None
        self.blocks: Any = nn.ModuleList(
            Block(width, num_heads=8, mlp_ratio=2, qkv_bias=True, drop_path=rate)
            for rate in torch.linspace(0, 0.1, depth).tolist()
        )

    def forward(self, features: Tensor) -> Tensor:
        tokens = self._tokens(self.embed(features))
        for block in self.blocks:
            tokens = block(tokens)
        return tokens

    def attention(self, features: Tensor) -> Tensor:
        """What the class token attends to, (B, rows, columns), as a mean over heads and blocks."""
        patches = self.embed(features)
        tokens, weights = self._tokens(patches), []
        for block in self.blocks:
            query, key, _ = block.attn.qkv(block.norm1(tokens)).unflatten(2, (3, block.attn.num_heads, -1)).unbind(2)
            weights.append(torch.einsum("bhd,bnhd->bhn", query[:, 0] * block.attn.scale, key).softmax(2).mean(1))
            tokens = block(tokens)
        return torch.stack(weights).mean(0)[:, 1:].unflatten(1, patches.shape[-2:])

    def _tokens(self, patches: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(patches.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        if self.positions is None:
            return tokens
        if list(patches.shape[-2:]) == self.grid:
            return tokens + self.positions
        return tokens + resample_abs_pos_embed(self.positions, list(patches.shape[-2:]), self.grid)


class HybridNet(Traceable):
    """Grey images in [0, 1], (B, 1, H, W), to "logits" (B, T, K), "features" (B, D) and what the box head gives.

    Args:
        stage, patch: the backbone's last stage to keep, and how many cells of its map are across one patch.
        box_head: "none", "slots" or "dense". The dense head's strongest cells add to the logits, which is how boxes
            teach the classifier.
        exclusive: a softmax over the targets, for images that each have exactly one finding.
        freeze_through: the last of the backbone's layers to leave untrained; see `Backbone.freeze`.
        outlined: the names of the targets whose boxes the dense head draws around an area; see `DenseHead`.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        backbone: str,
        image_size: Sequence[int],
        stage: int | str = -1,
        patch: int = 4,
        positional_encoding: bool = False,
        box_head: str = "none",
        exclusive: bool = False,
        dropout: float = 0.3,
        normalisation: str = "unit",
        freeze_through: str = "",
        pretrained: bool = False,
        width: int = 128,
        depth: int = 6,
        outlined: Sequence[str] = (),
        own_statistics: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__((1, *image_size))
        classes = max(target.classes for target in targets)
        if box_head not in ("none", "slots", "dense"):
            raise DemurError(f'box_head is "{box_head}", but must be none, slots or dense')
        if (box_head != "none" and classes != 2) or (exclusive and (classes != 2 or len(targets) < 2)):
            raise DemurError("a box head needs binary targets, and exclusive needs at least two of them")
        if box_head != "none" and not any(target.boxes for target in targets):
            raise DemurError(f"box_head is {box_head}, but no target has boxes; set it to none, or give a target boxes")
        self.normalise = Normalise(normalisation)
        self.backbone = Backbone(
            backbone, self.normalise.channels, image_size, stage, pretrained, own_statistics, drop_path
        )
        self.backbone.freeze(freeze_through)
        self.tap = nn.Identity()  # where Grad-CAM listens
        grid = [-(-pixels // self.backbone.strides[-1]) // patch for pixels in image_size]
        if min(grid) < 1:
            raise DemurError(f"patch is {patch}, more than the feature map is across; lower it, or raise image_size")
        channels = self.backbone.channels
        self.transformer = PatchTransformer(channels[-1], patch, grid if positional_encoding else None, width, depth)
        self.class_head = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Dropout(dropout),
            ClassLayers(targets, width),
        )
        self.box_head: nn.Module | None = None
        self.outlined = [box_head == "dense" and target.name in outlined for target in targets]
        if box_head == "dense":
            self.box_head = DenseHead(targets, channels, outlined=self.outlined)
        elif box_head == "slots":
            self.box_head = SlotHead(targets, width, dropout)
        self.exclusive = exclusive
        self.settings: dict[str, Any] = {"normalisation": normalisation, "exclusive": exclusive}
        if any(self.outlined):
            self.settings["outlined"] = self.outlined

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self._maps(images)
        tokens = self.transformer(maps[-1])
        odds = self.class_head(tokens[:, 0])[:, :, 0].float()
        outputs = self.box_head(maps, tokens[:, 1:], images.shape[-2:]) if self.box_head else {}
        if "peak" in outputs:
            odds = odds + 2 * (outputs.pop("peak")[..., None] + 1)  # the focal loss keeps the heat's logits small
            if "candidates" in outputs:  # a box on an image that looks normal as a whole is less likely
                boxes, scores = outputs["candidates"].split([4, 1], -1)
                outputs["candidates"] = torch.cat([boxes, (scores * odds.sigmoid()[..., None]).sqrt()], -1)
        if self.exclusive:  # each finding against all the others, so that the sigmoids are the softmax
            others = torch.eye(odds.shape[1], device=odds.device).bool()
            odds = odds - odds.transpose(1, 2).masked_fill(others, -torch.inf).logsumexp(2, keepdim=True)
        features = torch.cat([feature.mean((2, 3)) for feature in maps], 1)
        return outputs | {"logits": against_class_zero(odds), "features": features}

    def head_weights(self) -> list[Tensor]:
        """What the paper's L2 penalty is on."""
        heads = [head for head in (self.class_head, self.box_head) if head is not None]
        return [weight for head in heads for weight in head.parameters() if weight.ndim > 1]

    def explain(self, image: Tensor) -> dict[str, Tensor]:
        """Maps over one image (1, 1, H, W), by title: Grad-CAM of its likeliest finding, and the attention."""
        with torch.enable_grad():
            cam = GradCAM(_Odds(self), "network.tap")
            strength = cam.compute_map(image.clone().requires_grad_())[0, 0].detach()
        self.tap = nn.Identity()  # MONAI leaves its hooks on the old one
        with torch.no_grad():
            return {"Grad-CAM": strength, "Attention": self.transformer.attention(self._maps(image)[-1])[0]}

    def _maps(self, images: Tensor) -> list[Tensor]:
        fine, coarse = self.backbone(self.normalise(images).contiguous(memory_format=torch.channels_last))
        return [fine, self.tap(coarse)]


class _Odds(nn.Module):
    """The network with one tensor as its output, as MONAI's Grad-CAM wants it."""

    def __init__(self, network: HybridNet) -> None:
        super().__init__()
        self.network = network
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)["logits"][..., 1:].flatten(1)

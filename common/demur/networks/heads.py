"""The layers that belong to one target each, and two ways to put boxes around findings.

In training a box head gives what its loss needs. Otherwise it gives "candidates" (B, T, N, 5): for each target, a fixed
number of boxes as x1, y1, x2, y2 in pixels of the input, and a score.
"""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.targets import Target, grade_behind

OWN_LAYER = re.compile(r"\bfor_\w+")
"""The part of a weight's name that says whose it is."""
_NEVER = -30.0  # log odds


class PerTarget(nn.ModuleDict):
    """One layer for each target, stored under its name, so that a fine-tuned bundle may have other targets."""

    def __init__(self, targets: Sequence[Target], make: Callable[[Target], nn.Module]) -> None:
        super().__init__({"for_" + re.sub(r"\W", "_", target.name): make(target) for target in targets})

    def forward(self, features: Tensor) -> Tensor:
        """(B, ...) to (B, T, ...)."""
        return torch.stack([layer(features) for layer in self.values()], 1)


class ClassLayers(PerTarget):
    """Features (B, ..., D) to each target's log odds against its class 0, (B, T, ..., heads, K - 1).

    K is the most classes that any target has, and one with fewer is padded with odds that are all but zero. A target
    that follows a grade has no layer: its odds are those of the grades on the two sides of its line.
    """

    def __init__(self, targets: Sequence[Target], width: int, heads: int = 1) -> None:
        own = [target for target in targets if grade_behind(target, targets) is None]
        super().__init__(own, lambda target: nn.Linear(width, heads * (target.classes - 1)))
        self.targets, self.own, self.heads = list(targets), [target.name for target in own], heads

    def forward(self, features: Tensor) -> Tensor:
        layers = zip(self.own, self.values(), strict=True)
        odds = {name: layer(features).unflatten(-1, (self.heads, -1)) for name, layer in layers}
        for target in (target for target in self.targets if target.name not in self.own):
            logits, line = against_class_zero(odds[target.grade_column]), target.from_grade
            odds[target.name] = logits[..., line:].logsumexp(-1, True) - logits[..., :line].logsumexp(-1, True)
        most = max(target.classes for target in self.targets)
        padded = [functional.pad(odds[each.name], (0, most - each.classes), value=_NEVER) for each in self.targets]
        return torch.stack(padded, 1)


def against_class_zero(odds: Tensor) -> Tensor:
    """Log odds (..., K - 1) as logits (..., K). For two classes, their softmax is the sigmoid of the odds."""
    return torch.cat([torch.zeros_like(odds[..., :1]), odds], -1)


_CANDIDATES = 20
_INSIDE = 0.35  # the least probability of a cell within an outlined finding


class SlotHead(nn.Module):
    """The paper's: five boxes from the mean patch token. Each also has a confidence for each finding."""

    def __init__(self, targets: Sequence[Target], width: int, dropout: float, slots: int = 5) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(dropout))
        self.boxes = nn.Linear(2 * width, 4 * slots)
        self.confidence = PerTarget(targets, lambda _: nn.Linear(2 * width, slots))

    def forward(self, maps: Sequence[Tensor], patches: Tensor, size: Sequence[int]) -> dict[str, Tensor]:
        hidden = self.hidden(patches.mean(1))
        shares = self.boxes(hidden).float().sigmoid().unflatten(1, (-1, 4))
        centre, extent = (shares * shares.new_tensor([size[1], size[0]] * 2)).chunk(2, -1)
        boxes, logits = torch.cat([centre - extent / 2, centre + extent / 2], -1), self.confidence(hidden).float()
        if self.training:
            return {"slot_boxes": boxes, "slot_logits": logits}
        scores = logits.sigmoid() * (logits == logits.amax(1, keepdim=True))  # a box has one class
        return {"candidates": torch.cat([boxes[:, None].expand(*scores.shape, 4), scores[..., None]], -1)}


class DenseHead(nn.Module):
    """At each cell of the finer feature map: is a finding centred here, and how far away are its four edges?

    After Liu and others, Training-Time-Friendly Network (arXiv:1909.00700). No layer depends on the size of the
    input, so what is learnt on crops holds for whole images. "peak" (B, T) is the logit of the strongest cells.

    Args:
        outlined: for each target, whether a cell says instead that it lies within a finding. The box is then drawn
            around such cells that touch. That suits a finding longer than a crop, whose centre looks like the rest.
    """

    def __init__(
        self, targets: Sequence[Target], channels: Sequence[int], width: int = 96, outlined: Sequence[bool] = ()
    ) -> None:
        super().__init__()
        self.outlined = tuple(outlined)
        self.fine = nn.Conv2d(channels[0], width, 1)
        self.coarse = nn.Conv2d(channels[1], width, 1)
        self.context = nn.ModuleList(nn.Conv2d(width, width, 3, padding=gap, dilation=gap) for gap in (2, 4))
        self.tower = nn.Sequential(nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU())
        self.cells = PerTarget(targets, lambda _: _cell_layer(width))

    def forward(self, maps: Sequence[Tensor], patches: Tensor, size: Sequence[int]) -> dict[str, Tensor]:
        coarse = self.coarse(maps[1])
        for layer in self.context:
            coarse = coarse + layer(functional.gelu(coarse))
        fine = self.fine(maps[0]) + functional.interpolate(coarse, maps[0].shape[-2:], mode="bilinear")
        hidden = self.tower(fine)
        cells = self.cells(hidden).float()
        heat, reach = cells[:, :, 0], cells[:, :, 1:].clamp(max=5).exp().movedim(2, 4) * 16
        centres = cell_centres(heat, size)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        outputs = {"peak": heat.flatten(2).topk(2).values.mean(2)}
        if self.training:
            return outputs | {"heat": heat, "cell_boxes": boxes, "cell_centres": centres}
        maxima = heat.sigmoid() * (heat == functional.max_pool2d(heat, 3, 1, 1))
        boxes = _voted(boxes, heat)
        if any(self.outlined):
            each = [
                outlines(heat[:, target].sigmoid(), centres) if outlined else (boxes[:, target], maxima[:, target])
                for target, outlined in enumerate(self.outlined)
            ]
            boxes, maxima = (torch.stack(part, 1) for part in zip(*each, strict=True))
        scores, where = maxima.flatten(2).topk(min(_CANDIDATES, heat.shape[2] * heat.shape[3]))
        chosen = boxes.flatten(2, 3).gather(2, where[..., None].expand(*where.shape, 4))
        # What the head saw at its strongest cells, which is what adapting to a site has to work with.
        descriptor = (heat.flatten(2).softmax(2) @ hidden.flatten(2).transpose(-2, -1).float()).flatten(1)
        return outputs | {"candidates": torch.cat([chosen, scores[..., None]], -1), "descriptor": descriptor}


def _voted(boxes: Tensor, heat: Tensor) -> Tensor:
    """Each cell's box (B, T, h, w, 4) as the mean of its neighbours', weighted by their heat."""
    votes = heat.sigmoid().square()[:, :, None] * functional.pad(boxes, (0, 1), value=1).movedim(4, 2)
    votes = functional.avg_pool2d(votes.flatten(1, 2), 3, 1, 1).view_as(votes).movedim(2, 4)
    return votes[..., :4] / votes[..., 4:].clamp(min=1e-30)


def outlines(inside: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """From probabilities (B, h, w), the box (B, h, w, 4) around each cell's connected component, and its score.

    The score is the component's highest probability, at the cell that has it, and zero elsewhere. Components grow by
    repeated max pooling, which unlike a labelling algorithm can be exported to ONNX.
    """
    half_cell, far = centres[0, 0], 2 * centres[-1, -1].max()
    edges = torch.cat([far - (centres - half_cell), centres + half_cell], -1).movedim(2, 0)  # all are to be maximised
    within = (inside >= _INSIDE)[:, None]
    spread = torch.cat([edges.expand(inside.shape[0], -1, -1, -1), inside[:, None]], 1) * within
    for _ in range(max(inside.shape[-2:])):
        spread = functional.max_pool2d(spread, 3, 1, 1) * within
    boxes = torch.cat([far - spread[:, :2], spread[:, 2:4]], 1) * within
    return boxes.movedim(1, 3), inside * (inside == spread[:, 4])


def cell_centres(grid: Tensor, size: Sequence[int]) -> Tensor:
    """For a map (..., h, w) over an input of `size`, each cell's x and y, (h, w, 2)."""
    down, across = (
        (torch.arange(cells, device=grid.device) + 0.5) * pixels / cells
        for cells, pixels in zip(grid.shape[-2:], size, strict=True)
    )
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)


def _cell_layer(width: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, 5, 1)
    nn.init.normal_(layer.weight, std=0.01)
    layer.bias = nn.Parameter(torch.tensor([-4.0, 0, 0, 0, 0]))  # nearly every cell is empty
    return layer

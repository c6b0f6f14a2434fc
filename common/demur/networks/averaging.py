"""Averaging any network over an image and its mirror image, and over the members of an ensemble."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from demur.networks.tracing import Traceable
from demur.system.errors import DemurError

Outputs = dict[str, Tensor]
_SAME_FINDING = 0.4  # the least IoU of two views' boxes around one finding
_ONLY_MEMBER = "members.0."


def averaged(network: nn.Module, mirror: bool = False, members: int = 1) -> nn.Module:
    """`network` as an `Averaged`, or as it is if there is nothing to average."""
    if members < 1:
        raise DemurError(f"an ensemble of {members} networks cannot predict; it needs at least 1")
    return Averaged(network, mirror, members) if mirror or members > 1 else network


def ensemble_weights(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The weights of `averaged(network, members=len(states))`, from those of each member."""
    if len(states) == 1:
        return dict(states[0])
    return {f"members.{n}.{name}": tensor for n, state in enumerate(states) for name, tensor in state.items()}


class Averaged(Traceable):
    """For prediction. The outputs have the names and the meaning of the network's own.

    The two views of a member are averaged. The members' logits become the samples of the answer, (B, T, samples, K),
    so that their disagreement is kept; their evidential answers and attention are averaged. Features are the first
    member's, since each member's lie in a space of its own. Boxes are fused.

    With one member, it loads the network's own weights, so `mirror` can be set for any trained bundle.

    Args:
        members: how many copies of `network` there are, each with weights of its own.
    """

    def __init__(self, network: nn.Module, mirror: bool, members: int) -> None:
        super().__init__(getattr(network, "frame", ()))
        self.members = nn.ModuleList([network, *(deepcopy(network) for _ in range(members - 1))])
        self.mirror = mirror
        self.settings = {**getattr(network, "settings", {}), "mirror": mirror, "networks": members}
        if members == 1:
            self.register_load_state_dict_pre_hook(_accept_plain_names)

    def forward(self, images: Tensor) -> Outputs:
        each = [self._over_views(member, images) for member in self.members]
        if len(each) == 1:
            return each[0]
        outputs = _mean(each) | {name: each[0][name] for name in ("features", "descriptor") if name in each[0]}
        if "logits" in outputs:
            logits = [member["logits"] for member in each]
            outputs["logits"] = torch.cat(logits, 2) if logits[0].ndim == 4 else torch.stack(logits, 2)
        return outputs

    def explain(self, image: Tensor) -> Outputs:
        """The first member's maps of the image as it is."""
        explain = getattr(self.members[0], "explain", None)
        return explain(image) if explain else {}

    def _over_views(self, member: nn.Module, images: Tensor) -> Outputs:
        if not self.mirror:
            return member(images)
        if images.ndim != 4:
            raise DemurError("mirror needs images, but a frozen backbone trains on cached features; set it to false")
        return _mean([member(images), _mirrored_back(member(images.flip(-1)), images.shape[-1])])


def _mirrored_back(outputs: Outputs, width: int) -> Outputs:
    outputs = dict(outputs)
    if "attention" in outputs:
        outputs["attention"] = outputs["attention"].flip(-1)
    if "candidates" in outputs:
        x1, y1, x2, y2, score = outputs["candidates"].unbind(-1)
        outputs["candidates"] = torch.stack([width - x2, y1, width - x1, y2, score], -1)
    return outputs


def _mean(each: Sequence[Outputs]) -> Outputs:
    by_name = {name: [outputs[name] for outputs in each] for name in each[0]}
    return {name: _fused(them) if name == "candidates" else torch.stack(them).mean(0) for name, them in by_name.items()}


def _fused(each: Sequence[Tensor]) -> Tensor:
    """Weighted box fusion (Solovyev and others, arXiv:1910.13302) of several sets of candidates (B, T, N, 5).

    Each box moves to the weighted mean of those that overlap it. Its score is the mean, over the sets, of the best
    of those, so a box that one set lacks loses. The copies that this leaves are for non-maximum suppression.
    """
    boxes, scores = torch.cat(list(each), 2).split([4, 1], -1)
    one, other = boxes[..., :, None, :], boxes[..., None, :, :]
    shared = (one[..., 2:].minimum(other[..., 2:]) - one[..., :2].maximum(other[..., :2])).clamp(min=0).prod(-1)
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1, keepdim=True)
    votes = (shared >= _SAME_FINDING * (areas + areas.transpose(-2, -1) - shared)) * (scores.transpose(-2, -1) + 1e-9)
    score = votes.unflatten(-1, (len(each), -1)).amax(-1).mean(-1, keepdim=True)
    return torch.cat([votes @ boxes / votes.sum(-1, keepdim=True).clamp(min=1e-12), score], -1)


def _accept_plain_names(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The only member may be an ensemble, whose own names start as this module's do."""
    member, own = prefix + _ONLY_MEMBER, module.state_dict(prefix=prefix)
    plain = [name for name in state if name.startswith(prefix) and name not in own]
    state.update({member + name.removeprefix(prefix): state.pop(name) for name in plain})

"""Losses on class labels, any of which may be unknown, and on a teacher's answers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.network_outputs import NetworkOutputs
from demur.system.errors import DemurError
from demur.targets import UNKNOWN


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """Labels (B, T) as (B, T, K): zeros if unknown. A binary label between 0 and 1 is a mixture of two images."""
    labels = labels.float()[..., None]
    return (1 - (labels - torch.arange(classes, device=labels.device)).abs()).clamp(min=0) * (labels != UNKNOWN)


def flsd53(log_probabilities: Tensor) -> Tensor:
    """``-(1 - p)^gamma log p``, with gamma 5 where p < 0.2 and else 3 (Mukhoti and others, arXiv:2002.09437)."""
    probabilities = log_probabilities.exp()
    return -((1 - probabilities) ** torch.where(probabilities < 0.2, 5, 3)) * log_probabilities


class ClassLoss(nn.Module):
    """The mean over targets of each one's loss on the rows where it is known, summed over members.

    "logits" are (B, T, K), or (B, T, members, K) with "members" (B, members) in the truth saying whom a row teaches.
    The truth's "site_offset" (B, T, K), if it has one, is added to them; see `demur.data.TrainingRows`.

    Args:
        kind: "cross_entropy" or "flsd53".
        weights: (T, K), such as inverse class frequencies.
        exclusive: the logits come from one softmax over the targets, whose cross-entropy is the true finding's term.
            The loss is then its mean over the rows, weighted by each true finding's ``weights[t][1]``.
    """

    def __init__(
        self, kind: str = "cross_entropy", weights: Sequence[Sequence[float]] | None = None, exclusive: bool = False
    ) -> None:
        super().__init__()
        if kind not in ("cross_entropy", "flsd53"):
            raise DemurError(f'the loss is "{kind}", but must be cross_entropy or flsd53')
        self.kind = kind
        self.weights = weights
        self.exclusive = exclusive

    def forward(self, outputs: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> Tensor:
        logits = outputs["logits"].float()
        logits = logits if logits.ndim == 4 else logits[:, :, None]
        if "site_offset" in truth:
            logits = logits + truth["site_offset"][:, :, None]
        shares = class_shares(truth["label"], logits.shape[-1])[:, :, None]
        if "members" in truth:
            shares = shares * truth["members"][:, None, :, None]
        logs = functional.log_softmax(logits, -1)
        weighted = shares if self.weights is None else shares * shares.new_tensor(self.weights)[:, None]
        losses = weighted * (flsd53(logs) if self.kind == "flsd53" else -logs)
        if self.exclusive:
            return (losses[..., 1].sum((0, 1)) / weighted[..., 1].sum((0, 1)).clamp(min=1e-6)).sum()
        return (losses.sum((0, 3)) / shares.sum((0, 3)).clamp(min=1)).sum(1).mean()


_TEMPERATURE = 2.0


def distillation_loss(student: NetworkOutputs[Tensor], teacher: NetworkOutputs[Tensor]) -> Tensor:
    """How far a student's answers are from a teacher's (Hinton and others, arXiv:1503.02531), for the same targets.

    Between logits it is ``T^2 KL(teacher || student)`` at the temperature T. The teacher's samples or members count
    through their mean probability, and each of the student's is held to that. Where either head is evidential, it is
    the squared difference of the expected grades.
    """
    if "nig" in (student.head, teacher.head):
        return (_expected_grades(student) - _expected_grades(teacher).mean(2, keepdim=True)).square().mean()
    softened = (_by_sample(student.answer) / _TEMPERATURE).log_softmax(-1)
    taught = (_by_sample(teacher.answer) / _TEMPERATURE).softmax(-1).mean(2, keepdim=True)
    return _TEMPERATURE**2 * nn.functional.kl_div(softened, taught, reduction="none").sum(-1).mean()


def _by_sample(answer: Tensor) -> Tensor:
    """(B, T, samples, values), in float32."""
    return answer.float() if answer.ndim == 4 else answer.float()[:, :, None]


def _expected_grades(outputs: NetworkOutputs[Tensor]) -> Tensor:
    """(B, T, samples)"""
    answer = _by_sample(outputs.answer)
    if outputs.head == "nig":
        return answer[..., 0]
    return (answer.softmax(-1) * torch.arange(answer.shape[-1], device=answer.device)).sum(-1)

"""How far a student's answers are from a teacher's (Hinton and others, arXiv:1503.02531)."""

import torch
from torch import Tensor, nn

from demur.network_outputs import NetworkOutputs

_TEMPERATURE = 2.0


def distillation_loss(student: NetworkOutputs[Tensor], teacher: NetworkOutputs[Tensor]) -> Tensor:
    """The mean over images and targets, which must be the same in both.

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

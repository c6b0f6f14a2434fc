"""Losses of a Normal-Inverse-Gamma. `nig` is (..., 4): gamma, nu, alpha, beta; `y` and the results are (...)."""

import math

import torch
from torch import Tensor


def nig_nll(nig: Tensor, y: Tensor) -> Tensor:
    """Minus the log density at `y` of a Student-t with 2 alpha degrees of freedom, location gamma and squared
    scale ``beta (1 + nu) / (nu alpha)``. It is negative wherever that density exceeds 1."""
    gamma, nu, alpha, beta = nig.float().unbind(-1)
    w = 2 * beta * (1 + nu)
    return (
        0.5 * torch.log(math.pi / nu)
        - alpha * torch.log(w)
        + (alpha + 0.5) * torch.log(nu * (y - gamma) ** 2 + w)
        + torch.lgamma(alpha)
        - torch.lgamma(alpha + 0.5)
    )


def nig_kl(nig: Tensor, prior: tuple[float, float, float, float]) -> Tensor:
    """KL(nig || prior): that of the inverse gammas, plus the expected one of the normals."""
    gamma, nu, alpha, beta = nig.float().unbind(-1)
    gamma0, nu0, alpha0, beta0 = prior
    return (
        alpha0 * torch.log(beta / beta0)
        - torch.lgamma(alpha)
        + math.lgamma(alpha0)
        + (alpha - alpha0) * torch.digamma(alpha)
        - (beta - beta0) * alpha / beta
        + 0.5 * (nu0 / nu - torch.log(nu0 / nu) - 1)
        + 0.5 * nu0 * (gamma - gamma0) ** 2 * alpha / beta
    )


def evidence_penalty(nig: Tensor, y: Tensor) -> Tensor:
    """``|y - gamma| (2 nu + alpha)``: evidence costs in proportion to the error."""
    gamma, nu, alpha, _ = nig.float().unbind(-1)
    return (y - gamma).abs() * (2 * nu + alpha)


def shifted_by_prior(nig: Tensor, offset: Tensor) -> Tensor:
    """`nig`, with gamma moved as far as adding `offset` (..., K) to the grades' logits moves the expected grade.

    The logits are those of a normal around gamma with the aleatoric variance, so a sure grade hardly moves.
    """
    gamma, _, alpha, beta = nig.detach()[..., None].unbind(-2)
    grades = torch.arange(offset.shape[-1], device=nig.device)
    logits = -0.5 * (grades - gamma).square() * (alpha - 1) / beta
    shift = (((logits + offset).softmax(-1) - logits.softmax(-1)) * grades).sum(-1, keepdim=True)
    return torch.cat([nig[..., :1] + shift, nig[..., 1:]], -1)

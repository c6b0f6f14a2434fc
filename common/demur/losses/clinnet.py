"""The objective of ClinNet, and the losses of its Normal-Inverse-Gamma.

`nig` is (..., 4): gamma, nu, alpha, beta. `y` and the losses of it are (...).
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.network_outputs import NetworkOutputs
from demur.system.errors import DemurError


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


class ClinNetLoss(nn.Module):
    """A term for each part that the network has, in float32 whatever the network computes in.

    Args:
        regulariser: "kl" (to `prior`), "evidence" or "none".
        prior: gamma, nu, alpha and beta of a broad Normal-Inverse-Gamma.
        squared_error_weight: keeps gamma learning where a high predicted variance starves it of gradient.
        label_jitter: the likelihood sees labels moved at random by up to this much, or it could collapse onto
            the whole numbers.
        prototype_weight: of the cross-entropy that pulls a descriptor to its own grade's prototype.
        side_weight: of the term that ties the first attention map to the medial half, where the side is known.
        ordinal_weight: of `ranked_probability_score`, which a softmax head adds to its cross-entropy.
    """

    def __init__(
        self,
        regulariser: str = "kl",
        regulariser_weight: float = 0.01,
        prior: Sequence[float] = (2.0, 0.01, 1.1, 2.0),
        likelihood_weight: float = 1.0,
        squared_error_weight: float = 1.0,
        label_jitter: float = 0.25,
        prototype_weight: float = 0.5,
        prototype_temperature: float = 0.2,
        side_weight: float = 0.1,
        ordinal_weight: float = 2.0,
    ) -> None:
        super().__init__()
        if regulariser not in ("kl", "evidence", "none"):
            raise DemurError(f'regulariser is "{regulariser}", but must be kl, evidence or none')
        self.regulariser = regulariser
        self.regulariser_weight = regulariser_weight
        gamma, nu, alpha, beta = prior
        self.prior = (gamma, nu, alpha, beta)
        self.likelihood_weight = likelihood_weight
        self.squared_error_weight = squared_error_weight
        self.label_jitter = label_jitter
        self.prototype_weight = prototype_weight
        self.prototype_temperature = prototype_temperature
        self.side_weight = side_weight
        self.ordinal_weight = ordinal_weight

    def forward(self, outputs: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> Tensor:
        """`truth` has "label" (B, 1), and "side" (B,): 1 for a left knee as shown, -1 for a right one, else 0."""
        if truth["label"].shape[1] != 1:
            raise DemurError("ClinNet learns one graded target; use HybridNet for several, or a bundle for each")
        typed, grade = NetworkOutputs.of(outputs), truth["label"][:, 0]
        offset = truth["site_offset"][:, 0] if "site_offset" in truth else None
        with torch.autocast(grade.device.type, enabled=False):
            if typed.head == "nig":
                nig = typed.answer[:, 0].float()
                loss = self._evidential(nig if offset is None else shifted_by_prior(nig, offset), grade.float())
            else:
                logits = typed.answer[:, 0].float() + (0 if offset is None else offset)
                ordinal = ranked_probability_score(logits.softmax(1), grade).mean()
                loss = functional.cross_entropy(logits, grade) + self.ordinal_weight * ordinal
            if "similarity" in outputs:
                logits = outputs["similarity"].float() / self.prototype_temperature + (0 if offset is None else offset)
                loss = loss + self.prototype_weight * functional.cross_entropy(logits, grade)
            if typed.attention is not None and typed.attention.shape[1] == 2:
                loss = loss + self.side_weight * side_loss(typed.attention.float(), truth["side"])
        return loss

    def _evidential(self, nig: Tensor, y: Tensor) -> Tensor:
        jittered = y + self.label_jitter * (2 * torch.rand_like(y) - 1)
        loss = nig_nll(nig, jittered)
        if self.regulariser != "none":
            penalty = nig_kl(nig, self.prior) if self.regulariser == "kl" else evidence_penalty(nig, y)
            loss = loss + self.regulariser_weight * penalty
        return (self.likelihood_weight * loss + self.squared_error_weight * (nig[:, 0] - y) ** 2).mean()


def ranked_probability_score(probabilities: Tensor, grade: Tensor) -> Tensor:
    """``sum_k (P(grade <= k) - [grade <= k])^2`` for `probabilities` (B, K), as (B,).

    A far miss costs more than a near one. It is a proper score (Epstein, Journal of Applied Meteorology, 1969), so it
    does not distort the probabilities.
    """
    reached = grade[:, None] <= torch.arange(probabilities.shape[1], device=grade.device)
    return (probabilities.cumsum(1) - reached.float()).square().sum(1)


def side_loss(attention: Tensor, side: Tensor) -> Tensor:
    """Minus the log of each branch's mass on its own half. A left knee's medial half is the picture's left."""
    width = attention.shape[-1]
    on_left = (width / 2 - torch.arange(width, device=attention.device)).clamp(0, 1)
    left = (attention * on_left).sum((2, 3))
    own = torch.where(torch.stack([side > 0, side < 0], 1), left, 1 - left)
    return -(own.clamp(min=1e-4).log().mean(1) * side.abs()).mean()

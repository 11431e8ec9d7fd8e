"""The score of draws: how their log weights change with the parameters of the density and the region."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.gradients.attach import FIXED_MANIFOLD, first_order, manifold_moves, refusal, wants_gradient, zeroed
from torchgeowalk.regions import Region
from torchgeowalk.target import Target

_CLIFF = (
    "log_prob is -inf next to the draws. If that edge moves with the parameters, the gradient has a boundary term "
    "that cannot be seen. Describe the support with gw.Sublevel, or with gw.Region if it is fixed."
)
_STALE = "log_prob has changed since these draws were made, so they give no gradient. Sample again."


@dataclass(frozen=True)
class Score:
    """With ``s`` the score, ∇ log Z = E ∇s, and ∇ E f = E ∇f + Cov(f, ∇s)."""

    target: Target
    #: The user's own region, whose tensors carry gradients.
    region: Region | None
    #: Whether ``log_prob`` was seen to be ``-inf`` near the draws.
    cliff: bool

    def _moving_region(self, probe: Tensor) -> Region | None:
        if self.region is None or not self.region.has_levels or not torch.is_grad_enabled():
            return None
        region = self.region.renewed(self.target.batch)
        return region if region.levels(probe).requires_grad else None

    def _moving_density(self, probe: Tensor) -> bool:
        return self.target.function is not None and wants_gradient(lambda: self.target.values(probe))

    def effort(self, points: Tensor) -> float:
        """The rough variance of one draw's score, against the square of its mean: 0 if none is needed."""
        probe = points[:, :2, :1].to(self.target.beta.device)
        if manifold_moves(self.target.manifold, self.target.beta):
            return 1
        return 16 if self._moving_region(probe) else 4 * self._moving_density(probe)

    def __call__(self, points: Tensor, log_prob: Tensor) -> Tensor | None:
        """Zeros ``(problems, walkers, draws)`` with the score's gradient, or ``None`` if nothing needs one."""
        if not self.effort(points):
            return None
        target, terms, device = self.target, [], self.target.beta.device
        points, log_prob = points.to(device), log_prob.to(device)
        probe = points[:, :2, :1]
        if manifold_moves(target.manifold, target.beta):
            return refusal(log_prob, FIXED_MANIFOLD).expand_as(log_prob)
        if self._moving_density(probe):
            values = target.values(points)
            terms.append(zeroed(values))
            change = values.detach() - log_prob
            rounding = 16 * torch.finfo(target.beta.dtype).eps * log_prob.abs().max()
            if self.cliff or not (change - change.mean((1, 2), keepdim=True)).abs().mean() <= 0.01 + rounding:
                terms.append(refusal(log_prob, _CLIFF if self.cliff else _STALE).expand_as(values))
        if region := self._moving_region(probe):
            terms.append(_boundary_term(region.levels(points)))
        return torch.stack([term.to(log_prob.dtype) for term in terms]).sum(0) if terms else None


def log_mean_weight(scores: Tensor) -> Tensor:
    """Zeros ``(problems,)`` with the derivatives of log Z."""
    return scores.double().exp().mean((1, 2)).log().to(scores.dtype)


def _boundary_term(levels: Tensor) -> Tensor:
    """The score of the constraints ``levels <= 0``: minus each level, times a delta function at its boundary.

    The delta is a one-sided kernel of the third order, over a shell whose depth follows each level's spread.
    """
    depth = -levels.detach()
    flat = depth.flatten(1, 2)
    width = torch.minimum(0.75 * flat.std(1), flat.median(1).values)[:, None, None].clamp_min(1e-30)
    u = depth / width
    kernel = torch.where(u < 1, 9 - 36 * u + 30 * u * u, 0) / width
    return -(kernel * first_order(levels, "a region's boundary")).sum(-1)

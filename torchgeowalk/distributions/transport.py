"""How Bingham draws must move, to first order, to follow a change of the matrix. It gives pathwise gradients.

Coordinates are along the eigenvectors, in rising order of eigenvalue. Given the others, any two of them lie on a
circle, where twice their angle has a von Mises law.

- A change off the diagonal only alters that law for its own pair, and a turn within the circle follows it.
- A change on the diagonal also moves mass between circles. Up to n = 4 a point is two circles at most, so it suffices
  to keep three quantiles: that of u, the squared length outside the top pair, and that of each angle given u.

Nothing divides by a gap between eigenvalues. Everything is in float64, and only the change carries gradients.
"""

import torch
from torch import Tensor

from torchgeowalk.distributions.polar_angle import angle_slopes
from torchgeowalk.distributions.quadrature import GaussLegendre
from torchgeowalk.numerics import TINY

MOST_COORDINATES = 4
_DECAY = 36.0  # e-folds of the density of u, beyond which its mass is below rounding
_RULE = GaussLegendre(48)  # in log u, since its density has two scales that may be far apart


def displacement(x: Tensor, gaps: Tensor, mean: Tensor, change: Tensor) -> Tensor:
    """Of draws ``(..., n)``, for a symmetric ``change`` ``(..., n, n)``. ``mean`` is that of their squares."""
    squares = x.square()
    exponent = ((gaps.unsqueeze(-1) - gaps.unsqueeze(-2)) * squares.unsqueeze(-2)).clamp_min(TINY)
    turns = (change * squares.unsqueeze(-2) * (-exponent).expm1() / -exponent).triu(1)
    off_diagonal = ((turns - turns.mT) * x.unsqueeze(-2)).sum(-1)

    rises = change.diagonal(dim1=-2, dim2=-1)
    if x.shape[-1] == 2:
        return off_diagonal + _within_block(x, gaps, rises, torch.zeros_like(x[..., :1]))
    shift = (_mass_slopes(squares[..., :-2].sum(-1), gaps, mean) * (rises - rises[..., -1:])).sum(-1, keepdim=True)
    lower = _within_block(x[..., :-2], gaps[..., :-2], rises[..., :-2], shift)
    return off_diagonal + torch.cat([lower, _within_block(x[..., -2:], gaps[..., -2:], rises[..., -2:], -shift)], -1)


def _within_block(x: Tensor, gaps: Tensor, rises: Tensor, shift: Tensor) -> Tensor:
    """Of one coordinate or a pair, whose eigenvalues change by ``rises`` and whose squared length by ``shift``."""
    mass = x.square().sum(-1, keepdim=True).clamp_min(TINY)
    stretch = x * shift / (2 * mass)
    if x.shape[-1] == 1:
        return stretch
    low, high, gap = x[..., :1], x[..., 1:], gaps[..., :1] - gaps[..., 1:]
    kappa, kappa_change = mass * gap / 2, (mass * rises.diff() + gap * shift) / 2
    slopes = angle_slopes(2, kappa, _circle(kappa)[1], low.abs() / high.abs().clamp_min(TINY))
    return stretch + torch.cat([high, -low], -1) * ((low * high).sign() * slopes / 2 * kappa_change)


def _mass_slopes(u: Tensor, gaps: Tensor, mean: Tensor) -> Tensor:
    """The derivatives ``(..., n)`` of ``u`` in the eigenvalues, at a fixed quantile."""
    nodes, weights = _RULE.like(u)
    u = u.clamp_min(TINY).unsqueeze(-1)
    span = ((u + _DECAY / gaps[..., -3:-2].abs()).clamp_max(1) / u).log()
    w = torch.cat([u, u * (span * nodes).exp()], -1)
    lower_log, lower_squares = _block(w, gaps[..., :-2])
    upper_log, upper_squares = _block(1 - w, gaps[..., -2:])
    log_density = lower_log + upper_log
    masses = (log_density[..., 1:] - log_density[..., :1]).exp() * w[..., 1:] * span * weights
    scores = torch.stack([*lower_squares, *upper_squares], -2)[..., 1:] - mean.unsqueeze(-1)
    return (scores * masses.unsqueeze(-2)).sum(-1)


def _block(mass: Tensor, gaps: Tensor) -> tuple[Tensor, list[Tensor]]:
    """For one coordinate or a pair with this squared length: its log weight, and the mean of each square."""
    if gaps.shape[-1] == 1:
        return -gaps * mass - mass.log() / 2, [mass]
    weight, deficit = _circle(mass * (gaps[..., :1] - gaps[..., 1:]) / 2)
    return weight.log() - gaps[..., 1:] * mass, [mass * deficit / 2, mass * (1 - deficit / 2)]


def _circle(kappa: Tensor) -> tuple[Tensor, Tensor]:
    """For a von Mises law: the mean of exp(κ (cos θ - 1)) over uniform angles, and its own mean of 1 - cos θ."""
    weight = torch.special.i0e(kappa)
    return weight, 1 - torch.special.i1e(kappa) / weight

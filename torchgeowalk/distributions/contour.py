"""The normaliser and the moments of a Bingham law, from an inverse Laplace transform.

For ``gaps`` λ ≥ 0, the mean of exp(-Σ λᵢ xᵢ²) over the unit sphere in Rⁿ is Γ(n/2) / 2πi ∫ eˢ Π (s + λᵢ)^(-1/2) ds. The
path is a hyperbola through the saddle point. It leans left by less than 45°, so the integrand is nowhere larger than
at the saddle and nothing cancels, whatever the gaps are. The trapezoid rule then converges geometrically. Moments put
factors of 1 / (s + λᵢ) under the integral, so equal eigenvalues are no special case.

Everything here is in float64, and carries no gradients. Complex numbers are pairs, which the compiler can fuse.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_NEWTON_STEPS = 12  # for the saddle point: they reach rounding error
_LEAN = math.pi / 8  # of the asymptotes from the vertical: midway between 0 and 45°, where the integrand stays small
_NODES, _SPACING = 72, 0.075  # along half the hyperbola: they give twelve digits


class Squares(NamedTuple):
    """Facts about the squares of a draw's coordinates along the eigenvectors."""

    #: The log of the mean of exp(-Σ λᵢ xᵢ²) over the uniform law, ``(...)``.
    log_mass: Tensor
    #: ``(..., n)`` and ``(..., n, n)``.
    mean: Tensor
    covariance: Tensor


def saddle_point(gaps: Tensor) -> Tensor:
    """The root ``(..., 1)`` of Σ 1 / (s + λᵢ) = 2, which is in [1/2, n/2] if the least gap is 0."""
    s = torch.full_like(gaps[..., :1], 0.5)
    for _ in range(_NEWTON_STEPS):  # on the reciprocal of the sum, which is concave, so they rise to the root
        inverse = (s + gaps).reciprocal()
        total = inverse.sum(-1, keepdim=True)
        s = s + total * (total / 2 - 1) / inverse.square().sum(-1, keepdim=True)
    return s


def square_moments(gaps: Tensor, saddle: Tensor) -> Squares:
    poles = saddle + gaps
    width = (poles.pow(-2).sum(-1, keepdim=True) / 2).rsqrt()  # of the integrand at the saddle
    t = (torch.arange(_NODES, dtype=gaps.dtype, device=gaps.device) + 0.5) * _SPACING
    sin, cos = math.sin(_LEAN) * width, math.cos(_LEAN) * width
    x, y = sin * (1 - t.cosh()), cos * t.sinh()  # s less the saddle point, (..., nodes)

    u, v = 1 + x.unsqueeze(-2) / poles.unsqueeze(-1), y.unsqueeze(-2) / poles.unsqueeze(-1)  # (..., n, nodes)
    squares = u * u + v * v
    size, phase = (x - squares.log().sum(-2) / 4).exp(), y - torch.atan2(v, u).sum(-2) / 2
    weights = _times((size * phase.cos(), size * phase.sin()), (cos * t.cosh(), sin * t.sinh()))  # with ds / i dt
    total = weights[0].sum(-1, keepdim=True)
    log_mass = (total * (_SPACING / math.pi)).log() + saddle - poles.log().sum(-1, keepdim=True) / 2
    weights = (weights[0] / total).unsqueeze(-2), (weights[1] / total).unsqueeze(-2)

    scale = 0.5 / (squares * poles.unsqueeze(-1))
    factors = u * scale, -v * scale  # 1 / 2 (s + λ)
    weighted = _times(weights, factors)
    mean, own = weighted[0].sum(-1), 2 * _times(weighted, factors)[0].sum(-1)
    centred = factors[0] - mean.unsqueeze(-1), factors[1]
    weighted = _times(weights, centred)
    covariance = weighted[0] @ centred[0].mT - weighted[1] @ centred[1].mT + torch.diag_embed(own)
    return Squares(log_mass.squeeze(-1) + math.lgamma(gaps.shape[-1] / 2), mean, covariance)


def _times(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]

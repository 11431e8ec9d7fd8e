"""The normaliser of the von Mises-Fisher law and its derivatives, which are ratios of Bessel functions.

Debye's expansion of I_ν(κ) is uniform in κ, and accurate once ν is large. Smaller orders follow from a recurrence,
which is stable downwards. Every quantity that tends to 0 is computed as such, never as a difference from 1.
"""

import math
from typing import NamedTuple

import numpy
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from torchgeowalk.manifolds.linalg import Constant

_LEAST_ORDER, _TERMS = 10, 10  # of Debye's expansion: together they give eleven digits
_ASYMPTOTIC = 1e5  # κ / n beyond which two terms in 1 / κ give the variance more digits than its identity keeps


def _debye_polynomials() -> Tensor:
    """Row k holds the coefficients of U_k(p), by its defining recurrence."""
    table, p, u = numpy.zeros((_TERMS + 1, 3 * _TERMS + 1)), Polynomial([0, 1]), Polynomial([1])
    for row in table:
        row[: len(u.coef)] = u.coef
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
    return torch.from_numpy(table)


_DEBYE = Constant(_debye_polynomials())


class Cosine(NamedTuple):
    """Facts about t, the cosine of the angle between a draw and the mode."""

    #: The log of the mean of exp(κ (t - 1)) over the uniform law. Its derivatives are ``-deficit`` and ``variance``.
    log_mass: Tensor
    mean: Tensor
    #: 1 less the mean.
    deficit: Tensor
    variance: Tensor


def cosine_moments(n: int, kappa: Tensor) -> Cosine:
    """On the unit sphere in Rⁿ, for float64 concentrations that carry no gradients."""
    steps = max(0, math.ceil(_LEAST_ORDER - (n / 2 - 1)))
    log_mass, mean_over_kappa, deficit = _debye(n / 2 - 1 + steps, kappa)
    square = kappa * kappa
    for step in reversed(range(steps)):  # from the sphere in R^(size + 2) to that in R^size
        size = n + 2 * step
        growth = (square * mean_over_kappa).add_(size)
        log_mass = log_mass.add_((growth / size).log_())
        mean_over_kappa = growth.reciprocal_()
        deficit = (size - kappa * deficit) * mean_over_kappa
    variance = torch.where(
        kappa > _ASYMPTOTIC * n,
        (n - 1) / 2 / square * (1 - (n - 3) / 2 / kappa),
        deficit * (2 - deficit) - (n - 1) * mean_over_kappa,
    )
    return Cosine(log_mass, kappa * mean_over_kappa, deficit, variance)


def _debye(order: float, kappa: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log mass, the mean over κ, and the deficit."""
    root = (kappa * kappa + order**2).sqrt()
    degrees = torch.arange(3 * _TERMS + 1, dtype=kappa.dtype, device=kappa.device)
    coefficients = order ** -degrees[: _TERMS + 1] @ _DEBYE.like(kappa)
    p = (order / root).reshape(1, -1)
    powers = torch.ones_like(p)
    while len(powers) < len(degrees):
        powers, p = torch.cat([powers, powers * p]), p * p
    sums = torch.stack([coefficients, degrees * coefficients]) @ powers[: len(degrees)]
    series, slope = sums.reshape(2, *kappa.shape)
    correction = (0.5 + slope / series) / (root * root)
    inverse = (root + order).reciprocal()
    excess = kappa * kappa * inverse / order  # root / order - 1
    deficit = (order + order**2 / (root + kappa)) * inverse  # to leading order
    log_mass = (series / coefficients.sum()).log() - kappa * deficit - order * (excess / 2).log1p() - excess.log1p() / 2
    return log_mass, inverse - correction, deficit + kappa * correction

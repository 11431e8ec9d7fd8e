import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.distributions.base import ParametricDistribution, as_parameters
from torchgeowalk.distributions.bessel import cosine_moments
from torchgeowalk.distributions.increments import increment
from torchgeowalk.distributions.placement import around
from torchgeowalk.distributions.polar_angle import angle_slopes, cos_and_sin, draw_tangents
from torchgeowalk.distributions.support import Finite, Support
from torchgeowalk.manifolds import Sphere, linalg, spectral


class VonMisesFisher(ParametricDistribution):
    """The law on the unit sphere in Rⁿ with a density proportional to ``exp(concentration * loc @ x)``.

    ``rsample`` has unbiased gradients in both parameters, by implicit reparametrisation of the angle to ``loc``.

    Args:
        loc: The mode, unit vectors ``(..., n)``, with n at least 2.
        concentration: ``(...)``, at least 0, which is the uniform law.
        validate_args: Whether to check the parameters and points, which reads from their device.

    Example:
        >>> law = VonMisesFisher(torch.tensor([0.0, 0.0, 1.0]), torch.tensor([1.0, 50.0]))
        >>> law.rsample((10,)).shape, round(float(law.mean[1, 2]), 3)
        (torch.Size([10, 2, 3]), 0.98)

    References:
        Wood (1994), Simulation of the von Mises Fisher distribution, Comm. Statist. Simulation Comput. 23(1).
        Figurnov, Mohamed and Mnih (2018), Implicit reparameterization gradients, NeurIPS.
    """

    has_rsample = True

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        loc, concentration = as_parameters(loc=loc, concentration=concentration)
        if loc.ndim < 1 or loc.shape[-1] < 2:
            raise ValueError(f"loc must be unit vectors (..., n) with n at least 2, got shape {tuple(loc.shape)}.")
        super().__init__(Sphere(loc.shape[-1]), validate_args, loc=loc, concentration=concentration)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {"loc": Support(self.manifold), "concentration": Finite(0, closed=True)}

    @property
    def loc(self) -> Tensor:
        return self._parameter("loc")

    @property
    def concentration(self) -> Tensor:
        return self._parameter("concentration")

    @property
    def mode(self) -> Tensor:
        return self._points_per_law(self._direction())

    @property
    def mean(self) -> Tensor:
        """The expectation of a draw, which lies inside the sphere."""
        return self._points_per_law(self._cosine(self._kappa(), 1)[1].unsqueeze(-1) * self._direction())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        n, kappa = self.event_shape[0], self._kappa()
        fixed = kappa.detach()
        tangents = draw_tangents(n, fixed, torch.Size((*sample_shape, *self.batch_shape)), self._dtype)
        cos, sin = cos_and_sin(tangents)
        if spectral.differentiable(kappa):
            slopes = angle_slopes(n, fixed, cosine_moments(n, fixed).deficit, tangents)
            turn = slopes * increment(kappa, 1).to(self._dtype)
            cos, sin = cos - sin * turn, sin + cos * turn
        return around(_unit(self._given["loc"].to(self._dtype)), cos, sin)

    def unnormalized_log_prob(self, value: Tensor) -> Tensor:
        """``concentration * loc @ value``, unchecked and in the tensors' own precision: cheapest for a sampler."""
        loc = self._given["loc"]
        return self.concentration * (value @ loc if loc.ndim == 1 else (value * loc).sum(-1))

    def _kappa(self) -> Tensor:
        """NaN where it is negative, for when validation is off."""
        kappa = self._given["concentration"].double()
        return torch.where(kappa < 0, math.nan, kappa)

    def _direction(self) -> Tensor:
        return _unit(self._given["loc"].double())

    def _cosine(self, kappa: Tensor, order: int) -> tuple[Tensor, Tensor, Tensor]:
        """The log mass of ``bessel.Cosine``, with ``order`` derivatives; its mean and its deficit, with one."""
        known, step = cosine_moments(self.event_shape[0], kappa.detach()), increment(kappa, order)
        shift = known.variance * step
        return known.log_mass + step * (shift / 2 - known.deficit), known.mean + shift, known.deficit - shift

    def _log_ratio(self, x: Tensor) -> Tensor:
        kappa = self._kappa()
        return -kappa * _fall(_unit(x), self._direction()) - self._cosine(kappa, 2)[0]

    def _divergence_from_uniform(self) -> Tensor:
        kappa = self._kappa()
        fixed = kappa.detach()
        known = cosine_moments(self.event_shape[0], fixed)
        return fixed * (known.variance * increment(kappa, 1) - known.deficit) - known.log_mass

    def _divergence_of_uniform(self) -> Tensor:
        kappa = self._kappa()
        return kappa + self._cosine(kappa, 2)[0]

    def _divergence(self, other: "VonMisesFisher") -> Tensor:
        kappa, others = self._kappa(), other._kappa()
        log_mass, mean, deficit = self._cosine(kappa, 1)
        turned = others * mean * _fall(self._direction(), other._direction())
        return (others - kappa) * deficit + turned + (self._cosine(others, 2)[0] - log_mass)


def _unit(x: Tensor) -> Tensor:
    return x * linalg.dot(x, x).rsqrt()


def _fall(x: Tensor, y: Tensor) -> Tensor:
    """1 less the cosine between unit vectors, with all its digits."""
    return (x - y).square().sum(-1) / 2

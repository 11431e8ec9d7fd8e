import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.distributions import heat_kernel
from torchgeowalk.distributions.base import ParametricDistribution, as_parameters
from torchgeowalk.distributions.increments import increment
from torchgeowalk.distributions.rejection import rejection_sample
from torchgeowalk.distributions.rotations import nearest_rotation, rotation_of
from torchgeowalk.distributions.support import Finite, Support
from torchgeowalk.manifolds import SpecialOrthogonal, linalg, spectral


class IsotropicGaussian(ParametricDistribution):
    """The heat kernel on SO(3): the law of Brownian motion from ``loc``, after the time ``scale ** 2``.

    The product of two draws is a draw whose squared scale is the sum of theirs. ``rsample`` has unbiased gradients in
    both parameters: as the scale grows, draws move along the probability flow of the heat equation.

    Args:
        loc: The mode, rotations ``(..., 3, 3)``.
        scale: ``(...)``, positive. While it is small, it is the standard deviation about each axis, in radians.
        validate_args: Whether to check the parameters and points, which reads from their device.

    Example:
        >>> law = IsotropicGaussian(torch.eye(3), 0.5)
        >>> law.rsample((10,)).shape, round(float(law.entropy()), 3)
        (torch.Size([10, 3, 3]), 2.084)

    References:
        Nikolayev and Savyolova (1997), Normal distribution on the rotation group SO(3), Textures Microstruct. 29.
    """

    has_rsample = True

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        loc, scale = as_parameters(loc=loc, scale=scale)
        if loc.shape[-2:] != (3, 3):
            raise ValueError(f"loc must be rotation matrices (..., 3, 3), got shape {tuple(loc.shape)}.")
        super().__init__(SpecialOrthogonal(3), validate_args, loc=loc, scale=scale)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {"loc": Support(self.manifold), "scale": Finite(0)}

    @property
    def loc(self) -> Tensor:
        return self._parameter("loc")

    @property
    def scale(self) -> Tensor:
        return self._parameter("scale")

    @property
    def mode(self) -> Tensor:
        return self._points_per_law(self._rotation())

    @property
    def mean(self) -> Tensor:
        """The expectation of a draw, which is not a rotation."""
        return self._points_per_law((-self._scale().square()).exp()[..., None, None] * self._rotation())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, scale = (*sample_shape, *self.batch_shape), self._scale()
        fixed = scale.detach()
        rows = fixed.expand(shape).reshape(-1, 1)
        angles = rejection_sample(heat_kernel.propose, rows, 1 / heat_kernel.ENVELOPE).reshape(shape)
        if spectral.differentiable(scale):
            angles = angles - fixed * heat_kernel.log_kernel_slope(angles, fixed.square()) * increment(scale, 1)
        z, half = torch.randn(*shape, 3, dtype=fixed.dtype, device=fixed.device), angles.unsqueeze(-1) / 2
        turn = rotation_of(torch.cat([half.cos(), half.sin() * z / linalg.norm(z)], -1))
        return linalg.matmul(self._rotation(), turn).to(self._dtype)

    def _scale(self) -> Tensor:
        """NaN where it is not positive, for when validation is off."""
        scale = self._given["scale"].double()
        return torch.where(scale > 0, scale, math.nan)

    def _rotation(self) -> Tensor:
        return nearest_rotation(self._given["loc"].double())

    def _log_ratio(self, x: Tensor) -> Tensor:
        loc, x = self._rotation(), nearest_rotation(x)
        fall = (x - loc).square().sum((-1, -2)) / 8
        return heat_kernel.log_kernel(self.manifold.dist(loc, x), fall, self._scale().square())

    def _divergence_from_uniform(self) -> Tensor:
        return heat_kernel.divergence_from_uniform(self._scale())

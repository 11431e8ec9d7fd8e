from typing import Any

import torch
from torch import Tensor

from torchgeowalk.distributions.base import as_parameters
from torchgeowalk.distributions.quadratic_law import QuadraticLaw
from torchgeowalk.manifolds import Sphere


class Bingham(QuadraticLaw):
    """The law on the unit sphere in Rⁿ with a density proportional to ``exp(x @ matrix @ x)``: a law of axes, ±x.

    Up to n = 4, which covers quaternions, ``rsample`` has unbiased gradients. Beyond, there is only ``sample``.

    Args:
        matrix: ``(..., n, n)``, with n at least 2. Only its symmetric part counts, and adding a multiple of the
            identity changes nothing. The mode is the eigenvector of its largest eigenvalue.
        validate_args: Whether to check the matrix and points, which reads from their device.

    Example:
        >>> law = Bingham(torch.tensor([0.0, 0.0, 10.0]).diag())
        >>> law.sample((10,)).shape, round(float(law.covariance_matrix[2, 2]), 3)
        (torch.Size([10, 3]), 0.893)

    References:
        Bingham (1974), An antipodally symmetric distribution on the sphere, Ann. Statist. 2(6).
        Kent, Ganeiber and Mardia (2018), A new unified approach for the simulation of a wide class of directional
        distributions, J. Comput. Graph. Statist. 27(2).
    """

    def __init__(self, matrix: Any, validate_args: bool | None = None) -> None:
        (matrix,) = as_parameters(matrix=matrix)
        if matrix.ndim < 2 or not 2 <= matrix.shape[-1] == matrix.shape[-2]:
            raise ValueError(f"matrix must be square, (..., n, n) with n at least 2, got shape {tuple(matrix.shape)}.")
        super().__init__(Sphere(matrix.shape[-1]), matrix, validate_args)

    @property
    def mode(self) -> Tensor:
        """One of the modes, of which there are at least two."""
        return self._points_per_law(self._form().mode())

    @property
    def mean(self) -> Tensor:
        return self._points_per_law(0 * self._given["matrix"][..., 0])

    @property
    def covariance_matrix(self) -> Tensor:
        """The mean of xxᵀ, ``(..., n, n)``."""
        return self._form().scatter().to(self._dtype).expand(self.matrix.shape)

    def unnormalized_log_prob(self, value: Tensor) -> Tensor:
        """``value @ matrix @ value``, with no checks and in the tensors' own precision: the cheapest for a sampler."""
        return _quadratic(self.matrix, value)

    def _symmetric(self, matrix: Tensor) -> Tensor:
        return (matrix + matrix.mT) / 2

    def _log_ratio(self, x: Tensor) -> Tensor:
        form = self._form()
        return _quadratic(form.matrix, x) / x.square().sum(-1) - form.log_mass()


def _quadratic(matrix: Tensor, x: Tensor) -> Tensor:
    return ((x @ matrix if matrix.ndim == 2 else torch.einsum("...i,...ij->...j", x, matrix)) * x).sum(-1)

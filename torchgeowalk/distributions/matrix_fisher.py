from typing import Any

from torch import Tensor

from torchgeowalk.distributions.base import as_parameters
from torchgeowalk.distributions.quadratic_law import QuadraticLaw
from torchgeowalk.distributions.rotations import mean_rotation, nearest_rotation, quaternion_form, rotation_of
from torchgeowalk.manifolds import SpecialOrthogonal


class MatrixFisher(QuadraticLaw):
    """The law on SO(3) with a density proportional to ``exp(trace(matrix.T @ x))``.

    Its quaternions follow a Bingham law, which gives its normaliser, its draws and their unbiased gradients.

    Args:
        matrix: Any ``(..., 3, 3)``, such as nine outputs of a network. The mode is the nearest rotation to it, and
            larger singular values make the law narrower.
        validate_args: Whether to check the matrix and points, which reads from their device.

    Example:
        >>> import torch
        >>> law = MatrixFisher(10 * torch.eye(3))
        >>> law.sample((10,)).shape, round(float(law.mean.trace()), 3)
        (torch.Size([10, 3, 3]), 2.848)

    References:
        Khatri and Mardia (1977), The von Mises-Fisher matrix distribution in orientation statistics, JRSS B 39(1).
        Prentice (1986), Orientation statistics without parametric assumptions, JRSS B 48(2).
    """

    def __init__(self, matrix: Any, validate_args: bool | None = None) -> None:
        (matrix,) = as_parameters(matrix=matrix)
        if matrix.shape[-2:] != (3, 3):
            raise ValueError(f"matrix must have shape (..., 3, 3), got {tuple(matrix.shape)}. Reshape it.")
        super().__init__(SpecialOrthogonal(3), matrix, validate_args)

    @property
    def mode(self) -> Tensor:
        """The nearest rotation to the matrix, or one of them."""
        return self._points_per_law(rotation_of(self._form().mode()))

    @property
    def mean(self) -> Tensor:
        """The expectation of a draw, which is not a rotation."""
        return self._points_per_law(mean_rotation(self._form().scatter()))

    def unnormalized_log_prob(self, value: Tensor) -> Tensor:
        """``trace(matrix.T @ value)``, with no checks and in the tensors' own precision: the cheapest for a sampler."""
        return (self.matrix * value).sum(-1).sum(-1)

    def _points(self, x: Tensor) -> Tensor:
        return rotation_of(x).to(self._dtype)

    def _symmetric(self, matrix: Tensor) -> Tensor:
        return quaternion_form(matrix)

    def _log_ratio(self, x: Tensor) -> Tensor:
        form = self._form()  # through which the whole gradient passes, so that its terms cancel in float64
        return (form.matrix * quaternion_form(nearest_rotation(x))).sum((-1, -2)) / 4 - form.log_mass()

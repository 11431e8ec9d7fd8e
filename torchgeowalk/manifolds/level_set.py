import math

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call, value_and_gradient
from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.integration import integrate
from torchgeowalk.manifolds.user_functions import closed_over, probe
from torchgeowalk.randomness import Randomness

_NEWTON_STEPS = 6  # quadratic convergence takes an error of 0.3 below the rounding of float64
_PROJECTION_STEPS = 60  # from far away, Gauss-Newton only halves the distance at each step
_SETTLED = 0.75  # the power of eps that is a negligible change, relative to the point
_RETURN = 10  # times that: rounding in two projections, and far less than the gap between two solutions
_STARTS = 64  # points from which the surface is sought
_START_SCALE = 100.0  # their sizes range from its reciprocal to it


class LevelSet(Manifold):
    """``{x in Rⁿ : constraint(x) = 0}`` with the induced metric.

    Densities are relative to surface area, not to ``δ(constraint)``. A step is one of RATTLE, kept only if the same
    projection leads back to its start. That check makes the stationary law exact at any step size.

    Args:
        constraint: Torch code from points ``(m, n)`` to ``(m,)``, or to ``(m, k)`` for ``k < n`` equations. Its
            Jacobian must have full rank on the surface.
        n: The length of a point.

    Example:
        >>> LevelSet(lambda x: (x * x * x.new_tensor([1, 4, 9])).sum(-1) - 1, 3).dim
        2

    References:
        Zappa, Holmes-Cerfon and Goodman (2018), Monte Carlo on manifolds: sampling densities and integrating functions,
        Comm. Pure Appl. Math. 71(12).
    """

    exact = False

    def __init__(self, constraint: Function, n: int) -> None:
        super().__init__()
        checks.function("constraint", constraint)
        self.function, self.shape = constraint, (checks.count("n", n, 2),)
        self.equations = probe(self.constraint, self.size).shape[-1]
        self.dim = self.shape[0] - self.equations
        if self.dim < 1:
            raise ValueError(f"constraint gives {self.equations} equations in {n} unknowns; it must give fewer.")

    def learnable(self) -> list[Tensor]:
        return closed_over(self.constraint, self.size)

    def constraint(self, x: Tensor) -> Tensor:
        return call("constraint", self.function, x, 1, wide=True).reshape(*x.shape[:-1], -1).to(x.dtype)

    def _linearize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The constraint ``(..., k)`` and its Jacobian ``(..., k, n)``."""
        copies = x.unsqueeze(-2).expand(*x.shape[:-1], self.equations, -1)

        def own_equation(y: Tensor) -> Tensor:
            return self.constraint(y).diagonal(dim1=-2, dim2=-1)

        if torch.is_grad_enabled() and spectral.differentiable(self.constraint(x)):
            value, pull = torch.func.vjp(own_equation, copies)[:2]  # slower, but both results can be differentiated
            return value, pull(torch.ones_like(value))[0]
        return value_and_gradient(own_equation, copies)

    @staticmethod
    def _correction(normals: Tensor, jacobian: Tensor, residual: Tensor) -> Tensor:
        """The combination of ``normals`` that ``jacobian`` maps to ``residual``."""
        gram = (jacobian.unsqueeze(-2) * normals.unsqueeze(-3)).sum(-1)
        return (linalg.solve(gram, residual.unsqueeze(-1)) * normals).sum(-2)

    def _tangent(self, normals: Tensor, u: Tensor) -> Tensor:
        return u - self._correction(normals, normals, (normals * u.unsqueeze(-2)).sum(-1))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._tangent(self._linearize(x)[1], u)

    def projx(self, x: Tensor) -> Tensor:
        """A nearby point of the surface by Gauss-Newton, and NaN where that finds none."""
        for _ in range(_PROJECTION_STEPS):
            residual, jacobian = self._linearize(x)
            change = self._correction(jacobian, jacobian, residual)
            x = x - change.nan_to_num(0, 0, 0)
            settled = linalg.norm(change) <= self._tolerance(x)
            if not x.is_meta and settled.all():
                break
        return torch.where(settled, x, math.nan)

    def _tolerance(self, x: Tensor) -> Tensor:
        return torch.finfo(x.dtype).eps ** _SETTLED * linalg.norm(x)

    def _project_along(self, normals: Tensor, y: Tensor, home: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's method with a fixed count: the point, and the length of the last change."""
        for _ in range(_NEWTON_STEPS):
            residual, jacobian = self._linearize(y)
            change = self._correction(normals, jacobian, residual)
            length = linalg.norm(change)
            y = torch.where(length.isfinite(), y - change, home)
        return y, length

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        y, forward = self._project_along(self._linearize(x)[1], x + v, x)
        normals = self._linearize(y)[1]
        w = self._tangent(normals, y - x)
        back, backward = self._project_along(normals, y - w, y)
        tolerance = self._tolerance(x) + self._tolerance(y)
        ok = (torch.maximum(forward, backward) <= tolerance) & (linalg.norm(back - x) <= _RETURN * tolerance)
        return torch.where(ok, y, x), torch.where(ok, w, v), ok.squeeze(-1).to(x.dtype).log()

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return integrate(self, x, v, bound, torch.positive)

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        random = Randomness(0, dtype, device)
        points = self.projx(random.normal(_STARTS, self.size) * _START_SCALE ** (2 * random.uniform(_STARTS, 1) - 1))
        found = points.isfinite().all(-1)
        if not found.is_meta and not found.any():
            raise ValueError("No point with constraint(x) = 0 was found. Check the constraint, or give one as init.")
        return points.index_select(0, found.to(dtype).argmax().unsqueeze(0))[0].detach()

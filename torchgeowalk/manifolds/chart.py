import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call, directional_derivative
from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.integration import integrate
from torchgeowalk.manifolds.parametrization import Parametrization
from torchgeowalk.manifolds.torus import wrap
from torchgeowalk.manifolds.user_functions import closed_over


def _divide(triangle: Tensor, u: Tensor, upper: bool) -> Tensor:
    return torch.linalg.solve_triangular(triangle, u.unsqueeze(-1), upper=upper).squeeze(-1)


class Chart(Manifold):
    """Coordinates ``(dim,)`` with a metric of your own.

    A step is one step of an explicit, reversible integrator. Its Jacobian enters the Metropolis filter, so the
    stationary law is exact at any step size.

    Args:
        metric: Torch code from points ``(n, dim)`` to matrices ``(n, dim, dim)``. Where one is not finite and positive
            definite, there is no manifold.
        dim: The number of coordinates.
        periods: That of each coordinate, or ``None`` for one that does not wrap; a single number serves for all. A
            periodic coordinate lies in [-period / 2, period / 2).

    Example:
        >>> def ring(x):  # a torus of revolution, in (tube angle, axial angle)
        ...     return torch.diag_embed(torch.stack([torch.ones_like(x[:, 0]), (2 + x[:, 0].cos()) ** 2], -1))
        >>> Chart(ring, 2, periods=2 * math.pi).dim
        2

    References:
        Lan, Stathopoulos, Shahbaba and Girolami (2015), Markov chain Monte Carlo from Lagrangian dynamics, J. Comput.
        Graph. Stat. 24(2).
    """

    exact = False
    has_reference = True

    def __init__(self, metric: Function, dim: int, periods: float | Sequence[float | None] | None = None) -> None:
        super().__init__()
        checks.function("metric", metric)
        self.function, self.dim = metric, checks.count("dim", dim)
        self.shape = (self.dim,)
        listed = list(periods) if isinstance(periods, Sequence) else [periods] * self.dim
        if len(listed) != self.dim:
            raise ValueError(f"periods needs a number or None for each of {self.dim} coordinates, got {periods!r}.")
        self.periods = [None if period is None else checks.positive("each period", period) for period in listed]

    @property
    def compact(self) -> bool:
        return all(self.periods)

    @property
    def free_size(self) -> int:
        return self.periods.count(None)

    def coordinate_periods(self) -> dict[int, float]:
        return {index: period for index, period in enumerate(self.periods) if period}

    def learnable(self) -> list[Tensor]:
        return closed_over(self.metric, self.dim)

    def metric(self, x: Tensor) -> Tensor:
        g = call("metric", self.function, x, 1, wide=True)
        if g.shape[x.ndim - 1 :] != (self.dim, self.dim):
            raise ValueError(f"metric must give a {self.dim} x {self.dim} matrix for each point, got {g.shape[-2:]}.")
        return g.to(x.dtype)

    def log_density(self, x: Tensor) -> Tensor:
        """Of the Riemannian volume against the coordinates; NaN where there is no manifold."""
        return linalg.cholesky(self.metric(x)).diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def projx(self, x: Tensor) -> Tensor:
        if not any(self.periods):
            return x
        return torch.stack([wrap(c, p) if p else c for c, p in zip(x.unbind(-1), self.periods, strict=True)], -1)

    def accept(self, name: str, x: Tensor) -> Tensor:
        self._assert_check_shape(x.shape, name)
        return self.projx(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return ((self.metric(x) * u.unsqueeze(-2)).sum(-1) * (u if v is None else v)).sum(-1, keepdim=keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        factor = linalg.cholesky(self.metric(x))
        return _divide(factor.mT, _divide(factor, u, upper=False), upper=True)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return _divide(linalg.cholesky(self.metric(x)).mT, z, upper=True)

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        return _divide(linalg.cholesky(self.metric(x)), gradient, upper=False)

    def _turn(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Half a step of ``dv = -Γ(v, v) dt``, linearly implicit, and the log of its Jacobian."""
        copies = x.unsqueeze(-2).expand(*x.shape, self.dim).clone()
        g, slopes = directional_derivative(self.metric, copies, linalg.eye(x).expand_as(copies))
        g = g[..., 0, :, :]  # slopes[..., k, i, j] is the derivative of g[i, j] in coordinate k

        def christoffel(u: Tensor) -> Tensor:
            across = (slopes * u[..., None, None, :]).sum(-1)
            return ((slopes * u[..., None, None]).sum(-3) + across.mT - across) / 4

        forward = g + christoffel(v)
        w = linalg.solve(forward, g @ v.unsqueeze(-1)).squeeze(-1)
        return w, linalg.log_abs_det(g - christoffel(w)) - linalg.log_abs_det(forward)

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        middle, first = self._turn(x, v)
        moved = middle.isfinite().all(-1, keepdim=True)
        y = self.projx(torch.where(moved, x + middle, x))
        w, second = self._turn(y, middle)
        log_jacobian = first + second + 2 * (self.log_density(y) - self.log_density(x))
        ok = log_jacobian.isfinite().unsqueeze(-1)
        return torch.where(ok, y, x), torch.where(ok, w, v), torch.where(ok.squeeze(-1), log_jacobian, -math.inf)

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return integrate(self, x, v, bound, self.projx)

    def interpolate(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        return self.projx(x + self.per_point(t) * self.projx(y - x))

    def free_scales(self) -> list[float]:
        return [3.0] * self.free_size

    def free(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        free = [c.unsqueeze(-1) for c, period in zip(x.unbind(-1), self.periods, strict=True) if not period]
        return torch.cat([x[..., :0], *free], -1), self.log_density(x) + sum(math.log(p) for p in self.periods if p)

    def assemble(self, free: Tensor, z: Tensor) -> Tensor:
        columns = iter(free.unbind(-1))
        uniform = (0.5 * torch.erf(z / math.sqrt(2))).unbind(-1)
        return torch.stack([u * p if p else next(columns) for u, p in zip(uniform, self.periods, strict=True)], -1)

    def features(self, x: Tensor) -> Tensor:
        columns = []
        for c, period in zip(x.unbind(-1), self.periods, strict=True):
            columns += [(c * (2 * math.pi / period)).cos(), (c * (2 * math.pi / period)).sin()] if period else [c]
        return torch.stack(columns, -1)

    def parametrization(self) -> Parametrization:
        return _CoordinateParametrization(self)


class _CoordinateParametrization(Parametrization):
    def __init__(self, chart: Chart) -> None:
        super().__init__(chart, chart.dim, chart.dim)
        self.chart = chart

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        return q, -self.chart.log_density(q)

    def move(self, q: Tensor, c: Tensor) -> Tensor:
        return self.chart.projx(q + c)

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        return self.chart.projx(q - start)

    def log_jacobian(self, c: Tensor) -> Tensor:
        return (self.chart.projx(c) == c).all(-1).to(c.dtype).log()

    def center(self, q: Tensor) -> Tensor:
        first = q[..., :1, :]
        return self.move(first, self.offset(first, q).mean(-2, keepdim=True))

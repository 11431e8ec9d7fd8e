import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call, value_and_gradient
from torchgeowalk.manifolds import equations, linalg, spectral
from torchgeowalk.manifolds.affine import Section
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.equations import tolerance
from torchgeowalk.manifolds.euclidean import Euclidean
from torchgeowalk.manifolds.integration import integrate
from torchgeowalk.manifolds.user_functions import closed_over, first_that_works, probe
from torchgeowalk.randomness import Randomness

_NEWTON_STEPS = 6  # quadratic convergence takes an error of 0.3 below the rounding of float64
_RETURN = 10  # tolerances: rounding in two projections, and far less than the gap between two solutions
_STARTS, _START_SCALES = 64, (0.01, 100.0)  # points from which the surface is sought, and their sizes
_RANK_NUMBERS = 2**20  # in the Jacobians from which the rank is found


class Normals(NamedTuple):
    """At some points, the gradients ``(..., rank, n)`` and values of equations that are independent there."""

    vectors: Tensor
    residual: Tensor
    #: If there are others: which these are, and whether the others hold too, ``(..., 1)``.
    rows: Tensor | None = None
    others_hold: Tensor | bool = True

    def repeated(self, like: Tensor) -> "Normals":
        """Those of one point, for use at each of many."""
        return self if self.rows is None else self._replace(rows=self.rows.expand(*like.shape[:-1], -1))

    def log_cosine(self, other: "Normals") -> Tensor:
        """Of the factor by which area shrinks when it is projected from one tangent plane on the other."""
        a, b = (vectors / linalg.norm(vectors) for vectors in (self.vectors, other.vectors))
        return linalg.log_abs_det(a @ b.mT) - 0.5 * (linalg.log_abs_det(a @ a.mT) + linalg.log_abs_det(b @ b.mT))


class LevelSet(Manifold):
    """``{x in Rⁿ : constraint(x) = 0}`` with the induced metric.

    Densities are relative to surface area, not to ``δ(constraint)``. A step is one of RATTLE, kept only if the same
    projection leads back to its start. That check makes the stationary law exact at any step size.

    Args:
        constraint: Torch code from points ``(m, n)`` to ``(m,)``, or to ``(m, k)`` for ``k`` equations. They may be
            dependent, but their Jacobian must have the same rank all over the surface. ``dim`` is ``n`` less that rank.
            If they are all linear, runs treat the surface as flat.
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
        self.rank = first_that_works(self._examine, torch.get_default_device())
        self.dim = n - self.rank
        if self.dim < 1:
            raise ValueError(f"constraint gives {self.rank} independent equations in {n} unknowns; it must give fewer.")

    def _examine(self, dtype: torch.dtype, device: torch.device) -> int:
        """Note whether the equations are linear, and their units. Returns their rank."""
        random = Randomness(0, dtype, device)
        count = max(1, min(_STARTS, _RANK_NUMBERS // (self.equations * self.size)))
        x = equations.scattered(random, *_START_SCALES, count, self.size)
        self.constraint(x)  # which raises if this dtype or device does not suit
        #: If they are linear: a point at which they can be read, and the flat that they last gave.
        self._zero = (0 * x[0],) if equations.is_linear(self.constraint, random, self.size) else ()
        self._flat: tuple[Flat, ...] = ()
        if self.equations == 1:
            return 1
        with torch.inference_mode(False), torch.no_grad():
            x = x.clone()
            if self._zero:
                x = x[:1]
            else:  # off the surface, the rank may be higher
                x, solved = equations.levenberg_marquardt(self.linearize, x)
                x = x[solved]
            if not len(x):
                return self.equations
            rank, units = equations.rank_and_units(self.linearize(x)[1], exact=bool(self._zero))
        self.units = linalg.Constant(units)
        return rank

    def current(self) -> Manifold:
        """Linear equations give a flat manifold."""
        if not self._zero:
            return self
        with torch.inference_mode(False), torch.no_grad():
            residual, jacobian = self.linearize(self._zero[0].clone())
            if not (self._flat and all(map(torch.equal, self._flat[0].equalities, (jacobian, -residual)))):
                self._flat = (Flat(self, jacobian, -residual),)
        return self._flat[0]

    def learnable(self) -> list[Tensor]:
        return closed_over(self.constraint, self.size)

    def constraint(self, x: Tensor) -> Tensor:
        return call("constraint", self.function, x, 1, wide=True).reshape(*x.shape[:-1], -1).to(x.dtype)

    def linearize(self, x: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The constraint ``(..., k)`` and its Jacobian ``(..., k, n)``: all of it, or the ``rows (..., k)``."""
        copies = x.unsqueeze(-2).expand(*x.shape[:-1], self.equations if rows is None else self.rank, -1)

        def own_equation(y: Tensor) -> Tensor:
            if rows is None:
                return self.constraint(y).diagonal(dim1=-2, dim2=-1)
            return self.constraint(y).take_along_dim(rows.unsqueeze(-1), -1).squeeze(-1)

        if torch.is_grad_enabled() and spectral.differentiable(self.constraint(x)):
            value, pull = torch.func.vjp(own_equation, copies)[:2]  # slower, but both results can be differentiated
            return value, pull(torch.ones_like(value))[0]
        return value_and_gradient(own_equation, copies)

    def normals(self, x: Tensor) -> Normals:
        residual, jacobian = self.linearize(x)
        if self.rank == self.equations:
            return Normals(jacobian, residual)
        units = self.units.like(x)
        rows = equations.independent_rows(jacobian.detach() / units, self.rank)
        steepest = linalg.norm(jacobian / units).amax(-2)
        hold = (residual / units[:, 0]).abs().amax(-1, keepdim=True) <= _RETURN * tolerance(x) * steepest
        return Normals(jacobian.take_along_dim(rows.unsqueeze(-1), -2), residual.take_along_dim(rows, -1), rows, hold)

    @staticmethod
    def _correction(normals: Tensor, jacobian: Tensor, residual: Tensor) -> Tensor:
        """The combination of ``normals`` that ``jacobian`` maps to ``residual``."""
        gram = (jacobian.unsqueeze(-2) * normals.unsqueeze(-3)).sum(-1)
        return (linalg.solve(gram, residual.unsqueeze(-1)) * normals).sum(-2)

    def tangent(self, normals: Normals, u: Tensor) -> Tensor:
        vectors = normals.vectors
        return u - self._correction(vectors, vectors, (vectors * u.unsqueeze(-2)).sum(-1))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.tangent(self.normals(x), u)

    def projx(self, x: Tensor) -> Tensor:
        """A nearby point of the surface by Gauss-Newton, and NaN where that finds none."""
        for _ in range(equations.MOST_STEPS):
            normals = self.normals(x)
            change = self._correction(normals.vectors, normals.vectors, normals.residual)
            x = x - change.nan_to_num(0, 0, 0)
            settled = linalg.norm(change) <= tolerance(x)
            if not x.is_meta and settled.all():
                break
        return torch.where(settled & normals.others_hold, x, math.nan)

    def project_along(self, normals: Normals, y: Tensor, home: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's method with a fixed count: the point, and whether it has settled. ``home`` stands in for NaN."""
        finite = torch.ones_like(y[..., :1], dtype=torch.bool)
        for _ in range(_NEWTON_STEPS):
            residual, jacobian = self.linearize(y, normals.rows)
            change = self._correction(normals.vectors, jacobian, residual)
            length = linalg.norm(change)
            finite = finite & length.isfinite()
            y = torch.where(finite, y - change, home)
        return y, finite & (length <= tolerance(home) + tolerance(y))

    def leads_to(self, normals: Normals, start: Tensor, x: Tensor, home: Tensor) -> Tensor:
        """Whether the projection of ``start`` is ``x``, and not another solution or none."""
        back, settled = self.project_along(normals, start, home)
        return settled & (linalg.norm(back - x) <= _RETURN * (tolerance(x) + tolerance(home)))

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        y, settled = self.project_along(self.normals(x), x + v, x)
        normals = self.normals(y)
        w = self.tangent(normals, y - x)
        ok = settled & normals.others_hold & self.leads_to(normals, y - w, x, y)
        return torch.where(ok, y, x), torch.where(ok, w, v), ok.squeeze(-1).to(x.dtype).log()

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        return integrate(self, x, v, bound, torch.positive)

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        random = Randomness(0, dtype, device)
        points = self.projx(equations.scattered(random, *_START_SCALES, _STARTS, self.size))
        found = points.isfinite().all(-1)
        if not found.is_meta and not found.any():
            raise ValueError("No point with constraint(x) = 0 was found. Check the constraint, or give one as init.")
        return points.index_select(0, found.to(dtype).argmax().unsqueeze(0))[0].detach()


class Flat(Section):
    """A ``LevelSet`` whose equations are ``A @ x == b``, in orthonormal coordinates."""

    def __init__(self, surface: LevelSet, A: Tensor, b: Tensor) -> None:
        self.equalities = A, b
        rows, values = A.cpu().double(), b.cpu().double()
        lengths = linalg.norm(rows)
        rows, values = rows / lengths, values / lengths[:, 0]
        left, singular, right = torch.linalg.svd(rows)
        rank = surface.rank
        origin = (values @ left[:, :rank] / singular[:rank]) @ right[:rank]
        if not (rows @ origin - values).norm() <= torch.finfo(A.dtype).eps ** equations.DEPENDENT * values.norm():
            raise ValueError("No point with constraint(x) = 0 exists: the linear equations contradict each other.")
        super().__init__(Euclidean(surface.size), Euclidean(surface.dim), origin, right[rank:].mT)
        self.label, self.function, self.sources = repr(surface), surface.function, tuple(surface.learnable())

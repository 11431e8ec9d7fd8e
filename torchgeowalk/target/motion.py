"""How walkers move: along the manifold's own geodesics, or in a parametrization with a learned preconditioner.

Kernels are written once against this interface. Leading axes are ``(problems, islands, walkers)``.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.manifolds.parametrization import UNREACHED, Parametrization, Pull
from torchgeowalk.randomness import Randomness

MEDIAN_SAMPLES = 63  # rows that give a typical size, to some 15%
LEAST_SHRINKAGE = 1e-12  # a variance may fall by this factor in one fit, so that it is never 0
RIDGE, LEAST_EIGENVALUE = 1e-11, 1e-14  # near float64's rounding: keep a correlation matrix and a precision definite


def spread_over(values: Tensor, like: Tensor) -> Tensor:
    """One value for each walker, with axes added to broadcast against ``like``."""
    return values[(..., *[None] * (like.ndim - values.ndim))]


@dataclass(frozen=True)
class Geodesics:
    """Positions are points, and velocities are isotropic tangent vectors."""

    manifold: Manifold

    @property
    def noise_size(self) -> int:
        return self.manifold.noise_size

    @property
    def longest_step(self) -> float:
        return self.manifold.longest_step

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return x

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        return q, 0.0

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        return q, 0.0, lambda slope: slope

    def velocity(self, q: Tensor, z: Tensor) -> Tensor:
        return self.manifold.gaussian(q, z)

    def kinetic(self, q: Tensor, v: Tensor) -> Tensor:
        return 0.5 * self.manifold.inner(q, v)

    def force(self, q: Tensor, gradient: Tensor) -> Tensor:
        """A Euclidean gradient in the form that ``sharp`` and ``pair`` take."""
        return self.manifold.egrad2rgrad(q, gradient)

    def sharp(self, force: Tensor) -> Tensor:
        """The velocity that a force gives in unit time."""
        return force

    def pair(self, q: Tensor, force: Tensor, v: Tensor) -> Tensor:
        return self.manifold.inner(q, force, v)

    def flow(self, q: Tensor, v: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        time = spread_over(time, v)
        y, w, log_jacobian = self.manifold.flow(q, time * v)
        return y, w / time, log_jacobian

    def walk(self, q: Tensor, z: Tensor, step: Tensor) -> tuple[Tensor, Tensor | float]:
        """A Gaussian step, and the log of its Hastings ratio."""
        if self.manifold.exact or self.manifold.cannot_sample:
            return self.manifold.walk(q, step.unsqueeze(-1) * z)
        v = self.velocity(q, z)
        y, w, log_jacobian = self.flow(q, v, step)
        return y, log_jacobian + self.kinetic(q, v) - self.kinetic(y, w)

    def glide(self, q: Tensor, z: Tensor, v: Tensor, time: Tensor) -> Tensor:
        """The position at any time on one line, whose velocity ``v`` comes from the noise ``z``."""
        return self.walk(q, z, time)[0]


def _apply(matrix: Tensor, v: Tensor) -> Tensor:
    """``matrix`` is ``(problems, m)`` if diagonal, else ``(problems, m, m)``."""
    if matrix.ndim == 2:
        return v * matrix[:, None, None]
    return (v.flatten(1, 2) @ matrix.mT).reshape(v.shape)


@dataclass(frozen=True)
class Preconditioned:
    """Positions lie in a parametrization. Velocities have the covariance ``root @ root.mT``, in each problem."""

    parametrization: Parametrization
    root: Tensor
    inverse_root: Tensor
    covariance: Tensor
    longest_step = 5.0

    @staticmethod
    def round(parametrization: Parametrization, scale: Tensor) -> "Preconditioned":
        """With one scale ``(problems,)`` for all directions."""
        root = scale.unsqueeze(-1).repeat(1, parametrization.dim)
        return Preconditioned(parametrization, root, 1 / root, root * root)

    @property
    def noise_size(self) -> int:
        return self.parametrization.dim

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.parametrization.lift(x, random)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.parametrization.lower(q)

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        return self.parametrization.linearize(q)

    def velocity(self, q: Tensor, z: Tensor) -> Tensor:
        return _apply(self.root, z)

    def kinetic(self, q: Tensor, v: Tensor) -> Tensor:
        z = _apply(self.inverse_root, v)
        return 0.5 * (z * z).sum(-1)

    def force(self, q: Tensor, gradient: Tensor) -> Tensor:
        return self.parametrization.components(q, gradient)

    def sharp(self, force: Tensor) -> Tensor:
        return _apply(self.covariance, force)

    def pair(self, q: Tensor, force: Tensor, v: Tensor) -> Tensor:
        return (force * v).sum(-1)

    def flow(self, q: Tensor, v: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor | float]:
        return self.parametrization.move(q, time.unsqueeze(-1) * v), v, 0.0

    def walk(self, q: Tensor, z: Tensor, step: Tensor) -> tuple[Tensor, Tensor | float]:
        return self.flow(q, self.velocity(q, z), step)[0], 0.0

    def glide(self, q: Tensor, z: Tensor, v: Tensor, time: Tensor) -> Tensor:
        return self.parametrization.glide(q, time.unsqueeze(-1) * v)


Motion = Geodesics | Preconditioned


def tamed(rows: Tensor) -> Tensor:
    """In double precision, with outliers shortened. Their directions, which hold the correlations, are kept."""
    rows = rows.masked_fill(rows == UNREACHED, 0)
    sizes = rows.abs()
    typical = sizes[..., :: max(1, rows.shape[-2] // MEDIAN_SAMPLES), :].median(-2, keepdim=True).values
    lengths = (sizes / torch.where(typical > 0, typical, math.inf)).sum(-1, keepdim=True)
    limit = 4 * lengths.median(-2, keepdim=True).values
    return (rows * torch.where((lengths > limit) & (limit > 0), limit / lengths, 1)).double()


def fit_preconditioner(motion: Preconditioned, offsets: Tensor, forces: Tensor | None) -> Preconditioned:
    """The covariance of a population, from its offsets from a centre and its forces, both ``(problems, n, m)``.

    For a Gaussian, the forces' second moment and the inverse of the offsets' are both the precision. Walls show only
    in the offsets, and separate modes inflate only them, so the mean of the two sees the tighter limit either way.
    """
    n, m = offsets.shape[-2:]
    offsets, forces = tamed(offsets), None if forces is None else tamed(forces)
    old = motion.covariance if motion.root.ndim == 2 else motion.covariance.diagonal(dim1=-2, dim2=-1)
    coincide = (offsets == offsets[..., :1, :]).flatten(-2).all(-1, keepdim=True)  # and so say nothing of the spread
    variance = torch.where(coincide, old, offsets.square().mean(-2) + LEAST_SHRINKAGE * old)
    fisher = 1 / variance if forces is None else forces.square().mean(-2)
    scale = (0.5 * (1 / variance + fisher)).rsqrt()
    parts = [scale, 1 / scale, scale * scale]
    if 1 < m <= n // 2:
        white = offsets * variance.rsqrt().unsqueeze(-2)
        eye = torch.eye(m, dtype=white.dtype, device=white.device)
        factor = torch.linalg.cholesky_ex(white.mT @ white / n + RIDGE * eye)[0]
        ratio = scale * variance.rsqrt()
        precision = torch.cholesky_inverse(factor) * ratio.unsqueeze(-1) * ratio.unsqueeze(-2)
        if forces is not None:
            scaled = forces * scale.unsqueeze(-2)
            precision = 0.5 * (precision + scaled.mT @ scaled / n)
        values, vectors = torch.linalg.eigh(precision.nan_to_num(0, 0, 0))
        noise = ((1 + math.sqrt(m / n)) / (1 - math.sqrt(m / n))) ** 2  # the spread that sampling alone would give
        # A full matrix costs a product at each step, so it must remove a real correlation.
        if (values[:, -1] > 2 * noise * values[:, 0]).any():
            lengths = values.clamp_min(LEAST_EIGENVALUE * values[:, -1:]).rsqrt().unsqueeze(-2)
            root = scale.unsqueeze(-1) * vectors * lengths
            parts = [root, (vectors / lengths / scale.unsqueeze(-1)).mT, root @ root.mT]
    parts = [part.to(motion.root.dtype).contiguous() for part in parts]
    return Preconditioned(motion.parametrization, *parts) if all(part.isfinite().all() for part in parts) else motion

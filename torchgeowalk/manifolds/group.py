"""The geometry that all groups of orthogonal or unitary matrices share."""

import functools
import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg, spectral
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import UNREACHED, Parametrization

_MIXING_STEP = 2.2  # over sqrt(n), for each coordinate: a step that leaves a point near uniform
_LEAST_REACH = 5.0  # beyond the diameter of the small groups
_REACH_MARGIN = 1.05  # so that the longest step is seldom cut
_FARTHEST = 1e3  # an element of the Lie algebra beyond which the Cayley map cannot be undone in float32


def _skew(c: Tensor, n: int, weight: float) -> Tensor:
    lower = linalg.triangle(c * math.sqrt(0.5 / weight), n, diagonal=False)
    return lower - lower.mT


@functools.cache
@torch.inference_mode(False)
def _basis(n: int, weight: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _skew(torch.eye(n * (n - 1) // 2, dtype=dtype, device=device), n, weight).flatten(1)


class MatrixGroup(Manifold):
    """Matrices ``(n, n)`` with the bi-invariant metric ``weight * Re tr(AᴴB)``. Geodesics are ``x @ exp(t a)``."""

    has_distance = True
    weight = 0.5

    def __init__(self, n: int, dim: int) -> None:
        super().__init__()
        self.n, self.shape, self.dim = n, (n, n), dim
        self.longest_step = _MIXING_STEP * math.sqrt(2 * self.weight / n)
        self.reach = max(_LEAST_REACH, _REACH_MARGIN * self.longest_step * math.sqrt(dim))

    def __repr__(self) -> str:
        return f"{self.name}({self.n})"

    @property
    def noise_size(self) -> int:
        return self.dim

    def hat(self, c: Tensor) -> Tensor:
        """An element of the Lie algebra, from its coordinates in an orthonormal basis."""
        if self.n <= 4 and not torch.compiler.is_compiling():  # one product, in place of a dozen small operations
            return torch.unflatten(c @ _basis(self.n, self.weight, c.dtype, c.device), -1, self.shape)
        return _skew(c, self.n, self.weight)

    def vee(self, a: Tensor) -> Tensor:
        """The adjoint of ``hat``, for any square matrix."""
        if self.n <= 4 and not torch.compiler.is_compiling():
            return a.flatten(-2) @ _basis(self.n, self.weight, a.dtype, a.device).mT
        return linalg.entries(a - a.mT, diagonal=False) * math.sqrt(0.5 / self.weight)

    def algebra(self, a: Tensor) -> Tensor:
        """The nearest element of the Lie algebra."""
        return 0.5 * (a - a.mH)

    def translate(self, x: Tensor, a: Tensor, bound: float) -> Tensor:
        """``x @ exp(a)`` for ``a`` in the Lie algebra."""
        change = linalg.skew_expm1(a, bound * (math.sqrt(2) if self.is_complex else 1))
        return linalg.reorthonormalize(x + linalg.matmul(x, change))

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        return self.weight * super().inner(x, u, v, keepdim=keepdim)

    def projx(self, x: Tensor) -> Tensor:
        return spectral.polar(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ self.algebra(x.mH @ u)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.proju(x, u) / self.weight

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return linalg.matmul(x, self.hat(z))

    def components(self, x: Tensor, gradient: Tensor) -> Tensor:
        return self.vee(linalg.matmul(x.mH, gradient))

    def geodesic(self, x: Tensor, v: Tensor, bound: float) -> tuple[Tensor, Tensor]:
        a = self.algebra(linalg.matmul(x.mH, v))
        y = self.translate(x, a, bound)
        return y, linalg.matmul(y, a)

    def walk(self, x: Tensor, c: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.reach < math.inf:
            c = linalg.shorten(c, self.reach)
        return self.translate(x, self.hat(c), self.reach), 0.0

    def retract(self, x: Tensor, c: Tensor) -> Tensor:
        return self.walk(x, c)[0]

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        # The singular values are 2 sin and 2 cos of half of each eigenangle of xᴴy.
        angles = 2 * torch.atan2(torch.linalg.svdvals(x - y), torch.linalg.svdvals(x + y).flip(-1))
        return self._kept(math.sqrt(self.weight) * linalg.norm(angles).squeeze(-1), keepdim)

    def eigen(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The eigenangles and eigenvectors of a shortest logarithm of ``u``, on the host."""
        return spectral.unitary_eigen(u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        u = linalg.eye(x) + x.mH @ (y - x)
        angles, vectors = self.eigen(u)
        dtype = torch.promote_types(u.dtype, torch.complex64)
        log = spectral.logarithm(u, (1j * angles).to(dtype).to(u.device), vectors.to(dtype).to(u.device))
        return x @ self.algebra(log if self.is_complex else log.real)

    def uniform(self, z: Tensor) -> Tensor:
        return linalg.haar(self.unflatten(z))[0]

    def base_point(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.cast(torch.eye(self.n, dtype=dtype, device=device), dtype, device)

    def parametrization(self) -> Parametrization:
        return GroupParametrization(self)


def _reached(a: Tensor) -> Tensor:
    """Whether the Cayley map can be inverted at these elements of the Lie algebra."""
    return a.abs().amax((-1, -2)) < _FARTHEST


class GroupParametrization(Parametrization):
    """The group itself. Offsets act through the Cayley map, whose inverse and Jacobian have closed forms."""

    def __init__(self, group: MatrixGroup) -> None:
        super().__init__(group, group.size, group.dim)
        self.group = group

    def move(self, q: Tensor, c: Tensor) -> Tensor:
        x, a = self.group.unflatten(q), self.group.hat(c)
        if self.group.n <= 3 and not self.group.is_complex:
            change = (a + 0.5 * linalg.matmul(a, a)) / (1 + (0.5 * linalg.rotation_angle(a)) ** 2)
        else:
            change = linalg.solve(linalg.eye(a) - 0.5 * a, a)
        return self.group.flatten(linalg.reorthonormalize(x + linalg.matmul(x, change)))

    def glide(self, q: Tensor, c: Tensor) -> Tensor:
        a = self.group.hat(linalg.shorten(c, _FARTHEST))
        return self.group.flatten(self.group.translate(self.group.unflatten(q), a, _FARTHEST))

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        x = self.group.unflatten(start)
        change = x.mH @ (self.group.unflatten(q) - x)
        a = linalg.solve(linalg.eye(change) + 0.5 * change, change)
        # In the other component of O(n) the system is singular, and rounding can leave a small skew part.
        return torch.where(_reached(a).unsqueeze(-1), self.group.weight * self.group.vee(a), UNREACHED)

    def log_jacobian(self, c: Tensor) -> Tensor:
        a = self.group.hat(c)
        power = 2 * self.group.n if self.group.is_complex else self.group.n - 1
        return torch.where(_reached(a), -power * linalg.log_abs_det(linalg.eye(a) + 0.5 * a), -math.inf)

    def components(self, q: Tensor, gradient: Tensor) -> Tensor:
        return self.group.components(self.group.unflatten(q), self.group.unflatten(gradient))

    def center(self, q: Tensor) -> Tensor:
        nearest = (q * q.mean(-2, keepdim=True)).sum(-1, keepdim=True).argmax(-2, keepdim=True)
        medoid = q.take_along_dim(nearest, -2)  # unlike a projected mean, it is in a component that holds walkers
        return self.move(medoid, self.offset(medoid, q).median(-2, keepdim=True).values)

"""The parametrizations of subspaces, real or complex."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.frame_parametrization import FrameParametrization
from torchgeowalk.manifolds.parametrization import UNREACHED, Parametrization
from torchgeowalk.randomness import Randomness

_LARGEST = 256  # n; a chart holds an n x n frame
_WIDEST = 1.0  # radians from the centre, within which a chart's distortion is mild
_WIDEST_EQUAL_AREA = 1.5  # short of a right angle, where that chart ends at a wall
_STEEPEST = 100  # a tangent; so near a right angle from the centre, where no walker was, float32 loses the subspace


def _near(center: Tensor, bases: Tensor, angle: float) -> bool:
    """Whether no principal angle between the centre and any of the bases exceeds this."""
    overlap = center.mH @ bases
    return not torch.linalg.cholesky_ex(overlap.mH @ overlap - math.cos(angle) ** 2 * linalg.eye(overlap))[1].any()


class SubspaceParametrization(FrameParametrization):
    """Over each subspace lie all its bases, so even a narrow law is a ring here. A chart around it has no such ring."""

    def best_variant(self, x: Tensor, single: bool) -> Any:
        return (self._center_within(x, _WIDEST) if single else None) or self.variant

    def gaussian_variant(self, x: Tensor) -> Any:
        lines = self.p == 1 and self.manifold.is_complex
        center = self._center_within(x, _WIDEST_EQUAL_AREA) if lines else None
        return center | {"equal_area": True} if center else self.best_variant(x, True)

    def _center_within(self, x: Tensor, angle: float) -> dict[str, Any] | None:
        if self.n > _LARGEST:
            return None
        bases = x.reshape(len(x), self.n, self.p)
        columns = bases.transpose(0, 1).flatten(1)
        center = torch.linalg.eigh(columns @ columns.mH)[1][:, -self.p :]
        if not _near(center, bases, angle):
            return None
        return {"center": self.manifold.flatten(center.reshape(self.manifold.shape)).tolist()}

    def with_variant(self, variant: Any) -> Parametrization:
        if not isinstance(variant, dict):
            return self
        return (_EqualAreaChart if "equal_area" in variant else _Chart)(self, variant)


class _Chart(Parametrization):
    """The span of ``C + D T``, where the columns of C and D together are orthonormal, has the coordinates T.

    The uniform law is then the matrix Cauchy law, ``det(I + TᴴT)`` to the power ``-n / 2``, or ``-n`` if complex.
    """

    def __init__(self, whole: SubspaceParametrization, variant: dict[str, list[float]]) -> None:
        manifold: Manifold = whole.manifold
        super().__init__(manifold, manifold.dim, manifold.dim)
        self.whole, self.variant, self.n, self.p = whole, variant, whole.n, whole.p
        center = manifold.unflatten(torch.tensor(variant["center"], dtype=torch.float64, device="cpu"))
        self.frame = linalg.Constant(torch.linalg.qr(center.reshape(self.n, self.p), mode="complete")[0])

    def _frame(self, like: Tensor) -> tuple[Tensor, ...]:
        return self.frame.like(like).split([self.p, self.n - self.p], -1)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        bases = x.unsqueeze(-1) if self.manifold.ndim == 1 else x
        along, across = (part.mH @ bases for part in self._frame(x))
        t = linalg.solve(along.mT, across.mT).flatten(-2)
        q = torch.view_as_real(t).flatten(-2) if t.is_complex() else t
        return q.nan_to_num(UNREACHED).clamp(-UNREACHED, UNREACHED)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        t = torch.complex(q[..., 0::2], q[..., 1::2]) if self.manifold.is_complex else q
        center, others = self._frame(t)
        vectors = center + (torch.unflatten(t, -1, (self.p, -1)) @ others.mT).mT
        x = linalg.reorthonormalize(linalg.orthonormalize(vectors))
        log_volume = (x.conj() * vectors).real.sum(-2).log().sum(-1)
        energy = self.n * (2 if t.is_complex() else 1) * log_volume
        return x.reshape(q.shape[:-1] + self.manifold.shape), torch.where(
            (q * q).sum(-1) < _STEEPEST**2, energy, math.inf
        )

    def best_variant(self, x: Tensor, single: bool) -> Any:
        suits = single and _near(self._frame(x)[0], x.reshape(len(x), self.n, self.p), _WIDEST)
        return self.variant if suits else self.whole.best_variant(x, single)

    def with_variant(self, variant: Any) -> Parametrization:
        return self if variant == self.variant else self.whole.with_variant(variant)


class _EqualAreaChart(_Chart):
    """The complex line through ``√(1 - |t|²) C + D t`` has the coordinates t, in which the uniform law is uniform."""

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        along, across = (x @ part.conj() for part in self._frame(x))
        return torch.view_as_real(across * along.sgn().conj()).flatten(-2)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        t, room = torch.complex(q[..., 0::2], q[..., 1::2]), 1 - (q * q).sum(-1)
        center, others = self._frame(t)
        x = room.clamp_min(linalg.TINY).sqrt().unsqueeze(-1) * center.mT[0] + t @ others.mT
        return x / x.norm(dim=-1, keepdim=True), torch.zeros_like(room).masked_fill(room <= 0, math.inf)

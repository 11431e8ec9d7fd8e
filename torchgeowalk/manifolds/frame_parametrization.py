"""The parametrization of spheres, frames and subspaces: Gaussian vectors, orthonormalised."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.manifolds.parametrization import Parametrization, Pull
from torchgeowalk.numerics import TINY
from torchgeowalk.randomness import Randomness

#: For so many columns, Gram-Schmidt is far faster than batched LAPACK.
_FEW = 8
_LEAST_FREEDOM = 16  # a chi law of this degree stays within a factor of two of its mean
_MOST_FREEDOM, _THICKER = 128, 3  # and one of this within some 6%, if that is so many times a law's bend
_PROBES = 256  # points that measure how tightly each column is held
_TIGHTER = 0.05  # a smaller difference in that measure is noise, and no reason to reorder


class FrameParametrization(Parametrization):
    """``p`` vectors of length ``n``, orthonormalised. With ``p = 1``, the rays of Rⁿ or Cⁿ.

    The law is Gaussian, times a power of each diagonal entry of R. In low dimensions the power keeps the vectors away
    from zero, where the projection is singular. Each vector is blurred along those before it in ``order``, so a
    column that the target pins down should come before one that it leaves loose.
    """

    def __init__(self, manifold: Manifold, n: int, p: int) -> None:
        super().__init__(manifold, manifold.size, manifold.size)
        self.n, self.p = n, p
        self.order = self.variant = tuple(range(p))
        self.freedom = [(n - i) * (2 if manifold.is_complex else 1) for i in range(p)]
        self.preferred = not manifold.quotient and p <= _FEW
        self._set_freedom(_LEAST_FREEDOM)

    def _set_freedom(self, least: int) -> None:
        self.power = max(0, least - self.freedom[-1])
        moments = sum(math.lgamma((k + self.power) / 2) - math.lgamma(k / 2) for k in self.freedom)
        moments += self.p * self.power / 2 * math.log(2)
        self.constant = self.size / 2 * math.log(2 * math.pi) + moments - (self.manifold.log_volume or 0.0)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        leading = x.shape[: x.ndim - self.manifold.ndim]
        if self.manifold.quotient:
            x = self.manifold.regauge(x, random.normal(*leading, self.manifold.uniform_size))
        lengths = torch.cat([linalg.norm(random.normal(*leading, k + self.power)) for k in self.freedom], -1)
        r = random.normal(*leading, self.p, self.p).triu(1) + torch.diag_embed(lengths)
        ranks = [self.order.index(column) for column in range(self.p)]
        vectors = (x.reshape(*leading, self.n, self.p) @ r[..., ranks, :][..., ranks].to(x.dtype)).mT
        return self.manifold.flatten(vectors.reshape(leading + self.manifold.shape))

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.p <= _FEW:
            return self.linearize(q)[:2]
        x, lengths = linalg.qr(torch.unflatten(q, -1, (self.p, self.n)).mT)
        return x, self._energy((q * q).sum(-1), lengths.square())

    def _energy(self, square: Tensor, diagonal: Tensor) -> Tensor:
        """From the squares of the position's length and of R's diagonal."""
        energy = 0.5 * square + self.constant
        return energy.sub(diagonal.log().sum(-1), alpha=self.power / 2) if self.power else energy

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        if self.p > _FEW:
            return super().linearize(q)
        vectors = q.chunk(self.p, -1)
        units, r = _gram_schmidt([vectors[column] for column in self.order])
        ranks = [self.order.index(column) for column in range(self.p)]
        if self.p == 1:
            x, energy = self.manifold.unflatten(units[0]), self._energy(r[0, 0].squeeze(-1), r[0, 0])
        else:
            x = torch.stack([units[rank] for rank in ranks], -2).mT
            square = sum(entry if i == j else entry * entry for (i, j), entry in r.items())
            energy = self._energy(square[..., 0], torch.cat([r[j, j] for j in range(self.p)], -1))  # type: ignore[index]

        def pull(slope: Tensor) -> Tensor:
            slopes = [self.manifold.flatten(slope)] if self.p == 1 else slope.mT.contiguous().unbind(-2)
            pulled = _pull(units, r, [slopes[column] for column in self.order], self.power)
            return q + (pulled[0] if self.p == 1 else torch.cat([pulled[rank] for rank in ranks], -1))

        return x, energy, pull

    def best_variant(self, x: Tensor, single: bool) -> Any:
        if not 1 < self.p <= _FEW:
            return self.variant
        # Squares, since a column may be pinned down only up to its sign.
        x = x[:: max(1, len(x) // _PROBES)]
        tightness = (x * x.roll(len(x) // 2, 0)).sum(-2).square().mean(0).tolist()
        if all(
            tightness[first] > tightness[second] - _TIGHTER for first, second in itertools.combinations(self.order, 2)
        ):
            return self.variant
        return tuple(sorted(self.order, key=lambda column: -tightness[column]))

    def gaussian_variant(self, x: Tensor) -> Any:
        """A narrow law is a cone here, whose width varies as the vectors' lengths do. So those are held more tightly.

        The shell that they then fill must stay thicker than the law's own bend around it.
        """
        variant = self.best_variant(x, True)
        bend = float(x.reshape(len(x), self.n, self.p).var(0).sum(0).max()) / math.sqrt(2 * self.freedom[-1])
        freedom = int(min(_MOST_FREEDOM, 0.5 / max(_THICKER * bend, TINY) ** 2))
        return variant if freedom < 2 * (self.freedom[-1] + self.power) else {"order": variant, "freedom": freedom}

    def with_variant(self, variant: Any) -> Parametrization:
        parametrization, tightened = copy.copy(self), isinstance(variant, dict)
        parametrization.variant, parametrization.order = variant, variant["order"] if tightened else variant
        parametrization._set_freedom(variant["freedom"] if tightened else _LEAST_FREEDOM)
        return parametrization


def _gram_schmidt(vectors: list[Tensor]) -> tuple[list[Tensor], dict[tuple[int, int], Tensor]]:
    """Q's columns, and R's entries with the diagonal squared."""
    units: list[Tensor] = []
    r = {}
    for j, vector in enumerate(vectors):
        for i, unit in enumerate(units):
            r[i, j] = linalg.dot(unit, vector)
            vector = torch.addcmul(vector, unit, r[i, j], value=-1)
        r[j, j] = linalg.dot(vector, vector)
        units.append(vector * r[j, j].rsqrt())
    return units, r


def _pull(units: list[Tensor], r: dict[tuple[int, int], Tensor], slopes: list[Tensor], power: int) -> list[Tensor]:
    """The gradient of ``f(Q) - power * log det R`` from f's, G: ``(G - Q M) R⁻ᵀ``, where M mirrors QᵀG's upper half.

    Written out, it takes half the passes that autograd makes through Gram-Schmidt.
    """
    m = {(i, j): linalg.dot(units[i], slopes[j]) for i, j in r}
    pulled = list(slopes)
    for j in reversed(range(len(units))):
        for i, unit in enumerate(units):
            pulled[j] = torch.addcmul(pulled[j], unit, m[j, j] + power if i == j else m[min(i, j), max(i, j)], value=-1)
        for k in range(j + 1, len(units)):
            pulled[j] = torch.addcmul(pulled[j], pulled[k], r[j, k], value=-1)
        pulled[j] = pulled[j] * r[j, j].rsqrt()
    return pulled

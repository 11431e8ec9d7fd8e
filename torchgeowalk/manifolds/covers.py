"""Groups that lie over a manifold, where a move of any fixed shape is reversible.

A stretched Gaussian step has no meaning on a sphere, whose tangent spaces turn as it moves. It has one in Rⁿ, whose
lines project to the sphere's geodesics, and in a Lie algebra. Kernels learn a target's shape in such a cover.
"""

import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import linalg
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.randomness import Randomness

#: What ``Cover.offset`` gives for a position that no move reaches.
UNREACHED = 1e9


class Cover:
    """Positions ``(..., size)`` that move by offsets ``(..., dim)``. The defaults are those of a flat space."""

    #: Whether the cover serves at least as well as the manifold's own geodesics on round targets too.
    preferred = True

    def __init__(self, manifold: Manifold, size: int, dim: int) -> None:
        self.manifold, self.size, self.dim = manifold, size, dim

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        """A draw of the position, given its point."""
        return self.manifold.flatten(x)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        """The point, and an energy such that ``exp(-energy) dq`` projects to the Riemannian volume."""
        return self.manifold.unflatten(q), 0.0

    def move(self, q: Tensor, c: Tensor) -> Tensor:
        """Preserves ``dq``, and ``-c`` undoes it."""
        return q + c

    def glide(self, q: Tensor, c: Tensor) -> Tensor:
        """Like ``move``, and along a line: ``s * c`` and then ``t * c`` is ``(s + t) * c``. Slices need that."""
        return self.move(q, c)

    def offset(self, start: Tensor, q: Tensor) -> Tensor:
        """The ``c`` with ``move(start, c) == q``."""
        return q - start

    def log_jacobian(self, c: Tensor) -> Tensor | float:
        """``log(dq / dc)`` for ``q = move(start, c)``, and ``-inf`` where ``offset`` would give another ``c``."""
        return 0.0

    def components(self, q: Tensor, gradient: Tensor) -> Tensor:
        """A gradient in ``q`` as one in ``c``."""
        return gradient

    def center(self, q: Tensor) -> Tensor:
        """A central position of those along the second last axis, which is kept."""
        return q.mean(-2, keepdim=True)


class FreeCover(Cover):
    """The free coordinates of a manifold that has no others."""

    preferred = False

    def __init__(self, manifold: Manifold) -> None:
        super().__init__(manifold, manifold.dim, manifold.dim)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.manifold.free(x)[0]

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        x = self.manifold.assemble(q, q)
        return x, -self.manifold.free(x)[1]


class FrameCover(Cover):
    """``p`` vectors of length ``n``, orthonormalised. With ``p = 1``, the rays of Rⁿ or Cⁿ.

    The law is Gaussian, times a power of each diagonal entry of R. In low dimensions the power keeps the vectors away
    from zero, where the projection is singular.
    """

    def __init__(self, manifold: Manifold, n: int, p: int) -> None:
        super().__init__(manifold, manifold.size, manifold.size)
        self.n, self.p = n, p
        self.freedom = [(n - i) * (2 if manifold.is_complex else 1) for i in range(p)]
        self.power = max(0, 16 - self.freedom[-1])
        self.preferred = not manifold.quotient and p <= 8
        moments = sum(math.lgamma((k + self.power) / 2) - math.lgamma(k / 2) for k in self.freedom)
        moments += p * self.power / 2 * math.log(2)
        self.constant = self.size / 2 * math.log(2 * math.pi) + moments - (manifold.log_volume or 0.0)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        leading = x.shape[: x.ndim - self.manifold.ndim]
        if self.manifold.quotient:
            x = self.manifold.regauge(x, random.normal(*leading, self.manifold.uniform_size))
        lengths = torch.cat([linalg.norm(random.normal(*leading, k + self.power)) for k in self.freedom], -1)
        r = random.normal(*leading, self.p, self.p).triu(1) + torch.diag_embed(lengths)
        vectors = (x.reshape(*leading, self.n, self.p) @ r.to(x.dtype)).mT
        return self.manifold.flatten(vectors.reshape(leading + self.manifold.shape))

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        square = (q * q).sum(-1)
        if self.p == 1:
            x, log_lengths = self.manifold.unflatten(q * square.rsqrt().unsqueeze(-1)), 0.5 * square.log()
        else:
            x, log_lengths = self._orthonormalize(q.unflatten(-1, (self.p, self.n)))
        energy = 0.5 * square + self.constant
        return x, energy - self.power * log_lengths if self.power else energy

    def _orthonormalize(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        if self.p > 8:
            x, lengths = linalg.qr(vectors.mT)
            return x, lengths.log().sum(-1)
        done: list[Tensor] = []
        logs = []
        for vector in vectors.unbind(-2):  # Gram-Schmidt: for a few columns, far faster than batched LAPACK
            for unit in done:
                vector = vector - (vector * unit).sum(-1, keepdim=True) * unit
            square = (vector * vector).sum(-1, keepdim=True)
            done.append(vector * square.rsqrt())
            logs.append(square)
        return torch.stack(done, -2).mT, 0.5 * torch.cat(logs, -1).log().sum(-1)

"""Groups that lie over a manifold, where a move of any fixed shape is reversible.

A stretched Gaussian step has no meaning on a sphere, whose tangent spaces turn as it moves. It has one in Rⁿ, whose
lines project to the sphere's geodesics, and in a Lie algebra. Kernels learn a target's shape in such a parametrization.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.functions import with_pullback
from torchgeowalk.manifolds.base import Manifold
from torchgeowalk.randomness import Randomness

#: What ``Parametrization.offset`` gives for a position that no move reaches.
UNREACHED = 1e9
#: Takes the gradient of an energy in the point to that of its sum with the parametrization's own, in the position.
Pull = Callable[[Tensor], Tensor]


class Parametrization:
    """Positions ``(..., size)`` that move by offsets ``(..., dim)``. The defaults are those of a flat space."""

    #: Whether the parametrization serves at least as well as the manifold's own geodesics on round targets too.
    preferred = True
    #: Plain data that tells apart the parametrizations of one manifold, if it has several; see ``best_variant``.
    variant: Any = None

    def __init__(self, manifold: Manifold, size: int, dim: int) -> None:
        self.manifold, self.size, self.dim = manifold, size, dim

    @property
    def unbounded(self) -> list[bool]:
        """Which of a position's coordinates range over the real line, whatever the others are."""
        return [self.manifold.free_size == self.size] * self.size

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        """A draw of the position, given its point."""
        return self.manifold.flatten(x)

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        """The point, and an energy such that ``exp(-energy) dq`` projects to the Riemannian volume."""
        return self.manifold.unflatten(q), 0.0

    def linearize(self, q: Tensor) -> tuple[Tensor, Tensor | float, Pull]:
        """``lower``, and the chain rule through it."""
        if type(self).lower is Parametrization.lower:
            return *self.lower(q), self.manifold.flatten

        def lower(q: Tensor) -> Tensor:
            x, energy = self.lower(q)
            return torch.cat([self.manifold.flatten(x), (energy + torch.zeros_like(q[..., 0])).unsqueeze(-1)], -1)

        both, pull = with_pullback(lower, q)
        x, energy = self.manifold.unflatten(both[..., :-1].contiguous()), both[..., -1]
        return x, energy, lambda slope: pull(torch.nn.functional.pad(self.manifold.flatten(slope), (0, 1), value=1))

    def best_variant(self, x: Tensor, single: bool) -> Any:
        """The ``variant`` in which the law of the independent points ``(n, *shape)`` is nearest to a Gaussian.

        ``single`` says that the law has no other modes, so the parametrization need only be good near these points.
        """
        return self.variant

    def gaussian_variant(self, x: Tensor) -> Any:
        """``best_variant`` for a law with one mode, which a Gaussian is to stand in for."""
        return self.best_variant(x, True)

    def with_variant(self, variant: Any) -> "Parametrization":
        return self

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


class FreeParametrization(Parametrization):
    """The free coordinates of a manifold that has no others."""

    preferred = False

    def __init__(self, manifold: Manifold) -> None:
        super().__init__(manifold, manifold.dim, manifold.dim)

    def lift(self, x: Tensor, random: Randomness) -> Tensor:
        return self.manifold.free(x)[0]

    def lower(self, q: Tensor) -> tuple[Tensor, Tensor | float]:
        x = self.manifold.assemble(q, q)
        return x, -self.manifold.free(x)[1]

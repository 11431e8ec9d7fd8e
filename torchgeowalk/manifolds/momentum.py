"""How an optimizer averages gradients on a manifold, and steps along that average. See ``Manifold.momentum``."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchgeowalk.manifolds import linalg

if TYPE_CHECKING:
    from torchgeowalk.manifolds.base import Manifold


class Momentum:
    """A tangent vector, moved by geoopt's ``retr_transp`` as in Riemannian Adam (Bécigneul and Ganea 2019).

    Points ``x`` and momenta ``m`` are ``(..., *manifold.shape)``. ``maps`` may be a geoopt manifold with the same
    points and metric as ``manifold``.
    """

    #: Whether rounding error builds up over steps, so that the caller must apply ``nearest`` now and then.
    drifts = False

    def __init__(self, manifold: "Manifold", maps: Any = None) -> None:
        self.manifold = manifold
        self.maps = manifold if maps is None else maps
        #: Points whose keys are equal can be stacked, and stepped as one tensor.
        self.key: Hashable = id(self.maps)

    def square(self, x: Tensor, v: Tensor) -> Tensor:
        """The squared length of a tangent vector in each factor of the manifold, to broadcast against it."""
        return self.maps.component_inner(x, v).real.clamp_min(0)

    def stored(self, x: Tensor, v: Tensor) -> Tensor:
        """A tangent vector, in the coordinates that momenta are kept in."""
        return v

    def blend(self, x: Tensor, m: Tensor, gradient: Tensor, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        """``beta * m + (1 - beta) * g`` for the Riemannian form g of a Euclidean gradient, and g's second moment."""
        g = self.maps.egrad2rgrad(x, gradient)
        return g.lerp(m, beta), self.square(x, g)

    def advance(self, x: Tensor, m: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        """The end of the step ``rate * m``, and ``m`` carried there."""
        return self.maps.retr_transp(x, rate * m, m)

    def nearest(self, x: Tensor) -> Tensor:
        """``projx``, for points that are off by little more than rounding."""
        return self.maps.projx(x)


class GeodesicMomentum(Momentum):
    """The velocity of a geodesic. Unlike a retraction's steps, these add no friction, so sampling takes them."""

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.manifold.flow(x, v)[:2]

    def advance(self, x: Tensor, m: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        y, velocity = self.flow(x, rate * m)
        return y, velocity / rate


class FrameMomentum(Momentum):
    """For orthonormal columns: the steps of geoopt's ``EuclideanStiefel``, in half the time.

    Its QR factorisation is found from a Cholesky factor. Its transport is a projection, as is its Riemannian gradient,
    so ``m`` is left behind by ``advance``, and one projection in ``blend`` does both.
    """

    def __init__(self, manifold: "Manifold") -> None:
        super().__init__(manifold)
        self.key = id(type(manifold)), manifold.shape

    def blend(self, x: Tensor, m: Tensor, gradient: Tensor, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        blended = self.manifold.proju(x, gradient.lerp(m, beta))
        return blended, (vector_norm(blended - beta * m, dim=(-2, -1), keepdim=True) / (1 - beta)).square()

    def advance(self, x: Tensor, m: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        y = x + rate * m  # yᵀy is I plus the step's square, so a step of any length has a factor
        factor = torch.linalg.cholesky_ex(y.mT @ y)[0]
        return torch.linalg.solve_triangular(factor, y.mT, upper=False).mT, m

    def nearest(self, x: Tensor) -> Tensor:
        return linalg.reorthonormalize(x)


class RotationMomentum(FrameMomentum):
    """For square orthogonal matrices: a skew matrix ``a``, which stands for the tangent vector ``a @ x``.

    It needs no transport, and each entry has a second moment of its own, as under a parametrization (Lezcano-Casado
    and Martínez-Rubio 2019). These are scaled so that a step is no longer than under one moment for the whole matrix.
    With ``a`` on the left, its entries belong to fixed coordinates of the data in ``data @ x``, whose scales differ.
    Steps are Cayley's, which may be of any length.
    """

    drifts = True

    def __init__(self, manifold: "Manifold", weight: float) -> None:
        super().__init__(manifold)
        self.weight = weight
        self.key = self.key, weight

    def stored(self, x: Tensor, v: Tensor) -> Tensor:
        a = v @ x.mT
        return (a - a.mT).mul_(0.5)

    def blend(self, x: Tensor, m: Tensor, gradient: Tensor, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        a = gradient @ x.mT
        g = (a - a.mT).mul_(0.5 / self.weight)
        return g.lerp(m, beta), g.square_().mul_(2 * self.manifold.dim * self.weight)

    def advance(self, x: Tensor, m: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        if not linalg.on_host(x):  # a card's LU synchronises, so the step is (I - a²/4)⁻¹ (a + a²/2) x
            a = rate * m
            square = a @ a
            factor = torch.linalg.cholesky_ex(linalg.eye(a) - square / 4)[0]  # no eigenvalue is below 1
            half = torch.linalg.solve_triangular(factor, (a + square / 2) @ x, upper=False)
            return x + torch.linalg.solve_triangular(factor.mT, half, upper=True), m
        # (I - a/2)⁻¹ (I + a/2) x is 2 (I - a/2)⁻¹ x - x. torch solves the transposed system faster.
        system = (rate * m).mul_(-0.5)
        system.diagonal(dim1=-2, dim2=-1).fill_(1)
        return torch.linalg.solve_ex(system.mT, x.mT, left=False)[0].mT.mul_(2).sub_(x), m

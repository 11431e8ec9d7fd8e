"""Short steps along geodesics, for the optimizer whose step must cost no more than Adam's.

Training needs a geodesic only to second order in the step, which on the manifolds that networks use most costs a
fraction of the exponential map. Such steps add a little friction, so sampling takes each manifold's own ``geodesic``.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchgeowalk.kernels.reflection import reflect
from torchgeowalk.manifolds import Euclidean, Grassmann, Manifold, Power, SpecialOrthogonal, Sphere, Stiefel
from torchgeowalk.manifolds.isometric import Isometric, Stereographic
from torchgeowalk.regions import Region
from torchgeowalk.target import Geodesics, Target


class Stepper:
    """Exact geodesics. ``x`` may hold many points of ``manifold``."""

    def __init__(self, manifold: Manifold) -> None:
        self.manifold, self.noise_size = manifold, manifold.noise_size

    def length(self, x: Tensor, v: Tensor) -> Tensor:
        """Of each point's part of ``v``, with axes kept, as ``RiemannianAdam`` measures gradients."""
        return self.manifold.component_inner(x, v).real.clamp_min(0).sqrt_()

    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """The Riemannian gradient and its ``length``, whose sign does not matter."""
        g = self.manifold.egrad2rgrad(x, g)
        return g, self.length(x, g)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return self.manifold.gaussian(x, z.view(*x.shape[: x.ndim - self.manifold.ndim], -1))

    def cut(self, x: Tensor, v: Tensor, bound: float) -> Tensor:
        return v.div_(self.length(x, v).div_(bound).clamp_min_(1))

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        """Move ``x`` and carry ``v`` along, both in place. A step longer than ``bound`` may be cut."""
        y, w = self.manifold.geodesic(x, self.cut(x, v, bound), bound)
        v.copy_(w)
        x.copy_(y)


class Flat(Stepper):
    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        return g, g

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return z.view(x.shape)

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        x.add_(v)


class Rows(Stepper):
    """Unit vectors. As in SHAKE, the step is projected, and its chord is the next velocity."""

    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        g = torch.addcmul(g, x, (x * g).sum(-1, keepdim=True), value=-1)
        return g, vector_norm(g, dim=-1, keepdim=True)

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        y = x + v
        torch.sub(y.div_(vector_norm(y, dim=-1, keepdim=True)), x, out=v)
        x.copy_(y)


class Frames(Stepper):
    """Orthonormal columns, likewise. The projection is ``y (I + e)^(-1/2)`` by its series, where ``e = yᵀy - I``."""

    def length(self, x: Tensor, v: Tensor) -> Tensor:
        return vector_norm(v, dim=(-2, -1), keepdim=True)

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        y = torch.addcdiv(x, v, self.length(x, v).clamp_min_(bound), value=bound)
        # The step's square is at most bound², and the chord's normal part adds as much again.
        degree = math.ceil(math.log(4 * torch.finfo(y.dtype).eps) / math.log(max(2 * bound**2, 1e-12))) - 1
        multiply_add, frames = (torch.addmm, y) if y.ndim == 2 else (torch.baddbmm, y.flatten(0, -3))
        series = e = frames.mT @ frames
        e.diagonal(0, -2, -1).sub_(1)
        for k in range(degree, 1, -1):
            series = multiply_add(e, e, series, alpha=0.5 / k - 1)
        y = multiply_add(frames, frames, series, alpha=-0.5).view_as(y)
        torch.sub(y, x, out=v)
        x.copy_(y)


class Poincare(Stepper):
    """The ball of radius r, in which a step ``v`` has length ``|v| / room``, with ``room = (1 - |x/r|²) / 2``."""

    def __init__(self, manifold: Manifold, radius: float) -> None:
        super().__init__(manifold)
        self.radius = radius

    def room(self, x: Tensor) -> Tensor:
        return torch.rsub((x * x).sum(-1, keepdim=True), 0.5, alpha=0.5 / self.radius**2)

    def gradient(self, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        room = self.room(x)
        return g * (room * room), vector_norm(g, dim=-1, keepdim=True).mul_(room)

    def gaussian(self, x: Tensor, z: Tensor) -> Tensor:
        return z.view(x.shape) * self.room(x)

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        room, radius = self.room(x), self.radius
        speed = vector_norm(v, dim=-1, keepdim=True)
        cut = torch.minimum(speed, room * (bound * min(radius, 1)))
        v.mul_(cut / speed.clamp_min_(1e-30))
        # The geodesic equation's acceleration, in units of 1 / r².
        turn = torch.addcmul(x * (cut * cut), v, (x * v).sum(-1, keepdim=True), value=-2).div_(room)
        x.add_(v).add_(turn, alpha=0.5 / radius**2)
        v.add_(turn, alpha=1 / radius**2)
        edge = radius * (1 - (4e-3 if x.dtype == torch.float32 else 1e-5))  # geoopt's own functions clip beyond this
        x.div_(vector_norm(x, dim=-1, keepdim=True).div_(edge).clamp_min_(1))


class Confined(Stepper):
    """Steps that would leave the region are reflected, which is right only if all directions share one scale."""

    def __init__(self, region: Region) -> None:
        super().__init__(region.manifold)
        self.region = region

    def length(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold.per_point(self.manifold.inner(x, v).clamp_min(0).sqrt_())

    def advance(self, x: Tensor, v: Tensor, bound: float) -> None:
        one = x.real.new_ones(())
        region = self.region.prepared(one.dtype, one.device, None)
        y, w = reflect(Target(self.manifold, region, None, False, None, Geodesics(self.manifold), one), x, v, one)[:2]
        v.copy_(w)
        x.copy_(y)


def stepper_for(manifold: Manifold, region: Region | None, exact: bool) -> Stepper:
    if region is not None:
        return Confined(region)
    while type(manifold) is Power:
        manifold = manifold.base
    if type(manifold) is Euclidean:
        return Flat(manifold)
    if exact:
        return Stepper(manifold)
    if type(manifold) is Sphere:
        return Rows(manifold)
    if isinstance(manifold, Stiefel | Grassmann | SpecialOrthogonal):
        return Frames(manifold)
    if (
        isinstance(manifold, Isometric)
        and isinstance(manifold.coordinates, Stereographic)
        and manifold.coordinates.sign < 0
    ):
        return Poincare(manifold, manifold.coordinates.unit)
    return Stepper(manifold)

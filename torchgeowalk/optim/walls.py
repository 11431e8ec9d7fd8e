"""Steps that stay inside a region. Except in a box, they are right only if all directions share one scale."""

import math

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.kernels.reflection import reflect
from torchgeowalk.manifolds import Euclidean
from torchgeowalk.manifolds.momentum import GeodesicMomentum, Momentum
from torchgeowalk.regions import Polytope, Region
from torchgeowalk.regions.constraints import limits
from torchgeowalk.target import Geodesics, Target

MOST_PROJECTIONS = 50  # one suffices for a box, and a handful for a simplex
CLEARANCE, GROWTH = 1e-3, 1.3  # a step aims inside by this share of its overshoot, and by so much more at each turn


class ReflectedMomentum(GeodesicMomentum):
    """For sampling, and for an oracle: a step that would leave the region is reflected or turned back."""

    def __init__(self, region: Region) -> None:
        super().__init__(region.manifold.current())
        self.region, self.key = region, id(region)

    def square(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold.per_point(self.manifold.inner(x, v).clamp_min(0))

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        one = x.real.new_ones(())
        region = self.region.prepared(one.dtype, one.device, None)
        target = Target(self.manifold, region, None, False, None, Geodesics(self.manifold), one)
        return reflect(target, x, v, one)[:2]


class ProjectedMomentum(ReflectedMomentum):
    """For minimising: a step is projected back into the region, and so slides along the walls that it presses on.

    Reflection would turn every step back in a corner. The projection takes Polyak's steps on the squared excesses.
    """

    def square(self, x: Tensor, v: Tensor) -> Tensor:
        """In flat space, a step moves each coordinate by about ``lr``, as Adam's does."""
        flat = self.manifold.curvature == (0, 0)
        return super().square(x, v) / (self.manifold.dim if flat else 1)

    def flow(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        manifold, region = self.manifold, self.region.prepared(x.real.dtype, x.device, None)
        y, w = manifold.flow(x, v)[:2]
        levels = region.levels(y)
        clearance = CLEARANCE * levels.amax(-1, keepdim=True)
        for _ in range(MOST_PROJECTIONS):
            outside = levels.amax(-1, keepdim=True) > 0
            if not outside.any():
                break
            excess = ((levels + clearance).clamp_min(0) * outside).nan_to_num(0, 0, 0)
            slope = value_and_gradient(lambda p, excess=excess: (region.levels(p) * excess).sum(-1), y)[1]  # type: ignore[misc]
            normal = manifold.egrad2rgrad(y, slope)
            length = manifold.per_point(excess.square().sum(-1) / manifold.inner(y, normal))
            y = manifold.expmap(y, (-length * normal).nan_to_num(0, 0, 0))
            levels = region.levels(y)
            clearance = GROWTH * clearance
        inside = manifold.per_point(region.contains(y))
        return torch.where(inside, y, x), torch.where(inside, manifold.proju(y, w), -v)


class ClampedMomentum(Momentum):
    """Between bounds on coordinates: Adam's own step, clamped."""

    def __init__(self, box: Polytope) -> None:
        super().__init__(Euclidean())
        self.box, self.key = box, id(box)

    def advance(self, x: Tensor, m: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        (*_, lower, upper), space = self.box.given, self.box.ambient
        low, high = limits(space, "lower", lower, -math.inf), limits(space, "upper", upper, math.inf)
        return (x + rate * m).clamp(space.unflatten(low.to(x)), space.unflatten(high.to(x))), m


def momentum_within(region: Region, sampling: bool) -> Momentum:
    if sampling or not region.has_levels:
        return ReflectedMomentum(region)
    if isinstance(region, Polytope) and isinstance(region.manifold, Euclidean) and region.given[0] is None:
        return ClampedMomentum(region)
    return ProjectedMomentum(region)

"""Many parameters as one point of a product manifold."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchgeowalk.manifolds import Euclidean, Manifold, Product
from torchgeowalk.optim.parameters import Slot, working
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Region


class Joint:
    """Points are flat, in the widest of the parameters' dtypes, on the first one's device."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots, self.parameters = slots, [slot.parameter for slot in slots]
        self.dtype = working(functools.reduce(torch.promote_types, [p.dtype.to_real() for p in self.parameters]))
        self.device = self.parameters[0].device
        self.manifold = Product(*[slot.manifold for slot in slots])
        self.region = _Regions(self) if any(slot.region is not None for slot in slots) else None
        #: For each coordinate of a step, the index of its slot.
        sizes = torch.tensor(self.manifold.noise_sizes, device=self.device)
        self.owner = torch.repeat_interleave(sizes)

    def read(self) -> Tensor:
        """The parameters' values, checked."""
        parts = [slot.manifold.flatten(slot.checked()).to(self.device, self.dtype) for slot in self.slots]
        return torch.cat(parts)

    def values(self, x: Tensor) -> list[Tensor]:
        """Points ``(..., size)`` as each parameter's values."""
        return [slot.unview(part) for slot, part in zip(self.slots, self.manifold.unpack(x), strict=True)]

    def holds(self, x: Tensor) -> bool:
        """Whether the parameters are at ``x``."""
        return all(torch.equal(p, value.to(p)) for p, value in zip(self.parameters, self.values(x), strict=True))

    def units(self) -> list[float]:
        """For each parameter, the deviation of each coordinate of a first step.

        A plain tensor is taken to have been initialised at its natural size,
        and one of zeros, such as a bias, borrows the size of the others.
        """
        sizes = {
            index: float(slot.checked().square().mean().sqrt())
            for index, slot in enumerate(self.slots)
            if type(slot.manifold) is Euclidean
        }
        usual = min((size for size in sizes.values() if 0 < size < math.inf), default=1.0)
        return [
            _within_region(slot, (sizes[index] or usual) if index in sizes else _unit(slot.manifold))
            for index, slot in enumerate(self.slots)
        ]

    def per_coordinate(self, factors: Sequence[float]) -> Tensor | float:
        if len(set(factors)) == 1:
            return factors[0]
        return torch.tensor(factors, dtype=self.dtype, device=self.device)[self.owner]


def _unit(manifold: Manifold) -> float:
    """About a radian for each point."""
    return min(0.6 * manifold.longest_step, 1.2 * math.sqrt(manifold.factors / manifold.dim))


def _within_region(slot: Slot, unit: float) -> float:
    """Shorten the step until it stays inside half as often as any shorter one, which at a wall is not always."""
    if slot.region is None:
        return unit
    x = slot.checked()
    z = Randomness(0, x.dtype.to_real(), x.device).normal(32, slot.manifold.noise_size)
    steps = [unit * 0.5**k for k in range(20)]
    shares = [
        float(slot.inside(slot.manifold.walk(x.expand(32, *x.shape), step * z)[0]).float().mean()) for step in steps
    ]
    return next(step for step, share in zip(steps, shares, strict=True) if share >= max(shares) / 2)


class _Regions(Region):
    """The points whose every parameter is inside its group's region."""

    def __init__(self, joint: Joint) -> None:
        self._attach(joint.manifold)
        self.product = joint.manifold
        self.regions = {
            index: slot.region.prepared(joint.dtype, joint.device, None)
            for index, slot in enumerate(joint.slots)
            if slot.region is not None
        }
        self.has_levels = any(region.has_levels for region in self.regions.values())
        self.has_oracle = any(region.has_oracle for region in self.regions.values())

    def _gather(self, method: str, x: Tensor) -> Tensor:
        parts = self.product.unpack(x)
        results = [
            getattr(region, method)(parts[index]).reshape(*x.shape[:-1], -1)
            for index, region in self.regions.items()
            if getattr(region, f"has_{method}")
        ]
        return torch.cat(results, -1)

    def oracle(self, x: Tensor) -> Tensor:
        return self._gather("oracle", x).all(-1)

    def levels(self, x: Tensor) -> Tensor:
        return self._gather("levels", x)

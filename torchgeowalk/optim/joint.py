"""Many parameters as one point of a product manifold."""

import functools
import math

import torch
from torch import Tensor

from torchgeowalk.manifolds import Euclidean, Manifold, Product
from torchgeowalk.minimize.starts import UNIFORM_EXTENT
from torchgeowalk.optim.parameters import Slot, working
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Region

FIRST_ANGLE = 1.2  # radians that the first step moves each point of a curved parameter
TRIAL_STEPS, HALVINGS = 32, 20  # with which a first step is fitted to a region, down to a millionth


class Joint:
    """Points are flat, in the widest of the parameters' dtypes, on the first one's device."""

    def __init__(self, slots: list[Slot]) -> None:
        # Plain tensors go last, as one factor, so that a step's count of operations does not grow with theirs.
        curved = [slot for slot in slots if not slot.plain]
        plain = [slot for slot in slots if slot.plain]
        rest = [Euclidean(sum(slot.manifold.size for slot in plain))] if plain else []
        self.slots, self.manifold = curved + plain, Product(*[slot.manifold for slot in curved], *rest)
        self.parameters, self.sizes = [slot.parameter for slot in self.slots], [s.manifold.size for s in self.slots]
        self.dtype = working(functools.reduce(torch.promote_types, [p.dtype.to_real() for p in self.parameters]))
        self.device = self.parameters[0].device
        self.region = _Regions(self) if any(slot.region is not None for slot in slots) else None
        self.beta = torch.ones(1, 1, 1, dtype=self.dtype, device=self.device)
        self._scales: tuple[list[float], Tensor | None] = ([], None)
        self._last: tuple[Tensor | None, list[Tensor]] = (None, [])

    def read(self) -> Tensor:
        """The parameters' values, checked."""
        parts = [slot.manifold.flatten(slot.checked()).to(self.device, self.dtype) for slot in self.slots]
        return torch.cat(parts)

    def values(self, x: Tensor) -> list[Tensor]:
        """Points ``(..., size)`` as each parameter's values."""
        if x is self._last[0]:  # the best point, which one step stores and the next compares
            return self._last[1]
        parts = zip(self.slots, x.split_with_sizes(self.sizes, -1), strict=True)
        values = [slot.unview(slot.manifold.unflatten(part)) for slot, part in parts]
        self._last = (x, values) if x.ndim == 1 else self._last
        return values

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
            if slot.manifold.flat
        }
        usual = min((size for size in sizes.values() if 0 < size < math.inf), default=1.0)
        return [
            _within_region(slot, (sizes[index] or usual) if index in sizes else _unit(slot.manifold))
            for index, slot in enumerate(self.slots)
        ]

    def per_coordinate(self, factors: list[float]) -> Tensor | None:
        """One number for each parameter, as one for each coordinate of a step; or ``None`` if all are 1."""
        if factors != self._scales[0]:
            sizes = torch.tensor([slot.manifold.noise_size for slot in self.slots], device=self.device)
            scales = torch.tensor(factors, dtype=self.dtype, device=self.device).repeat_interleave(sizes)
            self._scales = factors, None if all(math.isclose(factor, 1) for factor in factors) else scales
        return self._scales[1]


def _unit(manifold: Manifold) -> float:
    return min(UNIFORM_EXTENT * manifold.longest_step, FIRST_ANGLE * math.sqrt(manifold.factors / manifold.dim))


def _within_region(slot: Slot, unit: float) -> float:
    """Shorten the step until it stays inside half as often as any shorter one, which at a wall is not always."""
    if slot.region is None:
        return unit
    x = slot.checked()
    z = Randomness(0, x.dtype.to_real(), x.device).normal(TRIAL_STEPS, slot.manifold.noise_size)
    steps, starts = [unit * 0.5**k for k in range(HALVINGS)], x.expand(TRIAL_STEPS, *x.shape)
    shares = [float(slot.inside(slot.manifold.retract(starts, step * z)).float().mean()) for step in steps]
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

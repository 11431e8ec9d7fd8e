"""Regions: the paper's membership oracle, and what a region may offer beyond it."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.manifolds import Manifold
from torchgeowalk.manifolds.affine import Section
from torchgeowalk.randomness import Randomness


class Region:
    """The points of a manifold that a membership oracle accepts.

    An oracle is the most general region and the slowest to explore. Prefer ``Ball``, ``Polytope`` or ``Sublevel``,
    whose boundaries can be found and reflected from. ``a & b`` is the intersection.

    Args:
        manifold: One of ours. Convert a geoopt one with ``from_geoopt``.
        contains: From points ``(n, *shape)`` to bools ``(n,)``.

    Example:
        >>> from torchgeowalk import Sphere
        >>> Region(Sphere(3), lambda x: x[:, 2] > 0).contains(torch.eye(3))
        tensor([False, False,  True])

    References:
        Goyal and Shetty (2019), Sampling and optimization on convex sets in Riemannian manifolds of non-negative
        curvature, COLT, arXiv:1907.10524.
    """

    #: Whether ``levels`` exists, and whether membership needs more than that.
    has_levels, has_oracle = False, True
    #: Whether the region is known to be in one piece, so that walkers may all start from one point.
    connected = False
    #: Whether its points move with tensors that require gradients, as ``slide`` gives.
    slides = False
    #: The tensor whose dtype and device a run follows.
    like: Tensor | None = None
    batch: int | None = None
    #: The constructor's arguments after the manifold, if they may be tensors that an optimizer changes.
    given: tuple[Any, ...] = ()

    def __init__(self, manifold: Manifold, contains: Function) -> None:
        self._attach(manifold)
        checks.function("contains", contains)
        self.function = contains

    def _attach(self, manifold: Manifold) -> None:
        if not isinstance(manifold, Manifold):
            raise TypeError(
                f"manifold must be a torchgeowalk manifold such as gw.Sphere(3), got {manifold!r}. Convert a geoopt "
                f"one with gw.from_geoopt(manifold, shape), and intersect regions with &."
            )
        self.manifold = manifold

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.manifold})"

    def __and__(self, other: "Region") -> "Region":
        return Intersection(self, other) if isinstance(other, Region) else NotImplemented

    def renewed(self, batch: int | None) -> Self:
        """A copy that follows the present values, and carries the gradients, of the tensors that it was given.

        Its manifold is fixed at the present curvatures and scales.
        """
        manifold = self.manifold.current()
        region = self.on(manifold)
        region.manifold, region.batch = manifold, batch
        return region

    def on(self, manifold: Manifold) -> Self:
        """The region that the same arguments give on a manifold with the same points."""
        return type(self)(manifold, *self.given) if self.given else copy.copy(self)

    def prepared(self, dtype: torch.dtype, device: torch.device, batch: int | None) -> Self:
        """A copy for one run, with its tensors detached and beside the walkers."""
        region = self.renewed(batch)
        for name, value in vars(region).items():
            if isinstance(value, Tensor):
                kind = dtype.to_complex() if value.is_complex() else dtype if value.is_floating_point() else value.dtype
                value = value.detach().to(kind).to(device, copy=True)
                setattr(region, name, value.as_subclass(Tensor))
        return region

    def contains(self, x: Tensor, level: Tensor | float = 0.0) -> Tensor:
        """Whether points ``(..., *shape)`` are inside. A positive ``level`` relaxes constraints that have levels."""
        if not self.has_levels:
            return self.oracle(x)
        inside = self.levels(x).amax(-1) <= level
        return inside & self.oracle(x) if self.has_oracle else inside

    def clears(self, x: Tensor) -> Tensor:
        """``contains``, less the points that another rounding could put on a wall, where a density may be NaN."""
        return self.contains(x)

    def slide(self, x: Tensor) -> Tensor:
        """The same points, with the gradients that keep them on the region's equalities if those change."""
        return x

    def oracle(self, x: Tensor) -> Tensor:
        inside = call("contains", self.function, x, self.manifold.ndim, self.batch)
        if inside.dtype != torch.bool:
            raise TypeError(f"contains must return bools, got {inside.dtype}. For f(x) <= 0, use gw.Sublevel.")
        return inside

    def levels(self, x: Tensor) -> Tensor:
        """One value for each constraint, ``(..., m)``; inside, none is positive."""
        raise NotImplementedError

    def hints(self) -> list[Tensor]:
        """Points that are likely to be inside."""
        return []

    def walls(self) -> tuple[Tensor, Tensor] | None:
        """``A`` and ``b``, if the region is ``A q <= b`` in the flat parametrization of its manifold."""
        return None

    def chord(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        """The times, one negative and one positive, at which the geodesic leaves the region, if they are known."""
        return None

    def propose(self, random: Randomness, *size: int) -> tuple[Tensor, Tensor] | None:
        """Points and a mask, such that the masked points are uniform on a set that holds the region."""
        return None


class Intersection(Region):
    """What ``a & b`` builds: the points in all of the ``regions``, which must be of one manifold."""

    def __init__(self, *regions: Region) -> None:
        self.parts = [part for region in regions for part in getattr(region, "parts", [region])]
        #: The parts that lie in a section of the others' manifold, as a polytope with equalities does.
        self.sections = [part for part in self.parts if type(part.manifold) is Section]
        if sum(part.manifold.dim < part.manifold.ambient[0].dim for part in self.sections) > 1:
            raise ValueError("Two polytopes with equalities cannot be intersected. Give all equalities to one of them.")
        self.sections.sort(key=lambda part: part.manifold.dim)
        self._attach((self.sections or self.parts)[0].manifold)
        first, *others = (getattr(part, "ambient", part.manifold) for part in self.parts)
        for other in others:
            if repr(other) != repr(first):
                raise ValueError(f"Regions of {first} and of {other} cannot be intersected.")
        self.has_levels = any(part.has_levels for part in self.parts)
        self.has_oracle = any(part.has_oracle for part in self.parts)
        self.connected = self.walls() is not None
        self.like = next((part.like for part in self.parts if part.like is not None), None)

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.parts))

    def renewed(self, batch: int | None) -> Self:
        return type(self)(*[part.renewed(batch) for part in self.parts])

    def prepared(self, dtype: torch.dtype, device: torch.device, batch: int | None) -> Self:
        return type(self)(*[part.prepared(dtype, device, batch) for part in self.parts])

    def clears(self, x: Tensor) -> Tensor:
        return torch.stack([part.clears(x) for part in self.parts]).all(0)

    def oracle(self, x: Tensor) -> Tensor:
        return torch.stack([part.oracle(x) for part in self.parts if part.has_oracle]).all(0)

    def levels(self, x: Tensor) -> Tensor:
        return torch.cat([part.levels(x) for part in self.parts if part.has_levels], -1)

    def hints(self) -> list[Tensor]:
        return [hint for part in self.sections[:1] or self.parts for hint in part.hints()]

    def walls(self) -> tuple[Tensor, Tensor] | None:
        walls = [wall for wall in [part.walls() for part in self.parts] if wall is not None]
        if len(walls) < len(self.parts) or self.sections:
            return None
        first = walls[0][0]
        return torch.cat([a.to(first) for a, _ in walls]), torch.cat([b.to(first) for _, b in walls])

    def chord(self, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
        chords = [chord for chord in [part.chord(x, v) for part in self.parts] if chord is not None]
        if not chords or self.sections:
            return None
        return torch.stack([low for low, _ in chords]).amax(0), torch.stack([high for _, high in chords]).amin(0)

    def propose(self, random: Randomness, *size: int) -> tuple[Tensor, Tensor] | None:
        return next((drawn for part in self.sections or self.parts if (drawn := part.propose(random, *size))), None)


def parts(region: Region | None) -> list[Region]:
    """The regions of which this one is the intersection."""
    return [] if region is None else getattr(region, "parts", [region])

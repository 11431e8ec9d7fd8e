"""Exact draws of the reference law inside a region, by rejection. Each problem keeps its own count."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.moves import evaluate
from torchgeowalk.target import Reference, Target

BATCH_NUMBERS, LARGEST_BATCH = 2**21, 2**25  # in one batch of proposals; and if that many draws are wanted anyway
MARGIN = 1.2  # more are proposed than the rate so far calls for, so that one more batch usually suffices


class Found(NamedTuple):
    """Points ``(problems, k, *shape)``, of which each problem's first ``counts`` are good."""

    points: Tensor
    counts: Tensor

    @property
    def least(self) -> int:
        return int(self.counts.min())

    @property
    def mask(self) -> Tensor:
        return torch.arange(self.points.shape[1], device=self.counts.device) < self.counts.unsqueeze(-1)

    def __add__(self, other: "Found") -> "Found":  # type: ignore[override]
        return select(torch.cat([self.points, other.points], 1), torch.cat([self.mask, other.mask], 1))

    def spread(self, count: int) -> Tensor:
        """``count`` of each problem's good points, evenly spaced, and repeated if there are too few."""
        return _rows(self.points, torch.arange(count, device=self.counts.device) * self.counts.unsqueeze(-1) // count)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device).unsqueeze(-1), index]


def select(x: Tensor, good: Tensor) -> Found:
    counts = good.sum(-1)
    if good.all():
        return Found(x, counts)
    return Found(_rows(x, (~good).byte().argsort(dim=-1, stable=True)[:, : int(counts.max())]), counts)


def valid(context: Context, target: Target, x: Tensor, good: Tensor | None = None) -> Found:
    """Those of the points ``(problems or 1, k, *shape)`` that are inside, and have mass."""
    x = x.expand(target.problems, *x.shape[1:])
    inside = target.inside(x[:, None])[:, 0]
    found = select(x, inside if good is None else inside & good)
    if target.function is None:
        return found
    if not found.least:  # some problem has no point at which its function may be called
        return Found(x[:, :0], 0 * found.counts)
    inner = torch.where(target.manifold.per_point(found.mask), found.points, found.points[:, :1])
    return select(inner, found.mask & evaluate(context, target, inner[:, None]).energy[:, 0].isfinite())


def _propose(context: Context, target: Target, count: int) -> tuple[Tensor, Tensor | None] | None:
    """Points ``(problems, count, *shape)`` and a mask of those that are draws of the reference law, if it has any."""
    manifold, random, size = target.manifold, context.random, (target.problems, count)
    if target.reference is None and target.region is not None and (drawn := target.region.propose(random, *size)):
        return drawn
    if isinstance(target.reference, Reference) and manifold.has_reference:
        x = target.reference.draw(random, size[0], 1, count)
        return x[:, 0], target.reference.energy(x).isfinite()[:, 0]
    if target.reference is None and manifold.compact:
        return manifold.uniform(random.normal(*size, manifold.uniform_size)), None
    return None


def exact_draws(context: Context, target: Target, count: int, patience: float, search: float = 0) -> Found:
    """Up to ``count`` draws of the reference law where the target has mass.

    It gives up once more than ``patience`` proposals would be needed, but tries ``search`` while it has found none.
    """
    manifold, beta = target.manifold, target.beta
    none = manifold.cast(beta.new_zeros(target.problems, 0, *manifold.shape), beta.dtype, beta.device)
    found = Found(none, torch.zeros(target.problems, dtype=torch.long, device=beta.device))
    tried = 0
    largest = max(min(count, LARGEST_BATCH // manifold.size + 1), BATCH_NUMBERS // (manifold.size * target.problems))
    while (have := found.least) < count:
        context.count(0)  # proposals alone may take long
        if tried * count / (have + 3 * math.sqrt(have) + 3) > patience and (have or tried >= search):
            break
        size = min(4 * tried, math.ceil(MARGIN * (count - have + 4) * tried / max(have, 1))) if tried else count
        size = min(size, largest)
        drawn = _propose(context, target, size)
        if drawn is None:
            break
        found += valid(context, target, *drawn)
        tried += size
        found = Found(found.points[:, :count], found.counts.clamp_max(count))
    return found

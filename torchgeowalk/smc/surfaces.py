"""Reaching a ``LevelSet`` and a region of it together, from many starts, so that every piece is found."""

import math

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.manifolds import LevelSet, linalg
from torchgeowalk.manifolds.equations import levenberg_marquardt, scattered
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions import Region
from torchgeowalk.target import Target
from torchgeowalk.target.evaluation import FAILURES

STARTS, MOST_NUMBERS = (16, 512), 2**20  # near the origin, and as many far from it; and numbers in their Jacobians
NEAR_SCALES, FAR_SCALES = (0.1, 10), (100, 1e4)
RETURNED = 0.1  # a far start that comes back to this share of its distance is on a bounded piece
OVERSHOOT = 1.5  # of a step to a wall, so that it ends inside; at 2, it would bounce between two walls for ever
SPREADING_STEPS, SHORTENING = 64, 0.7  # of a walk that fills the region: enough to shorten its step a billionfold


def surface_points(target: Target, count: int) -> Tensor | None:
    """Points ``(problems, count, n)`` inside and far apart. ``None`` unless levels lead to a region of a surface."""
    surface, region = target.manifold, target.region
    if not isinstance(surface, LevelSet) or region is None or not region.has_levels:
        return None
    random = Randomness(0, target.beta.dtype, target.beta.device)
    each = min(max(MOST_NUMBERS // (target.problems * surface.equations * surface.size), STARTS[0]), STARTS[1])
    size = target.problems, each, surface.size
    starts = torch.cat([scattered(random, *NEAR_SCALES, *size), scattered(random, *FAR_SCALES, *size)], 1)

    def both(x: Tensor) -> tuple[Tensor, Tensor]:
        (residual, jacobian), (excess, slope) = surface.linearize(x), _violation(region, x)
        return torch.cat([residual, excess], -1), torch.cat([jacobian, slope], -2)

    try:
        x, solved = levenberg_marquardt(both, _fill(region, random, starts))
    except (*FAILURES, TypeError):  # the levels have no gradient, or no value off the surface
        return None
    x = surface.projx(torch.where(solved.unsqueeze(-1), x, farthest_apart(x, solved, 1)))
    good = solved & target.inside(x[:, None])[:, 0]
    near = (torch.arange(2 * each, device=x.device) < each) | (x.norm(dim=-1) < RETURNED * starts.norm(dim=-1))
    good = torch.where((good & near).any(-1, keepdim=True), good & near, good)
    return farthest_apart(x, good, count) if good.any(-1).all() else None


def _violation(region: Region, x: Tensor) -> tuple[Tensor, Tensor]:
    """All the inequalities as one equation, linearized."""
    half_square, slope = value_and_gradient(lambda y: 0.5 * region.levels(y).clamp_min(0).square().sum(-1), x)
    excess = (2 * half_square).sqrt().unsqueeze(-1)
    return OVERSHOOT * excess, linalg.finite_part(slope / excess).unsqueeze(-2)


def _fill(region: Region, random: Randomness, starts: Tensor) -> Tensor:
    """Points spread over the region in Rⁿ. Steps to its walls alone would leave them all on the side of the origin."""
    x = levenberg_marquardt(lambda y: _violation(region, y), starts)[0]
    step = linalg.norm(x - starts) / math.sqrt(x.shape[-1])
    for _ in range(SPREADING_STEPS):
        trial = x + step * random.normal(*x.shape)
        inside = region.levels(trial).amax(-1, keepdim=True) <= 0
        x, step = torch.where(inside, trial, x), torch.where(inside, step, SHORTENING * step)
    return x


def farthest_apart(x: Tensor, good: Tensor, count: int) -> Tensor:
    """Of the ``good`` points ``(problems, k, n)``, each next one is the farthest from those before it."""
    gaps, chosen = torch.where(good, math.inf, -1.0), []
    for _ in range(count):
        chosen.append(x.take_along_dim(gaps.argmax(-1)[:, None, None], 1))
        gaps = torch.minimum(gaps, (x - chosen[-1]).norm(dim=-1).nan_to_num(0))
    return torch.cat(chosen, 1)

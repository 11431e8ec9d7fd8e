"""Starts in a region that may be in pieces, found by descending its levels.

Sampling must weigh pieces by their volume, and so loses the small ones. A minimum is as likely to lie in those, and a
descent reaches each piece from wherever it is the nearest, in a few dozen steps however small it is.
"""

import math

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.minimize.bfgs import descend
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.initialization import hot_target
from torchgeowalk.smc.probes import has_normals
from torchgeowalk.smc.rejection import exact_draws, select
from torchgeowalk.target import Target

FEWEST = 8  # descents that must arrive; with fewer, the walkers of the sampler do better
DESCENTS, DESCENT_NUMBERS = 256, 2**16  # at most, and in at most so many coordinates
ITERATIONS = 60  # of a descent, and 4 more for each dimension up to as many
SPREADING_STEPS = 30  # enough to tune a step to a piece, and to cross it


def feasible_starts(context: Context, target: Target, init: Tensor | None) -> Tensor | None:
    """Points ``(problems, k, *shape)`` inside, or ``None`` if the region is in one piece or descents fail."""
    region, manifold = target.region, target.manifold
    if region is None or region.connected or not region.has_levels:
        return None
    count = max(4 * FEWEST, min(DESCENTS, DESCENT_NUMBERS // (manifold.size * target.problems)))
    with context.uncounted():
        found = exact_draws(context, hot_target(target, init).but(region=None, function=None), count, 4 * count)
    return descend_levels(context, target, found.spread(count), FEWEST) if found.least else None


def descend_levels(context: Context, target: Target, starts: Tensor, fewest: int) -> Tensor | None:
    """Where descents from ``starts (problems, k, *shape)`` enter the region, if at least ``fewest`` of them do."""
    region, manifold, x = target.region, target.manifold, starts[:, None]
    assert region is not None

    def excess(x: Tensor) -> Tensor:
        return region.levels(x).amax(-1).clamp_min(0)

    with context.uncounted():
        if not has_normals(target, x):
            return None
        iterations = ITERATIONS + 4 * min(manifold.dim, ITERATIONS)
        x = descend(context, target.but(region=None, function=excess, sampling=False), x, iterations)[0]
    inside = select(x[:, 0], target.inside(x)[:, 0])
    return inside.spread(inside.least) if inside.least >= fewest else None


def spread_starts(context: Context, target: Target, starts: Tensor, count: int) -> Tensor:
    """``count`` points for each problem, from short walks. Each start tunes its own step, to suit its own piece."""
    x = starts.unsqueeze(2).repeat_interleave(max(4, math.ceil(count / starts.shape[1])), 2)
    with context.uncounted():
        population = smc.populate(context, target.but(function=None), GeodesicWalk(), x, alone=True)
        smc.move(context, population, SPREADING_STEPS, tune=True)
    x = population.state.point.transpose(1, 2).flatten(1, 2)
    return x[:, torch.argsort(context.random.uniform(x.shape[1]))[:count]]

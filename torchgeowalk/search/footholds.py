"""Starts in a region that may be in pieces, found by descending its levels.

Sampling must weigh pieces by their volume, and so loses the small ones. A minimum is as likely to lie in those, and a
descent reaches each piece from wherever it is the nearest, in a few dozen steps however small it is.
"""

import math

import torch
from torch import Tensor

from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.search._shim import Engine
from torchgeowalk.search.descent import descend
from torchgeowalk.smc.initialization import hot_target
from torchgeowalk.smc.probes import has_normals
from torchgeowalk.smc.rejection import exact_draws, select
from torchgeowalk.target import Target

_LEAST = 8


def find_footholds(engine: Engine, target: Target, init: Tensor | None) -> Tensor | None:
    """Points ``(problems, k, *shape)`` inside, or ``None`` if the region is in one piece or descents fail."""
    region, count = target.region, max(4 * _LEAST, min(256, 2**16 // (target.manifold.size * target.problems)))
    if region is None or region.connected or not region.has_levels:
        return None

    def excess(x: Tensor) -> Tensor:
        return region.levels(x).amax(-1).clamp_min(0)

    with engine.aside():
        found = exact_draws(engine, hot_target(target, init).but(region=None, function=None), count, 4 * count)
        x = found.spread(count)[:, None] if found.least else None
        if x is None or not has_normals(target, x):
            return None
        x = descend(engine, target.but(region=None, function=excess), x, 60 + 4 * min(target.manifold.dim, 60))[0]
    inside = select(x[:, 0], target.inside(x)[:, 0])
    return inside.spread(inside.least) if inside.least >= _LEAST else None


def wander(engine: Engine, target: Target, footholds: Tensor, count: int) -> Tensor:
    """``count`` points for each problem, from short walks. Each foothold tunes its own step, to suit its own piece."""
    x = footholds.unsqueeze(2).repeat_interleave(max(4, math.ceil(count / footholds.shape[1])), 2)
    with engine.aside():
        population = engine.populate(target.but(function=None), GeodesicWalk(), x, alone=True)
        engine.move(population, 30, tune=True, compile=False)
    x = population.state.point.transpose(1, 2).flatten(1, 2)
    return x[:, torch.argsort(engine.random.uniform(x.shape[1]))[:count]]

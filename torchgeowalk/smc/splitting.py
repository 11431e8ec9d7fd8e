"""Reaching a small region from walkers for which its levels are relaxed, keeping the true shares of its pieces.

Each method returns their points inside and whether those are weighted, or ``None`` if it did not get there.
"""

import torch
from torch import Tensor

from torchgeowalk.numerics import TINY
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.adaptation import adaptive_step, patience, tempering_step
from torchgeowalk.smc.moves import populate, tune_step
from torchgeowalk.smc.paths import adaptive_tempering
from torchgeowalk.smc.population import Population
from torchgeowalk.smc.rejection import select
from torchgeowalk.smc.selection import select_parametrization
from torchgeowalk.smc.transition import reweight
from torchgeowalk.target import Target

PHASE = "finding the region"
PENALTY_DIM = 12  # below this, a stage of tempering shrinks the volume little more than splitting does
STEEPNESS = 1e12  # of the penalty, so that beta stays near 0, where the reference law keeps its full weight
MOST_BETA = 1e-4  # beyond which it no longer does
INSIDE_SHARE = 0.4  # of the walkers must be inside before the others are dropped
LEAST_FALL, LEAST_PROGRESS = 1e-3, 1e-4  # a stage that lowers the penalty, or the level, by a smaller share has stalled
MOST_STALLS = 8  # in a row, of splitting, whose medians are noisy


def temper_penalty(context: Context, relaxed: Population) -> tuple[Tensor, bool] | None:
    """Cool a penalty that is 0 inside, until every island has walkers there.

    A stage shrinks the volume by about exp(√dim), where one of splitting halves it. But this needs slopes, and is not
    indifferent to how the levels are scaled, so it is kept for many dimensions.
    """
    target, x, region = relaxed.target, relaxed.state.point, relaxed.target.region
    assert region is not None
    if target.manifold.dim < PENALTY_DIM or region.has_oracle or not relaxed.kernel.uses_gradient or x.shape[2] < 4:
        return None
    steepness = STEEPNESS / _median_level(target, x).abs().clamp_min(STEEPNESS * TINY).unsqueeze(-1)

    def penalty(points: Tensor) -> Tensor:
        return region.levels(points).amax(-1).clamp_min(0) * (steepness if target.batch else steepness[0])

    population = populate(context, target.but(region=None, function=penalty, sampling=False), relaxed.kernel, x)
    population.weighted = relaxed.weighted
    tune_step(context, population)
    limit = context.evaluations + patience(target)
    lowest = torch.inf
    stalls = 0
    while stalls < 3 and population.target.beta.max() < MOST_BETA and context.evaluations < limit:
        select_parametrization(context, population)
        tempering_step(context, population, adaptive_tempering(), PHASE)
        inside = population.state.energy == 0
        if inside.float().mean((1, 2)).min() > INSIDE_SHARE and inside.any(-1).all():
            reweight(context, population, lambda now: (now.target, (now.state.energy == 0).to(target.beta).log()))
            x = population.state.point
            return (x, relaxed.weighted) if _is_deep(target, x).all() else None
        height = float(population.state.energy.flatten(1).median(-1).values.max())
        stalls = stalls + 1 if height > (1 - LEAST_FALL) * lowest else 0
        lowest = min(lowest, height)
    return None


def multilevel_splitting(context: Context, population: Population) -> tuple[Tensor, bool] | None:
    """Lower the allowed level by stages, keeping the half of the walkers below it (Cérou and Guyader 2007)."""
    first = last = _median_level(population.target, population.state.point)
    limit = context.evaluations + patience(population.target)
    stalls = torch.zeros_like(first)
    while stalls.max() < MOST_STALLS and context.evaluations < limit:
        adaptive_step(context, population, _to_median_level, PHASE)
        level, x = torch.as_tensor(population.target.level).flatten(), population.state.point
        if not level.any():
            return (x, population.weighted) if (_is_deep(population.target, x) | (first <= 0)).all() else None
        vanishing = level < first * torch.finfo(first.dtype).eps ** 2
        stalls = torch.where((level > 0) & ((level > last * (1 - LEAST_PROGRESS)) | vanishing), stalls + 1, 0)
        last = level
    return None


def _median_level(target: Target, x: Tensor) -> Tensor:
    assert target.region is not None
    return target.region.levels(x).amax(-1).flatten(1).nanmedian(-1).values


def _is_deep(target: Target, x: Tensor) -> Tensor:
    """Rounding gives a surface some thickness, but no depth."""
    return _median_level(target, x) < 0


def _to_median_level(population: Population) -> tuple[Target, Tensor]:
    assert population.target.region is not None
    levels = population.target.region.levels(population.state.point).amax(-1)
    level = levels.flatten(1).median(-1).values.clamp_min(0).view(-1, 1, 1)
    below = levels <= level
    alive = below.any(-1)
    if not alive.all():  # an island with no walker left takes another's, and is no longer independent
        own = torch.arange(alive.shape[1], device=alive.device).expand_as(alive)
        donors = torch.where(alive, own, select(own, alive).spread(alive.shape[1]))
        problems = torch.arange(len(alive), device=alive.device).unsqueeze(-1)
        population.state = population.state.map(lambda field: field[problems, donors])
        population.weighted = False
        below = below[problems, donors]
    return population.target.but(level=level), below.to(levels.dtype).log()

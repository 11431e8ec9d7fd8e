"""Two ways into a small region, led by its levels. Both keep the true shares of its separate pieces.

Each takes walkers for which the levels are relaxed, and returns their points inside and whether those are weighted,
or ``None`` if it did not get there.
"""

import torch
from torch import Tensor

from torchgeowalk.engine.choice import arrange, tune_step
from torchgeowalk.engine.cooling import cooling_stage
from torchgeowalk.engine.draws import select
from torchgeowalk.engine.engine import Engine
from torchgeowalk.engine.mixing import advance, report
from torchgeowalk.engine.population import Population
from torchgeowalk.target import Target

_PHASE = "finding the region"


def penalise(engine: Engine, relaxed: Population) -> tuple[Tensor, bool] | None:
    """Cool a penalty that is 0 inside, until every island has walkers there.

    A stage shrinks the volume by about exp(√dim), where one of ``lower_level`` halves it. But this needs slopes, and
    is not indifferent to how the levels are scaled, so it is kept for many dimensions.
    """
    target, x, region = relaxed.target, relaxed.state.point, relaxed.target.region
    assert region is not None
    if target.manifold.dim < 12 or region.has_oracle or not relaxed.kernel.uses_gradient or x.shape[2] < 4:
        return None
    # So steep that beta stays near 0, where the reference law keeps its full weight.
    steepness = 1e12 / region.levels(x).amax(-1).flatten(1).nanmedian(-1, keepdim=True).values.abs().clamp_min(1e-20)

    def penalty(points: Tensor) -> Tensor:
        return region.levels(points).amax(-1).clamp_min(0) * (steepness if target.batch else steepness[0])

    population = engine.populate(target.but(region=None, function=penalty, sampling=False), relaxed.kernel, x)
    population.weighted = relaxed.weighted
    tune_step(engine, population)
    lowest, stalled, limit = torch.inf, 0, engine.work + 60
    while stalled < 3 and population.target.beta.max() < 1e-4 and engine.work < limit and not engine.out_of_time:
        arrange(engine, population)
        cooling_stage(engine, population, phase=_PHASE)
        inside = population.state.energy == 0
        if inside.float().mean((1, 2)).min() > 0.4 and inside.any(-1).all():
            engine.reweight(population, population.target, inside.to(target.beta.dtype).log())
            x = population.state.point
            return (x, relaxed.weighted) if _is_deep(target, x).all() else None
        height = float(population.state.energy.flatten(1).median(-1).values.max())
        stalled, lowest = (stalled + 1) * (height > 0.999 * lowest), min(lowest, height)
    return None


def lower_level(engine: Engine, population: Population) -> tuple[Tensor, bool] | None:
    """Lower the allowed level by stages, keeping the half of the walkers below it."""
    first = last = _median_level(population.target, population.state.point)
    eps, stalled, limit = torch.finfo(first.dtype).eps, torch.zeros_like(first), engine.work + 60
    while stalled.max() < 8 and engine.work < limit and not engine.out_of_time:
        report(engine, population, _PHASE, advance(engine, population, _halve)[0])
        level, x = torch.as_tensor(population.target.level).flatten(), population.state.point
        if not level.any():
            return (x, population.weighted) if (_is_deep(population.target, x) | (first <= 0)).all() else None
        slow = (level > 0) & ((level > last * (1 - 1e-4)) | (level < first * eps * eps))
        stalled, last = (stalled + 1) * slow, level
    return None


def _median_level(target: Target, x: Tensor) -> Tensor:
    assert target.region is not None
    return target.region.levels(x).amax(-1).flatten(1).median(-1).values


def _is_deep(target: Target, x: Tensor) -> Tensor:
    """Rounding gives a surface some thickness, but no depth."""
    return _median_level(target, x) < 0


def _halve(population: Population) -> tuple[Target, Tensor]:
    assert population.target.region is not None
    levels = population.target.region.levels(population.state.point).amax(-1)
    level = levels.flatten(1).median(-1).values.clamp_min(0).view(-1, 1, 1)
    below = levels <= level
    alive = below.any(-1)
    if not alive.all():  # an island with no walker left takes another's, and is no longer independent
        own = torch.arange(alive.shape[1], device=alive.device).expand_as(alive)
        donors = torch.where(alive, own, select(own, alive).spread(alive.shape[1]))
        problems = torch.arange(len(alive), device=alive.device).unsqueeze(-1)
        population.state, below = population.state.map(lambda field: field[problems, donors]), below[problems, donors]
        population.weighted = False
    return population.target.but(level=level), below.to(levels.dtype).log()

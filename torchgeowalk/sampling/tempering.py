"""From the reference law to the target by sequential Monte Carlo, which gives separate modes their true weights."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import first_kernel, tune_step
from torchgeowalk.engine.mixing import advance, report
from torchgeowalk.engine.probes import check_invariance, rounding_noise
from torchgeowalk.engine.start import hot_population, hot_target
from torchgeowalk.kernels import Kernel
from torchgeowalk.target import Reference, Target

#: The share of the walkers that each reweighting leaves effective.
_KEPT = 0.6


def _gaps(population: Population) -> Tensor:
    """How fast each walker's potential rises with ``beta``, less the least of those rates."""
    state = population.state
    gaps = state.energy if state.reference is None else state.energy - state.reference
    return (gaps - gaps.min()).nan_to_num(math.inf, math.inf)


def cool(population: Population) -> tuple[Target, Tensor]:
    """The path that takes the longest step towards ``beta = 1`` that keeps the weights even enough."""
    target, gaps = population.target, _gaps(population)
    sample = gaps.flatten()[:: max(1, gaps.numel() // 1024)].double()
    sample = sample - sample.min()
    trials = 2 ** torch.linspace(-12, 8, 61, dtype=sample.dtype, device=sample.device) / sample.median().clamp_min(1e-9)
    weights = torch.exp(-trials.unsqueeze(-1) * sample)
    kept = weights.mean(-1).square() / weights.square().mean(-1)
    change = float(trials[(kept >= _KEPT).sum().clamp_min(1) - 1]) if kept[-1] < _KEPT else math.inf
    beta = float(target.beta)
    if beta + change >= 1:
        return finish(population)
    return target.but(beta=torch.full_like(target.beta, beta + change)), -change * gaps


def finish(population: Population) -> tuple[Target, Tensor]:
    target = population.target
    return target.but(beta=torch.ones_like(target.beta), reference=None), (target.beta - 1) * _gaps(population)


def _has_strayed(population: Population) -> bool:
    reference = population.target.reference
    if reference is None or not reference.manifold.free_size or reference.manifold.curvature not in (None, (0, 0)):
        return False
    free = reference.manifold.free(population.state.point)[0]
    return bool(((free.mean((1, 2), keepdim=True) - reference.center).abs() > 5 * reference.scale).any())


def temper(
    engine: Engine, target: Target, kernel: Kernel | None, islands: int, walkers: int, init: Tensor | None
) -> tuple[Population, Target]:
    """Walkers at the target, and the hot target that they started from."""

    def pick(x: Tensor) -> Kernel:
        check_invariance(engine, target, x)
        return kernel or first_kernel(engine, target, x)

    hot = hot_target(target, init)
    if target.function is None and target.region is not None and target.region.connected:
        hot = hot.but(reference=None)
    limit = engine.work + 120
    population = hot_population(engine, hot, islands, walkers, init, pick)
    if target.function is None and hot.reference is None:
        population.target = population.target.but(beta=target.beta)
        tune_step(engine, population)
        return population, hot
    for stage in range(1, 5000):
        hopeless = stage % 8 == 0 and rounding_noise(engine, population.target, population.state.point) > 0.5
        if hopeless or engine.work > limit or engine.out_of_time:
            break
        if hot.reference is not None and _has_strayed(population):
            # Dragging the walkers far across the reference law is slow; a wider one gets there in a few stages.
            moved = Reference.around(target.manifold, population.state.point.flatten(1, 2))
            hot = hot.but(reference=replace(moved, scale=30 * hot.reference.scale))
            population = hot_population(engine, hot, islands, walkers, population.state.point[:, :, 0], pick)
        if stage == 1:
            tune_step(engine, population)
        report(engine, population, "tempering", advance(engine, population, cool)[0])
        if float(population.target.beta) == 1:
            return population, hot
    engine.retarget(population, finish)
    population.weighted = False
    return population, hot

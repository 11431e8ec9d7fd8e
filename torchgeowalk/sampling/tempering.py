"""From the reference law to the target by sequential Monte Carlo, which gives separate modes their true weights."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Path, Population
from torchgeowalk.engine.choice import first_kernel, tune_step
from torchgeowalk.engine.mixing import advance, report
from torchgeowalk.engine.probes import check_function, rounding_noise
from torchgeowalk.engine.start import hot_population, hot_target
from torchgeowalk.kernels import Kernel
from torchgeowalk.target import Reference, Target


def _gaps(population: Population) -> Tensor:
    """How fast each walker's potential rises with ``beta``."""
    state = population.state
    gaps = state.energy.double() if state.reference is None else state.energy.double() - state.reference
    return gaps.nan_to_num(math.inf, math.inf)


def cool(population: Population, least: float = 0.6) -> tuple[Target, Tensor]:
    """The path of each problem's longest step towards ``beta = 1`` that leaves ``least`` of its walkers effective."""
    gaps = _gaps(population).flatten(1)
    sample = gaps[:, :: max(1, gaps.shape[1] // 1024)]
    sample = (sample - sample.amin(-1, keepdim=True)).nan_to_num(math.inf, math.inf).to(population.target.beta.dtype)
    typical = sample.nan_to_num(posinf=math.nan).nanmedian(-1, keepdim=True).values.clamp_min(1e-9)
    trials = 2 ** torch.linspace(-8, 8, 41, dtype=sample.dtype, device=sample.device) / typical
    weights = torch.exp(-trials.unsqueeze(-1) * sample.unsqueeze(1))
    kept = weights.sum(-1).square() / weights.square().sum(-1) / sample.isfinite().sum(-1, keepdim=True)
    passing = (kept >= least).sum(-1, keepdim=True)
    change = torch.where(kept[:, -1:] < least, trials.gather(-1, (passing - 1).clamp_min(0)), 1)
    return towards(population, (population.target.beta + change.unsqueeze(-1)).clamp_max(1))


def finish(population: Population) -> tuple[Target, Tensor]:
    return towards(population, torch.ones_like(population.target.beta))


def towards(population: Population, beta: Tensor) -> tuple[Target, Tensor]:
    target, gaps = population.target, _gaps(population)
    log_weights = torch.where(gaps.isfinite(), (target.beta.double() - beta.double()) * gaps, -math.inf)
    return target.but(beta=beta, reference=None if beta.min() == 1 else target.reference), log_weights


def cooling_stage(engine: Engine, population: Population, path: Path = cool) -> bool:
    """Cool and move once. Returns whether every problem has reached its target."""
    steps = population.steps
    report(engine, population, "tempering", advance(engine, population, path)[0])
    if population.steps > 1.5 * steps:  # too short a stage would hand its error on to the next weights
        advance(engine, population)
    return bool(population.target.beta.min() == 1)


def _has_strayed(population: Population) -> bool:
    reference = population.target.reference
    if (
        not isinstance(reference, Reference)
        or not reference.manifold.free_size
        or reference.manifold.curvature not in (None, (0, 0))
    ):
        return False
    free = reference.manifold.free(population.state.point)[0]
    return bool(((free.mean((1, 2), keepdim=True) - reference.center).abs() > 5 * reference.scale).any())


def temper(
    engine: Engine, target: Target, kernel: Kernel | None, islands: int, walkers: int, init: Tensor | None
) -> tuple[Population, Target]:
    """Walkers at the target, and the hot target that they started from."""

    def pick(x: Tensor) -> Kernel:
        check_function(engine, target, x)
        return kernel or first_kernel(engine, target, x)

    hot = hot_target(target, init)
    if target.function is None and target.region is not None and target.region.connected:
        hot = hot.but(reference=None)
    limit, journal = engine.work + 120, engine.journal
    population = journal.once("start", lambda: hot_population(engine, hot, islands, walkers, init, pick))
    if target.function is None and hot.reference is None:
        population.target = population.target.but(beta=target.beta)
        tune_step(engine, population)
        return population, hot
    stage, hot, population = journal.carry("cooling", lambda: (1, hot, population))
    while stage < 5000 and engine.work < limit and not engine.out_of_time:
        if stage % 8 == 0 and rounding_noise(engine, population.target, population.state.point).min() > 0.5:
            break
        if target.function is not None and isinstance(hot.reference, Reference) and _has_strayed(population):
            # Dragging the walkers far across the reference law is slow; a wider one gets there in a few stages.
            moved = Reference.around(target.manifold, population.state.point.flatten(1, 2))
            hot = hot.but(reference=replace(moved, scale=30 * hot.reference.scale))
            population = hot_population(engine, hot, islands, walkers, population.state.point[:, :, 0], pick)
        if stage == 1:
            tune_step(engine, population)
        engine.arrange(population)
        if cooling_stage(engine, population):
            return population, hot
        stage += 1
        journal.mark("cooling", (stage, hot, population))
    engine.retarget(population, finish)
    population.weighted = False
    return population, hot

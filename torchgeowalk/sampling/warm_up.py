"""Everything before the first kept draw."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import arrange, choose
from torchgeowalk.engine.draws import exact_draws
from torchgeowalk.engine.mixing import advance, settle
from torchgeowalk.engine.probes import rounding_noise
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.sampling.crossing import add_crossings
from torchgeowalk.sampling.tempering import temper
from torchgeowalk.target import Target
from torchgeowalk.verdict import Doubt


@dataclass(frozen=True)
class WarmUp:
    #: At the target, with its tuning frozen.
    population: Population
    #: Steps between draws that leave a correlation of about 0.4.
    thin: int
    #: Reasons not to trust the run, which more draws would not remove.
    doubts: list[Doubt]
    #: Far-flung points and minor peaks, and their energies above the walkers'. They tell a warm start of new mass.
    lookouts: tuple[Tensor, Tensor] | None = None


def warm_up(
    engine: Engine, target: Target, kernel: Kernel | None, islands: int, walkers: int, init: Tensor | None, ess: float
) -> WarmUp:
    once = engine.journal.once
    population, hot = once("tempering", lambda: temper(engine, target, kernel, islands, walkers, init))
    # Resampling a handful of walkers does not weigh modes; uniform draws need no weighing.
    population.weighted &= walkers >= 16 or (target.function is None and hot.reference is None)
    doubts = _imprecision(engine, population)
    if doubts and not target.batch:
        return WarmUp(population, population.steps, doubts)
    arrange(engine, population)
    folds = 2 if population.weighted else 5
    forgot, population = once("settling", lambda: (settle(engine, population, folds), population))
    if not population.weighted:  # the walkers may since have gone where precision is worse
        doubts = _imprecision(engine, population)
    peaks = population.state.point[:, 0]
    # The paper's walk runs as written, with nothing added.
    if not engine.out_of_time and not (isinstance(kernel, GeodesicWalk) and kernel.shaped is False):
        free = kernel is None
        population, starved, peaks = once(
            "modes", lambda: add_crossings(engine, population, hot, init, ess, forgot, free)
        )
        doubts += starved
    population = once("choice", lambda: choose(engine, population, free=kernel is None))
    thin = _freeze(engine, population)
    if target.function is None:
        return WarmUp(population, thin, doubts)
    far = exact_draws(engine, hot.but(function=None), 32 if target.batch else 256, 1024)
    x = torch.cat([peaks, far.spread(far.least)], 1)[:, None]
    return WarmUp(population, thin, doubts, (x, heights(engine, population, x)))


def heights(engine: Engine, population: Population, x: Tensor) -> Tensor:
    """The energies of points ``(problems, 1, k, *shape)`` above the walkers' mean."""
    state = population.state
    energies = population.target.plain().evaluate(x, state.point[:, :1, :1]).energy
    engine.evaluations += x.shape[2]
    return (energies - state.energy.mean((1, 2), keepdim=True)).nan_to_num(math.inf, math.inf, math.inf)


def _imprecision(engine: Engine, population: Population) -> list[Doubt]:
    dtype = population.target.beta.dtype
    remedy = "Use dtype=torch.float64." if dtype == torch.float32 else "Rescale the problem."
    coarse = rounding_noise(engine, population.target, population.state.point) > 0.05
    return verdict.doubts(
        (coarse, f"The precision of {dtype} is too coarse for this target: rounding distorts it. {remedy}")
    )


def _freeze(engine: Engine, population: Population) -> int:
    """The last stage of tuning. Returns the steps between draws."""
    half = max(1, population.steps // 2)
    info, memory = advance(engine, population, patience=4)
    for _ in range(4):  # a step that suits most walkers may be unstable for those in the stiffest places
        if info.divergent is None or info.divergent.float().mean() < 0.005 * half:
            break
        leaps = min(math.ceil(population.tuning["leaps"] / 0.6), 256)
        population.tuning = {**population.tuning, "step": 0.6 * population.tuning["step"], "leaps": leaps}
        info = engine.move(population, half, compile=False)
    thin = max(1, round(half * min(4, math.log(0.4) / math.log(memory))))
    engine.move(population, 2 * thin, compile=False)  # walkers that helped to tune their own moves are slightly biased
    return thin

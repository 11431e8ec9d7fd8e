"""Everything before the first kept draw."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import choose, tune_step
from torchgeowalk.engine.mixing import Watch, advance, settle
from torchgeowalk.engine.probes import is_even, rounding_noise
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.kernels.crossings import Flip
from torchgeowalk.sampling.modes import find_modes, fit_jump
from torchgeowalk.sampling.tempering import temper
from torchgeowalk.target import Shaped, Target


@dataclass(frozen=True)
class WarmUp:
    #: At the target, with its tuning frozen.
    population: Population
    #: Steps between draws that leave a correlation of about 0.4.
    thin: int
    #: Reasons not to trust the run, which more draws would not remove.
    doubts: list[str]


def warm_up(
    engine: Engine, target: Target, kernel: Kernel | None, islands: int, walkers: int, init: Tensor | None, ess: float
) -> WarmUp:
    population, hot = temper(engine, target, kernel, islands, walkers, init)
    # Resampling a handful of walkers does not weigh modes; uniform draws need no weighing.
    population.weighted &= walkers >= 16 or (target.function is None and hot.reference is None)
    if doubts := _imprecision(engine, population):
        return WarmUp(population, population.steps, doubts)
    forgot = settle(engine, population, folds=2 if population.weighted else 5)
    if doubts := _imprecision(engine, population):
        return WarmUp(population, population.steps, doubts)
    # The paper's walk runs as written, with nothing added.
    if not engine.out_of_time and not (isinstance(kernel, GeodesicWalk) and kernel.shaped is False):
        population, doubts = _add_crossings(engine, population, hot, init, ess, forgot, kernel is None)
    population = choose(engine, population, free=kernel is None)
    return WarmUp(population, _freeze(engine, population), doubts)


def _imprecision(engine: Engine, population: Population) -> list[str]:
    target = population.target
    if rounding_noise(engine, target, population.state.point) <= 0.05:
        return []
    remedy = "Use dtype=torch.float64." if target.beta.dtype == torch.float32 else "Rescale the problem."
    return [f"The precision of {target.beta.dtype} is too coarse for this target: rounding distorts it. {remedy}"]


def _add_crossings(
    engine: Engine, population: Population, hot: Target, init: Tensor | None, ess: float, forgot: bool, free: bool
) -> tuple[Population, list[str]]:
    target, manifold = population.target, population.target.manifold
    even = is_even(engine, target, population.state.point)
    if even and not forgot:
        population.crossings = (Flip(),)
        watch = Watch(population)
        for _ in range(3):
            advance(engine, population)
        forgot = bool(watch.memories().max() < 0.3)
    cover = manifold.cover()
    convex = target.function is None and (target.region is None or target.region.connected)
    if cover is None or convex or cover.dim > 256 or not (free or isinstance(target.motion, Shaped)):
        return population, []
    count = population.size[1] * population.size[2]
    scouts = int(min(max(32 * min(count, 1024), 8 * min(ess, 30000)), 2**21 / manifold.size))
    modes, missed = find_modes(engine, population, hot, init, scouts, even)
    if len(modes) == 1 or (forgot and not missed) or engine.out_of_time:
        return population, []
    lifted = population
    if not isinstance(target.motion, Shaped):
        lifted = engine.populate(target, _shaped(population.kernel), population.state.point)
    jump, shares = fit_jump(engine, lifted, modes)
    if len(shares) == 1 and not missed:
        return population, []
    centers = torch.cat([jump.centers, -jump.centers]) if even else jump.centers
    crossings = (jump, Flip()) if even else (jump,)
    population = replace(lifted, weighted=population.weighted, crossings=crossings, centers=centers[None])
    engine.reshape(population)
    tune_step(engine, population)
    settle(engine, population, folds=8)
    nearest = torch.cdist(population.state.position.flatten(0, 2), centers).argmin(-1) % len(shares)
    held = nearest.bincount(minlength=len(shares)) / count
    if starved := ((shares > 0.02 + 8 / count) & (held < shares / 20)).sum().item():
        return population, [
            f"{starved} of the {len(shares)} modes that were found hold almost no walkers, though they seem to have "
            f"mass. Sample each in a region of its own."
        ]
    return population, []


def _shaped(kernel: Kernel) -> Kernel:
    return GeodesicWalk(shaped=True) if isinstance(kernel, GeodesicWalk) else replace(kernel, shaped=True)  # type: ignore[type-var]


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
    return max(1, round(half * min(4, math.log(0.4) / math.log(memory))))

"""Which moves between modes a target needs."""

import math
from dataclasses import replace

from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import tune_step
from torchgeowalk.engine.mixing import Watch, advance, settle
from torchgeowalk.engine.probes import is_even
from torchgeowalk.kernels import Kernel
from torchgeowalk.kernels.crossings import Flip, Redraw
from torchgeowalk.sampling.modes import find_modes, fit_modes
from torchgeowalk.target import Shaped, Target
from torchgeowalk.verdict import Doubt


def add_crossings(
    engine: Engine, population: Population, hot: Target, init: Tensor | None, ess: float, forgot: bool, free: bool
) -> tuple[Population, list[Doubt], Tensor]:
    """The walkers with moves between their modes, any doubt about those, and the peaks ``(problems, k, *shape)``."""
    target, manifold = population.target, population.target.manifold
    even = is_even(engine, target, population.state.point)
    if even and forgot:  # in time, but perhaps far more slowly than all else
        watch = Watch(population, features=128)
        engine.move(population, population.steps, compile=False)
        forgot = bool(watch.memories().amax(-1).median() < 0.65)
    for crossing, suits in ((Flip(), even), (Redraw(), manifold.log_volume not in (None, math.inf))):
        if forgot or not suits or _acceptance(engine, population, crossing) < 0.03:
            continue
        population.crossings += (crossing,)
        watch = Watch(population)
        for _ in range(3):
            advance(engine, population)
        forgot = watch.has_forgotten(0.2)
    cover = manifold.cover()
    convex = target.function is None and (target.region is None or target.region.connected)
    if cover is None or target.batch or convex or cover.dim > 256 or not (free or isinstance(target.motion, Shaped)):
        return population, [], population.state.point[:, 0]
    count = population.size[1] * population.size[2]
    scouts = int(min(max(32 * min(count, 1024), 8 * min(ess, 30000)), 2**20 / manifold.size))
    modes, missed, peaks = find_modes(engine, population, hot, init, scouts, even)
    if len(modes) == 1 or (forgot and not missed) or engine.out_of_time:
        return population, [], peaks[None]
    lifted = population
    if not isinstance(target.motion, Shaped) or manifold.quotient:  # whose cover may be a chart around one mode
        lifted = engine.populate(target.plain(), population.kernel.in_cover(), population.state.point)
    fitted = fit_modes(engine, lifted, modes)
    jump = fitted.jump()
    if jump.mixture.centers.shape[1] == 1 and not missed:
        return population, [], peaks[None]
    centers = (jump.mixture.mirrored() if even else jump.mixture).centers[0]
    crossings = (jump, *[Flip()] * even, *[kernel for kernel in population.crossings if kernel == Redraw()])
    population = replace(lifted, weighted=population.weighted, crossings=crossings, centers=centers[None])
    engine.reshape(population)
    tune_step(engine, population)
    settle(engine, population, folds=8)
    starved = fitted.starved(population.state.position.flatten(0, 2)[:: math.ceil(count / 4096)])
    message = f"{starved} modes hold almost no walkers, though they seem to have mass. Sample each in its own region."
    return population, verdict.doubts((starved > 0, message)), peaks[None]


def _acceptance(engine: Engine, population: Population, crossing: Kernel) -> float:
    return float(engine.move(replace(population, kernel=crossing, crossings=()), 1, compile=False).acceptance.mean())

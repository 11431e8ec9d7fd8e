"""Which moves between modes, or along tails, a target needs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.engine import Engine, Population, take
from torchgeowalk.engine.choice import tune_step
from torchgeowalk.engine.mixing import Watch, advance, settle
from torchgeowalk.engine.probes import is_even
from torchgeowalk.kernels import Kernel
from torchgeowalk.kernels.global_moves import Flip, RadialScaling, UniformProposal
from torchgeowalk.sampling.modes import find_modes, fit_modes, lost_modes
from torchgeowalk.target import Preconditioned, Target
from torchgeowalk.verdict import Doubt

_LOST = "A mode holds no walkers, and a batch has no jumps between modes. Give that problem a call of its own."


def add_crossings(
    engine: Engine, population: Population, hot: Target, init: Tensor | None, ess: float, forgot: bool, free: bool
) -> tuple[Population, list[Doubt], Tensor]:
    """The walkers with moves between their modes, any doubt about those, and the peaks ``(problems, k, *shape)``."""
    target, manifold = population.target, population.target.manifold
    forgot = _add_stretch(engine, population) or forgot
    even = is_even(engine, target, population.state.point)
    forgot &= not (even and _is_lopsided(population))  # they mix well, in one of two mirror images
    if even and forgot:  # in time, but perhaps far more slowly than all else
        watch = Watch(population, features=128)
        engine.move(population, population.steps, compile=False)
        forgot = bool(watch.memories().amax(-1).median() < 0.65)
    for crossing, suits in ((Flip(), even), (UniformProposal(), manifold.log_volume not in (None, math.inf))):
        if forgot or not suits or _acceptance(engine, population, crossing) < 0.03:
            continue
        population.global_moves += (crossing,)
        watch = Watch(population)
        for _ in range(3):
            advance(engine, population)
        forgot = watch.has_forgotten(0.2)
    parametrization = manifold.parametrization()
    convex = target.function is None and (target.region is None or target.region.connected)
    if target.batch and parametrization is not None and not convex:
        lost = lost_modes(engine, population, hot, init)
        return population, verdict.doubts((lost, _LOST)), population.state.point[:, 0]
    if (
        parametrization is None
        or convex
        or parametrization.dim > 256
        or not (free or isinstance(target.motion, Preconditioned))
    ):
        return population, [], population.state.point[:, 0]
    count = population.size[1] * population.size[2]
    scouts = int(min(max(32 * min(count, 1024), 8 * min(ess, 30000)), 2**20 / manifold.size))
    modes, missed, peaks = find_modes(engine, population, hot, init, scouts, even)
    if len(modes) == 1 or (forgot and not missed) or engine.out_of_time:
        return population, [], peaks[None]
    lifted = population
    if (
        not isinstance(target.motion, Preconditioned) or manifold.quotient
    ):  # whose parametrization may be a chart around one mode
        lifted = engine.populate(target.plain(), population.kernel.preconditioned(), population.state.point)
    fitted = fit_modes(engine, lifted, modes)
    jump = fitted.jump()
    if jump.mixture.centers.shape[1] == 1 and not missed:
        return population, [], peaks[None]
    centers = (jump.mixture.mirrored() if even else jump.mixture).centers[0]
    global_moves = (
        jump,
        *[Flip()] * even,
        *[kernel for kernel in population.global_moves if kernel == UniformProposal()],
    )
    heavy = population.has_heavy_tails
    population = replace(lifted, weighted=population.weighted, global_moves=global_moves, centers=centers[None])
    engine.reshape(population)
    tune_step(engine, population)
    if heavy:  # anew, since the parametrization may have changed
        population.global_moves += (_stretch(population),)
    settle(engine, population, folds=8)
    starved = fitted.starved(population.state.position.flatten(0, 2)[:: math.ceil(count / 4096)])
    message = f"{starved} modes hold almost no walkers, though they seem to have mass. Sample each in its own region."
    return population, verdict.doubts((starved > 0, message)), peaks[None]


def _is_lopsided(population: Population) -> bool:
    x = population.target.manifold.flatten(population.state.point).flatten(1, 2)
    return bool((x.mean(1).square() * x.shape[1] > 25 * x.var(1)).any())


def _stretch(population: Population) -> RadialScaling:
    q, parametrization = population.state.position, population.target.parametrization
    assert parametrization is not None
    axes = torch.tensor(parametrization.unbounded, device=q.device).nonzero()[:, 0]
    return RadialScaling(q.flatten(1, 2).median(1).values[:, None, None], axes)


def _add_stretch(engine: Engine, population: Population) -> bool:
    """Add that move if there is mass four times as far out as the outer walkers. Returns whether they then mix."""
    target, state = population.target, population.state
    if (
        not isinstance(target.motion, Preconditioned)
        or target.function is None
        or not any(target.motion.parametrization.unbounded)
    ):
        return False
    stretch = _stretch(population)
    z = (state.position - stretch.center)[..., stretch.axes].abs()
    z = z / z.flatten(1, 2).median(1).values[:, None, None]
    heavy = False
    for chosen, reach in ((torch.ones_like(z), z.square().sum(-1)), (z == z.amax(-1, keepdim=True), z.amax(-1))):
        outer = reach.flatten(1).topk(math.ceil(population.size[1:].numel() / 10)).indices[:, None]
        some = state._replace(force=None).map(lambda field: take(field.flatten(1, 2)[:, None], outer))  # noqa: B023
        logs = math.log(4) * take(chosen.to(z.dtype).flatten(1, 2)[:, None], outer)
        heavy |= bool(stretch.propose(target, some, logs)[1].clamp_max(0).exp().nan_to_num(0).mean(-1).max() > 3e-4)
        engine.evaluations += outer.shape[-1]
    if not heavy:
        return False
    population.global_moves += (stretch,)
    for _ in range(6):
        engine.move(population, 10, tune=True, compile=False)
        engine.reshape(population)
    return settle(engine, population, folds=5)


def _acceptance(engine: Engine, population: Population, crossing: Kernel) -> float:
    return float(engine.move(replace(population, kernel=crossing, global_moves=()), 1, compile=False).acceptance.mean())

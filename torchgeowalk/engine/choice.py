"""Which kernel and parametrization to use: first from what the target offers, then from measured progress for the work done."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk.engine.engine import Engine
from torchgeowalk.engine.mixing import Watch, advance
from torchgeowalk.engine.population import Population
from torchgeowalk.engine.probes import has_gradient, has_normals
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, Kernel
from torchgeowalk.kernels.walk import AxisWalk
from torchgeowalk.target import Preconditioned, Target


def first_kernel(engine: Engine, target: Target, x: Tensor) -> Kernel:
    """Dynamics if the density has a gradient or, with no density, the boundary has normals. Otherwise the walk."""
    if target.function is not None:
        guided = has_gradient(engine, target, x)
    else:
        guided = target.region is None or has_normals(target, x)
    if target.region is not None and target.region.has_levels and not has_normals(target, x):
        guided = False
    return Hamiltonian() if guided and not target.manifold.cannot_sample else GeodesicWalk(shaped=None)


def _price(engine: Engine, population: Population) -> float:
    """The work for one effective sample of the slower statistics, measured over half a stage."""
    watch, steps = Watch(population, features=128), max(1, population.steps // 2)
    engine.move(population, steps, compile=False)
    memories = watch.memories().mean(0).clamp(0, 1 - 1e-6)
    times = ((1 + memories) / (1 - memories)).double().pow(12).mean() ** (1 / 12)
    return float(times) * (steps * population.kernel.effort(population.tuning) + 3 * len(population.global_moves))


def _climb(engine: Engine, population: Population) -> float:
    """Keep the best of the kernel's variants, and return its price."""
    population.tuning = {**population.tuning, "chosen": True}
    steps, population.steps = population.steps, 2 if population.kernel.variants(population.tuning) else population.steps
    price = _price(engine, population)
    for direction in range(len(population.kernel.variants(population.tuning))):
        moved = False
        while not engine.out_of_time:
            tuning, variants = population.tuning, population.kernel.variants(population.tuning)
            variant = variants[min(direction, len(variants) - 1)]
            if (population.kernel.cost(variant) > population.kernel.cost(tuning)) != (direction == 0):
                break
            population.tuning = variant
            trial = _price(engine, population)
            # One step understates the slowest statistics, which favour longer paths, so ties go that way.
            if trial > (1.03 if direction == 0 else 0.9) * price:
                population.tuning = tuning
                break
            price, moved = trial, True
        if moved:
            return price
    population.steps = steps
    return price


def choose(engine: Engine, population: Population, free: bool) -> Population:
    """Tune the kernel's variants at the final target. If it is still slow and the choice is ``free``, try others."""
    price = _climb(engine, population)
    target, kernel = population.target, population.kernel
    round_price = 40 * target.manifold.dim**0.25 if kernel.uses_gradient else 20 * target.manifold.dim
    if not free or price < round_price or population.centers is not None or population.tuning.get("table"):
        return population
    others: list[Kernel] = [GeodesicWalk(shaped=population.has_heavy_tails or None)] if kernel.uses_gradient else []
    if target.manifold.parametrization() is not None and target.manifold.exact:
        shaped = not isinstance(target.motion, Preconditioned)
        others.append(Hamiltonian(shaped) if kernel.uses_gradient else GeodesicWalk(shaped=shaped))
        others.append(AxisWalk(shaped=True))
    if population.has_heavy_tails:  # the move along them is tied to the parametrization
        others = [other for other in others if other.shaped is not False]
    best = population
    for other in others:
        rival = engine.populate(target, other, best.state.point)
        rival = replace(rival, weighted=population.weighted, global_moves=population.global_moves)
        tune_step(engine, rival)
        rival.steps = min(rival.steps, population.steps)
        advance(engine, rival)
        if (trial := _climb(engine, rival)) < 0.8 * price:
            best, price = rival, trial
    return best


def arrange(engine: Engine, population: Population) -> None:
    """Change to the parametrization that suits the walkers best, unless moves between modes are tied to the present one."""
    target, x, parametrization = population.target, population.state.point, population.target.parametrization
    if parametrization is None or population.kernel.shaped is False or population.centers is not None:
        return
    brisk = population.steps <= (4 if population.kernel.uses_gradient else 4 * target.manifold.dim)
    if brisk and not isinstance(target.motion, Preconditioned):  # on a round target, geodesics cost less
        return
    some = x.flatten(0, 2)[:: max(1, population.size.numel() // 4096)]
    if (
        variant := parametrization.best_variant(some, population.weighted and not population.global_moves)
    ) == parametrization.variant:
        return
    suited = parametrization.with_variant(variant)
    if isinstance(target.motion, Preconditioned) and suited.dim == parametrization.dim:
        moved = target.but(motion=replace(target.motion, parametrization=suited))
        engine.retarget(population, lambda _: (moved, None))
        return
    fresh = engine.populate(
        target.but(motion=Preconditioned.round(suited, target.beta.flatten())), population.kernel, x
    )
    population.target, population.state, population.tuning = fresh.target, fresh.state, fresh.tuning
    tune_step(engine, population)


def tune_step(engine: Engine, population: Population) -> None:
    """Take steps until the step size stops changing fast."""
    for _ in range(60):
        before = population.tuning["step"]
        engine.move(population, 1, tune=True, compile=False)
        if torch.log(population.tuning["step"] / before).abs().mean() < math.log(1.15):
            break

"""Which kernel and parametrization to use: first from what the target offers, then from measured efficiency."""

import math
from dataclasses import replace

from torch import Tensor

from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, Kernel
from torchgeowalk.kernels.global_moves import Flip, UniformProposal
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.adaptation import adaptive_step
from torchgeowalk.smc.autocorrelation import MANY_FEATURES, AutocorrelationMonitor
from torchgeowalk.smc.moves import move, populate, tune_step
from torchgeowalk.smc.population import Population
from torchgeowalk.smc.probes import has_gradient, has_normals
from torchgeowalk.smc.transition import step
from torchgeowalk.target import Preconditioned, Target

FROZEN = 1 - 1e-6  # correlations are cut here, so that their times are finite
SOFT_MAXIMUM = 12  # the power of the mean over statistics: near the worst, with less of its noise
# The ratios of cost up to which a longer and a shorter trajectory are taken. One step understates the slowest
# statistics, which favour longer ones.
LONGER_IF, SHORTER_IF = 1.03, 0.9
RIVAL_IF = 0.8  # another kernel must be clearly cheaper, as the measure is noisy
# The cost at which other kernels are worth a trial: several times that on a round target, which grows as these powers.
SLOW_DYNAMICS, SLOW_WALK = (40, 0.25), (20, 1)
VARIANT_SAMPLES = 4096  # points from which a parametrization picks its variant


def first_kernel(context: Context, target: Target, x: Tensor) -> Kernel:
    """Dynamics if the density has a gradient or, with no density, the boundary has normals. Otherwise the walk."""
    if target.function is not None:
        guided = has_gradient(context, target, x)
    else:
        guided = target.region is None or has_normals(target, x)
    if target.region is not None and target.region.has_levels and not has_normals(target, x):
        guided = False
    return Hamiltonian() if guided and not target.manifold.cannot_sample else GeodesicWalk(shaped=None)


def _cost(context: Context, population: Population) -> float:
    """The work for one effective sample of the slower statistics, measured over half a stage."""
    monitor = AutocorrelationMonitor(population, MANY_FEATURES)
    steps = max(1, population.steps // 2)
    move(context, population, steps, compile=False)
    correlations = monitor.correlations().mean(0).clamp(0, FROZEN)
    time = ((1 + correlations) / (1 - correlations)).double().pow(SOFT_MAXIMUM).mean() ** (1 / SOFT_MAXIMUM)
    return float(time) * (steps * population.kernel.effort(population.tuning) + 3 * len(population.global_moves))


def _select_tuning(context: Context, population: Population) -> float:
    """Keep the best of the kernel's variants, trying costlier ones first, and return its cost."""
    kernel, steps = population.kernel, population.steps
    population.tuning = {**population.tuning, "chosen": True}
    if not kernel.variants(population.tuning):
        return _cost(context, population)
    population.steps = 2
    cost, start = _cost(context, population), population.tuning
    for costlier, limit in ((True, LONGER_IF), (False, SHORTER_IF)):
        while True:
            tuning = population.tuning
            options = [v for v in kernel.variants(tuning) if (kernel.cost(v) > kernel.cost(tuning)) == costlier]
            if not options:
                break
            population.tuning = options[0]
            if (trial := _cost(context, population)) > limit * cost:
                population.tuning = tuning
                break
            cost = trial
        if population.tuning is not start:
            return cost
    population.steps = steps
    return cost


def select_kernel(context: Context, population: Population, free: bool) -> Population:
    """Tune the kernel's variants at the final target. If it is still slow and the choice is ``free``, try others."""
    cost = _select_tuning(context, population)
    target, kernel = population.target, population.kernel
    factor, power = SLOW_DYNAMICS if kernel.uses_gradient else SLOW_WALK
    specialised = population.centers is not None or population.has_funnel or population.tuning.get("table")
    if not free or cost < factor * target.manifold.dim**power or specialised:
        return population
    tied = any(not isinstance(move, Flip | UniformProposal) for move in population.global_moves)  # to the positions
    others: list[Kernel] = [GeodesicWalk(shaped=tied or None)] if kernel.uses_gradient else []
    if target.manifold.parametrization() is not None and target.manifold.exact:
        shaped = not isinstance(target.motion, Preconditioned)
        others.append(Hamiltonian(shaped) if kernel.uses_gradient else GeodesicWalk(shaped=shaped))
    if tied:
        others = [other for other in others if other.shaped is not False]
    best = population
    for other in others:
        rival = populate(context, target, other, best.state.point)
        rival = replace(rival, weighted=population.weighted, global_moves=population.global_moves)
        tune_step(context, rival)
        rival.steps = min(rival.steps, population.steps)
        adaptive_step(context, rival)
        if (trial := _select_tuning(context, rival)) < RIVAL_IF * cost:
            best, cost = rival, trial
    return best


def select_parametrization(context: Context, population: Population) -> None:
    """Change to the variant that suits the walkers best, unless moves between modes are tied to the present one."""
    target, kernel, x = population.target, population.kernel, population.state.point
    present = target.parametrization
    if present is None or kernel.shaped is False or population.centers is not None:
        return
    brisk = population.steps <= (4 if kernel.uses_gradient else 4 * target.manifold.dim)
    if brisk and not isinstance(target.motion, Preconditioned):  # on a round target, geodesics cost less
        return
    some = x.flatten(0, 2)[:: max(1, math.prod(population.size) // VARIANT_SAMPLES)]
    variant = present.best_variant(some, population.weighted and not population.global_moves)
    if variant == present.variant:
        return
    suited = present.with_variant(variant)
    if isinstance(target.motion, Preconditioned) and suited.dim == present.dim:
        changed = target.but(motion=replace(target.motion, parametrization=suited))
        step(context, population, lambda _: (changed, None), steps=0)
        return
    fresh = populate(context, target.but(motion=Preconditioned.round(suited, target.beta.flatten())), kernel, x)
    population.target = fresh.target
    population.state = fresh.state
    population.tuning = fresh.tuning
    tune_step(context, population)

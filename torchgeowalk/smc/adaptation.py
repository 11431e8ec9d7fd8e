"""Steps of sequential Monte Carlo whose moves last just long enough, and burn-in."""

import math

import torch

from torchgeowalk.kernels import Info
from torchgeowalk.numerics import HUGE
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc.autocorrelation import AutocorrelationMonitor, correlation
from torchgeowalk.smc.moves import checked, move
from torchgeowalk.smc.paths import Path, stay
from torchgeowalk.smc.population import Population
from torchgeowalk.smc.transition import step
from torchgeowalk.target import Target

HALF_STAGE_CORRELATION = 0.55  # what half a stage aims to leave, so that a whole one leaves 0.3
CORRELATION_RANGE = 0.02, 0.98  # beyond which a thousand walkers cannot measure it
SLOW_STATISTIC, SLOW_PROBLEM = 0.75, 0.7  # the quantiles that set a stage's length: the very worst may be a stuck mode
MOST_TRAJECTORIES, WALK_STEPS = 8, 20  # in half a stage; a walk gets 4 more for each dimension
ROUND_UP = 0.2  # so that a stage of one step can grow
LAGGING = 1.5  # a stage that asks to grow by more than this was too short
STAGES_PER_CHECK, MOST_CHECKS = 6, 100  # of burn-in, between tests for drift, and tests before it gives up
MIXED = 0.15  # the correlation below which walkers have forgotten their starts
RUNAWAY = 1e15  # coordinates beyond this are on their way to overflowing
PATIENCE_NUMBERS, POINT_OVERHEAD = 1.5e10, 50  # a point costs about as much as so many more numbers would


def patience(target: Target) -> float:
    """The evaluations after which a phase that is getting nowhere gives up. Large points get fewer."""
    return PATIENCE_NUMBERS / (target.problems * (target.manifold.size + POINT_OVERHEAD))


def adaptive_step(
    context: Context, population: Population, path: Path = stay, phase: str | None = None, longer: int = 1
) -> tuple[Info, float]:
    """A step with tuning, which also sets the length of the next. Returns the correlation that half of it left.

    That correlation comes from how the squared displacement saturates, which is ``1 + ρ`` times greater over twice
    the steps. Unlike a ratio to the variance, it is not fooled by separate modes that no walker leaves. ``longer``
    multiplies the cap on the length, and with a ``phase`` the step is reported.
    """
    step(context, population, path, steps=0)
    monitor = AutocorrelationMonitor(population)
    half = max(1, population.steps // 2)
    move(context, population, half, tune=True)
    middle = monitor.now()
    info = move(context, population, half, tune=True)
    end = monitor.now()
    checked(population.target, population.state)
    _check_bounded(population)
    short = ((middle - monitor.first).square() + (end - middle).square()).mean(1) / 2
    correlations = ((end - monitor.first).square().mean(1) / short - 1).clamp(0, 1)
    correlations = torch.minimum(correlations, correlation(middle, end).clamp_min(0))  # less noisy when they mix
    typical = correlations[:, 1:].nanquantile(SLOW_STATISTIC, dim=-1).nan_to_num(1)
    slowest = torch.maximum(typical, correlations[:, 0].nan_to_num(0))
    left = float(slowest.quantile(SLOW_PROBLEM).clamp(*CORRELATION_RANGE))
    most = MOST_TRAJECTORIES if population.kernel.uses_gradient else WALK_STEPS + 4 * population.target.manifold.dim
    factor = min(2, max(0.5, math.log(HALF_STAGE_CORRELATION) / math.log(left)))
    population.steps = 2 * min(longer * most, max(1, round(half * factor + ROUND_UP)))
    if phase is not None:
        report(context, population, phase, info)
    return info, left


def tempering_step(context: Context, population: Population, path: Path, phase: str = "tempering") -> None:
    """``adaptive_step``, repeated if it was too short, which would hand its error on to the next weights."""
    steps = population.steps
    adaptive_step(context, population, path, phase)
    if population.steps > LAGGING * steps:
        adaptive_step(context, population)


def burn_in(context: Context, population: Population, correlation_times: float = 3) -> bool:
    """Tune at a fixed target until so many correlation times pass with no drift. Returns whether the walkers mixed."""
    limit = context.evaluations + patience(population.target) / 2
    for _ in range(MOST_CHECKS):
        monitor = AutocorrelationMonitor(population)
        passed = 0.0
        for _ in range(STAGES_PER_CHECK):
            left = adaptive_step(context, population, phase="warm-up", longer=4)[1]
            passed += min(3, -2 * math.log(left))
            if context.evaluations > limit:
                return False
            if passed >= correlation_times:
                break
        if not monitor.has_drifted():
            return monitor.has_mixed(MIXED)
    return False


def _check_bounded(population: Population) -> None:
    target = population.target
    if target.manifold.compact:
        return
    free = target.manifold.free(population.state.point)[0]
    if free.numel() and free.abs().amax(-1).nanmedian() > RUNAWAY:
        raise ValueError(
            f"The walkers run off to infinity: the law on {target.region or target.manifold} has infinite mass. "
            f"Bound the region, or give a log_prob that decays."
        )


def report(context: Context, population: Population, phase: str, info: Info) -> None:
    energy = population.state.energy
    temperature = (1 / population.target.beta).clamp_max(HUGE) if phase == "tempering" else 1.0
    step_size = population.tuning["step"]
    context.report(phase, temperature, values=energy, best=energy.min(), acceptance=info.acceptance, step=step_size)

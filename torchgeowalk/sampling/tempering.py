"""From the reference law to the target by sequential Monte Carlo, which gives separate modes their true weights."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import arrange, first_kernel, tune_step
from torchgeowalk.engine.cooling import cooling_stage, finish
from torchgeowalk.engine.probes import check_function, rounding_noise
from torchgeowalk.engine.start import hot_population, hot_target
from torchgeowalk.kernels import Kernel
from torchgeowalk.target import Reference, Target


def _excursions(population: Population, reference: Any) -> Tensor | None:
    """The walkers' flat, unbounded coordinates ``(problems, n, k)``, in deviations of the reference law."""
    manifold = population.target.manifold
    if not isinstance(reference, Reference) or not manifold.free_size or population.target.function is None:
        return None
    if manifold.curvature is not None and manifold.curvature[0] < 0:
        return None
    return ((manifold.free(population.state.point)[0] - reference.center) / reference.scale).flatten(1, 2)


def _wider(population: Population, reference: Any, arrived: bool) -> Reference | None:
    """A reference law to start again from, if the walkers have shown this one to be too narrow."""
    if (z := _excursions(population, reference)) is None:
        return None
    if (z.mean(1).abs() > 5).any():  # dragging them far across it is slow; a wider one gets there in a few stages
        moved = Reference.around(reference.manifold, population.state.point.flatten(1, 2))
        return replace(moved, scale=30 * reference.scale)
    # It has clipped the target's tails, which walkers may be slow to fill while all else looks well mixed. A wider
    # Gaussian would starve the core instead, as in the neck of a funnel.
    if arrived and not reference.heavy and z.abs().max() > 2:
        return replace(
            reference, scale=reference.scale * z.abs().median(1).values.clamp_min(1)[:, None, None], heavy=True
        )
    return None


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
        if stage == 1:
            tune_step(engine, population)
        arrange(engine, population)
        arrived = cooling_stage(engine, population)
        if wider := _wider(population, hot.reference, arrived):
            hot = hot.but(reference=wider)
            population = hot_population(engine, hot, islands, walkers, population.state.point[:, :, 0], pick)
            tune_step(engine, population)
        elif arrived:
            return population, hot
        stage += 1
        journal.mark("cooling", (stage, hot, population))
    engine.retarget(population, finish)
    population.weighted = False
    return population, hot

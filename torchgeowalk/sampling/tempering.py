"""From the reference law to the target by sequential Monte Carlo, which gives separate modes their true weights."""

from dataclasses import replace

from torch import Tensor

from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import arrange, first_kernel, tune_step
from torchgeowalk.engine.cooling import cooling_stage, finish
from torchgeowalk.engine.probes import check_function, rounding_noise
from torchgeowalk.engine.start import hot_population, hot_target
from torchgeowalk.kernels import Kernel
from torchgeowalk.target import Reference, Target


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
        arrange(engine, population)
        if cooling_stage(engine, population):
            return population, hot
        stage += 1
        journal.mark("cooling", (stage, hot, population))
    engine.retarget(population, finish)
    population.weighted = False
    return population, hot

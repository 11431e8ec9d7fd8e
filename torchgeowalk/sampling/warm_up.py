"""Everything before the first kept draw."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.engine import Engine, Population
from torchgeowalk.engine.choice import choose, first_kernel, tune_step
from torchgeowalk.engine.draws import exact_draws, select
from torchgeowalk.engine.mixing import Watch, advance, settle
from torchgeowalk.engine.probes import is_even, rounding_noise
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.kernels.crossings import Flip, Redraw
from torchgeowalk.sampling.modes import find_modes, fit_modes
from torchgeowalk.sampling.tempering import temper
from torchgeowalk.target import Shaped, Target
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
    engine.arrange(population)
    folds = 2 if population.weighted else 5
    forgot, population = once("settling", lambda: (settle(engine, population, folds), population))
    if not population.weighted:  # the walkers may since have gone where precision is worse
        doubts = _imprecision(engine, population)
    peaks = population.state.point[:, 0]
    # The paper's walk runs as written, with nothing added.
    if not engine.out_of_time and not (isinstance(kernel, GeodesicWalk) and kernel.shaped is False):
        free = kernel is None
        population, starved, peaks = once(
            "modes", lambda: _add_crossings(engine, population, hot, init, ess, forgot, free)
        )
        doubts += starved
    population = once("choice", lambda: choose(engine, population, free=kernel is None))
    thin = _freeze(engine, population)
    if target.function is None:
        return WarmUp(population, thin, doubts)
    far = exact_draws(engine, hot.but(function=None), 32 if target.batch else 256, 1024)
    x = torch.cat([peaks, far.spread(far.least)], 1)[:, None]
    return WarmUp(population, thin, doubts, (x, _heights(engine, population, x)))


def _heights(engine: Engine, population: Population, x: Tensor) -> Tensor:
    state = population.state
    energies = population.target.plain().evaluate(x, state.point[:, :1, :1]).energy
    engine.evaluations += x.shape[2]
    return (energies - state.energy.mean((1, 2), keepdim=True)).nan_to_num(math.inf, math.inf, math.inf)


def resume(
    engine: Engine, target: Target, earlier: WarmUp, kernel: Kernel | None, walkers: int | None
) -> WarmUp | None:
    """An earlier run's walkers, reweighted and moved to this target; ``None`` if that is too far from theirs."""
    old = earlier.population
    if repr(old.target.manifold) != repr(target.manifold) or old.target.batch != target.batch:
        raise ValueError(
            f"init is a result on {old.target.manifold} with batch={old.target.batch}, but this call is on "
            f"{target.manifold} with batch={target.batch}. Leave init out."
        )
    x = old.state.point
    alike = (x.dtype.to_real(), x.device) == (target.beta.dtype, target.beta.device) and kernel in (None, old.kernel)
    if earlier.doubts or not alike or (walkers or 0) > old.size[1] * old.size[2]:
        return None
    inside = select(x.flatten(1, 2), target.inside(x).flatten(1))
    if not inside.least or (
        old.kernel.uses_gradient and not first_kernel(engine, target, inside.spread(4)[:, None]).uses_gradient
    ):
        return None
    target = target.but(motion=old.target.motion)
    state = engine.evaluate(target, old.state.position, inside.points[:, None, :1], old.kernel.uses_gradient)
    log_weights = (old.state.energy - state.energy).double().nan_to_num(-math.inf, -math.inf, -math.inf)
    weights = log_weights.flatten(1).softmax(-1)
    if not (weights.square().sum(-1) * weights.shape[1] < 4).all() or not log_weights.amax(-1).isfinite().all():
        return None
    population = replace(old, target=target, state=state)
    advance(engine, population, lambda _: (target, log_weights))
    if earlier.lookouts is not None:
        now = _heights(engine, population, earlier.lookouts[0])
        if ((now < 8) & (now < earlier.lookouts[1] - 3)).any():
            return None
    if target.region is not None:  # no weight can tell of room that the region has gained
        settle(engine, population, folds=2)
    engine.move(population, earlier.thin, compile=False)
    return replace(earlier, population=population)


def _imprecision(engine: Engine, population: Population) -> list[Doubt]:
    dtype = population.target.beta.dtype
    remedy = "Use dtype=torch.float64." if dtype == torch.float32 else "Rescale the problem."
    coarse = rounding_noise(engine, population.target, population.state.point) > 0.05
    return verdict.doubts(
        (coarse, f"The precision of {dtype} is too coarse for this target: rounding distorts it. {remedy}")
    )


def _add_crossings(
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
    if not isinstance(target.motion, Shaped):
        lifted = engine.populate(target, population.kernel.in_cover(), population.state.point)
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

"""Going on from an earlier result's walkers. It saves tempering and tuning, but never the search for modes."""

import math
from dataclasses import replace

import torch

from torchgeowalk import smc
from torchgeowalk.kernels import Kernel
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.modes import can_search, find_modes, lost_modes
from torchgeowalk.sampling.tails import flat_direction, improper
from torchgeowalk.sampling.warm_up import WarmUp, heights
from torchgeowalk.smc import Population
from torchgeowalk.smc.adaptation import adaptive_step, burn_in
from torchgeowalk.smc.initialization import hot_target
from torchgeowalk.smc.probes import is_even
from torchgeowalk.smc.rejection import select
from torchgeowalk.smc.selection import first_kernel, select_parametrization
from torchgeowalk.target import Target

RISE = 3  # nats by which the density may rise at a probe, against that at the walkers
NEAR, FAR_SHARE = 8, 0.8  # a probe that is still more nats below them than this may rise to this share of its depth


def warm_start(
    context: Context, target: Target, earlier: WarmUp, kernel: Kernel | None, walkers: int | None, ess: float
) -> WarmUp | None:
    """An earlier run's walkers, reweighted and moved to this target; ``None`` if a fresh start might find more."""
    if not _is_reusable(context, target, earlier, kernel, walkers):
        return None
    old = earlier.population
    population = smc.load_population(smc.save_population(old), target, old.kernel)
    inside = select(old.state.point.flatten(1, 2), target.inside(old.state.point).flatten(1))
    home = inside.points[:, None, :1]
    population.state = smc.evaluate(context, population.target, old.state.position, home, old.kernel.uses_gradient)
    log_weights = -target.rise(old.state, population.state).double().nan_to_num(math.inf, math.inf, math.inf)
    weights = log_weights.flatten(1).softmax(-1)
    if not (weights.square().sum(-1) * weights.shape[1] < 4).all() or not log_weights.amax(-1).isfinite().all():
        return None
    adaptive_step(context, population, lambda now: (now.target, log_weights))
    select_parametrization(context, population)
    if target.region is not None:  # no weight can tell of room that the region has gained
        burn_in(context, population, 2)
    if _has_new_mass(context, population, earlier, ess):
        return None
    smc.move(context, population, earlier.thin, compile=False)
    return replace(earlier, population=population, near_gaussian=False)


def _is_reusable(context: Context, target: Target, earlier: WarmUp, kernel: Kernel | None, walkers: int | None) -> bool:
    old, manifold = earlier.population, target.manifold
    before, x = old.target.manifold, old.state.point
    if (before.name, before.shape, old.target.batch) != (manifold.name, manifold.shape, target.batch):
        raise ValueError(
            f"init is a result on {before} with batch={old.target.batch}, but this call is on {manifold} with "
            f"batch={target.batch}. Leave init out."
        )
    alike = repr(before) == repr(manifold) and (x.dtype.to_real(), x.device) == (target.beta.dtype, target.beta.device)
    if earlier.doubts or not alike or kernel not in (None, old.kernel) or (walkers or 0) > old.walkers:
        return False
    if target.region is not None and target.region.has_oracle:  # only a fresh search can find an oracle's new pieces
        return False
    if old.has_heavy_tails and manifold.quotient:  # its moves are tied to a chart that may have to change
        return False
    some, tolerance = x[:, :, 0], math.sqrt(torch.finfo(target.beta.dtype).eps)
    if not manifold.exact and not torch.allclose(manifold.projx(some), some, rtol=tolerance, atol=tolerance):
        return False  # its equations have changed
    inside = select(x.flatten(1, 2), target.inside(x).flatten(1))
    if not inside.least:
        return False
    return not old.kernel.uses_gradient or first_kernel(context, target, inside.spread(4)[:, None]).uses_gradient


def _has_new_mass(context: Context, population: Population, earlier: WarmUp, ess: float) -> bool:
    """Whether there may be mass that the walkers do not reach: at the probes, far out, or in a mode of its own."""
    target = population.target
    if earlier.probes is not None:
        x, before = earlier.probes
        now = heights(context, population, x)
        if ((now < before - RISE) & ((now < NEAR) | (now < FAR_SHARE * before))).any():
            return True
    if flat_direction(context, population) or improper(context, population):
        return True
    if not can_search(target, None):
        return False
    hot, home = hot_target(target, None), population.state.point[:, 0, :1]
    if target.batch:
        return bool(lost_modes(context, population, hot, None, home).any())
    even = is_even(context, target, population.state.point)
    return find_modes(context, population, hot, None, home, ess, even).missed

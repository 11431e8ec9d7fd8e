"""Where a ``log_prob`` that fails is only rejected, and where that would bias the draws and is an error."""

import math
from typing import NoReturn

import torch
from torch import Tensor

from torchgeowalk import checks, smc
from torchgeowalk.functions import BadValue
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc import Population
from torchgeowalk.smc.moves import values
from torchgeowalk.target import Target
from torchgeowalk.target.evaluation import FAILURES

PROBES = 1024  # steps from the walkers, which meet a failure that cuts off a thousandth of the mass
EDGE_PROBES = 32  # and from a peak, which meet one that would make every step of the run slow
HALVINGS = 16  # of a step that failed: enough to see a density fall to 0 at the edge, as with log(x) for x > 0
LEAST_FALL = 3  # nats by which the density at the edge must lie below the walker's, for no mass to be cut off


def is_forgiving(target: Target) -> bool:
    """Whether the run must try points of any size, where the user cannot be expected to have guarded the function."""
    unbounded = target.manifold.log_volume == math.inf and target.region is None
    return unbounded and target.function is not None and target.batch is None


def check_edge(context: Context, target: Target, x: Tensor) -> None:
    """``check_failures`` for the highest of some points around the main peak, before a run spends its time there."""
    population = smc.populate(context, target, GeodesicWalk(shaped=True), x)
    highest = population.state.energy.flatten().argmin()[None]
    population.state = population.state.map(lambda field: field.index_select(2, highest))
    population.tuning = {"step": 2 * population.tuning["step"]}
    check_failures(context, population, EDGE_PROBES)


def check_failures(context: Context, population: Population, probes: int = PROBES) -> None:
    """Raise an error if the function fails next to the walkers, at an edge where the density is still high."""
    target, repeats = population.target, math.ceil(probes / population.walkers)
    if not target.forgiving:
        return
    state = population.state.map(lambda field: field.flatten(1, 2)[:, None, :probes].repeat_interleave(repeats, 2))
    z = context.random.normal(*state.energy.shape, target.motion.noise_size)
    step = population.tuning["step"].mean().expand_as(state.energy)
    x, base = target.motion.lower(target.motion.walk(state.position, z, step)[0])
    sound = target.inside(x) & torch.as_tensor(base, device=x.device).isfinite()
    context.count(sound.numel())
    failed = sound & target.fails(torch.where(target.manifold.per_point(sound), x, state.point))
    if not failed.any():
        return
    start = state.map(lambda field: field[failed][None, None])
    z, x, high = (field[failed][None, None] for field in (z, x, step))
    low, rise = torch.zeros_like(high), torch.zeros_like(start.energy)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        trial = smc.evaluate(context, target, target.motion.walk(start.position, z, middle)[0], start.point)
        good = trial.energy.isfinite()
        low, high = torch.where(good, middle, low), torch.where(good, high, middle)
        rise = torch.where(good, target.rise(start, trial), rise)
    if rise.min() < LEAST_FALL:
        raise_at(context, target, x[0, 0, rise.argmin()], "next to the draws, so that rejecting it would bias them")


def raise_at(context: Context, target: Target, x: Tensor, where: str) -> NoReturn:
    """Show how the function fails at one point."""
    remedy = (
        "Return -inf where there is no mass, as a distribution with validate_args=False may, or use gw.Constrained "
        "or a region to leave such points out."
    )
    try:
        value = values(context, target, x[None, None, None])
    except FAILURES as error:
        message = f"log_prob raises at x = {checks.show(x)}, {where}. {remedy} It says: {error}"
        raise BadValue(message, x) from error
    outcome = "-inf" if value == -math.inf else "NaN or +inf"
    raise BadValue(f"log_prob is {outcome} at x = {checks.show(x)}, {where}. {remedy}", x)

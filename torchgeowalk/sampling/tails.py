"""What lies far out in the unbounded coordinates: heavy tails, or infinite mass."""

import math

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels.global_moves import RadialScaling
from torchgeowalk.numerics import TINY
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc import Population, take
from torchgeowalk.smc.adaptation import RUNAWAY, burn_in
from torchgeowalk.smc.initialization import LONG_BURN_IN
from torchgeowalk.smc.probes import DISTORTING_NOISE, rounding_noise
from torchgeowalk.target import Preconditioned, State, Target, spread_over

OUTER_SHARE = 0.1  # of the walkers, from which the tails are tried
HEAVY_ACCEPTANCE = 3e-4  # of moves four times as far out: a Gaussian's is far below, and Student's above
SPREADING_ROUNDS, SPREADING_STEPS = 6, 10  # in which walkers fill the tails, before burn-in can judge them
RAYS, RAY_AXES = 5, 16  # outer walkers from which rays leave, and the most single axes that they follow
RUNGS = 12  # fourfold steps along a ray: to ten million times the walkers' spread
ABANDONED = 150  # nats below the walkers, past which a ray is not followed: far under float32's least number


def radial_scaling(population: Population) -> RadialScaling:
    assert population.target.parametrization is not None
    return _about_median(population.state.position, population.target.parametrization.unbounded)


def _about_median(q: Tensor, unbounded: list[bool]) -> RadialScaling:
    axes = torch.tensor(unbounded, device=q.device).nonzero()[:, 0]
    return RadialScaling(q.flatten(1, 2).median(1).values[:, None, None], axes)


def _outermost(state: State, reach: Tensor, count: int) -> State:
    index = reach.flatten(1).topk(count).indices[:, None]
    return state._replace(force=None).map(lambda field: take(field.flatten(1, 2)[:, None], index))


def _scores(move: RadialScaling, state: State) -> Tensor:
    """How far out each unbounded coordinate is, against the walkers' median."""
    distances = (state.position - move.center)[..., move.axes].abs()
    return distances / distances.flatten(1, 2).median(1).values[:, None, None]


def add_radial_scaling(context: Context, population: Population) -> bool:
    """Add that move if there is mass four times as far out as the outer walkers. Returns whether they then mix."""
    target, state, motion = population.target, population.state, population.target.motion
    if not isinstance(motion, Preconditioned) or target.function is None or not any(motion.parametrization.unbounded):
        return False
    move, count = radial_scaling(population), math.ceil(OUTER_SHARE * population.walkers)
    scores = _scores(move, state)
    context.count(2 * count)
    outer = _outermost(state, scores.square().sum(-1), count)
    all_axes = move.propose(target, outer, torch.full_like(outer.position[..., move.axes], math.log(4)))[1]
    outer = _outermost(state, scores.amax(-1), count)
    theirs = _outermost(state._replace(position=scores), scores.amax(-1), count).position
    one_axis = move.propose(target, outer, math.log(4) * (theirs == theirs.amax(-1, keepdim=True)).to(theirs))[1]
    if torch.stack([all_axes, one_axis]).clamp_max(0).exp().nan_to_num(0).mean(-1).max() <= HEAVY_ACCEPTANCE:
        return False
    population.global_moves += (move,)
    for _ in range(SPREADING_ROUNDS):
        smc.move(context, population, SPREADING_STEPS, tune=True)
        smc.adapt_preconditioner(population)
    return burn_in(context, population, LONG_BURN_IN)


def flat_direction(context: Context, population: Population) -> list[verdict.Doubt]:
    """A doubt if the density is constant along a line for as far as the dtype can follow it.

    The line to try is the one along which the walkers' gradients are least. They may be at any temperature.
    """
    target, state, motion = population.target, population.state, population.target.motion
    if target.function is None or state.force is None or not isinstance(motion, Preconditioned):
        return []
    unbounded = motion.parametrization.unbounded
    if not 0 < 2 * sum(unbounded) < population.walkers or state.force.shape != state.position.shape:
        return []
    axes = _about_median(state.position, unbounded).axes
    target = target.but(beta=torch.ones_like(target.beta), reference=None)
    some = state.position.flatten(1, 2)[:, None, : 2 * len(axes) + RAY_AXES]
    start = smc.evaluate(context, target, some, gradient=True)
    assert start.force is not None
    forces = start.force[:, 0, :, axes].double()
    units = forces.square().mean(1, keepdim=True).sqrt().clamp_min(TINY)
    line = torch.linalg.eigh((forces / units).mT @ (forces / units))[1][:, None, :, 0] / units
    start = start._replace(force=None).map(lambda field: field[:, :, :RAYS])
    extent = state.position[..., axes].flatten(1).abs().amax(-1).view(-1, 1, 1)
    shift = (extent * line / line.abs().amax(-1, keepdim=True)).unsqueeze(1).expand(-1, 1, RAYS, -1)
    followed, far = torch.ones_like(extent.flatten(), dtype=torch.bool), start.point
    while (onward := followed & (shift.flatten(1).abs().amax(-1) < RUNAWAY)).any():
        shift = 4 * shift
        context.count(RAYS)
        try:
            end = target.evaluate(start.position.index_add(-1, axes, shift.to(start.position)), start.point)
        except (ArithmeticError, RuntimeError, ValueError):  # the function need not work so far out
            return []
        level = (target.rise(start, end).abs() < 1).flatten(1).sum(-1) * 2 > RAYS
        far = torch.where(spread_over(onward & level, far) & spread_over(end.energy.isfinite(), far), end.point, far)
        followed &= level | ~onward
    left = ~followed & (far != start.point).flatten(1).any(-1)
    if left.any():  # where the line stopped being level, that may have been rounding
        followed |= left & (rounding_noise(context, target, far) > DISTORTING_NOISE / 4)
    message = (
        f"The density is constant along a line for as far as {target.beta.dtype} can follow it, so its mass is "
        f"infinite or its parameters are barely identified. Add a prior that decays, or bound the region."
    )
    return verdict.doubts((followed, message))


def improper(context: Context, population: Population) -> list[verdict.Doubt]:
    """A doubt if, along rays from the outer walkers, the density falls no faster than the volume grows."""
    target, parametrization = population.target, population.target.parametrization
    if target.function is None or parametrization is None or not any(parametrization.unbounded):
        return []
    target = target.but(motion=Preconditioned.round(parametrization, target.beta.flatten()))
    q = parametrization.lift(population.state.point, context.random)
    move = _about_median(q, parametrization.unbounded)
    walkers = State(q, population.state.energy)
    q = _outermost(walkers, _scores(move, walkers).square().sum(-1), RAYS).position
    # A ray scales all the unbounded coordinates, or one of them.
    single = torch.eye(min(len(move.axes), RAY_AXES), len(move.axes), dtype=q.dtype, device=q.device)
    directions = torch.cat([q.new_ones(1, len(move.axes)), single]).unsqueeze(1)
    start = smc.evaluate(context, target, q.expand(-1, len(directions), -1, -1))
    growing = _mass_grows(context, target, move, start, math.log(4) * directions)
    message = (
        "Far from the draws, the density falls no faster than the volume grows, so its mass is infinite or mostly "
        "elsewhere. Remove any floor, such as the 1e-8 in log(p + 1e-8), or bound the region."
    )
    return verdict.doubts(((2 * growing.sum(-1) > RAYS).any(-1), message))


def _mass_grows(context: Context, target: Target, move: RadialScaling, start: State, logs: Tensor) -> Tensor:
    """Whether each ray's mass for each factor of scale is still growing at its end, or has far outgrown the start's."""
    followed = torch.ones_like(start.energy, dtype=torch.bool)
    outgrown = torch.zeros_like(followed)
    mass = last = torch.zeros_like(start.energy)
    for rung in range(1, RUNGS + 1):
        context.count(followed[0].numel())
        try:
            end, log_ratio = move.propose(target, start, rung * logs * followed.unsqueeze(-1))
        except (ArithmeticError, RuntimeError, ValueError):  # the function need not work so far out
            return outgrown
        followed &= (end.energy - start.energy).abs() < ABANDONED
        if not followed.any():
            break
        last, mass = mass, log_ratio
        outgrown |= followed & (mass > 2) & (rung > 2)
    return outgrown | (followed & (mass >= last))

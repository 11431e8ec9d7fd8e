"""Funnels: coordinates, such as a hierarchical model's log scale, on which the others' spread depends.

No one step size suits both the mouth and the neck. So the spread of the others is measured at two places in the neck,
and a move changes the coordinate and rescales them to match. That is the step of the non-centred parametrisation
(Yu and Meng 2011, "To center or not to center"), learned from the function alone.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels.global_moves import FunnelScaling
from torchgeowalk.numerics import TINY
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.laplace import Potential, fit_gaussians
from torchgeowalk.smc import Population, take
from torchgeowalk.smc.adaptation import adaptive_step
from torchgeowalk.smc.autocorrelation import DRIFT_SCORE
from torchgeowalk.target import Preconditioned

LEAST_TAPER = 0.3  # the change in the log of a force over one deviation of a coordinate, below which dynamics cope
CHANCE_TAPER = 5.0  # over the root of the walkers: 4.5 standard errors, as the log of a normal spreads by 1.1
MOST_FUNNELS, MOST_TAPERS = 8, 16  # that get a move, which costs an evaluation for each trajectory; and a check
MOST_FITS, SPREADING = 8, 1.3  # the moves are fitted again while the walkers spread by this factor
SPREADING_STEPS = 8  # at most, in the stage after a fit
NECK_SHARE, NECK_WALKERS = 0.03, 64  # the walkers furthest down the neck, and the trials made from them
STALLED = 0.2  # the acceptance in the neck below which dynamics do not explore it
MISFIT = 1.5  # nats by which the Metropolis ratio of a move that narrows e-fold may vary, if it follows the neck
TOO_DEEP = (
    "The target has a funnel whose neck the walkers cannot follow, so that end is under-weighted. Write the model in "
    "non-centred form, or give its scales a prior that keeps them from 0."
)


def add_funnel_moves(context: Context, population: Population) -> None:
    """Add a move along each funnel, and fit it anew for as long as it takes the walkers much further."""
    kept, before = population.global_moves, 0.0
    for _ in range(MOST_FITS):
        if (found := _survey(population)) is None:
            return
        members, axes, tapers = found
        others = axes[[axis not in tapers for axis in axes.tolist()]]
        fitted = list(tapers.items())[:MOST_FUNNELS]
        moves = [move for axis, taper in fitted if (move := _fit(context, members, axis, taper, others))]
        if not moves:
            return
        population.global_moves = (*kept, *moves)
        if (spread := math.prod(move.length for move in moves)) < SPREADING * before:
            return
        population.steps, start = min(population.steps, SPREADING_STEPS), population.state.position
        adaptive_step(context, population)
        adaptive_step(context, population)
        before = 0.0 if _leave_necks(population, start, dict(fitted)) else spread


def _leave_necks(population: Population, start: Tensor, tapers: dict[int, float]) -> bool:
    """If the walkers are climbing out of a neck, copy the upper half of each island over the lower. Returns whether.

    Descents run down a neck, so walkers may start far below the mass, where some would stay. From the mouth, the
    moves take them only as deep as the mass goes.
    """
    axes, q = list(tapers), population.state.position
    signs = q.new_tensor(list(tapers.values())).sign()
    climbs = ((start - q)[..., axes] * signs).flatten(0, 2)
    climbing = climbs.mean(0) * math.sqrt(len(climbs)) > DRIFT_SCORE * climbs.std(0)
    if not climbing.any():
        return False
    depths = (q[..., axes] * signs * climbing).sum(-1)
    upper = depths.argsort()[..., torch.arange(depths.shape[-1], device=q.device) // 2]
    population.state, population.weighted = population.state.map(lambda field: take(field, upper)), False
    return True


def deep_funnels(context: Context, population: Population) -> list[verdict.Doubt]:
    """A doubt if there is a neck that neither its move nor the kernel can follow."""
    if (found := _survey(population)) is None:
        return []
    members, axes, tapers = found
    moves = {move.axis: move for move in population.global_moves if isinstance(move, FunnelScaling)}
    q = members.state.position.flatten(0, 2)
    necks = [(q[:, axis] * taper, moves.get(axis)) for axis, taper in tapers.items()]
    stalls = (_stalls(context, members, depths, move) for depths, move in necks or _oblique(members, axes))
    return verdict.doubts((any(stalls), TOO_DEEP))


def _survey(population: Population) -> tuple[Population, Tensor, dict[int, float]] | None:
    """The walkers to go by, the unbounded axes, and the tapers of some; ``None`` if funnels cannot be looked for."""
    target, state = population.target, population.state
    if target.batch or state.force is None or target.function is None or not isinstance(target.motion, Preconditioned):
        return None
    if sum(unbounded := target.motion.parametrization.unbounded) < 2 or population.has_poles:
        return None
    axes, members = torch.tensor(unbounded, device=state.energy.device).nonzero()[:, 0], _in_main_mode(population)
    return members, axes, _tapers(members, axes, max(LEAST_TAPER, CHANCE_TAPER / math.sqrt(members.walkers)))


def _scores(q: Tensor) -> Tensor:
    """Standardised ranks along the first axis, which heavy tails do not upset."""
    return torch.special.ndtri((q.argsort(0).argsort(0).to(q.dtype) + 0.5) / len(q))


def _in_main_mode(population: Population) -> Population:
    """Modes of unequal width would pass for a funnel."""
    if population.centers is None:
        return population
    nearest = torch.cdist(population.state.position.flatten(0, 2), population.centers[0]).argmin(-1)
    members = nearest == nearest.bincount().argmax()
    return replace(population, state=population.state.map(lambda field: field.flatten(0, 2)[members][None, None]))


def _tapers(population: Population, axes: Tensor, limit: float) -> dict[int, float]:
    """The axes over one deviation of which the log of another's force changes by more than ``limit``, and by how much.

    They are picked by forward selection, so that one which only goes along with a funnel is left out.
    """
    assert population.state.force is not None
    q, forces = population.state.position.flatten(0, 2), population.state.force.flatten(0, 2).abs()
    logs = forces.maximum(forces.median(0).values / population.walkers + TINY).log()
    scores, logs = _scores(q[:, axes]), logs - logs.mean(0)
    tapers: dict[int, float] = {}
    while len(tapers) < min(len(axes) - 1, MOST_TAPERS):
        table = scores.T @ logs / len(q)
        if forces.shape == q.shape:
            table = table.scatter(1, axes.unsqueeze(1), 0)
        # A slight taper that many forces share slows the walkers as much as a steep one.
        table = torch.cat([table, table.mean(1, keepdim=True)], 1)
        strengths = table.abs() * table.new_tensor([1.0] * logs.shape[1] + [math.sqrt(logs.shape[1])])
        row, column = divmod(int(strengths.argmax()), table.shape[1])
        if not strengths[row, column] > limit:
            break
        tapers[int(axes[row])] = float(table[row, column])
        chosen = scores[:, row, None]
        scores = scores - chosen @ (chosen.T @ scores) / chosen.square().sum()
    return tapers


def _oblique(population: Population, axes: Tensor) -> list[tuple[Tensor, None]]:
    """How deep each walker is in a funnel that lies along no axis, if there is one."""
    state, motion = population.state, population.target.motion
    assert state.force is not None
    logs = motion.pair(state.position, state.force, motion.sharp(state.force)).flatten().clamp_min(TINY).log() / 2
    q = state.position.flatten(0, 2)[:, axes].double()
    if 4 * len(axes) > len(q) or not logs.isfinite().all():
        return []
    basis = torch.linalg.qr(q - q.mean(0))[0]
    depths = basis @ (basis.T @ logs.double())
    return [(depths, None)] if depths.std() > max(2 * LEAST_TAPER, logs.std() / 2) else []


def _fit(context: Context, population: Population, axis: int, taper: float, others: Tensor) -> FunnelScaling | None:
    """``None`` if the others' spread turns out not to depend on this coordinate."""
    target, q = population.target, population.state.position.flatten(0, 2)
    assert target.parametrization is not None
    spread = float(q[:, axis].std())
    deep = (q[:, axis] * taper).topk(math.ceil(NECK_SHARE * len(q))).indices[-1]
    gap = spread / math.copysign(max(abs(taper), LEAST_TAPER), taper)  # to where it is up to e times narrower
    places = q[deep].repeat(2, 1)
    places[1, axis] += gap
    potential = Potential(context, target, target.parametrization, others, population.state.point.flatten(0, 2)[deep])
    centers, (wide, narrow), _ = fit_gaussians(potential, places, torch.ones_like(places[:, 0], dtype=torch.bool))
    if len(narrow) == 1:
        rows, inverse, ratios = torch.ones_like(narrow), torch.ones_like(narrow), (wide / narrow)[0]
    else:
        _, ratios, turn = torch.linalg.svd((wide @ torch.linalg.inv_ex(narrow)[0]).nan_to_num(0, 0, 0))
        rows = turn @ narrow
        inverse = torch.linalg.inv_ex(rows)[0]
    rates = -ratios.log() / gap
    if not (rates.isfinite().all() and inverse.isfinite().all()) or rates.norm() * spread < LEAST_TAPER:
        return None
    return FunnelScaling(axis, 2 * spread, others, centers[1, others], *[p.to(q.dtype) for p in (rows, inverse, rates)])


def _stalls(context: Context, population: Population, depths: Tensor, move: FunnelScaling | None) -> bool:
    """Whether the deepest walkers can be moved neither by the funnel's move nor by the kernel."""
    deepest = depths.topk(math.ceil(NECK_SHARE * len(depths))).indices
    deepest = deepest[torch.arange(NECK_WALKERS, device=deepest.device) % len(deepest)]
    state = population.state.map(lambda field: field.flatten(0, 2)[None, None, deepest])
    if move is not None:
        context.count(NECK_WALKERS)
        narrowing = -1 / move.rates[move.rates.abs().argmax()]
        log_ratios = move.propose(population.target, state, narrowing.expand_as(state.energy))[1].flatten()
        if (log_ratios - log_ratios.median()).abs().nan_to_num(math.inf).median() < MISFIT:
            return False
    neck = replace(population, state=state, global_moves=())
    return bool(smc.move(context, neck, 1, compile=False).acceptance.mean() < STALLED)

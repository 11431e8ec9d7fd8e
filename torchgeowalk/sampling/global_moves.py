"""Which moves between modes, or along tails, a target needs."""

import math
from dataclasses import replace

from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels import Kernel
from torchgeowalk.kernels.global_moves import Flip, UniformProposal
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.far_leads import far_leads
from torchgeowalk.sampling.located import unfinished
from torchgeowalk.sampling.modes import (
    MOST_FIT_NUMBERS,
    SCREENED_DIMS,
    any_deserted,
    can_search,
    find_modes,
    fit_modes,
    lost_modes,
    starvation,
)
from torchgeowalk.sampling.surface_jumps import add_surface_jumps
from torchgeowalk.sampling.tails import add_radial_scaling, radial_scaling
from torchgeowalk.smc import Population
from torchgeowalk.smc.adaptation import adaptive_step, burn_in
from torchgeowalk.smc.autocorrelation import DRIFT_SCORE, MANY_FEATURES, AutocorrelationMonitor
from torchgeowalk.smc.probes import is_even
from torchgeowalk.target import Preconditioned, Target
from torchgeowalk.verdict import Doubt

SLOW_CORRELATION = 0.65  # after a stage: walkers that cross to the mirror image so slowly gain from flips
USEFUL_ACCEPTANCE = 0.03  # a global move that is accepted less often does not repay its evaluation
MIXED_CORRELATION = 0.2  # after three stages with a global move
MODE_BURN_IN = 8  # correlation times, in which the modes' weights move from tempering's to the true ones
_LOST = "A mode holds no walkers, and a batch has no jumps between modes. Give that problem a call of its own."
_UNWEIGHED = "A mode holds no walkers, and the space is too large for jumps to it. Sample each in its own region."


def add_global_moves(
    context: Context, population: Population, hot: Target, init: Tensor | None, ess: float, mixed: bool, free: bool
) -> tuple[Population, list[Doubt], Tensor | None]:
    """The walkers with moves between their modes, any doubt about those, and the peaks ``(problems, k, *shape)``.

    ``mixed`` says that burn-in saw the walkers mix, and ``free`` that the kernel may be changed.
    """
    target = population.target
    mixed, even = add_blind_moves(context, population, mixed)
    if not mixed:
        add_surface_jumps(context, population)
    if not can_search(target, init) or population.has_poles:
        return population, [], None
    if target.batch:
        lost = lost_modes(context, population, hot, init, far_leads(context, population))
        return population, verdict.doubts((lost, _LOST)), None
    if not (free or isinstance(target.motion, Preconditioned)):
        return population, [], None
    leads = far_leads(context, population)
    modes, peaks, surplus, missed, growing = find_modes(context, population, hot, init, leads, ess, even)
    # Walkers that mix, and yet seem to lie in countless basins, are on one curved ridge.
    if len(modes) == 1 or (mixed and (not missed or (len(surplus) and target.manifold.dim > SCREENED_DIMS))):
        return population, [], peaks[None]
    if len(modes) * target.manifold.dim**2 > MOST_FIT_NUMBERS:
        return population, verdict.doubts((missed, _UNWEIGHED)), peaks[None]
    population, doubts = _add_mixture_proposal(context, population, modes, missed, even)
    doubts = [] if len(surplus) else doubts  # shares among only some of the modes are too high
    if not doubts and (growing or any_deserted(context, population, surplus)):
        doubts = unfinished(context, population)
    return population, doubts, peaks[None]


def add_blind_moves(context: Context, population: Population, mixed: bool) -> tuple[bool, bool]:
    """Those that need no knowledge of the modes. Returns whether the walkers then mix, and if the target is even."""
    mixed = add_radial_scaling(context, population) or mixed
    even = is_even(context, population.target, population.state.point)
    if even and _is_lopsided(population):  # they mix well, in one of two mirror images
        mixed = False
    if even and mixed:  # in time, but perhaps far more slowly than all else
        monitor = AutocorrelationMonitor(population, MANY_FEATURES)
        smc.move(context, population, population.steps, compile=False)
        mixed = bool(monitor.correlations().amax(-1).median() < SLOW_CORRELATION)
    has_uniform = population.target.manifold.log_volume not in (None, math.inf)
    for move, suits in ((Flip(), even), (UniformProposal(), has_uniform)):
        if mixed or not suits or _acceptance(context, population, move) < USEFUL_ACCEPTANCE:
            continue
        population.global_moves += (move,)
        monitor = AutocorrelationMonitor(population)
        for _ in range(3):
            adaptive_step(context, population)
        mixed = monitor.has_mixed(MIXED_CORRELATION)
    return mixed, even


def _add_mixture_proposal(
    context: Context, population: Population, modes: Tensor, missed: bool, even: bool
) -> tuple[Population, list[Doubt]]:
    target, lifted = population.target, population
    # A quotient's parametrization may be a chart around one mode.
    if not isinstance(target.motion, Preconditioned) or target.manifold.quotient:
        lifted = smc.populate(context, target.plain(), population.kernel.preconditioned(), population.state.point)
    fitted = fit_modes(context, lifted, modes)
    proposal = fitted.proposal()
    if proposal.mixture.centers.shape[1] == 1 and not missed:
        return population, []
    moves: list[Kernel] = [proposal, Flip()] if even else [proposal]
    moves += [move for move in population.global_moves if move == UniformProposal()]
    centers = (proposal.mixture.mirrored() if even else proposal.mixture).centers
    jumping = replace(lifted, weighted=population.weighted, global_moves=tuple(moves), centers=centers)
    smc.adapt_preconditioner(jumping)
    smc.tune_step(context, jumping)
    if population.has_heavy_tails:  # anew, since the parametrization may have changed
        jumping.global_moves += (radial_scaling(jumping),)
    burn_in(context, jumping, MODE_BURN_IN)
    return jumping, starvation(fitted.starved(jumping.state.position.flatten(0, 2)))


def _is_lopsided(population: Population) -> bool:
    x = population.target.manifold.flatten(population.state.point).flatten(1, 2)
    return bool((x.mean(1).square() * x.shape[1] > DRIFT_SCORE**2 * x.var(1)).any())


def _acceptance(context: Context, population: Population, move: Kernel) -> float:
    trial = replace(population, kernel=move, global_moves=())
    return float(smc.move(context, trial, 1, compile=False).acceptance.mean())

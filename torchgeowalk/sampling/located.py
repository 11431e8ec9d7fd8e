"""The first walkers on an unbounded space, from what the search has found."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels import Hamiltonian, Kernel
from torchgeowalk.kernels.global_moves import MixtureProposal
from torchgeowalk.kernels.hamiltonian import DIVERGENT_RISE
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.costs import affordable
from torchgeowalk.sampling.failures import EDGE_PROBES, check_edge
from torchgeowalk.sampling.modes import STARVED_RATIO, VISIBLE_SHARE, VISIBLE_WALKERS, starvation
from torchgeowalk.sampling.search import DESCENT_WORK, EVEN_SHARE, STARTS, Search
from torchgeowalk.sampling.starts import first_starts, flat_coordinates, with_differences
from torchgeowalk.sampling.tails import flat_direction
from torchgeowalk.smc import ISLANDS, Population
from torchgeowalk.smc.adaptation import burn_in
from torchgeowalk.smc.initialization import LONG_BURN_IN
from torchgeowalk.smc.probes import check_function, has_gradient
from torchgeowalk.smc.selection import first_kernel
from torchgeowalk.target import HOT, FittedReference, Reference, Target

SUSPECT_WIDTH = 1e3  # a Gaussian that is wider may lie along a line on which only rounding changes the density
DIFFERENCED_DIMS = 64  # at most, for a search without gradients, whose fits take the square of this in evaluations
MOST_REDRAWS = 64  # of the first walkers, which fills the islands if one draw in twenty has mass


class Located(NamedTuple):
    #: Points ``(1, k, *shape)`` with mass: the modes.
    peaks: Tensor
    #: A law that holds the mass. On a flat space, walkers are drawn from a closer one.
    broad: Reference
    population: Population | None = None
    #: Whether the search ended because no more separate modes turned up.
    finished: bool = True


def locate(
    context: Context, target: Target, kernel: Kernel | None, walkers: int, init: Tensor | None
) -> Located | None:
    """``None`` if the space has no coordinates of unknown unit, or is not a whole one."""
    manifold = target.manifold
    if not (target.forgiving and manifold.has_reference):
        return None
    starts = first_starts(context, target, init, affordable(target, DESCENT_WORK, STARTS))
    if not any(flat_coordinates(manifold)) or manifold.parametrization() is None:
        return None
    check_function(context, target, starts[None, None])
    guided = target
    if not (sloped := has_gradient(context, target, starts[None, None])):
        guided = with_differences(context, target)
        small = manifold.flat and manifold.dim <= DIFFERENCED_DIMS
        if not (small and has_gradient(context, guided, starts[None, None])):
            return None
    search = Search(context, guided, starts[0])
    search.start(starts, init)
    if sloped and search.fits.rows.abs().max() > SUSPECT_WIDTH:
        x = search.near_a_peak(search.fits.hits, 1, ISLANDS, walkers)
        if flat_direction(context, smc.populate(context, target, Hamiltonian(), x)):  # no law could hold that mass
            population = smc.populate(context, target, kernel or Hamiltonian(), x)
            return Located(x[:, 0, :1], Reference.around(manifold, x[:, 0]), population)
    first = search.peaks()  # which may differ in their bounded coordinates alone, and would then be merged
    finished = search.complete()
    check_edge(context, target, search.near_a_peak(search.fits.mass, 1, 1, EDGE_PROBES))
    # Walkers from only some of the modes would have to find the rest, where tempering fills them all.
    if not (finished and manifold.flat) or (kernel is not None and kernel.shaped is False):
        peaks = torch.cat([search.peaks(), first])[None]
        return Located(peaks, search.reference(), finished=finished or search.is_on_a_ridge())
    if search.outgrows_peak():
        return Located(search.peaks()[None], search.reference())
    mixture, peaks = search.mixture(), search.peaks()
    hot = target.but(beta=HOT * target.beta, reference=FittedReference(mixture, search.reference()))
    x = _draws(context, hot, ISLANDS * walkers, peaks).unflatten(1, (ISLANDS, walkers))
    population = smc.populate(context, hot, kernel or first_kernel(context, target, x), x)
    if search.needs_jumps():
        population.global_moves = (MixtureProposal(mixture),)
    if len(peaks) > 1:
        population.centers = manifold.flatten(peaks)[None]
    return Located(peaks[None], search.reference(), population)


def _draws(context: Context, hot: Target, count: int, peaks: Tensor) -> Tensor:
    """Of the fitted law, without those so far below the mass that no kernel would bring them back."""
    assert isinstance(hot.reference, FittedReference)
    manifold, found = hot.manifold, []
    plain = hot.plain().but(beta=torch.ones_like(hot.beta))
    for _ in range(MOST_REDRAWS):
        q = hot.reference.draw(context.random, 1, 1, count + count // 4)[0]
        x = manifold.unflatten(q)
        energies = smc.evaluate(context, plain, x, peaks[None, None, :1]).energy[:, 0]
        excess = (energies - hot.reference.lifted_energy(x, q, 0.0)[:, 0])[0]
        found.append(x[0, 0, excess < excess.nan_to_num(math.nan, math.nan).nanmedian() + DIVERGENT_RISE])
        if sum(map(len, found)) >= count:
            break
    x = torch.cat(found if sum(map(len, found)) else [peaks])
    return x[torch.arange(count, device=x.device) % len(x)][None]


def starved_modes(population: Population) -> list[verdict.Doubt]:
    """A doubt if a mode holds far fewer walkers than its Gaussian's weight."""
    mixtures = [move.mixture for move in population.global_moves if isinstance(move, MixtureProposal)]
    if not mixtures or population.centers is None:
        return []
    parts = mixtures[0].log_parts(population.state.position)[0]
    held, modes = parts.softmax(0).mean(-1), population.centers.shape[1]
    shares = mixtures[0].log_weights[0].exp() - EVEN_SHARE / len(held)
    starved = (shares > VISIBLE_SHARE + VISIBLE_WALKERS / population.walkers) & (held < shares / STARVED_RATIO)
    return starvation(int(starved[:modes].sum()))


def unfinished(context: Context, population: Population) -> list[verdict.Doubt]:
    """After a search that found ever more peaks: a doubt, unless walkers pass among them unaided, as around a ring."""
    unaided = replace(population, global_moves=(), centers=None)
    message = (
        "New modes were still turning up when the search ended, so some mass is likely to be missing. Give a point "
        "near each mode as init, or remove the symmetry that makes them."
    )
    burn_in(context, unaided)
    return verdict.doubts((not burn_in(context, unaided, LONG_BURN_IN), message))

"""Leads to distant modes and pieces in a region or a batch, whose walkers start near the origin or ``init``."""

import contextlib

import torch
from torch import Tensor

from torchgeowalk.minimize import descend
from torchgeowalk.minimize.feasible import DESCENTS, descend_levels, spread_starts
from torchgeowalk.runtime.context import Context
from torchgeowalk.sampling.costs import affordable
from torchgeowalk.sampling.modes import BATCH_STARTS, STARTS, TOLERANCE, can_search, is_sloped
from torchgeowalk.sampling.search import DESCENT_WORK, Search
from torchgeowalk.sampling.search import STARTS as SEARCH_STARTS
from torchgeowalk.sampling.starts import ITERATIONS, SCALES, first_starts, flat_coordinates, of_every_size
from torchgeowalk.smc import Population
from torchgeowalk.target import Target
from torchgeowalk.target.evaluation import FAILURES

SCREENED_DIMS = 32  # in more, points drawn without regard to a region hardly ever lie in it


def far_leads(context: Context, population: Population) -> Tensor:
    """Points ``(problems, k, *shape)`` inside, found from starts of every size. The first is a walker.

    The user's functions need not work at such starts, so one that raises only ends its part of the search.
    """
    target, home = population.target.plain(), population.state.point[:, 0, :1]
    manifold, region, leads = target.manifold, target.region, [home]
    if not (can_search(target, None) and manifold.has_reference and any(flat_coordinates(manifold))):
        return home
    if region is not None and region.has_levels and not region.connected:
        with contextlib.suppress(*FAILURES):
            leads += _pieces(context, target, home)
    if is_sloped(context, population):
        with contextlib.suppress(*FAILURES):
            if target.batch:
                leads.append(_batch_peaks(context, target.but(forgiving=True), home))
            elif region is not None and manifold.dim <= SCREENED_DIMS:
                leads.append(_peaks(context, target.but(forgiving=True), home))
    return torch.cat(leads, 1)


def _starts(context: Context, target: Target, home: Tensor, count: int) -> Tensor:
    return torch.stack([of_every_size(context.random, target.manifold, own, count, *SCALES) for own in home])


def _pieces(context: Context, target: Target, home: Tensor) -> list[Tensor]:
    count = BATCH_STARTS if target.batch else DESCENTS
    found = descend_levels(context, target, _starts(context, target, home, count), 1)
    if found is None or target.batch:
        return [] if found is None else [found]
    return [spread_starts(context, target, found, min(found.shape[1], 2 * STARTS))]


def _batch_peaks(context: Context, target: Target, home: Tensor) -> Tensor:
    x = _starts(context, target, home, BATCH_STARTS)[:, None]
    x = torch.where(target.manifold.per_point(target.inside(x)), x, home[:, None])
    x, energies = descend(context, target, x, ITERATIONS // 2, TOLERANCE)
    return torch.where(target.manifold.per_point(energies.isfinite()), x, home[:, None])[:, 0]


def _peaks(context: Context, target: Target, home: Tensor) -> Tensor:
    search = Search(context, target, home[0, 0])
    search.start(first_starts(context, target, home, affordable(target, DESCENT_WORK, SEARCH_STARTS)), home)
    search.complete()
    x = search.peaks()[None]
    return x[:, target.inside(x[None], clear=True)[0, 0]]

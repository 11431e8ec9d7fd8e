"""Where the descents of basin hopping start: near a known minimum, or afresh."""

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem

REACH_RANGE = 4  # the ratio of a round's longest shakes to its shortest
THROWS = {True: 0.5, False: 0.3}  # the share of hops that throw one factor anywhere, or failing factors one coordinate
HALVINGS = 6  # of a hop that would leave the region
# Clusters
TIGHTEST = 30  # a start is drawn up to so many times tighter than the reference law, or than the best cluster
LOOSENESS = 2  # and otherwise within this factor of that cluster's own spread
SITES = 24  # tried for a row that is moved: a fraction of a descent's cost
SITE_SPREAD = 1.25  # of those sites, in the cluster's own spread, which puts most of them at its surface
NUDGE = 0.01  # of that spread: a step over which slopes grow in proportion
LOOSEST_BIAS = 3  # the row that is moved has the rank n u ** this, from the loosest


def hop(problem: Problem, x: Tensor, reach: Tensor, extent: Tensor) -> Tensor:
    """From ``(problems, k, *shape)``: shake every coordinate by ``reach``, or throw one factor across the ``extent``.

    Both lengths are ``(problems, 1, 1)``.
    """
    manifold, layout, inside = problem.manifold, problem.layout, problem.objective.target.inside
    size, factor, kind = problem.random.uniform(3, *x.shape[:2], 1)
    thrown = kind < THROWS[layout.repeated]
    lengths = torch.where(thrown, 2 * extent * layout.factor_mask(factor[..., 0]), reach * REACH_RANGE ** (size - 0.5))
    steps = problem.objective.scaled(lengths * problem.random.normal(*x.shape[:2], manifold.noise_size))
    result = x
    for halvings in range(0 if problem.region is None else HALVINGS, -1, -1):
        y = manifold.walk(x, steps / 2**halvings)[0]  # a retraction would fall short on a long hop
        result = torch.where(manifold.per_point(inside(y)), y, result)
    if is_cluster(problem):
        moves_row = thrown[0, :, 0] & (lengths[0][:, layout.axes] > 0).any(-1)
        if moves_row.any():
            result[:, moves_row] = _move_loosest_row(problem, x[:, moves_row], extent)
    return result


def is_cluster(problem: Problem) -> bool:
    """Whether the point has rows that may lie anywhere, so that only the objective sets their spacing."""
    return problem.layout.rows is not None and problem.center is not None


def _rows(problem: Problem, x: Tensor) -> Tensor:
    """``(problems, k, count, width)``."""
    return problem.manifold.flatten(x)[..., problem.layout.rows]


def _row_units(problem: Problem) -> Tensor:
    assert problem.layout.rows is not None
    return problem.units[:, None, torch.searchsorted(problem.layout.entries, problem.layout.rows)]


def cluster_spread(problem: Problem, x: Tensor) -> Tensor:
    """The deviation of the rows of each of ``(problems, k, *shape)``, in the units of steps. Strays do not count."""
    rows = _rows(problem, x) / _row_units(problem)
    return (rows - rows.median(2, keepdim=True)[0]).square().mean(-1).median(-1)[0].sqrt()


def tightened(problem: Problem, x: Tensor, extent: Tensor | None) -> Tensor:
    """Fresh starts ``(problems, k, *shape)``, with their rows drawn together to about ``extent``, or by any factor."""
    rows, uniform = _rows(problem, x), problem.random.uniform(*x.shape[:2], 1, 1)
    if extent is None:  # stratified, so that a few starts cover the range
        order = torch.arange(x.shape[1], device=x.device).view(-1, 1, 1)
        factors = TIGHTEST ** ((order + uniform) / x.shape[1] - 1)
    else:
        factors = LOOSENESS ** (2 * uniform - 1) * extent.unsqueeze(-1) / cluster_spread(problem, x)[..., None, None]
    return _with_rows(problem, x, rows.mean(2, keepdim=True).lerp(rows, factors.nan_to_num(1, 1)))


def _with_rows(problem: Problem, x: Tensor, rows: Tensor) -> Tensor:
    assert problem.layout.rows is not None
    flat = problem.manifold.flatten(x).index_copy(-1, problem.layout.rows.flatten(), rows.flatten(-2))
    return problem.manifold.unflatten(flat)


def _move_loosest_row(problem: Problem, x: Tensor, extent: Tensor) -> Tensor:
    """Take a row that the objective holds weakly to the best of several sites (compare Wales and Doye 1997)."""
    objective, random, units = problem.objective, problem.random, _row_units(problem)
    rows, extent = _rows(problem, x), extent.unsqueeze(-1)
    count, width = rows.shape[2:]
    # At a minimum, the slopes after a small shake show how stiffly each row is held.
    shaken = _with_rows(problem, x, rows + NUDGE * extent * units * random.normal(*rows.shape))
    slopes = objective(shaken.flatten(0, 1), gradient=True).slopes
    assert slopes is not None and problem.layout.rows is not None
    axes = problem.layout.axes[torch.searchsorted(problem.layout.entries, problem.layout.rows)]
    by_stiffness = objective.by_problem(slopes)[..., axes].norm(dim=-1).argsort()
    rank = (count * random.uniform(*x.shape[:2], 1) ** LOOSEST_BIAS).long().clamp_max(count - 1)
    chosen = by_stiffness.gather(-1, rank) == torch.arange(count, device=x.device)

    offsets = SITE_SPREAD * extent.unsqueeze(-1) * units.unsqueeze(2) * random.normal(*x.shape[:2], SITES, 1, width)
    sites = rows.median(2, keepdim=True)[0].unsqueeze(2) + offsets
    trials = torch.where(chosen[:, :, None, :, None], sites, rows.unsqueeze(2)).flatten(1, 2)
    trials = _with_rows(problem, x.repeat_interleave(SITES, 1), trials).flatten(0, 1)
    best = objective(trials).values.view(-1, SITES).argmin(-1)
    return pick(trials.unflatten(0, (-1, SITES)), best).view(x.shape)

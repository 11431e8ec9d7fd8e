"""Where the descents of basin hopping start: near a known minimum, or afresh."""

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem

REACH_RANGE = 4  # the ratio of a round's longest shakes to its shortest
THROWS = {True: 0.5, False: 0.3}  # the share of hops that throw one factor anywhere, or failing factors one coordinate
TURN_SHARE, TURN = 0.5, 0.7  # of the shakes that move only the curved factors, and by about how many radians
HALVINGS = 6  # of a hop that would leave the region
# Clusters
TIGHTEST = 30  # a start is drawn up to so many times tighter than the reference law, or than the best cluster
LOOSENESS = 2  # and otherwise within this factor of that cluster's own spread
SITES, HOLLOWS = (
    8,
    8,
)  # random places and hollows that are tried for a row that is moved: a fraction of a descent's cost
SOUNDINGS, SETTLING = 96, 8  # points that look for hollows, and their steps
NEIGHBOURLY = 1.25  # spacings, within which a row counts as a neighbour
SHAKES = 4  # that measure how stiffly each row is held
SITE_SPREAD = 1.25  # of those sites, in the cluster's own spread, which puts most of them at its surface
NUDGE = 0.01  # of that spread: a step over which slopes grow in proportion
LOOSEST_BIAS = 3  # the row that is moved has the rank n u ** this, from the loosest


def hop(problem: Problem, x: Tensor, reach: Tensor, extent: Tensor) -> tuple[Tensor, Tensor]:
    """From ``(problems, k, *shape)``: shake every coordinate by ``reach``, or throw one factor across the ``extent``.

    Both lengths are ``(problems, 1, 1)``. Also returns which hops were of that reach.
    """
    manifold, layout, inside = problem.manifold, problem.layout, problem.objective.target.inside
    size, factor, kind = problem.random.uniform(3, *x.shape[:2], 1)
    thrown = kind < THROWS[layout.repeated]
    lengths = torch.where(thrown, 2 * extent * layout.factor_mask(factor[..., 0]), reach * REACH_RANGE ** (size - 0.5))
    shaken = ~thrown
    if (
        0 < len(layout.axes) < manifold.noise_size
    ):  # turning rigid bodies in place changes their bonds, and not the shape
        turned = shaken & (factor < TURN_SHARE)
        angles = (TURN * REACH_RANGE ** (size - 0.5)).repeat(1, 1, manifold.noise_size).index_fill(-1, layout.axes, 0)
        lengths, shaken = torch.where(turned, angles, lengths), shaken & ~turned
    steps = problem.objective.scaled(lengths * problem.random.normal(*x.shape[:2], manifold.noise_size))
    result = x
    for halvings in range(0 if problem.region is None else HALVINGS, -1, -1):
        y = manifold.walk(x, steps / 2**halvings)[0]  # a retraction would fall short on a long hop
        result = torch.where(manifold.per_point(inside(y)), y, result)
    if is_cluster(problem):
        moves_row = thrown[0, :, 0] & (lengths[0][:, layout.axes] > 0).any(-1)
        if moves_row.any():
            result[:, moves_row] = _move_loosest_row(problem, x[:, moves_row], extent)
    return result, shaken[..., 0]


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
    copies = rows.repeat_interleave(SHAKES, 1)
    copies = copies + NUDGE * extent * units * random.normal(*copies.shape)
    slopes = objective(_with_rows(problem, x.repeat_interleave(SHAKES, 1), copies).flatten(0, 1), gradient=True).slopes
    assert slopes is not None and problem.layout.rows is not None
    axes = problem.layout.axes[torch.searchsorted(problem.layout.entries, problem.layout.rows)]
    by_stiffness = slopes.view(*x.shape[:2], SHAKES, -1)[..., axes].norm(dim=(2, 4)).argsort()
    rank = (count * random.uniform(*x.shape[:2], 1) ** LOOSEST_BIAS).long().clamp_max(count - 1)
    chosen = by_stiffness.gather(-1, rank) == torch.arange(count, device=x.device)

    offsets = SITE_SPREAD * extent * random.normal(*x.shape[:2], SITES + SOUNDINGS, width)
    anywhere, soundings = ((rows / units).median(2, keepdim=True)[0] + offsets).split([SITES, SOUNDINGS], 2)
    sites = torch.cat([anywhere, _hollows(rows / units, soundings)], 2).unsqueeze(3) * units.unsqueeze(2)
    trials = torch.where(chosen[:, :, None, :, None], sites, rows.unsqueeze(2)).flatten(1, 2)
    trials = _with_rows(problem, x.repeat_interleave(SITES + HOLLOWS, 1), trials).flatten(0, 1)
    best = objective(trials).values.view(-1, SITES + HOLLOWS).argmin(-1)
    return pick(trials.unflatten(0, (-1, SITES + HOLLOWS)), best).view(x.shape)


def _hollows(rows: Tensor, sites: Tensor) -> Tensor:
    """Move the sites to the rows' own spacing from their nearest rows, and keep those with the most neighbours.

    That finds a vacancy, which is too small to be hit at random, and calls no objective.
    """
    spacing = torch.cdist(rows, rows).kthvalue(2)[0].median(-1)[0][..., None, None]
    touching = min(rows.shape[-1], rows.shape[-2])
    for _ in range(SETTLING):
        distances = torch.cdist(sites, rows)
        near = (distances <= distances.kthvalue(touching, keepdim=True)[0]) | (distances < spacing)
        pushes = near * (spacing / distances - 1) / near.sum(-1, keepdim=True).sqrt()
        sites = sites + (pushes.sum(-1, keepdim=True) * sites - pushes @ rows).nan_to_num(0, 0, 0)
    distances = torch.cdist(sites, rows) / spacing
    scores = (distances < NEIGHBOURLY).sum(-1) * (distances.amin(-1) * NEIGHBOURLY > 1)
    return sites.take_along_dim(scores.topk(HOLLOWS).indices.unsqueeze(-1), 2)

"""Starts from which a descent is likely to find a narrow mode."""

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.manifolds import Manifold, linalg
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc import take
from torchgeowalk.smc.rejection import exact_draws
from torchgeowalk.target import State, Target

SCREENED_RATIO, OTHERS = 8, 7 / 3  # draws for each kept, below which all are kept; and seeds of lower rank for each
CHUNK = 4096  # points in one call, as wide as a large population
FINEST = 64  # points that are given up together if the function raises at one
FAINT_SLOPE, FAINT_STEP, FAINT_STEPS = 1e-2, 0.06, 16  # a slope that a descent ignores is followed for about a radian


def mode_seeds(context: Context, target: Target, hot: Target, count: int, kept: int) -> Tensor:
    """Of many draws of the reference law, the lowest, and the steepest: a narrow mode shows first in its slopes.

    They are ``(problems, k, *shape)``: ``kept`` of the very steepest, and about three times as many others.
    """
    found = exact_draws(context, hot.but(function=None), count, 4 * count)
    x, manifold = found.points[:, None, : found.least], target.manifold
    if found.least < SCREENED_RATIO * kept:
        return x[:, 0]
    energies, slopes = [], []
    for chunk in x.split(max(1, CHUNK // target.problems), 2):
        state = smc.evaluate(context, target.but(finest=FINEST), chunk, gradient=True)
        energies.append(state.energy)
        slopes.append(_steepness(manifold, state))
    ranks = kept * (found.least / kept / 4) ** torch.linspace(0, 1, round(OTHERS * kept), device=x.device)
    by_slope = torch.cat(slopes, -1).argsort(descending=True)
    leaders = _cluster_leaders(manifold, take(x, by_slope[..., : SCREENED_RATIO * 2 * kept]), kept)
    steep = torch.cat([leaders, take(x, by_slope[..., ranks.long()])], 2)
    ranks = torch.cat([torch.arange(kept, device=x.device), ranks.long()])
    lowest = take(x, torch.cat(energies, -1).argsort()[..., ranks[::3]])
    return torch.cat([_off_the_flat(context, target, steep), lowest], 2)[:, 0]


def far_apart(manifold: Manifold, x: Tensor, count: int) -> Tensor:
    """At most ``count`` of the points ``(n, *shape)``, each the furthest from those before: no cluster is lost."""
    if len(x) <= count:
        return x
    features = manifold.features(x)
    chosen = [torch.zeros(1, dtype=torch.long, device=x.device)]
    distances = torch.full_like(features[:, 0], torch.inf)
    while len(chosen) < count:
        distances = distances.minimum((features - features[chosen[-1]]).norm(dim=-1))
        chosen.append(distances.argmax()[None])
    return x[torch.cat(chosen)]


def _cluster_leaders(manifold: Manifold, x: Tensor, count: int) -> Tensor:
    """Of points in order of merit, those furthest from any better one (Preuss 2010), so that no basin takes all."""
    features = manifold.features(x[:, 0])
    distances = torch.cdist(features, features)
    better = torch.ones_like(distances[0], dtype=torch.bool).tril(-1)
    return take(x, torch.where(better, distances, torch.inf).amin(-1).topk(count).indices[:, None])


def _steepness(manifold: Manifold, state: State) -> Tensor:
    """The force's largest entry, which does not underflow as its square would."""
    assert state.force is not None
    return manifold.flatten(state.force).abs().amax(-1)


def _off_the_flat(context: Context, target: Target, x: Tensor) -> Tensor:
    """Follow slopes that are too faint to change the value, as far from a spike on a background. A descent cannot."""
    manifold = target.manifold
    for _ in range(FAINT_STEPS):
        state = smc.evaluate(context, target, x, gradient=True)
        steepness = _steepness(manifold, state)
        faint = (steepness > 0) & (steepness < FAINT_SLOPE)
        if not faint.any():
            break
        assert state.force is not None
        c = manifold.components(
            x, state.force / manifold.per_point(steepness.clamp_min(torch.finfo(steepness.dtype).tiny))
        )
        y = manifold.retract(x, c * (-FAINT_STEP / linalg.norm(c)))
        x = torch.where(manifold.per_point(faint & target.inside(y)), y, x)
    return x

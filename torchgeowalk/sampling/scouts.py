"""Starts from which a descent is likely to find a narrow mode."""

import torch
from torch import Tensor

from torchgeowalk.engine import Engine, take
from torchgeowalk.engine.draws import exact_draws
from torchgeowalk.manifolds import Manifold, linalg
from torchgeowalk.target import State, Target


def scouts(engine: Engine, target: Target, hot: Target, count: int, kept: int) -> Tensor:
    """Of many draws of the reference law, the lowest, and the steepest: a narrow mode shows first in its slopes.

    They are ``(problems, k, *shape)``: the ``kept`` steepest, and about three times as many others.
    """
    found = exact_draws(engine, hot.but(function=None), count, 4 * count)
    x, manifold = found.points[:, None, : found.least], target.manifold
    if found.least < 8 * kept:
        return x[:, 0]
    energies, slopes = [], []
    for chunk in x.split(max(1, 4096 // target.problems), 2):
        state = engine.evaluate(target, chunk, gradient=True)
        energies.append(state.energy)
        slopes.append(_steepness(manifold, state))
    ranks = kept * (found.least / kept / 4) ** torch.linspace(0, 1, 7 * kept // 3, device=x.device)
    ranks = torch.cat([torch.arange(kept, device=x.device), ranks.long()])
    steepest = take(x, torch.cat(slopes, -1).argsort(descending=True)[..., ranks])
    lowest = take(x, torch.cat(energies, -1).argsort()[..., ranks[::3]])
    return torch.cat([_off_the_flat(engine, target, steepest), lowest], 2)[:, 0]


def _steepness(manifold: Manifold, state: State) -> Tensor:
    """The force's largest entry, which does not underflow as its square would."""
    assert state.force is not None
    return manifold.flatten(state.force).abs().amax(-1)


def _off_the_flat(engine: Engine, target: Target, x: Tensor) -> Tensor:
    """Follow slopes that are too faint to change the value, as far from a spike on a background. A descent cannot."""
    manifold = target.manifold
    for _ in range(16):
        state = engine.evaluate(target, x, gradient=True)
        steepness = _steepness(manifold, state)
        faint = (steepness > 0) & (steepness < 1e-2)
        if not faint.any():
            break
        assert state.force is not None
        c = manifold.components(x, state.force / manifold.per_point(steepness.clamp_min(1e-37)))
        y = manifold.retract(x, c * (-0.06 / linalg.norm(c)))
        x = torch.where(manifold.per_point(faint & target.inside(y)), y, x)
    return x

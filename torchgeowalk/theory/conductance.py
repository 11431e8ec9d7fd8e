"""``gw.theory.local_conductance``."""

from typing import Any

import torch

from torchgeowalk import checks, smc
from torchgeowalk.calls import open_call
from torchgeowalk.functions import Function
from torchgeowalk.kernels import GeodesicWalk
from torchgeowalk.options import Options
from torchgeowalk.sampling import Estimate
from torchgeowalk.smc.moves import checked

CHUNK = 2**20  # coordinates that step at once, which bounds the memory


def local_conductance(
    space: Any,
    points: Any,
    step: float,
    log_prob: Function | None = None,
    *,
    trials: int = 1000,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Estimate:
    """The chance that one step of ``GeodesicWalk(step)`` moves, at each of the points ``(..., *shape)``.

    This is ``ℓ(x)`` of the paper's Definition 25, from ``trials`` independent steps at each point. Theorem 53 needs
    its least value over the region, which lies on the boundary: include the corners. The points are checked as
    ``gw.sample`` checks its ``init``.

    Args:
        space: A manifold or a region.
        points: ``(..., *shape)``, inside the region.
        step: The walk's step.
        log_prob: Maps points ``(n, *shape)`` to ``(n,)``. By default the law is uniform.
        trials: Steps to try from each point.
        seed, dtype, device: As in ``gw.sample``.

    Returns:
        The chances ``(...)``, with their standard errors.

    >>> from torchgeowalk import Polytope, Sphere
    >>> corner = local_conductance(Polytope(Sphere(3), -torch.eye(3)), [0, 0, 1], step=0.01, seed=0)
    >>> bool(abs(corner.value - 1 / 4) < 4 * corner.stderr)
    True
    """
    kernel, trials = GeodesicWalk(checks.positive("step", step)), checks.count("trials", trials, 2)
    given = checks.tensor("points", points)
    options = Options(seed=seed, init=points, dtype=dtype, device=device)
    with open_call("local_conductance", space, log_prob, options, {}) as call:
        context, manifold = call.driver, call.target.manifold
        if manifold.cannot_sample:
            raise ValueError(f"{manifold} has no geodesic walk: {manifold.cannot_sample}.")
        assert call.init is not None
        x = call.init.unsqueeze(2)
        chunk = max(1, CHUNK // x.numel())
        moves = torch.zeros(x.shape[1], dtype=torch.int64, device=x.device)
        for first in range(0, trials, chunk):
            copies = x.expand(-1, -1, min(chunk, trials - first), *manifold.shape).contiguous()
            population = smc.populate(context, call.target, kernel, copies)
            accepted = smc.move(context, population, 1, compile=False).acceptance
            checked(population.target, population.state)
            moves += accepted[0].count_nonzero(-1)
    counts = moves.view(given.shape[: given.ndim - manifold.ndim]).to(context.random.dtype)
    # Laplace's rule keeps the error above 0 where every trial moved, or none did.
    chance = (counts + 1) / (trials + 2)
    stderr = (chance * (1 - chance) / trials).sqrt()
    return Estimate(
        value=counts / trials, stderr=stderr, islands=trials, converged=True, evaluations=context.evaluations
    )

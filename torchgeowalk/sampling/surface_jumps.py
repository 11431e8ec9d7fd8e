"""Jumps for walkers on a ``LevelSet`` that have not mixed."""

import math
from dataclasses import replace

import torch

from torchgeowalk import smc
from torchgeowalk.kernels.surface_jump import SurfaceJump
from torchgeowalk.manifolds import LevelSet
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc import Population

ANCHORS = 512  # enough to cover a surface of some five dimensions; each costs a distance for each walker
NEIGHBOUR = 4  # a Gaussian reaches to this nearest anchor, so that neighbours overlap
USEFUL_ACCEPTANCE = 0.03  # a jump that is accepted less often does not repay its projections
FITS, JUMPS = 3, 4  # anchors follow the walkers as those move to the pieces' true weights; and jumps after each fit
KEPT_SHARE = 4  # one anchor in so many stays where the islands began, so that no piece is forgotten


def add_surface_jumps(context: Context, population: Population) -> None:
    """Islands start in every piece that was found, so their walkers serve as anchors."""
    surface = population.target.manifold
    if not isinstance(surface, LevelSet) or population.target.batch:
        return
    stride = math.ceil(population.walkers / ANCHORS)
    first = population.state.point.flatten(0, 2)[::stride]
    kept = (torch.arange(len(first), device=first.device) % KEPT_SHARE == 0).unsqueeze(-1)
    for _ in range(FITS):
        anchors = torch.where(kept, first, population.state.point.flatten(0, 2)[::stride])
        gaps = torch.cdist(anchors, anchors, compute_mode="donot_use_mm_for_euclid_dist")
        reach = torch.where(gaps > 0, gaps, math.inf).kthvalue(NEIGHBOUR).values
        jumping = replace(population, kernel=SurfaceJump(anchors, reach / math.sqrt(surface.dim)), global_moves=())
        if not smc.move(context, jumping, JUMPS, compile=False).acceptance.mean() > USEFUL_ACCEPTANCE:
            return
        population.state = jumping.state
    population.global_moves += (jumping.kernel,)
    smc.move(context, population, JUMPS, tune=True)  # a walker that is its own anchor is slightly biased

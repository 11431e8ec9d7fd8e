"""Free motion between a polytope's walls. It is reversible and preserves volume, so it may replace the drift of HMC."""

import math
from typing import TypedDict

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Jit
from torchgeowalk.numerics import TINY
from torchgeowalk.target import Preconditioned, Target

#: Bounces in one compiled call.
_GROUP = 4
MOST_GROUPS = 8  # in a step; a longer path fails, which shortens the step
MOST_ENTRIES = 2**26  # in the table of rebounds


class Table(TypedDict):
    """A billiard table ``A q <= b``, with the effect of a bounce off each wall on the velocity and on A times it."""

    normals: Tensor
    offsets: Tensor
    pushes: Tensor
    rebounds: Tensor
    bounces: int


def billiard_table(target: Target, q: Tensor, step: Tensor, num_steps: int) -> Table | None:
    """With room for the bounces that walkers like ``q`` make in a step."""
    motion = target.motion
    walls = target.region.walls() if target.region is not None and isinstance(motion, Preconditioned) else None
    if walls is None or not isinstance(motion, Preconditioned) or target.problems * len(walls[0]) ** 2 > MOST_ENTRIES:
        return None
    normals, offsets = walls
    pushes = motion.sharp(normals.expand(target.problems, 1, -1, -1)).squeeze(1)
    lengths = (pushes * normals).sum(-1, keepdim=True).clamp_min(TINY)
    pushes = (2 * pushes / lengths).flatten(0, 1)
    # Rice's formula for the rate of crossings, with the density at the walls from the median gap to the nearest.
    gaps = ((offsets - q.flatten(1, 2) @ normals.mT) * lengths.mT.rsqrt()).amin(-1)
    rate = math.log(2) / math.sqrt(2 * math.pi) / gaps.median().nan_to_num(0).clamp_min(TINY)
    mean = min(float(step.median() * rate), _GROUP * MOST_GROUPS)
    most = 1 + mean + math.sqrt(2 * math.log(2 * num_steps) * mean)
    bounces = _GROUP * min(math.ceil(most / _GROUP), MOST_GROUPS)
    return Table(normals=normals, offsets=offsets, pushes=pushes, rebounds=pushes @ normals.mT, bounces=bounces)


def _first_wall(paces: Tensor) -> tuple[Tensor, Tensor]:
    if not (torch.compiler.is_compiling() and paces.is_cpu):
        return paces.max(-1, keepdim=True)
    pace = paces.amax(-1, keepdim=True)  # the compiler vectorises this, but not argmax
    walls = torch.arange(paces.shape[-1], dtype=paces.dtype, device=paces.device)
    return pace, ((paces == pace) * walls).amax(-1, keepdim=True).long()


def _bounces(pushes: Tensor, rebounds: Tensor, *trajectory: Tensor) -> tuple[Tensor, ...]:
    """Several times, move to the next wall and reflect, or for the time that is left."""
    q, v, gaps, rates, left = trajectory
    first = gaps.shape[-1] * torch.arange(len(gaps), device=gaps.device).view(-1, 1, 1, 1)
    for _ in range(_GROUP):
        pace, wall = _first_wall(rates / gaps.clamp_min(TINY))
        hit, row = pace * left > 1, (first + wall).flatten()
        time, blow = torch.where(hit, 1 / pace, left), rates.gather(-1, wall) * hit
        q, gaps, left = torch.addcmul(q, v, time), torch.addcmul(gaps, rates, time, value=-1), left - time
        v = torch.addcmul(v, pushes.index_select(0, row).view(v.shape), blow, value=-1)
        rates = torch.addcmul(rates, rebounds.index_select(0, row).view(rates.shape), blow, value=-1)
    return q, v, gaps, rates, left


def billiard(table: Table, q: Tensor, v: Tensor, time: Tensor, jit: Jit) -> tuple[Tensor, Tensor, Tensor]:
    """Exact reflections. A path with too many fails, and so would its reverse: the last result is 0 or ``-inf``."""
    gaps = torch.nn.functional.linear(q, -table["normals"], table["offsets"])
    rates = v @ table["normals"].mT
    left = time.unsqueeze(-1)
    for _ in range(table["bounces"] // _GROUP):
        q, v, gaps, rates, left = jit(_bounces)(table["pushes"], table["rebounds"], q, v, gaps, rates, left)
    return q, v, (left.squeeze(-1) == 0).to(q.dtype).log()

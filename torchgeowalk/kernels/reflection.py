"""Free motion inside a region. Both maps are reversible and preserve volume, so they may replace the drift of HMC."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchgeowalk.functions import value_and_gradient
from torchgeowalk.kernels.base import Jit
from torchgeowalk.target import Shaped, Target, spread_over

#: Bounces in one compiled call.
_GROUP = 4


class Table(NamedTuple):
    """A billiard table ``A q <= b``, with the effect of a bounce off each wall on (velocity, A velocity)."""

    normals: Tensor
    offsets: Tensor
    rebounds: Tensor
    bounces: int


def billiard_table(target: Target, step: Tensor) -> Table | None:
    motion = target.motion
    walls = target.region.walls() if target.region is not None and isinstance(motion, Shaped) else None
    if walls is None or not isinstance(motion, Shaped) or target.problems * len(walls[0]) ** 2 > 2**26:
        return None
    normals, offsets = walls
    pushes = motion.sharp(normals.expand(target.problems, 1, -1, -1)).squeeze(1)
    lengths = (pushes * normals).sum(-1, keepdim=True).clamp_min(1e-30)
    rebounds = 2 * torch.cat([pushes, pushes @ normals.mT], -1) / lengths
    # In units of the region's spread, a path meets some 0.4 walls for each dimension. Leave room for the longest.
    most = 2.5 + 0.75 * min(normals.shape) * float(step.median())
    return Table(normals, offsets, rebounds.flatten(0, 1), _GROUP * min(math.ceil(most / _GROUP), 8))


def bounce(table: Table, position: Tensor, velocity: Tensor, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Move to the next wall and reflect, or for the time that is left. ``position`` is ``(q, A q - b)``."""
    m, n = table.normals.shape
    rates = velocity[..., n:]
    pace, wall = (rates / position[..., n:].clamp_max(-1e-30)).min(-1, keepdim=True)
    time = torch.where(pace < 0, -1 / pace, math.inf)
    hit = time < left
    time = torch.minimum(time, left)
    first = m * torch.arange(len(position), device=position.device).view(-1, 1, 1, 1)
    rebound = table.rebounds.index_select(0, (first + wall).flatten()).view(velocity.shape)
    reflected = torch.addcmul(velocity, rebound, rates.gather(-1, wall) * hit, value=-1)
    return torch.addcmul(position, velocity, time), reflected, left - time


def _bounces(table: Table, *flight: Tensor) -> tuple[Tensor, ...]:
    for _ in range(_GROUP):
        flight = bounce(table, *flight)
    return flight


def billiard(table: Table, q: Tensor, v: Tensor, time: Tensor, jit: Jit) -> tuple[Tensor, Tensor, Tensor]:
    """Exact reflections. A path with too many fails, and so would its reverse: the last result is 0 or ``-inf``."""
    position = torch.cat([q, q @ table.normals.mT - table.offsets], -1)
    velocity, left = torch.cat([v, v @ table.normals.mT], -1), time.unsqueeze(-1)
    for _ in range(table.bounces // _GROUP):
        position, velocity, left = jit(_bounces)(table, position, velocity, left)
    n = q.shape[-1]
    return position[..., :n].contiguous(), velocity[..., :n], (left.squeeze(-1) == 0).to(q.dtype).log()


def glance(target: Target, q: Tensor, v: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor | float, Tensor]:
    """Skilling's (2012) reflection: from a step's end outside, reflect off the level set there and step again.

    If that ends outside too, or there are no normals, the walker turns back. The last result is what tuning counts
    against the step: 1 for that, and a little for a reflection, since even a vast overshoot reflects back inside.
    """
    motion, region = target.motion, target.region
    assert region is not None
    y, w, log_jacobian = motion.flow(q, v, time)
    inside = direct = target.inside(motion.lower(y)[0])
    if region.has_levels:
        slope = value_and_gradient(lambda p: region.levels(motion.lower(p)[0]).amax(-1), y)[1]
        normal = motion.force(y, slope)
        push = motion.sharp(normal)
        amount = (2 * motion.pair(y, normal, w) / motion.pair(y, normal, push)).nan_to_num(0, 0, 0)
        beyond, onward, more = motion.flow(y, w - spread_over(amount, w) * push.nan_to_num(0, 0, 0), time)
        y, w = torch.where(spread_over(inside, y), y, beyond), torch.where(spread_over(inside, w), w, onward)
        if isinstance(more, Tensor):
            log_jacobian = log_jacobian + torch.where(inside, 0, more)
        inside = inside | target.inside(motion.lower(beyond)[0])
    if isinstance(log_jacobian, Tensor):
        log_jacobian = torch.where(inside, log_jacobian, 0)
    return (
        torch.where(spread_over(inside, y), y, q),
        torch.where(spread_over(inside, w), w, -v),
        log_jacobian,
        torch.where(inside, 0.15 * ~direct, 1),
    )

"""Free motion between a polytope's walls. It is reversible and preserves volume, so it may replace the drift of HMC.

A path is followed in the walls' own terms: the gap to each, and the rate at which that closes. With the walls' products
cached, a bounce then costs as many operations as there are walls (Chalkis and others 2021, "Geometric algorithms for
sampling the flux space of metabolic networks").
"""

import math
from typing import TypedDict

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Jit, eager
from torchgeowalk.numerics import TINY
from torchgeowalk.target import Preconditioned, Target

GROUP = 4  # bounces in one compiled call
BOUNCES, BOUNCES_PER_DIM = 32, 4  # the most in a step; a longer path fails, which shortens the step
SPARE = 2.0  # times the mean count of bounces is allowed for, as that differs between places and speeds
MOST_ENTRIES = 2**27  # in the table of rebounds
REACH = 6.0  # deviations: a wall that no walker is so near to is left to the Metropolis filter
# The share of paths still moving at which the rest are set aside: eagerly, and when that means leaving compiled code.
STILL_MOVING, STRAGGLERS = 0.6, 0.15


class Table(TypedDict):
    """A billiard table ``A q <= b``, with the effect of a bounce off each wall on the velocity and on A times it."""

    normals: Tensor
    offsets: Tensor
    pushes: Tensor
    #: In single precision, which halves the traffic. Gaps are in deviations, and the path's end is checked in full.
    rebounds: Tensor
    #: The most in a step, and about how many a path makes.
    bounces: int
    usual: int


def has_walls(target: Target) -> bool:
    return target.region is not None and isinstance(target.motion, Preconditioned) and bool(target.region.walls())


def billiard_table(target: Target, q: Tensor, step: Tensor, num_steps: int) -> Table | None:
    """With the walls that walkers like ``q`` meet, and room for the bounces that they make in a step."""
    motion = target.motion
    walls = None if target.region is None else target.region.walls()
    assert walls is not None and isinstance(motion, Preconditioned)
    normals, offsets = walls
    pushes = motion.sharp(normals.expand(target.problems, 1, -1, -1)).squeeze(1)
    deviations = (pushes * normals).sum(-1).clamp_min(torch.finfo(q.dtype).tiny).sqrt()
    gaps = (offsets - q.flatten(1, 2) @ normals.mT) / deviations.unsqueeze(1)
    near = _nearest(gaps.amin((0, 1)))
    if target.problems * len(near) ** 2 > MOST_ENTRIES:
        return None
    units = torch.where(normals.any(-1), deviations.amax(0), 1)[near]
    normals, offsets = normals[near] / units.unsqueeze(-1), offsets[near] / units
    deviations = deviations[:, near, None]
    pushes = (2 * pushes[:, near] / deviations * (units.unsqueeze(-1) / deviations)).flatten(0, 1)
    # Rice's formula for the rate of crossings, with the density at the walls from the median gap to the nearest.
    rate = math.log(2) / math.sqrt(2 * math.pi) / gaps.amin(-1).median().nan_to_num(0).clamp_min(TINY)
    limit = BOUNCES + BOUNCES_PER_DIM * q.shape[-1]
    mean = min(float(step.median() * rate), limit)
    # A CPU can ask when all paths have ended. A card makes every bounce that is allowed for.
    most = limit if q.is_cpu else min(1 + SPARE * mean + math.sqrt(2 * math.log(2 * num_steps) * mean), limit)
    bounces, usual = GROUP * math.ceil(most / GROUP), GROUP + math.ceil(mean)
    rebounds = (pushes @ normals.mT).float()
    return Table(normals=normals, offsets=offsets, pushes=pushes, rebounds=rebounds, bounces=bounces, usual=usual)


def _nearest(gaps: Tensor) -> Tensor:
    """The indices of the walls within reach, and of enough more that few sizes of table ever need compiling."""
    count = max(1, int((~(gaps > REACH)).sum()))
    lot = 2 ** max(4, count.bit_length() - 3)
    return gaps.nan_to_num(0).argsort(stable=True)[: lot * math.ceil(count / lot)]


def _first_wall(paces: Tensor) -> Tensor:
    """``argmax``, which on a CPU neither torch nor its compiler vectorises."""
    if not paces.is_cpu:
        return paces.argmax(-1, keepdim=True)
    if not torch.compiler.is_compiling():
        return torch.from_numpy(paces.numpy().argmax(-1, keepdims=True))
    walls = torch.arange(paces.shape[-1], dtype=paces.dtype, device=paces.device)
    return torch.where(paces == paces.amax(-1, keepdim=True), walls, 0).amax(-1, keepdim=True).long()


def _bounces(rebounds: Tensor, first: Tensor, gaps: Tensor, rates: Tensor, left: Tensor) -> tuple[Tensor, ...]:
    """Several times, move to the next wall and reflect, or for the time that is left. Each path has a row.

    ``first`` is where its problem's rebounds begin. Also returns each bounce's wall, its blow, and that times the
    time then left.
    """
    record = []
    for _ in range(GROUP):
        paces = rates / gaps
        wall = _first_wall(paces)
        time = torch.minimum(paces.gather(1, wall).clamp_min_(TINY).reciprocal_(), left)
        left = left - time
        blow = rates.gather(1, wall).mul_(left.sign())
        gaps = torch.addcmul(gaps, rates, time, value=-1, out=paces).scatter_(1, wall, TINY)
        changes = rebounds.index_select(0, (first + wall)[:, 0])
        rates = torch.addcmul(rates, changes, blow, value=-1, out=changes)
        record.append((wall, blow, blow * left))
    return gaps, rates, left, *(torch.cat(column, 1) for column in zip(*record, strict=True))


@torch.no_grad()
def billiard(table: Table, q: Tensor, v: Tensor, time: Tensor, jit: Jit) -> tuple[Tensor, Tensor, Tensor]:
    """Exact reflections. A path with too many fails, and so would its reverse: the last result is 0 or ``-inf``."""
    normals, rebounds, count, walls = table["normals"], table["rebounds"], time.numel(), len(table["offsets"])
    gaps = torch.nn.functional.linear(q, -normals, table["offsets"]).view(count, walls).to(rebounds).clamp_min(TINY)
    rates, left = (v @ normals.mT).view(count, walls).to(rebounds), time.reshape(count, 1).to(rebounds)
    paths = torch.arange(count, device=q.device).unsqueeze(1)
    first = walls * (paths // (count // len(q)))
    # Each wall's blows on each path, and those times the time that followed, give the changes in v and in q.
    blows, shifts = gaps.new_zeros(2, count * walls)
    may_ask = q.is_cpu and not torch.compiler.is_compiling()
    for _ in range(table["bounces"] // GROUP):
        gaps, rates, left, wall, blow, shift = jit(_bounces)(rebounds, first, gaps, rates, left)
        entries = wall.add(paths, alpha=walls).flatten()
        blows.index_add_(0, entries, blow.flatten())
        shifts.index_add_(0, entries, shift.flatten())
        if may_ask and int(left.count_nonzero()) < (STILL_MOVING if jit is eager else STRAGGLERS) * len(left):
            moving, jit = left.nonzero()[:, 0], eager
            gaps, rates, left, paths, first = (
                rows.index_select(0, moving) for rows in (gaps, rates, left, paths, first)
            )
            if not len(moving):
                break
    pushes = table["pushes"].view(len(q), walls, -1)
    turn, shift = ((total.view(len(q), -1, walls).to(q) @ pushes).view(q.shape) for total in (blows, shifts))
    log_finished = q.new_zeros(count).index_copy(0, paths[:, 0], (left[:, 0] == 0).to(q).log())
    return q + time.unsqueeze(-1) * v - shift, v - turn, log_finished.view(time.shape)

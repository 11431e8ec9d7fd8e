"""Each flat coordinate's own unit: the length over which the objective changes as much as along the others.

Rounding lets the stiffest coordinate hide all others from a gradient or a population. Moving one at a time does not.
"""

import math

import torch
from torch import Tensor

from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import POLISH_STEP

UNEVEN = 100  # the ratio of units up to which solvers learn the difference by themselves, even in float32
VISIBLE_ROUNDINGS = 1e3  # a change of so many roundings of the value is measured to three digits
MATCH = 10  # a step has the right length if its change is within this factor of the goal
LONGEST_JUMP, MOST_JUMPS = 1e3, 8  # of a step's length between trials: together, 24 orders of magnitude


def units_of_region(problem: Problem, sample: Tensor) -> Tensor | None:
    """From points ``(problems, n, *shape)`` that fill a region, if it is far wider along some axes than others."""
    if not len(problem.layout.axes):
        return None
    deviations = problem.layout.translated(sample).double().std(1)
    uneven = (deviations.amax(-1) > UNEVEN * deviations.amin(-1)) & (deviations > 0).all()
    return (deviations / problem.extent).to(problem.random.dtype) if uneven.any() else None


def units_at_best(problem: Problem) -> Tensor | None:
    """From steps along each axis at the best point, if the result is far from the present units."""
    objective, dtype = problem.objective, problem.random.dtype
    x, value = objective.point, objective.best[:, None]
    lengths = torch.full_like(problem.units, POLISH_STEP * problem.extent, dtype=torch.float64)
    # A step that rounding would swallow gives way to the usual one of a finite difference.
    sizes, eps = (problem.layout.translated(x) / problem.units).abs(), torch.finfo(dtype).eps
    factors = torch.where(lengths > eps * sizes, 1, math.sqrt(eps) * sizes / lengths)
    changes = _changes(problem, x, value, lengths * factors, torch.arange(lengths.shape[1], device=x.device))
    typical = changes.nan_to_num(posinf=math.nan).nanmedian(-1, keepdim=True)[0].nan_to_num(0)
    goal = torch.maximum(typical, VISIBLE_ROUNDINGS * eps * value.abs())
    for _ in range(MOST_JUMPS):
        wrong = ((changes > MATCH * goal) | (changes < goal / MATCH)) & (goal > 0)
        if not wrong.any():
            break
        jumps = (goal / changes).sqrt().clamp(1 / LONGEST_JUMP, LONGEST_JUMP)  # exact in a quadratic well
        factors = torch.where(wrong, factors * jumps, factors)
        which = wrong.any(0).nonzero()[:, 0]
        changes[:, which] = _changes(problem, x, value, lengths * factors, which)
    else:  # the objective ignores such a coordinate, or jumps along it, so it has no unit
        factors = factors.masked_fill((changes > MATCH * goal) | (changes < goal / MATCH), 1)
    uneven = factors.amax(-1).clamp_min(1) > UNEVEN * factors.amin(-1).clamp_max(1)
    return (problem.units * torch.where(uneven[:, None], factors, 1)).to(dtype) if uneven.any() else None


def _changes(problem: Problem, x: Tensor, value: Tensor, lengths: Tensor, which: Tensor) -> Tensor:
    """The larger change of value after a step each way along ``which`` axes; infinite if neither end has a value."""
    objective, n, changes = problem.objective, problem.manifold.noise_size, []
    for some in which.split(max(1, min(objective.width, problem.capacity(4 * n)) // 2)):
        steps = lengths.new_zeros(len(x), len(some), n)
        steps[:, torch.arange(len(some), device=x.device), problem.layout.axes[some]] = lengths[:, some]
        steps = torch.cat([steps, -steps], 1).flatten(0, 1).to(problem.random.dtype)
        values = objective.by_problem(objective(x.repeat_interleave(2 * len(some), 0), steps).values)
        both = (values - value).abs().nan_to_num(-1, -1).unflatten(1, (2, -1)).amax(1)
        changes.append(both.masked_fill(both < 0, math.inf))
    return torch.cat(changes, 1)

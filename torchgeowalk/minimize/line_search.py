"""A global search along each axis, for objectives that are nearly sums over their coordinates.

Such a problem has exponentially many minima, which defeat any search in all coordinates at once, yet it falls apart
into easy ones.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, Solver, State

SPLITS, COUPLING = 3, 0.02  # trials of separability, and the share of the change that may be due to coupling
REACH, NARROWING, SWEEPS = (
    3.5,
    4,
    4,
)  # of the first scan, in extents, which spans a box from anywhere; and of later ones
SCAN, WELLS, ZOOMS = 40, 3, 3  # points on a line, the lowest wells among them, and the halvings that refine each


def is_separable(problem: Problem) -> bool:
    """Whether exchanging some coordinates between two points leaves the sum of their values as it was."""
    layout, objective, n = problem.layout, problem.objective, problem.manifold.noise_size
    if len(layout.axes) < max(n, 2):
        return False
    x, y = objective.by_problem(problem.draw(2 * SPLITS)).chunk(2, 1)
    swapped = problem.random.uniform(SPLITS, n).argsort() < n // 2
    a, b = layout.translated(x), layout.translated(y)
    children = [layout.with_translated(x, torch.where(swapped, *pair)) for pair in ((a, b), (b, a))]
    values = objective(torch.cat([x, y, *children], 1).flatten(0, 1)).values.view(-1, 4, SPLITS)
    coupling = (values[:, 0] + values[:, 1] - values[:, 2] - values[:, 3]).abs().sum(-1)
    return bool((coupling < COUPLING * (values.amax(1) - values.amin(1)).sum(-1)).all())


@dataclass(frozen=True)
class LineSearch(Solver):
    """Each step scans every axis, refines the lowest wells on it, and moves along all axes at once."""

    phase = "line search"
    rough = True

    def init(self, problem: Problem, x: Tensor, step: float | Tensor) -> State:
        return {"x": x, "f": problem.objective(x).values, "sweep": 0}

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        x, n, random = state["x"], problem.manifold.noise_size, problem.random
        spacing = 2 * REACH * problem.extent / NARROWING ** state["sweep"] / SCAN
        places = spacing * (torch.arange(SCAN, device=x.device) - SCAN / 2 + random.uniform(len(x), n, 1))
        values = _along_axes(problem, x, places)
        around = torch.nn.functional.pad(values, (1, 1), value=math.inf)
        wells = values.masked_fill((values > around[..., 2:]) | (values > around[..., :-2]), math.inf)
        lowest = wells.argsort()[..., :WELLS]
        places, values = places.gather(-1, lowest), values.gather(-1, lowest)
        for zoom in range(1, ZOOMS + 1):
            sides = torch.cat([places - spacing / 2**zoom, places + spacing / 2**zoom], -1)
            values, index = torch.cat([values, _along_axes(problem, x, sides)], -1).unflatten(-1, (3, -1)).min(-2)
            places = torch.cat([places, sides], -1).unflatten(-1, (3, -1)).gather(-2, index.unsqueeze(-2)).squeeze(-2)
        values, index = values.min(-1, keepdim=True)
        moves = torch.where(values < state["f"][:, None, None], places.gather(-1, index), 0).squeeze(-1)
        # With some coupling, the best single move may beat them all together.
        single = moves * (values == values.amin(1, keepdim=True)).squeeze(-1)
        points, values = problem.objective(x.repeat_interleave(2, 0), torch.stack([moves, single], 1).flatten(0, 1))[:2]
        f, index = values.view(-1, 2).min(-1)
        state = {"x": pick(points.unflatten(0, (-1, 2)), index), "f": f, "sweep": state["sweep"] + 1}
        return state, Progress(state["x"], f, torch.zeros_like(f), torch.full_like(f, state["sweep"] == SWEEPS).bool())


def _along_axes(problem: Problem, x: Tensor, places: Tensor) -> Tensor:
    """The values at the distances ``(islands, n, k)`` along each axis."""
    n, k = places.shape[1:]
    steps = places.unsqueeze(-1) * torch.eye(n, dtype=places.dtype, device=places.device).unsqueeze(1)
    return problem.objective(x.repeat_interleave(n * k, 0), steps.flatten(0, 2)).values.view_as(places)

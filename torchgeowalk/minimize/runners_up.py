"""Islands that could not win were cut short. This finds which of their ends are minima."""

import math

import torch

from torchgeowalk.minimize.barrier import bfgs_for
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import finish

RUNNERS_UP = 8  # in a result
CANDIDATES = 4 * RUNNERS_UP  # many end at the same few minima
STEPS = 20  # of each descent, and 2 more for each dimension
SHARES = (0.02, 0.1, 0.25)  # of the way to the best point, at which the objective is tried


def confirm_runners_up(problem: Problem) -> None:
    """Finish the descents of the best losers, and forget those that were only on their way to the best minimum."""
    archive, objective, manifold = problem.archive, problem.objective, problem.manifold
    losers = archive.losers(CANDIDATES)
    if not losers["values"].numel():
        return
    missing = losers["values"] == math.inf
    if problem.gradient:
        solver = bfgs_for(problem)(archive.tolerance / 4, STEPS + 2 * manifold.dim)
        minima = finish(solver, problem, solver.polish(problem, losers["points"].flatten(0, 1)))
        losers |= {"points": minima.points, "values": minima.values, "slack": minima.slack}
    # From a true minimum, the way towards the best one leads uphill first.
    x, best = losers["points"], objective.point[:, None]
    ways = torch.stack([objective(manifold.projx(x.lerp(best, share)).flatten(0, 1)).values for share in SHARES])
    above = losers["values"] > (archive.best + archive.tolerance)[:, None]
    downhill = (ways.view(-1, *above.shape) < losers["values"]).all(0) & above
    archive.replace_losers(losers | {"values": losers["values"].masked_fill(missing | downhill, math.inf)})

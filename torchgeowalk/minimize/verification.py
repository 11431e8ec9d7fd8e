"""The last checks of a run that is about to end: which losers are minima, and whether the best can be beaten."""

import math

import torch

from torchgeowalk.minimize.cmaes import CMAES
from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.soft_maximum import bfgs_for
from torchgeowalk.minimize.solver import Solver, finish

RUNNERS_UP = 8  # in a result
CANDIDATES = 4 * RUNNERS_UP  # many end at the same few minima
STEPS = 20  # of each descent, and 2 more for each dimension
SHARES = (0.02, 0.1, 0.25)  # of the way to a lower point, at which the objective is tried
CHALLENGE = 0.05  # of the effort so far is spent on redrawing coordinates of the best point


def confirm_runners_up(problem: Problem) -> None:
    """Losers were cut short. Finish the best of them, and forget those that were only on their way down."""
    archive, objective, manifold = problem.archive, problem.objective, problem.manifold
    losers = archive.losers(CANDIDATES)
    if not losers["values"].numel():
        return
    missing = losers["values"] == math.inf
    if problem.gradient:
        solver = bfgs_for(problem)(archive.tolerance / 4, STEPS + 2 * manifold.dim)
        minima = finish(solver, problem, solver.polish(problem, losers["points"].flatten(0, 1)))
        losers |= {"points": minima.points, "values": minima.values, "slack": minima.slack}
    # From a true minimum, the way to a lower point leads uphill first. Try the best, and the nearest lower loser.
    x, values = losers["points"], losers["values"].masked_fill(missing, math.inf)
    lower = values[:, None] < (values - archive.tolerance[:, None])[..., None]
    features, best = manifold.features(x), objective.point[:, None]
    nearest = pick(x, torch.cdist(features, features).masked_fill(~lower, math.inf).argmin(-1))
    downhill = torch.zeros_like(missing)
    for goal in (best, torch.where(manifold.per_point(lower.any(-1)), nearest, best)):
        ways = torch.stack([objective(manifold.projx(x.lerp(goal, share)).flatten(0, 1)).values for share in SHARES])
        downhill |= (ways.view(-1, *values.shape) < values).all(0)
    downhill &= values > (archive.best + archive.tolerance)[:, None]
    archive.replace_losers(losers | {"values": values.masked_fill(downhill, math.inf)})


def challenge_best(problem: Problem, polisher: Solver) -> None:
    """Islands can agree because they share a blind spot. A lower minimum that this finds goes into the archive."""
    objective, manifold, region = problem.objective, problem.manifold, problem.region
    # On a nearly separable objective, they often get all but one factor or coordinate right.
    count = min(objective.width, problem.capacity(4 * manifold.size), math.ceil(CHALLENGE * objective.effort))
    for _ in range(math.ceil(CHALLENGE * objective.effort / count)):
        x = objective.point.repeat_interleave(count, 0)
        mask = problem.layout.factor_mask(problem.random.uniform(len(x)))
        objective(x, problem.extent * mask * problem.random.normal(len(x), manifold.noise_size))
    # Descents can all jam at one kink of a wall, as in a level that is a maximum. CMA-ES gets past that.
    if problem.descends and region is not None and not region.connected:
        finish(solver := CMAES(), problem, solver.polish(problem, objective.point))
    beaten = objective.best < problem.archive.best - problem.archive.tolerance
    if objective.terms is not None:  # whose records are left rough
        beaten |= problem.archive.entries["slack"][:, 0] > problem.archive.tolerance
    if beaten.any():
        problem.archive.add(finish(polisher, problem, polisher.polish(problem, objective.point)).only(beaten))

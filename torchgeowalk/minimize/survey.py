"""What evaluations reveal of an objective: its scale, its gradient, its noise, and how closely its minima agree."""

import math

import torch
from torch import Tensor

from torchgeowalk.minimize.objective import MOST_NUMBERS, pick
from torchgeowalk.minimize.problem import Problem, deviation
from torchgeowalk.runtime.context import Stop
from torchgeowalk.smc.probes import check_function, has_gradient

FEWEST_DRAWS = 8  # for quartiles
MOST_EVALUATIONS = 100_000  # spent on looking for any value, or for any two that differ
CHECK_BUDGET = 100  # evaluations that must remain for the objective to be checked, which takes up to 50
# Two values of one point are the same within so many roundings, and this share of the spread. Rounding may differ
# with the size of the batch.
SAME_ROUNDINGS, SAME_SPREAD = 64, 1e-5
PROFILE_POINTS, PROFILE_LENGTH, MOST_TURNS = 16, 0.5, 4  # on such a share of a chord, and inflections among them
NEIGHBOURS = 5  # of the best point, whose median rise is the tolerance
# They lie eps ** NEAR_POWER / NEAR_DIVISOR away, a little further than a search by values alone can resolve.
NEAR_POWER, NEAR_DIVISOR = 0.32, 8
NEAR_ROUNDINGS = 8  # and far from the origin, at least so many roundings of the point
NEAR_ORIGIN = 0.1  # a point with no larger entry may be in small units
RUNG, RUNGS = 30.0, 14  # the ratio and the number of the lengths at which the origin is tested: down to 1e-20
CLIFF = 0.02  # of the spread: a greater rise, such as a penalty's, says nothing of how close two minima are
TOLERANCE_ROUNDINGS, LEAST_RELATIVE = 8, 1e-8  # the tolerance is never less, in the value's own units


def survey(problem: Problem, init: Tensor | None, gradient: bool | str) -> None:
    """Score the user's starts and some draws, and probe the objective."""
    objective, by_problem = problem.objective, problem.objective.by_problem
    context, given = objective.context, 0 if init is None else init.shape[1]
    first = objective.fallback[:, None] if init is None else init
    try:
        x = torch.cat([first[:, :given], by_problem(problem.draw(max(FEWEST_DRAWS, 4 * problem.draws)))], 1)
    except Stop:  # the time is up, but the run must have an answer
        x = first
    values = by_problem(objective.measure(x.flatten(0, 1)))
    problem.flat = values.amax(-1) == objective.best
    while problem.flat.any() and context.evaluations < MOST_EVALUATIONS * problem.patience:
        count = min(2 * x.shape[1], MOST_NUMBERS // (problem.manifold.size * problem.problems) + 1)
        x, given = torch.cat([objective.point[:, None], by_problem(problem.draw(count))], 1), 0
        values = by_problem(objective(x.flatten(0, 1)).values)
        problem.flat = problem.flat & (values.amax(-1) == objective.best)
        context.report("survey", math.inf, values=values, best=objective.best)
    problem.range = (values.nan_to_num(posinf=-math.inf).amax(-1) - objective.best).nan_to_num(0, 0, 0)
    spread, median = deviation(values).double(), values.median(-1)[0]
    problem.spread = torch.where(spread > 0, spread, problem.range)
    shared = 2 * (values == median[:, None]).sum(-1) > values.shape[1]
    problem.plateau = median.double().masked_fill(~shared, math.inf)
    if problem.flat.all():
        return

    valid = max(1, int((values < math.inf).sum(-1).min()))
    lowest = pick(x, values.argsort()[:, : min(valid, FEWEST_DRAWS)])[:, None]
    if problem.remaining > CHECK_BUDGET:
        check_function(context, objective.target, lowest)
    if gradient is not False and problem.remaining > FEWEST_DRAWS:
        problem.gradient = has_gradient(context, objective.target, lowest[:, :, :2])
        if gradient is True and not problem.gradient:
            raise ValueError('gradient=True, but autograd gives the objective no gradient. Pass gradient="auto".')
    if problem.gradient:  # descents from the user's best two starts are worth having, even if they start higher
        values = values.scatter(1, values[:, :given].argsort()[:, :2], -math.inf)
        problem.given = min(given, 2)
    problem.unused = pick(x, values.argsort()[:, :valid])


def is_noisy(problem: Problem) -> bool:
    """Whether the best value fails to repeat. Rounding may even put a point on a wall outside it, which is no noise."""
    objective = problem.objective
    first = objective.best
    second = objective(objective.point).values
    rounding = SAME_ROUNDINGS * torch.finfo(problem.random.dtype).eps * first.abs() + SAME_SPREAD * problem.spread
    return bool(((second < math.inf) & ((first - second).abs() > rounding)).any())


def is_smooth(problem: Problem) -> bool:
    """Whether the objective has no plateau, and seldom turns, on the way from the best point to another."""
    objective, manifold = problem.objective, problem.manifold
    shares = torch.linspace(
        0, PROFILE_LENGTH, PROFILE_POINTS, dtype=problem.random.dtype, device=objective.point.device
    )
    x = objective.point[:, None].lerp(problem.draw(1)[:, None], manifold.per_point(shares).to(objective.point))
    values = objective.by_problem(objective(manifold.projx(x).flatten(0, 1)).values)
    rounding = SAME_ROUNDINGS * torch.finfo(problem.random.dtype).eps * values.abs().amax(-1, keepdim=True)
    convex = values.diff(n=2) > -rounding
    turns = (convex[:, 1:] != convex[:, :-1]).sum(-1)
    return bool((turns <= MOST_TURNS).all() and (values.diff() != 0).all() and problem.plateau.isinf().all())


def _find_least_size(problem: Problem) -> None:
    """A minimum near the origin is resolved against its own size, unless the origin is as low as all around it."""
    objective, layout, dtype = problem.objective, problem.layout, problem.random.dtype
    near = problem.largest_entry(objective.point) < NEAR_ORIGIN
    if not len(layout.axes) or not near.any():
        problem.least_size = torch.ones_like(problem.least_size)
        return
    origin = layout.with_translated(objective.point, 0 * layout.translated(objective.point))
    at_origin = objective(origin).values

    def below_origin() -> Tensor:
        return objective.best + SAME_ROUNDINGS * torch.finfo(dtype).eps * objective.best.abs() < at_origin

    if (near & ~below_origin()).any():
        lengths = NEAR_ORIGIN * RUNG ** -torch.arange(RUNGS, dtype=dtype, device=origin.device)
        steps = problem.random.normal(len(origin), 1, problem.manifold.noise_size) * lengths[:, None]
        objective(origin.repeat_interleave(2 * RUNGS, 0), torch.cat([steps, -steps], 1).flatten(0, 1))
    problem.least_size = torch.where(near & below_origin(), problem.largest_entry(objective.point), 1)


def calibrate(problem: Problem) -> None:
    """Set the archive's tolerance: values agree if they differ by less than a tiny step changes the best."""
    objective, manifold, spread = problem.objective, problem.manifold, problem.spread
    _find_least_size(problem)
    best, x = objective.best, objective.point.repeat_interleave(NEIGHBOURS, 0)
    eps = torch.finfo(problem.random.dtype).eps
    length = problem.size_at(x) * (eps**NEAR_POWER / NEAR_DIVISOR / math.sqrt(manifold.dim))
    length = length.maximum(NEAR_ROUNDINGS * problem.resolution(x))
    values = objective(x, problem.random.normal(len(x), manifold.noise_size) * length[:, None]).values
    rises = (objective.by_problem(values) - best[:, None]).abs().nan_to_num(math.nan, math.nan)
    local = torch.where(rises > CLIFF * spread[:, None], 0, rises).nanmedian(-1)[0]
    local = torch.where(local.isnan(), math.sqrt(eps) * spread, local)
    rounding = TOLERANCE_ROUNDINGS * torch.finfo(values.dtype).eps * best.abs()
    relative = max(TOLERANCE_ROUNDINGS * eps, LEAST_RELATIVE) * best.abs().minimum(spread)
    problem.archive.tolerance = (local + rounding + relative).nan_to_num(0, 0)
    problem.graded = local > 0
    problem.calibrated = objective.best

"""Basin hopping (Wales and Doye 1997): annealing over local minima, mixed with fresh starts."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.minimize import hops
from torchgeowalk.minimize.archive import Minima
from torchgeowalk.minimize.inverse_hessian import numbers_for
from torchgeowalk.minimize.objective import pick
from torchgeowalk.minimize.problem import Problem, deviation
from torchgeowalk.minimize.solver import FIRST_STEP, Progress, Solver, State

FIRST_STEP_DIMENSIONS = 30  # a descent's first step grows with the dimension only up to here
# Islands in a round. Rounds are wide to share the cost of a call, and start narrow for the sake of easy problems.
FIRST_ISLANDS, MOST_ISLANDS, ROUND_NUMBERS = 4, 64, 4096
COSTLY_CALL = 6  # islands take this share of the points that fit in a call, until many rounds have passed
DESCENT_COST, DESCENT_COST_PER_DIMENSION = 50, 5  # evaluations that the budget must allow for each island
SCREENED_ISLANDS = 8  # after so many, half of the fresh starts are blind: screened ones all favour wide, low basins
# Hops
FIRST_REACH, REACH_DIMENSIONS = 0.2, 60  # in extents, and less beyond so many dimensions
RETURNS = 0.25  # the reach adapts until this share of the hops falls back into its own basin
BLUR = 0.03  # of the height above the best: minima this close are the same, since losers are not polished
HEAT = 0.3  # the Metropolis temperature, in deviations of the chains' values


@dataclass(frozen=True)
class BasinHopping(Solver):
    """In each round the better half of the islands, the chains, hop and descend. The others start afresh.

    The ``memory`` of a round has the ``points`` and ``values`` of its chains ``(problems, k)``, the ``lowest`` value
    that each has reported, and for each problem the ``reach`` of a hop and the ``temperature``.
    """

    local: Solver

    @property
    def phase(self) -> str:  # type: ignore[override]
        return self.local.phase

    def init(self, problem: Problem, x: Tensor, step: float | Tensor) -> State:
        return self.local.init(problem, x, step)

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        memory = state["memory"]
        state, progress = self.local.step(problem, state)
        return state | {"memory": memory}, progress._replace(temperature=memory["temperature"])

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        dim, by_problem = problem.manifold.dim, problem.objective.by_problem
        step = FIRST_STEP * math.sqrt(min(1, FIRST_STEP_DIMENSIONS / dim))
        width = _width(problem, rounds, memory["values"].shape[1] if memory else 0)
        if not memory:
            x, none = by_problem(problem.screen(width)), problem.spread[:, None][:, :0]
            reach = torch.full_like(problem.spread, FIRST_REACH * math.sqrt(min(1, REACH_DIMENSIONS / dim)))
            memory = {"points": x[:, :0], "values": none, "lowest": none, "threshold": none}
            memory |= {"reach": reach, "temperature": problem.spread / math.sqrt(dim / 2)}
            if hops.is_cluster(problem):
                x = torch.cat([x[:, : problem.given], hops.tightened(problem, x[:, problem.given :], None)], 1)
            return self._descents(problem, x, step) | {"memory": memory}

        order = memory["values"].argsort()[:, : max(1, (width + rounds % 2) // 2)]
        memory = memory | {name: pick(memory[name], order) for name in ("points", "values", "lowest")}
        values, fresh = memory["values"], width - order.shape[1]
        memory["temperature"] = torch.maximum(HEAT * deviation(values), problem.archive.tolerance)
        # Metropolis thresholds are drawn first, so that a descent can give up as soon as it is bound to miss its own.
        memory["threshold"] = values - memory["temperature"][:, None] * problem.random.uniform(*values.shape).log()
        threshold = torch.cat([memory["threshold"], values.median(-1, keepdim=True)[0].expand(-1, fresh)], 1)
        blind = (fresh + rounds % 2) // 2 if problem.archive.islands.max() >= SCREENED_ISLANDS else 0
        screened, unscreened = by_problem(problem.screen(fresh - blind)), by_problem(problem.draw(blind))
        extent = _extents(problem, memory["points"][:, :1]).unsqueeze(-1)
        if hops.is_cluster(problem):
            screened, unscreened = hops.tightened(problem, screened, extent), hops.tightened(problem, unscreened, None)
        hopped = hops.hop(problem, memory["points"], memory["reach"].to(extent)[:, None, None] * extent, extent)
        state = self._descents(problem, torch.cat([hopped, screened, unscreened], 1), step)
        return state | {"threshold": threshold.flatten(), "memory": memory}

    def _descents(self, problem: Problem, x: Tensor, step: float) -> State:
        """From ``(problems, k, *shape)``, with first steps of so many extents."""
        return self.local.init(problem, x.flatten(0, 1), step * _extents(problem, x).flatten())

    def conclude(self, problem: Problem, state: State, minima: Minima) -> tuple[State, Minima]:
        """The Metropolis rule. A chain is one island, which the archive holds at the lowest minimum that it reached."""
        memory, tolerance = dict(state["memory"]), problem.archive.tolerance[:, None]
        points, values = memory["points"], memory["values"]
        chains = values.shape[1]
        landed, fresh = minima.values[:, :chains], minima.values[:, chains:]
        if chains:
            blur = tolerance + BLUR * (values - problem.archive.best[:, None])
            returned = ((landed - values).abs() <= blur).double().mean(-1)
            memory["reach"] = (memory["reach"] * (returned - RETURNS).exp()).clamp_max(1)
        accepted, new = landed < memory["threshold"], landed < memory["lowest"] - tolerance
        points = torch.where(problem.manifold.per_point(accepted), minima.points[:, :chains], points)
        memory["points"] = torch.cat([points, minima.points[:, chains:]], 1)
        memory["values"] = torch.cat([torch.where(accepted, landed, values), fresh], 1)
        if new.any():
            problem.archive.withdraw(memory["lowest"].masked_fill(~new, math.nan))
        memory["lowest"] = torch.cat([torch.where(new, landed, memory["lowest"]), fresh], 1)
        reported = torch.cat([landed.masked_fill(~new, math.inf), fresh], 1)
        return {"memory": memory}, minima._replace(values=reported, islands=(fresh < math.inf).sum(-1))


def _width(problem: Problem, rounds: int, last: int) -> int:
    """Islands for each problem. A wide round gains nothing if the objective must be called in parts."""
    manifold, call = problem.manifold, problem.objective.width
    affordable = problem.remaining / (DESCENT_COST + DESCENT_COST_PER_DIMENSION * manifold.dim)
    most = min(
        affordable, max(call // COSTLY_CALL, 1 + rounds // 2), problem.capacity(numbers_for(manifold.noise_size))
    )
    fitting = ROUND_NUMBERS // manifold.noise_size
    if not last:
        return problem.walkers or int(max(1, min(FIRST_ISLANDS, fitting // 2, most)))
    # A second island keeps the best chain alive while the first starts afresh.
    wanted = max(FIRST_ISLANDS, min(MOST_ISLANDS, fitting, call // 2))
    return max(2, problem.walkers or int(min(2 * last, wanted, most)))


def _extents(problem: Problem, x: Tensor) -> Tensor:
    """For each of ``(problems, k, *shape)``, the length to measure hops by: a cluster's own spread, or the region's."""
    if not hops.is_cluster(problem):
        return problem.least_size.new_full(x.shape[:2], problem.extent)
    return hops.cluster_spread(problem, x).clamp_min(problem.extent * problem.least_size[:, None] / hops.TIGHTEST)

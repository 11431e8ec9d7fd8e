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
HOP_STEP = 0.25  # of that, after a hop: a longer one would undo what the chain has got right
# Islands in a round. Rounds are wide to share the cost of a call, and start narrow for the sake of easy problems.
FIRST_ISLANDS, MOST_ISLANDS, ROUND_NUMBERS = 4, 64, 4096
COSTLY_CALL = 6  # islands take this share of the points that fit in a call, until many rounds have passed
DESCENT_COST, DESCENT_COST_PER_DIMENSION = 50, 5  # evaluations that the budget must allow for each island
SCREENED_ISLANDS = 8  # after so many, half of the fresh starts are blind: screened ones all favour wide, low basins
# Hops
FIRST_REACH, REACH_DIMENSIONS = 0.2, 60  # in extents, and less beyond so many dimensions
RETURNS = 0.25  # the reach adapts until this share of the shakes falls back into its own basin
BLUR = 0.03  # of the height above the best: minima this close are the same, since losers are not polished
HEAT, NEAR_SHARE = 0.6, 0.25  # the Metropolis temperature, in the gap within which this share of hops lands
STALE_GAP = 4  # times a round's own: an earlier gap that is wider came from a far worse part of the landscape
COPIES = 6  # hops of each chain in a round, once chains have beaten every fresh start
PATIENCE = 3  # hops for each factor without a gain, and as many as its gains took, after which a chain gives way
_PER_CHAIN = "points", "values", "lowest", "age", "idle"


@dataclass(frozen=True)
class BasinHopping(Solver):
    """In each round the best islands, the chains, hop and descend. The others start afresh.

    The ``memory`` of a round has, for its chains ``(problems, k)``, their ``points`` and ``values``, the ``lowest``
    value that each has reported, its ``age`` in hops, and how many of those were ``idle``. For each problem it has the
    ``reach`` of a shake, the ``gap`` between neighbouring minima, and the ``best_fresh`` value that no hop led to.
    """

    local: Solver
    first_islands: int = FIRST_ISLANDS

    @property
    def phase(self) -> str:  # type: ignore[override]
        return self.local.phase

    def init(self, problem: Problem, x: Tensor, step: float | Tensor) -> State:
        return self.local.init(problem, x, step)

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        memory = state["memory"]
        state, progress = self.local.step(problem, state)
        return state | {"memory": memory}, progress._replace(temperature=HEAT * memory["gap"])

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        by_problem = problem.objective.by_problem
        width = _width(problem, rounds, memory.get("width", 0), self.first_islands)
        if not memory:
            x = by_problem(problem.screen(width))
            if hops.is_cluster(problem):
                x = torch.cat([x[:, : problem.given], hops.tightened(problem, x[:, problem.given :], None)], 1)
            return self._descents(problem, x, 0) | {"memory": _first_memory(problem, x)}

        memory = _chains_that_go_on(problem, memory, width, rounds)
        values, copies = memory["values"], memory["copies"]
        fresh = width - values.shape[1] * copies
        # Metropolis thresholds are drawn first, so that a descent can give up as soon as it is bound to miss its own.
        temperature = torch.maximum(HEAT * memory["gap"], problem.archive.tolerance)
        memory["threshold"] = values - temperature[:, None] * problem.random.uniform(*values.shape).log()
        bar = values.median(-1)[0] if copies == 1 else memory["best_fresh"]
        threshold = torch.cat([memory["threshold"].repeat_interleave(copies, 1), bar[:, None].expand(-1, fresh)], 1)
        blind = (fresh + rounds % 2) // 2 if problem.archive.islands.max() >= SCREENED_ISLANDS else 0
        screened, unscreened = by_problem(problem.screen(fresh - blind)), by_problem(problem.draw(blind))
        extent = _extents(problem, memory["points"][:, :1]).unsqueeze(-1)
        if hops.is_cluster(problem):
            screened, unscreened = hops.tightened(problem, screened, extent), hops.tightened(problem, unscreened, None)
        reach = memory["reach"].to(extent)[:, None, None] * extent
        hopped, memory["shaken"] = hops.hop(problem, memory["points"].repeat_interleave(copies, 1), reach, extent)
        state = self._descents(problem, torch.cat([hopped, screened, unscreened], 1), width - fresh)
        return state | {"threshold": threshold.flatten(), "memory": memory}

    def _descents(self, problem: Problem, x: Tensor, hopped: int) -> State:
        """From ``(problems, k, *shape)``, of which the first so many follow hops."""
        steps = _extents(problem, x) * FIRST_STEP * math.sqrt(min(1, FIRST_STEP_DIMENSIONS / problem.manifold.dim))
        steps[:, :hopped] *= HOP_STEP
        return self.local.init(problem, x.flatten(0, 1), steps.flatten())

    def conclude(self, problem: Problem, state: State, minima: Minima) -> tuple[State, Minima]:
        """The Metropolis rule. A chain is one island, which the archive holds at the lowest minimum that it reached."""
        memory, tolerance = state["memory"] | {"width": minima.values.shape[1]}, problem.archive.tolerance[:, None]
        values, chains = memory["values"], memory["values"].shape[1]
        if chains:
            minima = _best_hops(problem, memory, minima)
        else:
            memory["gap"] = deviation(minima.values)
        landed, fresh = minima.values[:, :chains], minima.values[:, chains:]
        accepted, new = landed < memory["threshold"], landed < memory["lowest"] - tolerance
        if new.any():
            problem.archive.withdraw(memory["lowest"].masked_fill(~new, math.nan))
        points = torch.where(problem.manifold.per_point(accepted), minima.points[:, :chains], memory["points"])
        old_and_new = {
            "points": (points, minima.points[:, chains:]),
            "values": (torch.where(accepted, landed, values), fresh),
            "lowest": (torch.where(new, landed, memory["lowest"]), fresh),
            "age": (memory["age"] + memory["copies"], torch.zeros_like(fresh)),
            "idle": ((memory["idle"] + memory["copies"]).masked_fill(new, 0), torch.zeros_like(fresh)),
        }
        memory |= {name: torch.cat(parts, 1) for name, parts in old_and_new.items()}
        memory["best_fresh"] = torch.cat([memory["best_fresh"][:, None], fresh], 1).amin(-1)
        reported = torch.cat([landed.masked_fill(~new, math.inf), fresh], 1)
        return {"memory": memory}, minima._replace(values=reported, islands=(fresh < math.inf).sum(-1))


def _first_memory(problem: Problem, x: Tensor) -> State:
    dim, spread = problem.manifold.dim, problem.spread
    memory: State = dict.fromkeys([*_PER_CHAIN, "threshold"], spread[:, None][:, :0]) | {"points": x[:, :0]}
    memory["reach"] = torch.full_like(spread, FIRST_REACH * math.sqrt(min(1, REACH_DIMENSIONS / dim)))
    return memory | {"copies": 1, "gap": spread / math.sqrt(dim / 2), "best_fresh": torch.full_like(spread, math.inf)}


def _chains_that_go_on(problem: Problem, memory: State, width: int, rounds: int) -> State:
    """Half of the islands hop, until hops have beaten every fresh start. Then a few chains take most of them."""
    deep = width >= 2 * COPIES and (problem.archive.best < memory["best_fresh"] - problem.archive.tolerance).all()
    chains, copies = ((width - 1) // COPIES, COPIES) if deep else (max(1, (width + rounds % 2) // 2), 1)
    spent = memory["idle"] > (memory["age"] - memory["idle"]).clamp_min(PATIENCE * problem.layout.factors)
    order = memory["values"].masked_fill(spent, math.inf).argsort()[:, :chains]
    return memory | {name: pick(memory[name], order) for name in _PER_CHAIN} | {"copies": copies}


def _best_hops(problem: Problem, memory: State, minima: Minima) -> Minima:
    """The round's minima, with only the best of each chain's hops. The ``memory`` learns its reach and gap from all."""
    values, copies, tolerance = memory["values"], memory["copies"], problem.archive.tolerance[:, None, None]
    count = values.shape[1] * copies
    rises = minima.values[:, :count].view(*values.shape, copies) - values.unsqueeze(-1)
    returned = rises.abs() <= tolerance + BLUR * (values - problem.archive.best[:, None]).unsqueeze(-1)
    shaken = memory["shaken"].view_as(returned)
    surplus = ((returned.double() - RETURNS) * shaken).sum((1, 2)) / shaken.sum((1, 2)).clamp_min(1)
    memory["reach"] = (memory["reach"] * surplus.exp()).clamp_max(1)
    gap = rises.abs().masked_fill(returned | rises.isinf(), math.nan).flatten(1).nanquantile(NEAR_SHARE, -1)
    blended = (gap * memory["gap"].clamp(gap / STALE_GAP, gap * STALE_GAP)).sqrt()
    memory["gap"] = torch.where(gap.isnan(), memory["gap"], blended)
    # Among several, a hop that only fell back would nearly always be the best, and the chain would never climb.
    best = rises.masked_fill(returned & (rises > -tolerance), math.inf).argmin(-1)
    index = torch.arange(minima.values.shape[1], device=best.device).expand(len(best), -1)
    index = torch.cat([index[:, :count:copies] + best, index[:, count:]], 1)
    points, landed, slack = (pick(field, index) for field in minima[:3])
    return Minima(points, landed, slack, minima.islands)


def _width(problem: Problem, rounds: int, last: int, first: int) -> int:
    """Islands for each problem. A wide round gains nothing if the objective must be called in parts."""
    manifold, call = problem.manifold, problem.objective.width
    affordable = problem.remaining / (DESCENT_COST + DESCENT_COST_PER_DIMENSION * manifold.dim)
    most = min(
        affordable, max(call // COSTLY_CALL, 1 + rounds // 2), problem.capacity(numbers_for(manifold.noise_size))
    )
    fitting = ROUND_NUMBERS // manifold.noise_size
    if not last:
        return problem.walkers or int(max(1, min(first, fitting // 2, most)))
    # A second island keeps the best chain alive while the first starts afresh.
    wanted = FIRST_ISLANDS if problem.frugal else max(FIRST_ISLANDS, min(MOST_ISLANDS, fitting, call // 2))
    return max(2, problem.walkers or int(min(2 * last, wanted, most)))


def _extents(problem: Problem, x: Tensor) -> Tensor:
    """For each of ``(problems, k, *shape)``, the length to measure hops by: a cluster's own spread, or the region's."""
    if not hops.is_cluster(problem):
        return problem.least_size.new_full(x.shape[:2], problem.extent)
    return hops.cluster_spread(problem, x).clamp_min(problem.extent * problem.least_size[:, None] / hops.TIGHTEST)

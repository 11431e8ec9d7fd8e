"""One step of ``GeodesicAnnealing``: each slot of a ``Restarts`` advances once, with a population of a fixed size.

Only the values of one step are compared, so the objective may change between steps. The objective is new in each, and
its first call scores the best point again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.minimize.cmaes import CMAES, converged, step_size
from torchgeowalk.minimize.objective import Objective
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.restarts import Restarts
from torchgeowalk.minimize.solver import Progress, State

# On a compact manifold, several small islands find more than one large: one more for every so many dimensions, each
# with so many walkers and one more for each dimension, and with at most so many walkers in all.
ISLAND_DIMENSIONS, ISLAND_WALKERS, COMPACT_WALKERS = 6, 12, 192
FEWEST_WALKERS, MOST_WALKERS = 16, 128  # of one island, which has 4 more for each dimension
ENDING, ENDING_STEPS = 0.3, 30  # the most of ``total_steps`` that the ending takes, and its steps, and 1 a dimension
#: Successive rounds start this far from the best point, and with this step, both in extents. A better minimum often
#: lies near a good one, where a narrow distribution finds it and a wide one falls back. ``None`` draws the compact
#: factors anew, which alone reaches their other components, and gains more than a wide round at the best point.
HERE, WIDE, NEAR, DRAWN = (0.0, 1.0), (0.0, 4.0), (1.5, 0.3), (None, 1.0)
FAR = 8.0  # extents from the best point, where all but the first slot begin: as good as anywhere, unless lr is small
HALVINGS = 8  # of a hop that would leave the region
# Heat is how far a population's mean value lies above the bottom, in a quadratic well.
HOPELESS = 4.0  # heats behind the best point, at which a population is given up
ROUNDINGS = 50  # of heat, at which a narrow population has settled
NARROW = 30  # steps in an extent: such a population has chosen its basin
LATE = 0.3  # of the ending: from here, a population that trails at all joins the best point
LAST_STEP = 1e-4  # the share of its step that a population keeps at the very end
WIDEST = 1e3  # extents, to which steps grow on a plateau


class Outcome(NamedTuple):
    #: Plain tensors and numbers, for the next step.
    memory: dict[str, Any]
    point: Tensor
    value: float
    phase: str
    temperature: float | None
    #: The fields of a report. Only a log asks.
    details: Callable[[], dict[str, Any]]


def default_population(manifold: Manifold) -> tuple[int, int]:
    """How many walkers, and in how many islands."""
    dim, each = manifold.dim, ISLAND_WALKERS + manifold.dim
    islands = min(1 + dim // ISLAND_DIMENSIONS, 4, COMPACT_WALKERS // each) if manifold.compact else 1
    return (1 + islands * each, islands) if islands > 1 else (min(FEWEST_WALKERS + 4 * dim, MOST_WALKERS), 1)


def usual_extent(manifold: Manifold) -> float:
    """The unit of the steps of CMA-ES, before the objective's scale."""
    return manifold.longest_step / 4 if manifold.longest_step < math.inf else 1.0


def cmaes_step(
    objective: Objective, extent: float, memory: dict[str, Any], walkers: int, islands: int, left: float, total: float
) -> Outcome:
    """With ``left`` of ``total`` steps to come. Both may be infinite."""
    dim = objective.manifold.dim
    # A population can steer only so many directions. In more, a wide one drifts, and is slow to narrow.
    problem = Problem(objective, extent * min(1.0, math.sqrt(walkers / islands / 2 / dim)))
    saved, best_step = memory.get("restarts"), memory.get("best_step", problem.extent)
    saved = saved if saved and len(saved["slots"]) == islands else None
    leader = None
    if saved and (saved["refining"] or "polishing" in saved["slots"][saved["leader"]]):
        leader = saved["leader"]
    ending = 1 - min(max(left, 0) / min(ENDING * total, ENDING_STEPS + dim), 1)
    settings: State = {"walkers": (walkers - 1) // islands, "best_step": best_step, "ending": ending}
    restarts = Restarts([(Reheating(first=i == 0, leads=i == leader, **settings), 1) for i in range(islands)])
    if saved:
        restarts.load_state_dict(saved)
    reports, bests = [], []
    for index in range(islands):
        _, progress, _, improved = restarts.step(problem, index)
        if improved:
            best_step = float(progress.details["step"])
        reports.append(progress)
        bests.append(objective.previous)
    lowest = min(reports, key=lambda progress: float(progress.values)) if islands > 1 else progress

    def details() -> dict[str, Any]:
        values = torch.cat([progress.details["values"].flatten() for progress in reports])
        return {"values": values, "acceptance": values < bests[0], "step": lowest.details["step"]}

    memory = {"best_step": best_step, "restarts": restarts.state_dict()}
    temperature = None if lowest.temperature is None else float(lowest.temperature)
    phase = "refining" if ending else "cooling"
    return Outcome(memory, objective.point[0], float(objective.best), phase, temperature, details)


def annealing_step(
    objective: Objective, extent: float, memory: dict[str, Any], walkers: int, solver: PopulationAnnealing
) -> Outcome:
    problem, restarts = Problem(objective, extent, walkers=walkers), Restarts([(solver, 1)])
    if "restarts" in memory:
        restarts.load_state_dict(memory["restarts"])
    else:  # the range of the objective, from which a schedule starts
        steps = 2 * extent * problem.random.normal(walkers, problem.manifold.noise_size)
        values = objective(objective.fallback.expand(walkers, -1), steps).values
        spread = (values.nan_to_num(posinf=-math.inf).max() - objective.best).nan_to_num(0, 0, 0)
        problem.range = torch.where(spread > 0, spread, 1)
    progress = restarts.step(problem).progress
    assert progress.temperature is not None
    memory, temperature = {"restarts": restarts.state_dict()}, float(progress.temperature)
    return Outcome(memory, objective.point[0], float(objective.best), "cooling", temperature, progress.details.copy)


@dataclass(frozen=True, kw_only=True)
class Reheating(CMAES):
    """One island of CMA-ES, which restarts from the best point. The problem's extent is its usual step."""

    generations: int = 1
    walkers: int
    #: Whether its first round starts at the best point.
    first: bool
    #: Whether it found the best point, and so must refine that before it restarts.
    leads: bool
    #: The step of the population that found the best point, at the time.
    best_step: float
    #: Rises from 0 to 1 over the end of the run, in which steps must shrink, and nothing is reheated.
    ending: float

    def init(self, problem: Problem, x: Tensor, step: float | Tensor, walkers: int | None = None) -> State:
        return super().init(problem, x, step, self.walkers) | {"start": step}

    def polish(self, problem: Problem, x: Tensor) -> State:
        return self.init(problem, x, self.best_step) | {"refines": True}

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        manifold, x = problem.manifold, problem.objective.point
        if "step" in memory:
            return self.init(problem, x, memory["step"])
        if self.ending:
            return self.polish(problem, x)
        if not rounds:
            return self.init(problem, _hop(problem, x, 0 if self.first else FAR), self.best_step)
        cycle: list[tuple[float | None, float]] = [HERE, WIDE, NEAR]
        if manifold.has_reference and manifold.free_size < manifold.dim:
            cycle = [DRAWN, DRAWN, NEAR] if manifold.compact else [*cycle, DRAWN]
        hop, step = cycle[rounds % len(cycle)]
        if hop is None:
            return self.init(problem, x, step * problem.extent) | {"draws": True}
        return self.init(problem, _hop(problem, x, hop), step * problem.extent)

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        state = dict(state)
        if state.pop("draws", False):
            return self._screen(problem, state)
        # Too wide a distribution on a compact manifold sees no trend, and so would never narrow by itself.
        compact = problem.manifold.compact
        state["widest"] = max(state["start"], problem.extent / 2) if compact else problem.manifold.longest_step
        if self.ending:
            state.setdefault("ceiling", 3 * float(step_size(state)))
            state["widest"] = min(state["widest"], state["ceiling"] * ((1 - self.ending) ** 3 + LAST_STEP))
        return super().step(problem, state)

    def _screen(self, problem: Problem, state: State) -> tuple[State, Progress]:
        """In place of a generation: move to the best of as many draws."""
        manifold, x = problem.manifold, state["anchor"]
        free = manifold.free(x)[0].expand(state["walkers"], -1)
        z = problem.random.normal(state["walkers"], manifold.uniform_size)
        points, values = problem.objective(manifold.assemble(free, z))[:2]
        lowest, index = values.min(0, keepdim=True)
        state["anchor"] = torch.where(manifold.per_point(lowest < math.inf), points[index], x)
        details: State = {"values": values, "step": step_size(state)}
        return state, Progress(state["anchor"], lowest, slack=lowest, done=lowest.isnan(), details=details)

    def done(self, problem: Problem, state: State, values: Tensor, spread: Tensor, step: Tensor) -> Tensor:
        # Asking whether it has converged takes many small operations, and can wait a few generations.
        finished = state["generation"] % 4 == 1 and bool(converged(problem, state, values, step))
        lowest, best, width, heat = torch.cat([values.amin(-1), problem.objective.best, step, spread]).tolist()
        heat *= math.sqrt(problem.manifold.dim / 2)
        narrow, trailing = width < problem.extent / NARROW, lowest - best
        hopeless = width < state["start"] / 2 and trailing > HOPELESS * heat > 0
        settled = finished or (narrow and heat < ROUNDINGS * torch.finfo(values.dtype).eps * abs(lowest))
        refines = state.get("refines", False)
        if lowest == math.inf:  # it has left the region, or where the objective has values
            done, memory = best < math.inf, {"step": width / 4}
        elif self.ending:
            done, memory = not refines and (hopeless or settled or (self.ending > LATE and trailing > heat / 2)), {}
        elif finished and heat == 0 and state["generation"] == 1 and not problem.manifold.compact:  # a plateau
            done, memory = True, {"step": min(4 * width, WIDEST * problem.extent)}
        else:
            done, memory = settled or (hopeless and not refines if self.leads else hopeless or narrow), {}
        if done:
            state["memory"] = memory
        return torch.full_like(step, done, dtype=torch.bool)


def _hop(problem: Problem, x: Tensor, extents: float) -> Tensor:
    """Or the longest of some shorter hops that stays in the region."""
    if not extents:
        return x
    objective, manifold = problem.objective, problem.manifold
    lengths = extents * problem.extent * 0.5 ** torch.arange(HALVINGS, dtype=x.dtype, device=x.device)
    steps = problem.random.normal(HALVINGS, manifold.noise_size) * lengths.unsqueeze(-1)
    steps = objective.scaled(steps)
    ends = torch.cat([manifold.walk(x.expand(HALVINGS, -1), steps)[0], x])
    return ends[objective.target.inside(ends).int().argmax()][None]

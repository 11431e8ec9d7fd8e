"""The one restart scheme: solvers share the effort, and each begins a new round when its last has ended."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchgeowalk.minimize.archive import Minima
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, Solver, State, advance

FIRST_STEP_EFFORT = 300  # all solvers but the first start late, as if they had taken one step
LEAST_EFFORT = 100  # of a step, for its overhead
DOUBT_EFFORT = 30_000  # with twice the effort that the best took: beyond this, the other solvers' shares grow
FINISHING = 2  # rounds that may be finding their last digits while later ones run
HEAD_START = 1000  # effort that each has before the next begins, which often suffices


class Step(NamedTuple):
    phase: str
    progress: Progress
    #: What to archive, if a round has ended.
    minima: Minima | None
    #: Whether it found a new best.
    improved: bool


class Restarts:
    """The slot that has had the least effort for its share goes next. The solver that found the best has a share of 1.

    A slot holds one ``state`` of its solver, and what that carries from round to round. If a round ends above a best
    point that it only passed through, or its solver is ``rough``, the ``polisher`` takes the slot for a round.

    Args:
        solvers: Each with its share of the effort. The first round of the first runs alone, which may be enough.
        polisher: By default each solver polishes for itself.
        openers: So many solvers run a first round alone, one after another. None leads until the next has had one.
        ceiling: The longer the best stands, the more the other solvers are worth a try, up to this share.
    """

    def __init__(
        self,
        solvers: Sequence[tuple[Solver, float]],
        polisher: Solver | None = None,
        ceiling: float = 0.0,
        openers: int = 0,
    ) -> None:
        self.solvers, self.polisher, self.ceiling, self.openers = solvers, polisher, ceiling, openers
        clocks = [0.0 if index == openers else FIRST_STEP_EFFORT / share for index, (_, share) in enumerate(solvers)]
        self.slots = [new_slot(index, clock=clock) for index, clock in enumerate(clocks)]
        #: The solver that found the best, the effort until then, and whether its round has yet to end.
        self.leader = self.found = 0
        self.refining = True

    @property
    def unfinished(self) -> list[int]:
        """The slots that are polishing or finishing. No run ends before they have."""
        return [index for index, slot in enumerate(self.slots) if "polishing" in slot or index >= len(self.solvers)]

    def step(self, problem: Problem, index: int | None = None) -> Step:
        """Advance one slot: by default, the one whose turn it is."""
        if index is None:
            index = self._next()
        objective, slot = problem.objective, dict(self.slots[index])
        solver = self.solvers[slot["solver"]][0]
        running = (self.polisher or solver) if "polishing" in slot else solver
        objective.previous, effort = objective.best, objective.effort
        state = slot["state"] or solver.restart(problem, slot["rounds"], slot["memory"])
        slot["state"], progress, minima = advance(running, problem, state)

        opening = index < max(self.openers, 1) and not slot["rounds"]
        if not opening:
            slot["clock"] += max(objective.effort - effort, LEAST_EFFORT) / self._share(index, objective.effort)
        improved = bool((objective.best < objective.previous - problem.archive.tolerance).any())
        if improved:
            self.leader = slot["solver"]
            self.found = objective.effort
            self.refining = True
        self.slots[index] = slot
        if minima is not None:
            minima = self._end(problem, index, minima)
        elif progress.narrow and index < len(self.solvers) and len(self.slots) < len(self.solvers) + FINISHING:
            self.slots.append(dict(slot))
            _vacate(slot, slot["state"])
            slot["clock"] += HEAD_START
        return Step(running.phase, progress, minima, improved)

    def _next(self) -> int:
        for index, slot in enumerate(self.slots[: max(self.openers, 1)]):
            if not slot["rounds"] or (self.openers and slot["rounds"] == 1 and "polishing" in slot):
                return index
        return min(range(len(self.slots)), key=lambda index: self.slots[index]["clock"])

    def _share(self, index: int, effort: int) -> float:
        if index >= len(self.solvers):
            return 1 / (len(self.slots) - len(self.solvers))
        proven = index >= self.openers or self.slots[self.openers]["rounds"]
        if (index == self.leader and proven) or "polishing" in self.slots[index]:
            return 1
        share = self.solvers[index][1]
        return max(share, min(share * (effort / (2 * self.found + DOUBT_EFFORT)) ** 2, self.ceiling))

    def _end(self, problem: Problem, index: int, minima: Minima) -> Minima:
        slot = self.slots[index]
        solver = self.solvers[slot["solver"]][0]
        polisher, wanted = self.polisher or solver, slot.pop("polishing", None)
        if wanted is not None:
            slot["state"] = None
            minima = minima.only(wanted)
        else:
            state, minima = solver.conclude(problem, slot["state"], minima)
            _vacate(slot, state)
            if solver.rough:
                slot["polishing"] = (minima.values < math.inf).any(-1)
                slot["state"] = polisher.polish(problem, minima.points.flatten(0, 1))
                return minima._replace(values=minima.values + math.inf)
        finishing = any(other is not slot for other in self.slots[len(self.solvers) :])
        if self.refining and slot["solver"] == self.leader and not finishing:
            self.refining = False
            ended = problem.archive.best.minimum((minima.values - minima.slack).amin(-1))
            passed = problem.objective.best < ended - problem.archive.tolerance
            if wanted is None and passed.any():
                slot.update(polishing=passed, state=polisher.polish(problem, problem.objective.point))
        if index >= len(self.solvers) and slot["state"] is None:
            del self.slots[index]
        return minima

    def state_dict(self) -> dict[str, Any]:
        slots = [dict(slot) for slot in self.slots]
        return {"slots": slots, "leader": self.leader, "found": self.found, "refining": self.refining}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, slots=list(state["slots"]))


def new_slot(solver: int, state: State | None = None, rounds: int = 0, clock: float = 0.0) -> dict[str, Any]:
    """``clock`` is its effort so far, each part divided by its share at the time."""
    return {"solver": solver, "state": state, "memory": {}, "rounds": rounds, "clock": clock}


def _vacate(slot: dict[str, Any], state: State) -> None:
    slot.update(state=None, memory=state.get("memory", {}), rounds=slot["rounds"] + 1)

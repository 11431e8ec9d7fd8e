"""What a minimiser is: frozen settings, and steps on a dictionary of plain tensors and numbers."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.minimize.archive import Minima
from torchgeowalk.minimize.problem import Problem

#: Each tensor at the top level leads with the islands, those of each problem following each other. Islands that are
#: done are dropped from these tensors between steps. Nested dictionaries, and numbers, are left alone.
State = dict[str, Any]

FIRST_STEP = 0.3  # of a new island, as a share of the region's extent
POLISH_STEP = 0.01  # small enough to stay in the basin


class Progress(NamedTuple):
    """What a step reports. Each tensor leads with the islands."""

    #: Each island's best point, its value, and how much further that might fall.
    points: Tensor
    values: Tensor
    slack: Tensor
    done: Tensor
    #: In the objective's units, if the solver has one.
    temperature: Tensor | None = None
    #: For observers: ``values`` of all walkers, ``step`` and ``acceptance``.
    details: dict[str, Any] = {}
    #: Whether every island has chosen its basin, so that the next round need not wait for the last digits.
    narrow: bool = False


class Solver:
    """A subclass writes ``init`` and ``step``. Neither edits a tensor of the state that it is given.

    A round is one set of islands, from ``restart`` until the last of them is done.
    """

    #: What observers call its steps.
    phase = "search"
    #: Whether its islands end only near minima, so that they must be polished before they count.
    rough = False

    def init(self, problem: Problem, x: Tensor, step: float | Tensor) -> State:
        """Islands at ``x (islands, *shape)``, whose first steps have the deviation ``step``, or each its own."""
        raise NotImplementedError

    def step(self, problem: Problem, state: State) -> tuple[State, Progress]:
        """A few iterations, after which the run looks at the progress, and may save the state."""
        raise NotImplementedError

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        """Begin a round, after ``rounds`` others. ``memory`` is what the last one left under that key of its state."""
        return self.init(problem, problem.screen(1), FIRST_STEP * problem.extent)

    def conclude(self, problem: Problem, state: State, minima: Minima) -> tuple[State, Minima]:
        """At the end of a round: its last state, and the minima to archive."""
        return state, minima

    def polish(self, problem: Problem, x: Tensor) -> State:
        """Islands that go from ``x`` to the minima below."""
        return self.init(problem, x, POLISH_STEP * problem.extent)


def advance(solver: Solver, problem: Problem, state: State) -> tuple[State, Progress, Minima | None]:
    """One step of a round. Returns the minima of all its islands once the last is done.

    Every problem must keep as many islands, so one that is done goes on until its like in all problems are.
    """
    by_problem, ends = problem.objective.by_problem, state.get("ends")
    state, progress = solver.step(problem, state)
    if not progress.done.any():
        return state if ends is None else state | {"ends": ends}, progress, None
    done = by_problem(progress.done)
    found = {name: by_problem(getattr(progress, name)) for name in ("points", "values", "slack", "done")}
    if ends is None:
        ends = found | {"active": torch.arange(done.shape[1], device=done.device)}
    else:
        active = ends["active"]
        ended = ends["done"][:, active]
        done = done | ended
        ends = ends | {name: _overwrite(ends[name], active, ended, new) for name, new in found.items()}
    going = (~done.all(0)).nonzero().squeeze(1)
    if not len(going):
        values = ends["values"].double()
        return state, progress, Minima(ends["points"], values, ends["slack"].double(), (values < math.inf).sum(-1))
    if len(going) < done.shape[1]:
        state = state | {key: by_problem(x)[:, going].flatten(0, 1) for key, x in state.items() if torch.is_tensor(x)}
        ends["active"] = ends["active"][going]
    return state | {"ends": ends}, progress, None


def _overwrite(old: Tensor, active: Tensor, ended: Tensor, new: Tensor) -> Tensor:
    if len(old) > 1:
        new = torch.where(ended.view(*ended.shape, *[1] * (new.ndim - 2)), old[:, active], new)
    return old.index_copy(1, active, new)


def finish(solver: Solver, problem: Problem, state: State) -> Minima:
    """Run a round to its end."""
    minima = None
    while minima is None:
        state, _, minima = advance(solver, problem, state)
    return minima

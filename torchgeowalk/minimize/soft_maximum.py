"""BFGS on a soft maximum, which each island cools until it is the maximum."""

import torch
from torch import Tensor

from torchgeowalk.minimize.barrier import BarrierBFGS
from torchgeowalk.minimize.bfgs import BFGS
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import State
from torchgeowalk.numerics import TINY

FIRST_SOFTNESS = 80  # in deviations of the objective, for a first step of one extent
SOFTNESS_RANGE = 10  # islands start up to so many times harder, since each softness favours its own basins
COOLING = 0.25  # of the softness, each time that an island has nearly settled
SETTLED = 0.1  # of the softness: an island with less than this to gain has nearly settled
FIRST_LEAD = 0.1  # in deviations of the objective: the most that counts of a lead over the known minima
CLEAR_LEAD = 30  # tolerances, below which a lead may be the same minimum with more digits
GAP = 2  # softnesses by which the maximum at a soft minimum lies above the true minimum, at most


class SoftMaxBFGS(BFGS):
    """Minimises ``softness * logsumexp(terms / softness)``, which is the maximum ``f`` plus an ``excess``."""

    def init(self, problem: Problem, x: Tensor, step: float | Tensor, given: State | None = None) -> State:
        hardness = SOFTNESS_RANGE ** problem.random.uniform(len(x))
        softness = problem.per_island(problem.spread, len(x)) * FIRST_SOFTNESS * step / problem.extent / hardness
        return super().init(problem, x, step, {"softness": softness.to(hardness).clamp_min(TINY), "racing": True})

    def merit(self, state: State, scored: State) -> tuple[Tensor, Tensor]:
        f, g = super().merit(state, scored)
        return f + scored["excess"], g

    def review(
        self, problem: Problem, state: State, settled: Tensor, outlook: Tensor, gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        softness, f = state["softness"], state["f"].flatten()
        floor = (torch.finfo(softness.dtype).eps * f.abs()).clamp_min(TINY)
        cools = (settled | (gain < SETTLED * softness)) & (softness > floor)
        settled, outlook = super().review(problem, state, settled, outlook, gain)
        if cools.any():
            state["softness"] = torch.where(cools, COOLING * softness, softness)
            state["t"] = state["t"].masked_fill(cools.view(-1, 1, 1), 1)
            state["idle"] = state["idle"].masked_fill(cools, 0)
            state.update(self.score(problem, state, None))
        return settled & ~cools, outlook + GAP * softness

    def pointless(self, problem: Problem, state: State, f: Tensor, outlook: Tensor) -> Tensor:
        """An island stops once it has won or lost. A record gets its costly last digits when it is found again."""
        if not state["racing"]:
            return super().pointless(problem, state, f, outlook)
        best, ended, tolerance = problem.standings(len(f))
        lead = (ended - f).minimum(FIRST_LEAD * problem.per_island(problem.spread, len(f)))
        won, lost = lead > outlook.maximum(CLEAR_LEAD * tolerance), f - outlook > best + tolerance
        return super().pointless(problem, state, f, outlook) | won | lost

    def polish(self, problem: Problem, x: Tensor) -> State:
        return super().polish(problem, x) | {"racing": False}


class SoftMaxBarrierBFGS(SoftMaxBFGS, BarrierBFGS):
    """The same, along the walls of a region."""


def bfgs_for(problem: Problem) -> type[BFGS]:
    """With a barrier if the region's walls have normals, and on a soft maximum if the objective has terms."""
    if problem.objective.terms is None:
        return BarrierBFGS if problem.barrier else BFGS
    return SoftMaxBarrierBFGS if problem.barrier else SoftMaxBFGS

"""An objective that gives a different value each time. Its lowest value is luck, so means decide."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.minimize.archive import Minima
from torchgeowalk.minimize.cmaes import LocalCMAES
from torchgeowalk.minimize.objective import Objective, pick
from torchgeowalk.minimize.problem import Problem
from torchgeowalk.minimize.solver import Progress, State
from torchgeowalk.runtime.context import Stop

REPEATS = 128  # evaluations in the mean that scores a minimum, which leaves a tenth of the noise
CALLS = 32  # at most, for one mean: the noise may be shared within a call, so each is one sample
BUDGET_MEANS = 12  # that the budget must allow
AGREEMENT = 3  # standard errors within which means are the same
ROUGH_REPEATS, LEADS = 16, 3  # in the means that choose among small populations, and how many are chosen
SCOUTS, SCOUT_DIMENSIONS = 64, 256  # islands in the first exploration, and dimensions in all of them together
SCOUT_GENERATIONS, SCOUT_GENERATIONS_PER_DIMENSION = 40, 8  # enough to choose a basin


def mean(objective: Objective, x: Tensor, repeats: int) -> tuple[Tensor, Tensor]:
    """At points ``(problems, k, *shape)``, and its standard error."""
    calls = min(repeats, CALLS)
    copies = x.flatten(0, 1).repeat_interleave(repeats // calls, 0)
    values = torch.stack([objective(copies).values for _ in range(calls)]).view(calls, *x.shape[:2], -1)
    samples = values.double().nan_to_num(posinf=math.nan).nanmean(-1)
    centre, count = samples.nanmean(0), samples.isfinite().sum(0)
    error = ((samples - centre).square().nansum(0) / (count * (count - 1))).sqrt()
    return centre.nan_to_num(math.inf, math.inf), error.nan_to_num(math.inf, math.inf)


class Averaging:
    """Takes over the objective's best point, which from now on is the minimum with the lowest mean.

    It keeps back enough of the budget for one last ``step``, which scores the winner afresh: choosing it biased its
    mean.
    """

    def __init__(self, problem: Problem, state: dict[str, Any] | None = None) -> None:
        self.problem, self.objective = problem, problem.objective
        self.objective.noisy = True
        self.repeats = int(min(REPEATS, problem.remaining // BUDGET_MEANS))
        self.stderr = torch.full_like(self.objective.best, math.inf)
        #: The centre of a round that has not ended, which is the answer if none has.
        self.candidate: Tensor | None = self.objective.point
        self.done = not self.repeats
        vars(self).update(state or {})
        self.objective.context.budget -= 3 * self.repeats

    def follow(self, progress: Progress) -> None:
        if self.candidate is not None and len(progress.values) == self.objective.problems:
            valid = self.problem.manifold.per_point(progress.values < math.inf)
            self.candidate = torch.where(valid, progress.points, self.candidate)

    def assess(self, minima: Minima) -> Minima:
        """With means in place of the values."""
        counted, archive = minima.values < math.inf, self.problem.archive
        if not counted.any():
            return minima
        means, errors = mean(self.objective, minima.points, max(self.repeats, 1))
        means = means.masked_fill(~counted, math.inf)
        lowest, index = means.min(-1)
        better = lowest < archive.best
        point = torch.where(self.problem.manifold.per_point(better), pick(minima.points, index), self.objective.point)
        self.objective.replace_best(point, torch.where(better, lowest, self.objective.best))
        self.stderr = torch.where(better, pick(errors, index), self.stderr)
        # Some problems of a batch may have no noise.
        archive.tolerance = AGREEMENT * self.stderr + torch.finfo(point.dtype).eps ** 0.5 * self.problem.spread
        return minima._replace(values=means, slack=errors)

    def check_goal(self) -> None:
        """A mean may be below ``stop_below`` by luck, so it must be so by two standard errors."""
        goal = self.objective.stop_below
        if goal is not None and (self.objective.best + 2 * self.stderr <= goal).all():
            self.candidate = None
            raise Stop("stop_below")

    def step(self) -> None:
        self.objective.context.budget += 3 * self.repeats
        if self.candidate is not None:
            zero = torch.zeros_like(self.stderr)[:, None]
            points, means, errors, _ = self.assess(Minima(self.candidate[:, None], zero, zero, zero))
            # It counts as no island, since it may have been counted already.
            self.problem.archive.extend({"points": points, "values": means, "slack": errors, "count": zero.long()})
        means, errors = mean(self.objective, self.objective.point[:, None], 2 * self.repeats)
        self.objective.replace_best(self.objective.point, means[:, 0])
        self.stderr, self.done = errors[:, 0], True

    def own_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("repeats", "stderr", "candidate", "done")}

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.own_state(), "problem": self.problem.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state["own"])
        self.problem.load_state_dict(state["problem"])


@dataclass(frozen=True)
class Exploration(LocalCMAES):
    """Large populations all find the widest basin. Many small ones find the others, and the best few are polished."""

    rough = True

    def restart(self, problem: Problem, rounds: int, memory: State) -> State:
        count = max(4, min(SCOUTS, SCOUT_DIMENSIONS // problem.manifold.dim)) * 2 ** min(rounds, 2)
        return self.scatter(problem, count, math.inf)

    def done(self, problem: Problem, state: State, values: Tensor, spread: Tensor, step: Tensor) -> Tensor:
        late = state["generation"] >= SCOUT_GENERATIONS + SCOUT_GENERATIONS_PER_DIMENSION * problem.manifold.dim
        return super().done(problem, state, values, spread, step) | late

    def conclude(self, problem: Problem, state: State, minima: Minima) -> tuple[State, Minima]:
        means, errors = mean(problem.objective, minima.points, ROUGH_REPEATS)
        leads = means.argsort()[:, :LEADS]
        return state, Minima(pick(minima.points, leads), pick(means, leads), pick(errors, leads), minima.islands)

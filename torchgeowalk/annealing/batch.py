"""Many problems at once. Their functions need a fixed shape, so all problems take the same rounds of searches."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.annealing.minimum import Minimum
from torchgeowalk.annealing.run import Groundwork
from torchgeowalk.calls import Call
from torchgeowalk.search import Descent, Recombination
from torchgeowalk.search.base import deviation
from torchgeowalk.search.objective import BatchObjective
from torchgeowalk.smc import take

#: With no limit from the user, problems that are still unsettled after so many rounds are given up.
ROUNDS = 12


class BatchRun(Groundwork):
    objective: BatchObjective

    def __init__(self, call: Call, init: Tensor | None, limited: bool, budget: float, stop_below: float | None) -> None:
        super().__init__(call, init, limited)
        self.objective = BatchObjective(call.driver, call.target, self.home, budget, stop_below)
        #: For each problem: the values at which its islands ended, how close values agree, and their deviation.
        self.ends = self.ranges.new_zeros(self.problems, 0)
        self.tolerance = self.spread = self.ranges

    def survey(self, gradient: bool | str) -> bool:
        x = self.draw(max(8, self.choice)).unflatten(0, (self.problems, -1))
        x = x if self.init is None else torch.cat([self.init, x], 1)
        values = self.objective.measure(x.flatten(0, 1)).view(self.problems, -1)
        self.ranges = (values.nan_to_num(posinf=-math.inf).amax(-1) - self.bests).nan_to_num(0, 0, 0)
        self.spread = deviation(values).double()
        self.probe(x, gradient)
        self.check_repeats(self.spread)
        return True

    def screen(self, count: int) -> Tensor:
        """``count`` starts for each problem, each the best of several draws. The first round's include ``init``."""
        # Far more draws than starts would cost a batch more than they save.
        choice = min(self.choice, 8)
        x = self.draw(count * choice)
        values = self.objective(x).values.view(self.problems, 1, -1)
        highest = values.nan_to_num(posinf=-math.inf).amax((1, 2))
        self.ranges = torch.maximum(self.ranges, (highest - self.bests).nan_to_num(0, 0, 0))
        picks = values.argsort(-1)[..., :count]
        if self.ends.shape[1]:  # some start blind, since the rest all favour basins that are low and wide
            picks[..., count - count // 2 :] = torch.arange(count // 2, device=picks.device)
        x = take(x.unflatten(0, values.shape), picks)[:, 0]
        if not self.ends.shape[1]:
            given = self.objective.point[:, None] if self.init is None else self.init[:, : max(1, count // 2)]
            x = torch.cat([given, x], 1)[:, :count]
        return x.flatten(0, 1)

    def add(self, values: Tensor) -> None:
        self.ends = torch.cat([self.ends, values.view(self.problems, -1)], 1)
        self.calibrate()

    def calibrate(self) -> None:
        self.tolerance = self.tolerances(self.spread)

    def agreement(self) -> tuple[Any, int]:
        # Where every value has been the same, agreement is no evidence.
        varied = (self.ranges > 0)[:, None]
        return ((self.ends <= (self.bests + self.tolerance)[:, None]) & varied).sum(-1).cpu(), self.ends.shape[1]

    def minimum(self, reason: str, converged: Any) -> Minimum:
        point, value = self.objective.point.clone(), self.objective.value.clone()
        counts = self.engine.evaluations, *self.agreement()
        return Minimum(point, value, 0.0, converged, reason, *counts, (), self.history(value))


class Round:
    """Islands for every problem, which go on together until the last is done."""

    def __init__(self, run: BatchRun, search: Descent | Recombination, count: int) -> None:
        self.search, self.count = search, count
        self.lowest = run.ranges.new_full((run.problems * count,), math.inf)
        self.done = torch.zeros_like(self.lowest, dtype=torch.bool)

    def stage(self, run: BatchRun) -> bool:
        search = self.search
        ended = torch.cat([run.ends, torch.full_like(run.ranges, math.inf)[:, None]], 1).amin(-1)
        record, ended, tolerance = (part.repeat_interleave(self.count) for part in (run.bests, ended, run.tolerance))
        if isinstance(search, Descent):
            search.stage(record, ended, tolerance)
            values, self.lowest, finished, spread = search.values, search.values, search.finished, run.spread
        else:
            values = search.run(run.objective, run.cloud_limit)[1]
            lowest, deviations = values.amin(-1), deviation(values)
            self.lowest = torch.minimum(self.lowest, lowest)
            self.done = self.done | search.spent(lowest, deviations, record, ended, tolerance)
            finished, spread = bool(self.done.all()), deviations.view(run.problems, -1).mean(-1).double()
        temperature = spread / math.sqrt(run.manifold.dim / 2)
        run.report("descend" if isinstance(search, Descent) else "recombine", temperature, values)
        if finished:
            run.add(self.lowest)
        return finished


def polish(run: BatchRun, x: Tensor, length: float) -> Round:
    """From the points ``(problems * count, *shape)`` to the minima below them."""
    search: Descent | Recombination
    if run.descends:
        search = run.descent(x, length)
    else:
        size = min(run.cloud_size(), 7 + int(3 * math.log(run.manifold.dim)))
        search = Recombination.start(run.manifold, x, size, length / math.sqrt(run.manifold.dim))
    return Round(run, search, len(x) // run.problems)


class Rounds:
    """Local searches from screened starts, and between them wide clouds, until every problem is settled."""

    def __init__(self, run: BatchRun) -> None:
        self.rounds = self.clouds = 0
        self.round: Round | None = None

    def stage(self, run: BatchRun) -> str | None:
        self.round = self.round or self._begin(run)
        if not self.round.stage(run):
            return None
        self.round, self.rounds = None, self.rounds + 1
        goal = run.objective.stop_below
        settled = run.settled(*run.agreement())
        if settled.all() and goal is None:
            return "agreement"
        return "stalled" if self.rounds >= ROUNDS and not run.limited else None

    def _begin(self, run: BatchRun) -> Round:
        manifold = run.manifold
        fits = max(1, 2**24 // (run.problems * manifold.noise_size * min(manifold.noise_size, 256)))
        if (self.rounds > 3 and self.rounds % 2 == 0) if run.descends else (self.rounds % 2 == (manifold.dim < 8)):
            count, size = min(2, fits), run.cloud_size(0.6 * self.clouds)
            self.clouds += 1
            return Round(run, Recombination.start(manifold, run.screen(count), size, 0.7 * run.step), count)
        wanted = min(32, max(8, run.ends.shape[1])) if run.descends else max(1, min(8, 32 // manifold.dim))
        affordable = run.objective.left / (50 + 5 * manifold.dim) / (1 if run.descends else 10)
        count = int(max(1, min(run.walkers if run.walkers and run.descends else wanted, fits, affordable)))
        return polish(run, run.screen(count), run.stride)

"""Annealing an objective that gives a different value each time. Its lowest value is luck, so means decide."""

import contextlib
import math

import torch
from torch import Tensor

from torchgeowalk.annealing.run import PATIENCE, Run
from torchgeowalk.annealing.tally import Tally
from torchgeowalk.search import Finished, Objective, Recombination

#: Evaluations in the mean that scores a candidate.
REPEATS = 128


class Averaging:
    """Ever larger clouds, whose centres average the noise away, until their means agree.

    Large clouds all find the widest basin. So before their agreement counts, many small ones explore, and those that
    end as low as the record each grow into a large one.

    The run's record holds the best candidate and its mean. The winner is scored afresh, since choosing it biased that.
    """

    #: How often small clouds have explored, whether they are now, and whether they have since the last wide cloud.
    explorations, exploring, explored = 0, False, False
    #: Where the best of them ended.
    leads: tuple[Tensor, ...] = ()

    def __init__(self, run: Run) -> None:
        record = run.objective
        self.repeats = int(min(REPEATS, record.left // 12))
        self.objective = Objective(run.engine, run.call.target, record.home, record.budget - 3 * self.repeats)
        self.objective.width, self.centre = record.width, record.point
        self.cloud: Recombination | None = None
        run.tally, run.stderr = Tally(), math.inf

    def stage(self, run: Run) -> str | None:
        try:
            reason = self._search(run) if self.repeats else "max_evaluations"
        except Finished as finished:
            reason = finished.args[0]
        if reason is None or not self.repeats:
            return reason
        deadline, run.engine.deadline, self.objective.budget = run.engine.deadline, math.inf, run.objective.budget
        with contextlib.suppress(Finished):
            if reason in ("max_evaluations", "max_seconds"):
                self._score(run)
            run.objective.value, run.stderr = self._mean(run.objective.point, 2 * self.repeats)
        run.engine.deadline = deadline
        return reason

    def _search(self, run: Run) -> str | None:
        record, tally = run.objective, run.tally
        cloud = self.cloud = self.cloud or self._begin(run)
        points, values = cloud.run(self.objective, run.cloud_limit)
        if not self.exploring and values[0, 0] < math.inf:
            self.centre = points[0, 0]
        run.report("recombine", float(cloud.temperature.mean()), values, step=cloud.step)
        if self.exploring:
            if cloud.finished().all() or cloud.stages >= 40 + 8 * run.manifold.dim:
                self.cloud, self.leads = None, self._leads(run, points[:, 0])
            if self.cloud or self.leads:
                return None
        elif not cloud.finished():
            return None
        else:
            self.cloud = None
            self._score(run)
        if record.stop_below is not None and record.value + 2 * run.stderr <= record.stop_below:
            return "stop_below"
        if record.stop_below is None and self.explored and tally.at(record.value) >= run.quorum:
            return "agreement"
        return "stalled" if not run.limited and run.engine.evaluations > 3 * PATIENCE else None

    def _begin(self, run: Run) -> Recombination:
        manifold, tally = run.manifold, run.tally
        wanted = tally.islands >= run.quorum and not self.leads and not self.explored
        self.exploring, self.explored = wanted, wanted or bool(self.leads)
        if self.exploring:
            count = max(4, min(64, 256 // manifold.dim)) << min(self.explorations, 2)
            self.explorations += 1
            steps = run.step * 0.3 * 10 ** -run.random.uniform(count)
            return Recombination.start(manifold, run.draw(count), min(run.cloud_size(), 12), steps)
        if self.leads:
            x, self.leads = self.leads[0], self.leads[1:]
            return Recombination.start(manifold, x[None], run.cloud_size(2), 0.05 * run.step)
        return Recombination.start(manifold, run.draw(1), run.cloud_size(min(tally.islands, 5)), 0.7 * run.step)

    def _leads(self, run: Run, x: Tensor) -> tuple[Tensor, ...]:
        """The lowest few of the points, unless they are clearly above the record."""
        values = torch.stack([self.objective(x).values for _ in range(16)]).double()
        means, errors = values.mean(0), values.std(0) / 4
        order = means.argsort()[: run.quorum]
        return x[order[(means - 3 * errors)[order] < run.tally.best + run.tally.tolerance]].unbind()

    def _score(self, run: Run) -> None:
        record, tally = run.objective, run.tally
        mean, error = self._mean(self.centre, self.repeats)
        if mean < tally.best:
            record.point, record.value, run.stderr, tally.tolerance = self.centre, mean, error, 3 * error
        values = torch.tensor([mean, error], dtype=torch.float64, device="cpu")
        tally.add(tally.enrol(1), self.centre[None], values[:1], values[1:])

    def _mean(self, x: Tensor, repeats: int) -> tuple[float, float]:
        """And its standard error. The noise may be shared within a call, so each of several calls is one sample."""
        calls = min(repeats, 32)
        copies = x.expand(repeats // calls, *x.shape)
        values = torch.stack([self.objective(copies).values for _ in range(calls)])
        means = values.double().nan_to_num(posinf=math.nan).nanmean(-1)
        means = means[means.isfinite()]
        if len(means) < 2:
            return float(means[0]) if len(means) else math.inf, math.inf
        return float(means.mean()), float(means.std()) / math.sqrt(len(means))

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

    The run's record holds the best candidate and its mean. The winner is scored afresh, since choosing it biased that.
    """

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
        if self.cloud is None:
            size = run.cloud_size(min(tally.islands, 5))
            self.cloud = Recombination.start(run.manifold, run.draw(1), size, 0.7 * run.step)
        points, values = self.cloud.run(self.objective, run.cloud_limit)
        self.centre = points[0, 0] if values[0, 0] < math.inf else self.centre
        run.report("recombine", float(self.cloud.temperature), values, step=self.cloud.step)
        if not self.cloud.finished():
            return None
        self.cloud = None
        self._score(run)
        if record.stop_below is not None and record.value + 2 * run.stderr <= record.stop_below:
            return "stop_below"
        if record.stop_below is None and tally.at(record.value) >= run.quorum:
            return "agreement"
        return "stalled" if not run.limited and run.engine.evaluations > PATIENCE else None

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

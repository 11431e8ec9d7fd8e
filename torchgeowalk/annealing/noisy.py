"""Annealing an objective that gives a different value each time. Its lowest value is luck, so means decide."""

import contextlib
import itertools
import math

import torch
from torch import Tensor

from torchgeowalk.annealing.portfolio import PATIENCE
from torchgeowalk.annealing.run import Run
from torchgeowalk.annealing.strategies import cloud_size
from torchgeowalk.search import Finished, Objective, Recombination
from torchgeowalk.search.recombination import REVIEW

#: Evaluations in the mean that scores a candidate.
REPEATS = 128


def _mean(objective: Objective, x: Tensor, repeats: int) -> tuple[float, float]:
    """And its standard error. The noise may be shared within a call, so each of several calls is one sample."""
    calls = min(repeats, 32)
    copies = x.expand(repeats // calls, *x.shape)
    values = torch.stack(
        [objective(copies).values.double().nan_to_num(posinf=math.nan).nanmean() for _ in range(calls)]
    )
    values = values[values.isfinite()]
    if len(values) < 2:
        return float(values[0]) if len(values) else math.inf, math.inf
    return float(values.mean()), float(values.std()) / math.sqrt(len(values))


def search(run: Run, limited: bool) -> str:
    """Ever larger clouds, whose centres average the noise away, until their means agree.

    The run's record holds the best candidate and its mean. The winner is scored afresh, since choosing it biased that.
    """
    record, engine, tally = run.objective, run.engine, run.tally
    repeats = int(min(REPEATS, record.left // 12))
    objective = Objective(engine, run.call.target, record.home, record.budget - 3 * repeats)
    tally.lowest, tally.ends, tally.best = [], {}, math.inf
    run.stderr, centre, reason = math.inf, record.point, "agreement"
    if not repeats:
        raise Finished("max_evaluations")

    def score(x: Tensor) -> None:
        mean, error = _mean(objective, x, repeats)
        if mean < tally.best:
            record.point, record.value, run.stderr, tally.tolerance = x, mean, error, 3 * error
        values = torch.tensor([mean, error], dtype=torch.float64, device="cpu")
        tally.add(tally.enrol(1), x[None], values[:1], values[1:])

    try:
        for restarts in itertools.count():
            cloud = Recombination.start(run.manifold, run.screen(1), cloud_size(run, min(restarts, 5)), 0.7 * run.step)
            while not cloud.stages or not cloud.finished():
                for _ in range(REVIEW):
                    points, values = cloud.stage(objective, limit=run.step if run.manifold.compact else None)
                    centre = points[0, 0] if values[0, 0] < math.inf else centre
                run.report("recombine", float(cloud.temperature), values, step=cloud.step)
            score(centre)
            if record.stop_below is not None and record.value + 2 * run.stderr <= record.stop_below:
                reason = "stop_below"
                break
            if record.stop_below is None and tally.at(record.value) >= run.quorum:
                break
            if not limited and engine.evaluations > PATIENCE:
                reason = "stalled"
                break
    except Finished as finished:
        reason = finished.args[0]
    objective.budget, engine.deadline = record.budget, math.inf
    with contextlib.suppress(Finished):
        if reason in ("max_evaluations", "max_seconds"):
            score(centre)
        record.value, run.stderr = _mean(objective, record.point, 2 * repeats)
    return reason

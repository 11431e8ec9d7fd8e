"""Searches that the run advances a stage at a time. They hold plain data, so a checkpoint can record them."""

import itertools
import math

import torch
from torch import Tensor

from torchgeowalk.annealing.run import Run
from torchgeowalk.search import Recombination, Tempering
from torchgeowalk.search.base import deviation
from torchgeowalk.search.recombination import REVIEW


class Task:
    def stage(self, run: Run) -> bool:
        """Advance, and return whether that was the last stage."""
        raise NotImplementedError


class Clouds(Task):
    """Recombination, until each island has settled or is clearly no better than the best.

    With ``hasty``, clouds that have chosen their basin are left to ``run.errands``. The last digits can take far
    longer than the choice did, and a restart may make them moot.
    """

    def __init__(self, search: Recombination, islands: list[int], hasty: bool = False) -> None:
        self.search, self.islands, self.hasty = search, islands, hasty

    def stage(self, run: Run) -> bool:
        search, tally, objective = self.search, run.tally, run.objective
        points, values = search.run(objective, run.cloud_limit)
        spread = deviation(values)
        run.report("recombine", float(spread.mean()) / math.sqrt(run.manifold.dim / 2), values, step=search.step)
        lowest, best = values.min(-1)
        done = search.spent(lowest, spread, objective.value, tally.best, tally.tolerance)
        if done.any():
            ended = done.tolist()
            ends = points[torch.arange(len(best), device=best.device), best]
            tally.add(list(itertools.compress(self.islands, ended)), ends[done], lowest[done], 5 * spread[done])
            self.islands = [island for island, over in zip(self.islands, ended, strict=True) if not over]
            search.keep(~done)
        if self.islands and self.hasty and len(run.errands) < 2 and 0 < spread[~done].max() < 2e-3 * run.spread:
            search.resize(min(search.walkers, run.cloud_size()))
            run.errands.append(Clouds(search, self.islands))
            return True
        return not self.islands


class Quench(Task):
    """Descents from each of ``x``. Those that will not get below their ``bar``, by default the record, are dropped."""

    def __init__(
        self, run: Run, x: Tensor, islands: list[int], length: float, temperature: float, bar: Tensor | None = None
    ) -> None:
        self.descent = run.descent(x, length)
        self.islands, self.temperature, self.bar = islands, temperature, bar

    def stage(self, run: Run) -> bool:
        descent, tally = self.descent, run.tally
        descent.stage(run.objective.value if self.bar is None else self.bar, tally.best, tally.tolerance)
        run.report("descend", self.temperature, descent.values)
        if descent.finished:
            tally.add(self.islands, descent.points, descent.values, descent.slack)
        return descent.finished


def polish(run: Run, x: Tensor, islands: list[int], temperature: float = 0.0) -> Task:
    """Takes each island from its point to the minimum below it."""
    if run.descends:
        return Quench(run, x, islands, 0.1 * run.step, temperature)
    return Clouds(Recombination.start(run.manifold, x, run.cloud_size(), 0.01 * run.step), islands)


class Cooling(Task):
    """Population annealing until each island has chosen its basin, then a polish."""

    def __init__(self, search: Tempering) -> None:
        self.search = search
        self.ending: Task | None = None

    def stage(self, run: Run) -> bool:
        if self.ending is not None:
            return self.ending.stage(run)
        search = self.search
        for _ in range(REVIEW):
            points, values = search.stage(run.objective)
        temperature = float(search.temperature.amin())
        run.report("anneal", temperature, values, step=search.step)
        cold = search.finished() | (search.step < 0.01 * run.step) | (search.temperature < 1e-9 * run.spread)
        if cold.all() or search.stages > 400 * REVIEW:
            best = points[torch.arange(len(points), device=points.device), values.argmin(-1)]
            self.ending = polish(run, best, run.tally.enrol(len(best)), temperature)
        return False

"""Chooses how a run is to search, and advances it until it ends."""

import math
from dataclasses import dataclass

import torch

from torchgeowalk.annealing import batch, ranks, tasks
from torchgeowalk.annealing.batch import BatchRun, Rounds
from torchgeowalk.annealing.classical import Classical
from torchgeowalk.annealing.noisy import Averaging
from torchgeowalk.annealing.portfolio import Portfolio
from torchgeowalk.annealing.run import Noisy, Run
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.schedules import Fixed, GoyalShetty, Schedule
from torchgeowalk.search import Finished


@dataclass(frozen=True)
class Request:
    kernel: Kernel | None
    schedule: Schedule
    gradient: bool | str

    @property
    def classical(self) -> bool:
        return self.kernel is not None or isinstance(self.schedule, Fixed)


def drive(run: Run | BatchRun, request: Request) -> None:
    """Until ``run.reason`` is set, on every rank. The journal records the run between stages."""
    engine, meeting = run.engine, 0
    try:
        while run.reason is None:
            _stage(run, request)
            engine.journal.mark("run", run, always=run.reason is not None)
            if engine.evaluations >= meeting + ranks.INTERVAL and run.reason is None:
                meeting = engine.evaluations
                ranks.meet(run)
    except KeyboardInterrupt:
        if not (run.bests < math.inf).all():
            raise
        run.reason = "interrupted"
    while not ranks.meet(run):
        pass
    ranks.pool(run)


def _stage(run: Run | BatchRun, request: Request) -> None:
    try:
        if run.plan is None:
            _begin(run, request)
        elif isinstance(run.plan, Classical):
            if run.plan.stage(run, request.schedule):
                _end_cooling(run, run.plan, request.schedule)
        elif isinstance(run.plan, tasks.Task | batch.Round):
            if run.plan.stage(run):  # type: ignore[arg-type]
                run.calibrate()
                run.reason = "schedule"
        else:
            run.reason = run.plan.stage(run)
    except Finished as finished:
        run.reason = finished.args[0]
    except Noisy:
        if request.classical or isinstance(run, BatchRun):
            raise ValueError(
                "objective gave two values for one point. Make it deterministic; or leave out batch, kernel and "
                "schedule, and the run will average the noise."
            ) from None
        run.plan = Averaging(run)


def _begin(run: Run | BatchRun, request: Request) -> None:
    if not run.survey(request.gradient):
        run.reason = "flat"
    elif request.classical:
        run.plan = Classical(run, request.kernel or GeodesicWalk(), request.schedule)
    else:
        run.plan = Rounds(run) if isinstance(run, BatchRun) else Portfolio(run)


def _end_cooling(run: Run | BatchRun, plan: Classical, schedule: Schedule) -> None:
    """Polish the islands if there are gradients and this is not the paper's algorithm. Otherwise count them."""
    x, values = plan.ends()
    islands = len(x) // run.problems
    # One lucky trial says little. The paper promises success for most of them.
    if plan.paper:
        run.quorum = min(max(run.quorum, islands // 2), islands)
    if run.gradient and not plan.paper:
        if isinstance(run, BatchRun):
            run.plan = batch.polish(run, x, 0.1 * run.step)
        else:
            run.plan = tasks.polish(run, x, run.tally.enrol(islands), float(plan.temperature))
        return
    # At equilibrium, walkers lie up to this far above their minimum.
    margin = run.manifold.dim * plan.temperature
    margin = torch.full_like(margin, schedule.epsilon) if isinstance(schedule, GoyalShetty) else margin
    if isinstance(run, BatchRun):
        run.add(values)
        run.tolerance = torch.maximum(run.tolerance, margin)
    else:
        run.tally.add(run.tally.enrol(islands), x, values, torch.zeros_like(values))
        run.calibrate()
        run.tally.tolerance = max(run.tally.tolerance, float(margin))
    run.reason = "schedule"

"""Each rank of a process group anneals by itself. They meet now and then, and pool their islands at the end."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchgeowalk.annealing.batch import BatchRun
from torchgeowalk.annealing.run import Run
from torchgeowalk.annealing.tally import Tally

#: Evaluations between meetings, at which a rank learns that another has reached ``stop_below`` or failed.
INTERVAL = 10_000
#: Of the ranks' reasons, the first of these is the run's.
_PRECEDENCE = ["stop_below", "interrupted", "unbounded", "max_seconds", "max_evaluations", "stalled"]


def meet(run: Run | BatchRun) -> bool:
    """Returns whether every rank has ended. Each rank calls this until then."""
    reasons = run.call.driver.ranks.gather(run.reason)
    run.reason = run.reason or next((reason for reason in _PRECEDENCE[:2] if reason in reasons), None)
    return all(reasons)


def pool(run: Run | BatchRun) -> None:
    """Give every rank's run the same record, islands, history and count."""
    team, objective = run.call.driver.ranks, run.objective
    if team.size == 1:
        return

    def everyone(value: Any) -> list[Any]:
        sent = tree_map_only(Tensor, lambda tensor: tensor.cpu().clone(), value)
        return tree_map_only(Tensor, lambda tensor: tensor.to(run.home.device), team.gather(sent))

    reasons, counts, points, values, stages = zip(
        *everyone([run.reason, run.engine.evaluations, objective.point, objective.value, run.stages]), strict=True
    )
    run.engine.evaluations = sum(counts)
    if isinstance(run, BatchRun):
        run.objective.value, winners = torch.stack(values).min(0)
        objective.point = torch.stack(points)[winners, torch.arange(run.problems, device=winners.device)]
        ends, tolerances, ranges = zip(*everyone([run.ends, run.tolerance, run.ranges]), strict=True)
        run.ends, run.ranges = torch.cat(ends, 1), torch.stack(ranges).amax(0)
        run.tolerance, winner = torch.stack(tolerances).gather(0, winners[None])[0], 0
    else:
        winner = min(range(team.size), key=lambda rank: values[rank])
        objective.point, objective.value = points[winner], values[winner]
        tallies = everyone([run.tally.lowest, list(run.tally.ends.items()), run.tally.tolerance, run.stderr])
        run.tally = tally = Tally()
        tally.tolerance, run.stderr = tallies[winner][2:]
        for lowest, ends, _, _ in tallies:
            tally.ends |= {len(tally.lowest) + island: end for island, end in ends}
            tally.lowest += lowest
        tally.best = min(tally.lowest, default=math.inf)
    run.stages = list(stages[winner])
    run.reason = next((reason for reason in _PRECEDENCE if reason in reasons), reasons[winner])
    run.quorum = max(team.gather(run.quorum))

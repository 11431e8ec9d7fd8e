"""The default run: strategies share the evaluations, and the one that holds the record gets most."""

import math
from dataclasses import dataclass

import torch

from torchgeowalk.annealing import strategies
from torchgeowalk.annealing.run import RUNNERS_UP, Run
from torchgeowalk.search import Descent

#: Effort is counted in evaluations, of which one with a gradient counts as this many.
GRADIENT = 3
#: With no limit from the user, a run gives up after so much effort without progress, and after so much in all.
PATIENCE, LIMIT = 200_000, 3_000_000
#: How many islands must find a value before it is trusted.
QUORUM = 3


@dataclass
class _Member:
    strategy: strategies.Strategy
    #: Its share of the effort while another holds the record, against 1 for the holder.
    share: float
    #: Effort so far, each part divided by the share at the time. The member with least goes next.
    clock: float = 0.0


def search(run: Run, limited: bool) -> str:
    """Search until the islands agree or, unless the user has ``limited`` the run, until it stalls. Returns which."""
    objective, tally = run.objective, run.tally
    if run.gradient:
        # A descent cannot follow a wall that it cannot see.
        share = 0.06 if objective.region is None or (run.barrier and not objective.region.has_oracle) else 1.0
        members = [_Member(strategies.hopping(run), 0.5), _Member(strategies.wide_clouds(run), 2 * share)]
        members.append(_Member(strategies.tempering(run), share / 2))
    else:
        members = [_Member(strategies.wide_clouds(run), 0.6), _Member(strategies.tempering(run), 0.15)]
        members.append(_Member(strategies.narrow_clouds(run), min(1.0, 0.08 + 4 / run.manifold.dim**1.5)))
    # The first round runs alone: on an easy problem, it is all that is needed.
    holder = members[0]
    while not next(holder.strategy):
        pass
    record, effort = objective.value, _effort(run)
    found = effort
    run.calibrate()
    while objective.value > -math.inf:
        member = min(members, key=lambda member: member.clock)
        before, lowest = effort, objective.value
        finished = next(member.strategy)
        effort = _effort(run)
        member.clock += (effort - before) / max(member.share, member is holder)
        if objective.value < lowest - tally.tolerance:
            holder = member
        if not finished:
            continue
        if objective.value < record - tally.tolerance:
            record, found = objective.value, effort
            run.calibrate()
        if objective.stop_below is None and effort > 2.5 * found and _settled(run):
            break
        if not limited and effort > min(max(PATIENCE, 4 * found), LIMIT):
            return "stalled"
    if run.gradient and objective.value > -math.inf:
        _finish_runners_up(run)
    return "agreement"


def _effort(run: Run) -> float:
    return run.engine.evaluations + (GRADIENT - 1) * run.objective.gradients


def _settled(run: Run) -> bool:
    """Whether the best value has a quorum, after enough islands that a better basin would probably have shown."""
    agreeing, islands = run.tally.at(run.objective.value), run.tally.islands
    enough = 64 if run.gradient else max(6, min(64, 240 // run.manifold.dim))
    return agreeing >= QUORUM and islands >= (max(enough // 4, 4) if agreeing == islands else enough)


def _finish_runners_up(run: Run) -> None:
    """Descents that could not win were cut short. Complete the best of them."""
    tally = run.tally
    losers = tally.losers()[: 2 * RUNNERS_UP]
    if not losers:
        return
    descent = Descent(run.objective, torch.stack([end.point for _, end in losers]), 0.01 * run.step, run.barrier)
    while not descent.finished and descent.stages < 20 + run.manifold.dim:
        descent.stage(record=tally.best, tolerance=tally.tolerance / 4)
    tally.ends.clear()
    for island, _ in losers:
        tally.lowest[island] = math.inf
    tally.add([island for island, _ in losers], descent.points, descent.values, descent.slack)

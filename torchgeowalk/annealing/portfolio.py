"""The default run: strategies share the evaluations, and the one that holds the record gets most."""

import math
from dataclasses import dataclass

from torchgeowalk.annealing import runners_up, strategies
from torchgeowalk.annealing.run import Run

#: With no limit from the user, a run gives up after so much effort without progress, and after so much in all.
PATIENCE, LIMIT = 300_000, 3_000_000


@dataclass
class _Member:
    strategy: strategies.Strategy
    #: Its share of the effort while another holds the record, against 1 for the holder.
    share: float
    #: Effort so far, each part divided by the share at the time. The member with least goes next.
    clock: float = 0.0
    #: Whether a record makes it the holder. Not if it only refines what others have found.
    leads: bool = True


def _members(run: Run) -> list[_Member]:
    """The first is the favourite. The others start late, by what a first stage costs them."""
    if run.gradient:
        clouds = 0.06 if run.descends else 0.6
        shares = {strategies.hopping: 0.5, strategies.wide_clouds: clouds, strategies.tempering: 0.02}
    else:
        narrow = min(1.0, 0.05 + 4 / run.manifold.dim**2)
        shares = {strategies.wide_clouds: 0.6, strategies.narrow_clouds: narrow, strategies.tempering: 0.1}
    members = [_Member(strategy(run), share, 300 / share) for strategy, share in shares.items()]
    members[0].clock = 0
    members.append(_Member(strategies.jumps(run), 0.03 if run.gradient else 0.4, 1e4 * run.gradient, leads=False))
    return members


def search(run: Run, limited: bool) -> str:
    """Search until the islands agree or, unless the user has ``limited`` the run, until it stalls. Returns which."""
    objective, tally, members = run.objective, run.tally, _members(run)
    # The first round runs alone: on an easy problem, it is all that is needed.
    holder = members[0]
    while not next(holder.strategy):
        pass
    record, found, calibrated, reason = objective.value, objective.effort, objective.value, "agreement"
    run.calibrate()
    most = min(0.25, 6 / run.manifold.dim) if run.gradient else 0.25  # values say little in many dimensions
    errands = _Member(_errands(run), 1.0, leads=False)
    while objective.value > -math.inf:
        member = min(members, key=lambda member: member.clock)
        if run.errands and errands.clock <= member.clock:
            member = errands
        effort, lowest = objective.effort, objective.value
        finished = next(member.strategy)
        errands.clock = errands.clock if run.errands else member.clock
        # The longer the holder goes without a record, the more the others are worth a try.
        doubt = min(most, member.share * (objective.effort / (2 * found + 30_000)) ** 2)
        member.clock += max(objective.effort - effort, 100) / max(member.share, doubt, member is holder)
        if objective.value < lowest - tally.tolerance and member.leads:
            holder = member
        if not finished:
            continue
        if objective.value < calibrated - tally.tolerance / 4:
            run.calibrate()
            calibrated = objective.value
        if objective.value < record - tally.tolerance:
            record, found = objective.value, objective.effort
        if not run.errands and objective.value < tally.best - tally.tolerance and member is holder:
            # The record is a point that some walker only passed through.
            run.errands.append(strategies.polish(run, objective.point[None], tally.enrol(1), 0.003 * run.step, 0.0))
        if objective.stop_below is None and objective.effort > 2 * found and _settled(run):
            break
        if not limited and objective.effort > min(max(PATIENCE, 3 * found), LIMIT):
            reason = "stalled"
            break
    while run.errands and objective.value > -math.inf:
        next(errands.strategy)
    if objective.value > -math.inf:
        runners_up.confirm(run)
    return reason


def _errands(run: Run) -> strategies.Strategy:
    while True:
        yield from run.errands[0]
        del run.errands[0]
        yield True


def _settled(run: Run) -> bool:
    """Whether the best value has a quorum, after enough islands that a better basin would probably have shown."""
    agreeing, islands = run.tally.at(run.objective.value), run.tally.islands
    enough = 64 if run.gradient else max(5, min(48, 120 // run.manifold.dim))
    return agreeing >= run.quorum and islands >= (enough // 4 if agreeing == islands else enough)

"""The default run: strategies share the evaluations, and the one that holds the record gets most."""

import math

from torchgeowalk.annealing import runners_up
from torchgeowalk.annealing.run import LIMIT, PATIENCE, Run
from torchgeowalk.annealing.strategies import Errands, Hopping, Jumps, NarrowClouds, Populations, Strategy, WideClouds
from torchgeowalk.annealing.tasks import polish
from torchgeowalk.search import Recombination

#: Effort that is always spent on a light objective with gradients, which takes only a few wide calls.
_THOROUGH = 12_000


class Portfolio:
    """Searches until the islands agree or, unless the user has limited the run, until it stalls."""

    def __init__(self, run: Run) -> None:
        self.members: list[Strategy]
        if run.gradient:
            rival = 0.02 * min(1, 100 / run.manifold.dim)
            clouds = WideClouds(3 * rival if run.descends else 0.6)
            self.members = [Hopping(0.5, 0), clouds, Populations(rival), Jumps(1.5 * rival)]
        else:
            narrow = min(1.0, 0.05 + 4 / run.manifold.dim**2)
            self.members = [WideClouds(0.6, 0), NarrowClouds(narrow), Populations(0.1), Jumps(0.4, 0)]
        self.favourite, self.errands = self.members[0], Errands(1.0, 0)
        #: The last real record, the effort that it took, and the value at which the tolerance was measured.
        self.record, self.found, self.calibrated = math.inf, 0, math.inf
        self.verdict: str | None = None

    def stage(self, run: Run) -> str | None:
        """Advance, and return why the run has ended, if it has."""
        if run.objective.value == -math.inf:
            return "unbounded"
        if not self.members[0].rounds:  # the first round runs alone: on an easy problem, it is all that is needed
            if self.favourite.stage(run):
                self._review(run, self.favourite)
        elif self.verdict is None:
            self._turn(run)
        elif run.errands:
            self.errands.stage(run)
        else:
            runners_up.confirm(run)
            _unjam(run)
            if self.verdict == "stalled" or run.tally.at(run.objective.value) >= run.quorum:
                return self.verdict
            self.verdict = None  # a better minimum has turned up, and needs its own quorum
            self._review(run, self.errands)
        return None

    def _turn(self, run: Run) -> None:
        objective, errands = run.objective, self.errands
        member = min(self.members, key=lambda member: member.clock)
        if not run.errands:
            errands.clock = member.clock
        elif errands.clock <= member.clock:
            member = errands
        effort, lowest = objective.effort, objective.value
        ended = member.stage(run)
        # The longer the favourite goes without a record, the more the others are worth a try. But in many
        # dimensions, values alone are a poor rival to gradients.
        doubt = member.share * (objective.effort / (2 * self.found + 30_000)) ** 2
        doubt = min(doubt, 0.25, 6 / run.manifold.dim if run.gradient else 1)
        member.clock += max(objective.effort - effort, 100) / max(member.share, doubt, member is self.favourite)
        if objective.value < lowest - run.tally.tolerance and member.leads:
            self.favourite = member
        if ended:
            self._review(run, member)

    def _review(self, run: Run, member: Strategy) -> None:
        objective, tally = run.objective, run.tally
        if -math.inf < objective.value < self.calibrated - tally.tolerance / 4:
            run.calibrate()
            self.calibrated = objective.value
        if objective.value < self.record - tally.tolerance:
            self.record, self.found = objective.value, objective.effort
        if not run.errands and objective.value < tally.best - tally.tolerance and member is self.favourite:
            # The record is a point that some walker only passed through.
            run.errands.append(polish(run, objective.point[None], tally.enrol(1)))
        least = _THOROUGH if run.gradient and objective.width >= 64 else 0
        patient = objective.stop_below is not None or objective.effort <= max(2 * self.found, least)
        if not patient and run.settled(tally.at(objective.value), tally.islands):
            self.verdict = "agreement"
        elif not run.limited and objective.effort > min(max(PATIENCE, 3 * self.found), LIMIT):
            self.verdict = "stalled"


def _unjam(run: Run) -> None:
    """Descents can all jam at one kink of a wall, as in a level that is a maximum. A cloud gets past that."""
    region, objective = run.objective.region, run.objective
    if region is not None and run.descends and not region.connected:
        cloud = Recombination.start(run.manifold, objective.point[None], run.cloud_size(), 0.003 * run.step)
        while cloud.stages < 80 + 40 * min(run.manifold.dim, 24) and not cloud.finished():
            cloud.run(objective, None)

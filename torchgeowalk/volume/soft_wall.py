"""The volume of a ``Sublevel`` region, from the law ``exp(-steepness * level)``, which has no wall.

In many dimensions a wall stops every trajectory within a small part of its length, and a Gaussian's draws nearly all
lie beyond it. Without one, the normaliser is found as quickly as a smooth density's. The volume is that times the mean
of ``exp(steepness * level)`` over the draws that are inside. That holds at any steepness, and is sharpest at the one
which puts half of the draws inside.

Pieces of a region whose levels differ in depth would get very different weights, so this is only for one basin.
"""

import contextlib
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchgeowalk import smc
from torchgeowalk.calls import Call
from torchgeowalk.runtime.context import Stop
from torchgeowalk.sampling import Samples
from torchgeowalk.sampling.run import Request, run
from torchgeowalk.sampling.warm_up import WarmingUp
from torchgeowalk.smc import Population
from torchgeowalk.smc.adaptation import burn_in
from torchgeowalk.smc.initialization import LONG_BURN_IN
from torchgeowalk.smc.probes import check_function
from torchgeowalk.smc.selection import first_kernel, select_parametrization
from torchgeowalk.verdict import OUT_OF_TIME
from torchgeowalk.volume.basins import soft_target, survey_basin

MOST_OFFSET, MOST_PILOTS = 0.8, 3  # deviations from the mean level to the wall, which add 40% to the variance
PILOT_ESS, PILOT_ESS_PER_DIM = 1000, (8, 48)  # for a Gaussian's fit: the more, the more walkers will start from it
MOST_STEEPENING = 10  # from one pilot to the next
PATH_COST = 15  # draws that tempering spends for each unit of its variance, against which the last factor is balanced


@dataclass(frozen=True)
class Softened:
    call: Call
    pilot: Samples

    def log_share(self, population: Population) -> Tensor:
        """For each island at the soft law, the log of an unbiased estimate of the volume over its normaliser."""
        assert self.pilot.warm is not None
        context, tuned = self.call.driver, self.pilot.warm.population
        weights = _weights(-self.pilot.log_prob)
        steps = math.ceil(self.pilot.thin * math.sqrt(PATH_COST * float(weights.var() / weights.mean() ** 2)))
        x = population.state.point
        q = tuned.target.motion.lift(x, context.random)
        walkers = replace(tuned, state=smc.evaluate(context, tuned.target, q, x, tuned.kernel.uses_gradient))
        total = _weights(walkers.state.energy).mean(-1)
        for _ in range(steps):
            smc.move(context, walkers, 1)
            total += _weights(walkers.state.energy).mean(-1)
        return (total / (1 + steps)).log()


def _weights(energies: Tensor) -> Tensor:
    return torch.where(energies <= 0, energies.double().exp(), 0)


def soften(call: Call, minima: Tensor | None, request: Request, goal: float) -> Softened | None:
    """A pilot run without the wall, if on all ranks that is fit to measure the region."""
    ranks, survey = call.driver.ranks, None
    with contextlib.suppress(Stop):
        survey = None if minima is None else survey_basin(call, minima)
    if not all(ranks.gather(survey is not None)) or survey is None:
        return None
    x, steepness = survey
    least, most = (each * call.target.manifold.dim for each in PILOT_ESS_PER_DIM)
    request = replace(request, ess=ranks.size * max(PILOT_ESS, least, min(most, 2 / goal**2)), optional=True)
    for attempt in range(MOST_PILOTS):
        soft = replace(call, target=soft_target(call.target, steepness), init=x[:, :, 0], region=None)
        try:
            pilot = _pilot(soft, x, replace(request, prefix=f"soft pilot {attempt}/"))
        except ValueError:  # the soft law may have infinite mass where the region has not; a true fault recurs
            if ranks.size > 1:  # the others are waiting for this one
                raise
            return None
        if any(ranks.gather(OUT_OF_TIME.message in pilot.doubts)):
            return Softened(soft, pilot)
        if not all(ranks.gather(bool(pilot.converged))) or pilot.warm is None:
            return None
        variance, mean = map(float, torch.var_mean(-pilot.log_prob.double()))
        if all(ranks.gather(mean**2 < MOST_OFFSET**2 * variance)):
            inside = pilot.points[pilot.log_prob > 0].to(x.device)
            check_function(call.driver, call.target, inside[None, None])
            return Softened(soft, pilot)
        # If the level is a power of a gauge, its height has a gamma law, and this is exact.
        steepness *= variance / max(variance - mean, variance / MOST_STEEPENING)
    return None


def _pilot(call: Call, x: Tensor, request: Request) -> Samples:
    """The one mode is known, so walkers need no tempering: they spread from the points ``x`` of the wall."""
    context, target = call.driver, call.target
    warming = WarmingUp(context, target, request.kernel, x.shape[2], call.init, PILOT_ESS)
    with contextlib.suppress(Stop):
        walkers = smc.populate(context, target, request.kernel or first_kernel(context, target, x).preconditioned(), x)
        smc.tune_step(context, walkers)
        walkers.weighted = True  # there are no other modes, so a chart around this one will do
        select_parametrization(context, walkers)
        burn_in(context, walkers, LONG_BURN_IN)
        select_parametrization(context, walkers)
        walkers.weighted = False
        warming.population, warming.phase = walkers, "select_kernel"
        request = replace(request, warm=context.complete(f"{request.prefix}tuning", warming).result(), same_target=True)
    return run(call, request)

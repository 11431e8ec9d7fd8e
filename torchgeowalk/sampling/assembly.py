"""A run's draws, from chains or exact, as a result."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import verdict
from torchgeowalk.calls import Call
from torchgeowalk.gradients.score import Score
from torchgeowalk.kernels.global_moves import Independence
from torchgeowalk.sampling.chains import Chains
from torchgeowalk.sampling.diagnostics import diagnose
from torchgeowalk.sampling.results import Samples
from torchgeowalk.smc import Population
from torchgeowalk.smc.initialization import CHEAP_REJECTION, hot_target
from torchgeowalk.smc.population import ISLANDS
from torchgeowalk.smc.probes import check_function, has_cliff
from torchgeowalk.smc.rejection import exact_draws
from torchgeowalk.target import Preconditioned

TRIAL_DRAWS = 64  # measure the rate of rejection to 12%


def _describe(population: Population) -> str:
    if isinstance(population.kernel, Independence):  # which has no tuning
        return repr(population.kernel)
    tuning = f"step {float(population.tuning['step'].median()):.3g}"
    tuning += f", {population.tuning['num_steps']} leapfrog steps" if "num_steps" in population.tuning else ""
    tuning += ", shaped" if isinstance(population.target.motion, Preconditioned) else ""
    return " + ".join([f"{type(population.kernel).__name__}({tuning})", *map(repr, population.global_moves)])


def _samples(call: Call, points: Tensor, energies: Tensor, doubts: list[verdict.Doubt], **more: Any) -> Samples:
    """From ``points (draws, problems, walkers, *shape)``. Of ``more``, tensors ``ess``, ``rhat`` and ``acceptance``."""
    batch = call.target.batch
    lead = () if batch else 0
    more |= {name: more[name] if batch else float(more[name]) for name in ("ess", "rhat", "acceptance")}
    return Samples(
        points=points.movedim(0, 2)[lead].contiguous(),
        log_prob=0 - energies.movedim(0, 2)[lead].contiguous(),
        converged=verdict.converged(doubts, batch, call.target.beta.device),
        doubts=verdict.messages(doubts, batch),
        evaluations=call.driver.evaluations,
        manifold=call.target.manifold,
        **more,
    )


def from_chains(call: Call, chains: Chains, doubts: list[verdict.Doubt]) -> Samples:
    diagnosis = chains.diagnosis
    with call.driver.no_deadline():
        cliff = chains.steps > 0 and has_cliff(call.driver, chains.population)
    return _samples(
        call,
        chains.points,
        chains.energies,
        doubts,
        score=Score(call.target, call.region, cliff),
        island=chains.island,
        ess=diagnosis.ess,
        rhat=diagnosis.rhat,
        acceptance=chains.acceptance,
        kernel=_describe(chains.population),
        thin=chains.thin,
        warm=chains.latest() if chains.steps else None,
    )


def from_exact_draws(call: Call, walkers: int, draws: int) -> Samples | None:
    """Independent draws, where rejection is cheap."""
    context, target, count = call.driver, call.target, walkers * draws
    hot = hot_target(target, call.init)
    if (
        hot.reference is not None
        or exact_draws(context, hot, TRIAL_DRAWS, CHEAP_REJECTION * TRIAL_DRAWS).least < TRIAL_DRAWS
    ):
        return None
    found = exact_draws(context, hot, count, math.inf)
    if found.least < count:
        return None
    x = found.points.unflatten(1, (walkers, draws))
    check_function(context, target, x)
    island = torch.arange(walkers, device=x.device) * min(ISLANDS, walkers) // walkers
    points, zeros = x.movedim(2, 0), target.beta.new_zeros(draws, target.problems, walkers)
    context.count(count)
    context.report("sampling", 1.0, values=zeros, best=zeros.min())
    return _samples(
        call,
        points,
        zeros,
        [],
        score=Score(target, call.region, cliff=False),
        island=island,
        ess=count * target.beta.flatten().double(),
        rhat=diagnose(target.manifold, points, zeros, island).rhat,
        acceptance=target.beta.flatten(),
        kernel="exact draws",
        thin=1,
    )

"""A run of the sampler: warm up, then draw until the verdict is good."""

import math
from dataclasses import dataclass

import torch

from torchgeowalk import verdict
from torchgeowalk.calls import Call
from torchgeowalk.engine.population import ISLANDS
from torchgeowalk.kernels import Kernel
from torchgeowalk.runtime.memory import require_memory
from torchgeowalk.sampling.assembly import from_chains, from_exact_draws
from torchgeowalk.sampling.chains import Chains
from torchgeowalk.sampling.diagnostics import Diagnosis
from torchgeowalk.sampling.results import Samples
from torchgeowalk.sampling.warm_start import resume
from torchgeowalk.sampling.warm_up import WarmUp, warm_up
from torchgeowalk.target import Target


@dataclass(frozen=True)
class Request:
    kernel: Kernel | None = None
    ess: float | None = None
    draws: int | None = None
    thin: int | None = None
    #: From an earlier result that was given as ``init``.
    warm: WarmUp | None = None
    #: Whether to run walkers even where exact draws are cheap.
    walk: bool = False


def run(call: Call, request: Request) -> Samples:
    """This rank's draws. ``combine`` joins them with the other ranks'."""
    engine, target, manifold, draws = call.engine, call.target, call.target.manifold, request.draws
    if manifold.cannot_sample:
        raise ValueError(f"{manifold} cannot be sampled exactly: {manifold.cannot_sample}. gw.anneal still works.")
    if target.function is None and target.region is None and manifold.log_volume == math.inf:
        raise ValueError(f"{manifold} has infinite volume, so no uniform law. Give a log_prob or a bounded region.")
    ess = request.ess and request.ess / call.team.size
    walkers = call.walkers or _default_walkers(target, ess)
    goal = ess or (4000 if target.batch is None else min(4000, max(400, 4 * walkers)))
    numbers = call.team.size * target.problems * (walkers * draws if draws else 2 * goal) * (manifold.size + 1)
    asked = f"walkers={walkers} with draws={draws}" if draws else f"ess={goal:g}"
    require_memory(asked, 2 * numbers * target.beta.dtype.itemsize, torch.device("cpu"))
    free = request.kernel is None and target.function is None and not request.walk
    exact = from_exact_draws(call, walkers, draws or math.ceil(goal / walkers)) if free else None
    if all(call.team.gather(exact is not None)) and exact:
        return exact
    warm = request.warm and resume(engine, target, request.warm, request.kernel, call.walkers)
    walkers = call.walkers or (math.prod(warm.population.size[1:]) if warm else walkers)
    last = None
    while True:
        with engine.journal.scope(str(walkers)):
            chains, diagnosis = _attempt(call, request, warm, walkers, goal)
            unfinished = engine.out_of_time and chains.count < (draws or 8)  # even warm-up may have been cut short
            chains, diagnosis = last = last if unfinished and last else (chains, diagnosis)
            doubts = _doubts(chains, diagnosis, 0 if draws else goal)
            # Where walkers cannot cross between modes, only more walkers can weigh them better.
            larger = ISLANDS * math.ceil(walkers / ISLANDS * min(32, max(4, 2 * goal / float(diagnosis.ess.min()))))
            fits = larger <= 2**18 and larger * manifold.size * target.problems <= 2**23 and engine.work < 60
            helps = _is_frozen(chains, diagnosis) and chains.population.weighted and not chains.faults()
            if doubts and helps and fits and call.walkers is None and not engine.out_of_time:
                walkers, warm = larger, None
                continue
        if engine.out_of_time and (doubts or unfinished):
            doubts.insert(0, verdict.Doubt("max_seconds ran out."))
        if more := max(call.team.gather(chains.count)) - chains.count:
            chains.plan(more)
            with engine.journal.scope("evening out"):
                chains.fill()
        return from_chains(call, chains, diagnosis, doubts)


def _attempt(call: Call, request: Request, warm: WarmUp | None, walkers: int, goal: float) -> tuple[Chains, Diagnosis]:
    engine, target = call.engine, call.target
    # Tuning needs a crowd, even if only a few walkers go on to draw.
    each = max(2 if target.batch else 4, math.ceil(walkers / ISLANDS))
    ready = warm or engine.journal.once(
        "warm-up", lambda: warm_up(engine, target, request.kernel, ISLANDS, each, call.init, goal)
    )
    # Many draws of a slow kernel need not each be independent.
    thin = request.thin or min(ready.thin, max(1, 4000 // (request.draws or 1)))
    first = request.draws or max(8, min(math.ceil(1.6 * goal / walkers), 64 if target.batch else 32))
    limit = engine.work + (3600 if request.ess else 90)
    chains = engine.journal.carry(
        "draws", lambda: Chains(engine, ready, walkers, thin, request.thin is not None, first)
    )
    while True:
        chains.fill()
        diagnosis = chains.diagnose()
        if request.draws or not _plan_more(chains, diagnosis, goal, limit):
            return chains, diagnosis


def _doubts(chains: Chains, diagnosis: Diagnosis, goal: float) -> list[verdict.Doubt]:
    doubts = chains.faults() + chains.shortfalls(diagnosis)
    frozen = "Walkers do not cross between the target's modes, so use more walkers."
    advice = frozen if _is_frozen(chains, diagnosis) else "Mixing is slow; pass ess= to run for longer."
    short = (diagnosis.ess < goal) & verdict.spared(doubts, diagnosis.ess)
    return doubts + verdict.doubts(
        (short, f"The effective sample size is {diagnosis.ess.min():,.0f}, short of {goal:,.0f}. {advice}")
    )


def _default_walkers(target: Target, ess: float | None) -> int:
    """Enough to fill the vector units and to learn a shape, and more when a long run will repay their warm-up."""
    size = target.manifold.size
    wanted = min(max(1024, (ess or 0) / 64), 8192, max(512, 2**18 / size), max(64, 4 * size, 2**16 / target.problems))
    return 2 ** int(math.log2(wanted))


def _is_frozen(chains: Chains, diagnosis: Diagnosis) -> bool:
    return bool(diagnosis.turnover.min() < 2) or chains.stalled


def _plan_more(chains: Chains, diagnosis: Diagnosis, goal: float, limit: float) -> bool:
    """Plan the draws that the goal still needs, unless it is met, or they would not help or would take too long."""
    engine, walkers = chains.engine, len(chains.island)
    needed = torch.maximum(goal / diagnosis.ess, 1.5 * ~verdict.spared(chains.shortfalls(diagnosis), diagnosis.ess))
    if not chains.population.target.batch:  # of many problems, some have an R-hat above 1.01 by chance
        needed = needed.maximum((diagnosis.rhat - 1) / 0.01)
    hopeless = (diagnosis.turnover < 1.2) & ~diagnosis.drifting & (chains.count >= 32)
    growth = float(torch.where(hopeless | ~verdict.spared(chains.faults(), needed), 0, needed).max())
    # Once the chains mix, their ESS grows in proportion to their length. Short chains flatter it, and to fall just
    # short would cost another diagnosis of all the draws, so a long way is measured again after its first part.
    factor = 1.08 * growth if growth < 12 else min(growth / 6, 100)
    more = math.ceil(chains.count * (min(factor, 4 if diagnosis.turnover.min() < 4 else 100) - 1)) + 1
    if growth <= 1 or chains.stalled or engine.out_of_time or walkers < 4 or engine.work + chains.work(more) > limit:
        return False
    if diagnosis.drifting.any() and chains.restarts < 8:
        more, chains.restarts = math.ceil(1.5 * chains.count), chains.restarts + 1
        chains.clear()
    # Memory stays within a few draws for each effective sample.
    while (chains.count + more) * walkers > max(4 * goal, 64 * walkers) and chains.count > 1 and not chains.exact_thin:
        chains.halve()
        more = math.ceil(more / 2)
    chains.plan(more)
    return True

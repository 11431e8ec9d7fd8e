"""``gw.log_normalizer`` and ``gw.log_volume``."""

import math
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import Call, open_call
from torchgeowalk.engine import Population
from torchgeowalk.engine.population import ISLANDS
from torchgeowalk.functions import Function
from torchgeowalk.gradients.score import Score, log_mean_weight
from torchgeowalk.options import Options
from torchgeowalk.sampling import Estimate, Samples
from torchgeowalk.sampling.diagnostics import mean_variance
from torchgeowalk.sampling.ranks import combine
from torchgeowalk.sampling.run import Request, run
from torchgeowalk.sampling.sample import earlier
from torchgeowalk.volume.bridge import Bridge
from torchgeowalk.volume.closed_forms import exact_log_volume
from torchgeowalk.volume.fitted import FittedBridge
from torchgeowalk.volume.narrowing import NarrowingBridge

DEFAULT_STDERR = 0.02


def log_volume(space: Any, *, stderr: float | None = None, **options: Unpack[Options]) -> Estimate:
    """The log of the Riemannian volume of a manifold or region: ``log_normalizer`` of 0, with the same options.

    Whole manifolds, and balls where the curvature is constant, have closed forms. Giving a ``kernel`` forces the
    estimator. The value has gradients in a ball's radius, a polytope's ``A`` and ``b``, and whatever a sublevel
    set's function closes over. A bare oracle is held fixed.

    >>> import torchgeowalk as gw
    >>> octant = log_volume(gw.Polytope(gw.Sphere(3), -torch.eye(3)), seed=0)
    >>> bool(abs(octant.value - math.log(math.pi / 2)) < 4 * octant.stderr)
    True
    """
    result = normalise("log_volume", space, None, stderr, options)[0]
    verdict.warn(result.doubts)
    return result


def log_normalizer(
    space: Any, log_prob: Function, *, stderr: float | None = None, **options: Unpack[Options]
) -> Estimate:
    """The log of the integral of ``exp(log_prob)`` over a manifold or region, against the Riemannian volume.

    ``stderr=`` runs until the standard error is that small; by default it aims for 0.02. The other options are those
    of ``gw.sample``: ``seed``, ``walkers``, ``init``, ``kernel``, ``dtype``, ``device``, ``batch``, ``compile``,
    ``progress``, ``writer``, ``checkpoint``, ``max_seconds`` and ``process_group``.

    The value has gradients in whatever ``log_prob`` and the region close over. In a training loop, pass the last
    result as ``init``, and a call costs a few moves.
    """
    checks.function("log_prob", log_prob)
    result = normalise("log_normalizer", space, log_prob, stderr, options)[0]
    verdict.warn(result.doubts)
    return result


def normalise(
    name: str, space: Any, log_prob: Function | None, stderr: float | None, options: Options
) -> tuple[Estimate, Samples | None]:
    """The estimate, and the draws that give its gradient."""
    stderr = None if stderr is None else checks.positive("stderr", stderr)
    options, warm = earlier(options)
    kernel, tracked = options.get("kernel"), torch.is_grad_enabled()
    with open_call(name, space, log_prob, options, {"stderr": stderr}) as call:
        target, batch = call.target, call.target.batch
        with torch.set_grad_enabled(tracked):
            exact = exact_log_volume(target.manifold, call.region) if log_prob is None and kernel is None else None
            if exact is not None:
                value = exact.to(target.beta).expand((batch,) if batch else ())
                good = verdict.converged([], batch)
                return Estimate(
                    value=value, stderr=0 * value.detach(), islands=ISLANDS, converged=good, evaluations=0
                ), None
        goal = stderr or (math.inf if warm else DEFAULT_STDERR * (2.5 if batch else 1))
        ess = 1000.0 if goal == math.inf and not batch else None
        request = Request(kernel, ess, warm=warm, walk=target.parametrization is None)
        with call.engine.journal.scope("pilot"):
            pilot = run(call, request)
        with torch.set_grad_enabled(tracked):
            effort = Score(target, call.region, False).effort(pilot.points if batch else pilot.points[None])
        coarse = not batch and effort / goal**2 > 2 * call.team.size * pilot.ess  # for the gradient
        if any(call.team.gather(coarse)):
            ess = min(effort / goal**2, 2**22 / target.manifold.size)
            pilot = run(call, replace(request, ess=ess, warm=pilot.warm))
        bridge = _bridge(call, pilot)
        log_masses, doubts = _estimate(call, bridge, pilot, goal * math.sqrt(call.team.size), stderr is not None)
        log_masses, pilot = call.team.concatenate(log_masses, -1), combine(call, pilot)
        doubts = verdict.gathered(call.team, doubts)
        evaluations = sum(call.team.gather(call.engine.evaluations))
    value, error, share = _combine(log_masses)
    value = -value if bridge.backwards else value
    doubts += verdict.doubts(
        (share < 0.25, "A few islands dominate the estimate, so its error bar cannot be trusted. Use more walkers."),
        (
            error > (stderr or math.inf) * (1.2 if call.team.size > 1 else 1),
            f"The standard error is {error.max():.3g}, short of {stderr}.",
        ),
    )
    scores, lead = pilot.scores(), () if batch else 0
    value = value.to(target.beta.dtype) if scores is None else (value + log_mean_weight(scores)).to(target.beta.dtype)
    return Estimate(
        value=value[lead],
        stderr=error.to(value.dtype)[lead],
        islands=log_masses.shape[-1],
        converged=pilot.converged & verdict.converged(doubts, batch),
        doubts=pilot.doubts + verdict.messages(doubts, batch),
        evaluations=evaluations,
        warm=pilot.warm,
    ), pilot


def _bridge(call: Call, pilot: Samples) -> Bridge:
    manifold = call.target.manifold
    parametrization = (pilot.warm.population.target if pilot.warm else call.target).parametrization
    fitted = parametrization and FittedBridge(call.engine, call.target, pilot, parametrization)
    narrows = not fitted or not (fitted.fits or manifold.quotient or pilot.warm is None)
    # Estimates of Z and of 1 / Z cannot be pooled, so all ranks go the same way.
    return NarrowingBridge(call.engine, call.target, pilot) if all(call.team.gather(narrows)) or not fitted else fitted


def _combine(log_masses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the islands' mean, its standard error, and the share of the islands that count in it."""
    islands = log_masses.shape[-1]
    value = log_masses.logsumexp(-1) - math.log(islands)  # the mean of the logs would be biased
    variance = ((log_masses - value.unsqueeze(-1)).expm1().square().sum(-1) / (islands - 1)).nan_to_num(
        math.inf, math.inf
    )
    return value, (variance / islands).sqrt(), 1 / (1 + variance)


def _estimate(
    call: Call, bridge: Bridge, pilot: Samples, goal: float, required: bool
) -> tuple[Tensor, list[verdict.Doubt]]:
    """The log estimates ``(problems, islands)`` of as many islands, and as large ones, as the goal needs."""
    engine, target, journal = call.engine, call.target, call.engine.journal
    limit = engine.work + (3600 if required else 60)
    first = math.ceil(call.walkers / ISLANDS) if call.walkers else 8 if target.batch else 32
    most = first if call.walkers else max(first, 2**22 // (ISLANDS * target.manifold.size * target.problems))
    stages = journal.once("rehearsal", lambda: bridge.rehearse(max(first, 8 if target.batch else 32)))
    rounds: list[Tensor]
    walkers, rounds = journal.carry("rounds", lambda: (first, []))
    whole: list[Tensor] = rounds
    while True:
        before = engine.work
        with journal.scope("rounds"):
            log_masses, population = bridge.cross(stages, walkers)
        if engine.out_of_time:  # this round leapt over its last stages, and means little
            rounds = whole or [log_masses.median(-1, keepdim=True).values]
            break
        whole = rounds = [*rounds, log_masses]
        _, error, share = _combine(torch.cat(rounds, -1))
        uneven = bool((share < 0.4).any())
        growth = max(float((error / goal).nan_to_num(0).square().max()), 4 * uneven)
        engine.compiler.spend(engine.compiler.estimate(20, population.state.position.numel()))  # the first draws
        larger = min(most, math.ceil(walkers * min(64, 1.5 * growth * len(rounds))))
        larger = min(larger, int(walkers * (limit - engine.work) / (engine.work - before)))
        if growth <= 1 or engine.out_of_time or larger < walkers or (len(rounds) > 8 and uneven):
            break
        if larger > 2 * walkers * len(rounds):  # larger islands have weights that are more even
            walkers, rounds = larger, []
        journal.mark("rounds", (walkers, rounds), always=True)
    pieces = "Walkers did not reach all of the target: it may have separate pieces. Measure each in its own region."
    strays = not (bridge.backwards or engine.out_of_time) and _strays(pilot, population)
    doubts = verdict.doubts((engine.out_of_time, "max_seconds ran out."), (strays, pieces))
    return torch.cat(rounds, -1), doubts


def _strays(pilot: Samples, population: Population) -> Tensor:
    """Whether the walkers that crossed the bridge differ grossly from the pilot's, in each problem."""
    features = pilot.manifold.features
    last = (pilot.points if pilot.batch else pilot.points[None])[:, :, -1]
    there = features(last.to(pilot.island.device)).transpose(0, 1)
    here = features(population.state.point[:, :, :: math.ceil(population.size[2] / 32)]).mean(2).transpose(0, 1)
    noise = mean_variance(there, pilot.island) + here.var(0) / ISLANDS
    gap = (here.mean(0) - there.mean(0)).square()
    return ((gap > 64 * noise) & (gap > 0.01 * there.var(0) + 1e-10)).any(-1)

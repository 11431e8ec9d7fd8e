"""``gw.log_normalizer`` and ``gw.log_volume``."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import Call, open_call
from torchgeowalk.engine import Population
from torchgeowalk.functions import Function
from torchgeowalk.gradients.score import Score
from torchgeowalk.kernels import Kernel
from torchgeowalk.sampling import Estimate, Samples
from torchgeowalk.sampling.diagnostics import mean_variance
from torchgeowalk.sampling.run import ISLANDS, Request, run
from torchgeowalk.sampling.sample import earlier
from torchgeowalk.volume.bridge import Bridge
from torchgeowalk.volume.closed_forms import exact_log_volume

DEFAULT_STDERR = 0.02


def log_volume(space: Any, **options: Any) -> Estimate:
    """The log of the Riemannian volume of a manifold or region: ``log_normalizer`` of 0, with the same options.

    Whole manifolds, and balls where the curvature is constant, have closed forms. Giving a ``kernel`` forces the
    estimator. The value has gradients in a ball's radius, a polytope's ``A`` and ``b``, and whatever a sublevel
    set's function closes over. A bare oracle is held fixed.

    >>> import torchgeowalk as gw
    >>> octant = log_volume(gw.Polytope(gw.Sphere(3), -torch.eye(3)), seed=0)
    >>> bool(abs(octant.value - math.log(math.pi / 2)) < 4 * octant.stderr)
    True
    """
    result = normalise("log_volume", space, None, **options)[0]
    verdict.warn(result.doubts)
    return result


def log_normalizer(space: Any, log_prob: Function, **options: Any) -> Estimate:
    """The log of the integral of ``exp(log_prob)`` over a manifold or region, against the Riemannian volume.

    ``stderr=`` runs until the standard error is that small; by default it aims for 0.02. The other options are those
    of ``gw.sample``: ``seed``, ``walkers``, ``init``, ``kernel``, ``dtype``, ``device``, ``batch``, ``compile``,
    ``progress``, ``writer`` and ``max_seconds``. The value has gradients in whatever ``log_prob`` and the region close
    over. In a training loop, pass the last result as ``init``, and a call costs a few moves.
    """
    checks.function("log_prob", log_prob)
    result = normalise("log_normalizer", space, log_prob, **options)[0]
    verdict.warn(result.doubts)
    return result


def normalise(
    name: str,
    space: Any,
    log_prob: Function | None,
    *,
    stderr: float | None = None,
    init: Any = None,
    kernel: Kernel | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> tuple[Estimate, Samples | None]:
    """The estimate, and the draws that give its gradient."""
    stderr = None if stderr is None else checks.positive("stderr", stderr)
    init, warm, dtype = earlier(init, dtype)
    tracked = torch.is_grad_enabled()
    with open_call(
        name, space, log_prob, init=init, kernel=kernel, dtype=dtype, settings={"stderr": stderr}, **options
    ) as call:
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
        request = Request(kernel, draws=4, warm=warm) if goal == math.inf else Request(kernel, warm=warm)
        pilot = run(call, request)
        with torch.set_grad_enabled(tracked):
            effort = Score(target, call.region, False).effort(pilot.points if batch else pilot.points[None])
        if effort / goal**2 > 2 * float(torch.as_tensor(pilot.ess).min()) and not batch:
            pilot = run(call, Request(kernel, ess=min(effort / goal**2, 2**22 / target.manifold.size), warm=pilot.warm))
        value, error, islands, doubts = _estimate(call, pilot, goal, stderr is not None)
    scores, lead = pilot.scores(), () if batch else 0
    value = value.to(target.beta.dtype) if scores is None else (value + scores.mean((1, 2))).to(target.beta.dtype)
    return Estimate(
        value=value[lead],
        stderr=error.to(value.dtype)[lead],
        islands=islands,
        converged=pilot.converged & verdict.converged(doubts, batch),
        doubts=pilot.doubts + verdict.messages(doubts, batch),
        evaluations=call.engine.evaluations,
        warm=pilot.warm,
    ), pilot


def _combine(log_masses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the islands' mean, its standard error, and the share of the islands that count in it."""
    islands = log_masses.shape[-1]
    value = log_masses.logsumexp(-1) - math.log(islands)  # the mean of the logs would be biased
    variance = (log_masses - value.unsqueeze(-1)).exp().var(-1).nan_to_num(math.inf)
    return value, (variance / islands).sqrt(), 1 / (1 + variance)


def _estimate(
    call: Call, pilot: Samples, goal: float, required: bool
) -> tuple[Tensor, Tensor, int, list[verdict.Doubt]]:
    engine, target = call.engine, call.target
    bridge, limit = Bridge(engine, target, pilot), engine.work + (3600 if required else 60)
    walkers = math.ceil(call.walkers / ISLANDS) if call.walkers else 8 if target.batch else 32
    most = walkers if call.walkers else max(walkers, 2**22 // (ISLANDS * target.manifold.size * target.problems))
    bridge.rehearse(max(walkers, 8 if target.batch else 32))
    rounds: list[Tensor] = []
    while True:
        before = engine.work
        log_masses, population = bridge.cross(walkers)
        rounds.append(log_masses)
        value, error, share = _combine(torch.cat(rounds, -1))
        uneven = share < 0.4
        growth = max(float((error / goal).nan_to_num(0).square().max()), 4 * bool(uneven.any()))
        cost = engine.work - before + engine.compiler.estimate(20, population.state.position.numel())
        engine.compiler.spend(cost - (engine.work - before))
        larger = min(most, math.ceil(walkers * min(64, 1.5 * growth * len(rounds))))
        larger = min(larger, int(walkers * (limit - engine.work) / cost))
        if (
            growth <= 1
            or engine.out_of_time
            or larger < walkers
            or (larger == walkers and len(rounds) > 8 and uneven.any())
        ):
            break
        if larger > 2 * walkers * len(rounds):  # larger islands have weights that are more even
            walkers, rounds = larger, []
    doubts = verdict.doubts(
        (engine.out_of_time, "max_seconds ran out."),
        (share < 0.25, "A few islands dominate the estimate, so it is likely to be too low. Use more walkers."),
        ((error > goal) & required, f"The standard error is {error.max():.3g}, short of {goal:g}."),
        (
            _strays(pilot, population),
            "Walkers did not reach all of the target: it may have separate pieces. Measure each in a region of its own.",
        ),
    )
    return value, error, ISLANDS * len(rounds), doubts


def _strays(pilot: Samples, population: Population) -> Tensor:
    """Whether the walkers that crossed the bridge differ grossly from the pilot's, in each problem."""
    features = pilot.manifold.features
    there = features((pilot.points if pilot.batch else pilot.points[None])[:, :, -1]).transpose(0, 1)
    here = features(population.state.point[:, :, :: math.ceil(population.size[2] / 32)]).mean(2).transpose(0, 1)
    noise = mean_variance(there, pilot.island) + here.var(0) / ISLANDS
    gap = (here.mean(0) - there.mean(0)).square()
    return ((gap > 64 * noise) & (gap > 0.01 * there.var(0) + 1e-10)).any(-1)

"""``gw.log_normalizer`` and ``gw.log_volume``."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import Call, in_plain_terms, open_call
from torchgeowalk.functions import Function
from torchgeowalk.gradients.attach import refusal
from torchgeowalk.gradients.score import Score, log_mean_weight
from torchgeowalk.kernels import Kernel
from torchgeowalk.manifolds import LevelSet
from torchgeowalk.manifolds.patch import patch_around
from torchgeowalk.options import Device, Options, Path, Space
from torchgeowalk.runtime.context import Stop
from torchgeowalk.runtime.fingerprint import Fingerprint
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.sampling import Estimate, Samples
from torchgeowalk.sampling.costs import fitted_to_function
from torchgeowalk.sampling.pooling import pool
from torchgeowalk.sampling.run import Request, run
from torchgeowalk.sampling.sample import points_of, without_earlier
from torchgeowalk.sampling.viewed import judged_at_boundaries
from torchgeowalk.smc import ISLANDS, Population
from torchgeowalk.target import Geodesics
from torchgeowalk.volume.basins import deepest_points, starting_at
from torchgeowalk.volume.closed_forms import exact_log_volume
from torchgeowalk.volume.estimator import DOMINATED, Estimator, KnownEnd, pooled
from torchgeowalk.volume.fitted import FittedEnd
from torchgeowalk.volume.migration import upgrade
from torchgeowalk.volume.narrowing import NarrowEnd
from torchgeowalk.volume.soft_wall import soften

DEFAULT_STDERR, BATCH_STDERR = 0.02, 0.05  # 2% of the constant; a batch is usually summed, which averages its errors
WARM_ESS = 1000.0  # of the pilot in a training loop, whose own steps average the noise
MOST_KEPT_NUMBERS = 2**22  # in the draws that give the gradient
PATCH_POINTS = 2**14  # of the pilot's at most, which a patch must all hold: some 0.01% of the mass may lie beyond it
RANK_SLACK = 1.2  # each rank aims at its share of the error, so the pooled one may miss the goal slightly
_PIECES = "Walkers did not reach all of the target: it may have separate pieces. Measure each in its own region."
_FAILED = "This estimate failed, as its warning and its infinite stderr say, so it has no gradient."
_UNEVEN = "A few islands dominate the estimate, so its error bar cannot be trusted. Use more walkers."


def log_volume(
    space: Space,
    *,
    stderr: float | None = None,
    seed: int | None = None,
    walkers: int | None = None,
    init: Any = None,
    kernel: Kernel | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    batch: int | None = None,
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: "Writer | None" = None,
    checkpoint: Path | None = None,
    max_seconds: float | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Estimate:
    """The log of the Riemannian volume of a manifold or region.

    Whole manifolds, and balls where the curvature is constant, have closed forms. Otherwise, or if a ``kernel`` is
    given, it is ``gw.log_normalizer`` of 0.

    Args:
        space: A manifold or a region.
        stderr: Run until the standard error is this small. By default it aims for 0.02.
        seed, walkers, init, kernel, dtype, device, batch, compile, progress, writer, checkpoint, max_seconds,
            process_group: As for ``gw.sample``.

    Returns:
        An ``Estimate``, whose ``value`` is a scalar, or ``(batch,)``. It has gradients in a ball's radius, a polytope's
        ``A`` and ``b``, and whatever a sublevel set's function closes over.

    Example:
        >>> import torchgeowalk as gw
        >>> octant = log_volume(gw.Polytope(gw.Sphere(3), -torch.eye(3)), seed=0)
        >>> bool(abs(octant.value - math.log(math.pi / 2)) < 4 * octant.stderr)
        True

    References:
        Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
    """
    with in_plain_terms(space, None, Options.among(locals())) as (_, space, jacobian, options):
        result = normalise("log_volume", space, jacobian, stderr, options).estimate
    verdict.warn(result.doubts)
    return result


def log_normalizer(
    space: Space,
    log_prob: Function,
    *,
    stderr: float | None = None,
    seed: int | None = None,
    walkers: int | None = None,
    init: Any = None,
    kernel: Kernel | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    batch: int | None = None,
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: "Writer | None" = None,
    checkpoint: Path | None = None,
    max_seconds: float | None = None,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Estimate:
    """The log of the integral of ``exp(log_prob)`` over a manifold or region, against the Riemannian volume.

    Gaussians are fitted to a pilot run, and islands of their exact draws are tempered to the target.

    Args:
        space: A manifold or a region.
        log_prob: Maps points ``(n, *shape)`` to ``(n,)``. It is never called outside the region, and may be ``-inf``.
        stderr: Run until the standard error is this small. By default it aims for 0.02.
        init: Points, as for ``gw.sample``; or in a training loop the last result, which lends its walkers and tuning.
        seed, walkers, kernel, dtype, device, batch, compile, progress, writer, checkpoint, max_seconds,
            process_group: As for ``gw.sample``.

    Returns:
        An ``Estimate``, whose ``value`` is a scalar, or ``(batch,)``. It has gradients in whatever ``log_prob`` and
        the region close over.

    Example:
        >>> import torchgeowalk as gw
        >>> size = log_normalizer(gw.Euclidean(2), lambda x: -0.5 * x.square().sum(-1), seed=0)
        >>> bool(abs(size.value - math.log(2 * math.pi)) < 4 * size.stderr)
        True

    References:
        Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
    """
    checks.function("log_prob", log_prob)
    with in_plain_terms(space, log_prob, Options.among(locals())) as (view, space, log_prob, options):
        result, draws, _ = normalise("log_normalizer", space, log_prob, stderr, options)
    result = judged_at_boundaries(result, view, draws)
    verdict.warn(result.doubts)
    return result


class Normalised(NamedTuple):
    estimate: Estimate
    #: What gives its gradient.
    draws: Samples | None = None
    fingerprint: Fingerprint | None = None


def normalise(name: str, space: Any, log_prob: Function | None, stderr: float | None, options: Options) -> Normalised:
    stderr = None if stderr is None else checks.positive("stderr", stderr)
    options, warm = without_earlier(options)
    tracked = torch.is_grad_enabled()
    identity: dict[str, Any] = {"upgrade": upgrade, "earlier": points_of(warm), "fingerprinted": name == "Gibbs"}
    with open_call(name, space, log_prob, options, {"stderr": stderr}, **identity) as call:
        call = fitted_to_function(call)
        target, batch, ranks = call.target, call.target.batch, call.driver.ranks
        with torch.set_grad_enabled(tracked):
            if options.kernel is None and (exact := _closed_form(call)) is not None:
                return Normalised(exact)
        goal = stderr or (math.inf if warm else BATCH_STDERR if batch else DEFAULT_STDERR)
        ess = WARM_ESS if goal == math.inf and not batch else None
        request = Request(options.kernel, ess, warm=warm, walk=target.parametrization is None, prefix="pilot/")
        minima = _minima(call, tracked) if name == "log_volume" and warm is None else None
        soft = soften(call, minima, request, goal)
        pilot = soft.pilot if soft else _pilot(starting_at(call, minima), request, goal, tracked)
        measured, last_factor = (soft.call, soft.log_share) if soft else (call, None)
        share = goal * math.sqrt(ranks.size)
        value, error, islands, doubts = _estimate(measured, pilot, share, stderr is not None, last_factor)
        pilot = pool(measured, pilot)
        evaluations = sum(ranks.gather(call.driver.evaluations))
    short = error > (stderr or math.inf) * (RANK_SLACK if ranks.size > 1 else 1)
    doubts += verdict.doubts((short, f"The standard error is {error.max():.3g}, short of {stderr}."))
    value = value if soft else with_gradient(value, error, pilot)
    lead = () if batch else 0
    estimate = Estimate(
        value=value.to(target.beta.dtype)[lead],
        stderr=error.to(target.beta.dtype)[lead],
        islands=islands,
        converged=pilot.converged & verdict.converged(doubts, batch, value.device),
        doubts=tuple(dict.fromkeys(pilot.doubts + verdict.messages(doubts, batch))),
        evaluations=evaluations,
        warm=None if soft else pilot.warm,
    )
    return Normalised(estimate, None if soft else pilot, call.fingerprint)


def _pilot(call: Call, request: Request, goal: float, tracked: bool) -> Samples:
    """With as many draws as the gradient needs, if there is one."""
    target, ranks = call.target, call.driver.ranks
    pilot = run(call, request)
    effort = _effort(call, pilot.points if target.batch else pilot.points[None], tracked)
    too_few = not target.batch and effort / goal**2 > 2 * ranks.size * pilot.ess
    if all(ranks.gather(pilot.warm is None or not pilot.warm.doubts)) and any(ranks.gather(too_few)):
        ess = min(effort / goal**2, MOST_KEPT_NUMBERS / target.manifold.size)
        pilot = run(call, replace(request, ess=ess, warm=pilot.warm, same_target=True, prefix=""))
    return pilot


def _effort(call: Call, points: Tensor, tracked: bool) -> float:
    with torch.set_grad_enabled(tracked):
        return Score(call.target, call.region, False).effort(points)


def _minima(call: Call, tracked: bool) -> Tensor | None:
    """``None`` where the wall must stay, as it must for a gradient, which is an integral over it."""
    with contextlib.suppress(Stop):
        minima = deepest_points(call)
        return None if minima is None or _effort(call, minima[None, None], tracked) else minima
    return None


def with_gradient(value: Tensor, error: Tensor, draws: Samples) -> Tensor:
    """A log normaliser, whose gradient is the mean score of the draws. One that failed has none."""
    if (scores := draws.scores()) is None:
        return value
    term = log_mean_weight(scores).view_as(value)
    return value + (term if error.isfinite().all() else refusal(term, _FAILED, [term]))


def _closed_form(call: Call) -> Estimate | None:
    target, batch = call.target, call.target.batch
    exact = exact_log_volume(target.manifold, call.region) if target.function is None else None
    if exact is None:
        return None
    value = exact.to(target.beta).expand((batch,) if batch else ())
    converged = verdict.converged([], batch, value.device)
    return Estimate(value=value, stderr=0 * value.detach(), islands=ISLANDS, converged=converged, evaluations=0)


def _estimate(
    call: Call, pilot: Samples, goal: float, asked: bool, last_factor: Callable[[Population], Tensor] | None
) -> tuple[Tensor, Tensor, int, list[verdict.Doubt]]:
    """Over all ranks: the value and standard error of each problem, the number of islands, and the doubts."""
    driver, estimator = call.driver, None
    call, end = _known_end(call, pilot)
    with contextlib.suppress(Stop):
        if end is not None:
            estimator = Estimator(call, end, pilot, goal, asked, last_factor)
            phase = ("soft " if last_factor else "") + ("estimate/backwards" if end.backwards else "estimate")
            driver.complete(phase, estimator)
    finished = estimator is not None and estimator.done
    hopeless = end is None and not torch.as_tensor(pilot.converged).any()  # and its own doubts say why
    strays = False if estimator is None else estimator.strays
    doubts = verdict.doubts((not (finished or hopeless), verdict.OUT_OF_TIME.message), (strays, _PIECES))
    none = call.target.beta.new_zeros(call.target.problems, 0, dtype=torch.float64)
    log_masses = driver.ranks.concatenate(torch.cat([none, *(estimator.rounds if estimator else [])], -1), -1)
    doubts = verdict.gathered(driver.ranks, doubts)
    backwards = any(driver.ranks.gather(end is not None and end.backwards))
    if not log_masses.numel():
        return none.sum(-1), none.sum(-1) + math.inf, 0, doubts
    value, error, share = pooled(log_masses)
    doubts += verdict.doubts((share < DOMINATED, _UNEVEN))
    return -value if backwards else value, error, log_masses.shape[-1], doubts


def _known_end(call: Call, pilot: Samples) -> tuple[Call, KnownEnd | None]:
    """The call, perhaps on a patch of its surface, and the end: none if time is up or the draws are too far gone."""
    driver, target, charted = call.driver, call.target, call
    parametrization = (pilot.warm.population.target if pilot.warm else target).parametrization
    usable = bool(target.batch) or pilot.warm is None or pilot.warm.probes is not None or not pilot.warm.doubts
    fitted = None
    with contextlib.suppress(Stop):
        driver.count(0)
        if isinstance(target.manifold, LevelSet) and usable and not target.batch:
            x = pilot.points.flatten(0, 1)
            if patch := patch_around(target.manifold, x[:: math.ceil(len(x) / PATCH_POINTS)].to(target.beta.device)):
                charted = replace(call, target=target.but(manifold=patch, motion=Geodesics(patch)))
                parametrization = patch.parametrization()
        fitted = FittedEnd(driver, charted.target, pilot, parametrization) if parametrization and usable else None
    narrows = not fitted or not (fitted.fits or target.manifold.quotient or pilot.warm is None)
    # Estimates of Z and of 1 / Z cannot be pooled, so all ranks go the same way.
    if not all(driver.ranks.gather(narrows)):
        return charted, fitted
    with contextlib.suppress(Stop):
        return call, NarrowEnd(driver, target, pilot.warm) if usable and pilot.warm is not None else None
    return call, None

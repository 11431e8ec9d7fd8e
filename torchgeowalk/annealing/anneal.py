"""The public call."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.annealing.batch import BatchRun
from torchgeowalk.annealing.minimum import Minimum
from torchgeowalk.annealing.plans import Request, drive
from torchgeowalk.annealing.run import Run
from torchgeowalk.calls import Call, open_call
from torchgeowalk.functions import Function
from torchgeowalk.gradients import implicit
from torchgeowalk.gradients.attach import manifold_moves, refusal, wants_gradient
from torchgeowalk.options import Options
from torchgeowalk.runtime.precision import full_precision
from torchgeowalk.schedules import Adaptive, Fixed, Schedule
from torchgeowalk.target import Target

_ADVICE = {
    "max_evaluations": "It spent max_evaluations first. Raise that.",
    "max_seconds": "It reached max_seconds first. Raise that.",
    "stalled": "It stopped making progress. To search for longer, pass max_evaluations or max_seconds.",
    "schedule": "The schedule ended first. Cool more slowly, use more walkers, or leave out kernel and schedule.",
    "flat": "The objective was the same at every point tried. If it is lower somewhere, give such a point as init.",
    "unbounded": "The objective seems to have no lower bound. Check its sign, or pass a bounded region.",
    "interrupted": "It was interrupted.",
}
_NEEDLES = (
    " The objective is flat over most of the space, so a deeper well may lie unseen. Soften it, as by a wider "
    "threshold, and give that minimum as init."
)


def anneal(
    space: Any,
    objective: Function,
    *,
    schedule: Schedule | None = None,
    max_evaluations: int | None = None,
    stop_below: float | None = None,
    gradient: bool | str = "auto",
    **given: Any,
) -> Minimum:
    """The global minimum of ``objective``, a function ``(n, *shape) -> (n,)``, over a manifold or a region.

    By default, populations cool, restart and grow until independent islands agree on the best value. That needs no
    knowledge of the objective's scale, and uses its gradient if autograd gives one. With a ``kernel`` or a fixed
    ``schedule`` the run is classical annealing; ``GoyalShetty`` gives Algorithm 3 of Goyal and Shetty (2019).

    The objective is never called outside the region, nor at more than ``max_evaluations`` points, and NaN counts as
    no value. A value at or below ``stop_below`` ends the run at once. ``init`` holds one or more points to start
    from, and ``walkers`` fixes the size of populations. Ctrl-C returns the best so far, and any other exception
    carries it as ``error.best``. A result that should not be trusted has ``converged=False``, and warns.

    The value has gradients in whatever the objective and the region close over, and so has the point, at a smooth
    minimum inside the region. With ``batch=P`` the objective maps ``(P, n, *shape) -> (P, n)``. An earlier result
    may serve as ``init``. The other options are those of ``gw.sample``: ``seed``, ``dtype``, ``device``, ``compile``,
    ``progress``, ``writer``, ``checkpoint``, ``max_seconds`` and ``process_group``.

    >>> from torchgeowalk import Sphere
    >>> best = anneal(Sphere(3), lambda x: -x[:, 2], seed=0)
    >>> round(float(best.value), 5), best.converged
    (-1.0, True)
    """
    if schedule is not None and not isinstance(schedule, Adaptive | Fixed):
        raise TypeError(f"schedule must be an instance such as gw.schedules.Geometric(1.0, 0.9), got {schedule!r}.")
    if gradient is not True and gradient is not False and gradient != "auto":
        raise ValueError(f'gradient must be "auto", True or False, got {gradient!r}.')
    options = Options(**given)
    kernel = options.kernel
    if gradient is False and getattr(kernel, "uses_gradient", False):
        raise ValueError(f"kernel={kernel!r} needs gradients, but gradient=False. Leave out one of the two.")
    budget = None if max_evaluations is None else checks.count("max_evaluations", max_evaluations)
    stop_below = None if stop_below is None else checks.number("stop_below", stop_below)
    schedule = schedule or Adaptive()
    warm = None
    if isinstance(init := options.init, Minimum):
        options, warm = options.following(init.point), init.point.detach()
    differentiable = torch.is_grad_enabled()
    settings = {"schedule": schedule, "max_evaluations": budget, "stop_below": stop_below, "gradient": gradient}
    with open_call("anneal", space, objective, options, settings) as call:
        if budget is not None and budget < call.driver.ranks.size:
            raise ValueError(f"max_evaluations={budget} is the total, so it must be at least the number of ranks.")
        call.driver.budget = math.inf
        starts = call.init if warm is None else _warm_starts(call.target, warm)
        limits = (
            budget is not None or call.driver.deadline < math.inf,
            call.driver.ranks.share(budget) if budget else math.inf,
        )
        run = call.driver.journal.carry("run", lambda: _start(call, starts, *limits, stop_below, differentiable))
        try:
            drive(run, Request(kernel, schedule, gradient))
        except Exception as error:
            if (run.bests < math.inf).all():
                error.best = run.minimum("error", False)  # type: ignore[attr-defined]
                error.add_note(f"gw.anneal had reached {checks.show(run.bests)}. That result is this error's .best.")
            raise
        best, doubts = _conclude(run)
    verdict.warn(verdict.messages(doubts, call.target.batch))
    return _with_gradients(run, best) if differentiable and run.differentiable else best


def _warm_starts(target: Target, point: Tensor) -> Tensor | None:
    """An earlier result's points, unless the region has since moved away from them."""
    shape = (*([target.batch] if target.batch else []), *target.manifold.shape)
    if point.shape != shape:
        raise ValueError(f"init is a Minimum whose point has shape {tuple(point.shape)}, and this run needs {shape}.")
    x = target.manifold.accept("init", target.manifold.cast(point, target.beta.dtype, target.beta.device))
    x = x.reshape(target.problems, 1, *target.manifold.shape)
    return x if target.inside(x).all() else None


def _live(call: Call) -> Target:
    return call.target.but(region=call.region and call.region.renewed(call.target.batch))


def _start(
    call: Call, init: Tensor | None, limited: bool, budget: float, stop_below: float | None, differentiable: bool
) -> Run | BatchRun:
    run = (Run if call.target.batch is None else BatchRun)(call, init, limited, budget, stop_below)
    # Gradients are worth their evaluations only if these leave some for the search.
    if differentiable and budget > 2 * implicit.EVALUATIONS:
        x = run.home[:, None]
        with torch.enable_grad():
            region = _live(call).region
            run.differentiable = bool(region and region.has_levels and wants_gradient(lambda: region.levels(x)))
            run.differentiable |= manifold_moves(call.target.manifold, call.target.beta)
            call.driver.evaluations += 1
            try:
                run.differentiable |= wants_gradient(lambda: call.target.values(x))
            except RuntimeError:  # code such as model(x).numpy(), which needs gradients off; a true fault will recur
                run.differentiable = False
        run.objective.budget -= implicit.EVALUATIONS * run.differentiable
    return run


def _with_gradients(run: Run | BatchRun, best: Minimum) -> Minimum:
    if best.stderr or best.reason in ("interrupted", "unbounded"):
        zero = refusal(best.value, "A minimum that is noisy, unbounded or interrupted has no gradient. Detach it.")
        return dataclasses.replace(best, point=best.point + zero.to(best.point.dtype), value=best.value + zero)
    x = best.point.view(-1, *run.manifold.shape)
    with full_precision(x.device):
        point, value = implicit.attach(_live(run.call), x, best.value.view(-1), run.size_at(x))
    evaluations = best.evaluations + implicit.EVALUATIONS * run.call.driver.ranks.size
    point, value = point.view_as(best.point), value.view_as(best.value)
    return dataclasses.replace(best, point=point, value=value, evaluations=evaluations)


def _conclude(run: Run | BatchRun) -> tuple[Minimum, list[verdict.Doubt]]:
    objective, batch, reason = run.objective, run.call.target.batch, run.reason or ""
    run.secure_record()
    values, points = run.bests.cpu(), objective.point.view(-1, *run.manifold.shape)
    if (values == math.inf).any():
        index = int(values.argmax())
        raise ValueError(
            f"objective was NaN or +inf at all {run.engine.evaluations:,} points tried"
            f"{f' for problem {index}' if batch else ''}, such as x = {checks.show(points[index])}. "
            f"If it has a value somewhere, give such a point as init."
        )
    agreeing, islands = run.agreement()
    # A noisy value may be below the goal by luck, so its own test has decided.
    reached = values <= objective.stop_below if objective.stop_below is not None and batch else reason == "stop_below"
    unbounded = (values == -math.inf) | (run.manifold.flatten(points).abs().amax(-1).cpu() > 1e18)
    # A run that a limit cut short may have had too few islands for their agreement to mean much.
    agreed = run.settled(agreeing, islands) if reason in ("max_evaluations", "max_seconds") else agreeing >= run.quorum
    doubtful = unbounded | ~torch.as_tensor(agreed, device="cpu") | (reason == "interrupted" or run.among_needles)
    unsure = ~torch.as_tensor(reached, device="cpu") & doubtful
    if (unsure & unbounded).any():
        reason = "unbounded"
    elif reason == "stalled" and not unsure.any():
        reason = "agreement"
    index = int(unsure.int().argmax())
    message = (
        f"gw.anneal cannot vouch for its best value, {values[index]:.10g}, which "
        f"{agreeing[index] if batch else agreeing} of {islands} islands reached in {run.engine.evaluations:,} "
        f"evaluations. {_ADVICE.get(reason)}{_NEEDLES * run.among_needles}"
    )
    doubts = verdict.doubts((unsure, message))
    return run.minimum(reason, verdict.converged(doubts, batch)), doubts

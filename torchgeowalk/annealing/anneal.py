"""The public call."""

import math
import warnings
from typing import Any

import torch

from torchgeowalk import checks
from torchgeowalk.annealing import classical, noisy, portfolio
from torchgeowalk.annealing.minimum import Minimum
from torchgeowalk.annealing.run import Noisy, Run
from torchgeowalk.calls import open_call
from torchgeowalk.functions import Function
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.schedules import Adaptive, Fixed, Schedule
from torchgeowalk.search import Finished

_ADVICE = {
    "max_evaluations": "It spent max_evaluations first. Raise that.",
    "max_seconds": "It reached max_seconds first. Raise that.",
    "stalled": "It stopped making progress. To search for longer, pass max_evaluations or max_seconds.",
    "schedule": "The schedule ended first. Cool more slowly, use more walkers, or leave out kernel and schedule.",
    "flat": "The objective was the same at every point tried. If it is lower somewhere, give such a point as init.",
    "unbounded": "The objective seems to have no lower bound. Check its sign, or pass a bounded region.",
    "interrupted": "It was interrupted.",
    "agreement": "A last descent found a better value. Run again from the result, as init.",
}


def anneal(
    space: Any,
    objective: Function,
    *,
    schedule: Schedule | None = None,
    max_evaluations: int | None = None,
    stop_below: float | None = None,
    gradient: bool | str = "auto",
    seed: int | None = None,
    walkers: int | None = None,
    init: Any = None,
    kernel: Kernel | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: Any = None,
    max_seconds: float | None = None,
) -> Minimum:
    """The global minimum of ``objective``, a function ``(n, *shape) -> (n,)``, over a manifold or a region.

    By default, populations cool, restart and grow until independent islands agree on the best value. That needs no
    knowledge of the objective's scale, and uses its gradient if autograd gives one. With a ``kernel`` or a fixed
    ``schedule`` the run is classical annealing; ``GoyalShetty`` gives Algorithm 3 of Goyal and Shetty (2019).

    The objective is never called outside the region, nor at more than ``max_evaluations`` points, and NaN counts as
    no value. A value at or below ``stop_below`` ends the run at once. ``init`` holds one or more points to start
    from, and ``walkers`` fixes the size of populations. Ctrl-C returns the best so far, and any other exception
    carries it as ``error.best``. A result that should not be trusted has ``converged=False``, and warns.

    >>> from torchgeowalk import Sphere
    >>> best = anneal(Sphere(3), lambda x: -x[:, 2], seed=0)
    >>> round(float(best.value), 5), best.converged
    (-1.0, True)
    """
    if schedule is not None and not isinstance(schedule, Adaptive | Fixed):
        raise TypeError(f"schedule must be an instance such as gw.schedules.Geometric(1.0, 0.9), got {schedule!r}.")
    if gradient is not True and gradient is not False and gradient != "auto":
        raise ValueError(f'gradient must be "auto", True or False, got {gradient!r}.')
    if gradient is False and getattr(kernel, "uses_gradient", False):
        raise ValueError(f"kernel={kernel!r} needs gradients, but gradient=False. Leave out one of the two.")
    budget = None if max_evaluations is None else checks.count("max_evaluations", max_evaluations)
    stop_below = None if stop_below is None else checks.number("stop_below", stop_below)
    schedule = schedule or Adaptive()
    with open_call(
        "anneal",
        space,
        objective,
        seed=seed,
        walkers=walkers,
        init=init,
        kernel=kernel,
        dtype=dtype,
        device=device,
        compile=compile,
        progress=progress,
        writer=writer,
        max_seconds=max_seconds,
        settings={"schedule": schedule, "max_evaluations": budget, "stop_below": stop_below, "gradient": gradient},
    ) as call:
        run = Run(call, budget or math.inf, stop_below)
        try:
            reason = _search(run, kernel, schedule, gradient, limited=budget is not None or max_seconds is not None)
        except Finished as finished:
            reason = finished.args[0]
        except KeyboardInterrupt:
            if run.objective.value == math.inf:
                raise
            reason = "interrupted"
        except Exception as error:
            if run.objective.value < math.inf:
                error.best = run.minimum("error", converged=False)  # type: ignore[attr-defined]
                error.add_note(f"gw.anneal had reached {run.objective.value:.10g}. That result is this error's .best.")
            raise
        return _conclude(run, reason)


def _search(run: Run, kernel: Kernel | None, schedule: Schedule, gradient: bool | str, limited: bool) -> str:
    default = kernel is None and not isinstance(schedule, Fixed)
    try:
        if not run.survey(gradient):
            return "flat"
        if default:
            return portfolio.search(run, limited)
        return classical.search(run, kernel or GeodesicWalk(), schedule, limited)
    except Noisy:
        if not default:
            raise ValueError(
                "objective gave two values for one point. A Metropolis filter clings to lucky values, so leave out "
                "kernel and schedule, and the run will average the noise; or make the objective deterministic."
            ) from None
    return noisy.search(run, limited)


def _conclude(run: Run, reason: str) -> Minimum:
    objective, tally = run.objective, run.tally
    if objective.value == math.inf:
        raise ValueError(
            f"objective was NaN or +inf at all {run.engine.evaluations:,} points tried, such as "
            f"x = {checks.show(objective.point)}. If it has a value somewhere, give such a point as init."
        )
    if objective.value == -math.inf or run.manifold.flatten(objective.point).abs().max() > 1e18:
        reason = "stop_below" if reason == "stop_below" else "unbounded"
    agreeing = tally.at(tally.best if run.stderr else objective.value)
    converged = reason == "stop_below" or (agreeing >= run.quorum and reason not in ("unbounded", "interrupted"))
    if converged and reason == "stalled":
        reason = "agreement"
    if not converged:
        warnings.warn(
            f"gw.anneal cannot vouch for its best value, {objective.value:.10g}, which {agreeing} of {tally.islands} "
            f"islands reached in {run.engine.evaluations:,} evaluations. {_ADVICE[reason]}",
            checks.ConvergenceWarning,
            stacklevel=3,
        )
    return run.minimum(reason, converged)

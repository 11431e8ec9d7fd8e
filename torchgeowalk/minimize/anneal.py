"""The public call."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import in_plain_terms, open_call
from torchgeowalk.functions import Function
from torchgeowalk.gradients import implicit
from torchgeowalk.gradients.attach import refusal
from torchgeowalk.kernels import GeodesicWalk, Kernel
from torchgeowalk.minimize import conclusion
from torchgeowalk.minimize.maximum import Max
from torchgeowalk.minimize.migration import upgrade
from torchgeowalk.minimize.population_annealing import PopulationAnnealing
from torchgeowalk.minimize.result import Minimum
from torchgeowalk.minimize.search import Search
from torchgeowalk.options import Device, Options, Path
from torchgeowalk.runtime.precision import full_precision
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.schedules import Adaptive, Fixed, Schedule
from torchgeowalk.target import Target
from torchgeowalk.views import View


def anneal(
    space: Any,
    objective: Function,
    *,
    schedule: Schedule | None = None,
    kernel: Kernel | None = None,
    gradient: bool | str = "auto",
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    stop_below: float | None = None,
    init: Any = None,
    walkers: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: "Writer | None" = None,
    checkpoint: Path | None = None,
    process_group: Any = None,
) -> Minimum:
    """The global minimum of a function over a manifold or a region.

    By default, basin hopping with BFGS and restarts of CMA-ES share the evaluations until independent islands agree on
    the best value. That needs no knowledge of the objective's scale, and averages away its noise if it has any. With a
    ``kernel`` or a fixed ``schedule`` the run is population annealing, and with ``GoyalShetty`` it is Algorithm 3 of
    Goyal and Shetty (2019).

    Ctrl-C returns the best so far, and any other exception carries it as ``error.best``.

    Args:
        space: A manifold, or a region of one. The objective is never called outside it.
        objective: Maps points ``(n, *shape)`` to values ``(n,)``, or with ``batch=P``, ``(P, n, *shape)`` to
            ``(P, n)``. NaN counts as no value. State the largest of many smooth terms as a ``gw.Max``.
        schedule: One of ``gw.schedules``: the temperatures of population annealing.
        kernel: One of ``gw.kernels``: its moves. The default with a fixed schedule is ``GeodesicWalk()``.
        gradient: ``"auto"`` uses the gradient if autograd gives one, ``False`` never does, and ``True`` insists.
        max_evaluations: The most points at which the objective is called, for each problem.
        max_seconds: A limit on the time. It is the only option that makes a seeded run depend on the clock.
        stop_below: A value this low ends the run at once. Agreement above it does not.
        init: One or more points to start from, or an earlier result. The search still covers the whole space.
        walkers: Fixes the size of populations, which otherwise start small and grow.
        batch: The number of problems to solve at once.
        seed: By default it is drawn from torch's global generator.
        dtype: float32 or float64. By default that of ``init``, the region or the manifold, or else torch's.
        device: Chosen in the same way.
        compile: Whether the moves and the objective go through ``torch.compile``. ``"auto"``: once that pays.
        progress: Whether to show a progress bar. By default a long run in a terminal does.
        writer: A TensorBoard ``SummaryWriter`` or a directory.
        checkpoint: A file from which the same call resumes, bit for bit.
        process_group: Ranks that each run their own islands, and all return the pooled result.

    Returns:
        A ``Minimum``. One that should not be trusted has ``converged=False``, and comes with a warning. Its value has
        gradients in whatever the objective and the region close over, and so has its point, at a smooth minimum
        inside the region.

    Example:
        >>> from torchgeowalk import Sphere
        >>> best = anneal(Sphere(3), lambda x: -x[:, 2], seed=0)
        >>> round(float(best.value), 5), best.converged
        (-1.0, True)

    References:
        Goyal and Shetty (2019), "Sampling and optimization on convex sets in Riemannian manifolds of non-negative
        curvature". Wales and Doye (1997), "Global optimization by basin-hopping and the lowest energy structures of
        Lennard-Jones clusters containing up to 110 atoms". Hansen (2016), "The CMA evolution strategy: a tutorial",
        arXiv:1604.00772.
    """
    options = Options.among(locals())
    if schedule is not None and not isinstance(schedule, Adaptive | Fixed):
        raise TypeError(f"schedule must be an instance such as gw.schedules.Geometric(1.0, 0.9), got {schedule!r}.")
    if gradient is not True and gradient is not False and gradient != "auto":
        raise ValueError(f'gradient must be "auto", True or False, got {gradient!r}.')
    if gradient is False and getattr(kernel, "uses_gradient", False):
        raise ValueError(f"kernel={kernel!r} needs gradients, but gradient=False. Leave out one of the two.")
    budget = None if max_evaluations is None else checks.count("max_evaluations", max_evaluations)
    stop_below = None if stop_below is None else checks.number("stop_below", stop_below)
    schedule = schedule or Adaptive()
    differentiable = torch.is_grad_enabled()
    settings = {"schedule": schedule, "max_evaluations": budget, "stop_below": stop_below, "gradient": gradient}
    terms = objective.terms if isinstance(objective, Max) else None
    with in_plain_terms(space, objective, options, density=False) as (view, space, objective, options):
        earlier = _earlier_point(init, view)
        options = options if earlier is None else options.following(earlier)
        with open_call("anneal", space, objective, options, settings, upgrade=upgrade, earlier=earlier) as call:
            starts = call.init if earlier is None else _warm_starts(call.target, earlier)
            annealing = None
            if kernel is not None or isinstance(schedule, Fixed):
                annealing = PopulationAnnealing(kernel or GeodesicWalk(), schedule, starts)
            plain_terms = terms if view is None or terms is None else view.function(terms)
            search = Search(call, starts, annealing, gradient, stop_below, differentiable, plain_terms)
            best, doubts = conclusion.conclude(search, conclusion.pool(search, _run(search, view)))
    verdict.warn(verdict.messages(doubts, call.target.batch))
    return _shown(_with_gradients(search, best) if search.sources else best, view)


def _earlier_point(init: Any, view: View | None) -> Tensor | None:
    if not isinstance(init, Minimum):
        return None
    if (view is None) != (init.coordinates is None):
        raise ValueError(
            "init is a Minimum on another space: only one has named or constrained parameters. Leave it out."
        )
    return (init.point if init.coordinates is None else init.coordinates).detach()


def _shown(best: Minimum, view: View | None) -> Minimum:
    if view is None:
        return best
    others = tuple(other._replace(point=view.show(other.point)) for other in best.runners_up)
    return dataclasses.replace(best, point=view.show(best.point), runners_up=others, coordinates=best.point)


def _run(search: Search, view: View | None) -> str:
    """Returns why it ended."""
    driver = search.call.driver
    try:
        reason = driver.run("anneal", search, together=True) or search.reason
        if search.averaging is not None and reason != "interrupted":
            with driver.no_deadline():
                driver.run("average", search.averaging)
    except Exception as error:
        if search.started:
            best = conclusion.minimum(search, "error", search.problem.objective.best.isnan())
            error.best = _shown(best, view)  # type: ignore[attr-defined]
            error.add_note(f"gw.anneal had reached {checks.show(best.value)}. That result is this error's .best.")
        raise
    if reason == "interrupted" and not search.started:
        raise KeyboardInterrupt
    assert reason is not None
    return reason


def _warm_starts(target: Target, point: Tensor) -> Tensor | None:
    """An earlier result's points, unless the region has since moved away from them."""
    shape = (*([target.batch] if target.batch else []), *target.manifold.shape)
    if point.shape != shape:
        raise ValueError(f"init is a Minimum whose point has shape {tuple(point.shape)}, and this run needs {shape}.")
    x = target.manifold.accept("init", target.manifold.cast(point, target.beta.dtype, target.beta.device))
    x = x.reshape(target.problems, 1, *target.manifold.shape)
    return x if target.inside(x).all() else None


def _with_gradients(search: Search, best: Minimum) -> Minimum:
    if search.averaging is not None or best.reason in ("interrupted", "unbounded"):
        reason = "A minimum that is noisy, unbounded or interrupted has no gradient. Detach it."
        zero = refusal(best.value, reason, search.sources)
        return dataclasses.replace(best, point=best.point + zero.to(best.point.dtype), value=best.value + zero)
    x = best.point.view(-1, *search.problem.manifold.shape)
    with full_precision(x.device):
        point, value = implicit.attach(search.live, x, best.value.view(-1), search.problem.size_at(x))
    evaluations = best.evaluations + implicit.EVALUATIONS * search.context.ranks.size
    point, value = point.view_as(best.point), value.view_as(best.value)
    return dataclasses.replace(best, point=point, value=value, evaluations=evaluations)

"""``gw.sample``."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import in_plain_terms, open_call
from torchgeowalk.functions import Function
from torchgeowalk.kernels import Kernel
from torchgeowalk.options import Device, Options, Path, Space
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.sampling.costs import fitted_to_function
from torchgeowalk.sampling.migration import upgrade
from torchgeowalk.sampling.pooling import pool
from torchgeowalk.sampling.results import Result, Samples
from torchgeowalk.sampling.run import Request, run
from torchgeowalk.sampling.viewed import ViewedSamples, judged_at_boundaries
from torchgeowalk.sampling.warm_up import WarmUp


def sample(
    space: Space,
    log_prob: Function | None = None,
    *,
    ess: float | None = None,
    draws: int | None = None,
    thin: int | None = None,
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
) -> Samples:
    """Draw from the uniform law on a manifold or region, or from the density ``exp(log_prob)`` on it.

    Walkers are tempered to the target by sequential Monte Carlo, and then run as Markov chains with frozen tuning.

    Args:
        space: A manifold or a region.
        log_prob: Maps points ``(n, *shape)`` to ``(n,)``: a log density against the Riemannian volume, up to a
            constant. It is never called outside the region, and may be ``-inf``. On a whole unbounded space, a NaN or
            an exception far from the mass counts as ``-inf``. For named parameters it gets a dict.
        ess: Run until the worst effective sample size reaches this. The default is 4000.
        draws: Instead of ``ess``, keep this many draws for each walker.
        thin: Kernel steps between draws. By default, enough to make the draws nearly independent.
        seed: Reproduces the run, and leaves the global generator alone.
        walkers: How many chains run as one batch.
        init: One point or many that are known to be good. They help to find the region and its modes. The search
            still covers the whole space. For named parameters, a dict. An earlier result, of a target that is close
            to this one, lends its walkers and tuning.
        kernel: One of ``gw.kernels``. By default the run picks, and the result says what.
        dtype: ``torch.float32`` or ``torch.float64``. By default that of ``init`` or of the region, else torch's.
        device: Likewise.
        batch: Run this many problems at once. Functions then map ``(batch, n, *shape)`` to ``(batch, n)``.
        compile: Whether the steps go through ``torch.compile``. ``"auto"`` compiles when the run will repay it.
        progress: Whether to show a bar. By default, on long runs in a terminal.
        writer: A ``SummaryWriter`` or a directory for TensorBoard.
        checkpoint: A file to save the run in as it goes. If it exists, the run resumes from it.
        max_seconds: Stop after about this long, with whatever has been drawn.
        process_group: Spread the islands over these ranks. Each of them gets the combined result.

    Returns:
        ``Samples``, whose ``points`` are ``(walkers, draws, *shape)``. A run that should not be trusted has
        ``converged == False``, and emits a ``ConvergenceWarning``.

    Example:
        >>> import torchgeowalk as gw
        >>> height = sample(gw.Sphere(3), lambda x: 50 * x[:, 2], seed=0).mean(lambda x: x[:, 2])
        >>> bool(abs(height.value - 0.98) < 4 * height.stderr)
        True

    References:
        Goyal and Shetty (2019), Sampling and optimization on convex sets in Riemannian manifolds of non-negative
        curvature, PMLR 99. Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
    """
    options, warm = without_earlier(Options.among(locals()))
    if ess is not None and draws is not None:
        raise ValueError(f"Give ess or draws, not both; got ess={ess!r} and draws={draws!r}.")
    ess = None if ess is None else checks.positive("ess", ess)
    draws = None if draws is None else checks.count("draws", draws)
    thin = None if thin is None else checks.count("thin", thin)
    settings = {"ess": ess, "draws": draws, "thin": thin}
    identity: dict[str, Any] = {"upgrade": upgrade, "earlier": points_of(warm)}
    with (
        in_plain_terms(space, log_prob, options) as (view, space, log_prob, options),
        open_call("sample", space, log_prob, options, settings, **identity) as call,
    ):
        call = fitted_to_function(call)
        result = pool(call, run(call, Request(kernel, ess, draws, thin, warm)))
    result = judged_at_boundaries(result, view, result)
    verdict.warn(result.doubts)
    return result if view is None else ViewedSamples.of(result, view)


def without_earlier(options: Options) -> tuple[Options, WarmUp | None]:
    """If ``init`` is an earlier result: the options without it, but with its dtype and device, and its walkers."""
    earlier = options.init
    if not isinstance(earlier, Result):
        return options, None
    if earlier.warm is None:
        return replace(options, init=None), None
    return options.following(earlier.warm.population.target.beta), earlier.warm


def points_of(warm: WarmUp | None) -> Tensor | None:
    return None if warm is None else warm.population.state.point

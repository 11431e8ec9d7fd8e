"""``gw.sample``."""

from typing import Any

import torch

from torchgeowalk import checks, verdict
from torchgeowalk.calls import open_call
from torchgeowalk.functions import Function
from torchgeowalk.kernels import Kernel
from torchgeowalk.sampling.ranks import combine
from torchgeowalk.sampling.results import Result, Samples
from torchgeowalk.sampling.run import Request, run
from torchgeowalk.sampling.warm_up import WarmUp


def sample(
    space: Any,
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
    device: torch.device | str | None = None,
    batch: int | None = None,
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: Any = None,
    checkpoint: Any = None,
    max_seconds: float | None = None,
    process_group: Any = None,
) -> Samples:
    """Draw from the uniform law on a manifold or region, or from the density ``exp(log_prob)`` on it.

    Args:
        space: A manifold or a region.
        log_prob: Maps points ``(n, *shape)`` to ``(n,)``: a log density against the Riemannian volume, up to a
            constant. It is never called outside the region, and may be ``-inf``.
        ess: Run until the worst effective sample size reaches this. The default is 4000.
        draws: Instead of ``ess``, keep this many draws for each walker.
        thin: Kernel steps between draws. By default, enough to make the draws nearly independent.
        seed: Reproduces the run, and leaves the global generator alone.
        walkers: How many chains run as one batch.
        init: One point or many that are known to be good. They help to find the region and its modes. Walkers start
            from the uniform law wherever they can, so that the result does not depend on ``init``. An earlier
            result, of a target that is close to this one, lends its walkers and tuning and saves the warm-up.
        kernel: One of ``gw.kernels``. By default the run picks, and the result says what.
        dtype, device: By default those of ``init`` or the region's tensors, else torch's defaults.
        batch: Run this many problems at once. Functions then map ``(batch, n, *shape)`` to ``(batch, n)``.
        compile: Whether the steps go through ``torch.compile``. ``"auto"`` compiles when the run will repay it.
        progress: Whether to show a bar. By default, on long runs in a terminal.
        writer: A ``SummaryWriter`` or a directory for TensorBoard.
        checkpoint: A file to save the run in as it goes. If it exists, the run resumes from it.
        max_seconds: Stop after about this long, with whatever has been drawn.
        process_group: Spread the islands over these ranks. Each of them gets the combined result.

    A run that should not be trusted has ``converged == False`` and emits a ``ConvergenceWarning``.

    >>> import torchgeowalk as gw
    >>> height = sample(gw.Sphere(3), lambda x: 50 * x[:, 2], seed=0).mean(lambda x: x[:, 2])
    >>> bool(abs(height.value - 0.98) < 4 * height.stderr)
    True
    """
    if ess is not None and draws is not None:
        raise ValueError(f"Give ess or draws, not both; got ess={ess!r} and draws={draws!r}.")
    ess = None if ess is None else checks.positive("ess", ess)
    draws = None if draws is None else checks.count("draws", draws)
    thin = None if thin is None else checks.count("thin", thin)
    init, warm, dtype = earlier(init, dtype)
    with open_call(
        "sample",
        space,
        log_prob,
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
        batch=batch,
        checkpoint=checkpoint,
        process_group=process_group,
        settings={"ess": ess, "draws": draws, "thin": thin},
    ) as call:
        result = combine(call, run(call, Request(kernel, ess, draws, thin, warm)))
    verdict.warn(result.doubts)
    return result


def earlier(init: Any, dtype: torch.dtype | None) -> tuple[Any, WarmUp | None, torch.dtype | None]:
    """Split ``init`` into starting points and the walkers of an earlier result, whose dtype a run follows."""
    if not isinstance(init, Result):
        return init, None, dtype
    return None, init.warm, dtype or (init.warm.population.target.beta.dtype if init.warm else None)

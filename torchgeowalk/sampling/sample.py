"""``gw.sample``."""

from typing import Any, Unpack

from torchgeowalk import checks, verdict
from torchgeowalk.calls import open_call
from torchgeowalk.functions import Function
from torchgeowalk.options import Options, following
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
    **options: Unpack[Options],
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
    options, warm = earlier(options)
    with open_call("sample", space, log_prob, options, {"ess": ess, "draws": draws, "thin": thin}) as call:
        result = combine(call, run(call, Request(options.get("kernel"), ess, draws, thin, warm)))
    verdict.warn(result.doubts)
    return result


def earlier(options: Options) -> tuple[Options, WarmUp | None]:
    """If ``init`` is an earlier result: the options without it, but with its dtype and device, and its walkers."""
    init = options.get("init")
    if not isinstance(init, Result):
        return options, None
    if init.warm is None:
        return options | {"init": None}, None
    return following(options, init.warm.population.target.beta), init.warm

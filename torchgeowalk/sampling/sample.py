"""``gw.sample``: warm up, then draw until the verdict is good."""

import math
import warnings
from typing import Any

import torch

from torchgeowalk import checks
from torchgeowalk.calls import Call, open_call, require_memory
from torchgeowalk.engine.probes import check_invariance
from torchgeowalk.engine.start import exact_draws, hot_target
from torchgeowalk.functions import Function
from torchgeowalk.kernels import Kernel
from torchgeowalk.sampling.chains import Chains
from torchgeowalk.sampling.diagnostics import Diagnosis, diagnose
from torchgeowalk.sampling.results import Samples
from torchgeowalk.sampling.warm_up import warm_up

ISLANDS = 32
DEFAULT_ESS = 4000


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
    compile: bool | str = "auto",
    progress: bool | None = None,
    writer: Any = None,
    max_seconds: float | None = None,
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
            from the uniform law wherever they can, so that the result does not depend on ``init``.
        kernel: One of ``gw.kernels``. By default the run picks, and the result says what.
        dtype, device: By default those of ``init`` or the region's tensors, else torch's defaults.
        compile: Whether the steps go through ``torch.compile``. ``"auto"`` compiles when the run will repay it.
        progress: Whether to show a bar. By default, on long runs in a terminal.
        writer: A ``SummaryWriter`` or a directory for TensorBoard.
        max_seconds: Stop after about this long, with whatever has been drawn.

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
        settings={"ess": ess, "draws": draws, "thin": thin},
    ) as call:
        result = _sample(call, kernel, ess, draws, thin)
    if result.doubts:
        warnings.warn(" ".join(result.doubts), checks.ConvergenceWarning, stacklevel=2)
    return result


def _sample(call: Call, kernel: Kernel | None, ess: float | None, draws: int | None, thin: int | None) -> Samples:
    engine, target, manifold = call.engine, call.target, call.target.manifold
    if manifold.cannot_sample:
        raise ValueError(
            f"{manifold} cannot be sampled exactly: {manifold.cannot_sample}. gw.anneal still works on it."
        )
    if target.function is None and target.region is None and manifold.log_volume == math.inf:
        raise ValueError(f"{manifold} has infinite volume, so no uniform law. Give a log_prob or a bounded region.")
    goal = ess or DEFAULT_ESS
    walkers = call.walkers or _default_walkers(manifold.size, goal)
    kept = walkers * draws if draws else 2 * goal
    request = f"walkers={walkers} with draws={draws}" if draws else f"ess={goal:g}"
    require_memory(request, 2 * kept * (manifold.size + 1) * target.beta.dtype.itemsize, target.beta.device)
    if (
        kernel is None
        and target.function is None
        and (exact := _exact(call, walkers, draws or math.ceil(goal / walkers)))
    ):
        return exact
    while True:
        islands = min(ISLANDS, walkers)
        warm = warm_up(engine, target, kernel, islands, math.ceil(walkers / islands), call.init, goal)
        # Many draws of a slow kernel need not each be independent.
        chains = Chains(engine, warm, walkers, thin or min(warm.thin, max(1, 4000 // (draws or 1))))
        if draws:
            chains.extend(draws, exact_thin=thin is not None)
            diagnosis = chains.diagnose()
        else:
            diagnosis = _draw_until(chains, goal, engine.work + (60 if ess is None else 3600), thin is not None)
        doubts = chains.faults() or chains.shortfalls(diagnosis)
        if not doubts and not draws and diagnosis.ess < goal:
            doubts = [f"The effective sample size is {diagnosis.ess:,.0f}, short of {goal:,.0f}. {_advice(diagnosis)}"]
        if engine.out_of_time and (doubts or len(chains) < (draws or 0)):
            doubts.insert(0, "max_seconds ran out.")
        # Where walkers cannot cross between modes, only more walkers can weigh them better.
        larger = ISLANDS * math.ceil(walkers / ISLANDS * min(32, max(4, 2 * goal / diagnosis.ess)))
        can_grow = call.walkers is None and larger <= 2**18 and larger * manifold.size <= 2**23 and engine.work < 60
        helps = _is_frozen(diagnosis) and chains.population.weighted and not chains.faults()
        if not (doubts and helps and can_grow) or engine.out_of_time:
            return chains.result(diagnosis, doubts)
        walkers = larger


def _default_walkers(size: int, ess: float) -> int:
    """Enough to fill the vector units and to learn a shape, and more when a long run will repay their warm-up."""
    wanted = min(max(1024, ess / 64), 8192, max(512, 2**18 / size))
    return 2 ** int(math.log2(wanted))


def _exact(call: Call, walkers: int, draws: int) -> Samples | None:
    """Independent draws, where rejection is cheap."""
    engine, manifold = call.engine, call.target.manifold
    hot = hot_target(call.target, call.init)
    if hot.reference is not None or len(exact_draws(engine, hot, 64, 64 * 16)) < 64:
        return None
    x = exact_draws(engine, hot, walkers * draws, math.inf)
    if len(x) < walkers * draws:
        return None
    x = x.reshape(walkers, draws, *manifold.shape)
    check_invariance(engine, call.target, x[None])
    island = torch.arange(walkers, device=x.device) * min(ISLANDS, walkers) // walkers
    zeros = call.target.beta.new_zeros(walkers, draws)
    rhat = diagnose(manifold, x.transpose(0, 1), zeros.mT, island).rhat
    engine.evaluations += walkers * draws
    engine.report("sampling", 1.0, values=zeros, best=zeros.min())
    return Samples(
        x, island, zeros, float(walkers * draws), rhat, True, engine.evaluations, "exact draws", 1.0, 1, manifold
    )


def _is_frozen(diagnosis: Diagnosis) -> bool:
    return diagnosis.turnover < 2


def _advice(diagnosis: Diagnosis) -> str:
    if _is_frozen(diagnosis):
        return "Walkers do not cross between the target's modes, so use more walkers."
    return "Mixing is slow; pass ess= to run for longer."


def _draw_until(chains: Chains, goal: float, limit: float, exact_thin: bool) -> Diagnosis:
    engine, walkers = chains.engine, len(chains.island)
    more, restarts = max(8, math.ceil(goal / walkers)), 0
    while True:
        chains.extend(more, exact_thin)
        diagnosis = chains.diagnose()
        shortfalls = chains.shortfalls(diagnosis)
        needed = max(goal / diagnosis.ess, (diagnosis.rhat - 1) / 0.01, 1.5 if shortfalls else 0)
        hopeless = _is_frozen(diagnosis) and diagnosis.turnover < 1.2 and len(chains) >= 32 and not diagnosis.drifting
        if needed <= 1 or hopeless or chains.faults() or engine.out_of_time or walkers < 4:
            return diagnosis
        more = math.ceil(len(chains) * min(3, 1.1 * needed - 1)) + 1
        if engine.work + chains.work(more) > limit:
            return diagnosis
        if diagnosis.drifting and restarts < 8:
            more, restarts = math.ceil(1.5 * len(chains)), restarts + 1
            chains.clear()
        # Memory stays within a few draws for each effective sample.
        while (len(chains) + more) * walkers > max(8 * goal, 64 * walkers) and len(chains) >= 8 and not exact_thin:
            chains.halve()
            more = math.ceil(more / 2)

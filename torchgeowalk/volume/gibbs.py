"""A density on a manifold as a ``torch.distributions.Distribution``."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.calls import build_target, resolve_space
from torchgeowalk.distributions.base import ManifoldDistribution, broadcast
from torchgeowalk.distributions.support import Support, require
from torchgeowalk.functions import Function, call
from torchgeowalk.identity import fingerprint_of
from torchgeowalk.kernels import Kernel
from torchgeowalk.minimize import anneal
from torchgeowalk.options import Device, Options, Path, Space
from torchgeowalk.randomness import SEEDS
from torchgeowalk.runtime.precision import full_precision
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.sampling import Samples, sample
from torchgeowalk.sampling.results import Result
from torchgeowalk.volume.normalizer import WARM_ESS, Normalised, normalise, with_gradient


@dataclass
class _History:
    """What a law has learned from its runs. Its expanded copies share this, so a run of one serves them all."""

    options: Options
    seeds: torch.Generator | None
    earlier: Samples | None = None
    known: Normalised | None = None

    def next_options(self) -> Options:
        seed = None if self.seeds is None else int(torch.randint(SEEDS, (), generator=self.seeds, device="cpu"))
        if self.earlier is None:
            return replace(self.options, seed=seed)
        return replace(self.options, seed=seed, init=self.earlier, checkpoint=None)


class Gibbs(ManifoldDistribution):
    """The law with density proportional to ``exp(log_prob)`` on a manifold or region, against Riemannian volume.

    The normaliser is estimated when first needed, and again, from the last walkers, whenever the density or the region
    has changed. So one object serves a whole run of maximum likelihood: ``-gibbs.log_prob(data).mean()`` has the right
    gradient.

    Args:
        space: A manifold or a region. The event shape is that of its points.
        log_prob: Maps points ``(n, *shape)`` to ``(n,)``, up to a constant.
        stderr: Of the log normaliser, as for ``gw.log_normalizer``.
        batch: The number of laws, which is then the batch shape.
        checkpoint: A file for the first run, which does the warm-up. Later runs go on from its walkers.
        validate_args: By default ``log_prob`` refuses a point off the manifold, and is ``-inf`` outside the region.
            With ``True`` it refuses that too, and with ``False`` neither.
        seed, walkers, init, kernel, dtype, device, compile, progress, writer, max_seconds, process_group: As for
            ``gw.sample``, for each run.

    Example:
        >>> import torchgeowalk as gw
        >>> Gibbs(gw.Sphere(3), lambda x: 5 * x[:, 2], seed=0).sample((10,)).shape
        torch.Size([10, 3])

    References:
        Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(
        self,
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
        validate_args: bool | None = None,
    ) -> None:
        options = Options.among(locals())
        checks.function("log_prob", log_prob)
        manifold, self.region = resolve_space(space, _a_point(init))
        self.space = self.region or manifold
        self.function = log_prob
        self.stderr = stderr
        self.batch = None if batch is None else checks.count("batch", batch)
        seeds = None if seed is None else torch.Generator("cpu").manual_seed(checks.count("seed", seed, 0))
        self._history = _History(options, seeds)
        self._refuses_outside = bool(validate_args)
        super().__init__(manifold, [self.batch] if self.batch else [], validate_args is None or validate_args)

    def __repr__(self) -> str:
        return f"Gibbs({self.space})"

    @property
    def support(self) -> Support:
        """The region, or else the manifold."""
        return Support(self.manifold, self.region, self.batch)

    @property
    def mode(self) -> Tensor:
        """The highest point that ``gw.anneal`` finds. Each use is a new search."""
        options = self._history.next_options()
        if (earlier := _points_of(options.init)) is not None:
            options = replace(options.following(earlier.real), init=earlier[:, 0] if self.batch else earlier[0, 0])
        names = ("seed", "init", "dtype", "device", "batch", "compile", "progress", "max_seconds", "process_group")
        best = anneal(self.space, lambda x: -self._unnormalised(x), **{name: getattr(options, name) for name in names})
        return best.point.expand(self.batch_shape + self.event_shape)

    def _unnormalised(self, x: Tensor) -> Tensor:
        return call("log_prob", self.function, x, self.manifold.ndim, self.batch)

    @torch.no_grad()
    def _has_changed(self) -> bool:
        history = self._history
        if history.known is None or (old := history.known.fingerprint) is None:
            return True
        options = replace(history.options, dtype=old.target.beta.dtype, device=old.target.beta.device)
        target = build_target("Gibbs", self.space, self.function, options, None)
        saved = old.state_dict()
        saved["numbers"] = saved["numbers"] | {"init": []}
        with full_precision(target.beta.device):
            changed = fingerprint_of(target, None).difference(saved, tolerance=0)
        return changed is not None or repr(target.manifold) != repr(old.target.manifold)

    def _normalised(self) -> tuple[Tensor, Samples]:
        """The log normaliser of the present density, with its gradient, and the draws that give that."""
        history = self._history
        if self._has_changed():
            with torch.no_grad():
                history.known = normalise("Gibbs", self.space, self.function, self.stderr, history.next_options())
            history.earlier = history.known.draws
            verdict.warn(history.known.estimate.doubts)
        assert history.known is not None and history.known.draws is not None
        estimate, draws = history.known.estimate, history.known.draws
        return with_gradient(estimate.value, estimate.stderr, draws), draws

    def log_normalizer(self) -> Tensor:
        """The current estimate, shaped like the batch, with its gradient."""
        return self._normalised()[0].expand(self.batch_shape)

    def entropy(self) -> Tensor:
        """An estimate, with its gradient: the log normaliser less the mean of ``log_prob`` over that run's draws."""
        normaliser, draws = self._normalised()
        return (normaliser - draws.mean(self._unnormalised).value).expand(self.batch_shape)

    def log_prob(self, value: Any) -> Tensor:
        """The normalised log density at points ``(..., *batch_shape, *shape)``; ``-inf`` outside the region."""
        history, shape, x = self._history, self.manifold.shape, checks.tensor("value", value)
        self.manifold._assert_check_shape(x.shape, "value")
        x = self.manifold.accept("value", x) if self._validate_args else x
        leading = broadcast(value=x.shape[: x.ndim - len(shape)], law=self.batch_shape)
        if (like := checks.stated(value)) is not None:
            history.options = replace(history.options.following(like), init=history.options.init)
        normaliser, draws = self._normalised()
        inner = draws.points.reshape(self.batch or 1, -1, *shape)[:, 0].to(normaliser.device)
        x = x.to(inner).expand(leading + shape)
        if self._refuses_outside:
            require("value", x, self.support)
        inside = self.support.inside(x).reshape(-1, self.batch or 1)
        safe = torch.where(self.manifold.per_point(inside), x.reshape(inside.shape + shape), inner)
        return torch.where(inside, self._unnormalised(safe.transpose(0, 1)).mT, -math.inf).reshape(leading) - normaliser

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws that are nearly independent: a random subset of a run with at least twice as many effective ones."""
        history, count = self._history, math.prod((*sample_shape, *self.batch_shape)) // (self.batch or 1)
        draws = sample(self.space, self.function, ess=max(2 * count, WARM_ESS), **vars(history.next_options()))
        history.earlier = draws
        x = draws.points.reshape(self.batch or 1, -1, *self.manifold.shape).transpose(0, 1)
        order = torch.randperm(len(x), generator=history.seeds, device="cpu")
        chosen = order[torch.arange(count, device="cpu") % len(x)]  # a run that was cut short may have too few
        return x[chosen.to(x.device)].reshape(self._extended_shape(sample_shape)).to(draws.island.device)


def _points_of(init: Any) -> Tensor | None:
    """The walkers ``(problems, n, *shape)`` of an ``init`` that is an earlier result."""
    if not isinstance(init, Result) or init.warm is None:
        return None
    points = init.warm.population.state.point
    return points.reshape(len(points), -1, *init.warm.population.target.manifold.shape)


def _a_point(init: Any) -> Tensor | None:
    """What tells a geoopt manifold the shape of its points."""
    if isinstance(init, Result):
        return None if (points := _points_of(init)) is None else points[0, 0]
    return None if init is None else checks.tensor("init", init)

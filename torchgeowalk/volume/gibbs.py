"""A density on a manifold as a ``torch.distributions.Distribution``."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchgeowalk import checks, verdict
from torchgeowalk.calls import build_target, resolve_space
from torchgeowalk.functions import Function, call
from torchgeowalk.identity import fingerprint_of
from torchgeowalk.kernels import Kernel
from torchgeowalk.options import Device, Options, Path, Space
from torchgeowalk.randomness import SEEDS
from torchgeowalk.runtime.precision import full_precision
from torchgeowalk.runtime.tensorboard import Writer
from torchgeowalk.sampling import Samples, sample
from torchgeowalk.sampling.results import Result
from torchgeowalk.volume.normalizer import WARM_ESS, Normalised, normalise, with_gradient


class Gibbs(Distribution):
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
        seed, walkers, init, kernel, dtype, device, compile, progress, writer, max_seconds, process_group: As for
            ``gw.sample``, for each run.

    Example:
        >>> import torchgeowalk as gw
        >>> Gibbs(gw.Sphere(3), lambda x: 5 * x[:, 2], seed=0).sample((10,)).shape
        torch.Size([10, 3])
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
    ) -> None:
        self._options = Options.among(locals())
        checks.function("log_prob", log_prob)
        point = None if init is None or isinstance(init, Result) else checks.tensor("init", init)
        self.manifold, self.region = resolve_space(space, point)
        self.space = self.region or self.manifold
        self.function = log_prob
        self.stderr = stderr
        self.batch = batch
        self._seeds = None if seed is None else torch.Generator("cpu").manual_seed(checks.count("seed", seed, 0))
        self._earlier: Samples | None = None
        self._known: Normalised | None = None
        super().__init__(torch.Size([batch] if batch else []), torch.Size(self.manifold.shape), validate_args=False)

    def __repr__(self) -> str:
        return f"Gibbs({self.space})"

    def _next_options(self) -> Options:
        seed = None if self._seeds is None else int(torch.randint(SEEDS, (), generator=self._seeds, device="cpu"))
        if self._earlier is None:
            return replace(self._options, seed=seed)
        return replace(self._options, seed=seed, init=self._earlier, checkpoint=None)

    @torch.no_grad()
    def _has_changed(self) -> bool:
        if self._known is None or (old := self._known.fingerprint) is None:
            return True
        options = replace(self._options, dtype=old.target.beta.dtype, device=old.target.beta.device)
        target = build_target("Gibbs", self.space, self.function, options, None)
        saved = old.state_dict()
        saved["numbers"] = saved["numbers"] | {"init": []}
        with full_precision(target.beta.device):
            changed = fingerprint_of(target, None).difference(saved, tolerance=0)
        return changed is not None or repr(target.manifold) != repr(old.target.manifold)

    def log_normalizer(self) -> Tensor:
        """The current estimate, shaped like the batch, with its gradient."""
        if self._has_changed():
            with torch.no_grad():
                self._known = normalise("Gibbs", self.space, self.function, self.stderr, self._next_options())
            self._earlier = self._known.draws
            verdict.warn(self._known.estimate.doubts)
        assert self._known is not None and self._known.draws is not None
        return with_gradient(self._known.estimate.value, self._known.estimate.stderr, self._known.draws)

    def log_prob(self, value: Any) -> Tensor:
        """The normalised log density at points ``(..., *batch_shape, *shape)``; ``-inf`` outside the region."""
        x, shape = self.manifold.accept("value", checks.tensor("value", value)), self.manifold.shape
        if (like := checks.stated(value)) is not None:
            self._options = replace(self._options.following(like), init=self._options.init)
        normaliser = self.log_normalizer()
        assert self._known is not None and self._known.draws is not None
        inner = self._known.draws.points.reshape(self.batch or 1, -1, *shape)[:, :1].to(normaliser.device)
        leading = torch.broadcast_shapes(x.shape[: x.ndim - len(shape)], self.batch_shape)
        x = x.to(inner).expand(leading + shape).reshape(-1, self.batch or 1, *shape).transpose(0, 1)
        inside = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        if self.region is not None:
            inside = self.region.prepared(inner.dtype.to_real(), inner.device, self.batch).contains(x)
        safe = torch.where(self.manifold.per_point(inside), x, inner)
        unnormalised = call("log_prob", self.function, safe, self.manifold.ndim, self.batch)
        return torch.where(inside, unnormalised, -math.inf).mT.reshape(leading) - normaliser

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws that are nearly independent: a random subset of a run with at least twice as many effective ones."""
        count = math.prod(sample_shape)
        draws = sample(self.space, self.function, ess=max(2 * count, WARM_ESS), **vars(self._next_options()))
        self._earlier = draws
        x = draws.points.reshape(self.batch or 1, -1, *self.manifold.shape).transpose(0, 1)
        order = torch.randperm(len(x), generator=self._seeds, device="cpu")
        chosen = order[torch.arange(count, device="cpu") % len(x)]  # a run that was cut short may have too few
        return x[chosen.to(x.device)].reshape(self._extended_shape(sample_shape)).to(draws.island.device)

"""A density on a manifold as a ``torch.distributions.Distribution``."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchgeowalk import checks, verdict
from torchgeowalk.calls import resolve_space
from torchgeowalk.functions import Function, call
from torchgeowalk.gradients.score import log_mean_weight
from torchgeowalk.sampling import Estimate, Samples, sample
from torchgeowalk.volume.normalizer import normalise


class Gibbs(Distribution):
    """The law with density proportional to ``exp(log_prob)`` on a manifold or region, against Riemannian volume.

    ``options`` are those that ``gw.sample`` and ``gw.log_normalizer`` share, and ``stderr``. The normaliser is
    estimated when first needed, and again, from the last walkers, whenever the density or the region has changed. So
    one object serves a whole run of maximum likelihood: ``-gibbs.log_prob(data).mean()`` has the right gradient.

    >>> import torchgeowalk as gw
    >>> Gibbs(gw.Sphere(3), lambda x: 5 * x[:, 2], seed=0).sample((10,)).shape
    torch.Size([10, 3])
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, space: Any, log_prob: Function, *, stderr: float | None = None, **options: Any) -> None:
        checks.function("log_prob", log_prob)
        self.manifold, self.region = resolve_space(space, None)
        self.space, self.function, self.stderr, self.batch = space, log_prob, stderr, options.get("batch")
        seed, self._init = options.pop("seed", None), options.pop("init", None)
        self._seeds = None if seed is None else torch.Generator().manual_seed(checks.count("seed", seed, 0))
        self._options = options
        self._known: tuple[Estimate, Samples, Tensor] | None = None
        super().__init__(torch.Size([self.batch] if self.batch else []), torch.Size(self.manifold.shape), False)

    def __repr__(self) -> str:
        return f"Gibbs({self.space})"

    def _settings(self) -> Any:
        seed = None if self._seeds is None else int(torch.randint(2**62, (), generator=self._seeds))
        return {**self._options, "seed": seed, "init": self._init}

    def _unnormalised(self, x: Tensor, inner: Tensor) -> Tensor:
        """At points ``(problems, n, *shape)``. ``inner`` stands in for those outside the region."""
        inside = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        if self.region is not None:
            inside = self.region.renewed(self.batch).contains(x)
        safe = torch.where(self.manifold.per_point(inside), x, inner.to(x))
        return torch.where(inside, call("log_prob", self.function, safe, self.manifold.ndim, self.batch), -math.inf)

    @torch.no_grad()
    def _fingerprint(self, draws: Samples) -> Tensor:
        x = (draws.points if self.batch else draws.points[None]).flatten(1, 2).to(draws.island.device)
        region = self.region and self.region.renewed(self.batch)
        if region is not None and not region.contains(x).all():
            return x.real.new_zeros(0)
        levels = [region.levels(x[:, :32]).flatten()] if region is not None and region.has_levels else []
        if draws.warm is not None and draws.warm.lookouts is not None:
            x = torch.cat([x, draws.warm.lookouts[0][:, 0]], 1)
        return torch.cat([self._unnormalised(x, x[:, :1]).flatten(), *levels]).nan_to_num()

    def log_normalizer(self) -> Tensor:
        """The current estimate, with its gradient."""
        if self._known is None or not torch.equal(self._known[2], self._fingerprint(self._known[1])):
            with torch.no_grad():
                estimate, draws = normalise("Gibbs", self.space, self.function, self.stderr, self._settings())
            verdict.warn(estimate.doubts)
            assert draws is not None
            self._known, self._init = (estimate, draws, self._fingerprint(draws)), draws
        estimate, draws, _ = self._known
        scores = draws.scores()
        return estimate.value if scores is None else estimate.value + log_mean_weight(scores).view_as(estimate.value)

    def log_prob(self, value: Any) -> Tensor:
        """The normalised log density at points ``(..., *batch_shape, *shape)``; ``-inf`` outside the region."""
        like, x = checks.stated(value), self.manifold.accept("value", checks.tensor("value", value))
        if like is not None:
            self._options.setdefault("dtype", like.dtype)
            self._options.setdefault("device", like.device)
        normaliser, shape = self.log_normalizer(), self.manifold.shape
        assert self._known is not None
        inner = self._known[1].points.reshape(self.batch or 1, -1, *shape)[:, :1]
        leading = torch.broadcast_shapes(x.shape[: x.ndim - len(shape)], self.batch_shape)
        x = x.to(inner).expand(leading + shape).reshape(-1, self.batch or 1, *shape).transpose(0, 1)
        return self._unnormalised(x, inner).mT.reshape(leading) - normaliser

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws that are nearly independent: a random subset of a run with at least twice as many effective ones."""
        count, settings = math.prod(sample_shape), self._settings()
        self._init = draws = sample(self.space, self.function, ess=max(2 * count, 1000), **settings)
        x = draws.points.reshape(self.batch or 1, -1, *self.manifold.shape).transpose(0, 1)
        chosen = torch.randperm(len(x), generator=self._seeds, device="cpu")[:count]
        return x[chosen.to(x.device)].reshape(self._extended_shape(sample_shape))

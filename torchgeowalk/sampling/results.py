"""What sampling returns."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

import scipy.special
import torch
from torch import Tensor

from torchgeowalk import checks, verdict
from torchgeowalk.functions import Function, call
from torchgeowalk.gradients.score import Reweighting, Score
from torchgeowalk.gradients.trace import Trace
from torchgeowalk.manifolds import Manifold
from torchgeowalk.randomness import Randomness
from torchgeowalk.sampling.diagnostics import mean_variance
from torchgeowalk.sampling.rarity import Rarity
from torchgeowalk.sampling.warm_up import WarmUp
from torchgeowalk.smc.probes import differ, not_invariant

_CHUNK = 2**18  # numbers in the draws that a statistic is given at once
_PROBE = 32  # draws on which a statistic is examined


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result:
    #: A bool, or with ``batch=P`` a tensor of ``P``.
    converged: Any
    #: For one problem, the points at which ``log_prob`` was evaluated or, if there is none, that were proposed.
    evaluations: int
    #: Why ``converged`` is false.
    doubts: tuple[str, ...] = ()
    #: The walkers and tuning that a later call reuses when this is its ``init``, and what gives gradients.
    warm: WarmUp | None = None
    score: Score | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A saved result leaves out the user's functions, which may not pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {"warm": None, "score": None}

    @property
    def _verdict(self) -> str:
        good = torch.as_tensor(self.converged)
        return "converged" if good.all() else f"{int((~good).sum())} NOT CONVERGED" if good.ndim else "NOT CONVERGED"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate(Result):
    """A Monte Carlo estimate, whose standard error comes from the scatter of independent islands."""

    value: Tensor
    stderr: Tensor
    islands: int

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """A confidence interval, by Student's t."""
        level = checks.positive("level", level, below=1)
        half = float(scipy.special.stdtrit(max(self.islands - 1, 1), 0.5 + level / 2)) * self.stderr
        return self.value.detach() - half, self.value.detach() + half

    def __float__(self) -> float:
        return float(self.value.detach())

    def __repr__(self) -> str:
        if self.value.ndim:
            return f"Estimate({checks.show(self.value)} ± at most {float(self.stderr.max()):.2g}, {self._verdict})"
        return f"Estimate({self.value.item():.6g} ± {self.stderr.item():.2g}, {self._verdict})"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Samples(Result):
    """Equally weighted draws, and the verdict on them. With ``batch=P``, all but ``island`` gain a leading ``P``."""

    #: ``(walkers, draws, *shape)``; for named parameters, a dict of those.
    points: Any
    #: ``(walkers,)``. Walkers of different islands are independent.
    island: Tensor
    #: The log density of each draw as ``log_prob`` gave it, ``(walkers, draws)``; 0 for the uniform law.
    log_prob: Tensor
    #: The worst effective sample size and nested R-hat over many statistics, and the share of steps accepted.
    ess: Any
    rhat: Any
    acceptance: Any
    #: What made the draws, with its tuning, and its steps between draws.
    kernel: str
    thin: int
    manifold: Manifold

    def __post_init__(self) -> None:
        if self.score is not None:
            self.score.note(self.points if self.batch else self.points[None])

    @property
    def batch(self) -> int | None:
        return len(self.log_prob) if self.log_prob.ndim == 3 else None

    def scores(self) -> Tensor | None:
        """Zeros ``(problems, walkers, draws)`` with the gradient of each draw's log weight, if anything needs one."""
        lead = () if self.batch else None
        return None if self.score is None else self.score(self.points[lead], self.log_prob[lead])

    def mean(self, f: Function | None = None) -> Estimate:
        """The expectation of ``f``, which maps ``(n, *shape)`` to ``(n, ...)``. By default, that of the point itself.

        The value has gradients in whatever ``f``, ``log_prob`` and the region close over. It is not converged if it
        is not finite, or if it rests on a handful of draws; but an event, as bools, always has an honest ``stderr``.
        """
        if f is not None:
            checks.function("f", f)

        def statistic(x: Tensor) -> Tensor:
            return x if f is None else call("f", f, x, self.manifold.ndim, self.batch, wide=True)

        lead, device = () if self.batch else None, self.island.device
        points, trace = self.points[lead], Trace()
        probe = points[:, :_PROBE, 0].to(device)  # draws may be kept in host memory
        self._check_invariance(f, probe)
        rarity = Rarity(trace.run(lambda: statistic(probe)))
        gradients = Reweighting(statistic)
        if self.score is not None:
            gradients = self.score.reweighting(points, self.log_prob[lead], statistic)
        means, chunk = [], max(1, _CHUNK // points[:, 0].numel())
        for first in range(0, points.shape[1], chunk):
            walkers = slice(first, first + chunk)
            values = gradients.f(points[:, walkers].to(device))
            rarity.add(values)
            wide = torch.complex128 if values.is_complex() else torch.float64
            means.append(gradients.weigh(values, walkers).mean(2, dtype=wide))
        by_walker = torch.cat(means, 1).transpose(0, 1)
        value = gradients.finish(by_walker.mean(0))
        parts = torch.view_as_real(by_walker.detach()) if value.is_complex() else by_walker.detach().unsqueeze(-1)
        stderr = mean_variance(parts, self.island).sum(-1).sqrt().nan_to_num(math.inf, math.inf)
        stderr, doubts = rarity.judge(value.detach(), stderr, torch.as_tensor(self.ess), trace.operations)
        messages, converged = verdict.messages(doubts, self.batch), verdict.converged(doubts, self.batch, device)
        verdict.warn(messages)
        dtype, which = torch.promote_types(values.dtype, points.dtype.to_real()), () if self.batch else 0
        return Estimate(
            value=value.to(dtype)[which],
            stderr=stderr.to(dtype.to_real())[which],
            islands=int(self.island.max()) + 1,
            converged=self.converged & converged,
            evaluations=self.evaluations,
            doubts=self.doubts + messages,
            warm=self.warm,
        )

    @torch.no_grad()
    def _check_invariance(self, f: Function | None, x: Tensor) -> None:
        manifold = self.manifold
        if manifold.quotient and f is not None:
            z = Randomness(0, x.dtype.to_real(), x.device).normal(*x.shape[:2], manifold.uniform_size)
            a, b = (call("f", f, y, manifold.ndim, self.batch, wide=True) + 0.0 for y in (x, manifold.regauge(x, z)))
            if differ(a, b, x.dtype.to_real()).reshape(*x.shape[:2], -1).any(-1).float().mean() >= 0.2:
                raise not_invariant("f", manifold, x[0, 0])

    def to_arviz(self) -> Any:
        """For ArviZ, with each walker as a chain: the points as ``x`` or by name, and ``lp`` as a statistic."""
        import arviz

        def array(field: Tensor) -> Any:
            field = torch.view_as_real(field) if field.is_complex() else field
            return (field.movedim(0, 2) if self.batch else field).cpu().numpy()

        named = self.points if isinstance(self.points, dict) else {"x": self.points}
        posterior = {name: array(field) for name, field in named.items()}
        groups: Any = {"posterior": posterior, "sample_stats": {"lp": array(self.log_prob)}}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*chain.*")  # more chains than draws is the design
            return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def __repr__(self) -> str:
        size = " x ".join(f"{n} {name}" for n, name in zip(self.log_prob.shape[::-1], _AXES, strict=False))
        ess, rhat = torch.as_tensor(self.ess).min(), torch.as_tensor(self.rhat).max()
        return f"Samples({size} on {self.manifold}, ess={ess:,.0f}, rhat={rhat:.3f}, {self._verdict}, by {self.kernel})"


_AXES = ("draws", "walkers", "problems")

"""What sampling returns."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import scipy.special
import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.manifolds import Manifold
from torchgeowalk.sampling.diagnostics import mean_variance


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A Monte Carlo estimate, whose standard error comes from the scatter of independent islands."""

    value: Tensor
    stderr: Tensor
    converged: bool
    evaluations: int
    islands: int

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """A confidence interval, by Student's t."""
        level = checks.positive("level", level, below=1)
        half = float(scipy.special.stdtrit(max(self.islands - 1, 1), 0.5 + level / 2)) * self.stderr
        return self.value - half, self.value + half

    def __float__(self) -> float:
        return float(self.value.detach())

    def __repr__(self) -> str:
        if self.value.ndim:
            body = f"{checks.show(self.value)} ± at most {float(self.stderr.abs().max()):.2g}"
        else:
            body = f"{self.value.item():.6g} ± {self.stderr.item():.2g}"
        return f"Estimate({body}{'' if self.converged else ', NOT CONVERGED'})"


@dataclass(frozen=True, repr=False, eq=False)
class Samples:
    """Equally weighted draws, and the verdict on them."""

    #: ``(walkers, draws, *shape)``.
    points: Tensor
    #: ``(walkers,)``. Walkers of different islands are independent.
    island: Tensor
    #: The log density of each draw as ``log_prob`` gave it, ``(walkers, draws)``; 0 for the uniform law.
    log_prob: Tensor
    #: The worst effective sample size and nested R-hat, over many statistics.
    ess: float
    rhat: float
    converged: bool
    #: Points at which ``log_prob`` was evaluated or, if there is none, that were proposed.
    evaluations: int
    #: What made the draws, with its tuning.
    kernel: str
    acceptance: float
    #: Kernel steps between draws.
    thin: int
    manifold: Manifold
    #: Why ``converged`` is false.
    doubts: tuple[str, ...] = field(default=())

    def mean(self, f: Function | None = None) -> Estimate:
        """The expectation of ``f``, which maps ``(n, *shape)`` to ``(n, ...)``. By default, that of the point itself."""
        if f is not None:
            checks.function("f", f)
        means = []
        for chunk in self.points.split(max(1, 2**18 // self.points[0].numel())):
            values = chunk if f is None else call("f", f, chunk, self.manifold.ndim, wide=True)
            wide = torch.complex128 if values.is_complex() else torch.float64
            means.append(values.mean(1, dtype=wide))
        by_walker, islands = torch.cat(means), int(self.island.max()) + 1
        parts = torch.view_as_real(by_walker) if by_walker.is_complex() else by_walker.unsqueeze(-1)
        stderr = mean_variance(parts.detach(), self.island).sum(-1).sqrt().nan_to_num(math.inf, math.inf)
        real = self.points.dtype.to_real()
        dtype = torch.promote_types(values.dtype, real)
        value = by_walker.mean(0).to(dtype)
        return Estimate(value, stderr.to(dtype.to_real()), self.converged, self.evaluations, islands)

    def to_arviz(self) -> Any:
        """For ArviZ, with each walker as a chain: the points as ``x``, and ``lp`` among the sample statistics."""
        import arviz

        x = torch.view_as_real(self.points) if self.points.is_complex() else self.points
        groups = {"posterior": {"x": x.cpu().numpy()}, "sample_stats": {"lp": self.log_prob.cpu().numpy()}}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*chains.*|.*chain dimension.*")  # many short chains are the design
            return arviz.from_dict(**groups) if arviz.__version__.startswith("0.") else arviz.from_dict(groups)

    def __repr__(self) -> str:
        walkers, draws = self.points.shape[:2]
        verdict = "converged" if self.converged else "NOT CONVERGED"
        return (
            f"Samples({walkers} walkers x {draws} draws on {self.manifold}, ess={self.ess:,.0f}, "
            f"rhat={self.rhat:.3f}, {verdict}, by {self.kernel})"
        )

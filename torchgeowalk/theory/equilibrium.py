"""``gw.theory.equilibrium_gap``: Theorem 57, applied only where it is entitled to be."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.functions import Function, call
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, HitAndRun, Kernel, Slice
from torchgeowalk.sampling import Estimate, sample
from torchgeowalk.theory.bounds import Bound, gap_bound
from torchgeowalk.theory.findings import Applicability
from torchgeowalk.theory.hypotheses import applicability

#: A subclass may override the step, so these vouch only for themselves.
REVERSIBLE = (GeodesicWalk, Hamiltonian, HitAndRun, Slice)


@dataclass(frozen=True, repr=False, eq=False)
class Gap:
    """How far the mean of an objective at equilibrium can lie above its minimum. It bounds no single draw."""

    #: ``T (n + 1)``, or ``None`` for the reasons in ``withheld``.
    bound: Bound | None
    withheld: tuple[str, ...]
    #: The mean of the objective under ``exp(-f / T)``. ``None`` if a hypothesis failed before anything was drawn.
    mean: Estimate | None
    hypotheses: Applicability

    def floor(self, level: float = 0.95) -> Tensor:
        """A lower bound on the minimum, with one-sided confidence ``level`` in the Monte Carlo error of the mean."""
        if self.bound is None or self.mean is None:
            raise ValueError(f"Theorem 57 gives no bound here. {' '.join(self.withheld)}")
        if checks.positive("level", level, below=1) <= 0.5:
            raise ValueError(f"level must be above 0.5, got {level!r}. For 95% confidence, pass 0.95.")
        return self.mean.interval(2 * level - 1)[0] - self.bound.value

    def __repr__(self) -> str:
        if self.bound is None:
            return f"Gap(no bound. {' '.join(self.withheld)})"
        return f"Gap(at equilibrium, E f - min f <= {self.bound.value:.6g} by Theorem 57; E f = {self.mean})"


def equilibrium_gap(
    space: Any,
    objective: Function,
    temperature: float | Tensor,
    *,
    convex: bool = False,
    kernel: Kernel | None = None,
    ess: float | None = None,
    seed: int | None = None,
    init: Any = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    max_seconds: float | None = None,
) -> Gap:
    """Sample ``exp(-objective / temperature)``, and report ``E f - min f <= T (n + 1)`` if Theorem 57 allows it.

    The last stage of an annealing run is not at equilibrium, so this runs its own, with the options of ``gw.sample``.
    The bound is withheld unless all of these are so:

    - ``convex=True`` declares the region and the objective convex, and ``applicability`` refutes neither;
    - the Ricci curvature is known to be non-negative;
    - the kernel is reversible: one of ``gw.kernels``, or a class that sets ``reversible = True``;
    - the run converges.

    Args:
        space: A manifold or a region.
        objective: Maps points ``(n, *shape)`` to ``(n,)``.
        temperature: T.
        convex: Your word that the region and the objective are geodesically convex.
        kernel, ess, seed, init, dtype, device, max_seconds: As in ``gw.sample``.

    Returns:
        The bound and the objective's mean, or the reasons for which the bound is withheld.

    >>> from torchgeowalk import Ball, Sphere
    >>> gap = equilibrium_gap(Ball(Sphere(3), [0, 0, 1], 1.0), lambda x: -x[:, 2], 0.01, convex=True, seed=0)
    >>> gap.bound.value, bool(gap.floor() < -1 < gap.mean.value)
    (0.03, True)
    """
    checks.function("objective", objective)
    temperature = checks.positive("temperature", temperature)
    if not isinstance(convex, bool):
        raise TypeError(f"convex must be True or False, got {convex!r}.")
    shared: dict[str, Any] = {"seed": seed, "init": init, "dtype": dtype, "device": device}
    found = applicability(space, objective, **shared)
    if withheld := _obstacles(found, convex, kernel):
        return Gap(None, withheld, None, found)

    def log_prob(x: Tensor) -> Tensor:
        return call("objective", objective, x, x.ndim - 1) / -temperature

    draws = sample(space, log_prob, kernel=kernel, ess=ess, max_seconds=max_seconds, **shared)
    mean = draws.mean(objective)
    if not draws.converged:
        return Gap(None, ("The run did not reach equilibrium.", *draws.doubts), mean, found)
    return Gap(gap_bound(draws.manifold.dim, temperature), (), mean, found)


def _obstacles(found: Applicability, convex: bool, kernel: Kernel | None) -> tuple[str, ...]:
    reasons = [] if convex else ["The problem was not declared convex; if it is, pass convex=True."]
    if found.ricci.status != "holds":
        reasons.append(f"The Ricci curvature is not known to be non-negative ({found.ricci})")
    for name, finding in (("region", found.region), ("objective", found.objective)):
        if finding is not None and finding.status == "fails":
            reasons.append(f"The {name} is not convex: {finding.reason}")
    if not (kernel is None or type(kernel) in REVERSIBLE or getattr(kernel, "reversible", False)):
        reasons.append(f"{kernel!r} is not known to be reversible; if it is, give its class reversible = True.")
    return tuple(reasons)

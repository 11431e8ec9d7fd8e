"""The statements of the theorems, as functions. They assume the hypotheses, which ``applicability`` examines."""

import itertools
import math
from typing import Self

from torchgeowalk import checks
from torchgeowalk.schedules import GoyalShetty
from torchgeowalk.theory.parameters import Geometry

#: Theorem 38 needs ``step² <= 1 / (OVERLAP_DIVISOR √n R)``.
OVERLAP_DIVISOR = 100
#: Theorem 53 needs a local conductance above this.
LEAST_CONDUCTANCE = 0.04


class Bound(float):
    """A number from a theorem, which can be used as any float.

    With ``order_only``, the theorem has an unstated constant, taken here to be 1. Such a number compares two problems,
    and promises nothing about either.
    """

    meaning: str
    theorem: int
    order_only: bool

    def __new__(cls, value: float, meaning: str = "", theorem: int = 0, order_only: bool = False) -> Self:
        bound = super().__new__(cls, value)
        bound.meaning, bound.theorem, bound.order_only = meaning, theorem, order_only
        return bound

    @property
    def value(self) -> float:
        return float(self)

    def __repr__(self) -> str:
        if self.order_only:
            return f"O({self.value:.3g}) {self.meaning} (Theorem {self.theorem}: an order only, with no constant)"
        return f"{self.value:.6g} {self.meaning} (Theorem {self.theorem})"


def safe_step(geometry: Geometry, s: float = 0.5) -> Bound:
    """Theorem 48: the largest step with ``step² <= 1 / (100 √n R)`` and ``step <= s r / (4 n^1.5)``.

    Up to that step, the walk's s-conductance is of order ``step / D``: sets of mass below ``s`` are left out of
    account. Theorem 3 takes ``s = epsilon / (2 * warmness)``.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        s: At most 0.5.

    Returns:
        The step, for ``gw.kernels.GeodesicWalk``.

    >>> safe_step(Geometry(dim=4, curvature_norm=0, inner_radius=1, diameter=2))
    0.015625 as the largest step (Theorem 48)
    """
    n, s = _checked(geometry).dim, checks.positive("s", s)
    if s > 0.5:
        raise ValueError(f"s must be at most 0.5, got {s!r}. It is the mass of the sets that may trap the walk.")
    return Bound(min(_overlap_step(geometry), s * geometry.inner_radius / (4 * n**1.5)), "as the largest step", 48)


def mixing_time(geometry: Geometry, *, epsilon: float, warmness: float) -> Bound:
    """Theorem 3: ``O(H² D² n³ (R + 1) / (r² ε²) · log(H / ε))`` steps bring the uniform walk within ``epsilon`` in
    total variation, from a start whose density is at most ``H = warmness`` times the target's.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        epsilon: The total variation distance to reach, below 1.
        warmness: The most by which the start's density exceeds the target's, as a ratio.

    Returns:
        The count of steps, as an order only.
    """
    epsilon, warmness = _accuracy(epsilon, warmness)
    return Bound(_cost(geometry) * (warmness / epsilon) ** 2 * _log(warmness / epsilon), "steps", 3, order_only=True)


def mixing_time_from_conductance(
    geometry: Geometry, *, step: float, conductance: float, epsilon: float, warmness: float
) -> Bound:
    """Theorem 53: ``O(D² / (step² (ℓ - 0.04)⁴) · log(H / ε))`` steps, if the local conductance is everywhere at least
    ``ℓ = conductance``. That is ``1 - c₂``: the proof's c₂ bounds the chance of staying, not of moving.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        step: The walk's step, within the first limit of :func:`safe_step`.
        conductance: The least chance that a step moves. :func:`local_conductance` estimates it.
        epsilon: The total variation distance to reach, below 1.
        warmness: The most by which the start's density exceeds the target's, as a ratio.

    Returns:
        The count of steps, as an order only.
    """
    epsilon, warmness = _accuracy(epsilon, warmness)
    step, conductance = checks.positive("step", step), checks.number("conductance", conductance)
    if step > (limit := _overlap_step(_checked(geometry))):
        raise ValueError(f"Theorem 53 needs a step of at most {limit:.6g} at this curvature, got step={step!r}.")
    if not LEAST_CONDUCTANCE < conductance <= 1:
        raise ValueError(
            f"conductance must be above {LEAST_CONDUCTANCE} and at most 1, got {conductance!r}. At a sharp corner no "
            f"step is small enough for that; use mixing_time."
        )
    value = (geometry.diameter / step) ** 2 / (conductance - LEAST_CONDUCTANCE) ** 4 * _log(warmness / epsilon)
    return Bound(value, "steps", 53, order_only=True)


def gibbs_mixing_time(
    geometry: Geometry, *, lipschitz: float, temperature: float, epsilon: float, warmness: float
) -> Bound:
    """Theorem 56: for the density ``exp(-f / T)`` of a convex, L-Lipschitz f, Theorem 3's steps times ``(L / T)²``.

    The proof assumes that this factor exceeds 1, so a smaller one counts as 1.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        lipschitz: A Lipschitz constant of the objective on the region.
        temperature: T.
        epsilon: The total variation distance to reach, below 1.
        warmness: The most by which the start's density exceeds the target's, as a ratio.

    Returns:
        The count of steps, as an order only.
    """
    slope = checks.positive("lipschitz", lipschitz) / checks.positive("temperature", temperature)
    uniform = mixing_time(geometry, epsilon=epsilon, warmness=warmness)
    return Bound(uniform.value * max(slope, 1) ** 2, "steps", 56, order_only=True)


def schedule_length(
    geometry: Geometry, *, lipschitz: float, epsilon: float, failure_probability: float, start: float | None = None
) -> Bound:
    """Theorem 4: how many temperatures ``GoyalShetty`` visits, from ``start`` (by default ``L D``) to ``εδ / (n + 1)``.

    The count is exact. The coolings between them number at most the proof's ``√n log(T₀ (n + 1) / (εδ))``, rounded up.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        lipschitz: A Lipschitz constant of the objective on the region.
        epsilon: How near to the minimum the value must come.
        failure_probability: The chance that it may fail to.
        start: The first temperature.

    Returns:
        The count of temperatures.
    """
    schedule, start = _schedule(geometry, lipschitz, epsilon, failure_probability, start)
    n = geometry.dim
    coolings = next(stage for stage in itertools.count() if schedule.at(stage, n, start) <= schedule.final(n))
    return Bound(1 + coolings, "temperatures", 4)


def annealing_calls(
    geometry: Geometry, *, lipschitz: float, epsilon: float, failure_probability: float, start: float | None = None
) -> Bound:
    """Theorem 4: the steps, each one call of each oracle, that come within ``epsilon`` of the minimum.

    ``O(D² n^7.5 (R + 1) L² / (r² ε² δ⁶) · log(n/δ · log(T₀ (n + 1) / (εδ))) · log⁵(T₀ n / (εδ)))``, where δ is
    ``failure_probability`` and T₀ is ``start``, by default ``L D``.

    Args:
        geometry: The region's parameters, from :func:`geometry`.
        lipschitz: A Lipschitz constant of the objective on the region.
        epsilon: How near to the minimum the value must come.
        failure_probability: The chance that it may fail to.
        start: The first temperature.

    Returns:
        The count of calls, as an order only.
    """
    schedule, start = _schedule(geometry, lipschitz, epsilon, failure_probability, start)
    n, epsilon, delta = geometry.dim, schedule.epsilon, schedule.failure_probability
    logs = _log(n / delta * _log(start / schedule.final(n))) * _log(start * n / (epsilon * delta)) ** 5
    value = _cost(geometry) * n**4.5 * (float(lipschitz) / epsilon) ** 2 / delta**6 * logs
    return Bound(value, "calls of each oracle", 4, order_only=True)


def gap_bound(dim: int, temperature: float) -> Bound:
    """Theorem 57: ``E f - min f <= T (n + 1)`` under ``exp(-f / T)``. ``equilibrium_gap`` checks the hypotheses first.

    Args:
        dim: n, the manifold's dimension.
        temperature: T.

    Returns:
        The bound on the mean gap.

    >>> gap_bound(9, 0.01)
    0.1 as the largest mean of f - min f at equilibrium (Theorem 57)
    """
    value = checks.positive("temperature", temperature) * (checks.count("dim", dim) + 1)
    return Bound(value, "as the largest mean of f - min f at equilibrium", 57)


def _checked(geometry: Geometry) -> Geometry:
    if not isinstance(geometry, Geometry):
        raise TypeError(f"geometry must be a Geometry, got {geometry!r}. Make one with gw.theory.geometry(space).")
    return geometry


def _overlap_step(geometry: Geometry) -> float:
    """Theorem 38's limit, below which the steps from two nearby points overlap."""
    divisor = OVERLAP_DIVISOR * math.sqrt(geometry.dim) * geometry.curvature_norm
    return divisor**-0.5 if divisor else math.inf


def _cost(geometry: Geometry) -> float:
    aspect = _checked(geometry).diameter / geometry.inner_radius
    return aspect**2 * geometry.dim**3 * (geometry.curvature_norm + 1)


def _log(x: float) -> float:
    """Inside an order, a logarithm stands for a factor that is at least 1."""
    return max(math.log(x), 1.0)


def _accuracy(epsilon: float, warmness: float) -> tuple[float, float]:
    if checks.positive("warmness", warmness) < 1:
        raise ValueError(f"warmness is a largest ratio of two densities, so it must be at least 1; got {warmness!r}.")
    return checks.positive("epsilon", epsilon, below=1), float(warmness)


def _schedule(
    geometry: Geometry, lipschitz: float, epsilon: float, failure_probability: float, start: float | None
) -> tuple[GoyalShetty, float]:
    spread = checks.positive("lipschitz", lipschitz) * _checked(geometry).diameter
    schedule = GoyalShetty(epsilon, failure_probability, start=start)
    return schedule, schedule.at(0, geometry.dim, spread)

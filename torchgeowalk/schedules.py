"""How the temperature falls. Pass one as ``schedule=``; the default is ``Adaptive()``."""

import math
from dataclasses import KW_ONLY, dataclass

from torchgeowalk import checks

__all__ = ["Adaptive", "Fixed", "Geometric", "GoyalShetty", "Schedule"]


class Schedule:
    """Either ``Adaptive`` or a subclass of ``Fixed``."""


@dataclass(frozen=True)
class Adaptive(Schedule):
    """Needs no scale. With a ``kernel``, population annealing cools as fast as keeps its resampling weights even.

    With none, the default solvers run, which narrow by themselves and restart.
    """


class Fixed(Schedule):
    """Temperatures that are set in advance, in the objective's units. A subclass writes ``at``."""

    #: Steps of the kernel in each stage. ``None`` lets the run choose.
    steps: int | None = None

    def at(self, stage: int, dim: int, spread: float) -> float:
        """The temperature of a stage.

        Args:
            stage: Counted from 0.
            dim: The dimension of the space.
            spread: The range of the objective at the start.

        Returns:
            A positive number, in the objective's units.
        """
        raise NotImplementedError

    def final(self, dim: int) -> float | None:
        """The temperature after which the run ends, if there is one."""
        return None


@dataclass(frozen=True)
class Geometric(Fixed):
    """``start * ratio ** stage``.

    Args:
        start: The first temperature, in the objective's units.
        ratio: At most 1, which holds the temperature.

    Example:
        >>> Geometric(8.0, 0.5).at(stage=2, dim=3, spread=1.0)
        2.0

    References:
        Kirkpatrick, Gelatt and Vecchi (1983), "Optimization by simulated annealing".
    """

    start: float
    ratio: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "start", checks.positive("start", self.start))
        object.__setattr__(self, "ratio", checks.positive("ratio", self.ratio))
        if self.ratio > 1:
            raise ValueError(f"ratio must be at most 1, got {self.ratio}. To cool by 5% a stage, pass 0.95.")

    def at(self, stage: int, dim: int, spread: float) -> float:
        return self.start * self.ratio**stage


@dataclass(frozen=True)
class GoyalShetty(Fixed):
    """The schedule of Algorithm 3 in Goyal and Shetty (2019), for a convex objective on a convex region.

    In dimension n, each stage cools by ``1 - 1/√n``, down to ``epsilon * failure_probability / (n + 1)``. A draw at
    that temperature is within ``epsilon`` of the minimum, except with ``failure_probability``. The ratio would be 0
    in dimension 1, which takes that of dimension 2.

    Args:
        epsilon: The error allowed, in the objective's units.
        failure_probability: Of one trial, below 1.
        start: The first temperature. By default the observed range of the objective.
        steps: Of the walk in each stage. The default is empirical, because Theorem 4 gives no constants.

    Example:
        >>> GoyalShetty(0.1, 0.1).at(stage=1, dim=4, spread=6.0)
        3.0

    References:
        Goyal and Shetty (2019), "Sampling and optimization on convex sets in Riemannian manifolds of non-negative
        curvature".
    """

    epsilon: float
    failure_probability: float
    _: KW_ONLY
    start: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", checks.positive("epsilon", self.epsilon))
        probability = checks.positive("failure_probability", self.failure_probability, below=1)
        object.__setattr__(self, "failure_probability", probability)
        if self.start is not None:
            object.__setattr__(self, "start", checks.positive("start", self.start))
        if self.steps is not None:
            object.__setattr__(self, "steps", checks.count("steps", self.steps))

    def at(self, stage: int, dim: int, spread: float) -> float:
        ratio = 1 - 1 / math.sqrt(max(dim, 2))
        return max((spread if self.start is None else self.start) * ratio**stage, self.final(dim))

    def final(self, dim: int) -> float:
        return self.epsilon * self.failure_probability / (dim + 1)

"""Points that are spread over the region, for islands to start from."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.minimize.feasible import feasible_starts, spread_starts
from torchgeowalk.runtime.context import Context, Stop
from torchgeowalk.smc.initialization import any_points, starting_points
from torchgeowalk.target import Target

SAMPLE = 32  # points from which the region's extent is measured
# Filling a region takes a walk, whose cost depends little on the count: so many points, in so many numbers at most.
REFILL, REFILL_NUMBERS = 256, 2**18
UNIFORM_EXTENT = 0.6  # the deviation of a coordinate over a whole compact manifold, in its longest steps


class Starts:
    """A pool of points ``(problems, k, *shape)``, refilled as it is drawn from. It never calls the objective."""

    def __init__(
        self, context: Context, target: Target, init: Tensor | None, state: dict[str, Any] | None = None
    ) -> None:
        self.context, self.target, self.init = context, target, init
        self.whole = target.region is None and target.manifold.compact
        self.feasible: Tensor | None = None
        if state is not None:
            vars(self).update(state)
            return
        try:
            self.feasible = feasible_starts(context, target, init)
            self.pool = self._fill(SAMPLE)
        except Stop:  # there was no time to spread them, but the run must have an answer
            with context.no_deadline(), context.uncounted():
                self.pool = any_points(context, target.but(function=None), init).repeat_interleave(2, 1)
        self.sample = self.pool[:, :SAMPLE]
        #: One point inside for each problem.
        self.fallback = (self.pool if init is None else init)[:, 0]

    def _fill(self, count: int) -> Tensor:
        if not self.whole:
            count = max(count, min(REFILL, REFILL_NUMBERS // (self.target.manifold.size * self.target.problems)))
        if self.feasible is not None:
            return spread_starts(self.context, self.target, self.feasible, count)
        return starting_points(self.context, self.target, 1, count, self.init)[:, 0]

    def draw(self, count: int) -> Tensor:
        """``(problems, count, *shape)``."""
        if self.pool.shape[1] < count:
            self.pool = torch.cat([self.pool, self._fill(count)], 1)
        x, self.pool = self.pool[:, :count], self.pool[:, count:]
        return x

    @property
    def extent(self) -> float:
        """The deviation of each coordinate over the region."""
        manifold, (x, y) = self.target.manifold, self.sample.chunk(2, 1)
        if self.whole and manifold.longest_step < math.inf:
            return UNIFORM_EXTENT * manifold.longest_step
        if manifold.has_distance:
            distances = manifold.dist(x, y).nan_to_num(posinf=math.nan)
        else:
            distances = manifold.flatten(x - y).norm(dim=-1)
        return min(float(distances.nanmedian()) / math.sqrt(2 * manifold.dim), manifold.longest_step)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("feasible", "pool", "sample", "fallback")}

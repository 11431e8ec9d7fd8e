"""What every way of annealing shares: starts, a first survey of the objective, the tally and the history."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchgeowalk.annealing.minimum import History, LocalMinimum, Minimum
from torchgeowalk.annealing.tally import Tally
from torchgeowalk.calls import Call
from torchgeowalk.engine.probes import check_invariance, has_gradient, has_normals
from torchgeowalk.engine.start import starting_points
from torchgeowalk.search import Objective
from torchgeowalk.search.base import deviation

#: The evaluations that a run may spend on looking for any value, or for any two that differ.
SURVEY_LIMIT = 100_000
RUNNERS_UP = 8


class Noisy(Exception):
    """The objective has given two values for one point."""


class Run:
    def __init__(self, call: Call, budget: float, stop_below: float | None) -> None:
        self.call, self.engine, self.manifold = call, call.engine, call.target.manifold
        self.walkers, self.random = call.walkers, call.engine.random
        self.eps = torch.finfo(call.target.beta.dtype).eps
        self.tally = Tally()
        #: How many islands must find a value before it is trusted.
        self.quorum = 3
        #: Searches that are finishing a minimum, while the strategies that began them have moved on.
        self.errands: list[Iterator[bool]] = []
        self._stages: list[tuple[float, float, int]] = []
        self._pool = self._draw(256 if self.manifold.dim < 8 else 32)
        self._sample = self._pool[:32]
        home = self._pool[0] if call.init is None else call.init[0, 0]
        self.objective = Objective(call.engine, call.target, home, budget, stop_below)
        #: Scored points that no search has started from yet, best first.
        self._scored = self._pool[:0]
        #: The objective's deviation and range over the region, whether to use its gradient, and the record's error.
        self.spread, self.range, self.gradient, self.stderr = 0.0, 0.0, False, 0.0

    def _draw(self, count: int) -> Tensor:
        return starting_points(self.engine, self.call.target, 1, count, self.call.init)[0, 0]

    def draw(self, count: int) -> Tensor:
        """Fresh points ``(count, *shape)``, spread over the region."""
        if len(self._pool) < count:
            # Filling a region takes a walk, whose cost hardly depends on the count.
            least = 1 if self.call.target.region is None and self.manifold.compact else 2**18 // self.manifold.size
            self._pool = torch.cat([self._pool, self._draw(max(count, min(least, 2048)))])
        x, self._pool = self._pool[:count], self._pool[count:]
        return x

    def screen(self, count: int) -> Tensor:
        """``count`` starts, each the best of several draws. The first are those that the survey found."""
        x, self._scored = self._scored[:count], self._scored[:0]
        if missing := count - len(x):
            more = self.draw(missing * self._choice)
            if self._choice > 1:
                more = more[self.objective(more).values.argsort()[:missing]]
            x = torch.cat([x, more])
        return x

    @property
    def _choice(self) -> int:
        """Draws for each start. They find narrow basins in few dimensions, and little in many."""
        return int(max(1, min(24, 400 / self.manifold.dim**2 + 64 / self.manifold.dim, self.objective.budget / 40)))

    @functools.cached_property
    def step(self) -> float:
        """The deviation of each coordinate over the region."""
        manifold, (x, y) = self.manifold, self._sample.chunk(2)
        if manifold.has_distance and not manifold.compact:
            distances = manifold.dist(x, y)
        else:
            distances = (
                manifold.features(x) - manifold.features(y) if manifold.quotient else manifold.flatten(x - y)
            ).norm(dim=-1)
            if self.call.target.region is None and manifold.longest_step < math.inf and manifold.compact:
                return 0.6 * manifold.longest_step
        return min(float(distances.median()) / math.sqrt(2 * manifold.dim), manifold.longest_step)

    def survey(self, gradient: bool | str) -> bool:
        """Score the user's starts and some draws, and probe the objective. Returns whether its values vary."""
        objective, init = self.objective, self.call.init
        x = self.draw(max(8, 4 * self._choice))
        given = 0 if init is None else init.shape[1]
        x = x if init is None else torch.cat([init[0], x])
        values = objective.measure(x)
        worst = float(values.nan_to_num(posinf=-math.inf).max())
        count = len(x)
        while not objective.value < worst and self.engine.evaluations < SURVEY_LIMIT:
            if objective.value < math.inf and (values == math.inf).any():
                break  # a value here and none there is something to go by
            count = min(2 * count, 2**22 // self.manifold.size + 1)
            x, given = torch.cat([objective.point[None], self.draw(count)]), 0
            values = objective(x).values
            worst = max(worst, float(values.nan_to_num(posinf=-math.inf).max()))
            self.report("survey", math.inf, values)
        if not (objective.value < worst or (objective.value < math.inf and (values == math.inf).any())):
            return False
        self.range = max(worst - objective.value, 0)
        self.spread = float(deviation(values)) or self.range
        order = values.argsort()
        self._scored = x[order[values[order] < math.inf]]
        self._check_repeats(objective.value, float(objective(objective.point[None]).values))
        few = self._scored[None, None, :8]
        if objective.left > 100:
            check_invariance(self.engine, self.call.target, few)
        if gradient is not False and objective.left > 8:
            self.gradient = has_gradient(self.engine, self.call.target, few[:, :, :2])
            if gradient is True and not self.gradient:
                raise ValueError('gradient=True, but autograd gives the objective no gradient. Pass gradient="auto".')
        if self.gradient and given:  # a descent from the user's start is worth having, even if it starts higher
            mine = order < given
            self._scored = x[torch.cat([order[mine][:2], order[~mine | (mine.cumsum(0) > 2)]])]
        return True

    @functools.cached_property
    def barrier(self) -> bool:
        """Whether descents can slide along the region's walls."""
        return has_normals(self.call.target, self._sample[None, None])

    @property
    def descends(self) -> bool:
        """Whether a descent can reach every minimum. It cannot follow a wall that it cannot see."""
        region = self.objective.region
        return self.gradient and (region is None or (self.barrier and not region.has_oracle))

    def _check_repeats(self, first: float, second: float) -> None:
        # Rounding may differ with the size of the batch, and the objective may work in single precision inside.
        if abs(first - second) > 64 * self.eps * abs(first) + 1e-5 * self.spread:
            raise Noisy

    def calibrate(self) -> None:
        """Values agree if they differ by less than a tiny step from the best point changes them."""
        objective, manifold = self.objective, self.manifold
        x, value = objective.point, objective.value
        size = min(self.step * math.sqrt(manifold.dim), max(1.0, float(manifold.flatten(x).abs().max())))
        steps = self.random.normal(6, manifold.noise_size) * (size * self.eps**0.32 / 8 / math.sqrt(manifold.dim))
        steps[0] = 0
        rises = (objective(x.expand(6, *manifold.shape), steps).values - value).abs()
        inside = rises[1:][rises[1:] < math.inf]
        local = float(inside.median()) if len(inside) else math.sqrt(self.eps) * self.spread
        if rises[0] > 0.1 * local:
            self._check_repeats(value, float(objective(x[None]).values))
        eps = torch.finfo(rises.dtype).eps
        self.tally.tolerance = local + 8 * eps * abs(value) + max(8 * self.eps, 1e-8) * min(abs(value), self.spread)

    def report(self, phase: str, temperature: float, values: Tensor, **fields: Tensor | None) -> None:
        best = self.objective.value
        self._stages.append((temperature, best, self.engine.evaluations))
        self.engine.report(phase, temperature, values=values, best=values.new_tensor(best), **fields)

    def minimum(self, reason: str, converged: bool) -> Minimum:
        objective, tally, beta = self.objective, self.tally, self.call.target.beta
        # A float32 run keeps the digits of an objective that works in float64.
        dtype = (
            beta.dtype if float(beta.new_tensor(objective.value)) == objective.value or self.stderr else torch.float64
        )
        value = beta.new_tensor(objective.value, dtype=dtype)
        if not self._stages or self._stages[-1][1:] != (objective.value, self.engine.evaluations):
            self.report("end", self._stages[-1][0] if self._stages else math.inf, value[None])
        temperatures, bests, counts = zip(*self._stages, strict=True)
        history = History(
            value.new_tensor(temperatures), value.new_tensor(bests), value.new_tensor(counts, dtype=torch.int64)
        )
        others = tally.distinct(objective.value)[:RUNNERS_UP]
        runners_up = tuple(LocalMinimum(end.point, value.new_tensor(end.value), count) for end, count in others)
        found = objective.point.clone(), value, self.stderr, converged, reason, self.engine.evaluations
        return Minimum(*found, tally.at(objective.value), tally.islands, runners_up, history)

"""The objective as searches see it: counted, within a budget, and with a record of the best point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.runtime.compiler import any_count
from torchgeowalk.runtime.context import Stop
from torchgeowalk.search._shim import Engine
from torchgeowalk.search.footprint import Footprint
from torchgeowalk.target import Geodesics, Target

#: Points in the call that measures the objective's footprint.
PROBE = 7


Finished = Stop


class Scored(NamedTuple):
    points: Tensor
    #: ``inf`` outside the region, and where the objective is NaN.
    values: Tensor
    #: The gradient, in the frame of ``manifold.walk``.
    slopes: Tensor | None = None


@dataclass(frozen=True)
class _Frame(Geodesics):
    def force(self, q: Tensor, gradient: Tensor) -> Tensor:
        return self.manifold.components(q, gradient)


def _score(target: Target, x: Tensor, steps: Tensor | None, home: Tensor | None, gradient: bool) -> Scored:
    """For ``x`` of shape ``(n, *shape)``."""
    if steps is not None:
        x = target.manifold.retract(x, steps)
    state = target.evaluate(x.unflatten(0, (target.problems, 1, -1)), home, gradient)
    return Scored(x, state.energy.flatten(), None if state.force is None else state.force.flatten(0, 2))


class Objective:
    """Scores points for a run. ``home`` is one point inside the region, which stands in for points outside it.

    It raises ``Finished`` on reaching ``stop_below``, the engine's deadline or the ``budget`` of evaluations.
    """

    def __init__(
        self, engine: Engine, target: Target, home: Tensor, budget: float = math.inf, stop_below: float | None = None
    ) -> None:
        manifold = target.manifold
        self.engine, self.random, self.manifold, self.region = engine, engine.random, manifold, target.region
        self.target = target.but(motion=_Frame(manifold), beta=torch.ones_like(target.beta[:, :1]), reference=None)
        self.home, self.budget, self.stop_below = home, budget, stop_below
        #: The record.
        self.point = home
        self.value: Any = math.inf
        #: Work so far, in plain evaluations. A call costs as much as several, and a gradient triples the cost.
        self.effort = 0
        #: The most points in one call: a guess, until ``measure`` is called.
        self.width = max(1, min(256 if home.is_cpu else 2**14, 2**22 // manifold.size))

    @property
    def left(self) -> float:
        return self.budget - self.engine.evaluations

    def __call__(self, x: Tensor, steps: Tensor | None = None, gradient: bool = False) -> Scored:
        """Score the points ``(n, *shape)``, or the ends of the ``steps (n, noise_size)`` from them."""
        count, chunks, start = x.shape[0] // self.target.problems, [], 0
        if count <= min(self.width, self.left):
            return self._chunk(x, steps, gradient)
        while start < count:
            if self.left < 1:
                raise Finished("max_evaluations")
            part = slice(start, start + int(min(self.width, self.left)))
            chunks.append(self._chunk(self._cut(x, part), None if steps is None else self._cut(steps, part), gradient))
            start = part.stop
        return Scored(*[self._join(parts) for parts in zip(*chunks, strict=True) if parts[0] is not None])

    def _cut(self, whole: Tensor, part: slice) -> Tensor:
        return whole.unflatten(0, (self.target.problems, -1))[:, part].flatten(0, 1)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (self.target.problems, -1)) for part in parts], 1).flatten(0, 1)

    def measure(self, x: Tensor) -> Tensor:
        """The values at points ``(n, *shape)``. The first few show what ``width`` suits the objective."""
        count = len(x) // self.target.problems
        footprint, first = Footprint(PROBE), int(min(PROBE, self.left, count))
        head = self._cut(x, slice(first))
        self.engine.evaluations += first
        with footprint:
            values = _score(self.target, head, None, None, False).values
        self.note(head, values)
        # On a CPU, temporaries that outgrow the cache cost several times as much for each point.
        room, most = (3 * 2**20, 2**10) if x.is_cpu else (2**28, 2**16)
        self.width = max(1, min(most, max(room // footprint.largest, min(4, 2**27 // footprint.largest))))
        return self._join([values, self(self._cut(x, slice(first, None))).values]) if count > first else values

    def _chunk(self, x: Tensor, steps: Tensor | None, gradient: bool) -> Scored:
        engine, manifold = self.engine, self.manifold
        home = None if self.region is None and manifold.compact else self.home
        count = x.shape[0] // self.target.problems
        engine.evaluations += count
        self.effort += (count + 8) * (3 if gradient else 1)
        engine.compiler.spend(engine.compiler.estimate(1, x.numel()))
        if engine.compiler.active and count > 1 and not manifold.is_complex:
            # Populations grow and walkers retire, so one graph must serve every count.
            x, steps = any_count(x), None if steps is None else any_count(steps)
            scored = engine.compiler(_score)(self.target, x, steps, home, gradient)
        else:
            scored = _score(self.target, x, steps, home, gradient)
        self.note(scored.points, scored.values)
        return scored

    def note(self, points: Tensor, values: Tensor) -> None:
        """Keep the best of these ``(n, ...)``, if it is a record, and end the run if it is time."""
        lowest = values.min().item()
        if lowest < self.value:
            self.point, self.value = points[values.argmin()], lowest
        self._check(self.stop_below is not None and self.value <= self.stop_below)

    def _check(self, reached: bool) -> None:
        if reached:
            raise Finished("stop_below")
        if self.engine.out_of_time:
            raise Finished("max_seconds")


class BatchObjective(Objective):
    """For a batch: each problem has the same number of points, and they follow each other along the leading axis.

    ``home``, ``point`` and ``value`` have one entry for each problem. ``stop_below`` must hold for all of them.
    """

    def __init__(
        self, engine: Engine, target: Target, home: Tensor, budget: float = math.inf, stop_below: float | None = None
    ) -> None:
        super().__init__(engine, target, home[:, None, None], budget, stop_below)
        self.point, self.value = home, target.beta.new_full((len(home),), math.inf)

    def note(self, points: Tensor, values: Tensor) -> None:
        lowest, index = values.view(len(self.value), -1).min(-1)
        best = points.unflatten(0, (len(index), -1))[torch.arange(len(index), device=index.device), index]
        self.point = torch.where(self.manifold.per_point(lowest < self.value), best, self.point)
        self.value = torch.minimum(lowest, self.value)
        self._check(self.stop_below is not None and bool((self.value <= self.stop_below).all()))

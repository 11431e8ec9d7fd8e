"""The objective as solvers see it: counted, called in batches that fit, and with the best point so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgeowalk.functions import Function
from torchgeowalk.runtime.compiler import any_count
from torchgeowalk.runtime.context import Context, Stop
from torchgeowalk.target import Geodesics, Target
from torchgeowalk.target.footprint import PROBE, Measuring

CALL_COST, GRADIENT_COST = 8, 3  # in evaluations: a call's overhead, and the factor that a gradient adds
PENDING = 8  # calls between updates of the best point, which costs as much as a light objective does
LEAST_EXPONENT = -45  # of a term in a soft maximum: lower ones add nothing, and subnormal slopes are slow
MOST_NUMBERS = 2**22  # coordinates in the points of one call
CPU_POINTS, DEVICE_POINTS = 2**10, 2**16  # the most in one call, however small its temporaries


class Scored(NamedTuple):
    points: Tensor
    #: ``inf`` outside the region, and where the objective is NaN.
    values: Tensor
    #: The gradient, in the coordinates of ``manifold.retract``.
    slopes: Tensor | None = None
    #: With a ``softness``, how far the soft maximum lies above ``values``. The slopes are then its own.
    excess: Tensor | None = None


@dataclass(frozen=True)
class _Coordinates(Geodesics):
    def force(self, q: Tensor, gradient: Tensor) -> Tensor:
        return self.manifold.components(q, gradient)


def _score(target: Target, x: Tensor, steps: Tensor | None, fallback: Tensor | None, gradient: bool) -> Scored:
    if steps is not None:
        x = target.manifold.retract(x, steps)
    state = target.evaluate(x.reshape(target.problems, 1, -1, *x.shape[1:]), fallback, gradient)
    return Scored(x, state.energy.flatten(), None if state.force is None else state.force.flatten(0, 2))


def _soft_score(
    target: Target, terms: Function, softness: Tensor, x: Tensor, steps: Tensor | None, fallback: Tensor | None
) -> Scored:
    found = []

    def maximum_with_soft_slope(points: Tensor) -> Tensor:
        values = terms(points)
        maximum, temperature = values.detach().amax(-1), softness.view(values.shape[:-1])
        exponents = (values - maximum.unsqueeze(-1)) / temperature.unsqueeze(-1)
        excess = temperature * exponents.clamp_min(LEAST_EXPONENT).exp().sum(-1).log()
        found.append(excess.detach().nan_to_num(0, 0, 0))
        return maximum + (excess - found[0])

    scored = _score(target.but(function=maximum_with_soft_slope), x, steps, fallback, gradient=True)
    return scored._replace(excess=found[0].flatten().to(scored.values))


def pick(x: Tensor, index: Tensor) -> Tensor:
    """From each row of ``x (rows, n, ...)``, the entries ``index``, which is ``(rows,)`` or ``(rows, k)``."""
    rows = torch.arange(len(x), device=x.device)
    return x[rows if index.ndim == 1 else rows[:, None], index]


class Objective:
    """Scores points ``(problems * n, *shape)``, in which the problems follow each other.

    ``fallback (problems, *shape)`` is inside the region, and stands in for points outside it. A call raises ``Stop``
    when the budget or the time is spent, or once every problem has a value at or below ``stop_below``.
    """

    def __init__(self, context: Context, target: Target, fallback: Tensor, stop_below: float | None = None) -> None:
        self.context, self.manifold, self.problems = context, target.manifold, target.problems
        self.target = target.but(motion=_Coordinates(self.manifold), beta=torch.ones_like(target.beta), reference=None)
        self.fallback, self.stop_below = fallback, stop_below
        self._stand_in = None if target.region is None and self.manifold.compact else fallback[:, None, None]
        self._point = fallback
        self._best = torch.full((self.problems,), math.inf, dtype=torch.float64, device=fallback.device)
        self._pending: list[tuple[Tensor, Tensor]] = []
        #: The best values when the present step of a solver began.
        self.previous = self._best
        #: Multiplies each coordinate of every step: learning rates ``(n,)``, or each problem's units ``(problems, n)``.
        self.scale: Tensor | None = None
        #: If the objective is a ``Max``, its terms.
        self.terms: Function | None = None
        #: Work so far, in plain evaluations. Solvers share this, and not the clock, so that a seed reproduces a run.
        self.effort = 0
        #: Whether the objective gives two values for one point. Then ``Averaging`` alone sets the best.
        self.noisy = False
        #: The most points of each problem in one call: a guess, until ``measure`` is called.
        self.width = max(1, min(CPU_POINTS, MOST_NUMBERS // self.manifold.size))

    @property
    def best(self) -> Tensor:
        """Each problem's lowest value, ``(problems,)`` in float64."""
        self._update()
        return self._best

    @property
    def point(self) -> Tensor:
        """Where ``best`` was seen, ``(problems, *shape)``."""
        self._update()
        return self._point

    def by_problem(self, rows: Tensor) -> Tensor:
        """``(problems * n, ...)`` as ``(problems, n, ...)``."""
        return rows.reshape(self.problems, len(rows) // self.problems, *rows.shape[1:])

    def __call__(
        self, x: Tensor, steps: Tensor | None = None, gradient: bool = False, softness: Tensor | None = None
    ) -> Scored:
        """Score the points, or the ends of the ``steps (problems * n, noise_size)`` from them."""
        if self.scale is None:
            return self._in_parts(gradient, x, steps, softness)
        scored = self._in_parts(gradient, x, None if steps is None else self.scaled(steps), softness)
        return scored if scored.slopes is None else scored._replace(slopes=self.scaled(scored.slopes))

    def scaled(self, vectors: Tensor) -> Tensor:
        """Steps ``(problems * n, ..., noise_size)`` in the manifold's units, or its slopes in those of the steps."""
        if self.scale is None:
            return vectors
        return (vectors.reshape(self.problems, -1, vectors.shape[-1]) * self.scale.unsqueeze(-2)).view(vectors.shape)

    def _in_parts(self, gradient: bool, x: Tensor, *more: Tensor | None) -> Scored:
        count = len(x) // self.problems
        if count <= min(self.width, self.context.remaining):
            return self._call(gradient, x, *more)
        parts, start = [], 0
        while start < count:
            part = slice(start, start + int(max(1, min(self.width, self.context.remaining))))
            rest = (None if whole is None else self._cut(whole, part) for whole in more)
            parts.append(self._call(gradient, self._cut(x, part), *rest))
            start = part.stop
        return Scored(*[self._join(field) for field in zip(*parts, strict=True) if field[0] is not None])

    def measure(self, x: Tensor) -> Tensor:
        """The values at the run's first points. The first few set ``width``, and are scored whatever the time."""
        first = int(min(PROBE, self.context.remaining, len(x) // self.problems))
        with self.context.no_deadline():
            self.context.count(first)
        head = self._cut(x, slice(first))
        with Measuring() as measuring:
            values = _score(self.target, head, None, None, False).values
        self.width = min(CPU_POINTS if x.is_cpu else DEVICE_POINTS, measuring.footprint.width(x.device))
        self.note(head, values)
        return values if len(head) == len(x) else self._join([values, self(self._cut(x, slice(first, None))).values])

    def _cut(self, whole: Tensor, part: slice) -> Tensor:
        return self.by_problem(whole)[:, part].flatten(0, 1)

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        if self.problems == 1:
            return torch.cat(list(parts))
        return torch.cat([self.by_problem(part) for part in parts], 1).flatten(0, 1)

    def _call(self, gradient: bool, x: Tensor, steps: Tensor | None, softness: Tensor | None) -> Scored:
        count, compiler = len(x) // self.problems, self.context.compiler
        self.context.count(count)
        self.effort += (count + CALL_COST) * (GRADIENT_COST if gradient else 1)
        compiler.spend(compiler.estimate(1, x.numel()))
        if self.terms is not None and softness is not None:
            scored = _soft_score(self.target, self.terms, softness, x, steps, self._stand_in)
        elif compiler.active and count > 1 and not self.manifold.is_complex and len(x) not in x.shape[1:]:
            # Populations grow and islands retire, so one graph must serve every count. A graph that is traced at a
            # count equal to one of the point's sizes may confuse the two.
            steps = None if steps is None else any_count(steps)
            scored = compiler(_score)(self.target, any_count(x), steps, self._stand_in, gradient)
        else:
            scored = _score(self.target, x, steps, self._stand_in, gradient)
        self.note(scored.points, scored.values)
        return scored

    def note(self, points: Tensor, values: Tensor) -> None:
        """Hear of points that have been scored. Without ``stop_below``, this reads nothing from the device."""
        if self.noisy:
            return
        self._pending.append((points, values))
        if len(self._pending) >= PENDING:
            self._update()
        goal = self.stop_below
        if goal is not None and values.min().item() <= goal and (self.best <= goal).all():
            raise Stop("stop_below")

    def _update(self) -> None:
        if self._pending:
            points, values = (self._join(field) for field in zip(*self._pending, strict=True))
            lowest, index = self.by_problem(values).min(-1)
            better = self.manifold.per_point(lowest < self._best)
            self._point = torch.where(better, pick(self.by_problem(points), index), self._point)
            self._best = torch.minimum(lowest, self._best)
            self._pending = []

    def replace_best(self, point: Tensor, value: Tensor) -> None:
        """Forget the best so far in favour of this, as when the objective has changed."""
        self._pending = []
        self._point = point
        self._best = self.previous = value.double()

    def state_dict(self) -> dict[str, Any]:
        return {"point": self.point, "best": self.best, "effort": self.effort, "width": self.width}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replace_best(state["point"], state["best"])
        self.effort = state["effort"]
        self.width = state["width"]

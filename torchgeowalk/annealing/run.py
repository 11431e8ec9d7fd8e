"""What every way of annealing shares: starts, a first survey of the objective, the tally and the history."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.annealing.minimum import History, LocalMinimum, Minimum
from torchgeowalk.annealing.spreading import CANDIDATES, spread_out
from torchgeowalk.annealing.tally import Tally
from torchgeowalk.calls import Call
from torchgeowalk.search import Descent, Objective
from torchgeowalk.search.barrier import BarrierDescent
from torchgeowalk.search.base import deviation
from torchgeowalk.search.footholds import find_footholds, wander
from torchgeowalk.smc.initialization import starting_points
from torchgeowalk.smc.probes import check_function, has_gradient, has_normals

#: With no limit from the user, a run gives up after so much effort without progress, and after so much in all.
PATIENCE, LIMIT = 300_000, 3_000_000
#: The evaluations that a run may spend on looking for any value, or for any two that differ.
SURVEY_LIMIT = 100_000
RUNNERS_UP = 8


class Noisy(Exception):
    """The objective has given two values for one point."""


class Groundwork:
    """For one problem or a batch. Points lead with one axis, in which the problems follow each other."""

    objective: Objective
    _footholds: Tensor | None = None

    def __init__(self, call: Call, init: Tensor | None, limited: bool) -> None:
        self.call, self.engine, self.manifold, self.init = call, call.driver, call.target.manifold, init
        self.walkers, self.random, self.problems = call.walkers, call.driver.random, call.target.problems
        self.eps = torch.finfo(call.target.beta.dtype).eps
        #: Whether the user has set a budget or a time, which then replaces our own patience.
        self.limited = limited
        #: How many islands must find a value before it is trusted.
        self.quorum = 3
        #: Whether the objective's gradient is to be used, and whether the result is to carry gradients.
        self.gradient = self.differentiable = False
        #: The range of each problem's values over the region.
        self.ranges = call.target.beta.new_zeros(self.problems, dtype=torch.float64)
        #: The object whose ``stage`` advances the run, and why the run has ended, once it has.
        self.plan: Any = None
        self.reason: str | None = None
        self.stages: list[tuple[Any, Any, int]] = []
        self._footholds = find_footholds(self.engine, call.target, init)
        many = call.target.region is not None or (self.manifold.dim < 8 and self.problems == 1)
        self._pool = self._draw(256 if many and self.manifold.size < 2**12 else 32)
        self._sample = self._pool[:, :32]
        self.home = (self._pool if init is None else init)[:, 0]

    def _draw(self, count: int) -> Tensor:
        if self._footholds is not None:
            return wander(self.engine, self.call.target, self._footholds, count)
        return starting_points(self.engine, self.call.target, 1, count, self.init)[:, 0]

    def draw(self, count: int) -> Tensor:
        """``count`` fresh points for each problem, spread over the region."""
        if self._pool.shape[1] < count:
            # Filling a region takes a walk, whose cost depends little on the count.
            free = self.call.target.region is None and self.manifold.compact
            least = 1 if free else min(512, 2**18 // (self.manifold.size * self.problems))
            self._pool = torch.cat([self._pool, self._draw(max(count, least))], 1)
        x, self._pool = self._pool[:, :count], self._pool[:, count:]
        return x.flatten(0, 1)

    @property
    def bests(self) -> Tensor:
        """Each problem's record, in float64."""
        return torch.as_tensor(self.objective.value, dtype=torch.float64, device=self.home.device).view(-1)

    @property
    def choice(self) -> int:
        """Draws for each start. They find narrow basins in few dimensions, and little in many."""
        return int(max(1, min(48, 400 / self.manifold.dim**2 + 64 / self.manifold.dim, self.objective.budget / 40)))

    @functools.cached_property
    def step(self) -> float:
        """The deviation of each coordinate over the region."""
        manifold, (x, y) = self.manifold, self._sample.chunk(2, 1)
        if self.call.target.region is None and manifold.longest_step < math.inf and manifold.compact:
            return 0.6 * manifold.longest_step
        if manifold.has_distance:
            distances = manifold.dist(x, y).nan_to_num(posinf=math.nan)
        else:
            distances = manifold.flatten(x - y).norm(dim=-1)
        return min(float(distances.nanmedian()) / math.sqrt(2 * manifold.dim), manifold.longest_step)

    @property
    def stride(self) -> float:
        """The length of a descent's first step."""
        return 0.3 * self.step * math.sqrt(min(self.manifold.dim, 30))

    @property
    def cloud_limit(self) -> float | None:
        """Far from a minimum a cloud swells, which helps only on an unbounded space."""
        return 0.9 * self.step if self.manifold.compact else None

    def cloud_size(self, growth: float = 0) -> int:
        """Walkers for recombination. A call costs more than a walker, so clouds are wide unless the budget is tight."""
        dim = self.manifold.dim
        least = 5 + int(3 * math.log(dim))
        wanted = min(2 * least * 2.5 ** min(growth, 6), 2**22 // (self.manifold.size * self.problems))
        return self.walkers or int(max(least, min(wanted, self.objective.left / (40 + 4 * dim))))

    def size_at(self, x: Tensor) -> Tensor:
        """For each point, a length against which a step is small or large."""
        return self.manifold.flatten(x).abs().amax(-1).clamp_min(1).clamp_max(self.step * math.sqrt(self.manifold.dim))

    @functools.cached_property
    def barrier(self) -> bool:
        """Whether descents can slide along the region's walls."""
        return has_normals(self.call.target, self._sample[:, None])

    @property
    def descends(self) -> bool:
        """Whether a descent can reach every minimum. It cannot follow a wall that it cannot see."""
        region = self.objective.region
        return self.gradient and (region is None or (self.barrier and not region.has_oracle))

    def descent(self, x: Tensor, length: float) -> Descent:
        kind = BarrierDescent if self.barrier else Descent
        return kind(self.objective, x, length, fixed=self.call.target.batch is not None)

    def probe(self, x: Tensor, gradient: bool | str) -> None:
        """Check the objective at a few points ``(problems, n, *shape)``, and see whether it has a gradient."""
        self.engine.journal.witness(x[:, None])
        if self.objective.left > 100:
            check_function(self.engine, self.call.target, x[:, None, :8])
        if gradient is not False and self.objective.left > 8:
            self.gradient = has_gradient(self.engine, self.call.target, x[:, None, :2])
            if gradient is True and not self.gradient:
                raise ValueError('gradient=True, but autograd gives the objective no gradient. Pass gradient="auto".')

    def check_repeats(self, spread: Tensor | float) -> None:
        """Raise ``Noisy`` if the record does not repeat.

        Rounding may differ with the size of the batch, and may then even put a point on a wall outside it.
        """
        first = self.bests
        second = self.objective(self.objective.point.view(-1, *self.manifold.shape)).values
        if ((second < math.inf) & ((first - second).abs() > 64 * self.eps * first.abs() + 1e-5 * spread)).any():
            raise Noisy

    def secure_record(self) -> None:
        """If rounding puts a record outside when it is tested alone, move it a few roundings towards home."""
        manifold, point = self.manifold, self.objective.point
        x = best = point.view(-1, *manifold.shape)
        for power in range(0 if self.call.target.region is None else 8):
            outside = ~self.call.target.inside(best[:, None])[:, 0]
            if not outside.any():
                self.objective.point = best.view_as(point)
                return
            best = torch.where(
                manifold.per_point(outside), manifold.projx(x.lerp(self.home, self.eps * 2**power)), best
            )

    def tolerances(self, spread: Tensor | float) -> Tensor:
        """For each problem: values agree if they differ by less than a tiny step from its best point changes them."""
        manifold, value = self.manifold, self.bests
        x = self.objective.point.view(-1, *manifold.shape).repeat_interleave(5, 0)
        length = self.size_at(x) * (self.eps**0.32 / 8 / math.sqrt(manifold.dim))
        values = self.objective(x, self.random.normal(len(x), manifold.noise_size) * length[:, None]).values
        rises = (values.view(-1, 5) - value[:, None]).abs().nan_to_num(math.nan, math.nan)
        # A step off a cliff, such as a penalty's, says nothing of how close two minima are.
        local = torch.where(rises > 0.02 * torch.as_tensor(spread).to(rises).view(-1, 1), 0, rises).nanmedian(-1)[0]
        local = torch.where(local.isnan(), math.sqrt(self.eps) * spread, local)
        rounding = 8 * torch.finfo(values.dtype).eps * value.abs()
        return local + rounding + max(8 * self.eps, 1e-8) * value.abs().clamp_max(spread)

    @property
    def among_needles(self) -> bool:
        """Whether most islands never left a plateau, and few found the record. Deeper wells may be rarer still."""
        return False

    def settled(self, agreeing: Any, islands: int) -> Any:
        """Whether the best value has a quorum, after enough islands that a better basin would probably have shown."""
        enough = (64 if self.gradient else max(5, min(48, 120 // self.manifold.dim))) // self.call.driver.ranks.size
        # Where starts are screened, they all favour the same basins, and their being unanimous says little.
        unanimous = (agreeing == islands) & (islands >= enough // 4) & (self.choice < 8 or not self.gradient)
        return (agreeing >= self.quorum) & ((islands >= enough) | unanimous) & (not self.among_needles)

    def report(self, phase: str, temperature: Any, values: Tensor, **fields: Tensor | None) -> None:
        best = self.objective.value
        if self.call.target.batch is None:
            temperature = float(temperature)
        self.stages.append((temperature, best, self.engine.evaluations))
        self.engine.report(phase, temperature, values=values, best=self.bests, **fields)

    def history(self, value: Tensor) -> History:
        """Brought up to date, and typed like ``value``."""
        if not self.stages or self.stages[-1][2] != self.engine.evaluations:
            self.report("end", self.stages[-1][0] if self.stages else torch.full_like(value, math.inf), value.view(-1))
        temperatures, bests, counts = zip(*self.stages, strict=True)
        curves = [torch.stack(part, -1) if value.ndim else value.new_tensor(part) for part in (temperatures, bests)]
        return History(curves[0].to(value), curves[1].to(value), value.new_tensor(counts, dtype=torch.int64))


class Run(Groundwork):
    """One problem."""

    #: The latest points that were screened, if new ones are to avoid them.
    _tried: Tensor | None = None
    #: The value of most of the survey's points, if they shared one.
    _plateau = math.inf

    def __init__(self, call: Call, init: Tensor | None, limited: bool, budget: float, stop_below: float | None) -> None:
        super().__init__(call, init, limited)
        self.objective = Objective(call.driver, call.target, self.home[0], budget, stop_below)
        self.tally = Tally()
        #: Tasks that are finishing a minimum, while the strategies that began them have moved on.
        self.errands: list[Any] = []
        #: Scored points that no search has started from yet, best first.
        self._scored = self.home[:0]
        #: The objective's deviation over the region, and the standard error of the record.
        self.spread = self.stderr = 0.0

    def screen(self, count: int) -> Tensor:
        """``count`` starts, each the best of several draws. The first are those that the survey found."""
        x, self._scored = self._scored[:count], self._scored[:0]
        if missing := count - len(x):
            more = self._untried(max(missing, 4 if self.choice > 1 else 1) * self.choice)
            if self.choice > 1:
                more = more[self.objective(more).values.argsort()[:missing]]
            x = torch.cat([x, more])
        return x

    def _untried(self, count: int) -> Tensor:
        if self._tried is None:
            return self.draw(count)
        x = spread_out(self.manifold, self.draw(CANDIDATES * count), self._tried)
        self._tried = torch.cat([self._tried[-1024:], x])
        return x

    def survey(self, gradient: bool | str) -> bool:
        """Score the user's starts and some draws, and probe the objective. Returns whether its values vary."""
        objective, given = self.objective, 0 if self.init is None else self.init.shape[1]
        x = self.draw(8) if self.init is None else torch.cat([self.init[0], self.draw(8)])
        values = objective.measure(x)
        # Spreading costs as much as a light objective does.
        if self.choice >= 32 and objective.width <= 64 and objective.region is None and self.manifold.compact:
            self._tried = x
        if self.choice > 2:
            more = self._untried(4 * self.choice - 8)
            x, values = torch.cat([x, more]), torch.cat([values, objective(more).values])
        while (values == objective.value).all():
            if self.engine.evaluations > SURVEY_LIMIT or objective.value == -math.inf:
                return False
            x, given = torch.cat([x[:1], self.draw(min(2 * len(x), 2**22 // self.manifold.size + 1))]), 0
            values = objective(x).values
            self.report("survey", math.inf, values)
        self.ranges = (values.nan_to_num(posinf=-math.inf).max() - self.bests).nan_to_num(0, 0, 0)
        self.spread = float(deviation(values)) or float(self.ranges)
        if 2 * (values == values.median()).sum() > len(values):
            self._plateau = float(values.median())
        order = values.argsort()
        self._scored = x[order[values[order] < math.inf]]
        self.probe(self._scored[None], gradient)
        self.check_repeats(self.spread)
        if self.gradient and given:  # a descent from the user's start is worth having, even if it starts higher
            mine = order < given
            self._scored = x[torch.cat([order[mine][:2], order[~mine | (mine.cumsum(0) > 2)]])]
        return True

    @property
    def among_needles(self) -> bool:
        lowest, tally = [value for value in self.tally.lowest if value < math.inf], self.tally
        stranded = sum(value >= self._plateau - tally.tolerance for value in lowest)
        graded = len(set(lowest)) > 2  # an indicator has no deeper wells
        return graded and 3 * stranded > 2 * len(lowest) and 10 * tally.at(self.objective.value) < len(lowest)

    def calibrate(self) -> None:
        self.check_repeats(self.spread)
        self.tally.tolerance = float(self.tolerances(self.spread))

    def agreement(self) -> tuple[Any, int]:
        """How many islands ended at the record, and how many ended."""
        return self.tally.at(self.tally.best if self.stderr else self.objective.value), self.tally.islands

    def minimum(self, reason: str, converged: Any) -> Minimum:
        objective, beta = self.objective, self.call.target.beta
        # A float32 run keeps the digits of an objective that works in float64.
        exact = float(beta.new_tensor(objective.value)) == objective.value
        value = beta.new_tensor(objective.value, dtype=beta.dtype if exact or self.stderr else torch.float64)
        others = self.tally.distinct(objective.value)[:RUNNERS_UP]
        runners_up = tuple(LocalMinimum(end.point, value.new_tensor(end.value), count) for end, count in others)
        found = objective.point.clone(), value, self.stderr, converged, reason, self.engine.evaluations
        return Minimum(*found, *self.agreement(), runners_up, self.history(value))

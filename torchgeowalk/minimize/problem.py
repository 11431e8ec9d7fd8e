"""All that solvers know of what they minimise."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.minimize.archive import Archive
from torchgeowalk.minimize.layout import Layout
from torchgeowalk.minimize.objective import Objective, pick

# Draws for each screened start, which find narrow basins in few dimensions and little in many:
# SCREEN_QUADRATIC / dim² + SCREEN_LINEAR / dim, at most MOST_DRAWS, and at most the budget over FEWEST_STARTS.
SCREEN_QUADRATIC, SCREEN_LINEAR, MOST_DRAWS, FEWEST_STARTS = 400, 64, 48, 40
FRUGAL_DIMENSIONS, FRUGAL_BUDGET = 100, 50  # the most for differences, and the fewest that the budget must allow for
LEAST_PATIENCE = 0.1  # still some 30,000 evaluations of each problem without progress
STATE_NUMBERS = 2**24  # in the state of one round
SMALLEST_SHARE = 1e-3  # of the least size: a point nearer to the origin than this is resolved no better
QUARTILES = 1.35  # of a normal law lie this many deviations apart


def deviation(values: Tensor) -> Tensor:
    """Of the finite values along the last axis, from their quartiles, so that outliers do not count. Else 0."""
    ordered = values.sort(-1)[0]
    last = ((ordered < math.inf).sum(-1, keepdim=True) - 1).clamp_min(0)
    quarter = last // 4
    between = ordered.gather(-1, last - quarter) - ordered.gather(-1, quarter)
    return (between.squeeze(-1) / QUARTILES).nan_to_num(0, 0, 0)


class Problem:
    """The objective, the starts, the archive of minima, and what a survey has shown. One problem is a batch of one.

    ``starts(count)`` draws points ``(problems, count, *shape)`` from all over the region. An optimizer has none, and
    its archive stays empty, because its objective may change with every step.
    """

    _SAVED = (
        *("gradient", "smooth", "separable", "spread", "range", "plateau", "flat", "graded", "calibrated"),
        *("unused", "given", "least_size"),
    )

    def __init__(
        self,
        objective: Objective,
        extent: float,
        starts: Callable[[int], Tensor] | None = None,
        walkers: int | None = None,
    ) -> None:
        self.objective, self.manifold, self.region = objective, objective.manifold, objective.target.region
        self.random, self.problems = objective.context.random, objective.problems
        self.archive, self.starts = Archive(objective.fallback), starts
        #: The user's size for populations.
        self.walkers = walkers
        #: The deviation of each coordinate over the region.
        self.extent = extent
        #: Whether the objective has a gradient, and whether the region's walls have.
        self.gradient = self.barrier = False
        #: Whether a ``frugal`` run has found it to have few wells on a line, and to be a sum over its coordinates.
        self.smooth = self.separable = False
        #: For each problem: the deviation of its values over the region, and their range.
        self.spread = self.range = self.archive.tolerance
        #: The value of most of the survey's points, if they shared one, and whether all did.
        self.plateau = self.archive.best
        self.flat = self.plateau < 0
        #: Whether values vary around the best point, as those of an indicator do not.
        self.graded = self.flat
        #: The best values at which the archive's tolerance was measured.
        self.calibrated = self.archive.best
        #: The survey's points that no island has started from yet, best first.
        self.unused = objective.fallback[:, None][:, :0]
        #: How many of those are the user's own.
        self.given = 0
        #: For each problem, the size that a point counts as having if it lies nearer to the origin.
        self.least_size = torch.ones_like(self.spread, dtype=self.random.dtype)
        #: Whether ``units`` have been set, and the point about which they stretch the starts of an unbounded space.
        self.rescaled = False
        self.center: Tensor | None = None

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.manifold, self.random.device)

    @property
    def units(self) -> Tensor:
        """``(problems, k)``: how far a step of 1 goes along each of the layout's translations."""
        if self.objective.scale is None:
            return self.least_size.new_ones(self.problems, len(self.layout.axes))
        return self.objective.scale[:, self.layout.axes]

    def rescale(self, units: Tensor) -> None:
        """No round may be under way, since its steps and slopes are in the old units."""
        scale = units.new_ones(self.problems, self.manifold.noise_size)
        self.objective.scale = scale.index_copy(1, self.layout.axes, units)
        self.rescaled = True

    @property
    def descends(self) -> bool:
        """Whether a descent can reach every minimum. It cannot follow a wall that it cannot see."""
        return self.gradient and (self.region is None or (self.barrier and not self.region.has_oracle))

    @property
    def frugal(self) -> bool:
        """Whether there are only values, and they are rationed. Then fewer of them are worth many more calls."""
        dim, budget = self.manifold.dim, self.objective.context.budget
        return not self.gradient and dim <= FRUGAL_DIMENSIONS and FRUGAL_BUDGET * (dim + 1) <= budget < math.inf

    @property
    def remaining(self) -> float:
        """Evaluations that the budget still allows."""
        return self.objective.context.remaining

    @property
    def patience(self) -> float:
        """Multiplies limits on effort. In a batch, one hard problem holds up all the others."""
        return max(self.problems**-0.5, LEAST_PATIENCE)

    @property
    def draws(self) -> int:
        """How many draws a screened start is the best of."""
        dim, budget = self.manifold.dim, self.objective.context.budget
        return int(max(1, min(SCREEN_QUADRATIC / dim**2 + SCREEN_LINEAR / dim, MOST_DRAWS, budget / FEWEST_STARTS)))

    def capacity(self, numbers: int) -> int:
        """How many islands or walkers of each problem fit in memory, if each needs so many numbers."""
        return max(1, STATE_NUMBERS // (self.problems * numbers))

    def draw(self, count: int) -> Tensor:
        """``count`` fresh points for each problem, ``(problems * count, *shape)``."""
        assert self.starts is not None
        x = self.starts(count)
        if self.rescaled and self.center is not None:
            center = self.layout.translated(self.center)[:, None]
            x = self.layout.with_translated(x, center + (self.layout.translated(x) - center) * self.units[:, None])
        return x.flatten(0, 1)

    def screen(self, count: int) -> Tensor:
        """As ``draw``, but each is the best of several. The first are those that the survey found."""
        x, self.unused = self.unused[:, :count], self.unused[:, :0]
        missing, by_problem = count - x.shape[1], self.objective.by_problem
        if missing and self.draws > 1:
            more = self.draw(max(missing, 4) * self.draws)
            x = torch.cat(
                [x, pick(by_problem(more), by_problem(self.objective(more).values).argsort()[:, :missing])], 1
            )
        elif missing:
            x = torch.cat([x, by_problem(self.draw(missing))], 1)
        return x.flatten(0, 1)

    def per_island(self, values: Tensor, islands: int) -> Tensor:
        """One value for each problem, in a shape that broadcasts against the ``islands`` of all problems."""
        return values if self.problems == 1 else values.repeat_interleave(islands // self.problems, 0)

    def standings(self, islands: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each island: its problem's best value, the lowest at which an island has ended, and the tolerance."""
        best, ended, tolerance = self.objective.best, self.archive.best, self.archive.tolerance
        return self.per_island(best, islands), self.per_island(ended, islands), self.per_island(tolerance, islands)

    def largest_entry(self, x: Tensor) -> Tensor:
        """Of each point, in the units of the steps."""
        if self.rescaled:
            x = self.layout.with_translated(x, self.layout.translated(x) / self.per_island(self.units, len(x)))
        return self.manifold.magnitude(x)

    def size_at(self, x: Tensor) -> Tensor:
        """For each point, a length against which a step is small or large."""
        size = self.largest_entry(x).maximum(self.per_island(self.least_size, len(x)))
        return size.clamp_max(self.extent * math.sqrt(self.manifold.dim))

    def resolution(self, x: Tensor) -> Tensor:
        """For each point, a step that rounding would all but swallow."""
        least = SMALLEST_SHARE * self.per_island(self.least_size, len(x))
        return torch.finfo(self.random.dtype).eps * self.largest_entry(x).maximum(least)

    def state_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"objective": self.objective.state_dict(), "archive": dict(vars(self.archive))}
        parts["units"] = self.units if self.rescaled else None
        return {name: getattr(self, name) for name in self._SAVED} | parts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SAVED if name in state})
        if state.get("units") is not None:
            self.rescale(state["units"])
        vars(self.archive).update(state["archive"])
        self.objective.load_state_dict(state["objective"])

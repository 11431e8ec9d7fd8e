"""Population annealing, with moves that are chosen by their success."""

import math
from typing import Self

import torch
from torch import Tensor

from torchgeowalk.kernels.base import metropolis
from torchgeowalk.manifolds import Manifold
from torchgeowalk.search.base import Search, deviation, resolution
from torchgeowalk.search.objective import Objective
from torchgeowalk.smc import resample
from torchgeowalk.target import State

#: The moves: an isotropic walk, the difference of two walkers, and a jump of one factor or coordinate.
WALK, DIFFERENCE, FACTOR = range(3)


def factor_mask(manifold: Manifold, uniform: Tensor) -> Tensor:
    """For each number in (0, 1], the frame coordinates of one factor, or failing factors one coordinate."""
    n = manifold.noise_size
    factors = manifold.factors if manifold.factors > 1 else n
    owner = torch.arange(n, device=uniform.device) // (n // factors) + 1
    return owner == (uniform * factors).ceil().unsqueeze(-1)


class Tempering(Search):
    """Each stage takes one Metropolis step. Every ``sweep`` stages the islands cool, and resample their walkers."""

    @classmethod
    def start(cls, manifold: Manifold, x: Tensor, walkers: int, step: float, sweep: int = 1) -> Self:
        """Islands at ``x``: ``(islands, *shape)``, or ``(islands, walkers, *shape)`` to place every walker."""
        if x.ndim == len(manifold.shape) + 1:
            x = x.unsqueeze(1).repeat_interleave(walkers, 1)
        ones = manifold.flatten(x).new_ones(len(x), 3)
        steps = ones * ones.new_tensor([step, manifold.dim**-0.5, step])
        state = {"points": x, "values": None, "temperature": math.inf * ones[:, :1], "steps": steps, "merit": ones / 3}
        return cls(manifold, {**state, "reach": step * math.sqrt(manifold.dim), "sweep": sweep, "stages": 0})

    def stage(
        self,
        objective: Objective,
        scale: Tensor | float | None = None,
        limit: float | None = None,
        temperature: float | None = None,
        rescore: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """``temperature`` overrides the adaptive one. ``rescore`` scores the walkers afresh before they move."""
        state, random = dict(self.state), objective.random
        x = state["points"]
        islands, walkers = size = x.shape[:2]
        values = objective(x.flatten(0, 1)).values.view(size) if rescore or state["values"] is None else state["values"]
        if temperature is not None or state["stages"] % state["sweep"] == 0:
            x, values, state["temperature"] = self._cool(x, values, temperature, random.uniform(1, islands, 1))

        choose, factor, leap, accept = random.uniform(4, islands, walkers)
        chances = 0.1 + 0.7 * state["merit"]
        move = (choose.unsqueeze(-1) > chances.cumsum(-1)[:, None, :2]).sum(-1)
        lengths = state["steps"] if limit is None else state["steps"].clamp_max(limit)
        steps = self._steps(objective, x, move, lengths.gather(1, move), factor, leap, limit is None)
        points, proposed, _ = objective(x.flatten(0, 1), (steps if scale is None else steps * scale).flatten(0, 1))
        fall = (values - proposed.view(size)).nan_to_num(0, math.inf, -math.inf)
        # Two walkers with no value may trade places, but not one outside the region.
        fall = torch.where(proposed.view(size) < math.inf, fall, -math.inf)
        proposal = State(points.reshape(x.shape), proposed.view(size))
        moved, accepted = metropolis(State(x, values), proposal, fall, state["temperature"] * accept.log())

        # A move succeeds by the change of value that it gets accepted, which is what lets the population mix.
        chosen = (move.unsqueeze(-1) == torch.arange(3, device=move.device)).to(steps.dtype)
        change = torch.where(accepted, fall.abs() / state["temperature"], 0).nan_to_num(0).clamp_max(2)
        gain = torch.stack([accepted.to(steps.dtype) - 0.25, change.to(steps.dtype)], 1) @ chosen
        surplus, success = (gain / (chosen.sum(1, keepdim=True) + 2)).unbind(1)
        state["steps"] = (lengths * surplus.exp()).clamp(1e-30, min(self.manifold.longest_step, 1e30))
        success = success + 1e-6
        state["merit"] = state["merit"].lerp(success / success.sum(-1, keepdim=True), 0.1)
        self.state = {**state, "points": moved.position, "values": moved.energy, "stages": state["stages"] + 1}
        return moved.position, moved.energy

    def _cool(self, x: Tensor, values: Tensor, fixed: float | None, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        old = self.state["temperature"]
        new = cooled(old, values, self.manifold.dim) if fixed is None else torch.full_like(old, max(fixed, 1e-30))
        excess = values - values.amin(-1, keepdim=True)
        log_weights = torch.where(values < math.inf, (1 / old - 1 / new).clamp_max(0) * excess, -math.inf)
        kept = resample(State(x[None], values[None]), log_weights[None], uniform)
        return kept.position[0], kept.energy[0], new

    def _steps(
        self, objective: Objective, x: Tensor, move: Tensor, length: Tensor, factor: Tensor, leap: Tensor, far: bool
    ) -> Tensor:
        manifold, random = self.manifold, objective.random
        islands, walkers = move.shape
        z = random.normal(islands, walkers, manifold.noise_size)
        first, second = x[:, random.integers(walkers, 2, walkers)].unbind(1)
        difference = manifold.components(x, first - second)
        if far:  # half of the jumps stay as long as they were at the start, to cross barriers in the cold
            length = torch.where((move == FACTOR) & (leap > 0.5), self.state["reach"] * (2 * leap - 1) ** 2, length)
        move = move.unsqueeze(-1)
        z = torch.where((move == WALK) | factor_mask(manifold, factor), z, 0)
        return torch.where(move == DIFFERENCE, difference, z) * length.unsqueeze(-1)

    @property
    def step(self) -> Tensor:
        return self.state["steps"][:, WALK]

    @property
    def temperature(self) -> Tensor:
        return self.state["temperature"][:, 0]

    def finished(self) -> Tensor:
        state = self.state
        lowest = state["values"].amin(-1)
        frozen = self.temperature <= (torch.finfo(lowest.dtype).eps * lowest.abs()).clamp_min(1e-30)
        return frozen | (self.step <= resolution(self.manifold, state["points"][:, 0]))


def cooled(temperature: Tensor, values: Tensor, dim: int) -> Tensor:
    """The next temperature ``(..., 1)`` of islands with ``values (..., walkers)``, at which the weights stay even.

    Log weights get a deviation of 0.7. Walkers that have collapsed onto a few values say little about the spread at
    equilibrium, so it counts as at least half of what a quadratic well would give.
    """
    spread = deviation(values).unsqueeze(-1).to(temperature.dtype)
    least = torch.where(temperature < math.inf, temperature * max(0.5 * math.sqrt(dim / 2), 1), 0)
    spread = torch.maximum(spread, least)
    return torch.where(spread > 0, 1 / (1 / temperature + 0.7 / spread), temperature).clamp_min(1e-30)

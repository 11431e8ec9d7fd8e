"""Walkers, and all that goes with them from stage to stage."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels import Kernel
from torchgeowalk.kernels.base import Tuning
from torchgeowalk.kernels.global_moves import FunnelScaling, RadialScaling
from torchgeowalk.kernels.wall_scaling import WallScaling
from torchgeowalk.target import State, Target

#: Enough for honest error bars by Student's t.
ISLANDS = 32


@dataclass
class Population:
    """Shaped ``(problems, islands, walkers)``. Islands never exchange walkers, so they are independent trials."""

    target: Target
    kernel: Kernel
    state: State
    tuning: Tuning
    #: How many steps a stage takes.
    steps: int = 2
    #: Whether the walkers descend from exact draws through correct weights. If not, only mixing can vouch for them.
    weighted: bool = False
    #: For each island, the log of the product of its mean weights.
    log_mass: Tensor | float = 0.0
    #: Kernels that cross between modes. They take their turn every few steps.
    global_moves: tuple[Kernel, ...] = ()
    #: Positions ``(1, k, size)`` of known modes. The preconditioner is fitted to offsets from the nearest.
    centers: Tensor | None = None

    @property
    def has_heavy_tails(self) -> bool:
        """If so, variances may be infinite, and say nothing of mixing."""
        return any(isinstance(move, RadialScaling) for move in self.global_moves)

    @property
    def has_poles(self) -> bool:
        """If so, the walls and their corners would pass for funnels and modes."""
        return any(isinstance(move, WallScaling) for move in self.global_moves)

    @property
    def has_funnel(self) -> bool:
        """If so, trajectories diverge in its neck, where another move does their work."""
        return any(isinstance(move, FunnelScaling) for move in self.global_moves)

    @property
    def walkers(self) -> int:
        """Of one problem, in all its islands."""
        return self.size[1] * self.size[2]

    @property
    def size(self) -> torch.Size:
        return self.state.energy.shape


def take(field: Tensor, index: Tensor) -> Tensor:
    """The walkers ``index (problems, islands, k)`` of each island."""
    problems, islands, walkers = field.shape[:3]
    first = walkers * torch.arange(problems * islands, device=index.device).view(problems, islands, 1)
    return torch.unflatten(field.flatten(0, 2).index_select(0, (first + index).flatten()), 0, index.shape)


def resample(state: State, log_weights: Tensor, uniform: Tensor) -> State:
    """Systematic resampling within each island. ``uniform`` is ``(problems, islands, 1)``.

    An island with no weight at all is left as it is.
    """
    walkers = log_weights.shape[-1]
    log_weights = torch.where(log_weights.amax(-1, keepdim=True) > -math.inf, log_weights, 0)
    ladder = log_weights.double().softmax(-1).cumsum(-1)
    rungs = (torch.arange(walkers, device=ladder.device) + uniform.double()) / walkers * ladder[..., -1:]
    index = torch.searchsorted(ladder, rungs).clamp_max(walkers - 1)
    return state.map(lambda field: take(field, index))

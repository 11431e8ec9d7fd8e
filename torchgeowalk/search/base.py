"""What the searches that need no gradient share."""

import math
from typing import Any

import torch
from torch import Tensor

from torchgeowalk.manifolds import Manifold
from torchgeowalk.search.objective import Objective

#: A number, or one for each island or walker.
Bound = Tensor | float


def deviation(values: Tensor) -> Tensor:
    """Of the finite values along the last axis, from their quartiles, so that outliers do not count. Else 0."""
    ordered = values.sort(-1)[0]
    last = ((ordered < math.inf).sum(-1, keepdim=True) - 1).clamp_min(0)
    quarter = last // 4
    return ((ordered.gather(-1, last - quarter) - ordered.gather(-1, quarter)).squeeze(-1) / 1.35).nan_to_num(0, 0, 0)


def resolution(manifold: Manifold, x: Tensor) -> Tensor:
    """For each point, a step that rounding would all but swallow."""
    flat = manifold.flatten(x)
    return torch.finfo(flat.dtype).eps * flat.abs().amax(-1).clamp_min(1e-3)


class Search:
    """Independent islands of walkers. Every tensor in ``state`` leads with the islands."""

    def __init__(self, manifold: Manifold, state: dict[str, Any]) -> None:
        self.manifold, self.state = manifold, state

    def stage(
        self, objective: Objective, scale: Tensor | float | None = None, limit: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Advance, and return the walkers ``(islands, walkers, *shape)`` and their values."""
        raise NotImplementedError

    @property
    def stages(self) -> int:
        return self.state["stages"]

    @property
    def step(self) -> Tensor:
        """The root mean square of each coordinate of a step, ``(islands,)``."""
        raise NotImplementedError

    @property
    def temperature(self) -> Tensor:
        """In the objective's units, ``(islands,)``."""
        raise NotImplementedError

    def finished(self) -> Tensor:
        """Which islands have nothing more to gain, ``(islands,)``."""
        raise NotImplementedError

    def keep(self, islands: Tensor) -> None:
        """Drop all but these islands, given as a mask or as indices."""
        self.state = {key: part[islands] if isinstance(part, Tensor) else part for key, part in self.state.items()}

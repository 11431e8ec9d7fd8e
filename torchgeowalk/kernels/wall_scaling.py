"""A move for densities with a pole at a polytope's wall, such as Dirichlet's with a parameter below 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import State, Target

LONGEST_LOG = 8.0  # the deviation of the log of the largest factors; most are far smaller


@dataclass(frozen=True, repr=False, eq=False)
class WallScaling(Kernel):
    """Along one of some fixed directions, multiply the ratio of the distances to the chord's ends by a random factor.

    A pole's mass is spread over many orders of magnitude of the gap to its wall, which no one step size can cross.
    """

    #: The walls ``normals @ q <= offsets``.
    normals: Tensor
    offsets: Tensor
    directions: Tensor
    #: Moves in one step.
    turns: int

    def __repr__(self) -> str:
        return "WallScaling()"

    def cost(self, tuning: Tuning) -> int:
        return self.turns + 1

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        size = (*size, self.turns)
        logs = LONGEST_LOG * random.normal(*size) * random.uniform(*size)
        return logs, random.integers(len(self.directions), *size), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        sloped, state = state.force is not None, state._replace(force=None)
        for log, pick, uniform in zip(*(part.unbind(-1) for part in noise), strict=True):
            direction, gaps = self.directions[pick], self.offsets - state.position @ self.normals.mT
            paces = torch.where(gaps > 0, direction @ self.normals.mT / gaps, math.nan)  # which is rejected
            ahead, behind = paces.amax(-1).clamp_min(0), -paces.amin(-1).clamp_max(0)  # 0 if there is no wall
            scale = behind + log.exp() * ahead
            q = state.position + (log.expm1() / scale).unsqueeze(-1) * direction
            proposal, log_jacobian = target.evaluate(q, state.point), log + 2 * ((behind + ahead) / scale).log()
            state, accepted = metropolis(state, proposal, log_jacobian - target.rise(state, proposal), uniform.log())
        return target.evaluate(state.position, gradient=True) if sloped else state, Info(accepted)

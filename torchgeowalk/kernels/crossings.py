"""Moves between modes, which sampling adds to its kernel when the walkers need them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.manifolds.covers import Cover
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import State, Target


@dataclass(frozen=True)
class Flip(Kernel):
    """Propose ``-x`` half the time. Densities of axes, such as Bingham's, have the same mode at both ends."""

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return (random.uniform(*size),)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        proposal = target.evaluate(-state.position, state.point, gradient=state.force is not None)
        log_ratio = -target.rise(state, proposal).clamp_min(0) - math.log(2)
        state, accepted = metropolis(state, proposal, log_ratio, noise[0].log())
        return state, Info(accepted)


@dataclass(frozen=True, repr=False, eq=False)
class Jump(Kernel):
    """Independence Metropolis from a fixed mixture in the cover, with a Gaussian for each known mode.

    The mixture sets only the rate of mixing. The weights that the modes end with are the target's own.
    """

    cover: Cover
    #: ``(k, size)``, lower triangular ``(k, dim, dim)`` and its inverse, and ``(k,)``.
    centers: Tensor
    roots: Tensor
    inverse_roots: Tensor
    log_weights: Tensor

    def __repr__(self) -> str:
        return f"Jump({len(self.centers)} modes)"

    def log_densities(self, q: Tensor) -> Tensor:
        """Of each weighted component, ``(k, n)``, at positions ``(n, size)``; up to one constant."""
        offsets = self.cover.offset(self.centers.unsqueeze(1), q.unsqueeze(0))
        heights = self.log_weights - self.roots.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        squares = (offsets @ self.inverse_roots.mT).square().sum(-1)
        return (heights.unsqueeze(-1) - 0.5 * squares - self.cover.log_jacobian(offsets)).nan_to_num(
            -math.inf, -math.inf
        )

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return *super().noise(target, tuning, random, *size), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform, pick = noise
        mode = (pick.reshape(-1, 1) > self.log_weights.softmax(0).cumsum(0)[:-1]).sum(-1)
        offsets = (z.flatten(0, 2) @ self.roots.mT).take_along_dim(mode.view(1, -1, 1), 0)[0]
        q = self.cover.move(self.centers[mode], offsets)
        proposal = target.evaluate(q.view_as(state.position), state.point, gradient=state.force is not None)
        back, forth = (self.log_densities(p).logsumexp(0) for p in (state.position.flatten(0, 2), q))
        log_hastings = torch.where(
            torch.as_tensor(self.cover.log_jacobian(offsets)) > -math.inf, back - forth, -math.inf
        )
        log_ratio = log_hastings.view_as(uniform) - target.rise(state, proposal)
        state, accepted = metropolis(state, proposal, log_ratio, uniform.log())
        return state, Info(accepted)

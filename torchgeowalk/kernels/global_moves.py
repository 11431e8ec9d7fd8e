"""Moves between modes and along tails, which sampling adds to its kernel when the walkers need them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.randomness import Randomness
from torchgeowalk.target import Mixture, State, Target


@dataclass(frozen=True)
class Flip(Kernel):
    """Propose ``-x`` half the time. Densities of axes, such as Bingham's, have the same mode at both ends."""

    suffices_once = True

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return (random.uniform(*size),)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        proposal = target.evaluate(-state.position, state.point, gradient=state.force is not None)
        log_ratio = -target.rise(state, proposal).clamp_min(0) - math.log(2)
        state, accepted = metropolis(state, proposal, log_ratio, noise[0].log())
        return state, Info(accepted)


@dataclass(frozen=True)
class UniformProposal(Kernel):
    """Independence Metropolis from the uniform law, which crosses anything if the target is broad."""

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        x = target.manifold.uniform(random.normal(*size, target.manifold.uniform_size))
        return target.motion.lift(x, random), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        proposal = target.evaluate(noise[0], state.point, gradient=state.force is not None)
        state, accepted = metropolis(state, proposal, target.beta * (state.energy - proposal.energy), noise[1].log())
        return state, Info(accepted)


@dataclass(frozen=True, repr=False, eq=False)
class MixtureProposal(Kernel):
    """Independence Metropolis from a fixed mixture, with a Gaussian for each known mode.

    The mixture sets only the rate of mixing. The weights that the modes end with are the target's own.
    """

    mixture: Mixture

    def __repr__(self) -> str:
        return f"MixtureProposal({self.mixture.centers.shape[1]} modes)"

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return *super().noise(target, tuning, random, *size), random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform, pick = noise
        q, direct = self.mixture.draw(z, pick)
        proposal = target.evaluate(q, state.point, gradient=state.force is not None)
        log_hastings = self.mixture.log_density(state.position) - self.mixture.log_density(q)
        log_ratio = torch.where(direct, log_hastings - target.rise(state, proposal), -math.inf)
        state, accepted = metropolis(state, proposal, log_ratio, uniform.log())
        return state, Info(accepted)


@dataclass(frozen=True, repr=False, eq=False)
class Independence(MixtureProposal):
    """Those proposals as the only kernel, where the mixture is all but the target."""

    def __repr__(self) -> str:
        return "Independence()"


@dataclass(frozen=True, repr=False, eq=False)
class RadialScaling(Kernel):
    """Scale the unbounded coordinates about a fixed centre: all of them, or one.

    A walk takes r² steps to get r deviations out along a heavy tail, and this takes log r.
    """

    #: ``(problems, 1, 1, size)``, and the indices of the coordinates.
    center: Tensor
    axes: Tensor

    def __repr__(self) -> str:
        return "RadialScaling()"

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        pick = random.integers(2 * len(self.axes), *size, 1)
        chosen = (pick >= len(self.axes)) | (pick == torch.arange(len(self.axes), device=pick.device))
        return 2 * random.normal(*size, 1) * random.uniform(*size, 1) * chosen, random.uniform(*size)

    def propose(self, target: Target, state: State, logs: Tensor) -> tuple[State, Tensor]:
        """The state with each axis scaled by ``exp(logs)``, and the log of its Metropolis ratio."""
        q = state.position
        moved = q.index_add(-1, self.axes, (q - self.center)[..., self.axes] * logs.expm1())
        proposal = target.evaluate(moved, state.point, gradient=state.force is not None)
        return proposal, logs.sum(-1) - target.rise(state, proposal)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        state, accepted = metropolis(state, *self.propose(target, state, noise[0]), noise[1].log())
        return state, Info(accepted)


@dataclass(frozen=True, repr=False, eq=False)
class FunnelScaling(Kernel):
    """Shift one coordinate, and scale others about a fixed centre by the exponential of that shift.

    The shifts form a group, so the opposite shift undoes one, and the Jacobian is the product of the scalings.
    """

    #: The coordinate that shifts, and the deviation of its longest shifts.
    axis: int
    length: float
    #: The indices ``(m,)`` of the others, and their centre.
    axes: Tensor
    center: Tensor
    #: The directions that scale, as rows, and that matrix's inverse; one row each if they are the axes themselves.
    rows: Tensor
    inverse: Tensor
    #: The log of each direction's scaling, for a unit shift.
    rates: Tensor

    def __repr__(self) -> str:
        return f"FunnelScaling(coordinate {self.axis})"

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return self.length * random.normal(*size) * random.uniform(*size), random.uniform(*size)

    def propose(self, target: Target, state: State, shifts: Tensor) -> tuple[State, Tensor]:
        """The shifted state, and the log of its Metropolis ratio."""
        q, logs = state.position, shifts.unsqueeze(-1) * self.rates
        offsets = q[..., self.axes] - self.center
        changes = offsets * logs.expm1() if len(self.rows) == 1 else (offsets @ self.inverse * logs.expm1()) @ self.rows
        along = torch.arange(q.shape[-1], device=q.device) == self.axis
        moved = q.index_add(-1, self.axes, changes) + shifts.unsqueeze(-1) * along
        proposal = target.evaluate(moved, state.point, gradient=state.force is not None)
        return proposal, logs.sum(-1) - target.rise(state, proposal)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        state, accepted = metropolis(state, *self.propose(target, state, noise[0]), noise[1].log())
        return state, Info(accepted)

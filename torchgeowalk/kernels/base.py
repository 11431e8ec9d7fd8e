"""What a kernel is, and the one accept rule."""

import copy
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchgeowalk.numerics import HUGE, TINY
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.compiler import Jit
from torchgeowalk.target import State, Target

#: Tensors and plain numbers. ``"step"`` is ``(problems, 1, 1)``, or ``(problems, islands, 1)`` to tune islands apart.
Tuning = dict[str, Any]
Noise = tuple[Tensor, ...]

RATE_RANGE = 1e-7, 1 - 1e-3  # of a measured acceptance, so that its normal quantile is finite
LEAST_GAIN, FULL_GAIN_WALKERS = 0.15, 256  # a small population measures the rate poorly, and so adapts gently


class Info(NamedTuple):
    """What a step reports about each walker."""

    acceptance: Tensor
    divergent: Tensor | None = None


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def metropolis(state: State, proposal: State, log_ratio: Tensor, log_uniform: Tensor) -> tuple[State, Tensor]:
    """The filter of the paper's Algorithm 2. A ratio of NaN rejects."""
    accepted = log_uniform <= log_ratio
    return proposal.where(accepted, state), accepted


class Kernel:
    """Frozen settings and a pure ``step``: fixed shapes, no host reads, and noise that is drawn outside."""

    #: Whether steps are preconditioned by the population's covariance. ``None``: where that suits.
    shaped: bool | None = False
    uses_gradient = False
    #: For a move between modes: whether one turn between draws does all that it can.
    suffices_once = False
    #: The acceptance that tuning aims for, and how strongly the step responds to missing it.
    aim, gain = 0.3, 1.0

    def check(self, target: Target) -> None:
        """Raise an error if this kernel cannot be exact on the target."""

    def preconditioned(self, shaped: bool = True) -> Self:
        """This kernel, with a learned preconditioner or without."""
        kernel = copy.copy(self)
        object.__setattr__(kernel, "shaped", shaped)
        return kernel

    def start(self, target: Target, step: Tensor) -> Tuning:
        """The first tuning, from a guess at a good step."""
        return {"step": step}

    def plan(self, target: Target, state: State, tuning: Tuning) -> Tuning:
        """Before each stage of tuning: choose what depends on a sample of the walkers, or needs a host read."""
        return tuning

    def variants(self, tuning: Tuning) -> list[Tuning]:
        """Neighbouring tunings that are worth a trial."""
        return []

    def compiles_in_pieces(self, tuning: Tuning) -> bool:
        """Whether ``step`` compiles its own pieces with ``jit``, because its loop is too long to unroll."""
        return False

    def cost(self, tuning: Tuning) -> int:
        """Evaluations for each walker and step."""
        return 1

    def effort(self, tuning: Tuning) -> float:
        """The work of a step, in units of one step of the walk."""
        return self.cost(tuning)

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        """Tensors that lead with ``size``, which is ``(steps, problems, islands, walkers)``."""
        n = target.motion.noise_size
        if n <= 4 and size[-2] == 1 and not self.uses_gradient:  # laid out like the points of a compiled walk
            z = random.normal(*size[:-1], n, size[-1]).mT
        else:
            z = random.normal(*size, n)
        return z, random.uniform(*size)

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        raise NotImplementedError

    def tune(self, target: Target, tuning: Tuning, info: Info) -> Tuning:
        """After each step of warm-up. In high dimensions acceptance is 2Φ(-c step^k), which this solves for the aim."""
        step = tuning["step"]
        axes = (1, 2) if step.shape[1] == 1 else (2,)
        rate = info.acceptance.mean(axes, keepdim=True, dtype=step.dtype).nan_to_num(0).clamp(*RATE_RANGE)
        walkers = math.prod(info.acceptance.shape[axis] for axis in axes)
        gain = self.gain * min(1.0, LEAST_GAIN + walkers / FULL_GAIN_WALKERS)
        aim = NormalDist().inv_cdf(self.aim / 2)
        factor = (aim / torch.special.ndtri(rate / 2)).clamp_max(3) ** gain
        return {**tuning, "step": (step * factor).clamp(TINY, min(target.motion.longest_step, HUGE))}

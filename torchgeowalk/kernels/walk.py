from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk import checks
from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.target import State, Target


@dataclass(frozen=True, init=False, repr=False)
class GeodesicWalk(Kernel):
    """Algorithms 1 and 2 of Goyal and Shetty (2019): propose ``exp_x(step * u)`` with ``u ~ N(0, I)``, and filter.

    It preserves the target's law against the Riemannian volume. ``step=None`` is tuned in warm-up and then frozen.
    With ``shaped=True``, ``u`` has the population's covariance, and ``step`` is in units of its spread.

    Args:
        step: The deviation of each coordinate of the tangent vector.
        shaped: Whether to precondition. With ``None``, where that suits the manifold.

    Example:
        >>> import torchgeowalk as gw
        >>> gw.sample(gw.Sphere(3), lambda x: 5 * x[:, 2], kernel=GeodesicWalk(), seed=0).converged
        True
    """

    length: float | None
    shaped: bool | None

    def __init__(self, step: float | None = None, *, shaped: bool | None = False) -> None:
        object.__setattr__(self, "length", None if step is None else checks.positive("step", step))
        object.__setattr__(self, "shaped", shaped)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(step={self.length}, shaped={self.shaped})"

    def start(self, target: Target, step: Tensor) -> Tuning:
        return {"step": step if self.length is None else torch.full_like(step, self.length)}

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform = noise
        position, log_hastings = target.motion.walk(state.position, z, tuning["step"])
        proposal = target.evaluate(position, fallback=state.point)
        state, accepted = metropolis(state, proposal, log_hastings - target.rise(state, proposal), uniform.log())
        return state, Info(accepted)

    def tune(self, target: Target, tuning: Tuning, info: Info) -> Tuning:
        return super().tune(target, tuning, info) if self.length is None else tuning

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchgeowalk.kernels.base import Info, Jit, Kernel, Noise, Tuning, eager, metropolis
from torchgeowalk.randomness import Randomness
from torchgeowalk.regions.chords import line_chord
from torchgeowalk.target import Geodesics, Preconditioned, State, Target


@dataclass(frozen=True)
class Slice(Kernel):
    """Slice sampling along a random geodesic, by shrinkage (Neal 2003). It needs no gradients and no settings.

    A bracket lies at random around the walker and shrinks towards it after each miss. After a fixed number of tries
    the walker stays put; the way back meets the same misses, so the target's law is preserved.

    Args:
        shaped: Whether to precondition by the population's covariance. By default, where that suits.

    Example:
        >>> import torchgeowalk as gw
        >>> gw.sample(gw.Sphere(3), lambda x: 5 * x[:, 2], kernel=Slice(), seed=0).converged
        True
    """

    shaped: bool | None = None
    aim, gain = 0.85, 0.7

    def check(self, target: Target) -> None:
        if not target.manifold.exact and (self.shaped is False or target.manifold.parametrization() is None):
            raise ValueError(
                f"{type(self).__name__} needs exact geodesics, which {target.manifold} lacks. "
                f"Use kernels.Hamiltonian() or kernels.GeodesicWalk(), which correct for the integrator."
            )

    def start(self, target: Target, step: Tensor) -> Tuning:
        return {"step": step, "tries": 4}

    def cost(self, tuning: Tuning) -> int:
        return tuning["tries"]

    def noise(self, target: Target, tuning: Tuning, random: Randomness, *size: int) -> Noise:
        return random.normal(*size, target.motion.noise_size), random.uniform(*size, 2 + tuning["tries"])

    def bracket(self, target: Target, q: Tensor, v: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low, high

    def step(self, target: Target, state: State, tuning: Tuning, noise: Noise, jit: Jit = eager) -> tuple[State, Info]:
        z, uniform = noise
        motion, q = target.motion, state.position
        v, width = motion.velocity(q, z), 4 * tuning["step"]
        if isinstance(motion, Geodesics) and target.manifold.reach < math.inf:
            width = torch.minimum(width, target.manifold.reach / target.manifold.norm(q, v))
        low = -width * uniform[..., 0]
        low, high = self.bracket(target, q, v, low, low + width)
        depth, result, done = uniform[..., 1].log(), state, torch.zeros_like(low, dtype=torch.bool)
        for attempt in range(tuning["tries"]):
            time = low + (high - low) * uniform[..., 2 + attempt]
            proposal = target.evaluate(motion.glide(q, z, v, time), fallback=state.point)
            log_ratio = torch.where(done, -math.inf, -target.rise(state, proposal))
            result, hit = metropolis(result, proposal, log_ratio, depth)
            done = done | hit
            low, high = torch.where(time < 0, time, low), torch.where(time < 0, high, time)
        return result, Info(done)


@dataclass(frozen=True)
class HitAndRun(Slice):
    """A random geodesic, cut to its chord through the region, then a point on that chord.

    Chords are exact for balls and polytopes on spheres and in flat space. Other regions, and densities, use shrinkage.
    The method is Smith's (1984), and ``shaped`` is as for ``Slice``.

    Example:
        >>> import torchgeowalk as gw
        >>> gw.sample(gw.Ball(gw.Sphere(3), [0, 0, 1], 0.5), kernel=HitAndRun(), seed=0).converged
        True
    """

    def plan(self, target: Target, state: State, tuning: Tuning) -> Tuning:
        uniform = target.function is None and target.reference is None
        return {**tuning, "tries": 2 if uniform and target.region is not None and target.region.connected else 4}

    def bracket(self, target: Target, q: Tensor, v: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        chord = None
        if target.region is not None and not isinstance(target.level, Tensor):
            lifted = isinstance(target.motion, Preconditioned)
            walls = target.region.walls() if lifted or not target.manifold.compact else None
            if walls:
                chord = line_chord(walls[1] - q.flatten(3) @ walls[0].mT, v.flatten(3) @ walls[0].mT)
            elif not lifted:
                chord = target.region.chord(q, v)
        return (low, high) if chord is None else (torch.maximum(low, chord[0]), torch.minimum(high, chord[1]))
